//! Prefill on Hopper: Q Kᵀ by `wgmma` on int8, and P V in 16 bits.
//!
//! Blocks are persistent, and draw jobs of 128 or 192 queries from a counter. They are warp-specialized: one producer warp
//! finds each job and starts every copy, and two or three consumer warpgroups attend for 64 queries each.
//!
//! | file | what it holds |
//! |---|---|
//! | `consumer` | the consumers' main loop |
//! | `codes` | the kernel on codes, in which three more warps convert V |
//! | `floats` | the kernel on floats, whose consumers quantize their own queries |
//!
//! A consumer is one long chain of latencies, so three with small tiles beat two with large ones. Running a tile's
//! softmax under the last tile's product is FlashAttention-3's idea.

mod codes;
mod consumer;
mod floats;

pub use codes::*;
pub use floats::*;

use super::Params;
use super::job::{Job, StashedJob};
use super::splits::Split;
use super::tile_softmax::TileScales;
use crate::arch::{atomic_increment, block_idx, grid_dim, lane_id, pin_struct, sync_warp, warp_shuffle_idx};
use crate::tile::{Array, Tile};
use crate::{AnyTensor, Tensor};

/// Parameters of the Hopper kernels.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HopperParams {
    /// The call.
    pub op: Params,
    /// The number of the next job that no block has. It is needed only if there may be more jobs than blocks.
    pub counter: AnyTensor<1>,
    /// `[blocks, flush_floats]`, for the accumulator flush. It is needed only past `FLUSH_KEYS` keys.
    pub flushed: Tensor<2>,
    /// Rows in the panels of k's and v's maps: a power of two that divides a tile's keys, and a page's. Only the kernel
    /// on codes reads it.
    pub panel_rows: u32,
}

impl HopperParams {
    /// The tile scheduler, which the producer warp runs: it `take`s each of the block's jobs.
    fn for_each_job(&self, mut take: impl FnMut(&Params, Job, Split)) {
        let mut number = block_idx();
        loop {
            let p = &pin_struct(&self.op);
            let splits = p.splits.in_use(p.tiling.tiles);
            let jobs = splits * p.tiling.head_groups;
            let is_last = (number >= jobs) | (jobs <= grid_dim());
            if let Some((job, split)) = Job::find(p, number, splits) {
                take(p, job, split);
            }
            if is_last {
                break;
            }
            number = warp_shuffle_idx(if lane_id() == 0 { atomic_increment(self.counter.address) } else { 0 }, 0);
        }
    }
}

/// TMA's origin for a key's index.
fn key_origin([row, token, head]: [u32; 3]) -> [u32; 4] {
    [0, token, head, row]
}

/// A tile of keys. Codes fill whole panels, `WIDTH` channels, and TMA pads shorter rows with zeros.
#[repr(C)]
struct KeyStage<const KEYS: usize, const WIDTH: usize, V> {
    k: Tile<i8, KEYS, WIDTH>,
    /// The values, if they come as codes.
    v: V,
    scales: TileScales<KEYS>,
}

/// A job's tiles of keys.
#[derive(Clone, Copy)]
pub(super) struct KeyTiles {
    pub first_key: u32,
    /// At least 1, even if no key is visible.
    pub count: u32,
}

impl KeyTiles {
    pub fn covering<const KEYS: usize>(keys: core::ops::Range<u32>) -> Self {
        Self { first_key: keys.start, count: (keys.len() as u32).div_ceil(KEYS as u32).max(1) }
    }
}

/// What the producer tells the other roles: the next job, or that there is none.
#[repr(C)]
pub(super) struct Work {
    pub job: StashedJob,
    tiles: Array<u32, 2>,
    /// The scale that all values share, or 1.
    v_scale: Array<f32, 1>,
}

impl Work {
    /// The whole warp calls this.
    pub fn set(&self, job: Job, tiles: KeyTiles, v_scale: f32) {
        // Its own reads of the stage's last job come first.
        sync_warp();
        if lane_id() == 0 {
            self.tiles.set_many(0, [tiles.count, tiles.first_key]);
            self.v_scale.set(0, v_scale);
        }
        self.job.set_in_warp(job);
    }

    pub fn set_none(&self) {
        if lane_id() == 0 {
            self.tiles.set(0, 0);
        }
    }

    pub fn tiles(&self) -> Option<KeyTiles> {
        let [count, first_key] = self.tiles.get_many(0);
        // The shuffle tells `ptxas` that the loops over jobs and tiles are uniform.
        let count = warp_shuffle_idx(count, 0);
        (count > 0).then_some(KeyTiles { first_key: warp_shuffle_idx(first_key, 0), count })
    }
}
