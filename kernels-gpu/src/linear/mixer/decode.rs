//! The whole mixer in one launch, for a few tokens a sequence.
//!
//! The heads of a group share their q and k, whose history is updated in place. So on Hopper one cluster takes the whole
//! group. Elsewhere one block does, in rounds of as many heads as its warps hold. Besides its part of a state, a thread has
//! channels to convolve, and some have an output to normalize or a head's gates to find. A lone step is bound by latency, so
//! all of its loads start before any is used.

use core::array::from_fn;

use super::{Convolution, MAX_TAPS, MixerParams, convolved};
use crate::Block;
use crate::arch::{block_idx, kernel, lane_id, sync_cluster, sync_threads, thread_idx};
use crate::linear::gate::Decay;
use crate::linear::lane_state::{FetchedState, Lane, Token};
use crate::linear::{Job, dot, key_channel};
use crate::tile::{Array, lanes_sum};

/// The largest K.
pub const MIXER_DECODE_KEY_DIM: usize = 128;

const KEYS: u32 = MIXER_DECODE_KEY_DIM as u32;
/// Key channels that a lane holds.
const E: usize = MIXER_DECODE_KEY_DIM / 8;
/// The columns of a warp.
pub const MIXER_DECODE_WARP_COLUMNS: u32 = 16;
const WARP_COLUMNS: u32 = MIXER_DECODE_WARP_COLUMNS;
const MOST_WARPS: usize = 16;
const MOST_COLUMNS: usize = MOST_WARPS * WARP_COLUMNS as usize;

/// Parameters of [`MIXER_DECODE`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct MixerDecodeParams {
    /// The call.
    pub mixer: MixerParams,
    /// Blocks in a cluster. If there are several, each takes one round.
    pub cluster_size: u32,
}

/// Settings of [`MIXER_DECODE`].
pub struct MixerDecodeSettings {
    /// The columns that a block holds at a time: the largest V.
    pub columns: usize,
    /// Whether it takes only one token a sequence, in one round a block. It then has no loops, whose spills slow every path.
    pub single_step: bool,
}

kernel! {
    /// A cluster for each sequence and key head. Sizes and states are as for `LINEAR_DECODE`, and the rule's output is the
    /// mixer's.
    pub static MIXER_DECODE: General<(), MixerDecodeParams> =
        |S: MixerDecodeSettings| decode::<{ S.columns as u32 }, { MOST_COLUMNS / S.columns }, { S.single_step }>;
    MIXER_DECODE_128_STEP { columns: 128, single_step: true }
    MIXER_DECODE_128 { columns: 128, single_step: false }
    MIXER_DECODE_256_STEP { columns: 256, single_step: true }
    MIXER_DECODE_256 { columns: 256, single_step: false }
}

#[repr(C)]
struct Shared<const COLUMNS: u32> {
    /// One token's v in the block's columns, and then its q and k.
    channels: Array<f32, { MOST_COLUMNS + 2 * MIXER_DECODE_KEY_DIM }>,
    /// For each warp, its head's decay and beta.
    gates: Array<[f32; 4], MOST_WARPS>,
    /// The rule's outputs.
    outputs: Array<f32, MOST_COLUMNS>,
    /// Each warp's sum of their squares.
    squares: Array<f32, MOST_WARPS>,
}

// SAFETY: it holds only shared cells.
unsafe impl<const COLUMNS: u32> Block for Shared<COLUMNS> {
    const THREADS: u32 = 32 * COLUMNS / WARP_COLUMNS;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = MOST_COLUMNS as u32 / COLUMNS;
}

/// The heads that the block holds at one time. Each takes a power of two of its columns.
#[derive(Clone, Copy)]
struct Round {
    /// The sequence, with the first of those heads.
    job: Job,
    key_head: u32,
    /// The group's heads from that one on.
    heads: u32,
    log2_width: u32,
    /// Whether it is the group's last, which alone may replace the history of q and k.
    is_last: bool,
    /// Whether the group's other rounds run in other blocks.
    is_in_cluster: bool,
}

impl Round {
    /// The head and the value channel of one of the block's columns. The channel is past V if there is no such head.
    fn locate(&self, column: u32) -> (Job, u32) {
        let (index, channel) = (column >> self.log2_width, column % (1 << self.log2_width));
        (
            Job { head: self.job.head + index, ..self.job },
            if index < self.heads { channel } else { MOST_COLUMNS as u32 },
        )
    }

