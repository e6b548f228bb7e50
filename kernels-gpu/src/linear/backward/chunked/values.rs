//! dV, and dS at the chunk's start. A warp has 16 value channels of each, as rows.

use super::Step;
use super::products::{Cores, Scaled, Sums, Transposed};
use crate::arch::{Half, exp2, fma, warp_shuffle_idx, warp_vote_all};
use crate::linear::CHUNK;
use crate::linear::chunk::recurrence::{project, with_column};
use crate::linear::chunk::warp_column;
use crate::tile::{Acc, Place, Tile};

impl<C: Cores, T: Half, const D: usize, const THREADS: u32> Step<'_, C, T, D, THREADS> {
    /// dS as an operand. It also goes on the `turntable`, from which the warps read it with key channels for rows.
    pub fn narrow_grad_state(&self, grad_state: &Acc<D>, turntable: &Tile<T, D, D>) -> Scaled<T, D> {
        let rows = self.units.grad_state.narrow_in_block::<T, D>(grad_state, THREADS);
        if !self.params.is_summary {
            turntable.write_on(C::TIER, warp_column(), 0, &rows);
        }
        Scaled(rows, [self.units.grad_state.get::<T>(); 2])
    }

    /// c K dS, without beta.
    pub fn read_through_state(&self, grad_state: Scaled<T, D>) -> Acc<64> {
        let read = Sums::<C, T, 64>::product(grad_state, Transposed(&self.stage.k), 1.0).wait();
        read.map_with(&self.scalars.factors.carry, 0, |x, carry, _| x * carry)
    }

    /// dV, and dS at the chunk's start.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn find_grad_values(&self, through_state: Acc<64>, grad_state: Acc<D>) -> (Acc<64>, Acc<D>) {
        match !self.delta || warp_vote_all(!self.note().is_ill_conditioned) {
            true => self.multiply_back(through_state, grad_state),
            false => self.step_back(grad_state),
        }
    }

    pub fn write_grad_values(&self, grad_v: &Acc<64>) {
        C::write_transposed(&self.tiles.grad_v, warp_column(), &self.units.grad_v.narrow_in_block(grad_v, THREADS));
    }

    fn multiply_back(&self, through_state: Acc<64>, grad_state: Acc<D>) -> (Acc<64>, Acc<D>) {
        let Self { stage, scalars, .. } = *self;
        let factors = &scalars.factors;
        let grad_out = stage.grad_out.read_transposed::<64>(0, warp_column());
        let scores_unit = self.units.scores.get::<T>();
        let reading = Sums::<C, T, 64>::from(through_state).add(
            Scaled(grad_out, [1.0; 2]),
            Transposed(&self.tiles.scores),
            scores_unit,
        );
        let decay = exp2(factors.log_decay.get(CHUNK - 1));
        let decayed = grad_state.map(|x, _| x * decay);
        let by_queries = Scaled::new(&grad_out.widen().map_with(&factors.q_decay, 0, |x, decay, _| x * decay));
        let read = reading.wait();
        let updating = Sums::<C, T, D>::from(decayed).add(by_queries, &stage.q, 1.0);
        let grad_written = read.map_with(&scalars.betas, 0, |x, beta, _| x * beta);
        let grad_state = updating.wait();
        if !self.delta {
            return (grad_written, grad_state);
        }
        let grad_v = Sums::<C, T, 64>::product(Scaled::new(&grad_written), &stage.inverse, 1.0).wait();
        let by_keys = Scaled::new(&grad_v.map_with(&factors.k_decay, 0, |x, decay, _| x * decay));
        (grad_v, Sums::<C, T, D>::from(grad_state).add(by_keys, &stage.k, 1.0).wait())
    }

    /// The same token by token in f32, for a chunk that the forward pass took so.
    fn step_back(&self, mut grad_state: Acc<D>) -> (Acc<64>, Acc<D>) {
        let Self { stage, scalars, .. } = *self;
        let factors = &scalars.factors;
        let job = self.places.work.get().segment.job;
        let mut grad_v = Acc::zero();
        for token in (0..warp_shuffle_idx((job.span.len - self.first).min(CHUNK), 0)).rev() {
            let q_factor = factors.q_factor.get(token);
            let read = Place::rows().map(|row| q_factor * stage.grad_out.get(token, warp_column() + row));
            let query = stage.q.read_row(token);
            grad_state = grad_state.map(|x, at| fma(query[at], read[at.half()], x));

            let key = self.chunk().exact_key(&self.params.chunked.op, &job, self.first, token);
            let k_factor = factors.k_factor.get(token);
            let own = project(&grad_state, &key, k_factor * scalars.betas.get(token));
            grad_v = with_column(&grad_v, token, own);
            let gate = exp2(self.own_log_gate(token));
            grad_state = grad_state.map(|x, at| gate * fma(key[at], -k_factor * own[at.half()], x));
        }
        (grad_v, grad_state)
    }
}
