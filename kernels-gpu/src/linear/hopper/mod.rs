//! Prefill on Hopper: one pass in chunks of 64 tokens, with the state in the accumulators throughout.
//!
//! The block is warp-specialized, and its three roles work on different chunks at once. The [`producer`] warps load
//! them, the [`scores`] warpgroups prepare the 64 × 64 matrices, and the [`state`] warpgroups do the rest, 64 columns of
//! the state each. Their outputs leave through an [`epilogue`]. In a sequence split's first launch they make a [`summary`]
//! instead, and in a backward pass they leave [`checkpoints`].

mod checkpoints;
mod epilogue;
mod producer;
mod scores;
mod state;
mod summary;

use self::epilogue::{NormEpilogue, TmaEpilogue};
use super::chunk::factors::TokenFactors;
use super::chunk::recurrence::{MAX_AMPLIFICATION, MAX_BACKWARD_AMPLIFICATION};
use super::chunk::{Chunk, StashedWork, Work};
use super::{Checkpoints, ChunkedParams, GatedNorm};
use crate::DType::{BF16, F16};
use crate::arch::{self, Half, grow_registers, kernel, shrink_registers, warp_shuffle_idx};
use crate::dtype::type_of;
use crate::tile::{Arrivals, Ring, Tile, WARPGROUP, Warpgroup, init_barriers};
use crate::{Block, DType, Maps, TensorMap};

/// Tensor maps of the chunked kernels, each `(channels, S, heads, B)` in panels of one chunk.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct ChunkedMaps {
    pub q: TensorMap,
    pub k: TensorMap,
    pub v: TensorMap,
    pub out: TensorMap,
}

// SAFETY: it is `repr(C)`, and every field is a map.
unsafe impl Maps for ChunkedMaps {}

/// Parameters of the Hopper kernels.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HopperParams {
    /// The call.
    pub chunked: ChunkedParams,
    /// For the kernels that write [`Writes::NormedOutputs`]. z has their type, and rows of whole, aligned runs of 16 bytes.
    pub norm: GatedNorm,
}

/// What a launch leaves in memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Writes {
    /// The outputs, and the final states.
    Outputs,
    /// The same, with the mixer's gated norm applied. One block takes all the columns.
    NormedOutputs,
    /// Each segment's contribution, and its transition too.
    Summaries,
}

use Writes::{NormedOutputs, Outputs, Summaries};

/// Settings of [`LINEAR_HOPPER`].
pub struct HopperSettings {
    /// The type of q, k and v.
    pub dtype: DType,
    /// Whether the rule is the delta rule.
    pub delta: bool,
    /// The largest K.
    pub key_dim: usize,
    /// The columns of the state that a block takes.
    pub columns: usize,
    /// What it writes.
    pub writes: Writes,
}

/// Two blocks share a multiprocessor where their registers allow it.
const fn blocks_per_multiprocessor(delta: bool, key_dim: usize, columns: usize) -> u32 {
    if !delta && columns == 64 && key_dim <= 128 { 2 } else { 1 }
}

impl HopperSettings {
    /// The stages of the pipeline, as many as shared memory holds.
    const fn stages(&self) -> usize {
        if self.key_dim == 128 && blocks_per_multiprocessor(self.delta, self.key_dim, self.columns) == 1 {
            3
        } else {
            2
        }
    }

    /// The warpgroups that invert. That takes twice as long as a lone state warpgroup's step, so two take turns if there is
    /// a stage for each.
    const fn inverters(&self) -> usize {
        match self.delta {
            true if self.columns == 64 && self.stages() > 2 => 2,
            true => 1,
            false => 0,
        }
    }
}

