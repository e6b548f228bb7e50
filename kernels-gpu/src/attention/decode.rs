//! Decode, on every GPU and as exactly as f32 allows: one warp attends over one split of a tile of up to 16 queries.
//!
//! A warp takes up to 128 value channels of one head group. Neighbouring warps take neighbouring channels and heads of
//! the same keys, so that together they read long runs of the cache.
//!
//! Codes go from global memory straight into the operands of `mma`. A product does not care in which order its channels
//! come, so each lane reads whole runs of 16 bytes. As soon as a step has used its keys or its values, the next step's
//! are on their way into the same registers.

use core::array::from_fn;
use core::ops::Range;

use super::job::{Job, StashedJob, mask};
use super::softmax::OnlineSoftmax;
use super::{Params, channel_at, warp_number, widen_codes};
use crate::arch::{
    F16, fma, kernel, lane_id, load_global, mma, pick_bytes, pin, stream_global, thread_idx, warp_shuffle_address,
    warp_shuffle_idx,
};
use crate::tensor::Fetched;
use crate::tile::{Acc, Array, Place};
use crate::{Block, Tensor};

/// The most rows in a tile.
pub const DECODE_ROWS: u32 = 16;
/// The most value channels that a warp takes.
pub const DECODE_CHANNELS: u32 = 128;
/// Warps in a block.
pub const DECODE_WARPS: u32 = 4;

/// Settings of [`ATTENTION_DECODE`].
pub struct DecodeSettings {
    /// The largest D.
    pub key_dim: usize,
    /// The value channels of a warp. With fewer than [`DECODE_CHANNELS`], the largest Dv.
    pub channels: usize,
    /// The most rows in a tile, 8 or 16.
    pub rows: usize,
    /// Keys in one step of a warp.
    pub step_keys: usize,
    /// The rows of q, k and v are made of aligned runs of so many bytes, 8 or 16.
    pub alignment: u32,
    /// Blocks that share a multiprocessor.
    pub blocks: u32,
}

kernel! {
    /// A warp for each split, head group and run of value channels.
    pub static ATTENTION_DECODE: Ampere<(), Params> = |S: DecodeSettings| attend::<
        { S.key_dim / 64 },
        { S.channels / 32 },
        { S.channels },
        { S.step_keys },
        { S.rows / 8 },
        { S.alignment },
        { S.blocks },
    >;
    ATTENTION_DECODE_64_FEW { key_dim: 64, channels: 64, rows: 8, step_keys: 32, alignment: 16, blocks: 3 }
    ATTENTION_DECODE_64 { key_dim: 64, channels: 64, rows: 16, step_keys: 32, alignment: 16, blocks: 2 }
    ATTENTION_DECODE_128_FEW { key_dim: 128, channels: 128, rows: 8, step_keys: 32, alignment: 16, blocks: 2 }
    ATTENTION_DECODE_128 { key_dim: 128, channels: 128, rows: 16, step_keys: 16, alignment: 16, blocks: 2 }
    ATTENTION_DECODE_128_ALIGN8 { key_dim: 128, channels: 128, rows: 16, step_keys: 16, alignment: 8, blocks: 2 }
    ATTENTION_DECODE_256 { key_dim: 256, channels: 128, rows: 16, step_keys: 16, alignment: 16, blocks: 2 }
}

const THREADS: u32 = 32 * DECODE_WARPS;

/// Four words for each thread, which no other thread touches.
struct Private(Array<u32, { 4 * THREADS as usize }>);

impl Private {
    fn set(&self, words: [u32; 4]) {
        self.0.set_many(4 * thread_idx(), words);
    }

    fn get(&self) -> [u32; 4] {
        self.0.get_many(4 * thread_idx())
    }
}

/// What a thread reads at every step of its two rows. The registers go to the keys and values in flight.
#[repr(C)]
struct Shared<const RUNS: usize, const BLOCKS: u32> {
    q: [[Private; RUNS]; 2],
    /// Where the keys that each row sees start and end.
    visible: Private,
    jobs: [StashedJob; DECODE_WARPS as usize],
}

