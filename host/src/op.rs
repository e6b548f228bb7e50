//! The way of every call: arguments, check, plan, launches, back end.

use std::ffi::c_void;

use crate::check::{Argument, named};
use crate::device::Backend;
use crate::planner::Planner;
use crate::{DType, Device, Error, Plan, Result, Tensor, View, ViewMut};

/// Stands for the workspace in a plan that is only looked at.
pub(crate) const UNALLOCATED: u64 = 256;

/// One output of a call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutputSpec {
    /// Its name, such as `out`.
    pub name: &'static str,
    /// The type of its elements.
    pub dtype: DType,
    /// Its shape.
    pub shape: Vec<usize>,
}

impl OutputSpec {
    pub(crate) fn new(name: &'static str, dtype: DType, shape: &[usize]) -> Self {
        Self { name, dtype, shape: shape.into() }
    }
}

/// What each op supplies. It is private, and not only unnameable, as a checked call can lend out what the op updates.
///
/// ```compile_fail,E0624
/// fn leak(op: &impl ferrokern::Op) {
///     op.check();
/// }
/// ```
pub(crate) trait Definition {
    /// The arguments once their shapes and types are checked, with the sizes that follow from them.
    type Checked<'s>: Dispatch
    where
        Self: 's;

    fn check(&self) -> Result<Self::Checked<'_>>;
}

/// The tensors of a call whose arguments have passed its op's checks.
pub(crate) trait Checked {
    /// The tensors that it only reads.
    fn inputs(&self) -> Vec<Argument<'_>>;

    /// The tensors that it updates in place.
    fn updated(&self) -> Vec<Argument<'_>> {
        Vec::new()
    }

    fn outputs(&self) -> Vec<OutputSpec>;

    /// Reads the index tensors, and checks their values.
    fn check_indices(&self) -> Result<()> {
        Ok(())
    }
}

/// The two ways in which such a call can run.
pub(crate) trait Dispatch: Checked {
    /// Picks the kernels. It reads no tensor's contents.
    fn plan(&self, outputs: &[&View], planner: &mut Planner) -> Result<()>;

    /// Runs the reference.
    ///
    /// # Safety
    /// Every check must have passed, with all tensors in host memory.
    unsafe fn compute(&self, outputs: &[&View]) -> Result<()>;
}

/// A call of one of the ops, with its arguments.
///
/// Outputs are passed in the order of [`outputs`](Self::outputs). They may have any outer strides, unless the op says
/// otherwise, and may overlap nothing else in the call.
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Op: Definition {
    /// What [`run`](Self::run) returns.
    type Output;

    /// Allocates the outputs, runs the op, and waits for it.
    fn run(&self, device: &Device) -> Result<Self::Output>;

    /// Checks the arguments' shapes and types, and says what outputs the call has.
    fn outputs(&self) -> Result<Vec<OutputSpec>> {
        Ok(self.check()?.outputs())
    }

    /// Says which kernels the call would run, and how much workspace it needs. It does not touch the GPU.
    fn plan(&self, device: &Device, outputs: &[ViewMut]) -> Result<Plan> {
        Call::new(&self.check()?, device, outputs)?.plan(UNALLOCATED)
    }

    /// Runs the op into the caller's outputs, and waits for it. Index tensors are checked, on a GPU too.
    fn run_into(&self, device: &Device, outputs: &mut [ViewMut]) -> Result<()> {
        let checked = self.check()?;
        let call = Call::new(&checked, device, outputs)?;
        checked.check_indices()?;
        // SAFETY: null is the default stream.
        unsafe { call.run(std::ptr::null_mut()) }
    }

    /// Runs the op into the caller's outputs on a stream of `cust`'s, after that stream's earlier work, and waits for it.
    /// Indices in GPU memory are not checked, as in [`launch`](Self::launch).
    #[cfg(feature = "cust")]
    fn run_on(&self, device: &Device, outputs: &mut [ViewMut], stream: &cust::stream::Stream) -> Result<()> {
        crate::cust_interop::check_is_gpu(device)?;
        // SAFETY: the borrow keeps the stream alive. The driver refuses one of another context.
        unsafe { Call::new(&self.check()?, device, outputs)?.run(stream.as_inner().cast()) }
    }

    /// Starts the op on `stream`, a `CUstream`, and returns without waiting for the GPU or reading from it.
    ///
    /// `workspace` is a vector of at least [`Plan::workspace_bytes`] bytes, aligned to 16. Indices in GPU memory are
    /// not checked: bad ones spoil the result, but cause no access outside the tensors. Off the GPU the stream is
    /// ignored, and the op has finished on return.
    ///
    /// # Safety
    /// `stream` must be null or a stream of the device's primary context. Until the op has finished, every tensor must
    /// stay alive, nothing else may write the inputs, and nothing else may touch the outputs or the workspace.
    unsafe fn launch(
        &self,
        device: &Device,
        outputs: &[ViewMut],
        workspace: &ViewMut,
        stream: *mut c_void,
    ) -> Result<()> {
        let checked = self.check()?;
        let call = Call::new(&checked, device, outputs)?;
        if device.checks_indices {
            checked.check_indices()?;
        }
        // SAFETY: the caller's promise is the same.
        unsafe { call.launch(workspace, stream) }
    }
}

