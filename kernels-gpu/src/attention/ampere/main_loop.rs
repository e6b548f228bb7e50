//! The loop over a job's steps of keys, for both kernels.

use core::ops::Range;

use super::warp::{Operands, WarpRows, WarpSteps};
use super::{AmpereParams, STEP, THREADS};
use crate::Block;
use crate::arch::{Half, copy_async_wait, sync_threads, thread_idx, warp_shuffle_idx};
use crate::attention::floats::Shifts;
use crate::attention::flush::FLUSH_KEYS;
use crate::attention::job::{Job, StashedJob};
use crate::attention::tile_softmax::{OwnRows, TileScales, TileSoftmax};
use crate::attention::{Params, channel_at};
use crate::tile::{Stash, Tile, Words};

/// A block's keys.
#[derive(Clone, Copy)]
pub struct Keys {
    pub first: u32,
    pub len: u32,
    /// Without pages, the first one's row of k and of v.
    pub starts: [u64; 2],
    /// From floats, the scales of the first one's tile.
    pub scales: u64,
}

impl Keys {
    pub fn new(p: &Params, job: &Job, keys: Range<u32>) -> Self {
        let starts = Self::rows_at(p, job.dense_at(keys.start));
        Self { first: keys.start, len: keys.len() as u32, starts, scales: 0 }
    }

    /// The thread's key of a `step`, counted from the first.
    pub fn own_key(step: u32) -> u32 {
        step * STEP as u32 + thread_idx() / 4
    }

    /// The addresses of one key's row of k and of v.
    pub fn rows_at(p: &Params, at: [u32; 3]) -> [u64; 2] {
        [&p.k, &p.v].map(|tensor| tensor.at(channel_at(at, 0)))
    }

    /// Without pages, those of the key so far from the first.
    pub fn dense_rows(&self, p: &Params, key: u32) -> [u64; 2] {
        [self.starts[0] + u64::from(key) * p.k.strides[1], self.starts[1] + u64::from(key) * p.v.strides[1]]
    }
}

impl Words<8> for Keys {
    fn to_words(self) -> [u32; 8] {
        let [[k_low, k_high], [v_low, v_high]] = self.starts.map(u64::to_words);
        let [scales_low, scales_high] = self.scales.to_words();
        [k_low, k_high, v_low, v_high, self.first, self.len, scales_low, scales_high]
    }

    fn from_words([k_low, k_high, v_low, v_high, first, len, scales_low, scales_high]: [u32; 8]) -> Self {
        let starts = [[k_low, k_high], [v_low, v_high]].map(u64::from_words);
        Self { first, len, starts, scales: u64::from_words([scales_low, scales_high]) }
    }
}

/// Brings a job's steps into shared memory in turn. Keys past the end become zeros, with scales of 0.
pub trait Loader {
    /// Whether the call's loads need no branch.
    fn is_plain(p: &Params) -> bool;

    /// Starts loading the keys of the next `step`, and what else that step needs.
    fn load(&mut self, p: &Params, keys: Keys, step: u32);

    /// The same for a plain call.
    fn load_plain(&mut self, p: &Params, keys: Keys, step: u32) {
        self.load(p, keys, step);
    }

    /// Writes the scales of the latest step, if they came through registers.
    fn store_scales(&self, _: &TileScales<STEP>) {}

    /// Converts the thread's share of a step's values, if they came as codes.
    fn convert_values(&self, _step: u32) {}
}

#[repr(C)]
pub struct Shared<T, const BLOCK_Q: usize, const Q_WIDTH: usize, const KV_WIDTH: usize, const DV: usize> {
    pub q: Tile<i8, BLOCK_Q, Q_WIDTH>,
    /// Each row has a key's codes, and then its value's if it has any.
    pub codes: [Tile<i8, STEP, KV_WIDTH>; 2],
    pub values: [Tile<T, STEP, DV>; 2],
    pub scales: [TileScales<STEP>; 2],
    pub job: StashedJob,
    pub keys: Stash<Keys, 8>,
    steps: WarpSteps,
}

// SAFETY: it holds only shared cells.
unsafe impl<T, const BLOCK_Q: usize, const Q_WIDTH: usize, const KV_WIDTH: usize, const DV: usize> Block
    for Shared<T, BLOCK_Q, Q_WIDTH, KV_WIDTH, DV>
{
    const THREADS: u32 = THREADS;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = if DV == 64 { 3 } else { 2 };
}

impl<T: Half, const BLOCK_Q: usize, const Q_WIDTH: usize, const KV_WIDTH: usize, const DV: usize>
    Shared<T, BLOCK_Q, Q_WIDTH, KV_WIDTH, DV>
{
    /// The thread's rows in one of its warp's `TILES` tiles.
    pub fn own_rows<'a, const TILES: usize>(
        &'a self,
        p: &'a Params,
        tile: usize,
        shifts: Option<&'a Shifts>,
    ) -> OwnRows<'a> {
        OwnRows { p, job: &self.job, shifts, warp_tiles: TILES as u32, tile: tile as u32 }
    }

    /// Attends over the block's keys, whose first step is on its way, and stores the result.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn attend<const TILES: usize, const D: usize, L: Loader>(
        &self,
        params: &AmpereParams,
        mut loader: L,
        softmax: [TileSoftmax<T, true>; TILES],
    ) {
        let p = &params.op;
        let mut rows = WarpRows::<T, TILES, DV>::new(p, &self.job.get(), self.keys.get(), softmax, &self.steps);
        let operands = Operands::new::<TILES, _, _, _, _>(&self.q, &self.codes[0], &self.values[0]);

        // The shuffle tells `ptxas` that the loops are uniform.
        let len = || warp_shuffle_idx(self.keys.get().len, 0);
        let is_plain = L::is_plain(p);
        let mut step = 0;
        loop {
            // One more step takes the last values.
            let steps = len().div_ceil(STEP as u32) + 1;
            let flush_at = step + FLUSH_KEYS / STEP as u32;
            let end = if flush_at + 1 < steps { flush_at } else { steps };
            while step < end {
                let scales = &self.scales[step as usize % 2];
                loader.store_scales(scales);
                let keys = self.keys.get();
                copy_async_wait::<0>();
                sync_threads(THREADS);
                let operands = Operands {
                    keys: operands.keys.in_stage(&self.codes, step),
                    values: operands.values.in_stage(&self.values, step + 1),
                    ..operands
                };
                // The usual step is two runs with no branch, in each of which `ptxas` spreads other work among half of P V.
                // In one run it would use more registers than there are.
                if rows.has_pending & is_plain {
                    rows.add_values(operands.values, 0);
                    loader.load_plain(p, keys, step + 1);
                    loader.convert_values(step);
                } else {
                    loader.load(p, keys, step + 1);
                    if rows.has_pending {
                        rows.add_values(operands.values, 0);
                        loader.convert_values(step);
                    } else {
                        loader.convert_values(step);
                    }
                }
                let first_key = || self.keys.get().first + step * STEP as u32;
                rows.finish_step::<D>(operands, scales, step, first_key);
                step += 1;
            }
            if step * STEP as u32 >= len() {
                break;
            }
            rows.flush::<BLOCK_Q>(&params.flushed, step * STEP as u32 > FLUSH_KEYS);
        }
        rows.store::<BLOCK_Q>(params, len() > FLUSH_KEYS);
        // The last copies bring only zeros, but must not outlive the block's shared memory.
        copy_async_wait::<0>();
    }
}
