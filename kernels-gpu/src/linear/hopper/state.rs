//! The warpgroups that carry the state from chunk to chunk, and make the outputs.

use super::epilogue::Epilogue;
use super::{Stage, blocks_per_multiprocessor};
use crate::arch::{Half, exp2, lane_id, scheduling_barrier};
use crate::linear::chunk::state::{Units, finish_output, in_units, prediction_errors, start_output, state_update};
use crate::linear::chunk::state_columns::StateColumns;
use crate::linear::chunk::{StashedWork, chunks};
use crate::linear::{CHUNK, ChunkedParams};
use crate::tile::{Acc, Frag, InFlight, Place, Stages, Tile, Warpgroup, multiply};

pub(super) fn advance<'a, T: Half, const K: usize, const V: usize, const MATRICES: usize>(
    params: &ChunkedParams,
    mut slots: impl Stages<'a, Stage<T, K, V, MATRICES>>,
    work: &StashedWork,
    tokens: u32,
    warpgroup: Warpgroup,
    mut epilogue: impl Epilogue<T>,
) {
    let delta = Stage::<T, K, V, MATRICES>::DELTA;
    let own_column = own_column(warpgroup);
    let mut state = StateColumns::new(params, work.get(), own_column).load_first::<K>(true);

    for first in chunks(tokens) {
        let stage = slots.advance().wait_prepared();
        if stage.is_ill_conditioned() {
            let chunk = stage.chunk();
            let tokens = tokens - first;
            epilogue.stage(first, |staging| {
                let output = |token, values| stage_token(staging, warpgroup, token, values);
                state = chunk.step_through(
                    state,
                    own_column,
                    tokens,
                    true,
                    |token| chunk.k.read_row(token),
                    (Some(output), |_, _| {}),
                );
            });
            stage.release();
            epilogue.fetch(first);
            epilogue.finish_chunk(first);
            continue;
        }

        let ([recalled, read], state_units) = read_and_decay(&stage, &mut state, [delta, true]);
        let written = match delta {
            true => {
                let (written, units) = solve(&stage, (recalled, state_units), own_column, true);
                (written.narrow(), units)
            }
            false => (stage.v.read_transposed(0, own_column), [1.0; 2]),
        };
        epilogue.fetch(first);
        let out = output(&stage, (read, state_units), written);
        // The output leaves under the state's update, unless the block is short of stages.
        let send = || epilogue.stage(first, |staging| staging.write_transposed(0, warpgroup.first_row(), &out));
        update(&stage, &mut state, (written.0.widen(), written.1), || {
            if V == K {
                send();
            }
        });
        stage.release();
        if V < K {
            send();
        }
        epilogue.finish_chunk(first);
    }
    StateColumns::new(params, work.get(), own_column).store_final(&state);
    epilogue.finish();
}

/// Where the warp's columns start in a stage's v.
pub(super) fn own_column(warpgroup: Warpgroup) -> u32 {
    64 * warpgroup.index + warpgroup.first_row()
}