    /// The channel of qkv at this `index` of [`Shared::channels`], in a block of so many `columns`. It is past C if there is
    /// none.
    fn channel(&self, params: &MixerParams, columns: u32, index: u32) -> u32 {
        let p = &params.rule;
        let key_channels = (params.channels - p.heads * p.value_dim) / 2;
        let (first, own, len) = match index.checked_sub(columns) {
            Some(index) if index >= 2 * KEYS => (0, 0, 0),
            Some(index) => (index / KEYS * key_channels + self.key_head * p.key_dim, index % KEYS, p.key_dim),
            None => {
                let (job, channel) = self.locate(index);
                (2 * key_channels + job.head * p.value_dim, channel, p.value_dim)
            }
        };
        if own < len { first + own } else { u32::MAX }
    }
}

/// A thread convolves so many `TURNS` of channels.
fn decode<const COLUMNS: u32, const TURNS: usize, const SINGLE_STEP: bool>(
    _: &(),
    &MixerDecodeParams { mixer: ref params, cluster_size }: &MixerDecodeParams,
    shared: &Shared<COLUMNS>,
) {
    let p = &params.rule;
    let key_heads = (p.heads / p.group.max(1)).max(1);
    let (cluster, rank) = (block_idx() / cluster_size.max(1), block_idx() % cluster_size.max(1));
    let key_head = cluster % key_heads;
    let log2_width = p.value_dim.max(WARP_COLUMNS).next_power_of_two().trailing_zeros();
    let at_once = COLUMNS >> log2_width;
    let job = p.job(cluster / key_heads, key_head * p.group + rank * at_once);
    let heads = p.group - rank * at_once;
    let is_in_cluster = cluster_size > 1;
    let mut round = Round { job, key_head, heads, log2_width, is_last: heads <= at_once, is_in_cluster };
    // The usual step gets a copy with no loops. Out of those, the compiler hoists more than the registers hold.
    if SINGLE_STEP || job.span.len == 1 && (round.is_last || is_in_cluster) {
        round.job.span.len = 1;
        return shared.run::<TURNS>(|| *params, &round);
    }
    loop {
        shared.run::<TURNS>(|| params.pinned(), &round);
        if round.is_last || is_in_cluster {
            break;
        }
        round.job.head += at_once;
        round.heads -= at_once;
        round.is_last = round.heads <= at_once;
    }
}

impl<const COLUMNS: u32> Shared<COLUMNS> {
    /// Takes a `round`'s heads through all the tokens. Each of its steps asks for the parameters anew.
    #[inline(always)]
    fn run<const TURNS: usize>(&self, fresh_params: impl Fn() -> MixerParams, round: &Round) {
        let params = &fresh_params();
        let p = &params.rule;
        let warp_column = thread_idx() / 32 * WARP_COLUMNS;
        let (job, first_column) = round.locate(warp_column);
        let lane = Lane::new(p, first_column);
        let own_column = warp_column + lane.column % WARP_COLUMNS;
        let Some(slot) = job.slot else { return lane.clear_output(p, &job) };
        let convolution = Convolution::new(params, &round.job, slot);
        let prepare =
            |token| self.prepare::<TURNS>(&Convolution { params: &fresh_params(), ..convolution }, round, token);

        let fetched = FetchedState::<E>::new(p, &job, lane, slot);
        let mut output_factors = prepare(0);
        fetched.run(p, |mut state| {
            for token in 0.. {
                if token < job.span.len {
                    state.advance(p, &self.read_token(lane, own_column));
                    self.set_outputs(lane, own_column, state.read(p, &self.read_key_channels(lane, COLUMNS)));
                }
                let is_last = token + 1 >= job.span.len;
                if is_last {
                    state.store(p, &job, slot);
                }
                sync_threads(Self::THREADS);
                if token < job.span.len {
                    self.store_normed(&fresh_params(), round, token, output_factors);
                }
                if is_last {
                    break;
                }
                output_factors = prepare(token + 1);
            }
        });
    }