kernel! {
    /// A block for each segment, head and `columns` columns.
    pub static LINEAR_HOPPER: Hopper<ChunkedMaps, HopperParams> = |S: HopperSettings| forward::<
        type_of!(S.dtype),
        { S.key_dim },
        { S.columns },
        { 1 + S.delta as usize },
        { S.stages() },
        { S.inverters() },
        { !matches!(S.writes, Summaries) },
        { matches!(S.writes, NormedOutputs) },
    >;
    LINEAR_HOPPER_ADDITIVE_BF16_64 { dtype: BF16, delta: false, key_dim: 64, columns: 64, writes: Outputs }
    LINEAR_HOPPER_ADDITIVE_BF16_64_SUMMARY { dtype: BF16, delta: false, key_dim: 64, columns: 64, writes: Summaries }
    LINEAR_HOPPER_ADDITIVE_BF16_128 { dtype: BF16, delta: false, key_dim: 128, columns: 128, writes: Outputs }
    LINEAR_HOPPER_ADDITIVE_BF16_128X64 { dtype: BF16, delta: false, key_dim: 128, columns: 64, writes: Outputs }
    LINEAR_HOPPER_ADDITIVE_BF16_128_SUMMARY { dtype: BF16, delta: false, key_dim: 128, columns: 128, writes: Summaries }
    LINEAR_HOPPER_ADDITIVE_BF16_256X64 { dtype: BF16, delta: false, key_dim: 256, columns: 64, writes: Outputs }
    LINEAR_HOPPER_ADDITIVE_F16_64 { dtype: F16, delta: false, key_dim: 64, columns: 64, writes: Outputs }
    LINEAR_HOPPER_ADDITIVE_F16_64_SUMMARY { dtype: F16, delta: false, key_dim: 64, columns: 64, writes: Summaries }
    LINEAR_HOPPER_ADDITIVE_F16_128 { dtype: F16, delta: false, key_dim: 128, columns: 128, writes: Outputs }
    LINEAR_HOPPER_ADDITIVE_F16_128_SUMMARY { dtype: F16, delta: false, key_dim: 128, columns: 128, writes: Summaries }
    LINEAR_HOPPER_DELTA_BF16_64 { dtype: BF16, delta: true, key_dim: 64, columns: 64, writes: Outputs }
    LINEAR_HOPPER_DELTA_BF16_64_SUMMARY { dtype: BF16, delta: true, key_dim: 64, columns: 64, writes: Summaries }
    LINEAR_HOPPER_DELTA_BF16_128 { dtype: BF16, delta: true, key_dim: 128, columns: 128, writes: Outputs }
    LINEAR_HOPPER_DELTA_BF16_128X64 { dtype: BF16, delta: true, key_dim: 128, columns: 64, writes: Outputs }
    LINEAR_HOPPER_DELTA_BF16_128_NORM { dtype: BF16, delta: true, key_dim: 128, columns: 128, writes: NormedOutputs }
    LINEAR_HOPPER_DELTA_BF16_128_SUMMARY { dtype: BF16, delta: true, key_dim: 128, columns: 128, writes: Summaries }
    LINEAR_HOPPER_DELTA_BF16_256X64 { dtype: BF16, delta: true, key_dim: 256, columns: 64, writes: Outputs }
    LINEAR_HOPPER_DELTA_F16_64 { dtype: F16, delta: true, key_dim: 64, columns: 64, writes: Outputs }
    LINEAR_HOPPER_DELTA_F16_64_SUMMARY { dtype: F16, delta: true, key_dim: 64, columns: 64, writes: Summaries }
    LINEAR_HOPPER_DELTA_F16_128 { dtype: F16, delta: true, key_dim: 128, columns: 128, writes: Outputs }
    LINEAR_HOPPER_DELTA_F16_128X64 { dtype: F16, delta: true, key_dim: 128, columns: 64, writes: Outputs }
    LINEAR_HOPPER_DELTA_F16_128_SUMMARY { dtype: F16, delta: true, key_dim: 128, columns: 128, writes: Summaries }
}

/// Parameters of [`LINEAR_CHECKPOINTS_HOPPER`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HopperCheckpointParams {
    /// The call, whose `out` gets W.
    pub chunked: ChunkedParams,
    /// Where the rest goes.
    pub checkpoints: Checkpoints,
}

