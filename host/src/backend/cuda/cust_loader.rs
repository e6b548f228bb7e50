//! Loads a kernel with Rust-CUDA's `cust`.
//!
//! The three driver symbols that it calls are defined here. So no program needs to link `libcuda`, and no newer status
//! reaches `cust`'s enum.

#![allow(non_snake_case)]

use std::ffi::{CStr, c_char};

use cust::module::Module;

use super::api::{self, Handle, Status};

/// The kernel, whose module stays loaded for ever. It gives no error, as `cust` drops many statuses and the JIT's log.
pub fn load(ptx: &CStr, kernel: &str) -> Option<Handle> {
    let module = Module::from_ptx_cstr(ptx, &[]).ok()?;
    let function = module.get_function(kernel).ok()?.to_raw();
    std::mem::forget(module);
    Some(Handle(function.expose_provenance()))
}

/// `cust` reads a status as an enum of the codes of CUDA 11.4, so a newer one must not reach it.
fn known(status: Status) -> Status {
    const UNKNOWN: Status = Status(999);
    match status.0 {
        0..=8 | 34 | 100..=102 | 200..=202 | 205..=224 | 300..=304 | 400 | 401 | 500 | 600 => status,
        700..=705 | 708..=720 | 800..=809 | 900..=911 => status,
        _ => UNKNOWN,
    }
}

/// Defines the driver's symbols that `cust` links to.
macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        // In a shared library the symbol must not stand in for the driver's own, which PyTorch calls.
        #[cfg(target_os = "linux")]
        std::arch::global_asm!(concat!(".hidden ", stringify!($name)));

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            // SAFETY: the caller keeps the real function's contract.
            known(unsafe { api::$name($($argument),*) })
        }
    )*};
}

forward! {
    cuModuleLoadDataEx(module: *mut Handle, image: *const c_char, count: u32, options: *const u32, values: *mut usize);
    cuModuleUnload(module: Handle);
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
}
