//! Gated linear attention, under the additive rule and the delta rule.
//!
//! Each column of the state, one per value channel, evolves on its own. All kernels split the columns among threads.
//!
//! | file | what it holds |
//! |---|---|
//! | `gate` | a gate as the decay that the recurrence applies |
//! | `general` | the recurrence in f32, token by token |
//! | `decode`, `lane_state` | a few tokens a sequence |
//! | `chunk` | the mathematics of the chunked form, on one chunk of 64 tokens |
//! | `ampere`, `hopper` | the main loops over chunks |
//! | `channel_gates` | the chunked form with a gate for each key channel |
//! | `sequence_split`, `scan` | a long sequence as segments that run side by side |
//! | `schedule` | the long sequences of a batch that also holds decodes |
//! | `backward` | the backward pass |
//! | `mixer` | the convolution and the gated norm around the delta rule |

mod ampere;
mod backward;
mod channel_gates;
mod chunk;
mod decode;
mod gate;
mod general;
mod hopper;
mod lane_state;
mod mixer;
mod scan;
mod schedule;
mod sequence_split;

pub use ampere::*;
pub use backward::*;
pub use channel_gates::*;
pub use chunk::{CHUNK, ChunkedParams};
pub use decode::*;
pub use general::*;
pub use hopper::*;
pub use mixer::*;
pub use scan::*;
pub use schedule::*;
pub use sequence_split::{FirstSegments, SequenceSplit};

use crate::arch::{fma, load_global, rsqrt};
use crate::sequences::Span;
use crate::{AnyTensor, Sequences, Tensor};

/// Parameters of all the kernels.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Params {
    /// `[B, S, Hk, K]`.
    pub q: Tensor<4>,
    /// `[B, S, Hk, K]`.
    pub k: Tensor<4>,
    /// `[B, S, H, V]`.
    pub v: Tensor<4>,
    /// `[B, S, H, V]`.
    pub out: Tensor<4>,
    /// `[B, S, H]`. With `has_channel_gates`, each element is the first of a row of K.
    pub gate: Tensor<3>,
    /// `[B, S, H]`, if given.
    pub beta: Tensor<3>,
    /// `[slots, H, K, V]`, if given. The strides carry the layout.
    pub initial_state: Tensor<4>,
    /// As `initial_state`, if wanted. With a pool, both are the pool.
    pub final_state: Tensor<4>,
    /// With a pool, `[N, 1]`: each sequence's slot. In speculative decoding, `[N, T]`: each token's.
    pub state_indices: AnyTensor<2>,
    /// `[N]`, if given: which of those a sequence starts from, counted from 1.
    pub accepted: AnyTensor<1>,
    /// `[N]` in bytes, if given: whether a sequence has an initial state.
    pub has_state: AnyTensor<1>,
    /// Slots in the pool.
    pub pool_size: u32,
    /// T in speculative decoding, and otherwise 0. The chunked kernels take no such call.
    pub token_slots: u32,
    /// The shortest and the longest sequence that this launch takes. Another launch takes the rest.
    pub lengths: [u32; 2],
    /// Where the sequences lie.
    pub sequences: Sequences,
    /// H.
    pub heads: u32,
    /// H / Hk.
    pub group: u32,
    /// K.
    pub key_dim: u32,
    /// V.
    pub value_dim: u32,
    /// Multiplies the output.
    pub scale: f32,
    /// The value in `gate` that resets the state: 0, or −∞ for logarithms.
    pub reset_gate: f32,
    /// Whether the rule is the delta rule.
    pub delta: bool,
    /// Whether `gate` holds logarithms.
    pub log_gates: bool,
    /// Whether each key channel has its own gate.
    pub has_channel_gates: bool,
    /// Whether q and k are scaled to unit length.
    pub normalize: bool,
}

/// One head of one sequence, or of some of its tokens.
#[derive(Clone, Copy)]
struct Job {
    sequence: u32,
    span: Span,
    head: u32,
    /// Where its states are. Padding has none.
    slot: Option<u32>,
}

impl Job {
    /// The index of a channel of token `token`, in a tensor with a head for each value head.
    fn value_at(&self, token: u32, channel: u32) -> [u32; 4] {
        [self.span.row, self.span.start + token, self.head, channel]
    }