kernel! {
    /// The first half of the backward pass, with a block for each segment and head. Only the delta rule in bf16 has one.
    /// Other calls take the Ampere tier's, on Hopper too: under the additive rule, memory bounds that kernel already.
    pub static LINEAR_CHECKPOINTS_HOPPER: Hopper<ChunkedMaps, HopperCheckpointParams> = |S: HopperSettings|
        leave_checkpoints::<type_of!(S.dtype), { S.key_dim }, { S.stages() }, { S.inverters() }, { 2 * S.columns as u32 }>;
    LINEAR_CHECKPOINTS_HOPPER_DELTA_BF16_64 { dtype: BF16, delta: true, key_dim: 64, columns: 64, writes: Outputs }
    LINEAR_CHECKPOINTS_HOPPER_DELTA_BF16_128 { dtype: BF16, delta: true, key_dim: 128, columns: 128, writes: Outputs }
}

/// One chunk's buffers.
#[repr(C)]
struct Stage<T, const K: usize, const V: usize, const MATRICES: usize> {
    q: Tile<T, 64, K>,
    k: Tile<T, 64, K>,
    v: Tile<T, 64, V>,
    /// The scores, and under the delta rule the inverse.
    matrices: [Tile<T, 64, 64>; MATRICES],
    factors: TokenFactors,
}

impl<T, const K: usize, const V: usize, const MATRICES: usize> Stage<T, K, V, MATRICES> {
    const DELTA: bool = MATRICES == 2;

    fn chunk(&self) -> Chunk<'_, T, K, V> {
        Chunk { q: &self.q, k: &self.k, v: &self.v, factors: &self.factors }
    }

    /// D ∘ Q Kᵀ.
    fn scores(&self) -> &Tile<T, 64, 64> {
        &self.matrices[0]
    }

    /// (I + strict(D ∘ K Kᵀ))⁻¹.
    fn inverse(&self) -> &Tile<T, 64, 64> {
        &self.matrices[MATRICES - 1]
    }

    /// Whether the chunk has to run token by token.
    fn is_ill_conditioned(&self) -> bool {
        Self::DELTA && !self.factors.conditioning.is_good()
    }
}

#[repr(C)]
struct Shared<T, const K: usize, const V: usize, const MATRICES: usize, const STAGES: usize, const INVERTERS: usize> {
    ring: Ring<Stage<T, K, V, MATRICES>, STAGES>,
    /// D ∘ K Kᵀ, while it is inverted.
    lower: [Tile<arch::F16, 64, 64>; INVERTERS],
    /// The outputs on their way to global memory.
    staging: Tile<T, 64, V>,
    work: StashedWork,
}

// SAFETY: it holds only shared cells.
unsafe impl<T, const K: usize, const V: usize, const MATRICES: usize, const STAGES: usize, const INVERTERS: usize> Block
    for Shared<T, K, V, MATRICES, STAGES, INVERTERS>
{
    const THREADS: u32 = (V / 64 + if INVERTERS == 2 { 3 } else { 2 }) as u32 * WARPGROUP;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = blocks_per_multiprocessor(INVERTERS > 0, K, V);
    const DEFERS_GRID_DEPENDENCY_WAIT: bool = true;
}

/// TMA's origin for an element's index.
pub(super) fn origin([row, token, head, channel]: [u32; 4]) -> [u32; 4] {
    [channel, token, head, row]
}

fn forward<
    T: Half,
    const K: usize,
    const V: usize,
    const MATRICES: usize,
    const STAGES: usize,
    const INVERTERS: usize,
    const OUTPUT: bool,
    const NORM: bool,
>(
    maps: &ChunkedMaps,
    HopperParams { chunked: params, norm }: &HopperParams,
    shared: &Shared<T, K, V, MATRICES, STAGES, INVERTERS>,
) {
    let Shared { ring, staging, work: stash, .. } = shared;
    let p = &params.op;
    chunked::<_, _, _, _, _, _, OUTPUT>(maps, params, OUTPUT, shared, |work, tokens, warpgroup| {
        if NORM {
            let epilogue = NormEpilogue::new(p, norm, stash, staging, warpgroup);
            state::advance(params, ring.slots(), stash, tokens, warpgroup, epilogue);
        } else if OUTPUT {
            let epilogue = TmaEpilogue::new(p, maps, work, staging, warpgroup);
            state::advance(params, ring.slots(), stash, tokens, warpgroup, epilogue);
        } else {
            summary::summarize(params, ring.slots(), stash, tokens, warpgroup);
        }
    });
}

