//! One warp's queries, from the first key to the stores.

use super::main_loop::Keys;
use super::{AmpereParams, STEP, THREADS};
use crate::Tensor;
use crate::arch::{Half, thread_idx, warp_shuffle_idx};
use crate::attention::Params;
use crate::attention::epilogue::store_rows;
use crate::attention::flush::AccumulatorFlush;
use crate::attention::job::Job;
use crate::attention::scores::warp_scores;
use crate::attention::tile_softmax::{SCORE_BIAS, Scaling, TileScales, TileSoftmax};
use crate::tile::{Acc, Frag, Fragments, Major, Side, Stash, Tile};

/// For each warp, where the steps that need no mask start and end, and where those end with a key that any of its queries
/// sees. If their rescale may not be skipped, all need a mask. They wait in shared memory, as registers are short.
pub struct WarpSteps([Stash<[u32; 3], 3>; 4]);

impl WarpSteps {
    /// The shuffle keeps `ptxas` from holding the address.
    fn own(&self) -> &Stash<[u32; 3], 3> {
        &self.0[warp_shuffle_idx(thread_idx() / 32, 0).min(3) as usize]
    }

    fn set(&self, steps: [u32; 3]) {
        self.own().set_in_warp(steps);
    }

    /// The shuffles tell `ptxas` that the branches on the results are uniform.
    fn get(&self) -> [u32; 3] {
        self.own().get().map(|step| warp_shuffle_idx(step, 0))
    }
}

/// The job's row at which the warp's queries start.
fn first_row<const TILES: usize>() -> u32 {
    thread_idx() / 32 * 16 * TILES as u32
}

/// Where a warp reads the operands of one step.
#[derive(Clone, Copy)]
pub struct Operands<'a, T> {
    pub queries: Fragments<'a, i8>,
    pub keys: Fragments<'a, i8>,
    /// Those of the step before.
    pub values: Fragments<'a, T>,
}

impl<'a, T> Operands<'a, T> {
    pub fn new<
        const TILES: usize,
        const BLOCK_Q: usize,
        const Q_WIDTH: usize,
        const KV_WIDTH: usize,
        const DV: usize,
    >(
        q: &'a Tile<i8, BLOCK_Q, Q_WIDTH>,
        codes: &'a Tile<i8, STEP, KV_WIDTH>,
        values: &'a Tile<T, STEP, DV>,
    ) -> Self {
        Self {
            queries: q.fragments(Side::A, Major::K, first_row::<TILES>(), 0),
            keys: codes.fragments(Side::B, Major::K, 0, 0),
            values: values.fragments(Side::B, Major::Mn, 0, 0),
        }
    }
}

/// What a thread carries from one step of keys to the next.
pub struct WarpRows<'a, T, const TILES: usize, const DV: usize> {
    softmax: [TileSoftmax<'a, T, true>; TILES],
    out: [Acc<DV>; TILES],
    /// The last step's probabilities, which have not met their values yet.
    pending: [Frag<T, STEP>; TILES],
    pub has_pending: bool,
    steps: &'a WarpSteps,
    /// The end of the steps that need no mask, once they have begun, and 0 before. The first has no maxima to go by.
    skips_until: u32,
}