    /// The index of a channel of token `token` in q and k, which grouped heads share.
    fn key_at(&self, p: &Params, token: u32, channel: u32) -> [u32; 4] {
        [self.span.row, self.span.start + token, self.head / p.group.max(1), channel]
    }

    /// The index of token `token` in `gate` and `beta`.
    fn gate_at(&self, token: u32) -> [u32; 3] {
        [self.span.row, self.span.start + token, self.head]
    }

    /// The address of the gate of a key `channel`, where each has its own.
    fn channel_gate(&self, p: &Params, token: u32, channel: u32) -> u64 {
        p.gate.at(self.gate_at(token)) + u64::from(channel) * p.gate.dtype.size() as u64
    }

    /// Whether the sequence starts from what its slot holds.
    fn has_state(&self, p: &Params) -> bool {
        let flag: u8 = load_global(p.has_state.at([self.sequence]), p.has_state.is_given());
        p.initial_state.is_given() && (flag != 0 || !p.has_state.is_given())
    }

    /// Whether the first token discards the whole initial state, whatever that holds.
    fn starts_afresh(&self, p: &Params) -> bool {
        let may_reset = self.span.len > 0 && !p.has_channel_gates;
        may_reset && p.gate.float(self.gate_at(0), may_reset) == p.reset_gate
    }

    /// In speculative decoding, the slot for the state after a `token`, if it has one.
    fn token_slot(&self, p: &Params, token: u32) -> Option<u32> {
        if token < p.token_slots.min(self.span.len) { p.slot(self.sequence, token) } else { None }
    }

    /// Zeroes one output channel of every `step`-th token from `first` on.
    fn clear_output(&self, p: &Params, channel: u32, first: u32, step: usize) {
        for token in (first..self.span.len).step_by(step) {
            p.out.store::<1>(|_| (p.out.at(self.value_at(token, channel)), 0.0, channel < p.value_dim));
        }
    }
}

impl Params {
    fn job(&self, span: u32, head: u32) -> Job {
        self.job_from(span, head, || 0)
    }

    /// The same in a kernel that takes speculative decoding too.
    fn accepted_job(&self, span: u32, head: u32) -> Job {
        self.job_from(span, head, || {
            let accepted = if self.accepted.is_given() { self.accepted.index([span]).max(1) as u32 } else { 1 };
            accepted.min(self.token_slots).saturating_sub(1)
        })
    }

    /// With a pool, the job starts from this `entry` of its `state_indices`.
    fn job_from(&self, span: u32, head: u32, entry: impl Fn() -> u32) -> Job {
        let slot = match (span < self.sequences.count, self.state_indices.is_given()) {
            (false, _) => None,
            (true, false) => Some(span),
            (true, true) => self.slot(span, entry()),
        };
        Job { sequence: span, span: self.sequences.span(span), head, slot }
    }

    /// An `entry` of a sequence's `state_indices`, unless it lies outside the pool.
    fn slot(&self, sequence: u32, entry: u32) -> Option<u32> {
        Some(self.state_indices.index([sequence, entry]).cast_unsigned()).filter(|&slot| slot < self.pool_size)
    }

    /// Whether this launch takes a sequence of so many `tokens`.
    fn takes(&self, tokens: u32) -> bool {
        (self.lengths[0]..=self.lengths[1]).contains(&tokens)
    }

    /// Whether this launch takes only the short sequences.
    pub fn is_beside_prefill(&self) -> bool {
        !self.takes(u32::MAX)
    }

    /// Whether a segment's transition is a matrix, and not one factor.
    pub fn has_transition_matrices(&self) -> bool {
        self.delta || self.has_channel_gates
    }
}

/// What scales a vector with this sum of squares to unit length.
fn inverse_norm(squares: f32) -> f32 {
    rsqrt(squares + 1e-6)
}

fn dot<const N: usize>(a: &[f32; N], b: &[f32; N]) -> f32 {
    // Two chains halve the latency.
    let sums = (0..N / 2).fold([0.0; 2], |sums, i| [0, 1].map(|j| fma(a[2 * i + j], b[2 * i + j], sums[j])));
    sums[0] + sums[1]
}

/// The key channel that lane `lane` of a column's eight holds at `index`: four neighbours out of every 32.
fn key_channel(lane: u32, index: usize) -> u32 {
    4 * lane + (index / 4 * 32 + index % 4) as u32
}
