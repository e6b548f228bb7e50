//! A state that stays in registers for a few tokens, in f32, as the decode kernels hold it.
//!
//! A warp takes 16 columns, with no shared memory. A lane holds squares of 4 key channels by 4 columns, which are four
//! aligned accesses in either layout of the state.

use core::array::from_fn;

use super::gate::Decay;
use super::{Job, Params, dot, inverse_norm, key_channel};
use crate::arch::{Word, lane_id, load_global, store_global, stream_to_global, sync_warp};
use crate::tile::strided_sum;
use crate::{FloatType, Tensor};

/// Which part of a state a lane holds.
#[derive(Clone, Copy)]
pub(super) struct Lane {
    /// Its number among the eight lanes that share its columns.
    pub index: u32,
    /// The first of its four columns.
    pub column: u32,
    /// Whether the states lie in memory along the columns, or else along the key channels. Neighbouring lanes go the same way.
    along_columns: bool,
}

impl Lane {
    /// This lane, in a warp whose columns start at `first_column`.
    pub fn new(p: &Params, first_column: u32) -> Self {
        let along_columns =
            [p.initial_state, p.final_state].map(|states| states.strides[3] == states.dtype.size() as u64);
        let along_columns = along_columns[0] | along_columns[1];
        let (index, four) = if along_columns { (lane_id() / 4, lane_id() % 4) } else { (lane_id() % 8, lane_id() / 8) };
        Self { index, column: first_column + 4 * four, along_columns }
    }

    /// What gives the address of each of its [`Lines`] in one head's state, and whether that exists.
    #[inline(always)]
    fn lines(self, p: &Params, states: &Tensor<4>, [slot, head]: [u32; 2]) -> impl Fn(usize) -> (u64, bool) + use<> {
        let states = states.pinned();
        let first = key_channel(self.index, 0);
        let start = states.at([slot, head, first, self.column]);
        let line_stride = if self.along_columns { states.strides[2] } else { states.strides[3] };
        let channels = if self.column < p.value_dim { p.key_dim as i32 - first as i32 } else { 0 };
        move |line| {
            let further = key_channel(0, line / 4 * 4);
            (
                start + u64::from(further) * states.strides[2] + (line % 4) as u64 * line_stride,
                (further as i32) < channels,
            )
        }
    }

    /// The sum of a `share` over all the key channels.
    fn sum(self, share: f32) -> f32 {
        strided_sum(share, if self.along_columns { 4 } else { 1 })
    }

    pub fn store_output(self, p: &Params, job: &Job, token: u32, out: [f32; 4]) {
        let is_own = self.index == 0 && self.column < p.value_dim;
        p.out.store::<4>(|i| (p.out.at(job.value_at(token, self.column + i as u32)), out[i], is_own));
    }

    /// Zeroes the outputs of padding.
    pub fn clear_output(self, p: &Params, job: &Job) {
        (0..4).for_each(|i| job.clear_output(p, self.column + i, self.index, 8));
    }
}

/// A lane's share of what one token writes.
pub(super) struct Token<const E: usize> {
    pub k: [f32; E],
    pub v: [f32; 4],
    pub decay: Decay,
    pub beta: f32,
}

/// A lane's four columns of `E` key channels.
pub(super) struct LaneState<const E: usize> {
    lane: Lane,
    columns: [[f32; E]; 4],
}

/// A lane's part of a state as it lies in memory: for each square, four lines of four neighbours.
type Lines<T, const E: usize> = [[T; 4]; E];

/// A state on its way from memory.
pub(super) struct FetchedState<const E: usize> {
    lane: Lane,
    bits: Lines<u32, E>,
}

impl<const E: usize> FetchedState<E> {
    /// Starts reading the state from which a `job` starts.
    #[inline(always)]
    pub fn new(p: &Params, job: &Job, lane: Lane, slot: u32) -> Self {
        let has_state = job.has_state(p);
        let place = lane.lines(p, &p.initial_state, [slot, job.head]);
        let wanted = |line: usize| place(line).1 && has_state;
        let bits = if p.initial_state.dtype == FloatType::F32 {
            from_fn(|line| load_global(place(line).0, wanted(line)))
        } else {
            from_fn(|line| load_global::<[u32; 2]>(place(line).0, wanted(line)).to_registers())
        };
        Self { lane, bits }
    }

