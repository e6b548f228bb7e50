//! The kernels' PTX, which is part of the library, and loading it onto a GPU.

use std::io::{BufRead, BufReader, read_to_string};
use std::sync::PoisonError;

use cust::module::Module;
use cust::sys::{self, CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES};
use flate2::read::GzDecoder;
use include_dir::{Dir, File, include_dir};
use ndarray::parallel::prelude::*;

use super::{Gpu, check, failure};
use crate::Result;

/// One folder a family of kernels, and in it one file a kernel.
static PTX: Dir = include_dir!("$CARGO_MANIFEST_DIR/ptx");

/// A kernel whose module stays loaded for ever.
#[derive(Clone, Copy, Debug)]
pub struct Function(pub sys::CUfunction);

// SAFETY: the driver lets any thread use a function's handle.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

fn files() -> impl Iterator<Item = (&'static str, &'static File<'static>)> {
    let named = |file: &'static File| Some((file.path().file_name()?.to_str()?.strip_suffix(".ptx.gz")?, file));
    PTX.dirs().flat_map(Dir::files).filter_map(named)
}

/// The kernels that the ops may run, with or without Hopper's.
pub fn kernels(hopper: bool) -> Vec<&'static str> {
    let is_general = |file: &File| {
        let mut header = BufReader::new(GzDecoder::new(file.contents())).lines().map_while(|line| line.ok()).take(4);
        header.any(|line| line == ".target sm_80")
    };
    let serves = |file: &File| !file.path().starts_with("conformance") && (hopper || is_general(file));
    files().filter(|(_, file)| serves(file)).map(|(name, _)| name).collect()
}

impl Gpu {
    pub fn preload(&self, hopper: bool) -> Result<()> {
        kernels(hopper).into_par_iter().try_for_each(|kernel| {
            let _restore = self.enter()?;
            self.function(kernel).map(drop)
        })
    }

    /// Loads the kernel, if this is its first use. The GPU's context must be the thread's.
    pub fn function(&self, kernel: &'static str) -> Result<Function> {
        if let Some(&function) = self.functions.read().unwrap_or_else(PoisonError::into_inner).get(kernel) {
            return Ok(function);
        }
        // Compiling takes a while, and holds no lock. Two threads may both do it, which only wastes a module.
        let function = load(kernel, self.overlaps_launches)?;
        Ok(*self.functions.write().unwrap_or_else(PoisonError::into_inner).entry(kernel).or_insert(function))
    }
}

/// A kernel's PTX, and the shared memory that its first line asks for.
fn source(kernel: &str) -> Option<(String, i32)> {
    let ptx = read_to_string(GzDecoder::new(files().find(|(name, _)| *name == kernel)?.1.contents())).ok()?;
    let shared_bytes = ptx.lines().next()?.split(' ').find_map(|word| word.parse().ok())?;
    Some((ptx, shared_bytes))
}

fn load(kernel: &str, overlaps_launches: bool) -> Result<Function> {
    let action = format!("loading {kernel}");
    let (mut ptx, shared_bytes) = source(kernel).ok_or_else(|| failure(&action, "this build has no PTX for it"))?;
    if overlaps_launches {
        ptx = ptx.replace(".target sm_80", ".target sm_90").replace("// griddepcontrol", "griddepcontrol");
    }
    let module = Box::leak(Box::new(Module::from_ptx(ptx, &[]).map_err(|status| failure(&action, status))?));
    let function = module.get_function(kernel).map_err(|status| failure(&action, status))?.to_raw();
    // SAFETY: the function is alive.
    let status =
        unsafe { sys::cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes) };
    check(&action, status).map(|()| Function(function))
}
