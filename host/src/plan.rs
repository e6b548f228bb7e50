//! The launches of one call, as data. `cuda` and `sim` execute the same plan.

use std::ffi::c_void;
use std::fmt;

use ferrokern_kernels::{Arguments, KernelInfo, Maps, TensorMap};

use crate::device::Backend;
use crate::{Device, Result, Tier};

/// Why a tier's kernels cannot take a call.
pub type Unfit = String;

/// The kernels that a call runs, and the workspace that it needs. Printing it also says why a faster kernel was passed
/// over.
pub struct Plan {
    pub(crate) device: Device,
    pub(crate) launches: Vec<Launch>,
    pub(crate) workspace_bytes: usize,
    pub(crate) passed_over: Vec<(Tier, Unfit)>,
    /// Whether the call asked for the tensor cores, and has work that they would speed up.
    pub(crate) wants_tensor_cores: bool,
}

impl Plan {
    /// The size of the workspace.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// The kernels' names, in order. They are for people to read, and may change from release to release.
    pub fn kernels(&self) -> impl Iterator<Item = &'static str> {
        self.launches.iter().map(|launch| launch.kernel.name)
    }

    /// The highest tier among its kernels. A plan on the CPU has none, nor has one with no work.
    pub fn tier(&self) -> Option<Tier> {
        self.launches.iter().map(|launch| launch.kernel.tier).max()
    }

    /// Why a [`Fast`](crate::Precision::Fast) call gets no tensor cores, if it gets none and would gain from them.
    pub fn missed_tensor_cores(&self) -> Option<&str> {
        let (_, reason) = self.passed_over.last()?;
        (self.wants_tensor_cores && self.tier() == Some(Tier::General)).then_some(reason)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if matches!(self.device.backend, Backend::Cpu) {
            return write!(f, "plan on cpu: the f64 reference, no kernels");
        }
        write!(f, "plan on {}", self.device)?;
        if let Some(tier) = self.tier() {
            write!(f, ", in the {tier} tier")?;
        }
        write!(f, ", with {} bytes of workspace", self.workspace_bytes)?;
        for Launch { kernel: KernelInfo { name, threads, shared_bytes, .. }, blocks, .. } in &self.launches {
            write!(f, "\n  {name}: {blocks} blocks of {threads} threads, {shared_bytes} bytes of shared memory")?;
        }
        for (tier, reason) in &self.passed_over {
            write!(f, "\n  the {tier} kernels were passed over: {reason}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub struct Launch {
    pub kernel: &'static KernelInfo,
    pub blocks: u32,
    /// Blocks in a cluster. Only Hopper has more than one.
    pub cluster_size: u32,
    pub arguments: Box<dyn Bound>,
}

/// A kernel's arguments, with their types hidden.
pub trait Bound: Send + Sync {
    /// Runs one simulated thread.
    #[cfg(feature = "sim")]
    fn simulate(&self);

    /// Passes a copy of the arguments to `launch`, once `encode` has rewritten each of its maps.
    fn encoded(
        &self,
        encode: fn(&mut TensorMap) -> Result<()>,
        launch: &dyn Fn(*mut c_void) -> Result<()>,
    ) -> Result<()>;
}

/// A kernel's body for the simulator, and its arguments.
impl<M: Maps + Send, P: Copy + Send + Sync> Bound for (Option<fn(&M, &P)>, Arguments<M, P>) {
    #[cfg(feature = "sim")]
    fn simulate(&self) {
        self.0.expect("the `sim` feature gives every kernel a body")(&self.1.maps, &self.1.params);
    }

    fn encoded(
        &self,
        encode: fn(&mut TensorMap) -> Result<()>,
        launch: &dyn Fn(*mut c_void) -> Result<()>,
    ) -> Result<()> {
        let mut arguments = self.1;
        arguments.maps.all_mut().iter_mut().try_for_each(encode)?;
        launch((&raw mut arguments).cast())
    }
}
