//! Launches an op for a framework that allocates its outputs and its workspace, as PyTorch and candle do.

use std::cell::Cell;
use std::ffi::c_void;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::check::named;
use crate::op::{Call, Checked, Dispatch, UNALLOCATED};
use crate::{DType, Device, Error, Op, OutputSpec, Plan, Result, ViewMut};

const REMEMBERED_CALLS: usize = 64;

thread_local! {
    /// The workspaces of recent calls, each with the hash of its call's shapes. A plan needs the workspace's address and
    /// gives its size, so only a call that can guess the size gets by with one plan.
    static WORKSPACE_BYTES: [Cell<(u64, usize)>; REMEMBERED_CALLS] = const { [const { Cell::new((0, 0)) }; REMEMBERED_CALLS] };
}

/// A framework that owns a call's memory and its stream.
pub trait Framework {
    /// Its own errors.
    type Error;

    /// Turns one of ours into those.
    fn error(error: Error) -> Self::Error;

    /// A new contiguous tensor, aligned to 16 bytes on a GPU. The outputs are asked for first, in order, and then any workspaces.
    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<ViewMut<'_>, Self::Error>;

    /// Whether the call shall run, now that its plan is known.
    fn approves(&self, plan: &Plan, outputs: &[OutputSpec]) -> Result<bool, Self::Error>;

    /// Calls `launch` with its stream, on this thread.
    fn launch(&self, launch: impl FnOnce(*mut c_void) -> Result<()>) -> Result<(), Self::Error>;
}

/// [`Op::outputs`], [`Op::plan`] and [`Op::launch`] with one check, and as a rule with one plan. It returns the number of
/// outputs.
///
/// # Safety
/// As for [`Op::launch`], on the framework's stream and tensors.
pub unsafe fn launch_in<F: Framework>(op: &impl Op, device: &Device, framework: &F) -> Result<usize, F::Error> {
    let checked = op.check().map_err(F::error)?;
    let specs = checked.outputs();
    let outputs = specs.iter().map(|spec| framework.allocate(spec.dtype, &spec.shape));
    let outputs: Vec<_> = outputs.collect::<Result<_, _>>()?;
    let call = Call::with_specs(&checked, device, &outputs, &specs).map_err(F::error)?;
    let (plan, workspace) = plan_with_workspace(&call, framework)?;
    if framework.approves(&plan, &specs)? {
        framework.launch(|stream| {
            if device.checks_indices {
                checked.check_indices()?;
            }
            let workspace = workspace.as_ref().map(|workspace| named("workspace", &workspace.view));
            // SAFETY: the caller's promise is the same. The plan is for this workspace, which is new and large enough.
            unsafe { call.execute(&plan, workspace, stream) }
        })?;
    }
    Ok(specs.len())
}

fn plan_with_workspace<'f, F: Framework>(
    call: &Call<impl Dispatch>,
    framework: &'f F,
) -> Result<(Plan, Option<ViewMut<'f>>), F::Error> {
    let fold = |hash: u64, size: &usize| hash.rotate_left(11) ^ *size as u64;
    let shapes = call.tensors().flat_map(|tensor| &tensor.view.shape).fold(0, fold);
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(shapes);
    let place = hash as usize % REMEMBERED_CALLS;
    let (earlier_hash, earlier_bytes) = WORKSPACE_BYTES.with(|recent| recent[place].get());

    let mut bytes = if earlier_hash == hash { earlier_bytes } else { 0 };
    loop {
        let workspace = (bytes > 0).then(|| framework.allocate(DType::U8, &[bytes])).transpose()?;
        let plan =
            call.plan(workspace.as_ref().map_or(UNALLOCATED, |workspace| workspace.view.address)).map_err(F::error)?;
        if plan.workspace_bytes() <= bytes {
            WORKSPACE_BYTES.with(|recent| recent[place].set((hash, plan.workspace_bytes())));
            return Ok((plan, workspace));
        }
        bytes = plan.workspace_bytes();
    }
}
