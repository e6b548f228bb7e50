//! The GPU's memory.

use std::ptr::null_mut;

use super::Gpu;
use super::api::{self, Status, check};
use crate::backend::cpu::filled;
use crate::check::Argument;
use crate::{Error, Result, View};

const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: u32 = 2;
const CU_POINTER_ATTRIBUTE_IS_MANAGED: u32 = 8;
const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: u32 = 9;
const CU_MEMORYTYPE_DEVICE: u32 = 2;
const CU_STREAM_CAPTURE_MODE_RELAXED: u32 = 2;

#[derive(Debug)]
pub struct Allocation {
    gpu: &'static Gpu,
    pub address: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Ok(_restore) = self.gpu.enter() else { return };
        // A garbage collector may get here while this thread or another captures a graph. A free invalidates that
        // capture, unless the thread that frees is in relaxed mode.
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: each exchange reads and writes one mode. The address came from `cuMemAlloc`, and its tensor is gone.
        unsafe {
            api::cuThreadExchangeStreamCaptureMode(&mut mode);
            api::cuMemFree_v2(self.address);
            api::cuThreadExchangeStreamCaptureMode(&mut mode);
        }
    }
}

impl Gpu {
    /// Asks the driver whose memory a tensor lies in. A kernel's fault on it would end the whole context.
    pub fn check_holds(&self, &Argument { name, view }: &Argument) -> Result<()> {
        let asked =
            [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_IS_MANAGED];
        let mut answers = [0u32; 3];
        let places = answers.each_mut().map(std::ptr::from_mut);
        // SAFETY: each of these attributes takes four bytes at most. An unknown address gives zeros.
        let status = unsafe { api::cuPointerGetAttributes(3, asked.as_ptr(), places.as_ptr(), view.address) };
        check("looking up an address", status)?;
        let [kind, ordinal, is_managed] = answers;
        let on_gpu = kind == CU_MEMORYTYPE_DEVICE;
        if is_managed != 0 || on_gpu && ordinal == self.ordinal {
            return Ok(());
        }
        let place = if on_gpu { format!("in the memory of cuda:{ordinal}") } else { "in no GPU's memory".into() };
        Err(Error::layout(name, format!("is {place}, but the op runs on cuda:{}", self.ordinal)))
    }

    pub fn allocate(&'static self, bytes: usize) -> Result<Allocation> {
        let _restore = self.enter()?;
        let mut address = 0;
        // SAFETY: the driver writes one address. It refuses a size of 0.
        match unsafe { api::cuMemAlloc_v2(&mut address, bytes.max(1)) } {
            Status::OUT_OF_MEMORY => Err(Error::OutOfMemory { bytes }),
            status => check("allocating", status).map(|()| Allocation { gpu: self, address }),
        }
    }

    /// # Safety
    /// The caller must own as many bytes at `address`.
    pub unsafe fn upload(&self, bytes: &[u8], address: u64) -> Result<()> {
        let _restore = self.enter()?;
        // SAFETY: the caller vouches for the target.
        check("copying to the GPU", unsafe { api::cuMemcpyHtoD_v2(address, bytes.as_ptr(), bytes.len()) })?;
        // The copy may return early, and a non-blocking stream would not wait for it.
        self.synchronize()
    }

    /// The bytes that a copy within its memory reads and writes in a second.
    pub fn copy_rate(&'static self) -> Result<f64> {
        /// Far more than any GPU's L2 holds.
        const BYTES: usize = 1 << 29;
        const COPIES: usize = 8;
        let [to, from] = [self.allocate(BYTES)?, self.allocate(BYTES)?];
        // SAFETY: both allocations have that size, and outlive the wait in `time`.
        let copy =
            || check("copying", unsafe { api::cuMemcpyDtoDAsync_v2(to.address, from.address, BYTES, null_mut()) });
        self.time(copy)?;
        let time = self.time(|| (0..COPIES).try_for_each(|_| copy()))?;
        Ok((2 * BYTES * COPIES) as f64 / time.as_secs_f64())
    }

    /// The bytes that `view` spans, once the default stream has got there.
    pub fn download(&self, view: &View) -> Result<Vec<u8>> {
        let _restore = self.enter()?;
        let mut bytes = filled(view.span(), 0)?;
        // SAFETY: the buffer is as large as the copy.
        let status = unsafe { api::cuMemcpyDtoH_v2(bytes.as_mut_ptr(), view.address, bytes.len()) };
        check("copying from the GPU", status).map(|()| bytes)
    }
}
