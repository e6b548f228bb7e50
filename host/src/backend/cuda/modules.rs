//! The kernels' PTX, which is part of the library, and loading it onto a GPU.

use std::ffi::{CStr, CString};
use std::io::read_to_string;
use std::sync::PoisonError;

use ferrokern_kernels::KernelInfo;
use flate2::read::GzDecoder;
use include_dir::{Dir, File, include_dir};

use super::Gpu;
use super::api::{self, Handle, Status, check, failure};
use crate::Result;
use crate::backend::cpu::in_parallel;

/// One folder a family of kernels, and in it one file a kernel.
static PTX: Dir = include_dir!("$CARGO_MANIFEST_DIR/ptx");

const CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
const CU_JIT_ERROR_LOG_BUFFER: u32 = 5;
const CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES: u32 = 6;
/// The most of the JIT's log that an error quotes.
const LOG_BYTES: usize = 2048;

fn files() -> impl Iterator<Item = (&'static str, &'static File<'static>)> {
    let named = |file: &'static File| Some((file.path().file_name()?.to_str()?.strip_suffix(".ptx.gz")?, file));
    PTX.dirs().flat_map(Dir::files).filter_map(named)
}

impl Gpu {
    pub fn preload(&self, kernels: Vec<&KernelInfo>) -> Result<()> {
        in_parallel(kernels.into_iter(), 0, |kernel| {
            let _restore = self.enter()?;
            self.function(kernel).map(drop)
        })
    }

    /// Loads the kernel for good, if this is its first use. The GPU's context must be the thread's.
    pub fn function(&self, kernel: &KernelInfo) -> Result<Handle> {
        if let Some(&function) = self.functions.read().unwrap_or_else(PoisonError::into_inner).get(kernel.name) {
            return Ok(function);
        }
        // Compiling takes a while, and holds no lock. Two threads may both do it, which only wastes a module.
        let function = load(kernel, self.is_hopper)?;
        Ok(*self.functions.write().unwrap_or_else(PoisonError::into_inner).entry(kernel.name).or_insert(function))
    }
}

fn source(kernel: &str) -> Option<String> {
    read_to_string(GzDecoder::new(files().find(|(name, _)| *name == kernel)?.1.contents())).ok()
}

fn load(info: &KernelInfo, is_hopper: bool) -> Result<Handle> {
    let kernel = info.name;
    let shared_bytes = info.shared_bytes as i32;
    let action = format!("loading {kernel}");
    let mut ptx = source(kernel).ok_or_else(|| failure(&action, "this build has no PTX for it"))?;
    if is_hopper {
        ptx = ptx.replace(".target sm_80", ".target sm_90");
        ptx = ptx.replace("// griddepcontrol", "griddepcontrol").replace("// barrier.cluster", "barrier.cluster");
    }
    let ptx = CString::new(ptx).map_err(|error| failure(&action, error))?;
    #[cfg(feature = "cust")]
    let loaded = super::cust_loader::load(&ptx, kernel);
    #[cfg(not(feature = "cust"))]
    let loaded = None;
    let function = loaded.map_or_else(|| load_with_log(&action, &ptx, kernel), Ok)?;
    // SAFETY: the function is alive.
    let status =
        unsafe { api::cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes) };
    check(&action, status).map(|()| function)
}

/// Loads a kernel by our own calls, whose failure has the driver's status and the JIT's log.
fn load_with_log(action: &str, ptx: &CStr, kernel: &str) -> Result<Handle> {
    let name = CString::new(kernel).map_err(|error| failure(action, error))?;
    let mut log = [0u8; LOG_BYTES];
    let options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values = [log.as_mut_ptr().expose_provenance(), log.len()];
    let mut module = Handle::default();
    // SAFETY: each of the two options has its value, and the log is as long as the second says.
    let status =
        unsafe { api::cuModuleLoadDataEx(&mut module, ptx.as_ptr(), 2, options.as_ptr(), values.as_mut_ptr()) };
    if status != Status::SUCCESS {
        let log = Vec::from_iter(api::text_in(&log).lines().map(str::trim)).join("; ");
        let quote = if log.is_empty() { log } else { format!(". The JIT's log: {log}") };
        return Err(failure(action, format!("{status}{quote}")));
    }

    let mut function = Handle::default();
    // SAFETY: the module is alive, and the driver writes one handle.
    let status = unsafe { api::cuModuleGetFunction(&mut function, module, name.as_ptr()) };
    if status != Status::SUCCESS {
        // SAFETY: nothing else knows of the module.
        unsafe { api::cuModuleUnload(module) };
    }
    check(action, status).map(|()| function)
}

#[test]
fn the_registry_lists_every_module() {
    let mut modules = Vec::from_iter(files().map(|(name, _)| name).filter(|name| !name.starts_with("CONFORMANCE")));
    let mut registered = Vec::from_iter(ferrokern_kernels::all_kernels().map(|kernel| kernel.name));
    modules.sort_unstable();
    registered.sort_unstable();
    assert_eq!(modules, registered);
}