/// Runs `op` into new tensors.
pub(crate) fn run_all(op: &impl Op, device: &Device) -> Result<Vec<Tensor>> {
    let allocate = |spec: OutputSpec| Tensor::empty(device, spec.dtype, &spec.shape);
    let mut outputs: Vec<_> = op.outputs()?.into_iter().map(allocate).collect::<Result<_>>()?;
    op.run_into(device, &mut outputs.iter_mut().map(Tensor::view_mut).collect::<Vec<_>>())?;
    Ok(outputs)
}

/// Runs `op` into new tensors, and returns its first output and the one that it may have after that.
pub(crate) fn run_owned(op: &impl Op, device: &Device) -> Result<(Tensor, Option<Tensor>)> {
    run_all(op, device).map(|mut outputs| (outputs.remove(0), outputs.pop()))
}

/// A call whose tensors have passed every check but that of the indices.
pub(crate) struct Call<'c, C> {
    op: &'c C,
    device: &'c Device,
    outputs: Vec<&'c View<'c>>,
    read: Vec<Argument<'c>>,
    written: Vec<Argument<'c>>,
}

impl<'c, C: Dispatch> Call<'c, C> {
    fn new(op: &'c C, device: &'c Device, outputs: &'c [ViewMut]) -> Result<Self> {
        Self::with_specs(op, device, outputs, &op.outputs())
    }

    pub fn with_specs(op: &'c C, device: &'c Device, outputs: &'c [ViewMut], specs: &[OutputSpec]) -> Result<Self> {
        let read = op.inputs();
        let mut written = op.updated();
        if specs.len() != outputs.len() {
            let names: Vec<_> = specs.iter().map(|spec| spec.name).collect();
            return Err(Error::shape("outputs", format!("are {} tensors, but must be {names:?}", outputs.len())));
        }
        for (spec, output) in specs.iter().zip(outputs) {
            written.push(named(spec.name, &output.view).of_type(&[spec.dtype])?.shaped("its shape", &spec.shape)?);
        }
        read.iter().chain(&written).try_for_each(|argument| argument.check_placement(device.memory()))?;
        for (index, argument) in written.iter().enumerate() {
            argument.check_exclusive(read.iter().chain(&written[..index]).copied())?;
        }
        Ok(Self { op, device, outputs: outputs.iter().map(|output| &output.view).collect(), read, written })
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Argument<'c>> {
        self.read.iter().chain(&self.written)
    }

    fn has_work(&self) -> bool {
        self.written.iter().any(|argument| !argument.view.is_empty())
    }

    pub fn plan(&self, workspace: u64) -> Result<Plan> {
        let mut planner = Planner::new(self.device, workspace)?;
        if self.has_work() && !matches!(self.device.backend, Backend::Cpu) {
            self.op.plan(&self.outputs, &mut planner)?;
        }
        Ok(planner.finish())
    }

    /// Launches with a workspace of its own, and waits.
    ///
    /// # Safety
    /// `stream` must be null or alive. On the `cpu` back end, the indices must have been checked.
    unsafe fn run(&self, stream: *mut c_void) -> Result<()> {
        let mut workspace = Tensor::empty(self.device, DType::U8, &[self.plan(UNALLOCATED)?.workspace_bytes()])?;
        // SAFETY: everything stays borrowed until the wait, which follows even a launch that failed half way.
        unsafe {
            let launched = self.launch(&workspace.view_mut(), stream);
            launched.and(if let Backend::Cuda(gpu) = self.device.backend { gpu.wait_for(stream) } else { Ok(()) })
        }
    }

    /// # Safety
    /// As for [`Op::launch`]. On the `cpu` back end, the indices must have been checked.
    unsafe fn launch(&self, workspace: &ViewMut, stream: *mut c_void) -> Result<()> {
        let plan = self.plan(workspace.view.address)?;
        let workspace = named("workspace", &workspace.view);
        self.check_workspace(workspace, plan.workspace_bytes())?;
        // SAFETY: the caller's promise is the same, and the plan is for this workspace.
        unsafe { self.execute(&plan, (plan.workspace_bytes() > 0).then_some(workspace), stream) }
    }

    /// # Safety
    /// As for [`launch`](Self::launch). `plan` must be this call's, for this checked `workspace`.
    pub unsafe fn execute(&self, plan: &Plan, workspace: Option<Argument>, stream: *mut c_void) -> Result<()> {
        // SAFETY: the plan stays inside the checked tensors, which the caller keeps alive and undisturbed.
        unsafe {
            match self.device.backend {
                Backend::Cpu if self.has_work() => self.op.compute(&self.outputs),
                Backend::Cpu => Ok(()),
                #[cfg(feature = "sim")]
                Backend::Sim => {
                    crate::backend::sim::run(plan, &self.read, &[&self.written, workspace.as_slice()].concat())
                }
                Backend::Cuda(gpu) => gpu.launch(plan, self.tensors().chain(&workspace), stream),
            }
        }
    }

    fn check_workspace(&self, workspace: Argument, needed: usize) -> Result<()> {
        let view = workspace.view;
        workspace.sizes::<1>("a vector")?;
        if needed == 0 {
            return Ok(());
        }
        if view.span() < needed {
            return Err(Error::shape("workspace", format!("has {} bytes, but the call needs {needed}", view.span())));
        }
        if view.memory != self.device.memory()
            || view.strides[..] != [1]
            || view.address == 0
            || !view.has_rows_aligned_to(16)
        {
            return Err(Error::layout(
                "workspace",
                format!("must be contiguous and aligned to 16 bytes, in {}", self.device.memory()),
            ));
        }
        workspace.check_exclusive(self.tensors().copied())
    }
}
