//! Attention on the latent cache by `mma.sync`.
//!
//! Four warps share 16 queries, and each takes a quarter of the channels in both products. So the queries stay in
//! registers, and all shared memory is left for a `cp.async` pipeline of steps of 16 keys. The warps add up their partial
//! scores through shared memory, and each runs the same softmax.

use core::array::from_fn;
use core::ops::Range;

use super::rows::{finish_softmax, logits, masked, own_rows, probabilities, scaled, store};
use super::{LatentParams, LatentSettings, MAX_LATENT_RANK, MAX_LATENT_ROTATED};
use crate::DType::{BF16, F16};
use crate::arch::{Half, copy_async_commit, copy_async_wait, kernel, rolled, sync_threads, thread_idx};
use crate::attention::job::Job;
use crate::attention::softmax::OnlineSoftmax;
use crate::attention::{Params, channel_at};
use crate::dtype::type_of;
use crate::tile::{Acc, Array, Frag, Major, Place, Side, Tile, narrow_chunk};
use crate::{AnyTensor, Block, DType};

kernel! {
    /// Teams of blocks, as the schedule has them.
    pub static ATTENTION_LATENT_AMPERE: Ampere<(), LatentParams> =
        |S: LatentSettings| attend::<type_of!(S.dtype), { S.block_q / 16 }, { AHEAD + S.block_q / 16 }>;
    ATTENTION_LATENT_AMPERE_BF16_16 { dtype: BF16, rank: MAX_LATENT_RANK, block_q: 16 }
    ATTENTION_LATENT_AMPERE_BF16_32 { dtype: BF16, rank: MAX_LATENT_RANK, block_q: 32 }
    ATTENTION_LATENT_AMPERE_F16_16 { dtype: F16, rank: MAX_LATENT_RANK, block_q: 16 }
    ATTENTION_LATENT_AMPERE_F16_32 { dtype: F16, rank: MAX_LATENT_RANK, block_q: 32 }
}

/// Keys in a step.
const STEP: u32 = 16;
/// Steps that are on their way. The stages after theirs first hold the queries.
const AHEAD: usize = 3;
/// The threads that share 16 queries.
const GROUP: u32 = 128;
/// A warp's channels of the latent.
const OWN_LATENT: usize = MAX_LATENT_RANK / 4;

#[repr(C)]
struct Shared<T, const GROUPS: usize, const STAGES: usize> {
    stages: [Stage<T>; STAGES],
    /// For each group, each thread's two runs of four partial scores.
    partial_scores: [[Array<f32, { 4 * GROUP as usize }>; 2]; GROUPS],
}

// SAFETY: it holds only shared cells.
unsafe impl<T, const GROUPS: usize, const STAGES: usize> Block for Shared<T, GROUPS, STAGES> {
    const THREADS: u32 = GROUP * GROUPS as u32;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = 2 / GROUPS as u32;
}

/// 16 keys, or 16 queries.
#[repr(C)]
struct Stage<T> {
    latent: Tile<T, 16, MAX_LATENT_RANK>,
    rotated: Tile<T, 16, MAX_LATENT_ROTATED>,
}

/// A warp's channels of its queries.
struct Queries<T> {
    latent: Frag<T, OWN_LATENT>,
    rotated: Frag<T, 16>,
}

/// Which quarter of the channels the warp takes.
fn quarter() -> u32 {
    thread_idx() / 32 % 4
}

/// The row of a stage that the thread loads, along with seven others.
fn loaded_row() -> u32 {
    thread_idx() % GROUP / 8
}

/// Starts loading the thread's share of these `channels` of a row of `source`, with zeros after them.
fn load_row<T: Half, const COLUMNS: usize>(
    p: &Params,
    tile: &Tile<T, 16, COLUMNS>,
    source: &AnyTensor<4>,
    row: [u32; 3],
    channels: Range<u32>,
) {
    let column = thread_idx() % 8 * 8;
    let corner = tile.corner(loaded_row(), column);
    let start = source.at(channel_at(row, channels.start + column));
    let left = channels.len() as i32 - column as i32;
    if p.alignment == 16 && p.q.dtype != DType::F32 {
        for further in (0..COLUMNS as u32).step_by(64) {
            corner.copy::<16>(0, further, start + u64::from(2 * further), (further as i32) < left);
        }
    } else if let Some(source) = source.as_floats() {
        for further in rolled(COLUMNS as u32 / 64).map(|panel| 64 * panel) {
            let four = |index: usize| {
                let offset = further + 4 * index as u32;
                (start + u64::from(offset) * source.dtype.size() as u64, left - offset as i32)
            };
            let fours = source.fetch_fours::<2>(p.alignment == 16, four).all();
            corner.set(0, further, narrow_chunk::<T>(from_fn(|i| fours[i / 4][i % 4])));
        }
    }
}

impl<T: Half> Stage<T> {
    fn load_queries(&self, p: &Params, job: &Job, first_row: u32) {
        let at = job.query(p, first_row + loaded_row()).at;
        load_row(p, &self.latent, &p.q, at, 0..p.value_dim);
        load_row(p, &self.rotated, &p.q, at, p.value_dim..p.key_dim);
    }

    fn read_queries(&self) -> Queries<T> {
        Queries {
            latent: self.latent.read(0, OWN_LATENT as u32 * quarter()),
            rotated: self.rotated.read(0, 16 * quarter()),
        }
    }

