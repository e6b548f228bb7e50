//! PyTorch's tensors, devices, streams and allocator, reached through their Python attributes.

use std::cell::RefCell;
use std::ffi::c_void;
use std::str::FromStr;

use ferrokern::bindings::{Framework, launch_in};
use ferrokern::{DType, Device, Error, Op, OutputSpec, Plan, View, ViewMut};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyTuple};
use smallvec::SmallVec;

use crate::plans;

pub type Tensor<'py> = Bound<'py, PyAny>;
pub type Outputs<'py> = PyResult<Vec<Tensor<'py>>>;
type Dimensions = SmallVec<[usize; 6]>;

const TYPES: [(DType, &str); 12] = [
    (DType::F32, "float32"),
    (DType::BF16, "bfloat16"),
    (DType::F16, "float16"),
    (DType::F8E4M3, "float8_e4m3fn"),
    (DType::F8E8M0, "float8_e8m0fnu"),
    (DType::I8, "int8"),
    (DType::U8, "uint8"),
    (DType::I16, "int16"),
    (DType::I32, "int32"),
    (DType::U32, "uint32"),
    (DType::I64, "int64"),
    (DType::Bool, "bool"),
];

/// Our types, each with PyTorch's object for it. Older releases lack e8m0.
fn types(py: Python<'_>) -> PyResult<&[(DType, Py<PyAny>)]> {
    static OBJECTS: PyOnceLock<Vec<(DType, Py<PyAny>)>> = PyOnceLock::new();
    let look_up = || {
        let torch = py.import("torch")?;
        Ok(TYPES.iter().filter_map(|&(ours, name)| Some((ours, torch.getattr(name).ok()?.unbind()))).collect())
    };
    OBJECTS.get_or_try_init(py, look_up).map(Vec::as_slice)
}

/// The type that `theirs` is, or that it names as PyTorch prints it.
pub fn dtype(name: &str, theirs: &Bound<PyAny>) -> PyResult<DType> {
    let by_name = || {
        let called = theirs.extract::<&str>().ok()?.strip_prefix("torch.")?;
        TYPES.iter().find(|(_, own)| *own == called).map(|(ours, _)| *ours)
    };
    let by_object = types(theirs.py())?.iter().find(|(_, object)| theirs.is(object)).map(|(ours, _)| *ours);
    by_object.or_else(by_name).ok_or_else(|| unknown_type(name, theirs))
}

fn unknown_type(name: &str, theirs: impl std::fmt::Display) -> PyErr {
    PyTypeError::new_err(format!("{name} is {theirs}, a type that no op takes"))
}

pub fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::DType { .. } => PyTypeError::new_err(message),
        Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
        Error::NoGpu { .. } | Error::Driver { .. } => PyRuntimeError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}

pub fn parse<T: FromStr<Err = Error>>(name: Option<String>) -> PyResult<Option<T>> {
    name.map(|name| name.parse().map_err(raise)).transpose()
}

pub fn device_of(name: &str, tensor: &Tensor) -> PyResult<Device> {
    let py = tensor.py();
    // The dispatcher refuses every other thing that is no tensor.
    if tensor.is_none() {
        Err(PyTypeError::new_err(format!("{name} is None, but must be a tensor")))
    } else if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
        Device::cuda(tensor.call_method0(intern!(py, "get_device"))?.extract()?).map_err(raise)
    } else if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        Ok(Device::cpu())
    } else {
        Err(PyValueError::new_err(format!(
            "{name} is on {}, but must be on cuda or the cpu",
            tensor.getattr("device")?
        )))
    }
}

/// All that a view needs to know of a tensor.
pub struct Described {
    device: Device,
    address: u64,
    dtype: DType,
    shape: Dimensions,
    strides: Dimensions,
}

impl Described {
    pub fn of(name: &str, tensor: &Tensor) -> PyResult<Self> {
        let device = device_of(name, tensor)?;
        let dtype = dtype(name, &tensor.getattr(intern!(tensor.py(), "dtype"))?)?;
        Self::in_storage(device, dtype, tensor).map_err(|problem| {
            let problem = problem.value(tensor.py());
            PyValueError::new_err(format!("{name} has no dense memory of its own to read: {problem}"))
        })
    }

