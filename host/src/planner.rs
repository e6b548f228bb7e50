//! Builds a plan: chooses a tier, lays out the workspace, and sizes the grids.

use ferrokern_kernels::attention::{FILL, FillParams};
use ferrokern_kernels::{Arguments, Kernel, KernelInfo, Maps, SquareTile, Variants};

use crate::plan::{Launch, Unfit};
use crate::view::Dimensions;
use crate::{DType, Device, Error, Plan, Precision, Result, Tier, View};

/// The most blocks in a grid.
const MAX_BLOCKS: usize = i32::MAX as usize;
/// Whole cache lines keep the parts of a workspace apart.
const SCRATCH_ALIGNMENT: usize = 256;

/// What a kernel's parameter struct must be.
pub trait Params: Copy + Send + Sync + 'static {}

impl<P: Copy + Send + Sync + 'static> Params for P {}

pub struct Planner {
    plan: Plan,
    workspace: u64,
}

impl Planner {
    pub fn new(device: &Device, workspace: u64) -> Result<Self> {
        device.properties.check_environment()?;
        let plan = Plan {
            device: device.clone(),
            launches: Vec::new(),
            workspace_bytes: 0,
            passed_over: Vec::new(),
            wants_tensor_cores: false,
        };
        Ok(Self { plan, workspace })
    }

    pub fn finish(self) -> Plan {
        self.plan
    }

    pub fn multiprocessors(&self) -> usize {
        self.plan.device.properties.multiprocessors as usize
    }

    /// Whether the device runs the kernels of `tier`.
    pub fn has(&self, tier: Tier) -> bool {
        tier <= self.plan.device.properties.tier
    }

    /// What `fit` makes of the call, if the tensor-core kernels of `tier` can take it. Otherwise it notes why they cannot.
    pub fn try_tier<T>(
        &mut self,
        tier: Tier,
        precision: Precision,
        fit: impl FnOnce() -> Result<T, Unfit>,
    ) -> Option<T> {
        self.plan.wants_tensor_cores = precision == Precision::Fast;
        let fitted = match precision {
            _ if !self.has(tier) => Err(format!("the device's tier is {}", self.plan.device.properties.tier)),
            Precision::Exact => Err("the precision is exact".into()),
            Precision::Fast => fit(),
        };
        fitted.map_err(|reason| self.pass_over(tier, reason)).ok()
    }

    pub fn pass_over(&mut self, tier: Tier, reason: Unfit) {
        let note = (tier, reason);
        if !self.plan.passed_over.contains(&note) {
            self.plan.passed_over.push(note);
        }
    }

