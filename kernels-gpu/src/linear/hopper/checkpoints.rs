//! The state warpgroups in the first half of the delta rule's backward pass. They store W in the place of the outputs.

use super::Stage;
use super::epilogue::Epilogue;
use super::state::{own_column, read_and_decay, solve, update};
use crate::arch::{Half, thread_idx};
use crate::linear::backward::checkpoints::Note;
use crate::linear::chunk::recurrence::with_column;
use crate::linear::chunk::state_columns::StateColumns;
use crate::linear::chunk::{StashedWork, chunks};
use crate::linear::{Checkpoints, ChunkedParams};
use crate::tile::{Acc, Frag, Stages, Warpgroup};

/// Its `THREADS` are the block's first. Only bf16 gets here, which needs no units.
pub(super) fn leave<'a, T: Half, const K: usize, const V: usize, const MATRICES: usize, const THREADS: u32>(
    (params, checkpoints): (&ChunkedParams, &Checkpoints),
    mut slots: impl Stages<'a, Stage<T, K, V, MATRICES>>,
    work: &StashedWork,
    tokens: u32,
    warpgroup: Warpgroup,
    epilogue: impl Epilogue<T>,
) {
    let column = own_column(warpgroup);
    let mut state = StateColumns::new(params, work.get(), column).load_first::<K>(true);
    for first in chunks(tokens) {
        checkpoints.state(&params.op, &work.get(), first).store(column, &state.narrow::<T>());
        let send = |written: Frag<T, 64>| {
            epilogue.stage(first, |staging| staging.write_transposed(0, warpgroup.first_row(), &written))
        };
        let stage = slots.advance().wait_prepared();
        let is_ill_conditioned = stage.is_ill_conditioned();
        if !is_ill_conditioned {
            let ([recalled, _], units) = read_and_decay(&stage, &mut state, [true, false]);
            let written = solve(&stage, (recalled, units), column, true);
            update(&stage, &mut state, written, || {
                checkpoints.inverse::<T>(&work.get(), first).store_tile::<T, THREADS, _, _>(stage.inverse(), 1.0);
            });
            stage.release();
            send(written.0.narrow());
        } else {
            let chunk = stage.chunk();
            let mut written = Acc::zero();
            let solved = |token, values| written = with_column(&written, token, values);
            state = chunk.step_through(
                state,
                column,
                tokens - first,
                true,
                |token| chunk.k.read_row(token),
                (None::<fn(_, _)>, solved),
            );
            stage.release();
            send(written.narrow());
        }
        let note = Note { state_unit: 1.0, written_unit: 1.0, is_ill_conditioned };
        checkpoints.store_note(&work.get(), first, note, thread_idx() == 0);
    }
    epilogue.finish();
}
