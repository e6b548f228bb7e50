//! Prefill on `mma.sync`: one pass in chunks of 64 tokens, with the state in the accumulators throughout.
//!
//! Each warp carries 16 columns of the state. All warps work on the same chunk, in phases with barriers between, and each
//! buffer is refilled as soon as its last reader has passed one. The rule and the kind of launch are run-time choices.

mod products;
mod scores;
mod state;
mod tiles;

use self::state::WarpState;
use self::tiles::{Loader, Places};
use super::backward::checkpoints::{Checkpoints, CommonUnit, Note};
use super::chunk::factors::TokenFactors;
use super::chunk::recurrence::{MAX_AMPLIFICATION, MAX_BACKWARD_AMPLIFICATION};
use super::chunk::{Chunk, Work};
use super::{CHUNK, ChunkedParams};
use crate::DType::{BF16, F16};
use crate::arch::{Half, copy_async_wait, kernel, sync_threads, thread_idx, warp_vote_all};
use crate::dtype::type_of;
use crate::linear::chunk::warp_column;
use crate::tile::{Array, Tile, Warpgroup};
use crate::{Block, DType};

/// Parameters of the Ampere kernels.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AmpereParams {
    /// The call. q, k, v and out have the kernel's type, or f32.
    pub chunked: ChunkedParams,
    /// Whether the launch writes the outputs. Otherwise it summarizes segments.
    pub has_output: bool,
    /// Whether the rows of those four tensors are made of whole, aligned runs of 16 bytes.
    pub is_aligned: bool,
}

/// Settings of [`LINEAR_AMPERE`].
pub struct AmpereSettings {
    /// The type of the tensor cores' operands.
    pub dtype: DType,
    /// The largest K.
    pub key_dim: usize,
    /// The columns of the state that a block takes.
    pub columns: usize,
    /// Stages of k and of the factors, which a chunk needs from its start to its end. Two do not always fit.
    pub k_stages: usize,
}

kernel! {
    /// A block for each segment, head and `columns` columns.
    pub static LINEAR_AMPERE: Ampere<(), AmpereParams> = |S: AmpereSettings|
        forward::<type_of!(S.dtype), { S.key_dim }, { S.columns }, { S.k_stages }, { 2 * S.columns as u32 }, { 4 * S.k_stages }, { 64 * 64 / S.columns }>;
    LINEAR_AMPERE_BF16_64 { dtype: BF16, key_dim: 64, columns: 64, k_stages: 2 }
    LINEAR_AMPERE_BF16_128 { dtype: BF16, key_dim: 128, columns: 128, k_stages: 2 }
    LINEAR_AMPERE_BF16_256 { dtype: BF16, key_dim: 256, columns: 128, k_stages: 1 }
    LINEAR_AMPERE_F16_64 { dtype: F16, key_dim: 64, columns: 64, k_stages: 2 }
    LINEAR_AMPERE_F16_128 { dtype: F16, key_dim: 128, columns: 128, k_stages: 2 }
    LINEAR_AMPERE_F16_256 { dtype: F16, key_dim: 256, columns: 128, k_stages: 1 }
}

/// Parameters of [`LINEAR_CHECKPOINTS_AMPERE`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CheckpointParams {
    /// A launch without outputs, but on the grid of one with them. Under the delta rule, `out` gets W.
    pub forward: AmpereParams,
    /// Where the rest goes.
    pub checkpoints: Checkpoints,
}

kernel! {
    /// The first half of the backward pass, with a block for each segment and head.
    pub static LINEAR_CHECKPOINTS_AMPERE: Ampere<(), CheckpointParams> = |S: AmpereSettings|
        leave_checkpoints::<type_of!(S.dtype), { S.key_dim }, { S.columns }, { S.k_stages }, { 2 * S.columns as u32 }, { 4 * S.k_stages }, { 64 * 64 / S.columns }>;
    LINEAR_CHECKPOINTS_AMPERE_BF16_64 { dtype: BF16, key_dim: 64, columns: 64, k_stages: 2 }
    LINEAR_CHECKPOINTS_AMPERE_BF16_128 { dtype: BF16, key_dim: 128, columns: 128, k_stages: 2 }
    LINEAR_CHECKPOINTS_AMPERE_F16_128 { dtype: F16, key_dim: 128, columns: 128, k_stages: 2 }
}

#[repr(C)]
struct Shared<T, const K: usize, const V: usize, const K_STAGES: usize> {
    q: Tile<T, 64, K>,
    k: [Tile<T, 64, K>; K_STAGES],
    v: Tile<T, 64, V>,
    /// D ∘ Q Kᵀ.
    scores: Tile<T, 64, 64>,
    /// D ∘ K Kᵀ in f16, and then the inverse.
    inverse: Tile<T, 64, 64>,
    factors: [TokenFactors; K_STAGES],
    places: Places,
    /// The log2 of the decay over the chunks so far, which the first thread keeps.
    log_decay: Array<f32, 1>,
    /// Those of a checkpoint's state and W.
    units: [CommonUnit; 2],
}

// SAFETY: it holds only shared cells.
unsafe impl<T, const K: usize, const V: usize, const K_STAGES: usize> Block for Shared<T, K, V, K_STAGES> {
    const THREADS: u32 = 2 * V as u32;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = if V == 64 { 2 } else { 1 };
    const DEFERS_GRID_DEPENDENCY_WAIT: bool = true;
}

impl<T, const K: usize, const V: usize, const K_STAGES: usize> Shared<T, K, V, K_STAGES> {
    /// The chunk from token `first` on.
    fn chunk(&self, first: u32) -> Chunk<'_, T, K, V> {
        let stage = (first / CHUNK) as usize % K_STAGES;
        Chunk { q: &self.q, k: &self.k[stage], v: &self.v, factors: &self.factors[stage] }
    }
}

