//! The driver's functions, as `cuda.h` declares them.
//!
//! A status is a plain integer here. The bindings of `cust` make it an enum of the codes of CUDA 11.4, of which a newer
//! code would be an invalid value.

#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{CStr, c_char, c_void};
use std::fmt;
use std::sync::{LazyLock, OnceLock};

use libloading::Library;

use super::launch::LaunchConfig;
use crate::{Error, Result};

/// A context, module, function or event. Any thread may use it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Handle(pub usize);

/// `CUresult`. It prints with the driver's own name and text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(pub u32);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const OUT_OF_MEMORY: Self = Self(2);
    pub const STUB_LIBRARY: Self = Self(34);
    pub const NO_DEVICE: Self = Self(100);
    pub const INVALID_DEVICE: Self = Self(101);

    /// What `cuGetErrorName` or `cuGetErrorString` says of it.
    fn ask(self, question: unsafe fn(Status, *mut *const c_char) -> Status) -> Option<String> {
        let mut answer = std::ptr::null();
        // SAFETY: the driver writes one pointer.
        let is_known = unsafe { question(self, &mut answer) } == Self::SUCCESS && !answer.is_null();
        // SAFETY: it points to a constant C string in the driver, which is never closed.
        is_known.then(|| unsafe { CStr::from_ptr(answer) }.to_string_lossy().into_owned())
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.ask(cuGetErrorName), self.ask(cuGetErrorString)) {
            (Some(name), Some(text)) => write!(f, "{name} ({}), {text}", self.0),
            _ => write!(f, "status {}", self.0),
        }
    }
}

/// Turns a status of the driver into a result.
pub fn check(action: &str, status: Status) -> Result<()> {
    if status == Status::SUCCESS { Ok(()) } else { Err(failure(action, status)) }
}

pub fn failure(action: &str, status: impl fmt::Display) -> Error {
    Error::Driver { action: action.into(), status: status.to_string() }
}

/// Finds a function in `libcuda`, which is opened on first use, so a program builds with no CUDA toolkit and starts with
/// no driver.
///
/// # Safety
/// `F` must be the function's type.
unsafe fn find<F: Copy>(name: &str) -> Option<F> {
    const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    // SAFETY: loading the driver runs only its own initializers.
    static DRIVER: LazyLock<Option<Library>> = LazyLock::new(|| unsafe { Library::new(LIBRARY) }.ok());
    // SAFETY: the caller vouches for the type, and the library is never closed.
    Some(*unsafe { DRIVER.as_ref()?.get(name.as_bytes()) }.ok()?)
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        /// # Safety
        /// The caller must keep the contract that `cuda.h` gives this function.
        pub unsafe fn $name($($argument: $type),*) -> Status {
            type Function = unsafe extern "C" fn($($type),*) -> Status;
            static FOUND: OnceLock<Option<Function>> = OnceLock::new();
            // SAFETY: this is the function's type in `cuda.h`.
            let Some(real) = FOUND.get_or_init(|| unsafe { find(stringify!($name)) }) else {
                return Status::NO_DEVICE;
            };
            // SAFETY: the caller keeps the function's contract.
            unsafe { real($($argument),*) }
        }
    )*};
}

functions! {
    cuInit(flags: u32);
    cuDriverGetVersion(version: *mut i32);
    cuGetErrorName(status: Status, name: *mut *const c_char);
    cuGetErrorString(status: Status, text: *mut *const c_char);
    cuDeviceGet(device: *mut i32, ordinal: i32);
    cuDeviceGetName(name: *mut u8, length: i32, device: i32);
    cuDeviceGetAttribute(value: *mut i32, attribute: u32, device: i32);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: i32);
    cuCtxGetCurrent(context: *mut Handle);
    cuCtxSetCurrent(context: Handle);
    cuMemAlloc_v2(address: *mut u64, bytes: usize);
    cuMemFree_v2(address: u64);
    cuMemcpyHtoD_v2(to: u64, from: *const u8, bytes: usize);
    cuMemcpyDtoH_v2(to: *mut u8, from: u64, bytes: usize);
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: *mut c_void);
    cuPointerGetAttributes(count: u32, attributes: *const u32, answers: *const *mut u32, address: u64);
    cuThreadExchangeStreamCaptureMode(mode: *mut u32);
    cuStreamIsCapturing(stream: *mut c_void, status: *mut u32);
    cuStreamSynchronize(stream: *mut c_void);
    cuEventCreate(event: *mut Handle, flags: u32);
    cuEventRecord(event: Handle, stream: *mut c_void);
    cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle);
    cuEventDestroy_v2(event: Handle);
    cuModuleLoadDataEx(module: *mut Handle, image: *const c_char, count: u32, options: *const u32, values: *mut usize);
    cuModuleUnload(module: Handle);
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    cuFuncSetAttribute(function: Handle, attribute: u32, value: i32);
    cuLaunchKernelEx(config: &LaunchConfig, function: Handle, arguments: *mut *mut c_void, extra: *mut c_void);
    cuTensorMapEncodeTiled(
        map: *mut c_void, dtype: u32, rank: u32, address: u64, sizes: *const u64, strides: *const u64,
        box_sizes: *const u32, steps: *const u32, interleave: u32, swizzle: u32, l2_promotion: u32, fill: u32
    );
}

/// The text that the driver has left in a zeroed `buffer`.
pub fn text_in(buffer: &[u8]) -> String {
    String::from_utf8_lossy(CStr::from_bytes_until_nul(buffer).map_or(buffer, CStr::to_bytes)).into_owned()
}
