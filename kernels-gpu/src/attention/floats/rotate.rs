//! A randomized Hadamard transform of a warp's 16 rows, and their rounding to codes.
//!
//! The tensor cores transform each run of 16 channels, and butterflies within a thread do the rest. Channels change
//! places on the way, in q and k alike, which no dot product notices.

use core::array::from_fn;

use crate::arch::{Half, fma, lane_id, max_abs_or_nan, mma, pick_bytes};
use crate::attention::tile_softmax::SCORE_BIAS;
use crate::tile::{Acc, Place};

/// The most runs of 32 channels in a row.
pub const MAX_RUNS: usize = 8;
/// Rows are scaled up from no less than this, so that the inverse of a scale is finite.
const SMALLEST_SCALED: f32 = 1e-35;

/// A thread's share of two rows, in pairs of 16-bit floats: eight neighbours of each run, from [`own_channel`] on.
pub type Pairs = [[[u32; 4]; MAX_RUNS]; 2];

pub fn own_channel(run: usize) -> u32 {
    32 * run as u32 + lane_id() % 4 * 8
}

/// The rotated rows, which are √D times as long.
pub fn rotate<T: Half, const D: usize>(rows: &Pairs) -> Acc<D> {
    const SIGNS: u32 = 0x8000_8000;
    // The lane's two elements of the 8 × 8 Hadamard matrix, of which the one of 16 × 16 is made.
    let sign = |row: u32| if (row & (lane_id() / 4)).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
    let hadamard = T::pack([0, 1].map(|i| sign(lane_id() % 4 * 2 + i)));
    let mut rotated = Acc::<D>::from_groups(|group| {
        let part = group / 2;
        // Channels get random signs first. A row whose channels are all alike would otherwise become one spike.
        let [upper, lower] = [0, 1].map(|i| hadamard ^ (random_bits(2 * part + i) << (lane_id() % 4)) & SIGNS);
        let a = from_fn(|i| rows[i % 2][part / 2][part % 2 * 2 + i / 2]);
        mma::<T>([0.0; 4], a, [upper, if group.is_multiple_of(2) { lower } else { lower ^ SIGNS }])
    });
    for level in 0..(D / 16).ilog2() {
        // A thread has four columns of every 16.
        let distance = 4 << level;
        rotated = rotated.map(|own, at| {
            let other = rotated[Place::of(at.half(), at.slot() ^ distance)];
            if at.slot() & distance == 0 { own + other } else { other - own }
        });
    }
    rotated
}

/// A fixed hash of `index`, by multiplying and folding.
const fn random_bits(index: usize) -> u32 {
    let mixed = (index as u32 + 1).wrapping_mul(0x9e37_79b9);
    (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b)
}

/// The largest magnitude among the thread's own elements of each row, or NaN.
pub fn own_largest<const D: usize>(rows: &Acc<D>) -> [f32; 2] {
    rows.fold_rows([SMALLEST_SCALED; 2], max_abs_or_nan)
}

/// The thread's 16 codes among the 64 channels of a row from `64 * chunk` on. They belong `16 * (lane % 4)` bytes in.
pub fn codes<const D: usize>(rows: &Acc<D>, half: usize, chunk: usize, inverse_scale: f32) -> [u32; 4] {
    // Adding the bias rounds to an integer, and leaves it in the low byte.
    let code = |slot: usize| fma(rows[Place::of(half, 16 * chunk + slot)], inverse_scale, SCORE_BIAS).to_bits();
    let pair = |slot: usize| pick_bytes(code(slot), code(slot + 1), 0x40);
    from_fn(|word| pick_bytes(pair(4 * word), pair(4 * word + 2), 0x5410))
}
