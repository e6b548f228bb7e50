//! Runs an op on candle's tensors, stream and allocator.

use std::cell::RefCell;
use std::ffi::c_void;

use candle_core::{Device, Error, Layout, Result, Shape, Storage, Tensor, bail};
use ferrokern::bindings::{Framework, Value, launch_in};
use ferrokern::{DType, Op, OutputSpec, Plan, View, ViewMut};

use crate::memory;

/// An output that is not yet a tensor, so that it can still become a node of candle's graph.
pub type Output = (Storage, Shape);

/// One tensor of a call.
pub struct Input<'t> {
    pub name: &'t str,
    pub tensor: &'t Tensor,
    pub is_updated: bool,
}

/// The device of a call whose tensors are locked.
pub struct Launcher<'d> {
    theirs: &'d Device,
    pub ours: ferrokern::Device,
    allocated: RefCell<Vec<Output>>,
}

/// Runs `work` with a view of each input, in order. They must all be on `device`.
pub fn with_views<R>(
    device: &Device,
    inputs: &[Input],
    work: impl for<'v> FnOnce(Vec<Value<'v>>, Launcher<'v>) -> Result<R>,
) -> Result<R> {
    let launcher = Launcher { theirs: device, ours: memory::our_device(device)?, allocated: RefCell::default() };
    let tensors: Vec<_> = inputs.iter().map(|input| input.readable(device)).collect::<Result<_>>()?;
    let uses = Vec::from_iter(tensors.iter().zip(inputs).map(|(tensor, input)| (tensor, input.is_updated)));
    memory::with_addresses(device, &uses, |addresses| {
        let view = |((input, tensor), address): ((&Input, &Tensor), u64)| {
            let (dtype, shape, strides) = (input.dtype()?, tensor.dims(), tensor.stride());
            // SAFETY: the storage stays locked for as long as the view lives, against readers too if it is updated. On a GPU,
            // cudarc's events order later uses and the free after the launch. The op refuses views that overlap.
            let value = unsafe {
                match input.is_updated {
                    true => ViewMut::from_raw(&launcher.ours, address, dtype, shape, strides)
                        .map(|view| Value::Updated(view.vouched_for())),
                    false => View::from_raw(&launcher.ours, address, dtype, shape, strides)
                        .map(|view| Value::Tensor(view.vouched_for())),
                }
            };
            value.map_err(Error::wrap)
        };
        let views = inputs.iter().zip(&tensors).zip(addresses).map(view).collect::<Result<_>>()?;
        work(views, launcher)
    })
}

impl Input<'_> {
    /// The tensor, or a copy if it is only read and its last dimension is strided.
    fn readable(&self, device: &Device) -> Result<Tensor> {
        let Self { name, tensor, is_updated } = *self;
        let place = tensor.device().location();
        if place != device.location() {
            bail!("{name} is on {place:?}, but the op runs on {:?}", device.location());
        }
        let is_strided = tensor.stride().last().is_some_and(|&stride| stride != 1);
        if is_strided && !is_updated { tensor.detach().contiguous() } else { Ok(tensor.clone()) }
    }

    fn dtype(&self) -> Result<DType> {
        Ok(match memory::our_type(self.name, self.tensor.dtype())? {
            DType::U8 if self.name == "has_state" => DType::Bool,
            dtype => dtype,
        })
    }
}

impl Launcher<'_> {
    /// Starts an op on the views that came with this launcher.
    pub fn launch(self, op: &impl Op) -> Result<Vec<Output>> {
        // SAFETY: the stream is the device's own, and the views are ordered on it. So is the workspace's free.
        let count = unsafe { launch_in(op, &self.ours, &self) }?;
        let mut allocated = self.allocated.into_inner();
        // Lending them once more records the launch as their latest write, for other streams to wait on.
        allocated.iter_mut().try_for_each(|(storage, _)| memory::write(storage, self.theirs, &mut |_| Ok(())))?;
        allocated.truncate(count);
        Ok(allocated)
    }
}

impl Framework for Launcher<'_> {
    type Error = Error;

    fn error(error: ferrokern::Error) -> Error {
        Error::wrap(error)
    }

    fn allocate(&self, dtype: DType, sizes: &[usize]) -> Result<ViewMut<'_>> {
        let shape = Shape::from_dims(sizes);
        let layout = Layout::contiguous(&shape);
        // SAFETY: an op writes every element of its outputs, and reads of its workspace only what it has written.
        let storage = unsafe { memory::allocate(self.theirs, memory::their_type(dtype), &shape) }?;
        let mut allocated = self.allocated.borrow_mut();
        let (storage, _) = allocated.push_mut((storage, shape));
        let mut start = 0;
        memory::write(storage, self.theirs, &mut |address| {
            start = address;
            Ok(())
        })?;
        // SAFETY: the launcher owns the storage, whose elements never move.
        unsafe { ViewMut::from_raw(&self.ours, start, dtype, sizes, layout.stride()) }
            .map(ViewMut::vouched_for)
            .map_err(Error::wrap)
    }

    fn approves(&self, _: &Plan, _: &[OutputSpec]) -> Result<bool> {
        Ok(true)
    }

    fn launch(&self, launch: impl FnOnce(*mut c_void) -> ferrokern::Result<()>) -> Result<()> {
        launch(memory::stream_of(self.theirs)).map_err(Error::wrap)
    }
}
