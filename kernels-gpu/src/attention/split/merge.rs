//! Joins the pieces of one row. The more pieces there are, the more of a warp's lanes go down them. The others go
//! across the channels, four each.

use core::array::from_fn;

use super::{SPLIT_CHANNELS, SPLIT_WARPS, SplitParams, warp_number};
use crate::Block;
use crate::arch::{exp2, fma, follow_earlier_launch, kernel, lane_id, load_global, warp_shuffle_xor};
use crate::attention::channel_at;
use crate::attention::softmax::Softmax;
use crate::tile::lanes_reduce;

/// Pieces that a lane has in flight.
pub const MERGE_BATCH: usize = 8;

kernel! {
    /// A warp for each tile, strand, row in use and run of channels.
    ATTENTION_SPLIT_MERGE: <(), SplitParams> = general merge;
}

struct Shared;

impl Block for Shared {
    const THREADS: u32 = 32 * SPLIT_WARPS;
    const PER_MULTIPROCESSOR: u32 = 6;
    const STARTS_EARLY: bool = true;
}

fn merge(_: &(), split: &SplitParams, _: &Shared) {
    let (p, number, strands) = (&split.op, warp_number(), split.strands.max(1));
    let (levels, runs) = (split.merge_levels, split.merge_runs().max(1));
    let (across, down) = (lane_id() >> levels, lane_id() % (1 << levels));
    let rows = (split.tile_tokens * split.tile_heads).max(1);
    let (channel, row) = (number % runs * (SPLIT_CHANNELS >> levels) + 4 * across, number / runs % rows);
    let (tile, strand_number) = (number / runs / rows / strands, number / runs / rows % strands);
    follow_earlier_launch();
    if tile >= split.tiles {
        return;
    }
    let (pieces, Some(strand)) = (split.pieces_of(tile), split.strand(tile, strand_number)) else { return };
    let (job, token, exists) = split.row(&strand, row);
    if !exists || pieces.len() == 1 {
        return;
    }

    let has_channel = strand.first_channel + channel < p.value_dim;
    let (mut softmax, mut out) = (Softmax::EMPTY, [0.0; 4]);
    for first in pieces.clone().step_by(MERGE_BATCH << levels) {
        let loaded: [([f32; 2], [f32; 4]); MERGE_BATCH] = from_fn(|i| {
            let piece = first + ((i as u32) << levels) + down;
            let (at, exists) = (|channel| [piece, strand_number, row, channel], piece < pieces.end);
            (
                load_global(split.statistics.at(at(0)), exists),
                load_global(split.partials.at(at(channel)), exists && has_channel),
            )
        });
        let maxima = loaded.map(|([max, sum], _)| if sum == 0.0 { f32::MIN } else { max });
        let own = (0..MERGE_BATCH).fold(softmax.max, |max, i| max.max(maxima[i]));
        let shrink = softmax.raise(lanes_reduce(own, levels, f32::max));
        out = out.map(|x| x * shrink);
        for i in 0..MERGE_BATCH {
            let weight = loaded[i].0[1] * exp2(maxima[i] - softmax.max);
            softmax.sum += weight;
            out = from_fn(|j| fma(weight, loaded[i].1[j], out[j]));
        }
    }

    for level in 0..levels {
        let add = |value: f32| value + warp_shuffle_xor(value, 1 << level);
        (softmax.sum, out) = (add(softmax.sum), out.map(add));
    }
    let (out, channel) = (out.map(|x| x * softmax.normalizer()), strand.first_channel + channel);
    p.out.store_fours(p.out.at(channel_at(job.query_at(token), channel)), 1, |_| (0, out, has_channel && down == 0));
    job.store_lse(p, token, softmax.lse(), channel == 0 && lane_id() == 0);
}

impl SplitParams {
    /// Warps that share a row.
    pub fn merge_runs(&self) -> u32 {
        (self.op.value_dim.min(SPLIT_CHANNELS) << self.merge_levels).div_ceil(SPLIT_CHANNELS)
    }
}
