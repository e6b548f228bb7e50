//! The main loop on `wgmma`, with two stages and TMA.
//!
//! While the first warpgroup makes a chunk's scores, warps of the last do the chores: they finish the chunk before it in
//! turn, and prepare the one after. TMA clips at a tensor's end and not at a sequence's, so a segment's last chunk, which may
//! be partial, moves as in the Ampere tier.
//!
//! Memory is nearly the limit, and the blocks keep in step. So each half of a turn prefetches half of the next chunk into L2,
//! and the loads of S find no queue before them.

use super::gates::Shares;
use super::products::{Scaled, Wgmma};
use super::tiles::{Places, Scalars, Stage, StoredKeyGradients, TileUnits, Tiles};
use super::{BackwardParams, BackwardSettings, Step, ends};
use crate::DType::{BF16, F16};
use crate::arch::{
    Half, copy_async_commit, copy_async_wait, elect_one, fence_async_proxy, kernel, pin, sync_threads, sync_warp,
    tma_store_commit, tma_store_wait,
};
use crate::dtype::type_of;
use crate::linear::chunk::warp_column;
use crate::linear::hopper::origin;
use crate::linear::{CHUNK, Params};
use crate::tile::{Barrier, Tile, Warpgroup, init_barriers};
use crate::{Block, Maps, TensorMap};

/// Tensor maps of [`LINEAR_BACKWARD_HOPPER`], each `(channels, S, heads, B)` in panels of one chunk.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct BackwardMaps {
    pub q: TensorMap,
    pub k: TensorMap,
    /// W, which under the additive rule is v.
    pub written: TensorMap,
    /// It is read only under the delta rule.
    pub inverses: TensorMap,
    pub grad_out: TensorMap,
    pub grad_q: TensorMap,
    pub grad_k: TensorMap,
    pub grad_v: TensorMap,
}

// SAFETY: it is `repr(C)`, and every field is a map.
unsafe impl Maps for BackwardMaps {}

/// Parameters of [`LINEAR_BACKWARD_HOPPER`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HopperBackwardParams {
    /// The call.
    pub backward: BackwardParams,
    /// Into how many launches the heads of a group are dealt: 1, or in bf16 one each. In the second case the gradients of q and k
    /// have only key heads, and each launch adds to what the one before has stored.
    pub rounds: u32,
    /// This launch's number among them.
    pub round: u32,
}

kernel! {
    /// A block for each segment and head.
    pub static LINEAR_BACKWARD_HOPPER: Hopper<BackwardMaps, HopperBackwardParams> = |S: BackwardSettings|
        backward::<type_of!(S.dtype), { S.head_dim }, { 2 * S.head_dim as u32 }>;
    LINEAR_BACKWARD_HOPPER_BF16_64 { dtype: BF16, head_dim: 64 }
    LINEAR_BACKWARD_HOPPER_BF16_128 { dtype: BF16, head_dim: 128 }
    LINEAR_BACKWARD_HOPPER_F16_128 { dtype: F16, head_dim: 128 }
}

/// The chores, by the warp that does them.
const COPIES_WARP: u32 = 0;
const FACTORS_WARP: u32 = 1;
const GATES_WARP: u32 = 2;

#[repr(C)]
struct Shared<T, const D: usize> {
    tiles: Tiles<T, D>,
    stages: [Stage<T, D>; 2],
    turntable: Tile<T, D, D>,
    /// Three chunks are under way.
    scalars: [Scalars; 3],
    shares: Shares,
    units: TileUnits,
    places: Places,
    /// Only one load of a stage is in flight at a time, and one of W.
    stage_full: Barrier,
    written_full: Barrier,
}

// SAFETY: it holds only shared cells.
unsafe impl<T, const D: usize> Block for Shared<T, D> {
    const THREADS: u32 = 2 * D as u32;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = if D == 64 { 2 } else { 1 };
    const DEFERS_GRID_DEPENDENCY_WAIT: bool = true;
}

/// The block's shared memory behind an optimization barrier. LLVM would hoist every address and descriptor out of the main
/// loop, and `ptxas` would then spill them.
fn pinned<S>(shared: &S) -> &S {
    // SAFETY: the offset is 0.
    unsafe { &*core::ptr::from_ref(shared).byte_add(pin([0], 1)[0] as usize) }
}

