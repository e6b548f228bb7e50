//! The warpgroups that prepare all that a chunk needs and that does not depend on the state.
//! There is one, or two that take turns: see `HopperSettings::inverters`.

use super::Stage;
use crate::Tier;
use crate::arch::{F16, Half};
use crate::linear::chunk::Chunk;
use crate::linear::chunk::inverse::invert;
use crate::linear::chunk::scores::ScoreRows;
use crate::linear::{CHUNK, Params};
use crate::tile::{Acc, InFlight, Ring, Stages, Tile, Warpgroup, multiply};

/// Only the delta rule has a `lower` matrix.
pub(super) fn prepare<
    T: Half,
    const K: usize,
    const V: usize,
    const MATRICES: usize,
    const STAGES: usize,
    const OUTPUT: bool,
>(
    p: &Params,
    ring: &Ring<Stage<T, K, V, MATRICES>, STAGES>,
    lower: Option<&Tile<F16, 64, 64>>,
    tokens: u32,
    warpgroup: Warpgroup,
    (turn, turns): (u32, u32),
    max_amplification: f32,
) {
    let mut slots = ring.slots();
    for chunk in (turn..tokens.div_ceil(CHUNK)).step_by(turns as usize) {
        let stage = if turns > 1 { ring.nth(chunk).wait_full_out_of_turn() } else { slots.advance().wait_full() };
        let left = tokens - chunk * CHUNK;
        if left < CHUNK {
            clear_foreign_rows(&stage.chunk(), left, warpgroup);
        }

        // The norms are found under the two products.
        let kk = lower.map(|_| multiply(stage.k.matrix(), stage.k.transposed()));
        let qk = OUTPUT.then(|| multiply(stage.q.matrix(), stage.k.transposed()));
        let warpgroup = warpgroup.pinned();
        let first_row = warpgroup.first_row();
        if p.normalize {
            stage.chunk().apply_norms(warpgroup.thread, OUTPUT);
        }
        // Under the delta rule, this also waits for the warps that still read the last chunk's `lower`.
        warpgroup.sync();
        let rows = ScoreRows::read(&stage.factors, first_row);
        let kk = kk.map(InFlight::wait);
        let qk = qk.map(InFlight::wait);

        let scores = Acc::<64>::from_parts(|part| {
            let column = 16 * part as u32;
            let decay = rows.decay(&stage.factors, column);
            if let Some((lower, kk)) = lower.zip(kk) {
                lower.write(first_row, column, &rows.lower(&kk.part(part), &decay).narrow());
            }
            let scores = qk.map_or(Acc::zero(), |qk| rows.scores(&qk.part(part), &decay));
            // Each part that leaves at once frees its registers. f16 must first see its rows whole.
            if OUTPUT && !T::IS_F16 {
                stage.scores().write(first_row, column, &scores.narrow());
            }
            scores
        });
        if OUTPUT && T::IS_F16 {
            stage.scores().write(first_row, 0, &rows.narrow_scaled(&scores, &stage.factors));
        }
        if let Some(lower) = lower {
            let write =
                |part: usize, square: &Acc<16>| stage.inverse().write(first_row, 16 * part as u32, &square.narrow());
            let squares = invert(lower, warpgroup, Tier::Hopper, write);
            stage.factors.conditioning.judge_inverse(squares, max_amplification, warpgroup);
        }
        stage.mark_prepared();
    }
}

/// Rows past a packed sequence's end belong to the next one, and 0 × NaN is NaN. Those of q only spoil outputs that are
/// not stored.
fn clear_foreign_rows<T, const K: usize, const V: usize>(chunk: &Chunk<T, K, V>, tokens: u32, warpgroup: Warpgroup) {
    chunk.k.for_each_chunk(tokens..CHUNK, warpgroup, |row, column| chunk.k.set_chunk(row, column, [0; 4]));
    chunk.v.for_each_chunk(tokens..CHUNK, warpgroup, |row, column| chunk.v.set_chunk(row, column, [0; 4]));
    warpgroup.publish();
}
