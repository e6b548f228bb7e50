//! Combines the splits of one row. The more splits there are, the more of a warp's lanes go down them. The others go
//! across the channels, four each.

use core::array::from_fn;

use super::TileSplits;
use crate::Block;
use crate::arch::{exp2, fma, grid_dim, kernel, lane_id, load_global, warp_shuffle_xor};
use crate::attention::job::Job;
use crate::attention::softmax::RowStatistics;
use crate::attention::{Params, channel_at, warp_number};
use crate::tile::lanes_reduce;

/// Splits that a lane has in flight.
pub const COMBINE_BATCH: usize = 8;
/// Warps in a block.
pub const COMBINE_WARPS: u32 = 4;

/// The channels that a whole warp takes.
const WARP_CHANNELS: u32 = 128;

/// Parameters of [`ATTENTION_COMBINE`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CombineParams {
    /// The launch whose splits it combines.
    pub op: Params,
    /// 2^this lanes go down the splits. It is at most 5.
    pub levels: u32,
    /// Whether the rows of out are made of whole, aligned runs of four elements. Those of the partial results are padded so.
    pub has_aligned_fours: bool,
}

impl CombineParams {
    /// Warps that share a row.
    pub fn runs(&self) -> u32 {
        (self.op.value_dim << self.levels).div_ceil(WARP_CHANNELS).max(1)
    }

    /// Each head group, row and run of channels of a tile is a task for one warp.
    pub fn tasks_per_tile(&self) -> u32 {
        self.op.tiling.head_groups * self.op.tiling.rows() * self.runs()
    }
}

kernel! {
    /// Its warps take the tasks in turn.
    pub static ATTENTION_COMBINE: General<(), CombineParams> = combine;
}

struct Shared;

// SAFETY: it holds nothing.
unsafe impl Block for Shared {
    const THREADS: u32 = 32 * COMBINE_WARPS;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = 6;
}

fn combine(_: &(), params: &CombineParams, _: &Shared) {
    let p = &params.op;
    let per_tile = params.tasks_per_tile().max(1);
    let rows = p.tiling.rows().max(1);
    let runs = params.runs();
    let tasks = p.splits.divided_count(p.tiling.tiles) * per_tile;
    let mut task = warp_number(COMBINE_WARPS);
    while task < tasks {
        let line = task % per_tile / runs;
        let splits = p.splits.divided_tile(task / per_tile);
        if splits.count > 1 {
            combine_row(params, splits, line / rows, line % rows, task % runs);
        }
        task += grid_dim() * COMBINE_WARPS;
    }
}

fn combine_row(
    &CombineParams { op: ref p, levels, has_aligned_fours }: &CombineParams,
    splits: TileSplits,
    head_group: u32,
    row: u32,
    run: u32,
) {
    let Some(job) = Job::of_tile(p, splits.tile, head_group) else { return };
    let query = job.query(p, row);
    if !query.exists {
        return;
    }
    let (across, down) = (lane_id() >> levels, lane_id() % (1 << levels));
    let channel = run * (WARP_CHANNELS >> levels) + 4 * across;
    let has_channel = channel < p.value_dim;
    let at = |index: u32, channel: u32| [(splits.first + index) * p.tiling.head_groups + head_group, row, channel];
    let shift: f32 = load_global(p.splits.statistics.at(at(0, 2)), true);

    let mut softmax = RowStatistics::EMPTY;
    let mut out = [0.0; 4];
    for first in (0..splits.count).step_by(COMBINE_BATCH << levels) {
        let loaded: [([f32; 2], [f32; 4]); COMBINE_BATCH] = from_fn(|i| {
            let index = first + ((i as u32) << levels) + down;
            let exists = index < splits.count;
            (
                load_global(p.splits.statistics.at(at(index, 0)), exists),
                load_global(p.splits.partials.at(at(index, channel)), exists && has_channel),
            )
        });
        let maxima = loaded.map(|([max, sum], _)| if sum == 0.0 { f32::MIN } else { max });
        let own = (0..COMBINE_BATCH).fold(softmax.max, |max, i| max.max(maxima[i]));
        let rescale = softmax.raise(lanes_reduce(own, levels, f32::max));
        out = out.map(|x| x * rescale);
        for i in 0..COMBINE_BATCH {
            let weight = loaded[i].0[1] * exp2(maxima[i] - softmax.max);
            softmax.sum += weight;
            out = from_fn(|j| fma(weight, loaded[i].1[j], out[j]));
        }
    }

    for level in 0..levels {
        softmax.sum += warp_shuffle_xor(softmax.sum, 1 << level);
        out = out.map(|x| x + warp_shuffle_xor(x, 1 << level));
    }
    let normalizer = softmax.finish(job.sink(p, query) - shift);
    let out = out.map(|x| x * normalizer);
    let address = |i: usize| p.out.at(channel_at(query.at, channel + i as u32));
    if has_aligned_fours {
        p.out.store_fours(address(0), 1, |_| (0, out, has_channel && down == 0));
    } else {
        p.out.store::<4>(|i| (address(i), out[i], channel + (i as u32) < p.value_dim && down == 0));
    }
    job.store_statistics(p, row, softmax, shift, channel == 0 && lane_id() == 0);
}
