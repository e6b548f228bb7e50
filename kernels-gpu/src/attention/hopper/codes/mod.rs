//! The Hopper kernel on codes. Beside the `producer` warp, three warps `convert_v` to f16.

mod convert_v;
mod producer;

use self::convert_v::convert_values;
use super::consumer::{Consumer, Queries};
use super::{HopperParams, KeyStage, Work};
use crate::arch::{F16, grow_registers, kernel, pin_struct, shrink_registers};
use crate::attention::tile_softmax::{Scaling, TileSoftmax};
use crate::tile::{Array, Arrivals, Ring, Stages, Tile, WARPGROUP, Warpgroup, init_barriers};
use crate::{Block, Maps, TensorMap};

/// Keys in a tile.
pub const HOPPER_KEYS: u32 = KEYS as u32;

const KEYS: usize = 64;
const CONVERT_WARPS: u32 = 3;

/// Tensor maps of [`ATTENTION_HOPPER`]: `(channels, heads, S, B)` for q, and `(channels, S, heads, B)` for k and v.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct HopperMaps {
    pub q: TensorMap,
    pub k: TensorMap,
    pub v: TensorMap,
}

// SAFETY: it is `repr(C)`, and every field is a map.
unsafe impl Maps for HopperMaps {}

/// Settings of [`ATTENTION_HOPPER`].
pub struct HopperSettings {
    /// The largest D.
    pub key_dim: usize,
    /// The largest Dv.
    pub value_dim: usize,
    /// Whether k and v may have a scale for each token, and not only for each head.
    pub per_token: bool,
    /// Queries in a job.
    pub block_q: usize,
    /// Stages of queries.
    pub q_stages: usize,
    /// Stages of k's and v's codes.
    pub kv_stages: usize,
    /// Stages of v in f16.
    pub v_stages: usize,
}

kernel! {
    /// A persistent grid.
    pub static ATTENTION_HOPPER: Hopper<HopperMaps, HopperParams> = |S: HopperSettings| Shared::<
        { S.block_q },
        { S.key_dim.next_multiple_of(128) },
        { S.value_dim.next_multiple_of(128) },
        { S.value_dim },
        { S.q_stages },
        { S.kv_stages },
        { S.v_stages },
    >::attend::<{ S.key_dim }, { S.per_token }>;
    ATTENTION_HOPPER_64 {
        key_dim: 64, value_dim: 64, per_token: false, block_q: 192, q_stages: 2, kv_stages: 5, v_stages: 4
    }
    ATTENTION_HOPPER_64_PER_TOKEN {
        key_dim: 64, value_dim: 64, per_token: true, block_q: 192, q_stages: 2, kv_stages: 5, v_stages: 4
    }
    ATTENTION_HOPPER_128 {
        key_dim: 128, value_dim: 128, per_token: false, block_q: 192, q_stages: 2, kv_stages: 5, v_stages: 4
    }
    ATTENTION_HOPPER_128_PER_TOKEN {
        key_dim: 128, value_dim: 128, per_token: true, block_q: 192, q_stages: 2, kv_stages: 5, v_stages: 4
    }
    ATTENTION_HOPPER_192_128 {
        key_dim: 192, value_dim: 128, per_token: false, block_q: 128, q_stages: 2, kv_stages: 4, v_stages: 3
    }
    ATTENTION_HOPPER_192_128_PER_TOKEN {
        key_dim: 192, value_dim: 128, per_token: true, block_q: 128, q_stages: 2, kv_stages: 4, v_stages: 3
    }
    ATTENTION_HOPPER_256 {
        key_dim: 256, value_dim: 256, per_token: false, block_q: 128, q_stages: 1, kv_stages: 3, v_stages: 2
    }
    ATTENTION_HOPPER_256_PER_TOKEN {
        key_dim: 256, value_dim: 256, per_token: true, block_q: 128, q_stages: 1, kv_stages: 3, v_stages: 2
    }
}

