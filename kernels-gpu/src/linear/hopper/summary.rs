//! The state warpgroups in the first launch of a sequence split.
//!
//! Under the delta rule they carry a segment's transition beside its contribution, so that one inverse serves both.

use super::Stage;
use super::state::{own_column, read_and_decay, solve, update};
use crate::arch::Half;
use crate::linear::chunk::state_columns::StateColumns;
use crate::linear::chunk::{StashedWork, Work, chunks};
use crate::linear::{CHUNK, ChunkedParams};
use crate::tile::{Acc, Stages, Warpgroup};

pub(super) fn summarize<'a, T: Half, const K: usize, const V: usize, const MATRICES: usize>(
    params: &ChunkedParams,
    mut slots: impl Stages<'a, Stage<T, K, V, MATRICES>>,
    work: &StashedWork,
    tokens: u32,
    warpgroup: Warpgroup,
) {
    let delta = Stage::<T, K, V, MATRICES>::DELTA;
    let own_columns = |work: Work| StateColumns::new(params, work, own_column(warpgroup.pinned()));
    let transition_columns = || own_columns(Work { first_column: 0, is_transition: true, ..work.get() });
    let mut contribution = own_columns(work.get()).load_first::<K>(false).settled();
    let mut transition = transition_columns().diagonal::<K>(1.0);
    let mut log_decay = 0.0;

    for first in chunks(tokens) {
        let stage = slots.advance().wait_prepared();
        let column = own_column(warpgroup.pinned());
        if stage.is_ill_conditioned() {
            let chunk = stage.chunk();
            let tokens = tokens - first;
            let step_through = |state, has_values| {
                chunk.step_through(
                    state,
                    column,
                    tokens,
                    has_values,
                    |token| chunk.k.read_row(token),
                    (None::<fn(_, _)>, |_, _| {}),
                )
            };
            contribution = step_through(contribution, true);
            transition = step_through(transition, false);
        } else {
            advance(&stage, &mut contribution, column, true);
            if delta {
                advance(&stage, &mut transition, column, false);
            }
        }
        if !delta {
            log_decay += stage.factors.log_decay.get(CHUNK - 1);
        }
        stage.release();
    }

    own_columns(work.get()).store_summary(&contribution, log_decay);
    // Every block of a head has found the transition, and the first segment needs none.
    if delta && work.get().first_column == 0 && !work.get().segment.is_first {
        transition_columns().store_summary(&transition, 0.0);
    }
}

/// Takes the warp's columns of a state, from `column` on, through one chunk.
#[inline(always)]
fn advance<T: Half, const K: usize, const V: usize, const MATRICES: usize>(
    stage: &Stage<T, K, V, MATRICES>,
    state: &mut Acc<K>,
    column: u32,
    has_values: bool,
) {
    let delta = Stage::<T, K, V, MATRICES>::DELTA;
    let ([recalled, _], units) = read_and_decay(stage, state, [delta, false]);
    let written = match delta {
        true => solve(stage, (recalled, units), column, has_values),
        false => (stage.v.read_transposed(0, column).widen(), [1.0; 2]),
    };
    update(stage, state, written, || {});
}
