//! The consumer warpgroups. Each attends for 64 queries of a job.
//!
//! The main loop is software-pipelined. One step issues Q Kᵀ of a tile together with P V of the tile before, and runs
//! the first one's softmax under the second product.

use core::mem::replace;

use super::{HopperParams, KeyStage, KeyTiles, Work};
use crate::arch::{Half, shared_address, sync_warp, thread_idx, warp_shuffle_idx};
use crate::attention::Params;
use crate::attention::epilogue::store_rows;
use crate::attention::floats::Shifts;
use crate::attention::flush::{AccumulatorFlush, FLUSH_KEYS};
use crate::attention::scores::warp_scores;
use crate::attention::tile_softmax::{OwnRows, TileScales, TileSoftmax};
use crate::tile::{
    Acc, Codes, Frag, Fragments, Full, InFlight, Major, Side, Slot, Stages, Tile, WARPGROUP, Warpgroup, multiply,
};

impl Work {
    /// The calling consumer thread's rows of the job.
    pub fn own_rows<'a>(&'a self, p: &'a Params, shifts: Option<&'a Shifts>) -> OwnRows<'a> {
        OwnRows { p, job: &self.job, shifts, warp_tiles: 1, tile: 0 }
    }

    /// How many of the job's `tiles` this warpgroup takes. Under a causal mask the later ones are only for later queries,
    /// and a warpgroup with no queries takes just the first.
    fn own_tiles<const KEYS: usize>(&self, p: &Params, tiles: KeyTiles, warpgroup: Warpgroup) -> u32 {
        let job = self.job.get();
        let first_row = 64 * warpgroup.index;
        let end = if job.reaches(p, first_row) { job.visible(p, first_row + 63).end } else { 0 };
        warp_shuffle_idx(KeyTiles::covering::<KEYS>(tiles.first_key..end).count.min(tiles.count), 0)
    }
}

/// How many tiles from key `first` on need no mask and no cap, in the calling warpgroup.
fn plain_tiles<const KEYS: usize>(own: OwnRows, first: u32) -> u32 {
    let job = own.job.get();
    let [upper, lower] = [0, 63].map(|row| job.visible(own.p, thread_idx() / WARPGROUP * 64 + row));
    if own.p.has_cap() | (first < lower.start) { 0 } else { upper.end.saturating_sub(first) / KEYS as u32 }
}

/// A warpgroup's queries.
#[derive(Clone, Copy)]
pub struct Queries<'a, const BLOCK_Q: usize, const WIDTH: usize, const D: usize> {
    tile: &'a Tile<i8, BLOCK_Q, WIDTH>,
    warpgroup: Warpgroup,
    /// From shared memory, a product with 64 keys reads as many bytes of queries as of keys.
    registers: Option<Codes<D>>,
}

impl<'a, const BLOCK_Q: usize, const WIDTH: usize, const D: usize> Queries<'a, BLOCK_Q, WIDTH, D> {
    pub fn new(tile: &'a Tile<i8, BLOCK_Q, WIDTH>, warpgroup: Warpgroup, in_registers: bool) -> Self {
        let shared = Self { tile, warpgroup, registers: None };
        Self { registers: in_registers.then(|| Codes::read(shared.fragments())), ..shared }
    }

    fn fragments(&self) -> Fragments<'a, i8> {
        self.tile.fragments(Side::A, Major::K, thread_idx() / 32 * 16, 0)
    }

    /// Starts Q Kᵀ.
    fn score<const KEYS: usize>(&self, k: &Tile<i8, KEYS, WIDTH>) -> InFlight<KEYS, i32> {
        // It is 0. The descriptors of wide queries would be hoisted out of the loop, and `ptxas` has too few uniform
        // registers for that.
        let unknown = if D > 128 { shared_address(k) >> 31 } else { 0 };
        let k = k.transposed().part::<D, KEYS>(0, 0);
        match self.registers {
            Some(codes) => multiply(codes, k),
            None => multiply(self.tile.matrix().part::<64, D>(64 * (self.warpgroup.index + unknown), 0), k),
        }
    }

    /// The same within one warp, for one whose scores have made way for probabilities that did not fit.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn score_again<const KEYS: usize>(&self, k: &Tile<i8, KEYS, WIDTH>) -> Acc<KEYS, i32> {
        let [scores] = warp_scores::<D, KEYS, 1>([self.fragments(), k.fragments(Side::B, Major::K, 0, 0)], 0, 0);
        scores
    }
}

/// A consumer's places in the rings of keys and of values.
pub struct Consumer<'p, K, V> {
    pub params: &'p HopperParams,
    pub keys: K,
    pub values: V,
}

