//! Views of `cust`'s buffers.

use bytemuck::Pod;
use cust::memory::{DeviceBuffer, DeviceCopy};

use crate::{DType, Device, Error, Result, View, ViewMut};

pub fn check_is_gpu(device: &Device) -> Result<()> {
    if device.is_gpu() { Ok(()) } else { Err(Error::value("device", format!("is {device}, but cust needs a GPU"))) }
}

impl<'a> View<'a> {
    /// A contiguous tensor at the start of a `buffer` on `device`. Its bytes are read as `dtype`, so u16 can hold bf16.
    pub fn from_cust<T: DeviceCopy + Pod>(
        device: &Device,
        buffer: &'a DeviceBuffer<T>,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        check_is_gpu(device)?;
        let mut view = Self::contiguous(device.memory(), buffer.as_device_ptr().as_raw(), dtype, shape)?;
        // A buffer does not know its GPU, so each launch asks the driver.
        view.is_foreign = true;
        let bytes = buffer.len() * size_of::<T>();
        let problem = || format!("{shape:?} of {dtype} takes {} bytes, but the buffer has {bytes}", view.span());
        if view.span() <= bytes { Ok(view) } else { Err(Error::shape("shape", problem())) }
    }
}

impl<'a> ViewMut<'a> {
    /// As [`View::from_cust`], to write.
    pub fn from_cust<T: DeviceCopy + Pod>(
        device: &Device,
        buffer: &'a mut DeviceBuffer<T>,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        View::from_cust(device, buffer, dtype, shape).map(Self::new)
    }
}