    /// Reads where the tensor lies, and checks that its storage holds all of that. PyTorch raises if it is sparse or nested.
    fn in_storage(device: Device, dtype: DType, tensor: &Tensor) -> PyResult<Self> {
        let py = tensor.py();
        let numbers = |tuple: Bound<PyAny>| -> PyResult<Dimensions> {
            tuple.cast::<PyTuple>()?.iter_borrowed().map(|number| number.extract::<usize>()).collect()
        };
        let address: u64 = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let shape = numbers(tensor.getattr(intern!(py, "shape"))?)?;
        let strides = numbers(tensor.call_method0(intern!(py, "stride"))?)?;
        if !shape.contains(&0) {
            let first: usize = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
            let last = first + shape.iter().zip(&strides).map(|(size, stride)| (size - 1) * stride).sum::<usize>();
            let needed = (last + 1).saturating_mul(dtype.size());
            let held = tensor.call_method0(intern!(py, "untyped_storage"))?.len()?;
            if held < needed {
                return Err(PyValueError::new_err(format!("its storage has {held} bytes, but it needs {needed}")));
            }
            // Such a storage has a size, but starts at null, to which `data_ptr` adds the offset.
            if address == (first * dtype.size()) as u64 {
                let kind = tensor.get_type().name()?;
                return Err(PyValueError::new_err(format!("this {kind} only stands for data that is elsewhere")));
            }
        }
        Ok(Self { device, address, dtype, shape, strides })
    }

    /// # Safety
    /// The tensor must stay alive for `'t`. After that, PyTorch reuses its memory only in stream order.
    pub unsafe fn view<'t>(&self) -> PyResult<View<'t>> {
        // SAFETY: the caller keeps the memory alive.
        let view = unsafe { View::from_raw(&self.device, self.address, self.dtype, &self.shape, &self.strides) };
        view.map(View::vouched_for).map_err(raise)
    }

    /// # Safety
    /// As for [`view`](Self::view). The library refuses a view that overlaps another in its call.
    pub unsafe fn view_mut<'t>(&self) -> PyResult<ViewMut<'t>> {
        // SAFETY: the caller keeps the memory alive.
        let view = unsafe { ViewMut::from_raw(&self.device, self.address, self.dtype, &self.shape, &self.strides) };
        view.map(ViewMut::vouched_for).map_err(raise)
    }

    /// `[B, H, S, D]` as `[B, S, H, D]`. Any other rank is left for the library to refuse.
    pub fn tokens_first(mut self) -> Self {
        if self.shape.len() == 4 {
            self.shape.swap(1, 2);
            self.strides.swap(1, 2);
        }
        self
    }

    /// The first `rows` of each sequence of a cache, `[B, Sk, ...]`, if it has so many.
    pub fn first_rows(mut self, rows: usize) -> Option<Self> {
        *self.shape.get_mut(1).filter(|room| **room >= rows)? = rows;
        Some(self)
    }

    /// A cache of `[B, Sk, ...]` as `[B·Sk, 1, ...]`, if its sequences lie end to end.
    pub fn in_pages_of_one(mut self) -> Option<Self> {
        let (&[batch, tokens, ..], &[batch_stride, token_stride, ..]) = (&self.shape[..], &self.strides[..]) else {
            return None;
        };
        self.shape[..2].copy_from_slice(&[batch * tokens, 1]);
        self.strides[0] = if tokens == 1 { batch_stride } else { token_stride };
        (batch == 1 || tokens == 1 || batch_stride == tokens * token_stride).then_some(self)
    }
}

/// A view of `tensor` as it lies.
pub fn view_of<'t>(name: &str, tensor: &'t Tensor) -> PyResult<View<'t>> {
    // SAFETY: the borrow keeps the tensor alive.
    unsafe { Described::of(name, tensor)?.view() }
}

/// The device of one call.
pub struct Torch<'py> {
    device: Device,
    /// A tensor there, from which others are made.
    model: Tensor<'py>,
    /// Of the inputs whose last dimension is strided.
    copies: RefCell<Vec<Tensor<'py>>>,
}

impl<'py> Torch<'py> {
    pub fn on_device_of(name: &str, model: &Tensor<'py>) -> PyResult<Self> {
        Ok(Self { device: device_of(name, model)?, model: model.clone(), copies: RefCell::default() })
    }

    /// An input, or a copy that the kernels can read, which lives as long as `self`.
    pub fn readable(&self, name: &str, tensor: &Tensor<'py>) -> PyResult<Described> {
        let mut described = Described::of(name, tensor)?;
        if described.strides.last().is_some_and(|&stride| stride != 1) {
            // The imaginary part of a conjugate is such a view, and only has a flag for its sign.
            let copy = tensor.call_method0("resolve_neg")?.call_method0("contiguous")?;
            described = Described::of(name, &copy)?;
            self.copies.borrow_mut().push(copy);
        }
        Ok(described)
    }

