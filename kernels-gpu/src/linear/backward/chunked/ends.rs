//! The state's gradient at the two ends of a segment.

use super::BackwardParams;
use super::gates::Shares;
use crate::Tensor;
use crate::arch::{fma, lane_id, sync_threads, thread_idx, warp_vote_all};
use crate::linear::backward::finite_or_zero;
use crate::linear::chunk::Work;
use crate::linear::chunk::state_columns::StateColumns;
use crate::linear::chunk::warp_column;
use crate::tile::{Acc, lanes_sum};

/// A summary starts from zero, unless its segment is the last.
pub fn load_last<const D: usize>(params: &BackwardParams, work: &Work) -> Acc<D> {
    let segment = &work.segment;
    let (source, slot) = match (segment.later, params.is_summary) {
        (0, _) => (params.gradients.final_state, segment.job.sequence),
        (_, false) => (params.chunked.split.states, segment.boundary),
        (_, true) => (Tensor::absent(), 0),
    };
    if source.is_given() {
        StateColumns::new(&params.chunked, *work, warp_column()).load(&source, slot)
    } else {
        Acc::zero()
    }
}

/// Stores a summary, or the gradient of the initial state. All the block's `threads` call this.
pub fn store_first<const D: usize>(
    params: &BackwardParams,
    work: &Work,
    grad_state: &Acc<D>,
    shares: &Shares,
    threads: u32,
) {
    let (p, gradients) = (&params.chunked.op, &params.gradients);
    let (segment, job) = (&work.segment, &work.segment.job);
    let columns = StateColumns::new(&params.chunked, *work, warp_column());
    if params.is_summary {
        return columns.store_in_workspace(grad_state, &params.chunked.split.states, segment.boundary - 1);
    }
    if warp_vote_all(!(segment.is_first && gradients.initial_state.is_given())) {
        return;
    }
    let (has_state, is_reset) = (job.has_state(p), job.starts_afresh(p));

    // A linear gate of 0 has a gradient too, but the checkpoint lacks the state that it discarded.
    if warp_vote_all(has_state && is_reset && !p.log_gates) {
        let mut own = 0.0;
        columns
            .load::<D>(&p.initial_state, job.sequence)
            .for_each(|x, at| own = fma(finite_or_zero(x), grad_state[at], own));
        let own = lanes_sum::<32>(own);
        if lane_id() == 0 {
            shares.carried.set(thread_idx() / 32, own);
        }
        sync_threads(threads);
        let sum = (0..threads / 32).map(|warp| shares.carried.get(warp)).sum();
        gradients.gate.store::<1>(|_| (gradients.gate.at(job.gate_at(0)), sum, thread_idx() == 0));
    }
    let counts = has_state && !is_reset;
    columns.store(&grad_state.map(|x, _| if counts { x } else { 0.0 }), &gradients.initial_state, job.sequence);
}
