//! The main loop on `mma.sync`. Within 99 KB there is room for one chunk, so the next waits in L2.

use super::gates::Shares;
use super::pairs::PairShares;
use super::products::{MmaSync, Scaled};
use super::tiles::{Places, Scalars, Stage, TileUnits, Tiles};
use super::{BackwardParams, BackwardSettings, Step, ends};
use crate::Block;
use crate::DType::{BF16, F16};
use crate::arch::{
    Half, copy_async_commit, copy_async_wait, kernel, sync_threads, sync_warp, thread_idx, warp_vote_all,
};
use crate::dtype::type_of;
use crate::linear::CHUNK;
use crate::linear::chunk::warp_column;
use crate::tile::{Acc, Frag, Stash, Tile, Warpgroup};

kernel! {
    /// A block for each segment and head.
    pub static LINEAR_BACKWARD_AMPERE: Ampere<(), BackwardParams> = |S: BackwardSettings|
        backward::<type_of!(S.dtype), { S.head_dim }, { 2 * S.head_dim as u32 }>;
    LINEAR_BACKWARD_AMPERE_BF16_64 { dtype: BF16, head_dim: 64 }
    LINEAR_BACKWARD_AMPERE_BF16_128 { dtype: BF16, head_dim: 128 }
    LINEAR_BACKWARD_AMPERE_F16_128 { dtype: F16, head_dim: 128 }
}

/// The warp that writes the factors.
const FACTORS_WARP: u32 = 2;
/// The one that stores the gradients of the gates.
const GATES_WARP: u32 = 3;

#[repr(C)]
struct Shared<T, const D: usize> {
    tiles: Tiles<T, D>,
    stage: Stage<T, D>,
    scalars: Scalars,
    units: TileUnits,
    places: Places,
    /// Each warp's own copy of a step's first token and flags. In registers, `ptxas` would spill them.
    turns: [Stash<[u32; 3], 3>; 8],
}

// SAFETY: it holds only shared cells.
unsafe impl<T, const D: usize> Block for Shared<T, D> {
    const THREADS: u32 = 2 * D as u32;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = if D == 64 { 2 } else { 1 };
    const DEFERS_GRID_DEPENDENCY_WAIT: bool = true;
}

/// The memory of W and dV, for what needs it before they are there or after they have been read.
fn in_place_of_values<Cells, T, const D: usize>(tiles: &Tiles<T, D>) -> &Cells {
    const { assert!(size_of::<Cells>() <= core::mem::offset_of!(Tiles<T, D>, scores)) };
    // SAFETY: the two tiles come first and are large enough, and the callers ask for shared cells.
    unsafe { &*core::ptr::from_ref(tiles).cast() }
}

/// Where dS is transposed.
fn turntable<T, const D: usize>(tiles: &Tiles<T, D>) -> &Tile<T, D, D> {
    in_place_of_values(tiles)
}

fn is_warp(own: Warpgroup, warp: u32) -> bool {
    own.index == 0 && own.warp == warp
}

impl<T, const D: usize> Shared<T, D> {
    /// Each phase makes its own step, so that it keeps no register from the one before.
    fn step<'a, const THREADS: u32>(&'a self, params: &'a BackwardParams) -> Step<'a, MmaSync, T, D, THREADS> {
        let Self { tiles, stage, scalars, units, places, .. } = self;
        let (shares, warpgroup) = (in_place_of_values(tiles), Warpgroup::current());
        let [first, delta, log_gates] = self.own_turn().get();
        let (delta, log_gates) = (warp_vote_all(delta != 0), log_gates != 0);
        Step {
            cores: MmaSync,
            params,
            tiles,
            stage,
            scalars,
            units,
            places,
            shares,
            warpgroup,
            first,
            delta,
            log_gates,
        }
    }

    fn own_turn(&self) -> &Stash<[u32; 3], 3> {
        &self.turns[thread_idx() as usize / 32 % 8]
    }
}