fn forward<
    T: Half,
    const K: usize,
    const V: usize,
    const K_STAGES: usize,
    const THREADS: u32,
    const IN_FLIGHT: usize,
    const SHARE: usize,
>(
    _: &(),
    params: &AmpereParams,
    shared: &Shared<T, K, V, K_STAGES>,
) {
    chunked::<T, K, V, K_STAGES, THREADS, IN_FLIGHT, SHARE>(params, None, shared);
}

fn leave_checkpoints<
    T: Half,
    const K: usize,
    const V: usize,
    const K_STAGES: usize,
    const THREADS: u32,
    const IN_FLIGHT: usize,
    const SHARE: usize,
>(
    _: &(),
    params: &CheckpointParams,
    shared: &Shared<T, K, V, K_STAGES>,
) {
    let forward = AmpereParams { has_output: false, ..params.forward };
    chunked::<T, K, V, K_STAGES, THREADS, IN_FLIGHT, SHARE>(&forward, Some(&params.checkpoints), shared);
}

/// A thread has `IN_FLIGHT` loads of f32 under way, and a warpgroup takes `SHARE` columns of K Kᵀ.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn chunked<
    T: Half,
    const K: usize,
    const V: usize,
    const K_STAGES: usize,
    const THREADS: u32,
    const IN_FLIGHT: usize,
    const SHARE: usize,
>(
    params: &AmpereParams,
    checkpoints: Option<&Checkpoints>,
    shared: &Shared<T, K, V, K_STAGES>,
) {
    let p = &params.chunked.op;
    let knows_states = params.has_output || checkpoints.is_some();
    let Some(work) = Work::start::<V>(&params.chunked, p.delta, knows_states, THREADS) else { return };
    shared.places.set(params, work, V as u32, THREADS);
    let mut loader = Loader::<THREADS, K_STAGES, IN_FLIGHT>::new(params, &shared.places);
    loader.load_keys(&shared.chunk(0), 0);
    loader.load_queries(&shared.q, 0);
    let mut state = WarpState::<K>::load(params, &work, knows_states);
    let is_first_thread = || thread_idx() == 0;
    if is_first_thread() {
        shared.log_decay.set(0, 0.0);
    }

    let max_amplification = if checkpoints.is_some() { MAX_BACKWARD_AMPLIFICATION } else { MAX_AMPLIFICATION };
    let mut first = 0;
    while warp_vote_all(first < shared.places.work.get().segment.job.span.len) {
        let chunk = shared.chunk(first);
        let next = first + CHUNK;

        // q and k have landed, and the last chunk's v is free.
        copy_async_wait::<0>();
        sync_threads(THREADS);
        loader.load_values(&shared.v, first);
        if K_STAGES == 2 {
            loader.load_keys(&shared.chunk(next), next);
        }
        if !p.delta && is_first_thread() {
            shared.log_decay.set(0, shared.log_decay.get(0) + chunk.factors.log_decay.get(CHUNK - 1));
        }
        if p.normalize {
            if Warpgroup::current().index == 0 {
                chunk.apply_norms(thread_idx(), params.has_output);
            }
            sync_threads(THREADS);
        }
        scores::prepare::<_, _, _, SHARE>(params, &chunk, &shared.scores, &shared.inverse, max_amplification);
        let read = state.read(params, &chunk);

        // v, the scores and the inverse are there.
        if K_STAGES == 2 {
            copy_async_wait::<1>()
        } else {
            copy_async_wait::<0>()
        }
        sync_threads(THREADS);
        let is_good = !p.delta || chunk.factors.conditioning.is_good();
        let keeps_queries = WarpState::<K>::DEFERS_QUERIES || !is_good;
        if let Some(checkpoints) = checkpoints {
            let work = shared.places.work.get();
            let columns = shared.units[0].narrow_in_block::<T, K>(&state.get(&read), THREADS);
            checkpoints.state(p, &work, first).store(warp_column(), &columns);
            if p.delta {
                checkpoints.inverse::<T>(&work, first).store_tile::<T, THREADS, _, _>(&shared.inverse, 1.0);
            }
        }
        let written = if is_good {
            if !keeps_queries {
                loader.load_queries(&shared.q, next);
            }
            state.advance(params, shared.places.out.get(), &chunk, [&shared.scores, &shared.inverse], read, first)
        } else {
            state.step_through(params, &shared.places.work.get(), &chunk, read, first)
        };
        if let Some(checkpoints) = checkpoints {
            let mut written_unit = 1.0;
            if p.delta {
                let written = shared.units[1].narrow_in_block::<T, 64>(&written, THREADS).widen();
                written_unit = shared.units[1].get::<T>();
                // The warp has read its own columns of v, so they can stage W.
                shared.places.out.get().rows(&p.out, params.is_aligned, first).store_transposed(
                    chunk.v,
                    warp_column(),
                    &written,
                );
            }
            let note = Note { state_unit: shared.units[0].get::<T>(), written_unit, is_ill_conditioned: !is_good };
            checkpoints.store_note(&shared.places.work.get(), first, note, is_first_thread());
        }
        if keeps_queries || K_STAGES == 1 {
            sync_threads(THREADS);
        }
        if keeps_queries {
            loader.load_queries(&shared.q, next);
        }
        if K_STAGES == 1 {
            loader.load_keys(&shared.chunk(next), next);
        }
        first = next;
    }
    copy_async_wait::<0>();
    if checkpoints.is_none() {
        state.store(params, &shared.places.work.get(), if is_first_thread() { shared.log_decay.get(0) } else { 0.0 });
    }
}