    /// A contiguous tensor in the workspace.
    pub fn scratch(&mut self, dtype: DType, shape: &[usize]) -> Result<View<'static>> {
        let offset = self.plan.workspace_bytes.next_multiple_of(SCRATCH_ALIGNMENT);
        let address = self.workspace.wrapping_add(offset as u64);
        let view = View::contiguous(self.plan.device.memory(), address, dtype, shape)?;
        self.plan.workspace_bytes = offset + view.span();
        Ok(view)
    }

    /// As [`scratch`](Self::scratch), if it is `wanted`.
    pub fn scratch_if(&mut self, wanted: bool, dtype: DType, shape: &[usize]) -> Result<Option<View<'static>>> {
        wanted.then(|| self.scratch(dtype, shape)).transpose()
    }

    /// As [`scratch`](Self::scratch), with each row padded to a multiple of `pitch` elements.
    pub fn padded_scratch(&mut self, dtype: DType, shape: &[usize], pitch: usize) -> Result<View<'static>> {
        let last = shape.len() - 1;
        let mut padded = Dimensions::from_slice(shape);
        padded[last] = shape[last].next_multiple_of(pitch);
        Ok(self.scratch(dtype, &padded)?.narrow(last, 0..shape[last]))
    }

    /// Adds a launch with a block for every combination of `counts`.
    pub fn launch<M: Maps + Send, P: Params, S>(
        &mut self,
        kernel: &'static Kernel<M, P, S>,
        counts: &[usize],
        maps: M,
        params: P,
    ) -> Result<()> {
        self.launch_clusters(kernel, counts, 1, maps, params)
    }

    /// The same for a launch that may run `beside` the one before. Its kernel then needs one more block: see `wait_unless`.
    pub fn launch_beside<M: Maps + Send, P: Params, S>(
        &mut self,
        beside: bool,
        kernel: &'static Kernel<M, P, S>,
        counts: &[usize],
        maps: M,
        params: P,
    ) -> Result<()> {
        self.launch(kernel, &[count_tiles(counts)? as usize + usize::from(beside)], maps, params)
    }

    /// As [`launch`](Self::launch), with a cluster of blocks for every combination.
    pub fn launch_clusters<M: Maps + Send, P: Params, S>(
        &mut self,
        kernel: &'static Kernel<M, P, S>,
        counts: &[usize],
        cluster_size: u32,
        maps: M,
        params: P,
    ) -> Result<()> {
        let blocks = count_tiles(&[count_tiles(counts)? as usize, cluster_size as usize])?;
        if blocks > 0 {
            self.check_runs(&kernel.info)?;
            let arguments = Box::new((kernel.thread, Arguments { maps, params }));
            self.plan.launches.push(Launch { kernel: &kernel.info, blocks, cluster_size, arguments });
        }
        Ok(())
    }

    fn check_runs(&self, KernelInfo { name, tier, shared_bytes, .. }: &KernelInfo) -> Result<()> {
        if self.has(*tier) && *shared_bytes <= self.plan.device.properties.shared_budget {
            return Ok(());
        }
        Err(Error::NoGpu { reason: format!("{name} needs the {tier} tier and {shared_bytes} bytes of shared memory") })
    }

    /// Adds a launch that numbers the combinations of `counts`, and gives each block `per_block` of them.
    pub fn launch_several<P: Params, S>(
        &mut self,
        kernel: &'static Kernel<(), P, S>,
        counts: &[usize],
        per_block: u32,
        params: P,
    ) -> Result<()> {
        self.launch(kernel, &[count_tiles(counts)?.div_ceil(per_block) as usize], (), params)
    }

    /// Adds a launch that sets every element of `words`, a vector of a 32-bit type.
    pub fn fill(&mut self, words: &View, bits: u32) -> Result<()> {
        self.launch(&FILL, &[1], (), FillParams { words: words.param(), len: words.shape[0] as u32, bits })
    }

    /// Adds a launch whose persistent blocks share out `tiles` tiles, `per_block` at a time.
    pub fn launch_persistent<M: Maps + Send, P: Params, S>(
        &mut self,
        kernel: &'static Kernel<M, P, S>,
        tiles: [usize; 2],
        maps: M,
        params: P,
    ) -> Result<()> {
        self.launch_persistent_clusters(kernel, tiles, 1, maps, params)
    }

    /// The same in clusters. Some blocks of the last may get no tile.
    pub fn launch_persistent_clusters<M: Maps + Send, P: Params, S>(
        &mut self,
        kernel: &'static Kernel<M, P, S>,
        [tiles, per_block]: [usize; 2],
        cluster_size: u32,
        maps: M,
        params: P,
    ) -> Result<()> {
        count_tiles(&[tiles])?;
        let resident = (self.resident_blocks(&kernel.info) / cluster_size as usize).max(1);
        let clusters = tiles.div_ceil(per_block * cluster_size as usize).min(resident);
        self.launch_clusters(kernel, &[clusters], cluster_size, maps, params)
    }

    /// How many blocks of `kernel` run at one time.
    pub fn resident_blocks(&self, kernel: &KernelInfo) -> usize {
        let room = self.plan.device.properties.blocks_in_shared_memory(kernel.shared_bytes);
        self.multiprocessors() * room.clamp(1, kernel.blocks_per_multiprocessor as usize)
    }

    /// Picks between a general kernel's tiles of 32 and of 64: the large ones if they fill the GPU. `tiles` counts those
    /// of a side.
    pub fn square_tiles<P>(
        &self,
        kernels: &Variants<(), P, SquareTile>,
        tiles: impl Fn(usize) -> usize,
    ) -> &'static Kernel<(), P, SquareTile> {
        let side = if tiles(64) >= self.multiprocessors() { 64 } else { 32 };
        kernels.get(|tile| tile.side == side)
    }
}

/// The product of `counts`, if a grid can hold it.
pub fn count_tiles(counts: &[usize]) -> Result<u32> {
    let size = counts.iter().fold(1usize, |size, &count| size.saturating_mul(count));
    let limit = || Error::Limit { argument: "the call".into(), dimension: "tiles".into(), size, limit: MAX_BLOCKS };
    if size <= MAX_BLOCKS { Ok(size as u32) } else { Err(limit()) }
}