fn backward<T: Half, const D: usize, const THREADS: u32>(_: &(), params: &BackwardParams, shared: &Shared<T, D>) {
    let places = &shared.places;
    let Some(chunks) = params.start::<D>(places, [0, 1], THREADS) else { return };
    let mut grad_state = ends::load_last::<D>(params, &places.work.get());
    let mut first = chunks * CHUNK;
    let mut flags = [params.chunked.op.delta, params.chunked.op.log_gates].map(u32::from);
    while warp_vote_all(first > 0) {
        shared.own_turn().set_in_warp([first - CHUNK, flags[0], flags[1]]);
        grad_state = go_back::<T, D, THREADS>(params, shared, grad_state);
        [first, flags[0], flags[1]] = shared.own_turn().get();
        sync_warp();
    }
    let shares: &Shares = in_place_of_values(&shared.tiles);
    ends::store_first(params, &places.work.get(), &grad_state, shares, THREADS);
}

/// Takes the state's gradient to the start of the chunk.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn go_back<T: Half, const D: usize, const THREADS: u32>(
    params: &BackwardParams,
    shared: &Shared<T, D>,
    grad_state: Acc<D>,
) -> Acc<D> {
    let is_whole = !params.is_summary;

    let step = shared.step::<THREADS>(params);
    step.load_stage();
    copy_async_commit();
    if is_warp(step.warpgroup, FACTORS_WARP) {
        step.write_factors(&step.fetch_gates());
    }
    let by_values = step.narrow_grad_state(&grad_state, turntable(step.tiles));

    // The stage has landed, and dS is on the turntable.
    copy_async_wait::<0>();
    sync_threads(THREADS);
    let step = shared.step::<THREADS>(params);
    step.apply_norms();
    let through_state = step.read_through_state(by_values);
    if step.warpgroup.index == 0 {
        step.write_scores();
    }
    let by_keys = if is_whole { turntable(step.tiles).read_transposed(0, warp_column()) } else { Frag::zero() };

    // The scores are there, and W may take the turntable's place.
    sync_threads(THREADS);
    let step = shared.step::<THREADS>(params);
    if is_whole {
        step.load_written();
        copy_async_commit();
    }
    step.scalars.state.get().prefetch();
    Step { first: step.first.saturating_sub(CHUNK), ..shared.step::<THREADS>(params) }.prefetch();
    let (grad_v, grad_state) = step.find_grad_values(through_state, grad_state);
    if !is_whole {
        sync_threads(THREADS);
        return grad_state;
    }
    step.write_grad_values(&grad_v);

    // dV and W are there, and the scores and the inverse are free.
    copy_async_wait::<0>();
    sync_threads(THREADS);
    let step = shared.step::<THREADS>(params);
    step.store_grad_values();
    let mut pair_shares = [PairShares::ZERO; 2];
    step.for_own_readers(|by_keys| pair_shares = [step.write_pair_gradients(by_keys), pair_shares[0]]);
    let step = shared.step::<THREADS>(params);
    let by_keys = Scaled(by_keys, [step.units.grad_state.get::<T>(); 2]);
    let (key_gradients, state_shares) = step.through_states(step.load_state(), by_keys);

    // P and L are there, W and dV are free, and each warp's columns of q and k are its own.
    sync_threads(THREADS);
    let step = shared.step::<THREADS>(params);
    step.leave_state_shares(state_shares);
    let has_both = D == 64 && step.delta;
    step.for_own_readers(|by_keys| {
        step.leave_pair_shares(by_keys, if has_both && !by_keys { pair_shares[1] } else { pair_shares[0] })
    });
    step.stage_key_gradients(key_gradients);

    sync_threads(THREADS);
    if is_warp(step.warpgroup, GATES_WARP) {
        step.store_gate_gradients();
    }
    step.store_key_gradients();
    sync_threads(THREADS);
    grad_state
}
