//! A whole decode step on a short cache, in one launch: it quantizes the new token, appends it, and attends.
//!
//! Such a step is bound by latency, so a block takes one query head and has hundreds of keys in flight. As in
//! `quantize`, a group of lanes takes a row, 16 channels a lane. Every block quantizes the new key and value for itself,
//! and none reads them from the cache.

use core::array::from_fn;
use core::ops::Range;

use super::job::Job;
use super::quantize::{CHUNK, Chunk, QuantizeStepParams, Quantized, packed, scale_for};
use super::softmax::RowStatistics;
use super::{Params, channel_at, widen_codes};
use crate::Block;
use crate::arch::{
    F16, Half, block_idx, dot4, exp2, fma, kernel, lane_id, load_global, store_global, sync_threads, thread_idx,
    warp_shuffle_xor,
};
use crate::tile::{Array, lanes_reduce};

const THREADS: u32 = 384;
const WARPS: usize = THREADS as usize / 32;
const MAX_CHANNELS: usize = 256;
/// Keys that a group has in flight.
const BATCH: usize = 4;

/// The rows of the new token. Each is quantized by the warp of its number.
const Q: u32 = 0;
const K: u32 = 1;
const V: u32 = 2;

/// Parameters of [`ATTENTION_SHORT_STEP`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ShortStepParams {
    /// The attention, in tiles of one query, with scales in f32. Its q is not read.
    pub op: Params,
    /// The new token, whose rows are aligned. The codes of its queries are not stored.
    pub new: QuantizeStepParams,
}

kernel! {
    /// A block for each split and head.
    pub static ATTENTION_SHORT_STEP: Ampere<(), ShortStepParams> = step;
}

#[repr(C)]
struct Shared {
    new_codes: Array<u32, { 3 * 32 * 4 }>,
    new_scales: Array<f32, 4>,
    /// Each warp's sums, and its softmax maximum and sum.
    sums: Array<f32, { WARPS * MAX_CHANNELS }>,
    statistics: Array<f32, { WARPS * 2 }>,
}

// SAFETY: it holds only shared cells.
unsafe impl Block for Shared {
    const THREADS: u32 = THREADS;
}

/// A lane's 16 codes of a row, and the row's scale.
#[derive(Clone, Copy)]
struct Row {
    codes: [u32; 4],
    scale: f32,
}

impl Shared {
    fn new_row(&self, row: u32) -> Row {
        Row { codes: self.new_codes.get_many(4 * (32 * row + lane_id())), scale: self.new_scales.get(row) }
    }
}

/// A key and its value, unless they are the new ones.
#[derive(Clone, Copy)]
struct Token {
    k: Row,
    v: Row,
    is_new: bool,
}

fn step(_: &(), ShortStepParams { op: p, new }: &ShortStepParams, shared: &Shared) {
    let heads = p.heads.max(1);
    let Some((job, split)) = Job::of_split(p, block_idx() / heads, block_idx() % heads) else { return };
    let (slot, has_slot) = new.append.slot_of([job.sequence, 0, job.kv_head], true);
    let Range { start, end } = split.of(job.visible(p, 0), 1);
    let lane_bits = new.append.lane_bits;
    let (channel, _) = new.append.channels();
    let groups = THREADS >> lane_bits;
    let own_key = |first: u32, index: usize| first + index as u32 * groups + (thread_idx() >> lane_bits);
    let load = |first: u32| -> [Token; BATCH] {
        let pages: [_; BATCH] = from_fn(|i| job.page_of(p, own_key(first, i), own_key(first, i) < end));
        from_fn(|i| {
            let at = job.key_at(p, own_key(first, i), pages[i]);
            let is_new = has_slot & (at[0] == slot[0]) & (at[1] == slot[1]) & (own_key(first, i) < end);
            let wanted = (own_key(first, i) < end) & !is_new;
            let row = |codes: u64, scale: u64, channels: u32| Row {
                codes: load_global(codes, wanted & (channel < channels)),
                scale: load_global(scale, wanted),
            };
            let k = row(p.k.at(channel_at(at, channel)), p.k_scale.at(at), p.key_dim);
            let v = row(p.v.at(channel_at(at, channel)), p.v_scale.at(at), p.value_dim);
            Token { k, v, is_new }
        })
    };

    let mut tokens = load(start);
    if thread_idx() / 32 <= V {
        let appends = has_slot & (split.index == 0) & (job.first_head == job.kv_head * p.group);
        quantize_new_row(new, &job, appends.then_some(slot), shared);
    }
    sync_threads(THREADS);

    let q = shared.new_row(Q);
    let mut softmax = RowStatistics::EMPTY;
    let mut sums = [0.0; CHUNK];
    let mut first = start;
    while first < end {
        let rows =
            tokens.map(|token| if token.is_new { [K, V].map(|row| shared.new_row(row)) } else { [token.k, token.v] });
        let logits: [f32; BATCH] = from_fn(|i| {
            let [k, _] = rows[i];
            let own = (0..4).fold(0, |sum, word| dot4(q.codes[word], k.codes[word], sum));
            let logit = lanes_reduce(own as f32, lane_bits, |a, b| a + b) * (p.log2_scale * q.scale * k.scale);
            let logit = if p.has_cap() { p.capped(logit) } else { logit };
            if own_key(first, i) < end { logit } else { f32::NEG_INFINITY }
        });
        let rescale = softmax.raise((0..BATCH).fold(softmax.max, |max, i| max.max(logits[i])));
        sums = sums.map(|sum| sum * rescale);
        for i in 0..BATCH {
            let probability = exp2(logits[i] - softmax.max);
            softmax.sum += probability;
            add_value(&mut sums, probability, rows[i][1]);
        }
        first += BATCH as u32 * groups;
        if first < end {
            tokens = load(first);
        }
    }

    store_warp_sums(softmax, sums, lane_bits, shared);
    sync_threads(THREADS);
    if 4 * thread_idx() < p.value_dim {
        store_output(p, &job, shared);
    }
}

