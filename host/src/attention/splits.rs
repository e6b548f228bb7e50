//! Plans split-KV around a launch: into how many splits the keys of its tiles are divided, and who decides.

use ferrokern_kernels::attention::*;

use super::call::Call;
use crate::planner::{Planner, count_tiles};
use crate::view::optional_param;
use crate::{DType, Result, View};

/// In the combine kernel, at most all 32 lanes go down the splits.
const MAX_COMBINE_LEVELS: u32 = 5;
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
        let results = if divided > 0 { partial_results(&op, room, planner)? } else { Splits::none() };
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
pub fn partial_results(op: &Params, splits: usize, planner: &mut Planner) -> Result<Splits> {
    let [jobs, rows] = [splits * op.tiling.head_groups as usize, op.tiling.rows() as usize];
    let partials = planner.padded_scratch(DType::F32, &[jobs, rows, op.value_dim as usize], 4)?;
    let statistics = planner.scratch(DType::F32, &[jobs, rows, 4])?;
    Ok(Splits { partials: partials.param(), statistics: statistics.param(), ..Splits::none() })
}

/// Adds the launch that combines up to so many `divided` tiles, which have about so many splits `each`.
pub fn combine(op: Params, divided: usize, each: usize, has_aligned_fours: bool, planner: &mut Planner) -> Result<()> {
    // Enough lanes go down a tile's splits for one batch of loads to cover them.
    let lanes = each.div_ceil(COMBINE_BATCH).next_power_of_two();
    let params = CombineParams { op, levels: lanes.ilog2().min(MAX_COMBINE_LEVELS), has_aligned_fours };
    let tasks = count_tiles(&[divided, params.tasks_per_tile() as usize])? as usize;
    planner.launch_persistent(&ATTENTION_COMBINE, [tasks, COMBINE_WARPS as usize], (), params)
}
