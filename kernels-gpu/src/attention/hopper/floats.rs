//! The Hopper kernel on floats. Its keys are codes already, and TMA brings the values as they are.

use super::consumer::{Consumer, Queries};
use super::{HopperParams, KeyStage, KeyTiles, Work, key_origin};
use crate::arch::{
    Half, elect_one, grow_registers, kernel, lane_id, load_global, pin_struct, prefetch_l2, rolled, shrink_registers,
    sync_warp,
};
use crate::attention::floats::{GROUPED_KEYS, Shifts, quantize_queries};
use crate::attention::job::StashedJob;
use crate::attention::tile_softmax::{Scaling, TileSoftmax};
use crate::attention::{Params, channel_at};
use crate::dtype::type_of;
use crate::tile::{Arrivals, Ring, Slot, Stages, Tile, WARPGROUP, Warpgroup, init_barriers};
use crate::{Block, DType, Maps, TensorMap};

/// Tensor maps of [`ATTENTION_FLOATS_HOPPER`], each `(channels, S, heads, B)`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct FloatMaps {
    pub k: TensorMap,
    pub v: TensorMap,
    /// v again, with panels of one row.
    pub v_rows: TensorMap,
}

// SAFETY: it is `repr(C)`, and every field is a map.
unsafe impl Maps for FloatMaps {}

/// Settings of [`ATTENTION_FLOATS_HOPPER`].
pub struct FloatHopperSettings {
    /// The type of q and v.
    pub dtype: DType,
    /// The largest D, and the channels of the codes.
    pub key_dim: usize,
    /// The largest Dv.
    pub value_dim: usize,
    /// Queries in a job.
    pub block_q: usize,
    /// Keys in a tile.
    pub block_k: usize,
    /// Stages of keys, and of values.
    pub stages: usize,
    /// Whether the consumers have registers to spare for their queries' codes.
    pub q_in_registers: bool,
}

kernel! {
    /// A persistent grid.
    pub static ATTENTION_FLOATS_HOPPER: Hopper<FloatMaps, HopperParams> = |S: FloatHopperSettings| attend::<
        type_of!(S.dtype),
        { S.block_q },
        { S.block_k },
        { S.key_dim },
        { S.key_dim.next_multiple_of(128) },
        { S.value_dim },
        { S.stages },
        { S.q_in_registers },
    >;
    ATTENTION_FLOATS_HOPPER_BF16_64 {
        dtype: DType::BF16, key_dim: 64, value_dim: 64, block_q: 192, block_k: 128, stages: 5, q_in_registers: false
    }
    ATTENTION_FLOATS_HOPPER_BF16_128 {
        dtype: DType::BF16, key_dim: 128, value_dim: 128, block_q: 192, block_k: 64, stages: 6, q_in_registers: true
    }
    ATTENTION_FLOATS_HOPPER_BF16_256 {
        dtype: DType::BF16, key_dim: 256, value_dim: 256, block_q: 128, block_k: 64, stages: 3, q_in_registers: false
    }
    ATTENTION_FLOATS_HOPPER_F16_64 {
        dtype: DType::F16, key_dim: 64, value_dim: 64, block_q: 192, block_k: 128, stages: 5, q_in_registers: false
    }
    ATTENTION_FLOATS_HOPPER_F16_128 {
        dtype: DType::F16, key_dim: 128, value_dim: 128, block_q: 192, block_k: 64, stages: 6, q_in_registers: true
    }
    ATTENTION_FLOATS_HOPPER_F16_256 {
        dtype: DType::F16, key_dim: 256, value_dim: 256, block_q: 128, block_k: 64, stages: 3, q_in_registers: false
    }
}

#[repr(C)]
struct Shared<T, const BLOCK_Q: usize, const KEYS: usize, const WIDTH: usize, const DV: usize, const STAGES: usize> {
    q: Tile<i8, BLOCK_Q, WIDTH>,
    keys: Ring<KeyStage<KEYS, WIDTH, ()>, STAGES>,
    values: Ring<Tile<T, KEYS, DV>, STAGES>,
    jobs: Ring<Work, 2>,
    shifts: Shifts,
}

// SAFETY: it holds only shared cells.
unsafe impl<T, const BLOCK_Q: usize, const KEYS: usize, const WIDTH: usize, const DV: usize, const STAGES: usize> Block
    for Shared<T, BLOCK_Q, KEYS, WIDTH, DV, STAGES>
{
    const THREADS: u32 = (BLOCK_Q as u32 / 64 + 1) * WARPGROUP;
}

fn attend<
    T: Half,
    const BLOCK_Q: usize,
    const KEYS: usize,
    const D: usize,
    const WIDTH: usize,
    const DV: usize,
    const STAGES: usize,
    const Q_IN_REGISTERS: bool,
