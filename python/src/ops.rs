//! The ops that keep nothing between calls.

use ferrokern::bindings::Declared;
use ferrokern::{
    AppendKvInt8, Attention, Device, GatedDeltaMixer, Int8Attention, LinearAttention, LinearAttentionBackward,
    MlaAttention, MlaExpand, QuantizeInt8, Tier,
};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::{Arguments, schema};
use crate::torch::{Outputs, raise};

macro_rules! ops {
    ($($name:literal: $op:ident,)*) => {
        /// Runs the op called `op`, with its `arguments` by name.
        #[pyfunction]
        pub fn run<'py>(op: &str, arguments: &Bound<'py, PyDict>) -> Outputs<'py> {
            match op {
                $($name => {
                    let arguments = Arguments::new($op::PARAMETERS, Some(arguments))?;
                    let torch = arguments.device()?;
                    torch.run(&$op::from_values(arguments.values(&torch)?).map_err(raise)?)
                })*
                _ => Err(PyKeyError::new_err(op.to_owned())),
            }
        }

        /// The names and the types of its parameters.
        #[pyfunction]
        pub fn parameters(op: &str) -> PyResult<Vec<(&'static str, String)>> {
            match op {
                $($name => Ok(schema($op::PARAMETERS)),)*
                _ => Err(PyKeyError::new_err(op.to_owned())),
            }
        }
    };
}

ops! {
    "linear_attention": LinearAttention,
    "linear_attention_backward": LinearAttentionBackward,
    "gated_delta_mixer": GatedDeltaMixer,
    "int8_attention": Int8Attention,
    "attention": Attention,
    "quantize_int8": QuantizeInt8,
    "append_kv_int8": AppendKvInt8,
    "mla_expand": MlaExpand,
    "mla_attention": MlaAttention,
}

#[pyfunction]
pub fn preload(py: Python<'_>, gpu: u32) -> PyResult<()> {
    py.detach(|| Device::cuda(gpu)?.preload()).map_err(raise)
}

/// Whether the GPU runs the Hopper kernels.
#[pyfunction]
pub fn is_hopper(gpu: u32) -> PyResult<bool> {
    Ok(Device::cuda(gpu).map_err(raise)?.tier() == Some(Tier::Hopper))
}
