//! The recurrence and its adjoint token by token in f32: any type, size and finite gate.
//!
//! A block takes one head, a few columns of its state at a time, and adds up what each part of the columns gives. A warp
//! holds whole columns. The way forward leaves a checkpoint before each batch of tokens, and the way back replays a batch
//! from there, for a few tokens' states at a time.

use core::array::from_fn;

use super::{Gradients, finite_or_zero};
use crate::arch::{
    block_idx, fma, kernel, lane_id, load_global, rolled, store_global, sync_threads, sync_warp, thread_idx,
};
use crate::linear::gate::Decay;
use crate::linear::{Job, Params, dot, inverse_norm};
use crate::tile::{Array, lanes_sum};
use crate::{Block, Tensor};

const WARPS: usize = 8;
const THREADS: u32 = 32 * WARPS as u32;
/// Elements of the state that a thread holds.
const SHARE: usize = 16;
/// Key channels of all the tokens of a batch.
const STAGED: usize = 4096;
const MAX_BATCH: usize = 32;
const MAX_COLUMNS: usize = 32;
/// Tokens whose states are in registers at one time.
const HISTORY: usize = 4;

/// Parameters of [`LINEAR_BACKWARD_GENERAL`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct GeneralBackwardParams {
    /// The call.
    pub op: Params,
    /// Those of q and k are in f32.
    pub gradients: Gradients,
    /// `[B, S / batch, H, K × columns]` in f32: the state before each batch but a sequence's first.
    pub checkpoints: Tensor<4>,
    /// `[B, S, H, 1 + gates]` in f32, if there are several parts: the sums so far for beta, and for the gates.
    pub sums: Tensor<4>,
}

/// Settings of [`LINEAR_BACKWARD_GENERAL`].
pub struct GeneralBackwardSettings {
    /// The largest K.
    pub key_dim: usize,
}

impl GeneralBackwardSettings {
    /// Tokens in a batch.
    pub const fn batch(&self) -> usize {
        STAGED / self.key_dim
    }

    /// Columns of the state in a part.
    pub const fn columns(&self) -> usize {
        THREADS as usize * SHARE / self.key_dim
    }
}

kernel! {
    /// A block for each sequence and head.
    pub static LINEAR_BACKWARD_GENERAL: General<(), GeneralBackwardParams> = |S: GeneralBackwardSettings|
        backward::<{ S.key_dim }, { S.key_dim / 32 }, { S.columns() / WARPS }>;
    LINEAR_BACKWARD_GENERAL_128 { key_dim: 128 }
    LINEAR_BACKWARD_GENERAL_256 { key_dim: 256 }
}

type PerChannel = Array<f32, STAGED>;
type PerColumn = Array<f32, { MAX_BATCH * MAX_COLUMNS }>;

#[repr(C)]
struct Shared<const K: usize> {
    q: PerChannel,
    k: PerChannel,
    /// The decays, in both forms.
    factors: PerChannel,
    changes: PerChannel,
    /// v, and after the batch's first replay what the state failed to predict of it.
    errors: PerColumn,
    /// Times the scale.
    grad_out: PerColumn,
    /// Beta, and the inverse norms of q and of k.
    scalars: Array<f32, { MAX_BATCH * 4 }>,
    /// Each warp's share of one token's gradients of q, of k, and of the gates.
    shares: [[Array<f32, K>; WARPS]; 3],
    /// The same for beta, and for a gate that all channels share.
    scalar_shares: Array<f32, { 2 * WARPS }>,
}

// SAFETY: it holds only shared cells.
unsafe impl<const K: usize> Block for Shared<K> {
    const THREADS: u32 = THREADS;
}

/// A thread's `E` key channels of its warp's `C` columns.
type State<const E: usize, const C: usize> = [[f32; E]; C];

/// A state with what its roundings have lost, so that a slow decay does not drift.
struct Compensated<const E: usize, const C: usize> {
    value: State<E, C>,
    lost: State<E, C>,
}

