//! A prefill's last pass: the gated RMS norm. A warp takes one head of a few tokens at a time.

use core::array::from_fn;

use super::{MIXER_TOKENS, MixerParams};
use crate::arch::{block_idx, fma, kernel, lane_id, thread_idx};
use crate::tile::lanes_sum;
use crate::{Block, Tensor};

const WARPS: u32 = 4;
/// Runs of four channels that a thread has in flight, of the rule's output and again of z.
const IN_FLIGHT: usize = 4;

/// Settings of [`MIXER_NORM`].
pub struct NormSettings {
    /// The largest V.
    pub value_dim: usize,
}

kernel! {
    /// A block for each tile of tokens and each head.
    pub static MIXER_NORM: General<(), MixerParams> = |S: NormSettings| norm::<{ S.value_dim / 128 }>;
    MIXER_NORM_128 { value_dim: 128 }
    MIXER_NORM_256 { value_dim: 256 }
}

struct Shared;

// SAFETY: it holds nothing.
unsafe impl Block for Shared {
    const THREADS: u32 = 32 * WARPS;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = 6;
}

/// A thread takes so many `RUNS` of a token.
fn norm<const RUNS: usize>(_: &(), params: &MixerParams, _: &Shared) {
    let p = &params.rule;
    let (span, first) = p.sequences.locate_tile(block_idx() / p.heads, MIXER_TOKENS);
    let job = p.job(span, block_idx() % p.heads);
    if !p.takes(job.span.len) {
        return;
    }
    let end = job.span.len.min(first.saturating_add(MIXER_TOKENS));
    let column = |run: usize| 128 * (run % RUNS) as u32 + 4 * lane_id();
    let columns = |run: usize| p.value_dim as i32 - column(run) as i32;
    let weights = &params.norm.weight;
    let weights = weights.fetch_fours::<RUNS>(false, |run| (weights.at([column(run)]), columns(run))).all();

    let tokens = (IN_FLIGHT / RUNS) as u32;
    for start in (first.saturating_add(thread_idx() / 32 * tokens)..end).step_by((WARPS * tokens) as usize) {
        let place = |x: &Tensor<4>, run: usize| {
            let token = start + (run / RUNS) as u32;
            (x.at(job.value_at(token, column(run))), if token < end { columns(run) } else { 0 })
        };
        let [out, z] =
            [p.out, params.norm.z].map(|x| x.fetch_fours::<IN_FLIGHT>(params.has_aligned_fours, |run| place(&x, run)));
        let out = out.all();
        let z = z.all();
        let mut squares = [0.0; IN_FLIGHT];
        for token in 0..IN_FLIGHT / RUNS {
            let own = (0..4 * RUNS).map(|i| out[token * RUNS + i / 4][i % 4]);
            squares[token] = lanes_sum::<32>(own.fold(0.0, |sum, x| fma(x, x, sum)));
        }
        // The z of padding may hold anything.
        let normed: [[f32; 4]; IN_FLIGHT] = from_fn(|run| match job.slot {
            Some(_) => params.norm.apply(p, out[run], squares[run / RUNS], weights[run % RUNS], z[run]),
            None => [0.0; 4],
        });
        for run in 0..IN_FLIGHT {
            let (address, count) = place(&params.out, run);
            if params.has_aligned_fours {
                params.out.store_fours(address, 1, |_| (0, normed[run], count > 0));
            } else {
                params
                    .out
                    .store::<4>(|i| (address + (i * params.out.dtype.size()) as u64, normed[run][i], count > i as i32));
            }
        }
    }
}
