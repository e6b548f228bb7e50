//! Attention with exact integer scores and all the rest in f32: any sizes, alignment and kind of cache.
//!
//! A block takes 16 queries, four to a warp, through tiles of 64 keys. For the scores a lane takes two
//! keys, and for the output every 32nd channel.

use core::array::from_fn;

use super::job::Job;
use super::softmax::RowStatistics;
use super::{Params, channel_at};
use crate::Block;
use crate::arch::{block_idx, dot4, exp2, fma, kernel, lane_id, load_global, sync_threads, sync_warp, thread_idx};
use crate::tensor::Fetched;
use crate::tile::{Array, lanes_max, lanes_sum};

/// Queries that a block takes.
pub const GENERAL_QUERIES: u32 = WARPS * ROWS as u32;

const WARPS: u32 = 4;
const THREADS: u32 = 32 * WARPS;
/// Queries that a warp takes.
const ROWS: usize = 4;
const KEYS: u32 = 64;
/// Words between rows of codes: 256 channels, and padding that spreads a column over the banks.
const PITCH: u32 = 68;

/// Settings of [`ATTENTION_GENERAL`].
pub struct GeneralSettings {
    /// The largest D and Dv.
    pub head_dim: usize,
}

kernel! {
    /// A block for each job.
    pub static ATTENTION_GENERAL: General<(), Params> = |S: GeneralSettings| attend::<{ S.head_dim / 32 }>;
    ATTENTION_GENERAL_32 { head_dim: 32 }
    ATTENTION_GENERAL_64 { head_dim: 64 }
    ATTENTION_GENERAL_128 { head_dim: 128 }
    ATTENTION_GENERAL_256 { head_dim: 256 }
}

#[repr(C)]
struct Shared {
    q: Array<u32, { (GENERAL_QUERIES * PITCH) as usize }>,
    k: Array<u32, { (KEYS * PITCH) as usize }>,
    v: Array<u32, { (KEYS * PITCH) as usize }>,
    k_scale: Array<f32, { KEYS as usize }>,
    v_scale: Array<f32, { KEYS as usize }>,
    /// For each warp and key, the weights of the warp's queries.
    weights: Array<f32, { (GENERAL_QUERIES * KEYS) as usize }>,
}

// SAFETY: it holds only shared cells.
unsafe impl Block for Shared {
    const THREADS: u32 = THREADS;
}

/// `N` words of the row of codes at `row`, each `step` after the last, from word `first` on. Past `len` bytes they are
/// 0.
fn fetch_words<const N: usize>(p: &Params, row: u64, len: u32, first: u32, step: u32) -> [u32; N] {
    let offsets: [u32; N] = from_fn(|index| 4 * (first + index as u32 * step));
    if p.alignment >= 4 {
        return offsets.map(|offset| load_global(row + u64::from(offset), offset < len));
    }
    offsets.map(|offset| {
        u32::from_le_bytes([0, 1, 2, 3].map(|i| load_global(row + u64::from(offset + i), offset + i < len)))
    })
}

/// A thread's share of a tile of keys on its way to shared memory: every other 16 bytes of one key and its value.
struct KeyShare<const W: usize> {
    k: [[u32; 4]; W],
    v: [[u32; 4]; W],
    k_scale: Fetched<1>,
    v_scale: Fetched<1>,
}

impl<const W: usize> KeyShare<W> {
    fn first_word(chunk: usize) -> u32 {
        8 * chunk as u32 + thread_idx() % 2 * 4
    }

    fn fetch(p: &Params, job: &Job, first: u32, end: u32) -> Self {
        let key = first + thread_idx() / 2;
        let exists = key < end;
        let at = job.key_at(p, key, job.page_of(p, key, exists));
        let codes = |row: u64, len: u32| {
            from_fn(|chunk| fetch_words(p, row, if exists { len } else { 0 }, Self::first_word(chunk), 1))
        };
        Self {
            k: codes(p.k.at(channel_at(at, 0)), p.key_dim),
            v: codes(p.v.at(channel_at(at, 0)), p.value_dim),
            k_scale: p.k_scale.fetch(|_| (p.k_scale.at(at), exists)),
            v_scale: p.v_scale.fetch(|_| (p.v_scale.at(at), exists)),
        }
    }

    fn stage(&self, shared: &Shared) {
        let key = thread_idx() / 2;
        for chunk in 0..W {
            shared.k.set_many(key * PITCH + Self::first_word(chunk), self.k[chunk]);
            shared.v.set_many(key * PITCH + Self::first_word(chunk), self.v[chunk]);
        }
        if thread_idx().is_multiple_of(2) {
            shared.k_scale.set(key, self.k_scale.get(0));
            shared.v_scale.set(key, self.v_scale.get(0));
        }
    }
}