impl<T, const D: usize> Shared<T, D> {
    fn step<'a, const THREADS: u32>(
        &'a self,
        params: &'a BackwardParams,
        chunk: u32,
        warpgroup: Warpgroup,
    ) -> Step<'a, Wgmma, T, D, THREADS> {
        let Self { tiles, shares, units, places, .. } = self;
        let Params { delta, log_gates, .. } = params.chunked.op;
        let [chunk] = pin([chunk], 1);
        let (stage, scalars) = (&self.stages[chunk as usize % 2], &self.scalars[chunk as usize % 3]);
        Step {
            cores: Wgmma,
            params,
            tiles,
            stage,
            scalars,
            units,
            places,
            shares,
            warpgroup,
            first: chunk * CHUNK,
            delta,
            log_gates,
        }
    }
}

fn backward<T: Half, const D: usize, const THREADS: u32>(
    maps: &BackwardMaps,
    &HopperBackwardParams { backward: ref params, rounds, round }: &HopperBackwardParams,
    shared: &Shared<T, D>,
) {
    let Shared { shares, places, stage_full, written_full, .. } = shared;
    // In f16 there are no registers for rounds.
    let [round, rounds] = if T::IS_F16 { [0, 1] } else { [round, rounds] };
    let Some(chunks) = params.start::<D>(places, [round, rounds], THREADS) else { return };
    init_barriers(THREADS, || {
        stage_full.init(1);
        written_full.init(1);
    });
    let warpgroup = Warpgroup::current();
    let step = |chunk: u32| pinned(shared).step::<THREADS>(params, chunk, warpgroup.pinned());
    let has_chore = |warp: u32| warpgroup.index == D as u32 / 64 - 1 && warpgroup.warp == warp;
    let is_copier = || has_chore(COPIES_WARP) && elect_one();
    let is_copier_once_sent = || {
        has_chore(COPIES_WARP) && {
            tma_store_wait::<0>();
            sync_warp();
            elect_one()
        }
    };
    let fetch_gates = |chunk: u32| has_chore(FACTORS_WARP).then(|| step(chunk).fetch_gates());
    let publish = || {
        fence_async_proxy();
        sync_threads(THREADS);
    };
    let is_whole = !params.is_summary;

    let last = step(chunks - 1);
    last.load_stage();
    if is_whole {
        last.load_written();
    }
    copy_async_commit();
    fetch_gates(chunks - 1).iter().for_each(|gates| last.write_factors(gates));
    let mut grad_state = ends::load_last::<D>(params, &places.work.get());
    copy_async_wait::<0>();

    for turn in 0..chunks {
        let chunk = chunks - 1 - turn;
        let (later, earlier) = (|| step(chunk + 1), || step(chunk.saturating_sub(1)));
        let step = step(chunk);
        let turntable = &pinned(shared).turntable;
        let by_values = step.narrow_grad_state(&grad_state, turntable);
        if turn > 0 {
            stage_full.wait(turn - 1);
        }

        // The later chunk's gradients are ready to leave, and its matrices are free.
        publish();
        let earlier_rounds = later().load_earlier_rounds(round > 0 && turn > 0);
        let gates = fetch_gates(chunk.saturating_sub(1));
        step.apply_norms();
        let through_state = step.read_through_state(by_values);
        let sends_keys = turn > 1 && round == 0;
        if turn > 0 && is_whole && !sends_keys {
            later().finish_key_gradients(round, earlier_rounds);
        }
        if warpgroup.index == 0 {
            step.write_scores();
        }
        if is_copier_once_sent() {
            if is_whole && sends_keys {
                later().send_key_gradients(maps, rounds);
            }
            if chunk > 0 && !is_whole {
                earlier().request_stage(maps, stage_full);
            }
            // A summary's turn is shorter than the way from memory.
            let ahead = if is_whole { 1 } else { 2 };
            if chunk >= ahead {
                step.prefetch_stage(maps, ahead);
            }
        }
        gates.iter().filter(|_| chunk > 0).for_each(|gates| earlier().write_factors(gates));
        if has_chore(GATES_WARP) && turn > 0 && is_whole {
            later().store_gate_gradients();
        }

        // The scores are there, and the later chunk's dV has left.
        publish();
        let grad_v;
        (grad_v, grad_state) = step.find_grad_values(through_state, grad_state);
        if !is_whole {
            continue;
        }
        step.write_grad_values(&grad_v);

        // dV is there and may replace W in global memory, and the scores and the inverse are free.
        if turn > 0 {
            written_full.wait(turn - 1);
        }
        publish();
        let state = step.load_state();
        // In f16 the tile lacks its unit.
        if turn == 0 || T::IS_F16 {
            step.store_grad_values();
        }
        if is_copier_once_sent() {
            if chunk > 0 {
                earlier().request_stage(maps, stage_full);
            }
            if turn > 0 && !T::IS_F16 {
                step.send_grad_values(maps);
            }
        }
        step.for_own_readers(|by_keys| step.leave_pair_shares(by_keys, step.write_pair_gradients(by_keys)));
        if chunk > 0 && is_copier() {
            earlier().prefetch_state_and_written(maps);
            if round > 0 {
                step.prefetch_key_gradients(maps);
            }
        }
        let by_keys = Scaled(turntable.read_transposed(0, warp_column()), [step.units.grad_state.get::<T>(); 2]);
        let (key_gradients, state_shares) = step.through_states(state, by_keys);
        step.leave_state_shares(state_shares);

        // P and L are there, W is free, and each warp's columns of q and k are its own.
        publish();
        if chunk > 0 && is_copier() {
            earlier().request_written(maps, written_full);
        }
        step.stage_key_gradients(key_gradients);
    }

    sync_threads(THREADS);
    if is_whole {
        step(0).finish_key_gradients(round, step(0).load_earlier_rounds(round > 0));
        if has_chore(GATES_WARP) {
            step(0).store_gate_gradients();
        }
    }
    tma_store_wait::<0>();
    sync_threads(THREADS);
    ends::store_first(params, &places.work.get(), &grad_state, shares, THREADS);
}

