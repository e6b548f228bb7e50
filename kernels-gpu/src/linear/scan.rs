//! Chains the summaries of a sequence's segments into the state at each boundary, in f32.
//!
//! A block takes a few columns of one head's state through all its boundaries, with a thread for each key channel. In the
//! product with a transition, each warp multiplies its own 32 channels into partial sums for all the others.

use core::array::from_fn;

use super::ChunkedParams;
use crate::Block;
use crate::Tensor;
use crate::arch::{block_idx, fma, kernel, lane_id, load_global, pin, rolled, store_global, sync_threads, thread_idx};
use crate::tile::Array;

/// Columns of the state that a block takes.
pub const SCAN_COLUMNS: u32 = COLUMNS as u32;

const COLUMNS: usize = 8;
/// Channels for which a lane sums at one time. They share its reads of the state, which would otherwise be the limit.
const SUMS: usize = 4;

/// One key channel's columns.
type Row = [f32; COLUMNS];

/// Settings of [`LINEAR_SCAN`].
pub struct ScanSettings {
    /// The largest K.
    pub key_dim: usize,
}

kernel! {
    /// The grid covers every sequence, or every boundary if those are fewer.
    pub static LINEAR_SCAN: Ampere<(), ChunkedParams> = |S: ScanSettings| scan::<{ S.key_dim }, { S.key_dim / 32 }>;
    LINEAR_SCAN_128 { key_dim: 128 }
    LINEAR_SCAN_256 { key_dim: 256 }
}

/// A [`Row`] for each key channel, in two planes of four columns, which keeps a warp's accesses in different banks.
#[repr(C)]
struct Rows<const K: usize>([Array<[f32; 4], K>; COLUMNS / 4]);

impl<const K: usize> Rows<K> {
    fn get(&self, channel: u32) -> Row {
        let fours = self.0.each_ref().map(|plane| plane.get(channel));
        from_fn(|column| fours[column / 4][column % 4])
    }

    fn set(&self, channel: u32, row: Row) {
        (0..COLUMNS / 4).for_each(|plane| self.0[plane].set(channel, from_fn(|i| row[4 * plane + i])));
    }
}

#[repr(C)]
struct Shared<const K: usize, const WARPS: usize> {
    /// The state at the last boundary.
    state: Rows<K>,
    partial_sums: [Rows<K>; WARPS],
}

// SAFETY: it holds only shared cells.
unsafe impl<const K: usize, const WARPS: usize> Block for Shared<K, WARPS> {
    const THREADS: u32 = K as u32;
}

fn scan<const K: usize, const WARPS: usize>(
    _: &(),
    ChunkedParams { op: p, split }: &ChunkedParams,
    shared: &Shared<K, WARPS>,
) {
    let parts = p.value_dim.div_ceil(SCAN_COLUMNS);
    let head = block_idx() / parts;
    let first_column = block_idx() % parts * SCAN_COLUMNS;
    let Some(first) = split.first_segment(p, head / p.heads, head % p.heads) else {
        return;
    };
    let head = first.job.head;
    let channel = thread_idx();
    let exists = channel < p.key_dim;
    let has = |column: usize| exists && first_column + (column as u32) < p.value_dim;
    let state_at = |boundary, column: usize| split.states.at([boundary, head, channel, first_column + column as u32]);

    // The first segment started from the initial state, so its contribution is already the state at its end.
    let mut state: Row = from_fn(|column| load_global(state_at(first.boundary, column), has(column)));
    for boundary in first.boundary + 1..first.boundary + first.later {
        let contribution: Row = from_fn(|column| load_global(state_at(boundary, column), has(column)));
        let transition = Tensor { address: split.transitions.at([boundary, head, 0, 0]), ..split.transitions.along(3) };
        let carried = if p.has_transition_matrices() {
            shared.multiply(&transition, p.key_dim, state)
        } else {
            let decay: f32 = load_global(transition.address, true);
            state.map(|x| decay * x)
        };
        state = from_fn(|column| carried[column] + contribution[column]);
        (0..COLUMNS).for_each(|column| store_global(state_at(boundary, column), state[column], has(column)));
    }
}

impl<const K: usize, const WARPS: usize> Shared<K, WARPS> {
    /// The thread's row of the state after a `transition`, which has a contiguous line for each channel of the state before.
    fn multiply(&self, transition: &Tensor<1>, key_dim: u32, row: Row) -> Row {
        self.state.set(thread_idx(), row);
        sync_threads(K as u32);
        let warp = thread_idx() / 32;
        let source = |index: usize| 32 * warp + index as u32;
        for run in rolled((K / (32 * SUMS)) as u32) {
            let target = |sum: usize| 32 * (SUMS as u32 * run + sum as u32) + lane_id();
            // Pinned, or each load's address and predicate would be hoisted into registers of their own.
            let lines =
                Tensor { address: transition.at([source(0)]) + 4 * u64::from(target(0)), ..*transition }.pinned();
            let counts: [u32; SUMS] =
                pin(from_fn(|sum| if target(sum) < key_dim { key_dim.saturating_sub(source(0)) } else { 0 }), SUMS);
            let weights: [[f32; SUMS]; 32] = from_fn(|index| {
                from_fn(|sum| load_global(lines.at([index as u32]) + 4 * 32 * sum as u64, (index as u32) < counts[sum]))
            });
            let mut sums = [[0.0; COLUMNS]; SUMS];
            for index in 0..32 {
                let row = self.state.get(source(index));
                sums = from_fn(|sum| from_fn(|column| fma(weights[index][sum], row[column], sums[sum][column])));
            }
            (0..SUMS).for_each(|sum| self.partial_sums[warp as usize % WARPS].set(target(sum), sums[sum]));
        }
        sync_threads(K as u32);
        let parts = self.partial_sums.each_ref().map(|sums| sums.get(thread_idx()));
        from_fn(|column| (1..WARPS).fold(parts[0][column], |sum, warp| sum + parts[warp][column]))
    }
}
