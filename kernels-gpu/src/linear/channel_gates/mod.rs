//! Prefill with a gate for each key channel (GLA, KDA), on `mma.sync`, in steps of 16 tokens.
//!
//! The decay no longer factors out of Q Kᵀ, so it goes into the operands. Let γ be each channel's decay from the step's
//! start to each token, and A[t, s] = Σ kₜ kₛ γₜ / γₛ over the channels, with P the same for qₜ:
//!
//! ```text
//! W   = V                                          additive
//! W   = (I + strict(A β))⁻¹ (V − (γ ∘ K) S)        delta
//! out = (γ ∘ Q) S + P β W
//! S   = γ_last ∘ S + (γ_last / γ ∘ K)ᵀ β W
//! ```
//!
//! The block is warp-specialized. Each [`producer`] warp prepares all that one step needs and that does not depend on the
//! state, and they take turns. The [`state`] warps carry 16 columns of the state each.

mod decayed;
mod inputs;
mod producer;
mod state;

use self::decayed::Runs;
use super::ChunkedParams;
use super::chunk::part::{Part, StashedPart};
use super::chunk::{StashedWork, Work};
use crate::Block;
use crate::arch::{Bf16, kernel, lane_id, sync_barrier_unaligned, thread_idx, warp_shuffle_idx};
use crate::tile::{Acc, Array, Frag, Tile};

/// Tokens in a step.
const STEP: u32 = 16;
/// Stages of v, whose loads run so many steps ahead, less one.
const VALUE_STAGES: usize = 3;

/// Parameters of [`LINEAR_CHANNEL_GATES`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ChannelGatesParams {
    /// The call. q, k, v and out are in bf16 or f32.
    pub chunked: ChunkedParams,
    /// Whether the launch writes the outputs. Otherwise it summarizes segments.
    pub has_output: bool,
    /// Whether the rows of q, k and the gates are made of whole, aligned runs of four elements.
    pub has_aligned_fours: bool,
    /// Whether the rows of v and out are made of whole, aligned runs of 16 bytes.
    pub has_aligned_values: bool,
}

/// Settings of [`LINEAR_CHANNEL_GATES`].
pub struct ChannelGatesSettings {
    /// The largest K.
    pub key_dim: usize,
    /// The columns of the state that a block takes.
    pub columns: usize,
    /// Stages: one for each producer warp, and the one that the state warps read.
    pub stages: usize,
}

kernel! {
    /// A block for each segment, head and `columns` columns.
    pub static LINEAR_CHANNEL_GATES: Ampere<(), ChannelGatesParams> =
        |S: ChannelGatesSettings| channel_gates::<{ S.key_dim }, { S.columns }, { S.stages }>;
    LINEAR_CHANNEL_GATES_128 { key_dim: 128, columns: 128, stages: 5 }
    LINEAR_CHANNEL_GATES_256 { key_dim: 256, columns: 64, stages: 3 }
}

type PerToken = Array<f32, { STEP as usize }>;

/// A matrix of 16 × 16, as each lane's fragment.
#[repr(C)]
struct Square(Array<[u32; 4], 32>);

impl Square {
    fn get(&self) -> Frag<Bf16, 16> {
        Frag::from_squares(|_| self.0.get(lane_id()))
    }

    fn set(&self, matrix: &Acc<16>) {
        self.0.set(lane_id(), matrix.narrow::<Bf16>().square(0));
    }
}

/// One step's operands. The norms of q and k stay out of the tiles, and are in the factors.
#[repr(C)]
struct Stage<const K: usize> {
    /// γ ∘ Q.
    queries: Tile<Bf16, 16, K>,
    /// γ ∘ K.
    recalling: Tile<Bf16, 16, K>,
    /// γ_last / γ ∘ K.
    writing: Tile<Bf16, 16, K>,
    /// γ_last.
    decay: Array<f32, K>,
    /// P β.
    scores: Square,
    /// (I + strict(A β))⁻¹.
    inverse: Square,
    /// The scale, and the inverse norm of q.
    q_factor: PerToken,
    /// The inverse norm of k.
    k_factor: PerToken,
    /// β times `k_factor`.
    weight: PerToken,
    /// Whether 16-bit operands can carry the step.
    is_well_conditioned: Array<u32, 1>,
}

#[repr(C)]
struct Shared<const K: usize, const V: usize, const STAGES: usize> {
    stages: [Stage<K>; STAGES],
    /// Each state warp loads its own columns, and then stages its outputs there.
    values: [Tile<Bf16, 16, V>; VALUE_STAGES],
    runs: Runs,
    work: StashedWork,
    v: StashedPart,
    out: StashedPart,
}

// SAFETY: it holds only shared cells.
unsafe impl<const K: usize, const V: usize, const STAGES: usize> Block for Shared<K, V, STAGES> {
    const THREADS: u32 = 32 * (Self::STATE_WARPS + Self::PRODUCERS);
    const DEFERS_GRID_DEPENDENCY_WAIT: bool = true;
}

impl<const K: usize, const V: usize, const STAGES: usize> Shared<K, V, STAGES> {
    const STATE_WARPS: u32 = V as u32 / 16;
    const PRODUCERS: u32 = STAGES as u32 - 1;

    /// The segment's steps. The shuffle tells `ptxas` that the loops over them are uniform.
    fn steps(&self) -> u32 {
        warp_shuffle_idx(self.work.get().segment.job.span.len, 0).div_ceil(STEP)
    }

    fn stage(&self, step: u32) -> &Stage<K> {
        &self.stages[step as usize % STAGES]
    }

    /// The one barrier of a `step`. There its producer hands its stage to the state warps, and gets the stage of the step
    /// before for its own next one.
    fn hand_over(step: u32) {
        sync_barrier_unaligned(1 + step % Self::PRODUCERS, 32 * (Self::STATE_WARPS + 1));
    }
}

fn channel_gates<const K: usize, const V: usize, const STAGES: usize>(
    _: &(),
    params: &ChannelGatesParams,
    shared: &Shared<K, V, STAGES>,
) {
    let p = &params.chunked.op;
    let threads = Shared::<K, V, STAGES>::THREADS;
    let state_warps = Shared::<K, V, STAGES>::STATE_WARPS;
    let Some(work) = Work::start::<V>(&params.chunked, true, params.has_output, 32 * state_warps) else { return };
    if thread_idx() < 32 {
        shared.runs.init();
    }
    shared.work.set(work, threads);
    shared.v.set(Part::of_values(p, &work, V as u32, &p.v), threads);
    shared.out.set(Part::of_values(p, &work, V as u32, &p.out), threads);
    // The shuffle tells `ptxas` that the branch is uniform.
    let warp = warp_shuffle_idx(thread_idx() / 32, 0);
    if warp < state_warps {
        state::advance(params, shared, &work);
    } else {
        producer::prepare(params, shared, warp - state_warps);
    }
}