/// A job, and its queries.
#[repr(C)]
struct QueryStage<const ROWS: usize, const WIDTH: usize> {
    codes: Tile<i8, ROWS, WIDTH>,
    /// What turns each query's scores into base-2 logits, but for a scale of each key's own.
    factors: Array<f32, ROWS>,
    work: Work,
}

/// A tile of keys and values as they are stored.
type CodeStage<const K_WIDTH: usize, const V_WIDTH: usize> = KeyStage<KEYS, K_WIDTH, Tile<i8, KEYS, V_WIDTH>>;

#[repr(C)]
struct Shared<
    const BLOCK_Q: usize,
    const K_WIDTH: usize,
    const V_WIDTH: usize,
    const DV: usize,
    const Q_STAGES: usize,
    const KV_STAGES: usize,
    const V_STAGES: usize,
> {
    jobs: Ring<QueryStage<BLOCK_Q, K_WIDTH>, Q_STAGES>,
    codes: Ring<CodeStage<K_WIDTH, V_WIDTH>, KV_STAGES>,
    values: Ring<Tile<F16, KEYS, DV>, V_STAGES>,
}

// SAFETY: it holds only shared cells.
unsafe impl<
    const BLOCK_Q: usize,
    const K_WIDTH: usize,
    const V_WIDTH: usize,
    const DV: usize,
    const Q_STAGES: usize,
    const KV_STAGES: usize,
    const V_STAGES: usize,
> Block for Shared<BLOCK_Q, K_WIDTH, V_WIDTH, DV, Q_STAGES, KV_STAGES, V_STAGES>
{
    const THREADS: u32 = (BLOCK_Q as u32 / 64 + 1) * WARPGROUP;
}

impl<
    const BLOCK_Q: usize,
    const K_WIDTH: usize,
    const V_WIDTH: usize,
    const DV: usize,
    const Q_STAGES: usize,
    const KV_STAGES: usize,
    const V_STAGES: usize,
> Shared<BLOCK_Q, K_WIDTH, V_WIDTH, DV, Q_STAGES, KV_STAGES, V_STAGES>
{
    fn attend<const D: usize, const PER_TOKEN: bool>(maps: &HopperMaps, p: &HopperParams, shared: &Self) {
        let Self { jobs, codes, values } = shared;
        let consumers = BLOCK_Q as u32 / 64;
        init_barriers(Self::THREADS, || {
            let readers = 4 * consumers + CONVERT_WARPS;
            jobs.init(Arrivals { full: 2, prepared: 0, empty: readers });
            codes.init(Arrivals { full: 1 + u32::from(PER_TOKEN), prepared: 0, empty: readers });
            values.init(Arrivals { full: CONVERT_WARPS, prepared: 0, empty: 4 * consumers });
        });

        let warpgroup = Warpgroup::current();
        if warpgroup.index < consumers {
            if consumers == 3 {
                grow_registers::<152>()
            } else {
                grow_registers::<224>()
            }
            shared.consume::<D>(p, warpgroup, if PER_TOKEN { Scaling::TokenInUnits } else { Scaling::Head });
        } else {
            shrink_registers::<56>();
            match warpgroup.warp < CONVERT_WARPS {
                true => convert_values(warpgroup.warp, PER_TOKEN, jobs.slots(), codes.slots(), values.slots()),
                false => producer::load::<_, _, _, PER_TOKEN>(maps, p, jobs.slots(), codes.slots()),
            }
        }
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn consume<const D: usize>(&self, params: &HopperParams, warpgroup: Warpgroup, scaling: Scaling) {
        let mut jobs = self.jobs.slots();
        let mut consumer = Consumer { params, keys: self.codes.slots(), values: self.values.slots() };
        loop {
            let stage = jobs.advance().wait_full();
            let Some(tiles) = stage.work.tiles() else { return };
            let p = &pin_struct(&params.op);
            let own = stage.work.own_rows(p, None);
            let softmax = TileSoftmax::new(scaling, own.rows().map(|row| stage.factors.get(row)), own);
            consumer.attend(&stage.work, tiles, Queries::<_, _, D>::new(&stage.codes, warpgroup, D == 64), softmax);
            stage.release();
        }
    }
}