impl<const E: usize, const C: usize> Compensated<E, C> {
    fn new(value: State<E, C>) -> Self {
        Self { value, lost: [[0.0; E]; C] }
    }

    fn decay_and_add(&mut self, decays: &[Decay; E], added: impl Fn(usize, usize) -> f32) {
        for c in 0..C {
            for e in 0..E {
                [self.value[c][e], self.lost[c][e]] =
                    decays[e].compensated([self.value[c][e], self.lost[c][e]], added(c, e));
            }
        }
    }
}

fn channel(index: usize) -> u32 {
    4 * lane_id() + (index / 4 * 128 + index % 4) as u32
}

/// One part of the columns of one head.
struct Part<'a, const K: usize, const E: usize, const C: usize> {
    params: &'a GeneralBackwardParams,
    shared: &'a Shared<K>,
    job: Job,
    first_column: u32,
}

/// What a staged token does to the state.
struct Token<const E: usize, const C: usize> {
    k: [f32; E],
    decays: [Decay; E],
    beta: f32,
    errors: [f32; C],
}

impl<const E: usize, const C: usize> Token<E, C> {
    /// Turns the values that it was staged with into errors.
    fn subtract_predictions(&mut self, state: &State<E, C>) {
        let k = from_fn(|e| self.k[e] * self.decays[e].factor);
        self.errors = from_fn(|c| self.errors[c] - lanes_sum::<32>(dot(&k, &state[c])));
    }

    fn written(&self, c: usize, e: usize) -> f32 {
        self.k[e] * (self.beta * self.errors[c])
    }

    fn apply(&self, state: &State<E, C>) -> State<E, C> {
        from_fn(|c| from_fn(|e| self.decays[e].apply(state[c][e], self.written(c, e))))
    }
}