    /// Waits for it, and hands it to `work`. Each layout gets its own copy of that code, since the registers of a line must
    /// stay neighbours.
    #[inline(always)]
    pub fn run(self, p: &Params, mut work: impl FnMut(LaneState<E>)) {
        let states = &p.initial_state;
        let lines: Lines<f32, E> = match states.dtype {
            FloatType::F32 => self.bits.map(|line| line.map(f32::from_bits)),
            FloatType::BF16 | FloatType::F16 => {
                self.bits.map(|line| from_fn(|i| states.widen_pair(line[i / 2])[i % 2]))
            }
        };
        let state = |along_columns: bool| {
            let element = |column: usize, channel: usize| match along_columns {
                true => lines[channel][column],
                false => lines[channel / 4 * 4 + column][channel % 4],
            };
            let columns = from_fn(|column| from_fn(|channel| element(column, channel)));
            LaneState { lane: Lane { along_columns, ..self.lane }, columns }
        };
        if self.lane.along_columns { work(state(true)) } else { work(state(false)) }
    }
}

impl<const E: usize> LaneState<E> {
    /// Writes it to a `slot` of the final states, if those are wanted.
    #[inline(always)]
    pub fn store(&self, p: &Params, job: &Job, slot: u32) {
        let states = &p.final_state;
        let place = self.lane.lines(p, states, [slot, job.head]);
        let lines: Lines<f32, E> = match self.lane.along_columns {
            true => from_fn(|channel| from_fn(|column| self.columns[column][channel])),
            false => from_fn(|line| from_fn(|i| self.columns[line % 4][line / 4 * 4 + i])),
        };
        if states.dtype == FloatType::F32 {
            return (0..E)
                .for_each(|line| store_global(place(line).0, lines[line], place(line).1 && states.is_given()));
        }
        // Passing L1 speeds up these narrow stores, and not the wide ones.
        for line in 0..E {
            let [a, b, c, d] = lines[line];
            stream_to_global(place(line).0, [states.narrow_pair([a, b]), states.narrow_pair([c, d])], place(line).1);
        }
    }

    /// Applies a gate for each channel.
    #[inline(always)]
    pub fn decay_channels(&mut self, decay: impl Fn(usize) -> Decay) {
        for channel in 0..E {
            let decay = decay(channel);
            for column in 0..4 {
                let x = &mut self.columns[column][channel];
                *x = if decay.factor == 0.0 { 0.0 } else { decay.apply(*x, 0.0) };
            }
        }
    }

    /// Takes in one token.
    #[inline(always)]
    pub fn advance(&mut self, p: &Params, Token { k, v, decay, beta }: &Token<E>) {
        let k_norm = self.inverse_norm(p, k);
        let Self { lane, columns } = self;
        if decay.factor == 0.0 {
            // This keeps the branch from becoming a select for each element.
            sync_warp();
            *columns = [[0.0; E]; 4];
        }
        // Branches on the options would cost more registers than the sums that go unused.
        let recalled = columns.each_ref().map(|column| decay.factor * k_norm * lane.sum(dot(k, column)));
        for j in 0..4 {
            let written = beta * k_norm * (v[j] - if p.delta { recalled[j] } else { 0.0 });
            columns[j] = from_fn(|i| decay.apply(columns[j][i], k[i] * written));
        }
    }

    /// The outputs in the lane's columns, for its share of a query.
    #[inline(always)]
    pub fn read(&self, p: &Params, q: &[f32; E]) -> [f32; 4] {
        let factor = p.scale * self.inverse_norm(p, q);
        self.columns.each_ref().map(|column| factor * self.lane.sum(dot(q, column)))
    }

    #[inline(always)]
    fn inverse_norm(&self, p: &Params, x: &[f32; E]) -> f32 {
        let inverse = inverse_norm(self.lane.sum(dot(x, x)));
        if p.normalize { inverse } else { 1.0 }
    }
}
