//! The two ways of a chunk's outputs from the staging tile to global memory: as they are, or through the mixer's norm.

use core::array::from_fn;

use super::{ChunkedMaps, origin};
use crate::Tensor;
use crate::arch::{Half, load_global, prefetch_l2, store_global, sync_threads};
use crate::linear::chunk::{StashedWork, Work};
use crate::linear::{CHUNK, GatedNorm, Job, Params, dot};
use crate::tile::{Tile, WARPGROUP, Warpgroup, lanes_sum, narrow_chunk, widen_chunk};

/// The steps that the state warpgroups take for each chunk, from token `first` on.
pub(super) trait Epilogue<T> {
    /// Starts reading what else the chunk's outputs need.
    fn fetch(&mut self, _first: u32) {}

    /// Has the warpgroup `fill` its panel of the staging tile.
    fn stage(&self, first: u32, fill: impl FnOnce(&Tile<T, 64, 64>));

    /// Does what is left, once the chunk's stage is released.
    fn finish_chunk(&self, _first: u32) {}

    /// Follows the last chunk.
    fn finish(self);
}

/// Each warpgroup sends its own panel off.
pub(super) struct TmaEpilogue<'a, T> {
    p: &'a Params,
    maps: &'a ChunkedMaps,
    job: &'a Job,
    first_column: u32,
    panel: &'a Tile<T, 64, 64>,
    warpgroup: Warpgroup,
}

impl<'a, T: Half> TmaEpilogue<'a, T> {
    pub fn new<const V: usize>(
        p: &'a Params,
        maps: &'a ChunkedMaps,
        work: &'a Work,
        staging: &'a Tile<T, 64, V>,
        warpgroup: Warpgroup,
    ) -> Self {
        let first_column = work.first_column + 64 * warpgroup.index;
        Self { p, maps, job: &work.segment.job, first_column, panel: staging.panel(warpgroup.index), warpgroup }
    }
}

impl<T: Half> Epilogue<T> for TmaEpilogue<'_, T> {
    fn stage(&self, first: u32, fill: impl FnOnce(&Tile<T, 64, 64>)) {
        let send = || {
            if self.job.span.len - first >= CHUNK {
                self.panel.store(&self.maps.out, origin(self.job.value_at(first, self.first_column)));
            }
        };
        self.warpgroup.store_staged(|| fill(self.panel), send);
    }

    /// Stores the last chunk, if it is partial. TMA clips at the tensor's end, not at a sequence's.
    fn finish(self) {
        let Self { p, job, first_column, panel, warpgroup, .. } = self;
        let tokens = job.span.len % CHUNK;
        panel.for_each_chunk(0..tokens, warpgroup, |row, column| {
            let address = p.out.at(job.value_at(job.span.len - tokens + row, first_column + column));
            store_global(address, panel.chunk(row, column), first_column + column < p.value_dim);
        });
        warpgroup.finish_stores();
    }
}

/// The state warpgroups together read the tile by rows. Sixteen lanes share a token, with eight channels each.
pub(super) struct NormEpilogue<'a, T, const V: usize> {
    p: &'a Params,
    norm: &'a GatedNorm,
    work: &'a StashedWork,
    staging: &'a Tile<T, 64, V>,
    warpgroup: Warpgroup,
    z: [[u32; 4]; PASSES],
}

const NORM_THREADS: u32 = 2 * WARPGROUP;
const TOKENS_PER_PASS: u32 = NORM_THREADS / 16;
const PASSES: usize = (CHUNK / TOKENS_PER_PASS) as usize;

impl<'a, T: Half, const V: usize> NormEpilogue<'a, T, V> {
    pub fn new(
        p: &'a Params,
        norm: &'a GatedNorm,
        work: &'a StashedWork,
        staging: &'a Tile<T, 64, V>,
        warpgroup: Warpgroup,
    ) -> Self {
        Self { p, norm, work, staging, warpgroup, z: [[0; 4]; PASSES] }
    }

    /// What gives the address in `x` of the thread's channels in each pass over the chunk from token `first` on, and whether
    /// they exist.
    fn places(&self, x: &Tensor<4>, first: u32) -> impl Fn(usize) -> (u64, bool) + use<T, V> {
        let [row, column] = own_corner(self.warpgroup.pinned());
        let job = self.work.get().segment.job;
        let start = x.at(job.value_at(first + row, column));
        let stride = x.strides[1];
        let tokens = if column < self.p.value_dim { job.span.len as i32 - (first + row) as i32 } else { 0 };
        move |pass| {
            let further = pass as u32 * TOKENS_PER_PASS;
            (start + u64::from(further) * stride, (further as i32) < tokens)
        }
    }
}

/// The thread's first row and column of the staging tile.
fn own_corner(warpgroup: Warpgroup) -> [u32; 2] {
    [warpgroup.index * (WARPGROUP / 16) + warpgroup.thread / 16, warpgroup.thread % 16 * 8]
}

impl<T: Half, const V: usize> Epilogue<T> for NormEpilogue<'_, T, V> {
    fn fetch(&mut self, first: u32) {
        let place = self.places(&self.norm.z, first);
        self.z = from_fn(|pass| load_global(place(pass).0, place(pass).1));
        (PASSES..2 * PASSES).for_each(|next_chunks| prefetch_l2(place(next_chunks).0, place(next_chunks).1));
    }

    fn stage(&self, _: u32, fill: impl FnOnce(&Tile<T, 64, 64>)) {
        sync_threads(NORM_THREADS);
        fill(self.staging.panel(self.warpgroup.index));
    }

    fn finish_chunk(&self, first: u32) {
        let widen = widen_chunk::<T>;
        let place = self.places(&self.p.out, first);
        let [row, column] = own_corner(self.warpgroup.pinned());
        let weights = &self.norm.weight;
        let weights = weights.fetch_in_rows(|i| (weights.at([column]), i as u32, column < self.p.value_dim));
        sync_threads(NORM_THREADS);
        let rows: [_; PASSES] = from_fn(|pass| widen(self.staging.chunk(row + pass as u32 * TOKENS_PER_PASS, column)));
        let squares = rows.map(|out| lanes_sum::<16>(dot(&out, &out)));
        let weights = weights.all();
        for pass in 0..PASSES {
            let normed = self.norm.apply(self.p, rows[pass], squares[pass], weights, widen(self.z[pass]));
            store_global(place(pass).0, narrow_chunk::<T>(normed), place(pass).1);
        }
    }

    fn finish(self) {}
}
