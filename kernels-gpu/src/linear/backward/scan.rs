//! Chains the summaries of a sequence's segments into the state's gradient at each boundary, from the last one back, in f32.
//!
//! The way back through a segment is the transpose of its transition. A block takes a few columns of one head, and each
//! warp finds some key channels of them: one for each contiguous line of the transition, which its lanes read together.

use core::array::from_fn;

use crate::Block;
use crate::arch::{block_idx, fma, kernel, lane_id, load_global, store_global, sync_threads, thread_idx};
use crate::linear::{ChunkedParams, SCAN_COLUMNS};
use crate::tile::{Array, halve_sums, scatter_sums};

const MAX_KEY_DIM: usize = 128;
const COLUMNS: usize = SCAN_COLUMNS as usize;
/// Key channels that a warp finds. Each lane ends up with one column of one of them.
const LINES: usize = 32 / COLUMNS;
/// Key channels of a line that a lane reads.
const SHARE: usize = MAX_KEY_DIM / 32;

kernel! {
    /// Its grid is that of [`LINEAR_SCAN`](crate::linear::LINEAR_SCAN).
    pub static LINEAR_BACKWARD_SCAN: Ampere<(), ChunkedParams> = scan;
}

/// The gradient at the last boundary, column by column.
struct Shared([Array<f32, MAX_KEY_DIM>; COLUMNS]);

// SAFETY: it holds only shared cells.
unsafe impl Block for Shared {
    const THREADS: u32 = (MAX_KEY_DIM * COLUMNS) as u32;
}

fn scan(_: &(), ChunkedParams { op: p, split }: &ChunkedParams, Shared(later): &Shared) {
    let parts = p.value_dim.div_ceil(SCAN_COLUMNS);
    let head = block_idx() / parts;
    let Some(first) = split.first_segment(p, head / p.heads, head % p.heads) else { return };
    let head = first.job.head;
    let (channel, own_column) = (thread_idx() / SCAN_COLUMNS, thread_idx() % SCAN_COLUMNS);
    let column = block_idx() % parts * SCAN_COLUMNS + own_column;
    let exists = channel < p.key_dim && column < p.value_dim;
    let at = |boundary| split.states.at([boundary, head, channel, column]);

    // The last segment started from the final state's gradient, so its summary is already the gradient at its start.
    let last = first.boundary + first.later - 1;
    let mut gradient: f32 = load_global(at(last), exists);
    for boundary in (first.boundary + 1..=last).rev() {
        let contribution: f32 = load_global(at(boundary - 1), exists);
        let carried = if p.has_transition_matrices() {
            let source = |i: usize| lane_id() + 32 * i as u32;
            let weights: [[f32; SHARE]; LINES] = from_fn(|line| {
                let line = thread_idx() / 32 * LINES as u32 + line as u32;
                let weight = |i| split.transitions.at([boundary, head, source(i), line]);
                from_fn(|i| load_global(weight(i), line < p.key_dim && source(i) < p.key_dim))
            });
            sync_threads(Shared::THREADS);
            later[own_column as usize].set(channel, gradient);
            sync_threads(Shared::THREADS);
            let sources: [[f32; SHARE]; COLUMNS] = from_fn(|column| from_fn(|i| later[column].get(source(i))));
            let share = |line: usize, column: usize| {
                (0..SHARE).fold(0.0, |sum, i| fma(weights[line][i], sources[column][i], sum))
            };
            let lines: [f32; LINES] = from_fn(|line| scatter_sums(from_fn(|column| share(line, column))));
            halve_sums::<2, 1>(halve_sums::<4, 2>(lines, 16), 8)[0]
        } else {
            gradient * load_global::<f32>(split.transitions.at([boundary, head, 0, 0]), true)
        };
        gradient = carried + contribution;
        store_global(at(boundary - 1), gradient, exists);
    }
}
