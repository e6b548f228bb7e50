//! Executes a plan on a GPU, through `cust` and the driver API.

#[cfg(feature = "dynamic-driver")]
mod driver;
mod launch;
mod memory;
mod modules;

pub use memory::Allocation;
pub use modules::kernels;

use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError, RwLock};
use std::time::Duration;

use cust::context::{Context, ContextHandle};
use cust::device::{Device, DeviceAttribute};
use cust::error::CudaError;
use cust::sys::{self, CUresult};
use cust::{CudaApiVersion, CudaFlags};

use crate::device::Properties;
use crate::{Error, Result};

const OLDEST_DRIVER: i32 = 12;
const OLDEST_CAPABILITY: i32 = 8;
const HOPPER: (i32, i32) = (9, 0);
/// From this driver on, a graph can capture launches that overlap.
const OVERLAPPING_DRIVER: (i32, i32) = (12, 3);

/// The GPUs in use. They are never closed, as kernels may still be running when the last handle goes.
static OPEN: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub struct Gpu {
    pub ordinal: u32,
    pub name: String,
    /// Its compute capability and its driver, in words.
    pub details: String,
    pub properties: Properties,
    /// Whether a kernel's blocks move in while the earlier kernel ends: programmatic dependent launch.
    overlaps_launches: bool,
    /// The primary context, which PyTorch and the runtime API use too.
    context: Context,
    functions: RwLock<HashMap<&'static str, modules::Function>>,
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        self.ordinal == other.ordinal
    }
}

/// Turns a status of the driver into a result.
fn check(action: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(action, status)) }
}

/// Only `Debug` is safe on `cust`'s errors: `Display` asks the driver, and panics where there is none.
fn failure(action: &str, status: impl std::fmt::Debug) -> Error {
    Error::Driver { action: action.into(), status: format!("{status:?}") }
}

/// Gives the thread its earlier context back when dropped.
struct Restore(sys::CUcontext);

impl Restore {
    fn current() -> Result<Self> {
        let mut context = null_mut();
        // SAFETY: the driver writes one handle.
        check("reading the context", unsafe { sys::cuCtxGetCurrent(&mut context) }).map(|()| Self(context))
    }
}

impl Drop for Restore {
    fn drop(&mut self) {
        // SAFETY: the handle is null, or was the thread's context a moment ago.
        unsafe { sys::cuCtxSetCurrent(self.0) };
    }
}

impl Gpu {
    pub fn open(ordinal: u32) -> Result<&'static Self> {
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = open.iter().find(|gpu| gpu.ordinal == ordinal) {
            return Ok(gpu);
        }
        let gpu = Box::leak(Box::new(Self::new(ordinal)?));
        open.push(gpu);
        Ok(gpu)
    }

    fn new(ordinal: u32) -> Result<Self> {
        let unusable = |reason: String| Error::NoGpu { reason };
        let failed = |status: CudaError| match status {
            CudaError::NoDevice => unusable("no NVIDIA driver is installed, or it sees no GPU".into()),
            CudaError::InvalidDevice => unusable(format!("there is no GPU number {ordinal}")),
            other => unusable(format!("the driver answers {other:?}")),
        };
        cust::init(CudaFlags::empty()).map_err(failed)?;
        let version = CudaApiVersion::get().map_err(failed)?;
        let cuda = format!("CUDA {}.{}", version.major(), version.minor());
        if version.major() < OLDEST_DRIVER {
            return Err(unusable(format!("the driver is for {cuda}, but {OLDEST_DRIVER}.0 is needed")));
        }

        let device = Device::get_device(ordinal).map_err(failed)?;
        let (name, attribute) =
            (device.name().map_err(failed)?, |attribute| device.get_attribute(attribute).map_err(failed));
        let (major, minor) =
            (attribute(DeviceAttribute::ComputeCapabilityMajor)?, attribute(DeviceAttribute::ComputeCapabilityMinor)?);
        if major < OLDEST_CAPABILITY {
            return Err(unusable(format!(
                "{name} has compute capability {major}.{minor}, but {OLDEST_CAPABILITY}.0 is needed"
            )));
        }
        let multiprocessors = attribute(DeviceAttribute::MultiprocessorCount)? as u32;
        let properties = Properties::new(multiprocessors, (major, minor) == HOPPER);

        let _restore = Restore::current()?;
        Ok(Self {
            ordinal,
            name,
            details: format!(
                "compute capability {major}.{minor}, {multiprocessors} multiprocessors, a driver for {cuda}"
            ),
            overlaps_launches: properties.hopper && (version.major(), version.minor()) >= OVERLAPPING_DRIVER,
            properties,
            context: Context::new(device).map_err(failed)?,
            functions: RwLock::default(),
        })
    }

    /// Makes this GPU's context the thread's, until the result is dropped.
    fn enter(&self) -> Result<Restore> {
        let restore = Restore::current()?;
        // SAFETY: the context is retained for ever.
        check("entering the context", unsafe { sys::cuCtxSetCurrent(self.context.get_inner()) }).map(|()| restore)
    }

    /// Waits for the default stream.
    pub fn synchronize(&self) -> Result<()> {
        let _restore = self.enter()?;
        // SAFETY: null names the default stream of the current context.
        check("waiting for the GPU", unsafe { sys::cuStreamSynchronize(null_mut()) })
    }

    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let _restore = self.enter()?;
        let start = Event::record()?;
        work()?;
        let (end, mut milliseconds) = (Event::record()?, 0.0);
        self.synchronize()?;
        // SAFETY: both events are alive and complete.
        check("reading the time", unsafe { sys::cuEventElapsedTime(&mut milliseconds, start.0, end.0) })?;
        Ok(Duration::from_secs_f32(milliseconds / 1e3))
    }
}

/// An event on the default stream, which `cust` cannot name.
struct Event(sys::CUevent);

impl Event {
    fn record() -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the driver writes one handle.
        let event = check("making an event", unsafe { sys::cuEventCreate(&mut handle, 0) }).map(|()| Self(handle))?;
        // SAFETY: the event is alive.
        check("recording an event", unsafe { sys::cuEventRecord(event.0, null_mut()) }).map(|()| event)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is alive, and not used again.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}
