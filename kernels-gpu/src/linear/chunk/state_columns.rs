//! The state's way from and to global memory, transposed as the kernels hold it.

use super::{ChunkedParams, Work};
use crate::arch::{exp2, load_global, store_global, thread_idx};
use crate::linear::FirstSegments;
use crate::tile::{Acc, Place};
use crate::{FloatType, Tensor};

/// The 16 columns of a state in global memory that one warp holds.
pub(in crate::linear) struct StateColumns<'a> {
    params: &'a ChunkedParams,
    work: Work,
    first_column: u32,
}

impl<'a> StateColumns<'a> {
    /// The columns from `offset` on, among those of the block's `work`.
    pub fn new(params: &'a ChunkedParams, work: Work, offset: u32) -> Self {
        Self { params, work, first_column: work.first_column + offset }
    }

    /// The state from which the segment starts.
    pub fn load_first<const K: usize>(&self, has_output: bool) -> Acc<K> {
        let Self { params: ChunkedParams { op: p, split }, work, .. } = self;
        let segment = &work.segment;
        let is_saved = segment.is_first && segment.later > 0 && split.saved.is_given();
        let (source, slot) = match (has_output, segment.is_first) {
            (true, false) => (split.states, segment.boundary - 1),
            (true, true) if is_saved => (split.saved, segment.boundary),
            (_, true) if segment.job.has_state(p) && !segment.job.starts_afresh(p) => {
                (p.initial_state, segment.job.slot.unwrap_or(0))
            }
            _ => (Tensor::absent(), 0),
        };
        let state = if source.is_given() { self.load(&source, slot) } else { self.diagonal(work.is_transition.into()) };
        if !has_output && is_saved {
            self.store_in_workspace(&state, &split.saved, segment.boundary);
        }
        state
    }

    /// Its columns of the identity times `value`.
    pub fn diagonal<const K: usize>(&self, value: f32) -> Acc<K> {
        // In each row, the diagonal lies so far from the thread's first column.
        let offsets = Place::rows().map(|row| (self.first_column + row).wrapping_sub(Place::of(0, 0).column()));
        Acc::from_fn(|at| if offsets[at.half()] == at.column_offset() { value } else { 0.0 })
    }

    /// Stores the state at the end of a sequence, if that is wanted, or at the boundary of a first segment that ran early.
    pub fn store_final<const K: usize>(&self, state: &Acc<K>) {
        let Self { params, work, .. } = self;
        let is_early = params.split.first_segments == FirstSegments::Only;
        if is_early || work.segment.later == 0 && params.op.final_state.is_given() {
            let last = (params.op.final_state, work.segment.job.slot.unwrap_or(0));
            let (ref states, slot) = if is_early { (params.split.states, work.segment.boundary) } else { last };
            self.store(state, states, slot);
        }
    }

    /// Stores it in a `slot` of states of any type.
    pub fn store<const K: usize>(&self, state: &Acc<K>, states: &Tensor<4>, slot: u32) {
        if states.dtype == FloatType::F32 {
            let place = self.places(states, slot);
            return state.for_each(|x, at| store_global(place(at).0, x, place(at).1));
        }
        let place = self.places(&states.pinned(), slot);
        state.for_each(|x, at| store_global(place(at).0, states.narrow_pair([x, 0.0]) as u16, place(at).1));
    }

    /// Stores a segment's contribution or its transition. A transition that is no matrix is only the decay.
    pub fn store_summary<const K: usize>(&self, state: &Acc<K>, log_decay: f32) {
        let Self { params: ChunkedParams { op: p, split }, work, .. } = self;
        let boundary = work.segment.boundary;
        self.store_in_workspace(state, &if work.is_transition { split.transitions } else { split.states }, boundary);
        let keeps_decay = !p.has_transition_matrices() && self.first_column == 0 && thread_idx() == 0;
        store_global(split.transitions.at([boundary, work.segment.job.head, 0, 0]), exp2(log_decay), keeps_decay);
    }

    /// What gives the address of each of the thread's elements in a `slot`, and whether it exists.
    fn places(&self, states: &Tensor<4>, slot: u32) -> impl Fn(Place) -> (u64, bool) + use<> {
        let p = &self.params.op;
        let all_columns = if self.work.is_transition { p.key_dim } else { p.value_dim };
        let columns = Place::rows().map(|row| self.first_column + row);
        let starts =
            columns.map(|column| states.at([slot, self.work.segment.job.head, Place::of(0, 0).column(), column]));
        let ends = columns.map(|column| Place::limit(if column < all_columns { p.key_dim as i32 } else { 0 }));
        let stride = states.strides[2];
        move |at| {
            (starts[at.half()].wrapping_add(u64::from(at.column_offset()) * stride), at.is_before(ends[at.half()]))
        }
    }

    pub fn load<const K: usize>(&self, states: &Tensor<4>, slot: u32) -> Acc<K> {
        if states.dtype == FloatType::F32 {
            let place = self.places(states, slot);
            return Acc::from_fn(|at| load_global(place(at).0, place(at).1));
        }
        let place = self.places(&states.pinned(), slot);
        Acc::from_fn(|at| states.widen_pair(load_global::<u16>(place(at).0, place(at).1).into())[0])
    }

    /// The workspace is in f32, with each column's channels contiguous and padded to whole pairs.
    pub fn store_in_workspace<const K: usize>(&self, state: &Acc<K>, states: &Tensor<4>, slot: u32) {
        let [slots, heads, _, columns] = states.strides;
        let place = self.places(&Tensor { strides: [slots, heads, 4, columns], ..*states }, slot);
        // Pairs tie registers to each other, which beside the largest state makes `ptxas` spill.
        if K > 128 {
            return state.for_each(|x, at| store_global(place(at).0, x, place(at).1));
        }
        state.for_each_pair(|pair, at| store_global(place(at).0, pair, place(at).1));
    }
}
