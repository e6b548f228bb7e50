//! Executes a plan on a GPU, through the driver API.

mod api;
#[cfg(feature = "cust")]
mod cust_loader;
mod launch;
mod memory;
mod modules;

pub use memory::Allocation;

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError, RwLock};
use std::time::Duration;

use self::api::{Handle, Status, check};
use crate::properties::Properties;
use crate::{Error, Result, Tier};

const OLDEST_DRIVER: i32 = 12;
const OLDEST_CAPABILITY: i32 = 8;
/// Older drivers' compilers may serialize the `wgmma`s of the chunked kernels.
const ADVISED_DRIVER: (i32, i32) = (12, 8);
/// From this driver on, a graph can capture a programmatic dependent launch.
const DEPENDENT_LAUNCH_DRIVER: (i32, i32) = (12, 3);

const CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: u32 = 16;
const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: u32 = 75;
const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: u32 = 76;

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
    has_dependent_launch: bool,
    /// Whether it runs as Hopper. The environment can turn that off, and `planning_for` cannot.
    is_hopper: bool,
    /// The primary context, which PyTorch and the runtime API use too.
    context: Handle,
    functions: RwLock<HashMap<&'static str, Handle>>,
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        self.ordinal == other.ordinal
    }
}

/// Turns a status that the driver gave while GPU `ordinal` was opened into a result.
fn check_opening(ordinal: u32, status: Status) -> Result<()> {
    let reason = match status {
        Status::SUCCESS => return Ok(()),
        Status::NO_DEVICE => "no NVIDIA driver is installed, or it sees no GPU".into(),
        Status::INVALID_DEVICE => format!("there is no GPU number {ordinal}"),
        // The stub cannot even name its own status.
        Status::STUB_LIBRARY => {
            "libcuda is the toolkit's stub, and not the driver: CUDA_ERROR_STUB_LIBRARY (34)".into()
        }
        other => format!("the driver answers {other}"),
    };
    Err(Error::NoGpu { reason })
}

/// Gives the thread its earlier context back when dropped.
struct Restore(Handle);

impl Restore {
    fn current() -> Result<Self> {
        let mut context = Handle::default();
        // SAFETY: the driver writes one handle.
        check("reading the context", unsafe { api::cuCtxGetCurrent(&mut context) }).map(|()| Self(context))
    }
}

impl Drop for Restore {
    fn drop(&mut self) {
        // SAFETY: the handle is null, or was the thread's context a moment ago.
        unsafe { api::cuCtxSetCurrent(self.0) };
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
        let opened = |status| check_opening(ordinal, status);
        // SAFETY: it takes no pointer.
        opened(unsafe { api::cuInit(0) })?;
        let mut version = 0;
        // SAFETY: the driver writes one number.
        opened(unsafe { api::cuDriverGetVersion(&mut version) })?;
        let version = (version / 1000, version % 1000 / 10);
        let cuda = format!("CUDA {}.{}", version.0, version.1);
        if version.0 < OLDEST_DRIVER {
            return Err(unusable(format!("the driver is for {cuda}, but {OLDEST_DRIVER}.0 is needed")));
        }

        let mut device = 0;
        // SAFETY: the driver writes one number.
        opened(unsafe { api::cuDeviceGet(&mut device, ordinal.cast_signed()) })?;
        let mut name = [0; 256];
        // SAFETY: the buffer is as long as it is said to be.
        opened(unsafe { api::cuDeviceGetName(name.as_mut_ptr(), name.len() as i32, device) })?;
        let name = api::text_in(&name);
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the driver writes one number.
            opened(unsafe { api::cuDeviceGetAttribute(&mut value, attribute, device) }).map(|()| value)
        };
        let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if major < OLDEST_CAPABILITY {
            return Err(unusable(format!(
                "{name} has compute capability {major}.{minor}, but {OLDEST_CAPABILITY}.0 is needed"
            )));
        }
        let multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32;
        let properties = Properties::of((major, minor), multiprocessors).under_environment();
        let is_hopper = properties.tier == Tier::Hopper;
        let mut details =
            format!("compute capability {major}.{minor}, {multiprocessors} multiprocessors, a driver for {cuda}");
        if is_hopper && version < ADVISED_DRIVER {
            details += &format!(" ({}.{} or later compiles faster kernels)", ADVISED_DRIVER.0, ADVISED_DRIVER.1);
        }

        let mut context = Handle::default();
        // SAFETY: the driver writes one handle.
        opened(unsafe { api::cuDevicePrimaryCtxRetain(&mut context, device) })?;
        Ok(Self {
            ordinal,
            name,
            details,
            is_hopper,
            has_dependent_launch: is_hopper && version >= DEPENDENT_LAUNCH_DRIVER,
            properties,
            context,
            functions: RwLock::default(),
        })
    }

    /// Makes this GPU's context the thread's, until the result is dropped.
    fn enter(&self) -> Result<Restore> {
        let restore = Restore::current()?;
        // SAFETY: the context is retained for ever.
        check("entering the context", unsafe { api::cuCtxSetCurrent(self.context) }).map(|()| restore)
    }

    /// Waits for the default stream.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: null names the default stream of the current context.
        unsafe { self.wait_for(null_mut()) }
    }

    /// # Safety
    /// `stream` must be null or alive.
    pub unsafe fn wait_for(&self, stream: *mut c_void) -> Result<()> {
        let _restore = self.enter()?;
        // SAFETY: the caller vouches for the stream.
        check("waiting for the GPU", unsafe { api::cuStreamSynchronize(stream) })
    }

    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let _restore = self.enter()?;
        let start = Event::record()?;
        work()?;
        let end = Event::record()?;
        let mut milliseconds = 0.0;
        self.synchronize()?;
        // SAFETY: both events are alive and complete.
        check("reading the time", unsafe { api::cuEventElapsedTime(&mut milliseconds, start.0, end.0) })?;
        Ok(Duration::from_secs_f32(milliseconds / 1e3))
    }
}

/// An event on the default stream.
struct Event(Handle);

impl Event {
    fn record() -> Result<Self> {
        let mut handle = Handle::default();
        // SAFETY: the driver writes one handle.
        let event = check("making an event", unsafe { api::cuEventCreate(&mut handle, 0) }).map(|()| Self(handle))?;
        // SAFETY: the event is alive.
        check("recording an event", unsafe { api::cuEventRecord(event.0, null_mut()) }).map(|()| event)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is alive, and not used again.
        unsafe { api::cuEventDestroy_v2(self.0) };
    }
}
