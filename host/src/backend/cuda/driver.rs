//! Defines the driver's symbols that `cust` and this crate call. Each forwards to `libcuda`, which is opened on first
//! use, so a program builds with no CUDA toolkit and starts with no driver.

#![allow(non_snake_case)]

use std::ffi::c_void;
use std::sync::LazyLock;

use libloading::Library;

type Pointer = *mut c_void;

const NO_DEVICE: u32 = 100;
const UNKNOWN: u32 = 999;
const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

// SAFETY: loading the driver runs only its own initializers.
static DRIVER: LazyLock<Option<Library>> = LazyLock::new(|| unsafe { Library::new(LIBRARY) }.ok());

/// `cust` reads a status as an enum of the codes of CUDA 11.4, so a newer one must not reach it.
fn known(status: u32) -> u32 {
    match status {
        0..=8 | 34 | 100..=102 | 200..=202 | 205..=224 | 300..=304 | 400 | 401 | 500 | 600 => status,
        700..=705 | 708..=720 | 800..=809 | 900..=911 => status,
        _ => UNKNOWN,
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        // In a shared library the symbol must not stand in for the driver's own, which PyTorch calls.
        #[cfg(target_os = "linux")]
        std::arch::global_asm!(concat!(".hidden ", stringify!($name)));

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            static REAL: LazyLock<Option<unsafe extern "C" fn($($type),*) -> u32>> = LazyLock::new(|| {
                // SAFETY: this is the function's signature in `cuda.h`, and the library is never closed.
                Some(*unsafe { DRIVER.as_ref()?.get(stringify!($name).as_bytes()) }.ok()?)
            });
            // SAFETY: the caller keeps the real function's contract.
            REAL.map_or(NO_DEVICE, |real| known(unsafe { real($($argument),*) }))
        }
    )*};
}

forward! {
    cuInit(flags: u32);
    cuDriverGetVersion(version: Pointer);
    cuGetErrorString(error: u32, text: Pointer);
    cuDeviceGet(device: Pointer, ordinal: i32);
    cuDeviceGetName(name: Pointer, length: i32, device: i32);
    cuDeviceGetAttribute(value: Pointer, attribute: u32, device: i32);
    cuDevicePrimaryCtxRetain(context: Pointer, device: i32);
    cuDevicePrimaryCtxRelease_v2(device: i32);
    cuCtxGetCurrent(context: Pointer);
    cuCtxSetCurrent(context: Pointer);
    cuMemAlloc_v2(address: Pointer, bytes: usize);
    cuMemFree_v2(address: u64);
    cuMemcpyHtoD_v2(to: u64, from: Pointer, bytes: usize);
    cuMemcpyDtoH_v2(to: Pointer, from: u64, bytes: usize);
    cuPointerGetAttributes(count: u32, attributes: Pointer, answers: Pointer, address: u64);
    cuStreamIsCapturing(stream: Pointer, status: Pointer);
    cuStreamSynchronize(stream: Pointer);
    cuEventCreate(event: Pointer, flags: u32);
    cuEventRecord(event: Pointer, stream: Pointer);
    cuEventElapsedTime(milliseconds: Pointer, start: Pointer, end: Pointer);
    cuEventDestroy_v2(event: Pointer);
    cuModuleLoadDataEx(module: Pointer, image: Pointer, count: u32, options: Pointer, values: Pointer);
    cuModuleUnload(module: Pointer);
    cuModuleGetFunction(function: Pointer, module: Pointer, name: Pointer);
    cuFuncSetAttribute(function: Pointer, attribute: u32, value: i32);
    cuLaunchKernelEx(config: Pointer, function: Pointer, params: Pointer, extra: Pointer);
    cuTensorMapEncodeTiled(
        map: Pointer, dtype: u32, rank: u32, address: u64, sizes: Pointer, strides: Pointer, box_sizes: Pointer,
        steps: Pointer, interleave: u32, swizzle: u32, l2_promotion: u32, fill: u32
    );
}