/// Leaves the warp's row of the new token in shared memory, and a key or value in the cache too, if there is a `slot`.
fn quantize_new_row(new: &QuantizeStepParams, job: &Job, slot: Option<[u32; 3]>, shared: &Shared) {
    let row = thread_idx() / 32;
    let (tensor, head) = match row {
        Q => (new.queries.first, job.first_head),
        K => (new.append.first, job.kv_head),
        _ => (new.append.second, job.kv_head),
    };
    let tensor = Quantized { is_aligned: true, ..tensor };
    let (channel, _) = new.append.channels();
    let chunk = Chunk::centred(&tensor, new.k_offset, row == K, [job.sequence, 0, head], channel, true);
    let scale = scale_for(new.append.largest_in_group(chunk.largest));
    let codes = packed(chunk.codes(scale));
    shared.new_codes.set_many(4 * thread_idx(), codes);
    if lane_id() == 0 {
        shared.new_scales.set(row, scale);
    }
    if let Some(slot) = slot.filter(|_| row != Q && lane_id() >> new.append.lane_bits == 0) {
        store_global(tensor.codes.at(channel_at(slot, channel)), codes, channel < tensor.channels);
        store_global(tensor.scale.at(slot), scale, channel == 0);
    }
}

fn add_value(sums: &mut [f32; CHUNK], probability: f32, value: Row) {
    let weight = probability * value.scale;
    for word in 0..4 {
        let pairs = widen_codes(value.codes[word]).map(F16::unpack);
        (0..4).for_each(|byte| sums[4 * word + byte] = fma(weight, pairs[byte % 2][byte / 2], sums[4 * word + byte]));
    }
}

/// Combines the groups of a warp.
fn store_warp_sums(mut softmax: RowStatistics, sums: [f32; CHUNK], lane_bits: u32, shared: &Shared) {
    let rescale = softmax.raise(lanes_reduce(softmax.max, 5, f32::max));
    let mut sums = sums.map(|sum| sum * rescale);
    for level in lane_bits..5 {
        softmax.sum += warp_shuffle_xor(softmax.sum, 1 << level);
        sums = sums.map(|sum| sum + warp_shuffle_xor(sum, 1 << level));
    }
    let warp = thread_idx() / 32;
    if lane_id() >> lane_bits == 0 {
        let first = warp * MAX_CHANNELS as u32 + lane_id() * CHUNK as u32;
        (0..4).for_each(|four| shared.sums.set_many::<4>(first + 4 * four as u32, from_fn(|i| sums[4 * four + i])));
    }
    if lane_id() == 0 {
        shared.statistics.set_many(2 * warp, [softmax.max, softmax.sum]);
    }
}

/// Combines the warps, for the thread's four channels.
fn store_output(p: &Params, job: &Job, shared: &Shared) {
    let channel = 4 * thread_idx();
    let statistics: [[f32; 2]; WARPS] = from_fn(|warp| shared.statistics.get_many(2 * warp as u32));
    let mut softmax =
        RowStatistics { max: (0..WARPS).fold(f32::MIN, |max, warp| max.max(statistics[warp][0])), sum: 0.0 };
    let mut out = [0.0; 4];
    for warp in 0..WARPS {
        let weight = exp2(statistics[warp][0] - softmax.max);
        let sums: [f32; 4] = shared.sums.get_many((warp * MAX_CHANNELS) as u32 + channel);
        softmax.sum = fma(weight, statistics[warp][1], softmax.sum);
        out = from_fn(|i| fma(weight, sums[i], out[i]));
    }
    let normalizer = softmax.finish(job.sink(p, job.query(p, 0)));
    job.store_statistics(p, 0, softmax, 0.0, channel == 0);
    let target = job.target(p, 0, channel);
    target.store_fours(target.address, 1, |_| (0, out.map(|x| x * normalizer), true));
}