>(
    maps: &FloatMaps,
    params: &HopperParams,
    shared: &Shared<T, BLOCK_Q, KEYS, WIDTH, DV, STAGES>,
) {
    let consumers = BLOCK_Q as u32 / 64;
    init_barriers((consumers + 1) * WARPGROUP, || {
        let arrivals = Arrivals { full: 1, prepared: 0, empty: 4 * consumers };
        shared.jobs.init(arrivals);
        shared.keys.init(arrivals);
        shared.values.init(arrivals);
    });

    let warpgroup = Warpgroup::current();
    if warpgroup.index == consumers {
        shrink_registers::<32>();
        if warpgroup.warp == 0 {
            produce(maps, params, shared.jobs.slots(), shared.keys.slots(), shared.values.slots());
        }
        return;
    }
    if consumers == 3 {
        grow_registers::<160>()
    } else {
        grow_registers::<232>()
    }
    let mut jobs = shared.jobs.slots();
    let mut consumer = Consumer { params, keys: shared.keys.slots(), values: shared.values.slots() };
    loop {
        let work = jobs.advance().wait_full();
        let Some(tiles) = work.tiles() else { return };
        let p = &pin_struct(&params.op);
        let own = work.own_rows(p, Some(&shared.shifts));
        if !Q_IN_REGISTERS {
            warpgroup.sync();
        }
        let factors = quantize_queries::<T, D, _, _>(own, &shared.q);
        if !Q_IN_REGISTERS {
            warpgroup.publish();
        }
        let q = Queries::<_, _, D>::new(&shared.q, warpgroup, Q_IN_REGISTERS);
        consumer.attend(&work, tiles, q, TileSoftmax::<T>::new(Scaling::Group, factors, own));
        work.release();
    }
}

/// The producer warp. It has few registers, so it reads the job back from its stage.
fn produce<'a, T: 'a, const KEYS: usize, const WIDTH: usize, const DV: usize>(
    maps: &FloatMaps,
    params: &HopperParams,
    mut jobs: impl Stages<'a, Work>,
    mut keys: impl Stages<'a, KeyStage<KEYS, WIDTH, ()>>,
    mut values: impl Stages<'a, Tile<T, KEYS, DV>>,
) {
    params.for_each_job(|p, job, split| {
        let tiles = KeyTiles::covering::<KEYS>(job.grouped_keys(p, split, KEYS as u32));
        let work = jobs.advance().wait_empty();
        work.set(job, tiles, 1.0);
        let job = &work.mark_full_and_keep().job;
        prefetch_queries(p, job);

        let mut scale = fetch_scale::<KEYS>(p, job, tiles.first_key);
        for first in (0..tiles.count).map(|tile| tiles.first_key + tile * KEYS as u32) {
            load_keys(maps, keys.advance(), job, first, scale);
            scale = fetch_scale::<KEYS>(p, job, first + KEYS as u32);
            load_values(maps, p, values.advance(), job, first);
        }
    });
    let last = jobs.advance().wait_empty();
    last.set_none();
    last.mark_full();
}

/// Starts bringing the queries into L2, while the consumers are still some tiles from the end of the last job.
fn prefetch_queries(p: &Params, job: &StashedJob) {
    for row in rolled(p.tiling.rows().div_ceil(32)).map(|turn| 32 * turn + lane_id()) {
        let start = p.q.at(channel_at(job.get().query(p, row).at, 0));
        (0..4).for_each(|line| prefetch_l2(start + 128 * u64::from(line), 64 * line < p.key_dim));
    }
}

/// Starts reading the scale of this lane's group, in the tile from key `first` on.
fn fetch_scale<const KEYS: usize>(p: &Params, job: &StashedJob, first: u32) -> f32 {
    let job = job.get();
    let key = first + lane_id() / 4 * GROUPED_KEYS as u32;
    let exists = (key < job.keys.len) & (lane_id() < (4 * KEYS / GROUPED_KEYS) as u32);
    load_global(job.group_scales(p, first) + 4 * u64::from(lane_id()), exists)
}

fn load_keys<const KEYS: usize, const WIDTH: usize>(
    maps: &FloatMaps,
    slot: Slot<KeyStage<KEYS, WIDTH, ()>>,
    job: &StashedJob,
    first: u32,
    scale: f32,
) {
    let origin = key_origin(job.get().dense_at(first));
    let stage = slot.wait_empty();
    stage.scales.k.set(lane_id(), scale);
    sync_warp();
    if elect_one() {
        stage.k.load(&maps.k, origin, stage.full_barrier().expect(size_of_val(&stage.k)));
    }
}

/// A probability of 0 would not hide a NaN after the sequence's last value. So a tile that holds such rows comes row by
/// row, and those rows are read from past the end of v, where TMA reads zeros.
fn load_values<T, const KEYS: usize, const DV: usize>(
    maps: &FloatMaps,
    p: &Params,
    slot: Slot<Tile<T, KEYS, DV>>,
    job: &StashedJob,
    first: u32,
) {
    let job = job.get();
    let is_whole = (first + KEYS as u32 <= job.keys.len) | (job.keys.start + job.keys.len == p.keys.tokens);
    let tile = slot.wait_empty();
    let barrier = tile.full_barrier();
    if elect_one() {
        barrier.expect(size_of_val(&*tile));
        if is_whole {
            tile.load(&maps.v, key_origin(job.dense_at(first)), barrier);
        }
    }
    sync_warp();
    if !is_whole {
        for row in rolled(KEYS as u32 / 32).map(|turn| 32 * turn + lane_id()) {
            let [batch, token, head] = job.dense_at(first + row);
            let token = if first + row < job.keys.len { token } else { p.keys.tokens };
            tile.load_rows(row, &maps.v_rows, key_origin([batch, token, head]), barrier);
        }
    }
}
