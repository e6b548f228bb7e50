//! Prefill on Hopper: scores by `wgmma` on int8, and the values mixed in f16.
//!
//! Blocks stay resident, and draw jobs of 128 queries of one head from a counter. Their warps have three roles:
//!
//! | warps | file | what they do |
//! |---|---|---|
//! | 1 | `loader` | finds each job, and loads its queries and its tiles of codes |
//! | 3 | `widener` | turns the values' codes into f16 |
//! | 2 × 4 | `consumer` | take 64 queries each, and use the tensor cores in turn |
//!
//! Taking turns is FlashAttention-3's idea.

mod consumer;
mod loader;
mod parking;
mod widener;

pub use parking::{STRETCH_KEYS, parking_floats};

use super::Params;
use super::job::Job;
use crate::arch::{F16, grow_registers, kernel, shrink_registers, warp_shuffle_idx};
use crate::sequences::Span;
use crate::tile::{Array, Ring, Tile, WARPGROUP, Warpgroup, init_barriers};
use crate::{Block, Maps, Tensor, TensorMap};

/// Queries in a job, and rows in the panels of q's map.
pub const HOPPER_QUERIES: u32 = QUERIES as u32;

const QUERIES: usize = 128;
const CONSUMERS: u32 = QUERIES as u32 / 64;
const WIDENERS: u32 = 3;
const THREADS: u32 = (CONSUMERS + 1) * WARPGROUP;

/// Tensor maps of the Hopper kernels, each `(channels, S, heads, B)`.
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

/// Parameters of the Hopper kernels.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HopperParams {
    /// The call.
    pub op: Params,
    /// The number of the next job that no block has. It is needed only if there are more jobs than blocks.
    pub counter: Tensor<1>,
    /// `[blocks, parking_floats]`. It is needed only if a job can have more keys than a stretch.
    pub parking: Tensor<2>,
    /// All heads' tiles of queries.
    pub jobs: u32,
    /// Rows in the panels of k's and v's maps: a power of two that divides a tile's keys, and a page's.
    pub panel_rows: u32,
}

macro_rules! variants {
    ($($per_head:ident, $per_token:ident = $($size:literal),*;)*) => {
        kernel! {$(
            /// The numbers are the largest D and Dv. k and v are scaled per head.
            $per_head: <HopperMaps, HopperParams> = hopper attend::<$($size,)* false>;
            /// The same with any scales.
            $per_token: <HopperMaps, HopperParams> = hopper attend::<$($size,)* true>;
        )*}
    };
}

variants! {
    ATTENTION_HOPPER_64, ATTENTION_HOPPER_64_PER_TOKEN = 64, 64, 128, 128, 128, 2;
    ATTENTION_HOPPER_128, ATTENTION_HOPPER_128_PER_TOKEN = 128, 128, 128, 128, 128, 2;
    ATTENTION_HOPPER_192_128, ATTENTION_HOPPER_192_128_PER_TOKEN = 192, 128, 256, 128, 64, 2;
    ATTENTION_HOPPER_256, ATTENTION_HOPPER_256_PER_TOKEN = 256, 256, 256, 256, 64, 1;
}

/// A job's queries. Codes fill whole panels, `WIDTH` channels, and TMA pads shorter rows with zeros.
#[repr(C)]
struct Queries<const WIDTH: usize> {
    codes: Tile<i8, QUERIES, WIDTH>,
    /// What turns each query's scores into base-2 logits, but for a scale of each key's own.
    factors: Array<f32, QUERIES>,
    posted: Posted,
}

/// A tile of keys and values as they are stored.
#[repr(C)]
struct Codes<const KEYS: usize, const K_WIDTH: usize, const V_WIDTH: usize> {
    k: Tile<i8, KEYS, K_WIDTH>,
    v: Tile<i8, KEYS, V_WIDTH>,
    k_scale: Array<f32, KEYS>,
    v_scale: Array<f32, KEYS>,
}

#[repr(C)]
struct Shared<const DV: usize, const K_WIDTH: usize, const V_WIDTH: usize, const KEYS: usize, const JOBS: usize> {
    queries: Ring<Queries<K_WIDTH>, JOBS>,
    codes: Ring<Codes<KEYS, K_WIDTH, V_WIDTH>, 3>,
    values: Ring<Tile<F16, KEYS, DV>, 2>,
}

impl<const DV: usize, const KW: usize, const VW: usize, const KEYS: usize, const JOBS: usize> Block
    for Shared<DV, KW, VW, KEYS, JOBS>
{
    const THREADS: u32 = THREADS;
}

/// A job, and its tiles of keys.
#[derive(Clone, Copy)]
struct Work {
    job: Job,
    first_key: u32,
    /// At least 1, even if no key is visible.
    tiles: u32,
    /// The values' scale, if they share one.
    v_scale: f32,
}

/// What the loader tells the other roles: the next work, or that there is none. They need no more of a job than this.
struct Posted(Array<u32, 12>);

impl Posted {
    fn set(&self, Work { job, first_key, tiles, v_scale }: Work) {
        self.0.set_many(0, [tiles, first_key, v_scale.to_bits(), job.head]);
        self.0.set_many(4, [job.queries.row, job.queries.start, job.queries.len, job.first_query]);
        self.0.set_many(8, [job.keys.len, job.first_key]);
    }

    fn set_none(&self) {
        self.0.set(0, 0);
    }

    fn get(&self) -> Option<Work> {
        let [tiles, first_key, v_scale, head] = self.0.get_many(0);
        let ([row, start, len, first_query], [keys, first_visible]) = (self.0.get_many(4), self.0.get_many(8));
        let (queries, keys) = (Span { row, start, len }, Span { row: 0, start: 0, len: keys });
        let job = Job { sequence: 0, head, kv_head: 0, queries, first_query, keys, first_key: first_visible };
        // The shuffle tells `ptxas` that the loops over jobs and tiles are uniform.
        let tiles = warp_shuffle_idx(tiles, 0);
        (tiles > 0).then_some(Work { job, first_key, tiles, v_scale: f32::from_bits(v_scale) })
    }
}

/// Shared memory holds codes of `KW` and `VW` channels, tiles of `KEYS` keys, and the queries of `JOBS` jobs.
fn attend<
    const D: usize,
    const DV: usize,
    const KW: usize,
    const VW: usize,
    const KEYS: usize,
    const JOBS: usize,
    const PER_TOKEN: bool,
>(
    maps: &HopperMaps,
    p: &HopperParams,
    shared: &Shared<DV, KW, VW, KEYS, JOBS>,
) {
    init_barriers(THREADS, || {
        shared.queries.init(2, 0, 4 * CONSUMERS + WIDENERS);
        shared.codes.init(1 + u32::from(PER_TOKEN), 0, 4 * CONSUMERS + WIDENERS);
        shared.values.init(WIDENERS, 0, 4 * CONSUMERS);
    });

    let team = Warpgroup::current();
    if team.index < CONSUMERS {
        match CONSUMERS {
            2 => grow_registers::<224>(),
            3 => grow_registers::<152>(),
            _ => grow_registers::<104>(),
        }
        shared.consume::<D, PER_TOKEN>(p, team);
    } else {
        shrink_registers::<56>();
        if team.warp < WIDENERS { shared.widen(team.warp) } else { shared.load::<PER_TOKEN>(maps, p) }
    }
}
