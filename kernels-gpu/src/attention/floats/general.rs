//! Attention on floats in plain f32, with no codes. A warp takes a query, key by key, and a lane every 32nd channel.

use core::array::from_fn;

use crate::arch::{block_idx, exp2, fma, kernel, lane_id, thread_idx};
use crate::attention::job::Job;
use crate::attention::softmax::RowStatistics;
use crate::attention::{Params, channel_at};
use crate::tile::lanes_sum;
use crate::{AnyTensor, Block};

/// Queries that a block takes.
pub const GENERAL_FLOAT_QUERIES: u32 = 4;

const OWN_CHANNELS: usize = 8;

kernel! {
    /// A block for each job.
    pub static ATTENTION_FLOATS_GENERAL: General<(), Params> = attend;
}

struct Shared;

// SAFETY: it holds nothing.
unsafe impl Block for Shared {
    const THREADS: u32 = 32 * GENERAL_FLOAT_QUERIES;
}

fn own_channel(index: usize) -> u32 {
    32 * index as u32 + lane_id()
}

/// The lane's share of the first `channels` of a row, and zeros after them.
fn read(tensor: &AnyTensor<4>, row: [u32; 3], channels: u32) -> [f32; OWN_CHANNELS] {
    let Some(tensor) = tensor.as_floats() else { return [f32::NAN; OWN_CHANNELS] };
    tensor.fetch(|i| (tensor.at(channel_at(row, own_channel(i))), own_channel(i) < channels)).all()
}

fn attend(_: &(), p: &Params, _: &Shared) {
    let Some((job, _)) = Job::find(p, block_idx(), p.tiling.tiles) else { return };
    let row = thread_idx() / 32;
    let query = job.query(p, row);
    let keys = job.visible(p, row);
    let q = read(&p.q, query.at, p.key_dim);
    let logit = |k: [f32; OWN_CHANNELS]| p.log2_scale * lanes_sum::<32>((0..OWN_CHANNELS).map(|i| q[i] * k[i]).sum());
    // The first key stands in for the mean. An offset that all keys share would otherwise swamp their differences.
    let first = read(&p.k, job.dense_at(keys.start), if keys.is_empty() { 0 } else { p.key_dim });
    let shift = logit(first);

    let mut softmax = RowStatistics::EMPTY;
    let mut out = [0.0; OWN_CHANNELS];
    for key in keys {
        let k = read(&p.k, job.dense_at(key), p.key_dim);
        let v = read(&p.v, job.dense_at(key), p.value_dim);
        let logit = logit(from_fn(|i| k[i] - first[i]));
        let logit = if p.has_cap() { p.capped(logit + shift) } else { logit };
        softmax.raise(logit.max(softmax.max));
        let earlier = softmax.sum;
        let weight = exp2(logit - softmax.max);
        softmax.sum += weight;
        // A running mean stays within the range of v.
        out = from_fn(|i| fma(out[i], earlier / softmax.sum, weight / softmax.sum * v[i]));
    }

    let shift = if p.has_cap() { 0.0 } else { shift };
    let keys_share = softmax.sum * softmax.finish(job.sink(p, query) - shift);
    job.store_statistics(p, row, softmax, shift, lane_id() == 0);
    p.out.store::<OWN_CHANNELS>(|i| {
        let channel = own_channel(i);
        (p.out.at(channel_at(query.at, channel)), out[i] * keys_share, query.exists && channel < p.value_dim)
    });
}
