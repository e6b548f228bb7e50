//! The chunk's factors, and the gradients of its gates and betas.
//!
//! A gate's logarithm gets every term of the loss that has the gate for a factor: from each pair of a writer before it and
//! a reader from it on. The states at the chunk's two ends count as a writer and as a reader.

use super::Step;
use super::keys::StateShares;
use super::pairs::PairShares;
use super::products::Cores;
use crate::arch::{
    Half, exp2, lane_id, pin, pin_struct, prefetch_l2, sync_threads, thread_idx, warp_shuffle_idx, warp_shuffle_xor,
};
use crate::linear::chunk::factors::Gates;
use crate::linear::chunk::factors::PerToken;
use crate::linear::gate::LOWEST_LOG2;
use crate::linear::{CHUNK, Params};
use crate::tile::{Array, Place, prefix_sum};

/// The lowest log2 of a linear gate. Its terms are divided by it, and so must stay well within f32.
const LOWEST_LINEAR_LOG2: f32 = -50.0;

/// The [`StateShares`] of each warp, and the [`PairShares`] of each of the two readers' four warps.
#[repr(C)]
pub struct Shares {
    read: [PerToken; 8],
    written: [PerToken; 8],
    pub carried: Array<f32, 8>,
    pair_gates: [PerToken; 8],
    pair_betas: [PerToken; 2],
}

/// What a warp has asked of global memory: the gates, and the words of the chunk's note.
pub type FetchedGates = (Gates, [f32; 4]);

/// The sums of all shares, for a lane's two tokens.
#[derive(Clone, Copy)]
pub struct TokenSums {
    read: [f32; 2],
    written: [f32; 2],
    carried: f32,
    pair_gates: [f32; 2],
    pair_betas: [f32; 2],
}