    /// Fills `channels` and `gates` for a `token`, and returns the norm's weight and z in the thread's column. All the block's
    /// threads call this.
    #[inline(always)]
    fn prepare<const TURNS: usize>(&self, convolution: &Convolution, round: &Round, token: u32) -> [f32; 2] {
        let params = convolution.params;
        let p = &params.rule;
        let tokens = round.job.span.len;
        let indices: [u32; TURNS] = from_fn(|turn| turn as u32 * Self::THREADS + thread_idx());
        let channels = indices.map(|index| round.channel(params, COLUMNS, index));
        let taps = channels.map(|channel| convolution.fetch_taps(channel));
        // An empty sequence still has to clear a history that it does not have.
        let inputs = channels.map(|channel| convolution.fetch_before::<MAX_TAPS>(channel, tokens.min(token + 1)));

        let (job, channel) = round.locate(thread_idx());
        let has_output = thread_idx() < COLUMNS && channel < p.value_dim && token < tokens;
        let norm = &params.norm;
        let weight = norm.weight.fetch::<1>(|_| (norm.weight.at([channel]), has_output));
        let z = norm.z.fetch::<1>(|_| (norm.z.at(job.value_at(token, channel)), has_output));
        // The last warp, which has no outputs, finds each warp's gates.
        let gates = (thread_idx() >= Self::THREADS - 32).then(|| {
            let (job, channel) = round.locate(lane_id() * WARP_COLUMNS);
            params.fetch_gates(job.gate_at(token), channel < MOST_COLUMNS as u32 && token < tokens)
        });

        let inputs = inputs.map(|wait| wait());
        for turn in 0..TURNS {
            if indices[turn] < COLUMNS + 2 * KEYS {
                self.channels.set(indices[turn], convolved(taps[turn](), inputs[turn]));
            }
        }
        if let Some([gate, beta]) = gates.map(|wait| wait()).filter(|_| lane_id() < Self::THREADS / 32) {
            let Decay { factor, change } = Decay::from_gate(gate, true);
            self.gates.set(lane_id(), [factor, change, beta, 0.0]);
        }
        sync_threads(Self::THREADS);
        if token + 1 >= tokens {
            // Every thread has used what it read of the history.
            if round.is_in_cluster {
                sync_cluster();
            }
            for turn in 0..TURNS {
                let [_, newer @ ..] = inputs[turn];
                convolution.store_history(
                    if round.is_last || indices[turn] < COLUMNS { channels[turn] } else { u32::MAX },
                    newer,
                );
            }
        }
        [weight.get(0), z.get(0)]
    }

    /// The lane's four values start at the block's `column`.
    #[inline(always)]
    fn read_token(&self, lane: Lane, column: u32) -> Token<E> {
        let [factor, change, beta, _] = self.gates.get(thread_idx() / 32);
        let k = self.read_key_channels(lane, COLUMNS + KEYS);
        Token { k, v: self.channels.get_many(column), decay: Decay { factor, change }, beta }
    }

    /// The lane's share of q or of k, which starts at this index of `channels`.
    #[inline(always)]
    fn read_key_channels(&self, lane: Lane, first: u32) -> [f32; E] {
        let fours: [[f32; 4]; E / 4] =
            from_fn(|four| self.channels.get_many(first + key_channel(lane.index, 4 * four)));
        from_fn(|i| fours[i / 4][i % 4])
    }

    #[inline(always)]
    fn set_outputs(&self, lane: Lane, column: u32, out: [f32; 4]) {
        // Eight lanes hold each column.
        let in_warp = lanes_sum::<32>(dot(&out, &out)) / 8.0;
        if lane.index == 0 {
            self.outputs.set_many(column, out);
        }
        if lane_id() == 0 {
            self.squares.set(thread_idx() / 32, in_warp);
        }
    }

    /// The first threads each store the gated norm of one output.
    #[inline(always)]
    fn store_normed(&self, params: &MixerParams, round: &Round, token: u32, [weight, z]: [f32; 2]) {
        let p = &params.rule;
        if thread_idx() < COLUMNS {
            // Sixteen lanes share a head, and each brings one of the block's warps.
            let warp = lane_id() % MOST_WARPS as u32;
            let is_own = (warp * WARP_COLUMNS) >> round.log2_width == thread_idx() >> round.log2_width;
            let squares = lanes_sum::<{ MOST_WARPS as u32 }>(if is_own { self.squares.get(warp) } else { 0.0 });
            let [normed] = params.norm.apply(p, [self.outputs.get(thread_idx())], squares, [weight], [z]);
            let (job, channel) = round.locate(thread_idx());
            p.out.store::<1>(|_| (p.out.at(job.value_at(token, channel)), normed, channel < p.value_dim));
        }
    }
}
