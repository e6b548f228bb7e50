//! The factors that each token of a chunk brings: its decay, its beta, and the norms of its q and k.

use super::recurrence::Conditioning;
use super::{CHUNK, Chunk};
use crate::arch::{Half, exp2, fma, lane_id, warp_shuffle_idx};
use crate::linear::gate::clamped_log2;
use crate::linear::{Job, Params, inverse_norm};
use crate::tensor::Fetched;
use crate::tile::{Array, Tile, lanes_sum, prefix_sum};

/// One number for each token of a chunk.
pub type PerToken = Array<f32, { CHUNK as usize }>;

#[repr(C)]
pub struct TokenFactors {
    /// log2 γ.
    pub log_decay: PerToken,
    /// β times `k_factor`.
    pub weight: PerToken,
    /// What each row of Q is to be multiplied by: the scale, and its norm.
    pub q_factor: PerToken,
    /// What each row of K is to be multiplied by.
    pub k_factor: PerToken,
    /// `q_factor` times γ.
    pub q_decay: PerToken,
    /// `k_factor` times −γ.
    pub k_decay: PerToken,
    /// D[last, ·] times `k_factor`.
    pub carry: PerToken,
    /// In f16, what each row of the scores is to be multiplied by. `q_decay` is divided by the same.
    pub score_units: PerToken,
    pub conditioning: Conditioning,
}

/// The gates and betas of a lane's two tokens of a chunk, on their way from global memory.
pub struct Gates {
    gates: Fetched<2>,
    betas: Fetched<2>,
    exists: [bool; 2],
}

impl Gates {
    /// Starts reading those of the chunk from token `first` on.
    pub(in crate::linear) fn fetch(p: &Params, job: &Job, first: u32) -> Self {
        let tokens = [0, 1].map(|i| first + 2 * lane_id() + i);
        let exists = tokens.map(|token| token < job.span.len);
        let [gates, betas] =
            [p.gate, p.beta].map(|x| x.fetch::<2>(|i| (x.at(job.gate_at(tokens[i])), exists[i] && x.is_given())));
        Self { gates, betas, exists }
    }

    /// The log2 of the gates, and the betas. Tokens past the end neither decay the state nor add to it.
    pub fn values(&self, p: &Params) -> ([f32; 2], [f32; 2]) {
        let Self { gates, betas, exists } = self;
        let [gates, betas] = [gates, betas].map(Fetched::all);
        let logs = [0, 1].map(|i| if exists[i] { clamped_log2(gates[i], p.log_gates) } else { 0.0 });
        (logs, [0, 1].map(|i| if p.beta.is_given() { betas[i] } else { f32::from(exists[i]) }))
    }

    /// Whether the lane's first token resets the state.
    pub fn first_is_reset(&self, p: &Params) -> bool {
        self.gates.get(0) == p.reset_gate
    }
}

impl TokenFactors {
    /// One warp writes all the factors, as if q and k had unit length.
    pub fn write(&self, p: &Params, delta: bool, gates: &Gates) {
        let (logs, betas) = gates.values(p);
        self.write_values(p, delta, logs, betas);
    }

    /// The same from the [values](Gates::values) of each lane's two tokens.
    pub fn write_values(&self, p: &Params, delta: bool, logs: [f32; 2], betas: [f32; 2]) {
        let sum = prefix_sum(logs[0] + logs[1]);
        let logs = [sum - logs[1], sum];
        let last = f32::from_bits(warp_shuffle_idx(sum.to_bits(), 31));
        if delta {
            self.conditioning.judge_damping(betas, last, p.key_dim);
        }
        let own = 2 * lane_id();
        self.log_decay.set_many(own, logs);
        self.weight.set_many(own, betas);
        self.q_factor.set_many(own, [p.scale; 2]);
        self.k_factor.set_many(own, [1.0; 2]);
        self.q_decay.set_many(own, logs.map(|log| p.scale * exp2(log)));
        self.k_decay.set_many(own, logs.map(|log| -exp2(log)));
        self.carry.set_many(own, [0, 1].map(|i| betas[i] * exp2(last - logs[i])));
    }
}

impl<T: Half, const K: usize, const V: usize> Chunk<'_, T, K, V> {
    /// Multiplies the inverse norms into the factors. The caller is `thread` of 128, which take a token two by two.
    pub fn apply_norms(&self, thread: u32, has_queries: bool) {
        let (token, half) = (thread / 2, thread % 2);
        let k_norm = row_inverse_norm(self.k, token, half);
        let q_norm = if has_queries { row_inverse_norm(self.q, token, half) } else { 1.0 };
        if half == 0 {
            let TokenFactors { q_factor, q_decay, k_factor, k_decay, weight, carry, .. } = self.factors;
            let vectors = [q_factor, q_decay, k_factor, k_decay, weight, carry];
            let values = vectors.map(|vector| vector.get(token));
            (0..vectors.len()).for_each(|i| vectors[i].set(token, values[i] * if i < 2 { q_norm } else { k_norm }));
        }
    }
}

/// Two neighbouring lanes each read `half` of every panel of the row.
fn row_inverse_norm<T: Half, const K: usize>(tile: &Tile<T, 64, K>, row: u32, half: u32) -> f32 {
    let mut squares = [0.0; 2];
    for chunk in 0..K as u32 / 16 {
        let pairs = tile.chunk(row, chunk / 4 * 64 + half * 32 + chunk % 4 * 8).map(T::unpack);
        for pair in 0..4 {
            squares = [0, 1].map(|i| fma(pairs[pair][i], pairs[pair][i], squares[i]));
        }
    }
    inverse_norm(lanes_sum::<2>(squares[0] + squares[1]))
}
