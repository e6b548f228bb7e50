//! Plans split-KV around a launch: into how many splits the keys of its tiles are divided, and who decides.

use ferrokern_kernels::Divisor;
use ferrokern_kernels::attention::*;

use super::call::Call;
use crate::planner::{Planner, count_tiles};
use crate::view::optional_param;
use crate::{DType, Result, View};

/// In the combine kernel, at most all 32 lanes go down the splits.
const MAX_COMBINE_LEVELS: u32 = 5;
/// More tasks than these gain it nothing on an H100.
const COMBINE_TASKS_PER_MULTIPROCESSOR: usize = 15;
/// In a prefill, fewer keys are not worth a split of their own.
const SHORTEST_PREFILL_SPLIT: usize = 512;
/// Nor are fewer than these worth another wave of splits.
const SHORTEST_LATER_SPLIT: usize = 4096;
/// A prefill job's prologue and epilogue take about as long as this many keys.
const JOB_KEYS: usize = 256;
/// So do writing its partial result and combining that.
const PARTIAL_KEYS: usize = 384;

/// How a launch's keys are divided.
pub enum Division {
    /// Every tile gets this many splits.
    Even(usize),
    /// A launch of its own reads the lengths, and decides.
    Scheduled(SplitLimits),
}

impl Division {
    /// For a prefill of which so many `blocks` run at one time.
    pub fn of_prefill(call: &Call, tiling: &Tiling, blocks: usize, out: &View) -> Self {
        let tiles = tiling.tiles as usize;
        let wave = (blocks / tiling.head_groups as usize).max(1);
        let keys = call.most_visible_keys();
        let most_per_tile = if out.has_aligned_fours() { keys / SHORTEST_PREFILL_SPLIT } else { 0 };
        let room = if most_per_tile > 1 { (SPLIT_WAVES as usize * wave).min(tiles * most_per_tile) } else { 0 };
        if call.queries.is_packed() && tiling.tiles <= MAX_SCHEDULED_TILES {
            return Self::Scheduled(SplitLimits {
                wave: wave as u32,
                room: room as u32,
                shortest: SHORTEST_PREFILL_SPLIT as u32,
                shortest_later: SHORTEST_LATER_SPLIT as u32,
            });
        }
        let hidden = if call.op.causal { call.queries.tokens.min(call.keys.tokens) / 2 } else { 0 };
        let mean_keys = keys.min(call.keys.tokens - hidden);
        let time = |&each: &usize| {
            let overhead = JOB_KEYS + if each > 1 { PARTIAL_KEYS } else { 0 };
            let waves = (tiles * each * tiling.head_groups as usize).div_ceil(blocks);
            (keys / each + overhead).max(waves.saturating_mul(mean_keys / each + overhead))
        };
        Self::Even((1..=room / tiles).min_by_key(time).unwrap_or(1))
    }

    /// Adds the schedule if there is one, then the `launch`, and then the combining if that may be needed. `launch` gets
    /// the parameters with their splits, and the most jobs that there can be.
    pub fn plan(
        self,
        op: Params,
        planner: &mut Planner,
        launch: impl FnOnce(Params, usize, &mut Planner) -> Result<()>,
    ) -> Result<()> {
        let tiles = op.tiling.tiles as usize;
        let head_groups = op.tiling.head_groups as usize;
        let (each, room, divided) = match self {
            Self::Even(1) => (1, 0, 0),
            Self::Even(each) => (each, tiles * each, tiles),
            Self::Scheduled(SplitLimits { room, .. }) => (1, room as usize, tiles.min(room as usize / 2)),
        };
        let splits = room.max(tiles);
        let jobs = count_tiles(&[splits, head_groups])? as usize;

        let is_scheduled = matches!(self, Self::Scheduled(_));
        let mut list = |shape: &[usize]| planner.scratch_if(is_scheduled, DType::U32, shape);
        let (counts, owners, divided_tiles) = (list(&[2])?, list(&[splits, 4])?, list(&[divided, 4])?);
        let results = if divided > 0 { partial_results(&op, room, DType::F32, planner)? } else { Splits::none() };
        let op = Params {
            splits: Splits {
                counts: optional_param(counts.as_ref()),
                owners: optional_param(owners.as_ref()),
                divided: optional_param(divided_tiles.as_ref()),
                each: each as u32,
                ..results
            },
            ..op
        };

        if let Self::Scheduled(limits) = self {
            planner.launch(&ATTENTION_SCHEDULE, &[1], (), ScheduleParams { op, limits })?;
        }
        launch(op, jobs, planner)?;
        combine(op, divided, room.div_ceil(tiles), true, planner)
    }
}

/// Room for the results of so many `splits`.
pub fn partial_results(op: &Params, splits: usize, dtype: DType, planner: &mut Planner) -> Result<Splits> {
    let [jobs, rows] = [splits * op.tiling.head_groups as usize, op.tiling.rows() as usize];
    let partials = planner.padded_scratch(dtype, &[jobs, rows, op.value_dim as usize], 4)?;
    let statistics = planner.scratch(DType::F32, &[jobs, rows, 4])?;
    Ok(Splits { partials: partials.param(), statistics: statistics.param(), ..Splits::none() })
}

/// Adds the launch that combines up to so many `divided` tiles, which have about so many splits `each`.
pub fn combine(op: Params, divided: usize, each: usize, has_aligned_fours: bool, planner: &mut Planner) -> Result<()> {
    let rows = count_tiles(&[divided, op.tiling.head_groups as usize, op.tiling.rows() as usize])? as usize;
    let fills_gpu = |tasks: usize| tasks >= COMBINE_TASKS_PER_MULTIPROCESSOR * planner.multiprocessors();
    // A wide task takes a whole row of the latent, and does the work of four.
    let is_wide = op.value_dim > 2 * COMBINE_RUN && fills_gpu(4 * rows);
    let kernel = ATTENTION_COMBINE.get(|kernel| (kernel.runs > 1) == is_wide);
    let run = COMBINE_RUN * kernel.settings.runs as u32;
    let tasks_per_row = |levels: u32| (op.value_dim << levels).div_ceil(run).max(1) as usize;
    // More lanes go down a tile's splits until one batch of loads covers them, or the tasks fill the GPU. That shortens
    // the runs that a warp reads.
    let suffices = |&levels: &u32| {
        each <= kernel.settings.batch << levels || fills_gpu(rows * kernel.settings.runs * tasks_per_row(levels))
    };
    let levels = (0..MAX_COMBINE_LEVELS).find(suffices).unwrap_or(MAX_COMBINE_LEVELS);
    let params = CombineParams {
        op,
        levels,
        divided: divided as u32,
        tasks: [tasks_per_row(levels), op.tiling.rows() as usize, op.tiling.head_groups as usize].map(Divisor::new),
        has_aligned_fours,
    };
    let tasks = count_tiles(&[rows, tasks_per_row(levels)])? as usize;
    planner.launch_persistent(kernel, [tasks, COMBINE_WARPS as usize], (), params)
}
