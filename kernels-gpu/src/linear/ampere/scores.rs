//! The phase that prepares a chunk's two 64 × 64 matrices. All warps share the matrix to invert. Then the first four invert
//! it, while the last four make the scores. In a block of four warps, the same ones do both in turn.

use super::AmpereParams;
use super::products::add_step;
use crate::Tier;
use crate::arch::{F16, Half, sync_threads};
use crate::linear::chunk::Chunk;
use crate::linear::chunk::inverse::invert;
use crate::linear::chunk::scores::ScoreRows;
use crate::tile::{Acc, Frag, Major, Side, Tile, Warpgroup};

/// Each warpgroup takes `SHARE` columns of the matrix to invert.
pub(super) fn prepare<T: Half, const K: usize, const V: usize, const SHARE: usize>(
    params: &AmpereParams,
    chunk: &Chunk<T, K, V>,
    scores: &Tile<T, 64, 64>,
    inverse: &Tile<T, 64, 64>,
    max_amplification: f32,
) {
    let p = &params.chunked.op;
    let warpgroup = Warpgroup::current();
    let first_row = warpgroup.first_row();
    let lower = inverse.cast::<F16>();

    if p.delta {
        let first_column = warpgroup.index * SHARE as u32;
        // Nothing reads the squares above the diagonal.
        if first_column <= first_row {
            let products = times_keys::<T, K, SHARE>(chunk.k, chunk.k, [first_row, first_column], p.key_dim);
            let rows = ScoreRows::read(chunk.factors, first_row);
            let weighted =
                weigh(&products, first_column, |kk, column| rows.lower(kk, &rows.decay(chunk.factors, column)));
            lower.write_on(Tier::Ampere, first_row, first_column, &weighted.narrow());
        }
        sync_threads(2 * V as u32);
    }
    if params.has_output && warpgroup.index == V as u32 / 64 - 1 {
        let products = times_keys::<T, K, 64>(chunk.q, chunk.k, [first_row, 0], p.key_dim);
        let rows = ScoreRows::read(chunk.factors, first_row);
        let weighted = weigh(&products, 0, |qk, column| rows.scores(qk, &rows.decay(chunk.factors, column)));
        let narrowed = if T::IS_F16 { rows.narrow_scaled(&weighted, chunk.factors) } else { weighted.narrow() };
        scores.write_on(Tier::Ampere, first_row, 0, &narrowed);
    }
    if p.delta && warpgroup.index == 0 {
        let mut squares = [[0; 4]; 4];
        let energy =
            invert(lower, warpgroup, Tier::Ampere, |part, square| squares[part] = square.narrow::<T>().square(0));
        chunk.factors.conditioning.judge_inverse(energy, max_amplification, warpgroup);
        // The inverse takes the place of `lower`, once no warp reads that.
        warpgroup.sync();
        inverse.write_on(Tier::Ampere, first_row, 0, &Frag::<T, 64>::from_squares(|part| squares[part as usize]));
    }
}

/// The 16 rows and `N` columns from `corner` on of `left · keysᵀ`.
fn times_keys<T: Half, const K: usize, const N: usize>(
    left: &Tile<T, 64, K>,
    keys: &Tile<T, 64, K>,
    [row, column]: [u32; 2],
    key_dim: u32,
) -> Acc<N> {
    let mut products = Acc::zero();
    // Beside the largest state the loop stays rolled, as there are no registers for more fragments.
    for panel in 0..if K > 128 { key_dim.div_ceil(64) } else { K as u32 / 64 } {
        let a = left.panel(panel).fragments(Side::A, Major::K, row, 0);
        let b = keys.panel(panel).fragments(Side::B, Major::K, column, 0);
        (0..4).for_each(|step| add_step(&mut products, a.read(0, 16 * step as u32), b, step));
    }
    products
}

/// Applies `square` to each 16 columns of the `products`, which start at `first_column`.
fn weigh<const N: usize>(products: &Acc<N>, first_column: u32, square: impl Fn(&Acc<16>, u32) -> Acc<16>) -> Acc<N> {
    Acc::from_parts(|part| square(&products.part(part), first_column + 16 * part as u32))
}
