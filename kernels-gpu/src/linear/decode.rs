//! A few tokens a sequence, in f32. The work is one read and one write of the state, so that is all it waits for.

use super::gate::Decay;
use super::lane_state::{FetchedState, Lane, LaneState, Token};
use super::{Job, Params, key_channel};
use crate::Block;
use crate::arch::{block_idx, kernel, thread_idx, wait_unless};

/// Columns of the state that a block takes.
pub const DECODE_COLUMNS: u32 = 64;

/// Settings of [`LINEAR_DECODE`].
pub struct DecodeSettings {
    /// The largest K.
    pub key_dim: usize,
    /// Blocks that share a multiprocessor.
    pub blocks: u32,
    /// Whether it also takes speculative decoding and a gate for each channel, which need more registers.
    pub is_extended: bool,
}

kernel! {
    /// K and V are multiples of 4, and the states' rows are aligned to four elements.
    pub static LINEAR_DECODE: General<(), Params> = |S: DecodeSettings| decode::<{ S.key_dim / 8 }, { S.blocks }, { S.is_extended }>;
    LINEAR_DECODE_64 { key_dim: 64, blocks: 4, is_extended: false }
    LINEAR_DECODE_128 { key_dim: 128, blocks: 4, is_extended: false }
    LINEAR_DECODE_256 { key_dim: 256, blocks: 1, is_extended: false }
    LINEAR_DECODE_128_EXTENDED { key_dim: 128, blocks: 3, is_extended: true }
    LINEAR_DECODE_256_EXTENDED { key_dim: 256, blocks: 1, is_extended: true }
}

struct Shared<const BLOCKS: u32>;

// SAFETY: it holds nothing.
unsafe impl<const BLOCKS: u32> Block for Shared<BLOCKS> {
    const THREADS: u32 = DECODE_COLUMNS / 16 * 32;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = BLOCKS;
    const DEFERS_GRID_DEPENDENCY_WAIT: bool = true;
}

/// A lane holds `E` key channels.
fn decode<const E: usize, const BLOCKS: u32, const EXTENDED: bool>(_: &(), p: &Params, _: &Shared<BLOCKS>) {
    // In a mixed batch, the launch before takes the long sequences.
    if !wait_unless(p.is_beside_prefill()) {
        return;
    }
    let parts = p.value_dim.div_ceil(DECODE_COLUMNS);
    let head = block_idx() / parts;
    let lane = Lane::new(p, block_idx() % parts * DECODE_COLUMNS + thread_idx() / 32 * 16);
    let job = p.accepted_job(head / p.heads, head % p.heads);
    if !p.takes(job.span.len) {
        return;
    }
    let Some(slot) = job.slot else { return lane.clear_output(p, &job) };

    FetchedState::<E>::new(p, &job, lane, slot).run(p, |mut state| {
        // Speculative decoding stores the state after every token, and any other call after the last.
        let is_speculative = EXTENDED && p.token_slots > 0;
        let mut token = 0;
        loop {
            let end = if is_speculative { job.span.len.min(token + 1) } else { job.span.len };
            for token in token..end {
                advance(p, &job, lane, &mut state, token, EXTENDED && p.has_channel_gates);
            }
            if let Some(slot) = if is_speculative { job.token_slot(p, token) } else { Some(slot) } {
                state.store(p, &job, slot);
            }
            token = end;
            if token == job.span.len {
                break;
            }
        }
    });
}

/// Takes in one `token`, and stores its output.
#[inline(always)]
fn advance<const E: usize>(
    p: &Params,
    job: &Job,
    lane: Lane,
    state: &mut LaneState<E>,
    token: u32,
    has_channel_gates: bool,
) {
    let first_channel = key_channel(lane.index, 0);
    let channel = |row: u64, i: usize| (row, key_channel(0, i), key_channel(lane.index, i / 4 * 4) < p.key_dim);
    if has_channel_gates {
        let gates = p.gate.fetch_in_rows::<E>(|i| channel(job.channel_gate(p, token, first_channel), i)).all();
        state.decay_channels(|i| Decay::from_gate(gates[i], p.log_gates));
    }
    let [q, k] = [p.q, p.k].map(|x| x.fetch_in_rows::<E>(|i| channel(x.at(job.key_at(p, token, first_channel)), i)));
    let values = p.v.at(job.value_at(token, lane.column));
    let v = p.v.fetch_in_rows::<4>(|i| (values, i as u32, lane.column < p.value_dim));
    let [gate, beta] = [p.gate, p.beta].map(|x| x.fetch::<1>(|_| (x.at(job.gate_at(token)), x.is_given())));

    let inputs = Token {
        k: k.all(),
        v: [0, 1, 2, 3].map(|column| v.get(column)),
        decay: if has_channel_gates { Decay::NONE } else { Decay::from_gate(gate.get(0), p.log_gates) },
        beta: if p.beta.is_given() { beta.get(0) } else { 1.0 },
    };
    state.advance(p, &inputs);
    lane.store_output(p, job, token, state.read(p, &q.all()));
}