impl<K, V> Consumer<'_, K, V> {
    /// Attends over a job's `tiles`, and stores the result.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn attend<
        'a,
        T: Half,
        X: 'a,
        const BLOCK_Q: usize,
        const KEYS: usize,
        const WIDTH: usize,
        const D: usize,
        const DV: usize,
    >(
        &mut self,
        work: &Work,
        tiles: KeyTiles,
        q: Queries<BLOCK_Q, WIDTH, D>,
        softmax: TileSoftmax<T>,
    ) where
        K: Stages<'a, KeyStage<KEYS, WIDTH, X>>,
        V: Stages<'a, Tile<T, KEYS, DV>>,
    {
        let p = &self.params.op;
        let tiles_per_flush = FLUSH_KEYS / KEYS as u32;
        let flushed = || AccumulatorFlush::<BLOCK_Q>::new(&self.params.flushed, thread_idx());
        let own_tiles = work.own_tiles::<KEYS>(p, tiles, q.warpgroup);

        let mut rows = Rows::start(softmax, &q, self.keys.advance(), tiles.first_key);
        let first_key = |tile: u32| tiles.first_key + tile * KEYS as u32;
        let mut tile = 1;
        let mut awaited = None;
        while tile < own_tiles {
            let mut keys = awaited.take().unwrap_or_else(|| self.keys.advance().wait_full());

            // Most tiles need no mask, no rescale and no flush, and have a tile after them. A warpgroup's warps must all
            // run the same `wgmma` instruction, so `end` depends only on what they share. One that has left this loop for
            // a rescale comes back to it.
            let unmasked = plain_tiles::<KEYS>(rows.softmax.own, first_key(tile));
            let end = (tile + unmasked).min(own_tiles - 1).min(tile.next_multiple_of(tiles_per_flush));
            let end = warp_shuffle_idx(end, 0);
            while tile < end {
                let (fits, next) = rows.try_step_without_rescale(&q, self.values.advance(), &keys, self.keys.advance());
                if !fits {
                    awaited = Some(next);
                    break;
                }
                replace(&mut keys, next).release();
                tile += 1;
            }

            // Then one tile takes the whole online softmax.
            let scores = match awaited {
                Some(_) => q.score_again(&keys.k),
                None => rows.step(&q, self.values.advance(), &keys.k, |_, scoring| scoring.wait_ahead_of::<1>()),
            };
            rows.rescale(scores, first_key(tile), &keys.scales);
            keys.release();
            if tile.is_multiple_of(tiles_per_flush) {
                flushed().flush(&mut rows.softmax.online, &rows.out, tile > tiles_per_flush);
                rows.out = Acc::zero().settled();
            }
            tile += 1;
        }
        let Rows { mut softmax, probabilities, out } = rows;
        let values = self.values.advance().wait_full();
        let mut out = InFlight::new(out).add(probabilities, values.matrix()).wait();
        values.release();

        if own_tiles > tiles_per_flush {
            out = flushed().collect(&mut softmax.online, &out);
        }
        store_rows(&softmax, &out, work.v_scale.get(0), true);

        // Without this, `ptxas` takes the whole loop for divergent, and keeps nothing in uniform registers.
        sync_warp();
        for _ in own_tiles..tiles.count {
            self.keys.advance().skip();
            self.values.advance().skip();
        }
    }
}

/// What a thread carries from one tile of keys to the next.
struct Rows<'a, T, const KEYS: usize, const DV: usize> {
    softmax: TileSoftmax<'a, T>,
    /// The latest tile's, which have not met its values yet.
    probabilities: Frag<T, KEYS>,
    /// P V over the tiles before.
    out: Acc<DV>,
}

impl<'a, T: Half, const KEYS: usize, const DV: usize> Rows<'a, T, KEYS, DV> {
    /// The prologue: the scores and the softmax of the first tile.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn start<X, const BLOCK_Q: usize, const WIDTH: usize, const D: usize>(
        mut softmax: TileSoftmax<'a, T>,
        q: &Queries<BLOCK_Q, WIDTH, D>,
        keys: Slot<KeyStage<KEYS, WIDTH, X>>,
        first_key: u32,
    ) -> Self {
        let keys = keys.wait_full();
        let scores = q.score(&keys.k).wait();
        let (probabilities, _) = softmax.update(scores, first_key, &keys.scales);
        keys.release();
        Self { softmax, probabilities: probabilities.narrow(), out: Acc::zero() }
    }

    /// Adds the latest tile's `values`, and under that product runs `softmax` on the scores of the next tile's keys.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn step<R, const BLOCK_Q: usize, const WIDTH: usize, const D: usize>(
        &mut self,
        q: &Queries<BLOCK_Q, WIDTH, D>,
        values: Slot<Tile<T, KEYS, DV>>,
        k: &Tile<i8, KEYS, WIDTH>,
        softmax: impl FnOnce(&mut TileSoftmax<'a, T>, InFlight<KEYS, i32>) -> R,
    ) -> R {
        let sums = InFlight::new(self.out);
        let scoring = q.score(k);
        let values = values.wait_full();
        let mixing = sums.add(self.probabilities, values.matrix());
        let result = softmax(&mut self.softmax, scoring);
        self.out = mixing.wait();
        values.release();
        result
    }

    /// A step whose probabilities take the scores' registers, in the hope that they need no rescale. It tells whether
    /// they fit. If not, the values are added all the same. It also waits for the `next` keys.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn try_step_without_rescale<'k, X, const BLOCK_Q: usize, const WIDTH: usize, const D: usize>(
        &mut self,
        q: &Queries<BLOCK_Q, WIDTH, D>,
        values: Slot<Tile<T, KEYS, DV>>,
        keys: &KeyStage<KEYS, WIDTH, X>,
        next: Slot<'k, KeyStage<KEYS, WIDTH, X>>,
    ) -> (bool, Full<'k, KeyStage<KEYS, WIDTH, X>>) {
        // The products keep shared memory busy, so a read after them would come late.
        let scales = self.softmax.read(&keys.scales);
        let (probabilities, fits, next) = self.step(q, values, &keys.k, |softmax, scoring| {
            let (probabilities, fits) = softmax.try_skip_rescale(&scoring.wait_ahead_of::<1>(), &scales, Acc::settled);
            // This wait ends a basic block. Without it, `ptxas` would wait for P V before the exponentials.
            (probabilities, fits, next.wait_full())
        });
        self.probabilities = probabilities.narrow();
        (fits, next)
    }

    /// Takes in a tile's `scores` with a rescale.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn rescale(&mut self, scores: Acc<KEYS, i32>, first_key: u32, scales: &TileScales<KEYS>) {
        let (probabilities, rescale) = self.softmax.update(scores, first_key, scales);
        self.probabilities = probabilities.narrow();
        self.out = self.out.map(|x, at| x * rescale[at.half()]).settled();
    }
}