/// K S and Q S where they are `wanted`, and their units. Under those products, the state decays to the chunk's end.
#[inline(always)]
pub(super) fn read_and_decay<T: Half, const K: usize, const V: usize, const MATRICES: usize>(
    stage: &Stage<T, K, V, MATRICES>,
    state: &mut Acc<K>,
    wanted: [bool; 2],
) -> ([Acc<64>; 2], Units) {
    let delta = Stage::<T, K, V, MATRICES>::DELTA;
    let tiles = [stage.k.transposed(), stage.q.transposed()];
    let (scaled, units) = if T::IS_F16 { state.scale_rows_to(1.0) } else { (*state, [1.0; 2]) };
    // In these kernels the registers hold only half of the operand at a time.
    let is_in_halves = K == 256 || K == 128 && if V == 64 { !delta } else { delta && !wanted[1] };
    let mut recalling = None;
    let mut reading = None;
    for panel in 0..K / 64 {
        if is_in_halves && panel == K / 128 {
            let sums = [recalling.map(InFlight::wait), reading.map(InFlight::wait)];
            scheduling_barrier();
            [recalling, reading] = [sums[0].map(InFlight::new), sums[1].map(InFlight::new)];
        }
        let operand = scaled.part::<64>(panel);
        let operand = if is_in_halves { operand.settled() } else { operand }.narrow::<T>();
        let issue = |which: usize, sums: Option<InFlight<64>>| {
            let tile = tiles[which].part::<64, 64>(64 * panel as u32, 0);
            wanted[which].then(|| match sums {
                Some(sums) => sums.add(operand, tile),
                None => multiply(operand, tile),
            })
        };
        recalling = issue(0, recalling);
        reading = issue(1, reading);
    }
    let decay = exp2(stage.factors.log_decay.get(CHUNK - 1));
    *state = scaled.map(|x, at| x * (decay * units[at.half()]));
    ([recalling.map_or(Acc::zero(), InFlight::wait), reading.map_or(Acc::zero(), InFlight::wait)], units)
}

/// W under the delta rule.
#[inline(always)]
pub(super) fn solve<T: Half, const K: usize, const V: usize, const MATRICES: usize>(
    stage: &Stage<T, K, V, MATRICES>,
    recalled: (Acc<64>, Units),
    column: u32,
    has_values: bool,
) -> (Acc<64>, Units) {
    let (errors, units) = prediction_errors(recalled, (&stage.v, column), has_values, &stage.factors);
    (multiply(errors, stage.inverse().transposed()).wait(), units)
}

/// Adds what the chunk has `written` to the decayed state, and runs `meanwhile` under that product.
#[inline(always)]
pub(super) fn update<T: Half, const K: usize, const V: usize, const MATRICES: usize>(
    stage: &Stage<T, K, V, MATRICES>,
    state: &mut Acc<K>,
    written: (Acc<64>, Units),
    meanwhile: impl FnOnce(),
) {
    let (update, units) = state_update::<T>(written, &stage.factors);
    let scaled = in_units::<T, K>(*state, units);
    // `ptxas` refuses a product of 128 columns in a kernel that starts with as few registers as two blocks leave.
    let updated = if K == 128 && blocks_per_multiprocessor(Stage::<T, K, V, MATRICES>::DELTA, K, V) == 2 {
        let start = |half: usize| {
            InFlight::new(scaled.part::<64>(half)).add(update, stage.k.matrix().part::<64, 64>(0, 64 * half as u32))
        };
        let [left, right] = [start(0), start(1)];
        meanwhile();
        let halves = [left.wait(), right.wait()];
        Acc::from_parts(|part| halves[part / 4].part(part % 4))
    } else {
        let updating = InFlight::new(scaled).add(update, stage.k.matrix());
        meanwhile();
        updating.wait()
    };
    *state = updated.map(|x, at| x * units[at.half()]);
}

/// Adds the chunk's own tokens to what the queries `read` from the state.
fn output<T: Half, const K: usize, const V: usize, const MATRICES: usize>(
    stage: &Stage<T, K, V, MATRICES>,
    read: (Acc<64>, Units),
    (written, units): (Frag<T, 64>, Units),
) -> Frag<T, 64> {
    let sums = InFlight::new(start_output::<T>(read, units, &stage.factors)).add(written, stage.scores().transposed());
    finish_output::<T>(sums.wait(), units, &stage.factors).narrow()
}

/// Writes one token's outputs in the thread's two columns.
fn stage_token<T: Half>(staging: &Tile<T, 64, 64>, warpgroup: Warpgroup, token: u32, values: [f32; 2]) {
    if lane_id().is_multiple_of(4) {
        (0..2).for_each(|half| staging.set(token, warpgroup.first_row() + Place::rows()[half], values[half]));
    }
}
