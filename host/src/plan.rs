//! The launches of one call, as data. `cuda` and `sim` execute the same plan.

use std::ffi::c_void;
use std::fmt;

use ferrokern_kernels::attention::{FILL, FillParams};
use ferrokern_kernels::{Arguments, Kernel, Maps, TensorMap};

use crate::device::Backend;
use crate::view::Dimensions;
use crate::{DType, Device, Error, Precision, Result, View};

/// The most blocks in a grid.
const MAX_BLOCKS: usize = i32::MAX as usize;
/// Whole cache lines keep the parts of a workspace apart.
const SCRATCH_ALIGNMENT: usize = 256;

/// Why the Hopper kernels cannot take a call.
pub type Unfit = String;

/// The kernels that a call runs, and the workspace that it needs. Printing it also says why a faster kernel was passed
/// over.
pub struct Plan {
    device: Device,
    pub(crate) launches: Vec<Launch>,
    workspace_bytes: usize,
    passed_over: Option<Unfit>,
}

impl Plan {
    /// The size of the workspace.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// The kernels' names, in order. They are for people to read, and may change from release to release.
    pub fn kernels(&self) -> impl Iterator<Item = &'static str> {
        self.launches.iter().map(|launch| launch.kernel)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if matches!(self.device.backend, Backend::Cpu) {
            return write!(f, "plan on cpu: the f64 reference, no kernels");
        }
        write!(f, "plan on {}, with {} bytes of workspace", self.device, self.workspace_bytes)?;
        for Launch { kernel, blocks, threads, shared_bytes, .. } in &self.launches {
            write!(f, "\n  {kernel}: {blocks} blocks of {threads} threads, {shared_bytes} bytes of shared memory")?;
        }
        self.passed_over.iter().try_for_each(|reason| write!(f, "\n  the Hopper kernels were passed over: {reason}"))
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub struct Launch {
    pub kernel: &'static str,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: usize,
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

impl<M: Maps + Send, P: Copy + Send + Sync> Bound for (&'static Kernel<M, P>, Arguments<M, P>) {
    #[cfg(feature = "sim")]
    fn simulate(&self) {
        self.0.thread.expect("the `sim` feature gives every kernel a body")(&self.1.maps, &self.1.params);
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

/// Collects a plan.
pub struct Planner {
    plan: Plan,
    workspace: u64,
}

impl Planner {
    pub fn new(device: &Device, workspace: u64) -> Self {
        Self {
            plan: Plan { device: device.clone(), launches: vec![], workspace_bytes: 0, passed_over: None },
            workspace,
        }
    }

    pub fn finish(self) -> Plan {
        self.plan
    }

    pub fn multiprocessors(&self) -> usize {
        self.plan.device.properties.multiprocessors as usize
    }

    /// What `fit` makes of the call, if the Hopper kernels can take it. Otherwise it notes why they cannot.
    pub fn hopper<T>(&mut self, precision: Precision, fit: impl FnOnce() -> Result<T, Unfit>) -> Option<T> {
        let fitted = match precision {
            _ if !self.plan.device.properties.hopper => Err("the device runs only the general kernels".into()),
            Precision::Exact => Err("the precision is exact".into()),
            Precision::Fast => fit(),
        };
        fitted.map_err(|reason| self.pass_over(reason)).ok()
    }

    pub fn pass_over(&mut self, reason: Unfit) {
        self.plan.passed_over = Some(reason);
    }

    /// A contiguous tensor in the workspace.
    pub fn scratch(&mut self, dtype: DType, shape: &[usize]) -> Result<View<'static>> {
        let offset = self.plan.workspace_bytes.next_multiple_of(SCRATCH_ALIGNMENT);
        let view =
            View::contiguous(self.plan.device.memory(), self.workspace.wrapping_add(offset as u64), dtype, shape)?;
        self.plan.workspace_bytes = offset + view.span();
        Ok(view)
    }

    /// The same, with each row padded to a multiple of `pitch` elements.
    pub fn padded_scratch(&mut self, dtype: DType, shape: &[usize], pitch: usize) -> Result<View<'static>> {
        let (last, mut padded) = (shape.len() - 1, Dimensions::from_slice(shape));
        padded[last] = shape[last].next_multiple_of(pitch);
        Ok(self.scratch(dtype, &padded)?.narrow(last, 0..shape[last]))
    }

    /// Adds a launch with a block for every combination of `counts`.
    pub fn launch<M, P>(&mut self, kernel: &'static Kernel<M, P>, counts: &[usize], maps: M, params: P) -> Result<()>
    where
        (&'static Kernel<M, P>, Arguments<M, P>): Bound,
    {
        let blocks = count_tiles(counts)?;
        if blocks > 0 {
            let Kernel { name, threads, shared_bytes, .. } = *kernel;
            let arguments = Box::new((kernel, Arguments { maps, params }));
            self.plan.launches.push(Launch { kernel: name, blocks, threads, shared_bytes, arguments });
        }
        Ok(())
    }

    /// Adds a launch that numbers the combinations of `counts`, and gives each block `per_block` of them.
    pub fn launch_several<P>(
        &mut self,
        kernel: &'static Kernel<(), P>,
        counts: &[usize],
        per_block: u32,
        params: P,
    ) -> Result<()>
    where
        (&'static Kernel<(), P>, Arguments<(), P>): Bound,
    {
        self.launch(kernel, &[count_tiles(counts)?.div_ceil(per_block) as usize], (), params)
    }

    /// Adds a launch that sets every element of `words`, a vector of a 32-bit type.
    pub fn fill(&mut self, words: &View, bits: u32) -> Result<()> {
        self.launch(&FILL, &[1], (), FillParams { words: words.param(), len: words.shape[0] as u32, bits })
    }

    /// Adds a launch whose blocks stay resident and share out `tiles` tiles, `per_block` at a time.
    pub fn launch_persistent<M, P>(
        &mut self,
        kernel: &'static Kernel<M, P>,
        [tiles, per_block]: [usize; 2],
        maps: M,
        params: P,
    ) -> Result<()>
    where
        (&'static Kernel<M, P>, Arguments<M, P>): Bound,
    {
        count_tiles(&[tiles])?;
        self.launch(kernel, &[tiles.div_ceil(per_block).min(self.resident_blocks(kernel))], maps, params)
    }

    /// How many blocks of `kernel` run at one time.
    pub fn resident_blocks<M, P>(&self, kernel: &Kernel<M, P>) -> usize {
        self.multiprocessors() * kernel.blocks_per_multiprocessor as usize
    }

    /// Picks between a general kernel's tiles of 32 and of 64: the large ones if they fill the GPU. `tiles` counts
    /// them.
    pub fn general_tiles<K>(&self, [small, large]: [K; 2], tiles: impl Fn(usize) -> usize) -> (K, usize) {
        if tiles(64) >= self.multiprocessors() { (large, tiles(64)) } else { (small, tiles(32)) }
    }
}

/// The product of `counts`, if a grid can hold it.
pub fn count_tiles(counts: &[usize]) -> Result<u32> {
    let size = counts.iter().fold(1usize, |size, &count| size.saturating_mul(count));
    let limit = || Error::Limit { argument: "the call".into(), dimension: "tiles".into(), size, limit: MAX_BLOCKS };
    if size <= MAX_BLOCKS { Ok(size as u32) } else { Err(limit()) }
}

/// The first of `kernels` whose limit is at least `size`. The last takes all that the checks let through.
pub fn smallest_fitting<K: Copy, const N: usize>(size: usize, kernels: [(usize, K); N]) -> K {
    kernels.iter().find(|(limit, _)| size <= *limit).unwrap_or(&kernels[N - 1]).1
}