impl<C: Cores, T: Half, const D: usize, const THREADS: u32> Step<'_, C, T, D, THREADS> {
    /// The call behind an optimization barrier. What one warp derives from it would otherwise hold registers in all.
    fn pinned_params(&self) -> Params {
        let p = &self.params.chunked.op;
        let [key_dim, value_dim] = pin([p.key_dim, p.value_dim], 2);
        Params {
            gate: pin_struct(&p.gate),
            beta: pin_struct(&p.beta),
            key_dim,
            value_dim,
            log_gates: self.log_gates,
            ..*p
        }
    }

    /// It also starts bringing those of the chunk before into L2.
    pub fn fetch_gates(&self) -> FetchedGates {
        let (p, checkpoints) = (&self.pinned_params(), &self.params.checkpoints);
        let work = self.places.work.get();
        let job = &work.segment.job;
        let earlier = self.first.saturating_sub(CHUNK);
        for half in 0..2 {
            let token = earlier + 32 * half + lane_id();
            prefetch_l2(p.gate.at(job.gate_at(token)), self.first > 0);
            prefetch_l2(p.beta.at(job.gate_at(token)), self.first > 0 && p.beta.is_given());
        }
        prefetch_l2(checkpoints.notes.at(job.gate_at(earlier)), self.first > 0);
        (Gates::fetch(p, job, self.first), checkpoints.fetch_note(&work, self.first))
    }

    /// One warp does this.
    pub fn write_factors(&self, (gates, note): &FetchedGates) {
        let p = &self.pinned_params();
        let (mut logs, betas) = gates.values(p);
        if !self.log_gates {
            logs = logs.map(|log| if log < LOWEST_LINEAR_LOG2 { LOWEST_LINEAR_LOG2 } else { log });
        }
        // A reset on the first token has left a state of zeros, so any gate will do there. With 1, dS at the start is the
        // gradient of the decayed state.
        let is_start = self.first == 0 && lane_id() == 0 && self.places.work.get().segment.is_first;
        if is_start && gates.first_is_reset(p) {
            logs[0] = 0.0;
        }
        self.scalars.factors.write_values(p, false, logs, [1.0; 2]);
        self.scalars.betas.set_many(2 * lane_id(), betas);
        self.scalars.state.set_in_warp(self.params.checkpoints.state(p, &self.places.work.get(), self.first));
        if lane_id() == 0 {
            self.scalars.note.set_many(0, *note);
        }
    }

    /// Multiplies the norms of q and k into the factors, if the call has them. All threads call this.
    pub fn apply_norms(&self) {
        if self.params.chunked.op.normalize {
            if self.warpgroup.index == 0 {
                self.chunk().apply_norms(thread_idx(), true);
            }
            sync_threads(THREADS);
        }
    }

    /// The log2 of a token's gate.
    pub fn own_log_gate(&self, token: u32) -> f32 {
        let log_decay = &self.scalars.factors.log_decay;
        log_decay.get(token) - if token > 0 { log_decay.get(token.saturating_sub(1)) } else { 0.0 }
    }

    pub fn leave_state_shares(&self, own: StateShares) {
        let (shares, warp) = (self.shares, thread_idx() as usize / 32 % 8);
        shares.read[warp].set_many(2 * lane_id(), own.read);
        shares.written[warp].set_many(2 * lane_id(), own.written);
        if lane_id() == 0 {
            shares.carried.set(warp as u32, own.carried);
        }
    }

    pub fn leave_pair_shares(&self, by_keys: bool, own: PairShares) {
        let shares = self.shares;
        for half in 0..2 {
            let row = Place::rows()[half];
            let warp = 4 * usize::from(by_keys) + self.warpgroup.warp as usize % 4;
            shares.pair_gates[warp].set(16 * (lane_id() % 4) + row, own.gates[half]);
            if lane_id().is_multiple_of(4) {
                shares.pair_betas[usize::from(by_keys)].set(self.warpgroup.first_row() + row, own.betas[half]);
            }
        }
    }

    /// Sums the shares, and stores the gradients. One warp does that.
    pub fn store_gate_gradients(&self) {
        let gradients = &self.params.gradients;
        let TokenSums { read, written, carried, pair_gates, pair_betas } = self.sum_shares();
        let betas: [f32; 2] = self.scalars.betas.get_many(2 * lane_id());
        let weighted = [0, 1].map(|i| betas[i] * written[i]);

        // Neither running sum may take in a term that lacks the gate, and then subtract it.
        let earlier = f32::from_bits(warp_shuffle_idx(
            prefix_sum(weighted[0] + weighted[1]).to_bits(),
            lane_id().wrapping_sub(1),
        ));
        let earlier = if lane_id() == 0 { 0.0 } else { earlier };
        let later = warp_shuffle_xor(prefix_sum(warp_shuffle_xor(read[0] + read[1], 31)), 31);
        let after = f32::from_bits(warp_shuffle_idx(later.to_bits(), lane_id() + 1));
        let after = if lane_id() == 31 { 0.0 } else { after };
        let through = carried * exp2(self.scalars.factors.log_decay.get(CHUNK - 1));
        let by_log = [earlier + later + pair_gates[0], earlier + weighted[0] + read[1] + after + pair_gates[1]];

        let job = self.places.work.get().segment.job;
        let token = |i: usize| self.first + 2 * lane_id() + i as u32;
        gradients.gate.store::<2>(|i| {
            let log = self.own_log_gate(2 * lane_id() + i as u32);
            let factor = if self.log_gates { f32::from(log > LOWEST_LOG2 + 1.0) } else { exp2(-log) };
            (gradients.gate.at(job.gate_at(token(i))), (by_log[i] + through) * factor, token(i) < job.span.len)
        });
        gradients.beta.store::<2>(|i| {
            let exists = token(i) < job.span.len && gradients.beta.is_given();
            (gradients.beta.at(job.gate_at(token(i))), pair_betas[i] + written[i], exists)
        });
    }

    fn sum_shares(&self) -> TokenSums {
        let shares = self.shares;
        let warps = THREADS as usize / 32;
        let add = |a: [f32; 2], b: [f32; 2]| [a[0] + b[0], a[1] + b[1]];
        let sum =
            |vectors: &[PerToken]| vectors.iter().map(|vector| vector.get_many(2 * lane_id())).fold([0.0; 2], add);
        let of_readers = |vectors: &[PerToken]| {
            let (by_queries, by_keys) = vectors.split_at(vectors.len() / 2);
            add(sum(by_queries), if self.delta { sum(by_keys) } else { [0.0; 2] })
        };
        TokenSums {
            read: sum(&shares.read[..warps]),
            written: sum(&shares.written[..warps]),
            carried: (0..warps as u32).map(|warp| shares.carried.get(warp)).sum(),
            pair_gates: of_readers(&shares.pair_gates),
            pair_betas: of_readers(&shares.pair_betas),
        }
    }
}
