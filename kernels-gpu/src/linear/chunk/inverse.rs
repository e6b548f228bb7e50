//! The inverse of I + L, for a strictly lower triangular L of 64 × 64, on one warpgroup's tensor cores.
//!
//! It works by blocks and never forms a power of L, which would explode when keys repeat. The entries are bounded, so
//! the operands can be f16, with three more bits than bf16. Any finite diagonal that comes with L is ignored.

use core::array::from_fn;

use crate::Tier;
use crate::arch::{F16, Half, fma, lane_id, sync_warp, warp_shuffle_idx};
use crate::tile::{Acc, Frag, Place, Tile, Warpgroup, widen_chunk};

/// Each warp has written its own 16 rows of `lower`, which is spoilt. `emit` gets each square of its rows of the inverse,
/// with its number. Returns the sum of the squares of the thread's entries.
pub fn invert(
    lower: &Tile<F16, 64, 64>,
    warpgroup: Warpgroup,
    tier: Tier,
    mut emit: impl FnMut(usize, &Acc<16>),
) -> f32 {
    let row = warpgroup.first_row();
    sync_warp();
    let eighths = invert_eighths(lower, row);
    let diagonal = join_blocks(eighths, &lower.read_transposed(row, row), 8);
    sync_warp();
    lower.write_on(tier, row, row, &diagonal.narrow());
    warpgroup.sync();

    // From X (I + L) = I, a row's squares follow from right to left: X[j] = −(Σ X[m] L[m, j] over m > j) D[j], where
    // D[j] is the inverse of square j of the diagonal.
    let mut squares = [Acc::<16>::zero().narrow::<F16>(); 4];
    let mut energy = [0.0; 2];
    for j in (0..4).rev() {
        let column = 16 * j as u32;
        let below = |m: usize| lower.read_transposed::<16>(16 * m as u32, column);
        let sum = (j + 1..4).rev().fold(Acc::zero(), |sum, m| sum.add_product(&squares[m], &below(m)));
        let solved = if j < 3 { Acc::zero().add_product(&sum.map(|x, _| -x).narrow(), &below(j)) } else { sum };
        let square = solved.map(|x, at| if column == row { diagonal[at] } else { x });
        squares[j] = square.narrow();
        emit(j, &square);
        energy = square.fold_rows(energy, |sum, x| fma(x, x, sum));
    }
    energy[0] + energy[1]
}

/// Inverts the two blocks of 8 × 8 on the diagonal from `corner` on, by substitution. Beside other warps' `wgmma`s, each
/// `mma` that depends on another would wait longer than all of this takes.
fn invert_eighths(lower: &Tile<F16, 64, 64>, corner: u32) -> Acc<16> {
    // Two lanes find each row of each block.
    let is_second = lane_id() & 2 != 0;
    let first = corner + 8 * u32::from(is_second);
    let mut row: [f32; 8] = from_fn(|column| f32::from(column as u32 == lane_id() / 4));
    for m in (1..8).rev() {
        let entries = widen_chunk::<F16>(lower.chunk(first + m as u32, first));
        (0..m).for_each(|j| row[j] = fma(-row[m], entries[j], row[j]));
    }
    let pairs: [u32; 4] = from_fn(|pair| F16::pack([row[2 * pair], row[2 * pair + 1]]));
    let [left, right] = if lane_id() & 1 == 0 { [pairs[0], pairs[2]] } else { [pairs[1], pairs[3]] };
    let other = warp_shuffle_idx(if is_second { left } else { right }, lane_id() ^ 2);
    Frag::<F16, 16>::from_squares(|_| if is_second { [other, 0, 0, right] } else { [left, 0, 0, other] }).widen()
}

/// Inverts I + L for an L of 16 × 16 in one warp's registers.
pub fn invert_square(lower: &Frag<F16, 16>) -> Acc<16> {
    let pairs = lower.widen().map(joining(1)).map(|x, at| if at.row() == at.column() { 1.0 } else { x });
    let transposed = lower.transposed();
    (1..4).fold(pairs, |inverse, level| join_blocks(inverse, &transposed, 1 << level))
}

/// If X inverts blocks of some `size`, and E holds the entries of L that join them in pairs, then X − X E X inverts blocks of
/// twice the size.
fn join_blocks(inverse: Acc<16>, transposed: &Frag<F16, 16>, size: u32) -> Acc<16> {
    let x = inverse.narrow();
    let joined = Acc::zero().add_product(&x, transposed).map(joining(size));
    inverse.add_product(&joined.narrow(), &x.transposed())
}

/// Keeps the entries that join blocks of this `size`, negated.
fn joining(size: u32) -> impl Fn(f32, Place) -> f32 {
    move |x, at| if (at.row() ^ at.column()) / size == 1 { -x } else { 0.0 }
}
