//! Attention on the latent cache in plain f32. A warp takes two queries through tiles of 32 keys, and a lane every 32nd
//! channel.

use core::array::from_fn;
use core::ops::Range;

use super::{LatentParams, MAX_LATENT_RANK, MAX_LATENT_ROTATED};
use crate::arch::{exp2, fma, kernel, lane_id, thread_idx, warp_shuffle_idx};
use crate::attention::job::Job;
use crate::attention::softmax::RowStatistics;
use crate::attention::{Params, channel_at};
use crate::tile::{lanes_max, lanes_sum};
use crate::{AnyTensor, Block};

/// Queries in a job.
pub const GENERAL_LATENT_QUERIES: u32 = WARPS * ROWS as u32;

const WARPS: u32 = 4;
/// Queries that a warp takes.
const ROWS: usize = 2;
/// A lane's channels of each part.
const LATENT: usize = MAX_LATENT_RANK / 32;
const ROTATED: usize = MAX_LATENT_ROTATED / 32;

kernel! {
    /// Teams of blocks, as the schedule has them.
    pub static ATTENTION_LATENT_GENERAL: General<(), LatentParams> = attend;
}

struct Shared;

// SAFETY: it holds nothing.
unsafe impl Block for Shared {
    const THREADS: u32 = 32 * WARPS;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = 2;
}

/// The lane's share of these `channels` of a row, and zeros after them.
fn read<const N: usize>(tensor: &AnyTensor<4>, row: [u32; 3], channels: Range<u32>) -> [f32; N] {
    let Some(tensor) = tensor.as_floats() else { return [f32::NAN; N] };
    let first = channels.start + lane_id();
    let start = tensor.at(channel_at(row, first));
    tensor.fetch_in_rows(|i| (start, 32 * i as u32, first + 32 * (i as u32) < channels.end)).all()
}

fn dot<const N: usize>(a: [f32; N], b: [f32; N]) -> f32 {
    (0..N).fold(0.0, |sum, i| fma(a[i], b[i], sum))
}

fn attend(_: &(), params: &LatentParams, _: &Shared) {
    let params = &params.specialized();
    params.for_each_job(thread_idx() < 32, |job, keys| attend_job(&params.op, &job, keys));
}

fn attend_job(p: &Params, job: &Job, keys: Range<u32>) {
    let rows: [u32; ROWS] = from_fn(|row| thread_idx() / 32 * ROWS as u32 + row as u32);
    let q_latent = rows.map(|row| read::<LATENT>(&p.q, job.query(p, row).at, 0..p.value_dim));
    let q_rotated = rows.map(|row| read::<ROTATED>(&p.q, job.query(p, row).at, p.value_dim..p.key_dim));

    let mut softmax = [RowStatistics::EMPTY; ROWS];
    let mut out = [[0.0; LATENT]; ROWS];
    for first in (keys.start.max(job.first_key)..keys.end).step_by(32) {
        let count = (keys.end - first).min(32);
        let own_key = first + lane_id();
        let own_page = job.page_of(p, own_key, lane_id() < count);
        let key_at = |lane: u32| job.key_at(p, first + lane, warp_shuffle_idx(own_page, lane));

        // Each lane keeps the scores of one key.
        let mut scores = [0.0; ROWS];
        for lane in 0..count {
            let at = key_at(lane);
            let latent = read(&p.v, at, 0..p.value_dim);
            let rotated = read(&p.k, at, 0..p.rotated_dim());
            for row in 0..ROWS {
                let score = lanes_sum::<32>(dot(q_latent[row], latent) + dot(q_rotated[row], rotated));
                scores[row] = if lane == lane_id() { score } else { scores[row] };
            }
        }

        let mut weights = [0.0; ROWS];
        let mut rescale = [0.0; ROWS];
        for row in 0..ROWS {
            let sees = lane_id() < count && job.visible(p, rows[row]).contains(&own_key);
            let logit = if sees { scores[row] * p.log2_scale } else { f32::NEG_INFINITY };
            rescale[row] = softmax[row].raise(lanes_max::<32>(logit).max(softmax[row].max));
            weights[row] = exp2(logit - softmax[row].max);
            softmax[row].sum += weights[row];
        }

        // P V. Summing each tile apart keeps the rounding of a long row small.
        let mut mixed = [[0.0; LATENT]; ROWS];
        for lane in 0..count {
            let latent = read::<LATENT>(&p.v, key_at(lane), 0..p.value_dim);
            let weights = weights.map(|weight| f32::from_bits(warp_shuffle_idx(weight.to_bits(), lane)));
            mixed = from_fn(|row| from_fn(|i| fma(weights[row], latent[i], mixed[row][i])));
        }
        out = from_fn(|row| from_fn(|i| fma(out[row][i], rescale[row], mixed[row][i])));
    }

    for row in 0..ROWS {
        let mut whole = RowStatistics { sum: lanes_sum::<32>(softmax[row].sum), ..softmax[row] };
        let normalizer = whole.finish(f32::NEG_INFINITY);
        job.store_statistics(p, rows[row], whole, 0.0, lane_id() == 0);
        let target = job.target_as::<true>(p, rows[row], lane_id());
        let channels = if job.query(p, rows[row]).exists { p.value_dim } else { 0 };
        target.store::<LATENT>(|i| {
            let address = target.address + (32 * i * target.dtype.size()) as u64;
            (address, out[row][i] * normalizer, 32 * i as u32 + lane_id() < channels)
        });
    }
}