fn leave_checkpoints<T: Half, const D: usize, const STAGES: usize, const INVERTERS: usize, const STATE_THREADS: u32>(
    maps: &ChunkedMaps,
    HopperCheckpointParams { chunked: params, checkpoints }: &HopperCheckpointParams,
    shared: &Shared<T, D, D, 2, STAGES, INVERTERS>,
) {
    let Shared { ring, staging, work: stash, .. } = shared;
    chunked::<_, _, _, _, _, _, false>(maps, params, true, shared, |work, tokens, warpgroup| {
        let epilogue = TmaEpilogue::new(&params.op, maps, work, staging, warpgroup);
        checkpoints::leave::<_, _, _, _, STATE_THREADS>(
            (params, checkpoints),
            ring.slots(),
            stash,
            tokens,
            warpgroup,
            epilogue,
        );
    });
}

/// Gives each warpgroup its role. That of the state's is `carry_state`, which gets the work and its tokens. Unless the launch
/// `knows_states` at the boundaries, it summarizes the segments before them.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn chunked<
    T: Half,
    const K: usize,
    const V: usize,
    const MATRICES: usize,
    const STAGES: usize,
    const INVERTERS: usize,
    const OUTPUT: bool,
>(
    maps: &ChunkedMaps,
    params: &ChunkedParams,
    knows_states: bool,
    shared: &Shared<T, K, V, MATRICES, STAGES, INVERTERS>,
    carry_state: impl FnOnce(&Work, u32, Warpgroup),
) {
    let Shared { ring, lower, work: stash, .. } = shared;
    let p = &params.op;
    let threads = Shared::<T, K, V, MATRICES, STAGES, INVERTERS>::THREADS;
    let delta = INVERTERS > 0;
    let state_warpgroups = V as u32 / 64;
    let score_warpgroups = INVERTERS.max(1) as u32;
    let Some(work) = Work::find::<V>(params, false, knows_states) else { return };
    if work.segment.job.slot.is_none() {
        return work.clear_output::<V>(p, threads);
    }
    stash.set(work, threads);
    // A stage is full once its TMA loads have landed and its factors are written.
    init_barriers(threads, || ring.init(Arrivals { full: 2, prepared: 4, empty: 4 * state_warpgroups }));

    let warpgroup = Warpgroup::current();
    // The shuffle tells `ptxas` that the loops over the chunks are uniform.
    let tokens = warp_shuffle_idx(work.segment.job.span.len, 0);
    if warpgroup.index < state_warpgroups {
        match (K, V, delta) {
            (64, _, false) => grow_registers::<136>(),
            (128, 64, false) => grow_registers::<152>(),
            (128, 128, true) if !OUTPUT => grow_registers::<208>(),
            (256, ..) => grow_registers::<256>(),
            _ => grow_registers::<192>(),
        }
        carry_state(&work, tokens, warpgroup);
    } else if warpgroup.index < state_warpgroups + score_warpgroups {
        match (K, V, delta) {
            (128, 64, false) => shrink_registers::<64>(),
            (128, 128, true) if !OUTPUT => shrink_registers::<72>(),
            (128, 128, _) => shrink_registers::<104>(),
            _ => {}
        }
        let turn = if INVERTERS == 2 { warpgroup.index - state_warpgroups } else { 0 };
        let max_amplification = if knows_states && !OUTPUT { MAX_BACKWARD_AMPLIFICATION } else { MAX_AMPLIFICATION };
        let lower = lower.get(turn as usize % INVERTERS.max(1));
        scores::prepare::<_, _, _, _, _, OUTPUT>(
            p,
            ring,
            lower,
            tokens,
            warpgroup,
            (turn, score_warpgroups),
            max_amplification,
        );
    } else {
        match (K, V, delta) {
            (_, 64, true) | (256, ..) => shrink_registers::<40>(),
            _ => shrink_registers::<24>(),
        }
        // With two blocks a multiprocessor, one warp keeps up, and measures faster than two.
        let warps = if K == 64 && OUTPUT && !delta { 1 } else { STAGES as u32 };
        if warpgroup.warp < warps {
            producer::load::<_, _, _, _, _, OUTPUT>(maps, p, ring, stash, tokens, (warpgroup.warp, warps));
        }
    }
}
