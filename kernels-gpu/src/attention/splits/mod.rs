//! Split-KV: where a launch has too few tiles of queries to fill the GPU, each tile's keys are divided into splits.
//! Decode gives a split to a warp, and prefill to a block.
//!
//! | file | launch |
//! |---|---|
//! | `schedule` | lists the tiles that are not empty and shares the splits out, if the host cannot know the lengths |
//! | `combine` | combines the splits of each tile that has several, in a fixed order |

mod combine;
mod schedule;

pub use combine::*;
pub use schedule::*;

use core::ops::Range;

use crate::arch::{load_global, store_global};
use crate::{AnyTensor, Tensor};

/// The splits of a launch. Each tile that is not empty has one or more.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Splits {
    /// `[2]`, if there is a schedule: how many splits are in use, and how many tiles have several.
    pub counts: AnyTensor<1>,
    /// `[splits, 4]`, if there is a schedule: each split's tile, and that tile's first split and count of splits.
    pub owners: AnyTensor<2>,
    /// The same for each tile that has several. An entry with fewer is passed over. Without `counts`, all are written.
    pub divided: AnyTensor<2>,
    /// `[splits × head groups, rows, Dv]`: each split's own output. It is in f32, or on the latent cache in out's type.
    pub partials: Tensor<3>,
    /// `[splits × head groups, rows, 4]`: each split's softmax maximum and sum, and the shift of the row's logits.
    pub statistics: Tensor<3>,
    /// Without a schedule, the splits of every tile.
    pub each: u32,
}

/// A tile and its splits.
#[derive(Clone, Copy)]
pub(super) struct TileSplits {
    pub tile: u32,
    pub first: u32,
    pub count: u32,
}

impl TileSplits {
    fn load(list: &AnyTensor<2>, index: u32) -> Self {
        let [tile, first, count, _]: [u32; 4] = load_global(list.at([index, 0]), true);
        Self { tile, first, count }
    }

    pub fn store(self, list: &AnyTensor<2>, index: u32) {
        store_global(list.at([index, 0]), [self.tile, self.first, self.count, 0], true);
    }
}

impl Splits {
    /// One split for each tile.
    pub fn none() -> Self {
        let (list, results) = (AnyTensor::absent(), Tensor::absent());
        Self {
            counts: AnyTensor::absent(),
            owners: list,
            divided: list,
            partials: results,
            statistics: results,
            each: 1,
        }
    }

    /// How many splits these `tiles` have.
    pub(super) fn in_use(&self, tiles: u32) -> u32 {
        if self.counts.is_given() { load_global(self.counts.at([0]), true) } else { tiles * self.each }
    }

    pub(super) fn owner(&self, split: u32) -> TileSplits {
        if self.counts.is_given() { TileSplits::load(&self.owners, split) } else { self.even(split / self.each.max(1)) }
    }

    /// How many tiles may have several splits, where the list has `room` for so many.
    fn divided_count(&self, room: u32) -> u32 {
        if self.counts.is_given() { load_global(self.counts.at([1]), true) } else { room }
    }

    fn divided_tile(&self, index: u32) -> TileSplits {
        if self.divided.is_given() { TileSplits::load(&self.divided, index) } else { self.even(index) }
    }

    fn even(&self, tile: u32) -> TileSplits {
        TileSplits { tile, first: tile * self.each, count: self.each }
    }
}

/// One of a tile's splits.
#[derive(Clone, Copy)]
pub(super) struct Split {
    /// Its place among them.
    pub index: u32,
    /// How many they are.
    pub count: u32,
}

impl Split {
    /// Its share of the tile's `keys`, in whole `step`s but for the last. The share may start past their end.
    pub(super) fn of(self, keys: Range<u32>, step: u32) -> Range<u32> {
        let length = (keys.len() as u32).div_ceil(self.count.max(1)).next_multiple_of(step);
        let start = keys.start + self.index * length;
        start..keys.end.min(start.saturating_add(length))
    }
}
