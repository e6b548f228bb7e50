//! The accumulator flush, which keeps long rows accurate. The tensor cores truncate what they add, so a sum of many
//! tiles would drift toward zero.
//!
//! Every [`FLUSH_KEYS`] keys, a thread moves its sums to the workspace, where they add up in plain f32.

use core::array::from_fn;

use super::rolled_for;
use super::softmax::OnlineSoftmax;
use crate::Tensor;
use crate::arch::{block_idx, fma, load_global, store_global, sync_warp};
use crate::tile::{Acc, Place};

/// Keys between two flushes.
pub const FLUSH_KEYS: u32 = 1 << 14;

/// The size of a block's part of the workspace, for tiles of so many queries and value channels.
pub const fn flush_floats(queries: usize, channels: usize) -> usize {
    (2 + channels / 8) * 4 * 2 * queries
}

/// One thread's place in the workspace, for two of a block's `QUERIES` rows. It is made of runs of four floats: one of
/// statistics for each row, and then one for every 8 columns of the sums.
pub struct AccumulatorFlush<const QUERIES: usize>(u64);

impl<const QUERIES: usize> AccumulatorFlush<QUERIES> {
    /// Place number `index`, of 2 · `QUERIES`, in `workspace`, which is `[blocks, flush_floats]`.
    pub fn new(workspace: &Tensor<2>, index: u32) -> Self {
        Self(workspace.at([block_idx(), 0]) + 16 * u64::from(index))
    }

    /// Stores the thread's statistics and sums, on top of earlier ones if `has_earlier`.
    #[inline(always)]
    pub fn flush<const DV: usize>(&self, softmax: &mut OnlineSoftmax, sums: &Acc<DV>, has_earlier: bool) {
        let rescale = if has_earlier { self.restore(softmax) } else { [0.0; 2] };
        (0..2).for_each(|half| store_global(self.run(half), softmax.flush_row(half), true));
        for group in 0..DV / 8 {
            store_global(self.run(2 + group), self.total(sums, group, rescale, has_earlier), true);
        }
    }

    /// Adds all that was flushed to the thread's statistics and sums.
    #[inline(always)]
    pub fn collect<const DV: usize>(&self, softmax: &mut OnlineSoftmax, sums: &Acc<DV>) -> Acc<DV> {
        let rescale = self.restore(softmax);
        let mut sums = *sums;
        for batch in 0..DV / 64 {
            // A loop that runs once keeps a batch's loads and sums together, and apart from the next one's.
            for _ in rolled_for::<DV>(1) {
                sums = Acc::from_groups(|group| match group / 8 == batch {
                    true => self.total(&sums, group, rescale, true),
                    false => from_fn(|i| sums[Place::of(i / 2, 2 * group + i % 2)]),
                });
            }
        }
        sums
    }

    fn run(&self, index: usize) -> u64 {
        self.0 + (16 * 2 * QUERIES * index) as u64
    }

    /// The sums of one group of 8 columns, plus the flushed ones if `has_earlier`.
    fn total<const DV: usize>(&self, sums: &Acc<DV>, group: usize, rescale: [f32; 2], has_earlier: bool) -> [f32; 4] {
        if DV >= 128 && group.is_multiple_of(8) {
            // This keeps `ptxas` from starting more loads than there are registers for.
            sync_warp();
        }
        let flushed: [f32; 4] = load_global(self.run(2 + group), has_earlier);
        from_fn(|i| fma(flushed[i], rescale[i / 2], sums[Place::of(i / 2, 2 * group + i % 2)]))
    }

    fn restore(&self, softmax: &mut OnlineSoftmax) -> [f32; 2] {
        [0, 1].map(|half| softmax.restore_row(half, load_global(self.run(half), true)))
    }
}