impl<'a, T: Half, const TILES: usize, const DV: usize> WarpRows<'a, T, TILES, DV> {
    pub fn new(
        p: &Params,
        job: &Job,
        keys: Keys,
        softmax: [TileSoftmax<'a, T, true>; TILES],
        steps: &'a WarpSteps,
    ) -> Self {
        let first_key = keys.first;
        let steps_before = |key: u32| key.saturating_sub(first_key).min(keys.len).div_ceil(STEP as u32);
        let first = first_row::<TILES>();
        let end =
            if job.reaches(p, first) { steps_before(job.visible(p, first + 16 * TILES as u32 - 1).end) } else { 0 };
        let unmasked = (0..TILES).fold(0..end, |steps, tile| {
            let (keys, may_skip) = softmax[tile].unmasked();
            let end = if may_skip { keys.end.saturating_sub(first_key) / STEP as u32 } else { 0 };
            steps.start.max(steps_before(keys.start))..steps.end.min(end)
        });
        steps.set([unmasked.start, unmasked.end, end]);
        let pending = [Acc::zero().narrow(); TILES];
        Self { softmax, out: [Acc::zero(); TILES], pending, has_pending: false, steps, skips_until: 0 }
    }

    /// Takes in the second square of the values of the step before this `step`, and then its own keys.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn finish_step<const D: usize>(
        &mut self,
        operands: Operands<T>,
        scales: &TileScales<STEP>,
        step: u32,
        first_key: impl Fn() -> u32,
    ) {
        let mut is_done = [false; TILES];
        if step < self.skips_until {
            let scores = Self::scores::<D, TILES>(operands, 0);
            self.add_values(operands.values, 1);
            for tile in 0..TILES {
                let softmax = &mut self.softmax[tile];
                (self.pending[tile], is_done[tile]) =
                    softmax.try_skip_rescale(&scores[tile], &softmax.read(scales), |tile| tile.narrow().settled());
            }
            if (0..TILES).fold(true, |all, tile| all & is_done[tile]) {
                return;
            }
        } else {
            if self.has_pending {
                self.add_values(operands.values, 1);
            }
            // This tells the compiler that the old ones need no registers from here on.
            self.pending = [Acc::zero().narrow(); TILES];
        }

        // A mask, or probabilities that do not fit, need the whole online softmax.
        let [first_unmasked, unmasked_end, seen_end] = self.steps.get();
        self.has_pending = step < seen_end;
        if !self.has_pending {
            return;
        }
        self.skips_until = if step + 1 >= first_unmasked { unmasked_end } else { 0 };
        let start = if step < first_unmasked { u32::MAX } else { 0 };
        let end = if step < unmasked_end { u32::MAX } else { 0 };
        for tile in 0..TILES {
            if !is_done[tile] {
                let [scores] = Self::scores::<D, 1>(operands, tile);
                self.softmax[tile].set_unmasked(start..end);
                let (probabilities, rescale) = self.softmax[tile].update(scores, first_key(), scales);
                self.out[tile] = self.out[tile].map(|x, at| x * rescale[at.half()]).settled();
                self.pending[tile] = probabilities.narrow();
            }
        }
    }

    /// Q Kᵀ with its bias, for `COUNT` tiles from the `first` on.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn scores<const D: usize, const COUNT: usize>(operands: Operands<T>, first: usize) -> [Acc<STEP, i32>; COUNT] {
        warp_scores::<D, STEP, COUNT>([operands.queries, operands.keys], first, SCORE_BIAS.to_bits().cast_signed())
    }

    /// P V, for one `square` of the pending probabilities.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn add_values(&mut self, values: Fragments<T>, square: usize) {
        for run in 0..DV / 32 {
            let b = [0, 16].map(|column| values.read(16 * square as u32, 32 * run as u32 + column));
            (0..TILES).for_each(|tile| self.out[tile].accumulate::<T>(2 * run, self.pending[tile].square(square), &b));
        }
    }

    fn flushed<const BLOCK_Q: usize>(workspace: &Tensor<2>, tile: usize) -> AccumulatorFlush<BLOCK_Q> {
        AccumulatorFlush::new(workspace, thread_idx() + tile as u32 * THREADS)
    }

    pub fn flush<const BLOCK_Q: usize>(&mut self, workspace: &Tensor<2>, has_earlier: bool) {
        for tile in 0..TILES {
            Self::flushed::<BLOCK_Q>(workspace, tile).flush(
                &mut self.softmax[tile].online,
                &self.out[tile],
                has_earlier,
            );
            self.out[tile] = Acc::zero().settled();
        }
    }

    /// The epilogue.
    pub fn store<const BLOCK_Q: usize>(mut self, params: &AmpereParams, has_flushed: bool) {
        let p = &params.op;
        for tile in 0..TILES {
            let softmax = &mut self.softmax[tile];
            if has_flushed {
                self.out[tile] =
                    Self::flushed::<BLOCK_Q>(&params.flushed, tile).collect(&mut softmax.online, &self.out[tile]);
            }
            let of_head = || p.v_scale.float([0, 0, softmax.own.job.get().kv_head], true);
            let v_scale = if softmax.scaling == Scaling::Head { of_head() } else { 1.0 };
            store_rows(softmax, &self.out[tile], v_scale, params.has_aligned_fours);
        }
    }
}