    /// A view of an input, or of its copy. The library refuses one on another device.
    pub fn view<'t>(&'t self, name: &str, tensor: &'t Tensor<'py>) -> PyResult<View<'t>> {
        // SAFETY: the borrows keep the tensor and its copy alive.
        unsafe { self.readable(name, tensor)?.view() }
    }

    pub fn views<'t, const N: usize>(&'t self, inputs: [(&str, &'t Tensor<'py>); N]) -> PyResult<[View<'t>; N]> {
        let views: Vec<_> =
            inputs.into_iter().map(|(name, tensor)| self.view(name, tensor)).collect::<PyResult<_>>()?;
        Ok(views.try_into().expect("one view an input"))
    }

    pub fn optional<'t>(&'t self, name: &str, tensor: &'t Option<Tensor<'py>>) -> PyResult<Option<View<'t>>> {
        tensor.as_ref().map(|tensor| self.view(name, tensor)).transpose()
    }

    pub fn view_mut<'t>(&self, name: &str, tensor: &'t Tensor) -> PyResult<ViewMut<'t>> {
        // SAFETY: the borrow keeps the tensor alive.
        unsafe { Described::of(name, tensor)?.view_mut() }
    }

    fn stream(&self) -> PyResult<usize> {
        if !self.device.is_gpu() {
            return Ok(0);
        }
        // What Triton and Inductor call too: `torch.cuda.current_stream` builds a Python object each time.
        static CURRENT_STREAM: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = self.model.py();
        let gpu = self.model.call_method0(intern!(py, "get_device"))?;
        CURRENT_STREAM.import(py, "torch._C", "_cuda_getCurrentRawStream")?.call1((gpu,))?.extract()
    }

    /// Starts `op` on the current stream, with outputs and a workspace from PyTorch's allocator.
    pub fn run(&self, op: &impl Op) -> Outputs<'py> {
        let call = Call { torch: self, allocated: RefCell::default() };
        // SAFETY: the stream is PyTorch's current one, in whose order it reuses memory that was freed.
        let outputs = unsafe { launch_in(op, &self.device, &call) }?;
        let mut allocated = call.allocated.into_inner();
        allocated.truncate(outputs);
        Ok(allocated)
    }
}

/// What PyTorch does for one op.
struct Call<'t, 'py> {
    torch: &'t Torch<'py>,
    allocated: RefCell<Vec<Tensor<'py>>>,
}

impl Framework for Call<'_, '_> {
    type Error = PyErr;

    fn error(error: Error) -> PyErr {
        raise(error)
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> PyResult<ViewMut<'_>> {
        let Torch { device, model, .. } = self.torch;
        let py = model.py();
        let theirs = types(py)?.iter().find(|(ours, _)| *ours == dtype).map(|(_, theirs)| theirs);
        let options = [(intern!(py, "dtype"), theirs)].into_py_dict(py)?;
        // PyTorch reads sizes much faster as arguments than as a list.
        let tensor = model.call_method(intern!(py, "new_empty"), PyTuple::new(py, shape)?, Some(&options))?;
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        self.allocated.borrow_mut().push(tensor);
        let strides: Dimensions = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
        // SAFETY: `self` keeps the tensor alive.
        unsafe { ViewMut::from_raw(device, address, dtype, shape, &strides) }.map(ViewMut::vouched_for).map_err(raise)
    }

    fn approves(&self, plan: &Plan, outputs: &[OutputSpec]) -> PyResult<bool> {
        if plans::is_only_explained(plan) {
            return Ok(false);
        }
        plans::warn_if_slow(self.torch.model.py(), plan, outputs).map(|()| true)
    }

    fn launch(&self, launch: impl FnOnce(*mut c_void) -> ferrokern::Result<()>) -> PyResult<()> {
        let stream = std::ptr::without_provenance_mut(self.torch.stream()?);
        // SAFETY: ops, devices and views hold no Python object.
        unsafe { without_gil(self.torch.model.py(), || launch(stream)) }.map_err(raise)
    }
}

/// Lets other Python threads run during `work`, which may be a whole op on the CPU, or the JIT compiling a kernel.
///
/// # Safety
/// `work` must touch no Python object.
unsafe fn without_gil<T: Send>(py: Python<'_>, work: impl FnOnce() -> T) -> T {
    struct OnThisThread<F>(F);
    // SAFETY: `detach` runs its closure on the calling thread. It asks for `Send` only to keep Python objects out.
    unsafe impl<F> Send for OnThisThread<F> {}

    let work = OnThisThread(work);
    py.detach(|| {
        // Naming all of it makes the closure capture the wrapper, and not the field.
        let work = work;
        work.0()
    })
}
