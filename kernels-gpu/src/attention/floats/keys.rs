//! The keys' mean, and their codes and scales. Neither launch reads a hidden key.

use core::array::from_fn;

use super::GROUPED_KEYS;
use super::rotate::{MAX_RUNS, Pairs, codes, own_channel, own_largest, rotate};
use crate::arch::{
    Bf16, Half, block_idx, kernel, lane_id, load_global, max_or_nan, recip, store_global, sync_threads, thread_idx,
};
use crate::attention::{Params, channel_at};
use crate::tensor::Fours;
use crate::tile::{Array, Place, lanes_reduce};
use crate::{Block, Tensor};

/// The mean is that of this many keys at most, evenly spaced. Any vector near the true mean serves, and this one adds
/// under 1% to the codes' error.
const SAMPLES: u32 = 64;
/// Threads that share a sample, with four channels each.
const SAMPLE_THREADS: u32 = 64;
/// Samples that a thread loads.
const OWN_SAMPLES: usize = 8;

/// Parameters of both launches.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct KeyParams {
    /// The call, whose `k` and `k_scale` they write.
    pub op: Params,
    /// `[B, Sk, Hk, D]`.
    pub floats: Tensor<4>,
    /// `[sequences, Hk, width]` in f32.
    pub means: Tensor<3>,
    /// Channels in a row of codes: D, and zeros after it.
    pub width: u32,
    /// Whether the rows of `floats` are made of whole, aligned runs of four elements.
    pub has_aligned_fours: bool,
}

/// Settings of [`ATTENTION_KEY_CODES`].
pub struct KeyCodesSettings {
    /// Channels in a row of codes.
    pub width: usize,
}

kernel! {
    /// A block for each sequence and key head.
    pub static ATTENTION_KEY_MEAN: General<(), KeyParams> = find_mean;
}

kernel! {
    /// A block for each tile of [`GROUPED_KEYS`] and key head.
    pub static ATTENTION_KEY_CODES: Ampere<(), KeyParams> = |S: KeyCodesSettings| quantize::<{ S.width }, { S.width / 16 }>;
    ATTENTION_KEY_CODES_64 { width: 64 }
    ATTENTION_KEY_CODES_128 { width: 128 }
    ATTENTION_KEY_CODES_256 { width: 256 }
}

impl KeyParams {
    /// The block's sequence or tile, and its key head.
    fn own_block(&self) -> (u32, u32) {
        let kv_heads = (self.op.heads / self.op.group.max(1)).max(1);
        (block_idx() / kv_heads, block_idx() % kv_heads)
    }

    /// Starts reading `N` runs of four channels. `run` gives each one's row, its first channel, and whether it is wanted.
    fn fetch<const N: usize>(&self, run: impl Fn(usize) -> ([u32; 3], u32, bool)) -> Fours<N> {
        self.floats.fetch_fours(self.has_aligned_fours, |index| {
            let (row, channel, wanted) = run(index);
            let address = self.floats.at(channel_at(row, 0)) + u64::from(channel * self.floats.dtype.size() as u32);
            (address, if wanted { self.op.key_dim as i32 - channel as i32 } else { 0 })
        })
    }
}

/// Each thread's four sums.
struct Sums(Array<f32, { 4 * Self::THREADS as usize }>);

// SAFETY: it holds only shared cells.
unsafe impl Block for Sums {
    const THREADS: u32 = SAMPLES / OWN_SAMPLES as u32 * SAMPLE_THREADS;
}

fn find_mean(_: &(), params: &KeyParams, sums: &Sums) {
    let (sequence, head) = params.own_block();
    let (keys, first_key) = params.op.keys_of(sequence);
    let len = keys.len - first_key;
    let samples = len.clamp(1, SAMPLES);
    let spacing = len / samples;
    let channel = thread_idx() % SAMPLE_THREADS * 4;
    let fours = params.fetch::<OWN_SAMPLES>(|i| {
        let sample = thread_idx() / SAMPLE_THREADS * OWN_SAMPLES as u32 + i as u32;
        // Halfway through its stretch, as the first key is often like no other. The stretches take up the remainder too.
        let key = first_key + sample * spacing + sample * (len % samples) / SAMPLES + spacing / 2;
        ([keys.row, keys.start + key, head], channel, sample < len)
    });
    let fours = fours.all();
    let weight = 1.0 / samples as f32;
    sums.0.set_many::<4>(4 * thread_idx(), from_fn(|j| (0..OWN_SAMPLES).map(|i| fours[i][j] * weight).sum()));
    sync_threads(Sums::THREADS);
    if thread_idx() < params.width {
        let parts = 0..Sums::THREADS / SAMPLE_THREADS;
        let mean: f32 = parts.map(|part| sums.0.get(part * 4 * SAMPLE_THREADS + thread_idx())).sum();
        store_global(params.means.at([sequence, head, thread_idx()]), mean, true);
    }
}

struct Shared<const D: usize>;

// SAFETY: it holds nothing.
unsafe impl<const D: usize> Block for Shared<D> {
    const THREADS: u32 = 128;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = if D == 64 {
        6
    } else if D == 128 {
        3
    } else {
        2
    };
}

/// Warp w takes the group of keys whose scores the lanes with `lane % 4 == w` will hold. A thread has `FOURS` runs of four
/// channels in a row.
fn quantize<const D: usize, const FOURS: usize>(_: &(), params: &KeyParams, _: &Shared<D>) {
    let p = &params.op;
    let (tile, head) = params.own_block();
    let (sequence, offset) = p.keys.locate_tile(tile, GROUPED_KEYS as u32);
    let (keys, first_key) = p.keys_of(sequence);
    if offset >= keys.len - first_key {
        return;
    }
    let group = thread_idx() / 32;
    let own = Place::rows().map(|row| first_key + offset + row / 2 * 8 + 2 * group + row % 2);
    let at = own.map(|key| [keys.row, keys.start + key, head]);
    let exists = own.map(|key| key < keys.len);

    let channel = |four: usize| own_channel(four / 2) + four as u32 % 2 * 4;
    let means = params.means.at([sequence, head, 0]);
    let fetched = [0, 1].map(|half| params.fetch::<FOURS>(|four| (at[half], channel(four), exists[half])));
    let pairs: Pairs = from_fn(|half| {
        let fours = fetched[half].all();
        // bf16 has the range for any key, and digits enough once the mean is gone.
        let centred: [[u32; 2]; FOURS] = from_fn(|four| {
            let mean: [f32; 4] = load_global(means + 4 * u64::from(channel(four)), exists[half]);
            [0, 2].map(|i| Bf16::pack([i, i + 1].map(|i| fours[four][i] - mean[i])))
        });
        from_fn::<_, MAX_RUNS, _>(|run| from_fn(|word| centred[(2 * run + word / 2) % FOURS][word % 2]))
    });

    let rotated = rotate::<Bf16, D>(&pairs);
    let [upper, lower] = own_largest(&rotated);
    let largest = lanes_reduce(max_or_nan(upper, lower), 5, max_or_nan);
    store_global(p.k_scale.at([head, tile, group]), largest * (1.0 / 127.0), lane_id() == 0);
    for half in 0..2 {
        let row = p.k.at(channel_at(at[half], 0)) + u64::from(lane_id() % 4 * 16);
        for chunk in 0..D / 64 {
            store_global(row + 64 * chunk as u64, codes(&rotated, half, chunk, 127.0 * recip(largest)), exists[half]);
        }
    }
}
