//! The native half of the Python package. It turns PyTorch's tensors into views, and is not linked to libtorch.

mod arguments;
mod cache_step;
mod layers;
mod ops;
mod plans;
mod torch;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::cache_step::cache_step;
    #[pymodule_export]
    use crate::layers::{MlaProjection, TriangleUpdate};
    #[pymodule_export]
    use crate::ops::{is_hopper, parameters, preload, run};
    #[pymodule_export]
    use crate::plans::explain;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