// SAFETY: it holds only shared cells.
unsafe impl<const RUNS: usize, const BLOCKS: u32> Block for Shared<RUNS, BLOCKS> {
    const THREADS: u32 = THREADS;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = BLOCKS;
}

/// A lane's quarter of a row of q or k: 16 of every 64 channels.
type Quarter<const RUNS: usize> = [[u32; 4]; RUNS];

/// `WORDS` words from `address` on, of which the first `bytes` bytes exist, in aligned runs of `ALIGNMENT`.
fn load_words<const WORDS: usize, const ALIGNMENT: u32>(address: u64, wanted: bool, bytes: i32) -> [u32; WORDS] {
    if 4 * WORDS as u32 <= ALIGNMENT {
        return stream_global(address, wanted && bytes > 0);
    }
    let halves: [[u32; 2]; 2] =
        from_fn(|half| load_global(address + 8 * half as u64, wanted && bytes > 8 * half as i32));
    from_fn(|word| halves[word / 2 % 2][word % 2])
}

fn load_quarter<const RUNS: usize, const ALIGNMENT: u32>(p: &Params, row: u64, wanted: bool) -> Quarter<RUNS> {
    let own = 16 * (lane_id() % 4);
    from_fn(|run| {
        load_words::<4, ALIGNMENT>(
            row + u64::from(own) + 64 * run as u64,
            wanted,
            p.key_dim as i32 - own as i32 - 64 * run as i32,
        )
    })
}

/// A step of up to 32 keys, of which each lane looks up one for the whole warp.
struct Step<const KEYS: usize, const ALIGNMENT: u32> {
    k: u64,
    v: u64,
    scales: [Fetched<1>; 2],
    exists: bool,
}

impl<const KEYS: usize, const ALIGNMENT: u32> Step<KEYS, ALIGNMENT> {
    /// This lane's key. Lanes past `end` take the last key again, and the mask hides it.
    fn key(first: u32, end: u32) -> u32 {
        (first + lane_id() % KEYS as u32).min(end.saturating_sub(1))
    }

    fn locate(p: &Params, job: &Job, first: u32, end: u32, page: u32) -> Self {
        let at = job.key_at(p, Self::key(first, end), page);
        let exists = first < end;
        let scales = [&p.k_scale, &p.v_scale].map(|scale| scale.fetch(|_| (scale.at(at), exists)));
        Self { k: p.k.at(channel_at(at, 0)), v: p.v.at(channel_at(at, 0)), scales, exists }
    }

    /// One key of each group of 8.
    fn load_keys<const RUNS: usize>(&self, p: &Params) -> [Quarter<RUNS>; 4] {
        from_fn(|group| match group < KEYS / 8 {
            true => load_quarter::<_, ALIGNMENT>(
                p,
                warp_shuffle_address(self.k, 8 * group as u32 + lane_id() / 4),
                self.exists,
            ),
            false => [[0; 4]; RUNS],
        })
    }

    /// An eighth of the channels from `first` on, of each key whose scores this lane holds.
    fn load_values<const WORDS: usize>(&self, p: &Params, first: u32) -> [[u32; WORDS]; 8] {
        let channel = first + lane_id() / 4 * 4 * WORDS as u32;
        from_fn(|slot| match slot < KEYS / 4 {
            true => {
                let row = warp_shuffle_address(self.v, Place::of(0, slot).column());
                load_words::<WORDS, ALIGNMENT>(
                    row + u64::from(channel),
                    self.exists,
                    p.value_dim as i32 - channel as i32,
                )
            }
            false => [0; WORDS],
        })
    }
}