/// Unless it says otherwise, each of these starts copies of a whole chunk, from one thread.
impl<T: Half, const D: usize, const THREADS: u32> Step<'_, Wgmma, T, D, THREADS> {
    /// The origins in q and k, and in the other tensors, of the chunk that lies so many `chunks` earlier.
    fn origins(&self, chunks: u32) -> [[u32; 4]; 2] {
        let (job, first) = (self.places.work.get().segment.job, self.first - chunks * CHUNK);
        [origin(job.key_at(&self.params.chunked.op, first, 0)), origin(job.value_at(first, 0))]
    }

    fn request_stage(&self, maps: &BackwardMaps, full: &Barrier) {
        let (stage, [keys, values]) = (self.stage, self.origins(0));
        full.expect(3 * size_of_val(&stage.q) + if self.delta { size_of_val(&stage.inverse) } else { 0 });
        stage.k.load(&maps.k, keys, full);
        stage.q.load(&maps.q, keys, full);
        stage.grad_out.load(&maps.grad_out, values, full);
        if self.delta {
            stage.inverse.load(&maps.inverses, values, full);
        }
    }

    fn prefetch_stage(&self, maps: &BackwardMaps, chunks: u32) {
        let [keys, values] = self.origins(chunks);
        Tile::<T, 64, D>::prefetch(&maps.k, keys);
        Tile::<T, 64, D>::prefetch(&maps.q, keys);
        Tile::<T, 64, D>::prefetch(&maps.grad_out, values);
        if self.delta {
            Tile::<T, 64, 64>::prefetch(&maps.inverses, values);
        }
    }

    fn prefetch_state_and_written(&self, maps: &BackwardMaps) {
        self.scalars.state.get().prefetch_in_bulk();
        Tile::<T, 64, D>::prefetch(&maps.written, self.origins(0)[1]);
    }

    fn request_written(&self, maps: &BackwardMaps, full: &Barrier) {
        let written = &self.tiles.written;
        written.load(&maps.written, self.origins(0)[1], full.expect(size_of_val(written)));
    }

    fn send_grad_values(&self, maps: &BackwardMaps) {
        self.tiles.grad_v.store(&maps.grad_v, self.origins(0)[1]);
        tma_store_commit();
    }

    fn send_key_gradients(&self, maps: &BackwardMaps, rounds: u32) {
        let [key_head, own_head] = self.origins(0);
        let origin = if rounds > 1 { key_head } else { own_head };
        self.stage.q.store(&maps.grad_q, origin);
        self.stage.k.store(&maps.grad_k, origin);
        tma_store_commit();
    }

    fn prefetch_key_gradients(&self, maps: &BackwardMaps) {
        Tile::<T, 64, D>::prefetch(&maps.grad_q, self.origins(0)[0]);
        Tile::<T, 64, D>::prefetch(&maps.grad_k, self.origins(0)[0]);
    }

    fn load_earlier_rounds(&self, are_there: bool) -> StoredKeyGradients {
        if are_there { self.load_key_gradients() } else { StoredKeyGradients::default() }
    }

    /// Stores dQ and dK from all threads, with the sum of any earlier rounds.
    fn finish_key_gradients(&self, round: u32, earlier_rounds: StoredKeyGradients) {
        if round > 0 {
            self.add_key_gradients(earlier_rounds);
        }
        self.store_key_gradients();
    }
}