impl<const K: usize, const E: usize, const C: usize> Part<'_, K, E, C> {
    const BATCH: u32 = (STAGED / K) as u32;
    const COLUMNS: u32 = (WARPS * C) as u32;

    /// The first of the warp's columns among the part's.
    fn own_column() -> u32 {
        thread_idx() / 32 * C as u32
    }

    fn channels(staged: &PerChannel, row: u32) -> [f32; E] {
        let fours: [[f32; 4]; 2] = from_fn(|four| staged.get_many(row * K as u32 + channel(4 * four % E)));
        from_fn(|e| fours[e / 4][e % 4])
    }

    fn set_channels<const LEN: usize>(staged: &Array<f32, LEN>, row: u32, x: [f32; E]) {
        (0..E / 4)
            .for_each(|four| staged.set_many::<4>(row * K as u32 + channel(4 * four), from_fn(|i| x[4 * four + i])));
    }

    fn columns(staged: &PerColumn, row: u32) -> [f32; C] {
        staged.get_many(row * Self::COLUMNS + Self::own_column())
    }

    /// The gates of a token's channels, if it `exists`.
    fn gates(&self, token: u32, exists: bool) -> [f32; E] {
        let p = &self.params.op;
        let own = |e| if p.has_channel_gates { channel(e) } else { 0 };
        p.gate.fetch(|e| (self.job.channel_gate(p, token, own(e)), exists && own(e) < p.key_dim)).all()
    }

    /// Brings the batch from token `first` on into shared memory, a token a warp, and returns its length.
    fn stage(&self, first: u32) -> u32 {
        let Self { params: GeneralBackwardParams { op: p, gradients, .. }, shared, job, .. } = self;
        let len = (job.span.len - first).min(Self::BATCH);
        sync_threads(THREADS);
        for row in (thread_idx() / 32..len).step_by(WARPS) {
            let token = first + row;
            let keys =
                |x: &Tensor<4>| x.fetch::<E>(|e| (x.at(job.key_at(p, token, channel(e))), channel(e) < p.key_dim));
            let (q, k) = (keys(&p.q), keys(&p.k));
            let column = self.first_column + lane_id();
            let values = |x: &Tensor<4>| x.float(job.value_at(token, column), column < p.value_dim);
            let (v, grad_out) = (values(&p.v), values(&gradients.out));
            let beta = if p.beta.is_given() { p.beta.float(job.gate_at(token), true) } else { 1.0 };
            let decays = self.gates(token, true).map(|gate| Decay::from_gate(gate, p.log_gates));

            let normalize = |x: [f32; E], staged: &PerChannel| {
                let norm = if p.normalize { inverse_norm(lanes_sum::<32>(dot(&x, &x))) } else { 1.0 };
                Self::set_channels(staged, row, x.map(|x| x * norm));
                norm
            };
            let norms = [normalize(q.all(), &shared.q), normalize(k.all(), &shared.k)];
            Self::set_channels(&shared.factors, row, decays.map(|decay| decay.factor));
            Self::set_channels(&shared.changes, row, decays.map(|decay| decay.change));
            if lane_id() < Self::COLUMNS {
                shared.errors.set(row * Self::COLUMNS + lane_id(), v);
                shared.grad_out.set(row * Self::COLUMNS + lane_id(), p.scale * grad_out);
            }
            if lane_id() == 0 {
                shared.scalars.set_many(4 * row, [beta, norms[0], norms[1], 0.0]);
            }
        }
        sync_threads(THREADS);
        len
    }

    fn token(&self, row: u32) -> Token<E, C> {
        let shared = self.shared;
        let (factors, changes) = (Self::channels(&shared.factors, row), Self::channels(&shared.changes, row));
        Token {
            k: Self::channels(&shared.k, row),
            decays: from_fn(|e| Decay { factor: factors[e], change: changes[e] }),
            beta: shared.scalars.get(4 * row),
            errors: Self::columns(&shared.errors, row),
        }
    }

    /// The address of one of the thread's elements in `states`, and whether it exists.
    fn state_at(&self, states: &Tensor<4>, index: usize) -> (u64, bool) {
        let p = &self.params.op;
        let (channel, column) = (channel(index % E), self.first_column + Self::own_column() + (index / E) as u32);
        let exists = states.is_given() && channel < p.key_dim && column < p.value_dim;
        (states.at([self.job.sequence, self.job.head, channel, column]), exists)
    }

    fn load_state(&self, states: &Tensor<4>) -> State<E, C> {
        let all = states.fetch::<SHARE>(|index| self.state_at(states, index)).all();
        from_fn(|c| from_fn(|e| all[c * E + e]))
    }

    fn initial_state(&self) -> State<E, C> {
        let p = &self.params.op;
        let state = self.load_state(&if self.job.has_state(p) { p.initial_state } else { Tensor::absent() });
        let gates = self.gates(0, self.job.span.len > 0);
        state.map(|column| from_fn(|e| if gates[e] == p.reset_gate { finite_or_zero(column[e]) } else { column[e] }))
    }

    /// The address of one of the thread's elements in the checkpoint before token `first`, and whether it exists.
    fn checkpoint_at(&self, first: u32, c: usize, e: usize) -> (u64, bool) {
        let GeneralBackwardParams { op: p, checkpoints, .. } = self.params;
        let (span, column) = (self.job.span, Self::own_column() + c as u32);
        let index = [span.row, (span.start + first) / Self::BATCH - 1, self.job.head, column * p.key_dim + channel(e)];
        (checkpoints.at(index), channel(e) < p.key_dim && self.first_column + column < p.value_dim)
    }

    fn leave_checkpoints(&self) {
        let mut state = Compensated::new(self.initial_state());
        for end in (Self::BATCH..self.job.span.len).step_by(Self::BATCH as usize) {
            for row in 0..self.stage(end - Self::BATCH) {
                let mut token = self.token(row);
                if self.params.op.delta {
                    token.subtract_predictions(&state.value);
                }
                state.decay_and_add(&token.decays, |c, e| token.written(c, e));
            }
            for index in 0..SHARE {
                let (address, exists) = self.checkpoint_at(end, index / E, index % E);
                store_global(address, state.value[index / E][index % E], exists);
            }
        }
    }

    fn checkpoint(&self, first: u32) -> State<E, C> {
        if first == 0 {
            return self.initial_state();
        }
        from_fn(|c| from_fn(|e| load_global(self.checkpoint_at(first, c, e).0, self.checkpoint_at(first, c, e).1)))
    }

    /// Replaces the staged values by their errors, so that later replays need no sums over the channels.
    fn find_errors(&self, mut state: State<E, C>, len: u32) {
        for row in 0..len {
            let mut token = self.token(row);
            token.subtract_predictions(&state);
            state = token.apply(&state);
            sync_warp();
            if lane_id() == 0 {
                self.shared.errors.set_many(row * Self::COLUMNS + Self::own_column(), token.errors);
            }
        }
        sync_warp();
    }

    fn go_back(&self) {
        let GeneralBackwardParams { op: p, gradients, .. } = self.params;
        let mut grad_state = Compensated::new(self.load_state(&gradients.final_state));
        for first in (0..self.job.span.len.div_ceil(Self::BATCH)).rev().map(|batch| batch * Self::BATCH) {
            let checkpoint = self.checkpoint(first);
            let len = self.stage(first);
            if p.delta {
                self.find_errors(checkpoint, len);
            }
            let mut end = len;
            while end > 0 {
                // The states before the last few tokens, the latest first.
                let mut history = [(0..end.saturating_sub(HISTORY as u32))
                    .fold(checkpoint, |state, row| self.token(row).apply(&state));
                    HISTORY];
                for row in end.saturating_sub(HISTORY as u32)..end - 1 {
                    history =
                        from_fn(|age| if age == 0 { self.token(row).apply(&history[0]) } else { history[age - 1] });
                }
                for _ in rolled(end.min(HISTORY as u32)) {
                    end -= 1;
                    self.step_back(&mut grad_state, &history[0], first, end);
                    history = from_fn(|age| history[(age + 1) % HISTORY]);
                }
            }
        }
        let has_state = self.job.has_state(p);
        gradients.initial_state.store::<SHARE>(|index| {
            let (address, exists) = self.state_at(&gradients.initial_state, index);
            (address, if has_state { grad_state.value[index / E][index % E] } else { 0.0 }, exists)
        });
    }

    /// Takes the state's gradient back over the staged token `row`, which met the state `before`.
    fn step_back(&self, grad_state: &mut Compensated<E, C>, before: &State<E, C>, first: u32, row: u32) {
        let Self { params: GeneralBackwardParams { op: p, .. }, shared, job, .. } = self;
        let earlier = self.earlier_sums(first + row);
        let token = self.token(row);
        let (q, grad_out) = (Self::channels(&shared.q, row), Self::columns(&shared.grad_out, row));
        let after = token.apply(before);
        let grad_after: State<E, C> = from_fn(|c| from_fn(|e| fma(q[e], grad_out[c], grad_state.value[c][e])));
        let grad_written = grad_after.map(|column| lanes_sum::<32>(dot(&token.k, &column)));
        let grad_v = grad_written.map(|x| token.beta * x);
        let grad_predicted = grad_v.map(|x| if p.delta { -x } else { 0.0 });

        let over_columns = |term: &dyn Fn(usize, usize) -> f32| from_fn(|e| (0..C).map(|c| term(c, e)).sum());
        let grad_q: [f32; E] = over_columns(&|c, e| after[c][e] * grad_out[c]);
        let grad_k = over_columns(&|c, e| {
            fma(
                grad_after[c][e],
                token.beta * token.errors[c],
                token.decays[e].factor * before[c][e] * grad_predicted[c],
            )
        });
        let grad_gates = over_columns(&|c, e| {
            let grad_factor = fma(token.k[e], grad_predicted[c], grad_after[c][e]) * before[c][e];
            if p.log_gates { grad_factor * token.decays[e].factor } else { grad_factor }
        });
        grad_state.decay_and_add(&token.decays, |c, e| {
            token.decays[e].factor * fma(token.k[e], grad_predicted[c], q[e] * grad_out[c])
        });

        let column = self.first_column + Self::own_column();
        p.out.store::<C>(|c| {
            let column = column + c as u32;
            (p.out.at(job.value_at(first + row, column)), grad_v[c], lane_id() == 0 && column < p.value_dim)
        });
        let scalars = [dot(&grad_written, &token.errors), lanes_sum::<32>(grad_gates.iter().sum())];
        let warp = thread_idx() as usize / 32 % WARPS;
        sync_threads(THREADS);
        Self::set_channels(&shared.shares[0][warp], 0, grad_q);
        Self::set_channels(&shared.shares[1][warp], 0, grad_k);
        Self::set_channels(&shared.shares[2][warp], 0, grad_gates);
        if lane_id() == 0 {
            shared.scalar_shares.set_many(2 * warp as u32, scalars);
        }
        sync_threads(THREADS);
        if thread_idx() < p.key_dim {
            self.add_shares(earlier, first, row);
        }
    }

    /// The places of the sums for q, k, the gate and beta in the channel of the thread's number, and whether they exist.
    fn sum_places(&self, token: u32) -> [(u64, bool); 4] {
        let GeneralBackwardParams { op: p, gradients, sums, .. } = self.params;
        let channel = thread_idx();
        let at = |channel| self.job.value_at(token, channel);
        [
            (gradients.q.at(at(channel)), channel < p.key_dim),
            (gradients.k.at(at(channel)), channel < p.key_dim),
            (sums.at(at(1 + channel)), channel < if p.has_channel_gates { p.key_dim } else { 1 }),
            (sums.at(at(0)), channel == 0),
        ]
    }

    /// What the earlier parts have left there.
    fn earlier_sums(&self, token: u32) -> [f32; 4] {
        self.sum_places(token).map(|(address, exists)| load_global(address, exists && self.first_column > 0))
    }

    fn add_shares(&self, earlier: [f32; 4], first: u32, row: u32) {
        let Self { params: GeneralBackwardParams { op: p, gradients, .. }, shared, job, .. } = self;
        let channel = thread_idx();
        let of_channel = |which: usize| (0..WARPS).map(|warp| shared.shares[which][warp].get(channel)).sum::<f32>();
        let scalar = |which: u32| (0..WARPS as u32).map(|warp| shared.scalar_shares.get(2 * warp + which)).sum::<f32>();
        let [_, q_norm, k_norm, _]: [f32; 4] = shared.scalars.get_many(4 * row);
        let gate = if p.has_channel_gates { of_channel(2) } else { scalar(1) };
        let own = [q_norm * of_channel(0), k_norm * of_channel(1), gate, scalar(0)];
        let sums: [f32; 4] = from_fn(|which| earlier[which] + own[which]);

        let places = self.sum_places(first + row);
        let is_last = self.first_column + Self::COLUMNS >= p.value_dim;
        (0..4).for_each(|which| store_global(places[which].0, sums[which], places[which].1 && (which < 2 || !is_last)));
        if is_last {
            let at = job.gate_at(first + row);
            gradients.gate.store::<1>(|_| (gradients.gate_channel(at, channel), sums[2], places[2].1));
            gradients.beta.store::<1>(|_| (gradients.beta.at(at), sums[3], places[3].1 && gradients.beta.is_given()));
        }
    }
}

fn backward<const K: usize, const E: usize, const C: usize>(
    _: &(),
    params: &GeneralBackwardParams,
    shared: &Shared<K>,
) {
    let p = &params.op;
    let job = p.job(block_idx() / p.heads, block_idx() % p.heads);
    if job.slot.is_none() {
        return params.gradients.clear(p, &job, THREADS);
    }
    for first_column in (0..p.value_dim).step_by(WARPS * C) {
        let part = Part::<K, E, C> { params, shared, job, first_column };
        part.leave_checkpoints();
        part.go_back();
    }
}
