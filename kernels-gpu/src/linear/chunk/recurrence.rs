//! The delta rule token by token in f32, for the chunks that 16-bit operands cannot carry.
//!
//! A beta of 2 reflects the state about the key, and damps nothing. Rounding errors then pile up in two ways: within a
//! chunk whose keys are alike, where W is a long sum of large terms that cancel, and over many chunks that forget
//! nothing. Either would make the state diverge. Such chunks are rare, so they take a slow path that is always right.

use core::f32::consts::LN_2;

use super::{CHUNK, Chunk};
use crate::FloatType;
use crate::arch::{Half, exp2, fma, lane_id, load_global, recip, warp_vote_all};
use crate::linear::{Job, Params, inverse_norm};
use crate::tile::{Acc, Array, Columns, Place, Warpgroup, lanes_sum};

/// The largest sum of squares in a row of the inverse, which is how far it amplifies the variance of rounding errors.
/// With unit keys that is at most 2 / (2 − β), so betas up to 1.8 never get here.
pub const MAX_AMPLIFICATION: f32 = 10.0;
/// The same in a backward pass, where the inverse acts twice. Betas up to 1.2 never get here.
pub const MAX_BACKWARD_AMPLIFICATION: f32 = 2.6;
/// The largest ratio of the error that a chunk adds to the state, Σβ², to the share that it takes away. With no decay
/// that is β / (2 − β), so every beta of a chunk may be 1.9.
const MAX_PERSISTENCE: f32 = 20.0;

/// Judges a warp's rows of the inverse. `squares` is the thread's share of the sums of squares of its two rows.
pub fn amplifies_little(squares: f32, limit: f32) -> bool {
    // An inverse that overflowed f16 fails the comparison too.
    warp_vote_all(lanes_sum::<4>(squares) <= 2.0 * limit)
}

/// Judges a chunk's damping, from each lane's two betas and the log2 of the whole chunk's decay.
pub fn damps_errors(betas: [f32; 2], log_decay: f32, key_dim: u32) -> bool {
    // A token takes β (2 − β) / K of the state's energy, on average over the keys' directions.
    let excess = betas.map(|beta| beta * (beta - MAX_PERSISTENCE * (2.0 - beta)));
    let decayed = -2.0 * LN_2 * key_dim as f32 * log_decay;
    lanes_sum::<32>(excess[0] + excess[1]) <= MAX_PERSISTENCE * decayed.max(0.0)
}

/// Whether the tensor cores can take a chunk: one verdict from each of the scores' four warps, and one on its gates.
#[repr(C)]
pub struct Conditioning(Array<u32, 5>);

impl Conditioning {
    const GATES: u32 = 4;

    /// Records whether a warp's rows of the inverse [amplify little](amplifies_little).
    pub fn judge_inverse(&self, squares: f32, limit: f32, warpgroup: Warpgroup) {
        self.record(warpgroup.warp, amplifies_little(squares, limit));
    }

    /// Records whether the chunk [damps errors](damps_errors).
    pub fn judge_damping(&self, betas: [f32; 2], log_decay: f32, key_dim: u32) {
        self.record(Self::GATES, damps_errors(betas, log_decay, key_dim));
    }

    fn record(&self, judge: u32, is_good: bool) {
        if lane_id() == 0 {
            self.0.set(judge, is_good.into());
        }
    }

    pub fn is_good(&self) -> bool {
        warp_vote_all(self.0.get(lane_id().min(Self::GATES)) != 0)
    }
}

impl<T: Half, const K: usize, const V: usize> Chunk<'_, T, K, V> {
    /// Takes a warp's 16 columns of the state, from `first_column` of v on, through the chunk's first `tokens`. `key` reads
    /// a token's row of k. `output` gets each token with the outputs of the thread's two columns, and `solved` with their W.
    pub fn step_through(
        &self,
        mut state: Acc<K>,
        first_column: u32,
        tokens: u32,
        has_values: bool,
        key: impl Fn(u32) -> Columns<K>,
        (output, mut solved): (Option<impl Fn(u32, [f32; 2])>, impl FnMut(u32, [f32; 2])),
    ) -> Acc<K> {
        let factors = self.factors;
        let columns = Place::rows().map(|row| first_column + row);
        let mut earlier_log_decay = 0.0;
        for token in 0..tokens.min(CHUNK) {
            let log_decay = factors.log_decay.get(token);
            let gate = exp2(log_decay - earlier_log_decay);
            earlier_log_decay = log_decay;

            let first_read = key(token);
            let recalled = project(&state, &first_read, gate * factors.k_factor.get(token));
            let values = columns.map(|column| if has_values { self.v.get(token, column) } else { 0.0 });
            let weight = factors.weight.get(token);
            let written = [0, 1].map(|half| weight * (values[half] - recalled[half]));
            solved(token, [0, 1].map(|half| values[half] - recalled[half]));
            // In f16 there may be no registers to keep the key.
            let key = if T::IS_F16 { key(token) } else { first_read };
            state = state.map(|x, at| fma(key[at], written[at.half()], gate * x));

            if let Some(output) = &output {
                output(token, project(&state, &self.q.read_row(token), factors.q_factor.get(token)));
            }
        }
        state
    }

    /// The key of a `token` of the chunk from `first` on, as the call has it.
    pub(in crate::linear) fn exact_key(&self, p: &Params, job: &Job, first: u32, token: u32) -> Columns<K> {
        match !T::IS_F16 && p.k.dtype == FloatType::F32 {
            true => unrounded_key(p, p.k.at(job.key_at(p, first + token, 0)), self.factors.k_factor.get(token)),
            false => self.k.read_row(token),
        }
    }
}

/// The `tile` with these `values` in the thread's two rows of one `column`.
pub fn with_column(tile: &Acc<64>, column: u32, values: [f32; 2]) -> Acc<64> {
    let offset = column.wrapping_sub(Place::of(0, 0).column());
    tile.map(|x, at| if at.column_offset() == offset { values[at.half()] } else { x })
}

/// The key at `address`, in f32. Rounding changes a key's length, and a reflection about a longer key diverges.
/// `k_factor` is the inverse norm of the rounded key, which the chunk's factors hold.
fn unrounded_key<const K: usize>(p: &Params, address: u64, k_factor: f32) -> Columns<K> {
    let first = Place::of(0, 0).column();
    let start = address + u64::from(4 * first);
    let channels = p.key_dim as i32 - first as i32;
    let key = Columns::from_offsets(|offset| load_global(start + u64::from(4 * offset), (offset as i32) < channels));
    let squares = (0..K / 4).map(|slot| key[Place::of(0, slot)]).fold(0.0, |sum, x| fma(x, x, sum));
    let correction = if p.normalize { inverse_norm(lanes_sum::<4>(squares)) * recip(k_factor) } else { 1.0 };
    key.map(|x| x * correction)
}

/// `factor` times the dot product of `vector` with each of the thread's two columns of the state.
pub fn project<const K: usize>(state: &Acc<K>, vector: &Columns<K>, factor: f32) -> [f32; 2] {
    let mut sums = [0.0; 2];
    state.for_each(|x, at| sums[at.half()] = fma(x, vector[at], sums[at.half()]));
    sums.map(|sum| factor * lanes_sum::<4>(sum))
}
