//! The matrices of a chunk's pairs of tokens, all transposed: a row for each token that writes, and a column for each that
//! reads. A token reads with its query, and under the delta rule with its key too. A warpgroup takes one of the two.

use core::array::from_fn;

use super::Step;
use super::products::{Cores, Sums, Transposed};
use crate::arch::{Bf16, Half, exp2, log2, rolled, scheduling_barrier};
use crate::linear::backward::checkpoints::CommonUnit;
use crate::tile::{Acc, Array, Columns, Frag, Limit, Place, Tile, halve_sums, lanes_sum};

/// A thread's shares of what one reader's pairs add to the gradients of the gates and of beta.
#[derive(Clone, Copy)]
pub struct PairShares {
    /// For the thread's two rows.
    pub betas: [f32; 2],
    /// For its two rows of the square `lane % 4`, from the warp's writers alone.
    pub gates: [f32; 2],
}

impl PairShares {
    pub const ZERO: Self = Self { betas: [0.0; 2], gates: [0.0; 2] };
}

/// The decay between the tokens of each pair, times the factors of both.
struct Decays<'a> {
    log_decay: &'a Array<f32, 64>,
    reader_factors: &'a Array<f32, 64>,
    /// The writers' factors are in these, where they cost no product for each element.
    own_logs: [f32; 2],
    first_readers: [Limit; 2],
}

impl Decays<'_> {
    /// The 16 columns with this number. The causal mask is a select, since the rest may be infinite.
    fn part(&self, part: usize) -> Acc<16> {
        let column = 16 * part as u32;
        let (logs, factors) =
            (Columns::<16>::read(self.log_decay, column), Columns::<16>::read(self.reader_factors, column));
        Acc::from_fn(|at| {
            let decay = exp2(logs[at] - self.own_logs[at.half()]) * factors[at];
            if at.is_before(self.first_readers[at.half()].minus(column)) { 0.0 } else { decay }
        })
    }
}

impl<C: Cores, T: Half, const D: usize, const THREADS: u32> Step<'_, C, T, D, THREADS> {
    /// Deals the queries and then the keys out to the warpgroups, and says whether it is the keys.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn for_own_readers(&self, mut action: impl FnMut(bool)) {
        let readers = 1 + u32::from(self.delta);
        if D == 64 {
            rolled(readers).for_each(|reader| action(reader == 1));
        } else if self.warpgroup.index < readers {
            action(self.warpgroup.index == 1);
        }
    }

    fn own_writers(&self) -> [u32; 2] {
        Place::rows().map(|row| self.warpgroup.first_row() + row)
    }

    /// A key reads before its own token writes.
    fn decays(&self, by_keys: bool) -> Decays<'_> {
        let factors = &self.scalars.factors;
        let writers = self.own_writers();
        Decays {
            log_decay: &factors.log_decay,
            reader_factors: if by_keys { &factors.k_factor } else { &factors.q_factor },
            own_logs: writers.map(|row| factors.log_decay.get(row) - log2(factors.k_factor.get(row))),
            first_readers: writers.map(|row| Place::limit((row + u32::from(by_keys)) as i32)),
        }
    }

    fn write_matrix(&self, tile: &Tile<T, 64, 64>, unit: &CommonUnit, rows: &Acc<64>) {
        let warpgroup = self.warpgroup;
        tile.write_on(C::TIER, warpgroup.first_row(), 0, &unit.narrow(rows, [warpgroup.warp, 4], || warpgroup.sync()));
    }

    pub fn write_scores(&self) {
        let Self { stage, .. } = *self;
        let multiplying = Sums::<C, T, 64>::product(&stage.k, Transposed(&stage.q), 1.0);
        let decays = self.decays(false);
        let decays = Acc::<64>::from_parts(|part| decays.part(part).settled());
        self.write_matrix(&self.tiles.scores, &self.units.scores, &multiplying.wait().map(|x, at| x * decays[at]));
    }

    /// Writes Pᵀ, or Lᵀ for the pairs that are read `by_keys`.
    pub fn write_pair_gradients(&self, by_keys: bool) -> PairShares {
        let Self { stage, .. } = *self;
        let (readers, upstream, target) = if by_keys {
            (&stage.k, &self.tiles.grad_v, &stage.inverse)
        } else {
            (&stage.q, &stage.grad_out, &self.tiles.scores)
        };
        let unit = self.note().written_unit * if by_keys { self.units.grad_v.get::<T>() } else { 1.0 };
        let differentiating = Sums::<C, T, 64>::product(&self.tiles.written, Transposed(upstream), unit);
        let decays = self.decays(by_keys);
        let gradients = differentiating.wait();
        let multiplying = Sums::<C, T, 64>::product(&stage.k, Transposed(readers), 1.0);
        let gradients = Acc::<64>::from_parts(|part| {
            let decays = decays.part(part);
            gradients.part::<16>(part).map(|x, at| x * decays[at]).settled()
        });
        // What a key reads is subtracted.
        let sign = if by_keys { -1.0 } else { 1.0 };
        let betas = self.own_writers().map(|row| sign * self.scalars.betas.get(row));
        self.write_matrix(
            target,
            &self.units.pairs[usize::from(by_keys)],
            &gradients.map(|x, at| x * betas[at.half()]),
        );

        let terms = multiplying.wait().map(|x, at| x * gradients[at]);
        let sums = terms.fold_rows([0.0; 2], |a, b| a + b).map(|sum| sign * lanes_sum::<4>(sum));
        PairShares { betas: sums, gates: self.sum_across_gates(&terms.map(|x, at| x * betas[at.half()])) }
    }

    /// For each token, the sum of the `terms` whose pair has its gate in between: writer < token ≤ reader.
    ///
    /// A difference of running sums would be cheaper. But its error would not shrink with the gate, by which a linear
    /// gate's gradient is divided. The operands are in bf16 for the same reason.
    fn sum_across_gates(&self, terms: &Acc<64>) -> [f32; 2] {
        let high = terms.narrow::<Bf16>().settled();
        let low = high.widen().map(|high, at| terms[at] - high).narrow::<Bf16>();
        if T::IS_F16 {
            scheduling_barrier();
        }
        let add = |sums: &Acc<16>, readers: &Frag<Bf16, 16>, square: usize| {
            let sums = sums.add_product(readers, &high.part(square));
            if T::IS_F16 { sums.add_product(readers, &low.part(square)) } else { sums }
        };
        let all = Acc::<16>::from_fn(|_| 1.0).narrow();
        let from_token_on = Acc::<16>::from_fn(|at| f32::from(at.column() >= at.row())).narrow();

        // These have a row for each token of a square, and a column for each of the warp's writers.
        let mut later = Acc::zero();
        let first_writer = self.warpgroup.pinned().first_row();
        let mut sums = [[0.0; 2]; 4];
        for square in (0..4).rev() {
            let first_token = 16 * square as i32 - first_writer as i32;
            let tokens = Place::rows().map(|row| Place::limit(first_token + row as i32));
            let read =
                add(&later, &from_token_on, square).map(|x, at| if at.is_before(tokens[at.half()]) { x } else { 0.0 });
            sums[square] = read.fold_rows([0.0; 2], |a, b| a + b);
            if square > 0 {
                later = add(&later, &all, square);
            }
        }
        let halves: [f32; 4] = halve_sums::<8, 4>(from_fn(|i| sums[i / 2][i % 2]), 2);
        halve_sums(halves, 1)
    }
}