    /// Q Kᵀ over the warp's channels.
    fn partial_scores(&self, q: &Queries<T>) -> Acc<16> {
        let latent = self.latent.fragments(Side::B, Major::K, 0, OWN_LATENT as u32 * quarter());
        let rotated = self.rotated.fragments(Side::B, Major::K, 0, 16 * quarter());
        // Two chains halve the latency.
        let mut sums = [Acc::<16>::zero(); 2];
        for square in 0..OWN_LATENT / 16 {
            sums[square % 2].accumulate::<T>(0, q.latent.square(square), &[latent.read(0, 16 * square as u32)]);
        }
        sums[0].accumulate::<T>(0, q.rotated.square(0), &[rotated.read(0, 0)]);
        sums[0].map(|sum, at| sum + sums[1][at])
    }

    /// Adds P V in the warp's channels.
    fn add_values(&self, probabilities: &Frag<T, 16>, out: &mut Acc<OWN_LATENT>) {
        let values = self.latent.fragments(Side::B, Major::Mn, 0, OWN_LATENT as u32 * quarter());
        for square in 0..OWN_LATENT / 16 {
            out.accumulate::<T>(square, probabilities.square(0), &[values.read(0, 16 * square as u32)]);
        }
    }
}

/// Brings a job's steps into shared memory in turn. Hidden keys become zeros, since they may be NaN.
struct Loader {
    /// The thread's key of the next step, and that key's page.
    key: u32,
    page: u32,
    keys: Range<u32>,
}

impl Loader {
    fn new(p: &Params, job: &Job, keys: &Range<u32>) -> Self {
        let key = keys.start + loaded_row();
        Self { key, page: job.page_of(p, key, key < keys.end), keys: job.first_key..keys.end }
    }

    fn load<T: Half>(&mut self, p: &Params, job: &Job, stage: &Stage<T>) {
        if thread_idx() < GROUP {
            let at = job.key_at(p, self.key, self.page);
            let channels = |count: u32| 0..if self.keys.contains(&self.key) { count } else { 0 };
            load_row(p, &stage.latent, &p.v, at, channels(p.value_dim));
            load_row(p, &stage.rotated, &p.k, at, channels(p.rotated_dim()));
            self.key += STEP;
            self.page = job.page_of(p, self.key, self.key < self.keys.end);
        }
        copy_async_commit();
    }
}

fn attend<T: Half, const GROUPS: usize, const STAGES: usize>(
    _: &(),
    params: &LatentParams,
    shared: &Shared<T, GROUPS, STAGES>,
) {
    let params = &params.specialized();
    params.for_each_job(thread_idx() < 32, |job, keys| shared.attend_job(params, &job, keys));
}

impl<T: Half, const GROUPS: usize, const STAGES: usize> Shared<T, GROUPS, STAGES> {
    fn stage(&self, step: u32) -> &Stage<T> {
        &self.stages[step as usize % STAGES]
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn attend_job(&self, params: &LatentParams, job: &Job, keys: Range<u32>) {
        let p = &params.op;
        let group = thread_idx() / GROUP % GROUPS as u32;
        let mut loader = Loader::new(p, job, &keys);
        self.stage(AHEAD as u32 + group).load_queries(p, job, 16 * group);
        copy_async_commit();
        rolled(AHEAD as u32).for_each(|step| loader.load(p, job, self.stage(step)));
        copy_async_wait::<AHEAD>();
        sync_threads(Self::THREADS);
        let q = self.stage(AHEAD as u32 + group).read_queries();

        let rows = own_rows(16 * group);
        let mut softmax = OnlineSoftmax::new(false);
        let mut out = Acc::zero();
        for step in 0..(keys.len() as u32).div_ceil(STEP) {
            copy_async_wait::<{ AHEAD - 1 }>();
            sync_threads(Self::THREADS);
            loader.load(p, job, self.stage(step + AHEAD as u32));
            let scores = self.add_up(group, &self.stage(step).partial_scores(&q));
            let logits = masked(p, job, rows, keys.start + step * STEP, &logits(p, &scores));
            let (probabilities, rescale) = probabilities(&mut softmax, &logits);
            out = scaled(&out, rescale);
            self.stage(step).add_values(&probabilities, &mut out);
        }
        // The last copies bring only zeros, but must land before the next job's.
        copy_async_wait::<0>();
        sync_threads(Self::THREADS);

        let normalizers = finish_softmax(p, job, rows, &softmax, quarter() == 0);
        store(params, || *job, rows, OWN_LATENT as u32 * quarter(), &scaled(&out, normalizers));
    }

    /// The sum of the partial scores of a `group`'s warps, in the same order in each.
    fn add_up(&self, group: u32, partial: &Acc<16>) -> Acc<16> {
        let runs = &self.partial_scores[group as usize % GROUPS];
        for run in 0..2 {
            runs[run]
                .set_many::<4>(4 * (thread_idx() % GROUP), from_fn(|i| partial[Place::of(i / 2, 2 * run + i % 2)]));
        }
        sync_threads(Self::THREADS);
        Acc::from_groups(|run| {
            let [a, b, c, d] = from_fn(|warp| runs[run].get_many::<4>(4 * (32 * warp as u32 + thread_idx() % 32)));
            from_fn(|i| (a[i] + b[i]) + (c[i] + d[i]))
        })
    }
}
