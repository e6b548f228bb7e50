//! dQ and dK. A warp has 16 key channels of each, as rows.

use super::Step;
use super::products::{Cores, Scaled, Sums, Transposed};
use crate::arch::{Half, fma, scheduling_barrier};
use crate::linear::chunk::warp_column;
use crate::tile::{Acc, Tile, halve_sums, lanes_sum};

/// A warp's shares of what the state adds to the gradients of the gates and of beta. A lane has two tokens.
#[derive(Clone, Copy)]
pub struct StateShares {
    /// For what each token reads of the state at the chunk's start.
    pub read: [f32; 2],
    /// For what each token writes into the state at its end, without beta.
    pub written: [f32; 2],
    /// The inner product of S and dS.
    pub carried: f32,
}

/// The thread's shares of the sums down its 16 columns.
#[derive(Clone, Copy)]
struct ColumnSums([f32; 16]);

impl ColumnSums {
    const ZERO: Self = Self([0.0; 16]);

    /// Adds the products of `values` with the warp's channels of a `tile`.
    fn add_products<T: Half, const D: usize>(mut self, values: &Acc<64>, tile: &Tile<T, 64, D>) -> Self {
        for part in 0..4 {
            let values = values.part::<16>(part);
            let channels = tile.read_transposed::<16>(16 * part as u32, warp_column()).widen();
            channels.for_each(|x, at| self.0[4 * part + at.slot()] = fma(x, values[at], self.0[4 * part + at.slot()]));
        }
        self
    }

    /// The whole sums of the columns from `2 * lane` on.
    fn finish(self) -> [f32; 2] {
        halve_sums::<4, 2>(halve_sums::<8, 4>(halve_sums::<16, 8>(self.0, 16), 8), 4)
    }
}

impl<C: Cores, T: Half, const D: usize, const THREADS: u32> Step<'_, C, T, D, THREADS> {
    fn own_channels(tile: &Tile<T, 64, D>) -> Scaled<T, 64> {
        Scaled(tile.read_transposed(0, warp_column()), [1.0; 2])
    }

    /// The terms of dQ and dK with S or dS in them.
    pub fn through_states(&self, state: Scaled<T, D>, grad_state: Scaled<T, D>) -> ([Acc<64>; 2], StateShares) {
        let Self { stage, scalars, .. } = *self;
        let factors = &scalars.factors;
        let times = |sums: Sums<C, T, 64>, factors| sums.wait().map_with(factors, 0, |x, factor, _| x * factor);

        let grad_k =
            times(Sums::product(grad_state, Transposed(&self.tiles.written), self.note().written_unit), &factors.carry);
        let written = ColumnSums::ZERO.add_products(&grad_k, &stage.k).finish();
        let mut grad_k = grad_k.map_with(&scalars.betas, 0, |x, beta, _| x * beta).settled();
        // S is on its way from memory until here.
        scheduling_barrier();
        let carried = inner_product(&state, &grad_state);

        let mut read = ColumnSums::ZERO;
        if self.delta {
            let recalling = Sums::product(state, Transposed(&self.tiles.grad_v), self.units.grad_v.get::<T>());
            let recalled = times(recalling, &factors.k_decay);
            read = read.add_products(&recalled, &stage.k);
            grad_k = grad_k.map(|x, at| x + recalled[at]);
        }
        let grad_q = times(Sums::product(state, Transposed(&stage.grad_out), 1.0), &factors.q_decay);
        let read = read.add_products(&grad_q, &stage.q).finish();
        ([grad_q, grad_k], StateShares { read, written, carried })
    }

    /// Adds the terms with P or L, and leaves dQ and dK in the place of q and k.
    pub fn stage_key_gradients(&self, [grad_q, grad_k]: [Acc<64>; 2]) {
        let Self { stage, .. } = *self;
        let (queries, keys) = (Self::own_channels(&stage.q), Self::own_channels(&stage.k));
        let unit = self.units.pairs[0].get::<T>();
        let grad_q = Sums::<C, T, 64>::from(grad_q).add(keys, &self.tiles.scores, unit);
        let grad_k = Sums::<C, T, 64>::from(grad_k).add(queries, Transposed(&self.tiles.scores), unit).wait();
        let grad_q = grad_q.wait().narrow();
        let grad_k = if self.delta {
            let unit = self.units.pairs[1].get::<T>();
            Sums::<C, T, 64>::from(grad_k)
                .add(keys, &stage.inverse, unit)
                .add(keys, Transposed(&stage.inverse), unit)
                .wait()
        } else {
            grad_k
        };
        C::write_transposed(&stage.q, warp_column(), &grad_q);
        C::write_transposed(&stage.k, warp_column(), &grad_k.narrow());
    }
}

/// The sum of the products of a warp's elements. Each operand has one unit.
fn inner_product<T: Half, const D: usize>(a: &Scaled<T, D>, b: &Scaled<T, D>) -> f32 {
    // It is the trace of a · bᵀ.
    let products = (0..D / 16).fold(Acc::zero(), |sums, square| sums.add_product(&a.0.part(square), &b.0.part(square)));
    let diagonal =
        products.map(|x, at| if at.row() == at.column() { x } else { 0.0 }).fold_rows([0.0; 2], |a, b| a + b);
    lanes_sum::<32>(diagonal[0] + diagonal[1]) * a.1[0] * b.1[0]
}
