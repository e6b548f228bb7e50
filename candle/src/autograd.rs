//! Makes an op's outputs depend on its inputs in candle's graph.
//!
//! A custom op of candle has one output and at most three inputs. So each tracked input is linked to a chain of scalars,
//! whose values mean nothing, and each output hangs on the chain's end. A backward pass then reaches every output that it
//! uses before the last link, which runs our own backward pass once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use candle_core::backend::BackendDevice;
use candle_core::cpu_backend::CpuDevice;
use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, DType, Error, Layout, Result, Shape, Storage, Tensor, bail,
};

use crate::launch::Output;

/// The gradients of outputs by their number, or of inputs by their name.
pub type Gradients<Key> = HashMap<Key, Tensor>;
type Backward = dyn Fn(Gradients<usize>) -> Result<Gradients<&'static str>> + Send + Sync;

/// What the nodes of one call share.
struct Call {
    backward: Box<Backward>,
    /// What each thread's backward pass has found, and not yet handed on.
    passes: Mutex<HashMap<ThreadId, Pass>>,
}

#[derive(Default)]
struct Pass {
    outputs: Gradients<usize>,
    inputs: Gradients<&'static str>,
}

impl Call {
    fn with_pass<R>(&self, change: impl FnOnce(&mut Pass) -> R) -> R {
        change(self.passes.lock().unwrap_or_else(PoisonError::into_inner).entry(thread::current().id()).or_default())
    }
}

pub fn untracked((storage, shape): Output) -> Tensor {
    Tensor::from_storage(storage, shape, BackpropOp::none(), false)
}

/// The `outputs` as tensors. Those of floats depend on the `inputs` that candle tracks, through `backward`.
pub fn attach<'t>(
    inputs: impl IntoIterator<Item = (&'static str, &'t Tensor)>,
    outputs: Vec<Output>,
    backward: impl Fn(Gradients<usize>) -> Result<Gradients<&'static str>> + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    let tracked = Vec::from_iter(inputs.into_iter().filter(|(_, input)| input.track_op() && input.dtype().is_float()));
    let Some((_, first)) = tracked.first() else { return Ok(outputs.into_iter().map(untracked).collect()) };

    let call = Arc::new(Call { backward: Box::new(backward), passes: Mutex::default() });
    let mut chain = Tensor::zeros((), DType::F32, first.device())?;
    for (index, &(name, input)) in tracked.iter().enumerate() {
        chain = chain.apply_op2(input, Link { call: call.clone(), name, is_last: index + 1 == tracked.len() })?;
    }
    let hang = |(number, output): (usize, Output)| match output.0.dtype().is_float() {
        true => chain.apply_op1(Hang { call: call.clone(), number, output: Mutex::new(Some(output)) }),
        false => Ok(untracked(output)),
    };
    outputs.into_iter().enumerate().map(hang).collect()
}

/// As [`attach`], for an `op` that has no backward pass, so that asking for one is an error.
pub fn attach_refusal<'t>(
    op: &'static str,
    inputs: impl IntoIterator<Item = (&'static str, &'t Tensor)>,
    outputs: Vec<Output>,
) -> Result<Vec<Tensor>> {
    attach(inputs, outputs, move |_| Err(Error::BackwardNotSupported { op }))
}

/// Adds one input to the chain.
struct Link {
    call: Arc<Call>,
    name: &'static str,
    is_last: bool,
}

impl CustomOp2 for Link {
    fn name(&self) -> &'static str {
        "ferrokern-input"
    }

    fn cpu_fwd(&self, _: &CpuStorage, chain: &Layout, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((CpuDevice.zeros_impl(chain.shape(), DType::F32)?, chain.shape().clone()))
    }

    fn cuda_fwd(
        &self,
        storage: &CudaStorage,
        chain: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        use candle_core::backend::BackendStorage;
        Ok((storage.device().zeros_impl(chain.shape(), DType::F32)?, chain.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor, of_chain: &Tensor) -> Result<(Option<Tensor>, Option<Tensor>)> {
        if self.is_last {
            let inputs = (self.call.backward)(self.call.with_pass(|pass| std::mem::take(&mut pass.outputs)))?;
            self.call.with_pass(|pass| pass.inputs = inputs);
        }
        match self.call.with_pass(|pass| pass.inputs.remove(self.name)) {
            Some(gradient) => Ok((Some(of_chain.clone()), Some(gradient))),
            None => bail!("{} has no gradient", self.name),
        }
    }
}

/// Hangs one output on the chain. Its storage only moves through candle's op.
struct Hang {
    call: Arc<Call>,
    number: usize,
    output: Mutex<Option<Output>>,
}

impl Hang {
    fn take(&self) -> Option<Output> {
        self.output.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl CustomOp1 for Hang {
    fn name(&self) -> &'static str {
        "ferrokern-output"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        let Some((Storage::Cpu(storage), shape)) = self.take() else { bail!("the output is not on the CPU") };
        Ok((storage, shape))
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let Some((Storage::Cuda(storage), shape)) = self.take() else { bail!("the output is not on a GPU") };
        Ok((storage, shape))
    }

    fn bwd(&self, chain: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        self.call.with_pass(|pass| pass.outputs.insert(self.number, gradient.clone()));
        chain.zeros_like().map(Some)
    }
}