/// Of the scales that the lanes looked up, those of the keys whose scores this lane holds.
fn own_scales<const KEYS: usize>(scale: Fetched<1>) -> [f32; 8] {
    let of = |slot| f32::from_bits(warp_shuffle_idx(scale.get(0).to_bits(), Place::of(0, slot).column()));
    from_fn(|slot| if slot < KEYS / 4 { of(slot) } else { 0.0 })
}

fn score<const RUNS: usize, const KEYS: usize>(q: &[Quarter<RUNS>; 2], k: &[Quarter<RUNS>; 4]) -> Acc<KEYS, i32> {
    Acc::from_groups(|group| {
        (0..2 * RUNS).fold([0; 4], |sums, half_run| {
            let run = half_run / 2;
            let word = half_run % 2 * 2;
            let a = from_fn(|i| q[i % 2][run][word + i / 2]);
            mma::<i8>(sums, a, [k[group][run][word], k[group][run][word + 1]])
        })
    })
}

/// `out · rescale + P V`. Each probability is the sum of two f16, and group g of the result has channel g of each eighth.
fn mix<const WORDS: usize, const DV: usize, const KEYS: usize, const HALVES: usize>(
    (out, rescale): (&Acc<DV>, [f32; 2]),
    probabilities: &Acc<KEYS>,
    v: &[[u32; WORDS]; 8],
) -> Acc<DV> {
    let high = probabilities.narrow::<F16>();
    let low = high.widen().map(|high, at| probabilities[at] - high);
    // Where the lower 8 rows are unused, they take the low parts.
    let both = probabilities.map(|x, at| if at.half() == 0 { x } else { low[Place::of(0, at.slot())] }).narrow::<F16>();
    let low = low.narrow::<F16>();
    Acc::from_groups(|channel| {
        let sums = (0..KEYS / 16).fold([0.0; 4], |sums, square| {
            let b = [0, 2].map(|slot| {
                let [one, next] = [0, 1].map(|i| v[4 * square + slot + i][channel / 4]);
                widen_codes(pick_bytes(one, next, if channel % 4 < 2 { 0x5410 } else { 0x7632 }))[channel % 2]
            });
            match HALVES {
                1 => mma::<F16>(sums, both.square(square), b),
                _ => mma::<F16>(mma::<F16>(sums, low.square(square), b), high.square(square), b),
            }
        });
        let sums = if HALVES == 1 { [sums[0] + sums[2], sums[1] + sums[3], 0.0, 0.0] } else { sums };
        // The tensor cores truncate what they add, so each step is summed apart.
        let total = |i: usize| fma(out[Place::of(i / 2, 2 * channel + i % 2)], rescale[i / 2], sums[i]);
        pin(from_fn(|i| total(i).to_bits()), 2 * HALVES).map(f32::from_bits)
    })
}

/// Rows of k have up to 64 · `RUNS` channels, and a warp takes `DV` = 32 · `WORDS`. A tile has up to 8 · `HALVES` rows.
fn attend<
    const RUNS: usize,
    const WORDS: usize,
    const DV: usize,
    const KEYS: usize,
    const HALVES: usize,
    const ALIGNMENT: u32,
    const BLOCKS: u32,
