//! From codes to logits: one warp's Q Kᵀ, and the soft cap.

use core::array::from_fn;
use core::f32::consts::LOG2_E;

use super::Params;
use crate::arch::{exp2, fma, recip, tanh};
use crate::tile::{Acc, Fragments};

/// `start` + Q Kᵀ by `mma.sync`, for `COUNT` of a warp's tiles of 16 queries from the `first` on.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn warp_scores<const D: usize, const KEYS: usize, const COUNT: usize>(
    [queries, keys]: [Fragments<i8>; 2],
    first: usize,
    start: i32,
) -> [Acc<KEYS, i32>; COUNT] {
    let mut scores = [Acc::from_fn(|_| start); COUNT];
    for run in 0..D as u32 / 32 {
        for part in 0..KEYS / 32 {
            let b: [_; 2] = from_fn(|square| keys.read(16 * (2 * part + square) as u32, 32 * run));
            for tile in 0..COUNT {
                scores[tile].accumulate::<i8>(2 * part, queries.read(16 * (first + tile) as u32, 32 * run), &b);
            }
        }
    }
    scores
}

impl Params {
    pub(super) fn has_cap(&self) -> bool {
        self.log2_cap > 0.0
    }

    /// A base-2 logit under the soft cap, to about 1e-6 of its size.
    pub(super) fn capped(&self, logit: f32) -> f32 {
        let x = logit * self.inverse_cap;
        let square = x * x;
        // Near 0 the closed form cancels, and tanh's series needs only four terms.
        let series = fma(x * square, fma(square, fma(square, -17.0 / 315.0, 2.0 / 15.0), -1.0 / 3.0), x);
        let closed = fma(-2.0, recip(exp2(2.0 * LOG2_E * x) + 1.0), 1.0);
        self.log2_cap * if square < 0.06 { series } else { closed }
    }

    /// The same to 11 bits, in one instruction. That is finer than the codes of floats are.
    pub(super) fn roughly_capped(&self, logit: f32) -> f32 {
        self.log2_cap * tanh(logit * self.inverse_cap)
    }
}
