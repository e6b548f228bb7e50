//! Turns the products Q Kᵀ and K Kᵀ into D ∘ Q Kᵀ and D ∘ K Kᵀ. A warp takes 16 rows, 16 columns at a time.

use super::factors::TokenFactors;
use crate::arch::{Half, exp2, inverse_power_of_two, lane_id, log2, recip};
use crate::tile::{Acc, Columns, Frag, Limit, Place};

/// The factors of a thread's two rows.
pub struct ScoreRows {
    rows: [u32; 2],
    /// log2 of γ times `k_factor`. In the exponent, that factor costs no product for each element.
    log_decay: [f32; 2],
    /// `q_factor` over `k_factor`.
    q_factor: [f32; 2],
    past_diagonal: [Limit; 2],
}

impl ScoreRows {
    pub fn read(factors: &TokenFactors, first_row: u32) -> Self {
        let rows = Place::rows().map(|row| first_row + row);
        let [log_decay, q_factor, k_factor] =
            [&factors.log_decay, &factors.q_factor, &factors.k_factor].map(|x| rows.map(|row| x.get(row)));
        let log_decay = [0, 1].map(|half| log_decay[half] + log2(k_factor[half]));
        let q_factor = [0, 1].map(|half| q_factor[half] * recip(k_factor[half]));
        Self { rows, log_decay, q_factor, past_diagonal: rows.map(|row| Place::limit(row as i32 + 1)) }
    }

    /// D from `column` on, with the keys' norms in its rows and its columns. The causal mask is a select, since the rest may be infinite.
    pub fn decay(&self, factors: &TokenFactors, column: u32) -> Acc<16> {
        let earlier = Columns::<16>::read(&factors.log_decay, column);
        let weight = Columns::<16>::read(&factors.weight, column);
        Acc::from_fn(|at| {
            let decay = exp2(self.log_decay[at.half()] - earlier[at]) * weight[at];
            if at.is_before(self.past_diagonal[at.half()].minus(column)) { decay } else { 0.0 }
        })
    }

    /// D ∘ Q Kᵀ, in the columns of `decay`.
    pub fn scores(&self, qk: &Acc<16>, decay: &Acc<16>) -> Acc<16> {
        qk.map(|product, at| product * self.q_factor[at.half()] * decay[at])
    }

    /// D ∘ K Kᵀ, in the columns of `decay`. The inverse ignores its diagonal.
    pub fn lower(&self, kk: &Acc<16>, decay: &Acc<16>) -> Acc<16> {
        kk.map(|product, at| product * decay[at])
    }

    /// Scales whole rows of scores into the range of f16, and notes their units in the factors.
    pub fn narrow_scaled<T: Half>(&self, scores: &Acc<64>, factors: &TokenFactors) -> Frag<T, 64> {
        let (scaled, units) = scores.narrow_scaled(1.0);
        if lane_id().is_multiple_of(4) {
            for half in 0..2 {
                let row = self.rows[half];
                factors.score_units.set(row, units[half]);
                factors.q_decay.set(row, factors.q_decay.get(row) * inverse_power_of_two(units[half]));
            }
        }
        scaled
    }
}