>(
    _: &(),
    p: &Params,
    shared: &Shared<RUNS, BLOCKS>,
) {
    let channel_runs = p.value_dim.div_ceil(DECODE_CHANNELS).max(1);
    let own_channels = || warp_number(DECODE_WARPS) % channel_runs * DECODE_CHANNELS;
    let number = warp_number(DECODE_WARPS) / channel_runs;
    let head_groups = p.tiling.head_groups.max(1);
    if number / head_groups >= p.splits.in_use(p.tiling.tiles) {
        return;
    }
    let Some((job, split)) = Job::of_split(p, number / head_groups, number % head_groups) else { return };
    let Range { start, end } = split.of(job.visible_to_any(p), KEYS as u32);
    let first_channel = own_channels();
    let stash = || &shared.jobs[(thread_idx() / 32 % DECODE_WARPS) as usize];
    stash().set_in_warp(job);

    // The first keys and values are on their way before the queries are asked for.
    let page_of = |first: u32| stash().get().page_of(p, Step::<KEYS, ALIGNMENT>::key(first, end), first < end);
    let mut step = Step::<KEYS, ALIGNMENT>::locate(p, &job, start, end, page_of(start));
    let mut page = page_of(start + KEYS as u32);
    let mut k = step.load_keys::<RUNS>(p);
    let mut v = step.load_values::<WORDS>(p, first_channel);
    let own = Place::rows().map(|row| job.query(p, row));
    let q = own.map(|query| load_quarter::<RUNS, ALIGNMENT>(p, p.q.at(channel_at(query.at, 0)), query.exists));
    let factors = own.map(|query| p.log2_scale * p.q_scale.float(query.at, query.exists));
    let [upper, lower] = Place::rows().map(|row| job.visible(p, row));
    shared.visible.set([upper.start, upper.end, lower.start, lower.end]);
    for half in 0..HALVES {
        (0..RUNS).for_each(|run| shared.q[half][run].set(q[half][run]));
    }

    let mut softmax = OnlineSoftmax::new(true);
    let mut out = Acc::<DV>::zero();
    for first in (start..end).step_by(KEYS) {
        // Q Kᵀ, and then the next keys take its registers.
        let [k_scale, v_scale] = step.scales;
        let scores = score::<RUNS, KEYS>(&[0, HALVES - 1].map(|half| from_fn(|run| shared.q[half][run].get())), &k);
        step = Step::locate(p, &stash().get(), first + KEYS as u32, end, page);
        k = step.load_keys(p);
        page = page_of(first + 2 * KEYS as u32);

        // The online softmax.
        let ends = shared.visible.get();
        let visible = [ends[0]..ends[1], ends[2]..ends[3]];
        let sees = mask(&visible, first);
        let k_scale = own_scales::<KEYS>(k_scale);
        let mut logits = scores.map(|score, at| score as f32 * (factors[at.half()] * k_scale[at.slot()]));
        if p.has_cap() {
            logits = logits.map(|logit, at| if at.half() < HALVES { p.capped(logit) } else { 0.0 });
        }
        let logits = logits.map(|logit, at| if at.half() < HALVES && sees(at) { logit } else { f32::NEG_INFINITY });
        let v_scale = own_scales::<KEYS>(v_scale);
        let (probabilities, rescale) = softmax.update_scaled(&logits, 0.0, |at| v_scale[at.slot()]);

        // P V.
        out = mix::<WORDS, DV, KEYS, HALVES>((&out, rescale), &probabilities, &v);
        v = step.load_values(p, first_channel);
    }

    let job = stash().get();
    let first_channel = own_channels();
    let own = Place::rows().map(|row| job.query(p, row));
    let (out, statistics) = softmax.finish(&out, Some(1.0), own.map(|query| job.sink(p, query)));
    for half in 0..HALVES {
        let row = Place::rows()[half];
        job.store_statistics(p, row, statistics[half], 0.0, lane_id().is_multiple_of(4) && first_channel == 0);
        // A lane has two neighbouring eighths of the warp's channels.
        let channel = first_channel + lane_id() % 4 * (DV / 4) as u32;
        let channels = if own[half].exists { p.value_dim as i32 - channel as i32 } else { 0 };
        store(job.target(p, row, channel), channels, &out, half);
    }
}

/// Stores the lane's share of one row, of which so many `channels` exist.
fn store<const DV: usize>(target: Tensor<0>, channels: i32, out: &Acc<DV>, half: usize) {
    target.store_fours(target.address, DV / 16, |four| {
        let eighth = 4 * four / (DV / 8);
        let group = 4 * four % (DV / 8);
        let values = from_fn(|i| out[Place::of(half, 2 * (group + i) + eighth)]);
        (4 * four as u32, values, 4 * (four as i32) < channels)
    });
}
