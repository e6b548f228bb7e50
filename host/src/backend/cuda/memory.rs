//! The GPU's memory.

use cust::sys::CUpointer_attribute::*;
use cust::sys::{self, CUmemorytype, CUresult};

use super::{Gpu, check};
use crate::check::Argument;
use crate::{Error, Result, View};

#[derive(Debug)]
pub struct Allocation {
    gpu: &'static Gpu,
    pub address: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Ok(_restore) = self.gpu.enter() {
            // SAFETY: the address came from `cuMemAlloc`, and its tensor is gone.
            unsafe { sys::cuMemFree_v2(self.address) };
        }
    }
}

impl Gpu {
    /// Asks the driver whose memory a tensor lies in. A kernel's fault on it would end the whole context.
    pub fn check_holds(&self, &Argument { name, view }: &Argument) -> Result<()> {
        if view.is_empty() || !view.is_foreign {
            return Ok(());
        }
        let mut asked =
            [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_IS_MANAGED];
        let mut answers = [0u32; 3];
        let mut places = answers.each_mut().map(|answer| std::ptr::from_mut(answer).cast());
        // SAFETY: each of these attributes takes four bytes at most. An unknown address gives zeros.
        let status = unsafe { sys::cuPointerGetAttributes(3, asked.as_mut_ptr(), places.as_mut_ptr(), view.address) };
        check("looking up an address", status)?;
        let [kind, ordinal, is_managed] = answers;
        let on_gpu = kind == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32;
        if is_managed != 0 || on_gpu && ordinal == self.ordinal {
            return Ok(());
        }
        let place = if on_gpu { format!("in the memory of cuda:{ordinal}") } else { "in no GPU's memory".into() };
        Err(Error::layout(name, format!("is {place}, but the op runs on cuda:{}", self.ordinal)))
    }

    pub fn allocate(&'static self, bytes: usize) -> Result<Allocation> {
        let (_restore, mut address) = (self.enter()?, 0);
        // SAFETY: the driver writes one address. It refuses a size of 0.
        match unsafe { sys::cuMemAlloc_v2(&mut address, bytes.max(1)) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory { bytes }),
            status => check("allocating", status).map(|()| Allocation { gpu: self, address }),
        }
    }

    /// # Safety
    /// The caller must own as many bytes at `address`.
    pub unsafe fn upload(&self, bytes: &[u8], address: u64) -> Result<()> {
        let _restore = self.enter()?;
        // SAFETY: the caller vouches for the target.
        check("copying to the GPU", unsafe { sys::cuMemcpyHtoD_v2(address, bytes.as_ptr().cast(), bytes.len()) })?;
        // The copy may return early, and a non-blocking stream would not wait for it.
        self.synchronize()
    }

    /// The bytes that `view` spans, once the default stream has got there.
    pub fn download(&self, view: &View) -> Result<Vec<u8>> {
        let (_restore, mut bytes) = (self.enter()?, vec![0u8; view.span()]);
        // SAFETY: the buffer is as large as the copy.
        let status = unsafe { sys::cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), view.address, bytes.len()) };
        check("copying from the GPU", status).map(|()| bytes)
    }
}