/// The integer scores of the warp's queries, from `first_row` on, against two staged keys.
fn scores<const W: usize>(shared: &Shared, first_row: u32, keys: [u32; 2]) -> [[i32; 2]; ROWS] {
    let mut scores = [[0; 2]; ROWS];
    for chunk in 0..2 * W as u32 {
        let k = keys.map(|key| shared.k.get_many::<4>(key * PITCH + 4 * chunk));
        for row in 0..ROWS {
            let q = shared.q.get_many::<4>((first_row + row as u32) * PITCH + 4 * chunk);
            scores[row] = from_fn(|i| (0..4).fold(scores[row][i], |sum, word| dot4(q[word], k[i][word], sum)));
        }
    }
    scores
}

/// The staged values of the first `keys` keys, summed under the warp's weights.
fn mix<const W: usize>(shared: &Shared, first_row: u32, keys: u32) -> [[f32; W]; ROWS] {
    let mut sums = [[0.0; W]; ROWS];
    for eight in (0..keys).step_by(8) {
        for i in 0..8 {
            let weights = shared.weights.get_many::<ROWS>(first_row * KEYS + (eight + i) * ROWS as u32);
            for w in 0..W {
                let word = shared.v.get((eight + i) * PITCH + 8 * w as u32 + lane_id() / 4);
                let value = f32::from((word >> (lane_id() % 4 * 8)) as i8);
                (0..ROWS).for_each(|row| sums[row][w] = fma(weights[row], value, sums[row][w]));
            }
        }
    }
    sums
}

/// Rows have up to 32 · `W` channels.
fn attend<const W: usize>(_: &(), p: &Params, shared: &Shared) {
    let Some((job, _)) = Job::find(p, block_idx(), p.tiling.tiles) else { return };
    let first_row = thread_idx() / 32 * ROWS as u32;
    let keys = job.visible_to_any(p);
    let rows: [u32; ROWS] = from_fn(|row| first_row + row as u32);

    let (row, word) = (thread_idx() / 8, thread_idx() % 8);
    let q = fetch_words::<W>(p, p.q.at(channel_at(job.query(p, row).at, 0)), p.key_dim, word, 8);
    let q_scales = p.q_scale.fetch::<ROWS>(|i| (p.q_scale.at(job.query(p, rows[i]).at), true));
    let mut share = KeyShare::<W>::fetch(p, &job, keys.start, keys.end);
    (0..W).for_each(|w| shared.q.set(row * PITCH + 8 * w as u32 + word, q[w]));

    let mut softmax = [RowStatistics::EMPTY; ROWS];
    let mut out = [[0.0; W]; ROWS];
    for first in keys.clone().step_by(KEYS as usize) {
        sync_threads(THREADS);
        share.stage(shared);
        sync_threads(THREADS);
        share = KeyShare::fetch(p, &job, first + KEYS, keys.end);

        // The scores and the online softmax, for two keys a lane.
        let own = [lane_id(), lane_id() + 32];
        let scores = scores::<W>(shared, first_row, own);
        let k_scale = own.map(|key| shared.k_scale.get(key));
        let v_scale = own.map(|key| shared.v_scale.get(key));
        let mut weights = [[0.0; ROWS]; 2];
        let mut rescale = [0.0; ROWS];
        for row in 0..ROWS {
            let visible = job.visible(p, rows[row]);
            let factor = p.log2_scale * q_scales.get(row);
            let sees = own.map(|key| visible.contains(&(first + key)));
            let mut logits = [0, 1].map(|i| scores[row][i] as f32 * (factor * k_scale[i]));
            if p.has_cap() {
                logits = logits.map(|logit| p.capped(logit));
            }
            let logits = [0, 1].map(|i| if sees[i] { logits[i] } else { f32::NEG_INFINITY });
            rescale[row] = softmax[row].raise(lanes_max::<32>(logits[0].max(logits[1])).max(softmax[row].max));
            for i in 0..2 {
                let weight = exp2(logits[i] - softmax[row].max);
                softmax[row].sum += weight;
                weights[i][row] = if sees[i] { weight * v_scale[i] } else { 0.0 };
            }
        }
        (0..2).for_each(|i| shared.weights.set_many(first_row * KEYS + own[i] * ROWS as u32, weights[i]));
        sync_warp();

        // P V. Summing each tile apart keeps the rounding of a long row small.
        let mixed = mix::<W>(shared, first_row, KEYS.min(keys.end - first));
        out = from_fn(|row| from_fn(|w| fma(out[row][w], rescale[row], mixed[row][w])));
    }

    for row in 0..ROWS {
        let query = job.query(p, rows[row]);
        let mut whole = RowStatistics { sum: lanes_sum::<32>(softmax[row].sum), ..softmax[row] };
        let factor = whole.finish(job.sink(p, query));
        job.store_statistics(p, rows[row], whole, 0.0, lane_id() == 0);
        p.out.store::<W>(|w| {
            let channel = 32 * w as u32 + lane_id();
            let address = p.out.at(channel_at(query.at, channel));
            (address, out[row][w] * factor, query.exists && channel < p.value_dim)
        });
    }
}
