//! Combines the splits of one row. The more splits there are, the more of a warp's lanes go down them. The others go
//! across the channels, four each.

use core::array::from_fn;

use super::TileSplits;
use crate::arch::{exp2, fma, grid_dim, kernel, lane_id, load_global, warp_shuffle_idx, warp_shuffle_xor};
use crate::attention::job::Job;
use crate::attention::softmax::RowStatistics;
use crate::attention::{Params, channel_at, warp_number};
use crate::tile::lanes_reduce;
use crate::{Block, Divisor, Sequences, Tensor};

/// Warps in a block.
pub const COMBINE_WARPS: u32 = 4;
/// The channels that a whole warp takes with one load.
pub const COMBINE_RUN: u32 = 128;

/// Parameters of [`ATTENTION_COMBINE`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CombineParams {
    /// The launch whose splits it combines.
    pub op: Params,
    /// 2^this lanes go down the splits. It is at most 5.
    pub levels: u32,
    /// The most tiles that have several splits.
    pub divided: u32,
    /// A task is one warp's. These count those of a row, the rows of a head group, and the head groups of a tile.
    pub tasks: [Divisor; 3],
    /// Whether the rows of out are made of whole, aligned runs of four elements. Those of the partial results are padded so.
    pub has_aligned_fours: bool,
}

/// Settings of [`ATTENTION_COMBINE`].
pub struct CombineSettings {
    /// Runs of channels in a task.
    pub runs: usize,
    /// Splits that a lane has in flight.
    pub batch: usize,
}

kernel! {
    /// Its warps take the tasks in turn.
    pub static ATTENTION_COMBINE: General<(), CombineParams> =
        |S: CombineSettings| combine::<{ S.runs }, { S.batch }, { S.runs * S.batch }>;
    ATTENTION_COMBINE_1 { runs: 1, batch: 8 }
    ATTENTION_COMBINE_4 { runs: 4, batch: 4 }
}

struct Shared<const LOADS: usize>;

// SAFETY: it holds nothing.
unsafe impl<const LOADS: usize> Block for Shared<LOADS> {
    const THREADS: u32 = 32 * COMBINE_WARPS;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = if LOADS > 8 { 3 } else { 5 };
}

/// Where a task lies.
#[derive(Clone, Copy)]
struct Task {
    /// Its tile's place among the divided ones.
    entry: u32,
    head_group: u32,
    row: u32,
    /// Which of the row's tasks it is.
    part: u32,
}

impl CombineParams {
    fn task(&self, number: u32) -> Task {
        let (rest, part) = self.tasks[0].divide(number);
        let (rest, row) = self.tasks[1].divide(rest);
        let (entry, head_group) = self.tasks[2].divide(rest);
        Task { entry, head_group, row, part }
    }
}

fn combine<const RUNS: usize, const BATCH: usize, const LOADS: usize>(
    _: &(),
    params: &CombineParams,
    _: &Shared<LOADS>,
) {
    let splits = &params.op.splits;
    let tasks = (0..3).fold(splits.divided_count(params.divided), |count, axis| count * params.tasks[axis].get());
    let stride = grid_dim() * COMBINE_WARPS;
    let mut first = warp_number(COMBINE_WARPS);
    while first < tasks {
        // Each lane looks up one of the warp's next tasks, so that those with nothing to combine cost no wait.
        let own = splits.divided_tile(params.task((first + lane_id() * stride).min(tasks - 1)).entry);
        let mut lane = 0;
        while lane < 32 && first + lane * stride < tasks {
            let [tile, first_split, count] = [own.tile, own.first, own.count].map(|word| warp_shuffle_idx(word, lane));
            if count > 1 {
                let splits = TileSplits { tile, first: first_split, count };
                combine_row::<RUNS, BATCH, LOADS>(params, splits, params.task(first + lane * stride));
            }
            lane += 1;
        }
        first += 32 * stride;
    }
}

fn combine_row<const RUNS: usize, const BATCH: usize, const LOADS: usize>(
    &CombineParams { op: ref p, levels, has_aligned_fours, .. }: &CombineParams,
    splits: TileSplits,
    Task { head_group, row, part, .. }: Task,
) {
    // The kernel is one warp's chain of instructions, and needs only the job's queries.
    let keyless = Params {
        kv_lens: Tensor::absent(),
        kv_starts: Tensor::absent(),
        keys: Sequences { bounds: Tensor::absent(), ..p.keys },
        ..*p
    };
    let Some(job) = Job::of_tile(&keyless, splits.tile, head_group) else { return };
    let query = job.query(p, row);
    if !query.exists {
        return;
    }
    let (across, down) = (lane_id() >> levels, lane_id() % (1 << levels));
    let channels: [u32; RUNS] = from_fn(|run| (part * RUNS as u32 + run as u32) * (COMBINE_RUN >> levels) + 4 * across);
    let at = |index: u32, channel: u32| [(splits.first + index) * p.tiling.head_groups + head_group, row, channel];
    let shift: f32 = load_global(p.splits.statistics.at(at(0, 2)), true);

    let mut softmax = RowStatistics::EMPTY;
    let mut out = [[0.0; 4]; RUNS];
    for first in (0..splits.count).step_by(BATCH << levels) {
        let indices: [u32; BATCH] = from_fn(|i| first + ((i as u32) << levels) + down);
        let statistics: [[f32; 2]; BATCH] =
            indices.map(|index| load_global(p.splits.statistics.at(at(index, 0)), index < splits.count));
        let partials = p.splits.partials.fetch_fours::<LOADS>(true, |load| {
            let (index, channel) = (indices[load / RUNS], channels[load % RUNS]);
            (p.splits.partials.at(at(index, channel)), (index < splits.count && channel < p.value_dim).into())
        });
        let maxima = statistics.map(|[max, sum]| if sum == 0.0 { f32::MIN } else { max });
        let own = (0..BATCH).fold(softmax.max, |max, i| max.max(maxima[i]));
        let rescale = softmax.raise(lanes_reduce(own, levels, f32::max));
        out = out.map(|four| four.map(|x| x * rescale));
        let partials = partials.all();
        for i in 0..BATCH {
            let weight = statistics[i][1] * exp2(maxima[i] - softmax.max);
            softmax.sum += weight;
            out = from_fn(|run| from_fn(|j| fma(weight, partials[i * RUNS + run][j], out[run][j])));
        }
    }

    for level in 0..levels {
        softmax.sum += warp_shuffle_xor(softmax.sum, 1 << level);
        out = out.map(|four| four.map(|x| x + warp_shuffle_xor(x, 1 << level)));
    }
    let normalizer = softmax.finish(job.sink(p, query) - shift);
    for run in 0..RUNS {
        let four = out[run].map(|x| x * normalizer);
        let address = |i: usize| p.out.at(channel_at(query.at, channels[run] + i as u32));
        let exists = |i: usize| channels[run] + (i as u32) < p.value_dim && down == 0;
        if has_aligned_fours {
            p.out.store_fours(address(0), 1, |_| (0, four, exists(0)));
        } else {
            p.out.store::<4>(|i| (address(i), four[i], exists(i)));
        }
    }
    job.store_statistics(p, row, softmax, shift, part == 0 && lane_id() == 0);
}
