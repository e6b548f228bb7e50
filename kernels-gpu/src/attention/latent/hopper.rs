//! Attention on the latent cache by `wgmma`.
//!
//! An output of 64 × 512 takes half a multiprocessor's registers, so two warpgroups hold half the channels each, as in
//! FlashMLA. The first also makes the scores and the softmax, and hands the probabilities to the second. A producer warp
//! runs the schedule and starts every copy.
//!
//! The consumers' loops end in `sync_warp`. Without it `ptxas` takes them for divergent, and moves each `wgmma`'s descriptors
//! into uniform registers anew.

use core::array::from_fn;
use core::ops::Range;

use super::rows::{finish_softmax, logits, masked, own_rows, probabilities, scaled, store};
use super::{LATENT_KEYS as KEYS, LatentParams, LatentSettings, MAX_LATENT_RANK, MAX_LATENT_ROTATED};
use crate::DType::{BF16, F16};
use crate::arch::{
    Half, PANEL_ROW_BYTES, elect_one, grow_registers, kernel, lane_id, shared_address, shrink_registers, sync_warp,
    warp_shuffle_idx,
};
use crate::attention::Params;
use crate::attention::hopper::{KeyTiles, Work};
use crate::attention::job::Job;
use crate::attention::softmax::OnlineSoftmax;
use crate::dtype::type_of;
use crate::tile::{
    Acc, Array, Arrivals, Barrier, Frag, InFlight, Ring, Slot, Stages, Tile, WARPGROUP, Warpgroup, init_barriers,
    multiply,
};
use crate::{Block, Maps, TensorMap};

/// Tensor maps of [`ATTENTION_LATENT_HOPPER`]. Each pair is of the latent's channels and of the rotated ones. If there are
/// no rotated ones, the second is the first again.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct LatentMaps {
    /// `(channels, H, Sq, B)`, with panels of a tile's heads and tokens.
    pub q: [TensorMap; 2],
    /// `(channels, Sk, B)`, or `(channels, page size, pages)`.
    pub cache: [TensorMap; 2],
}

// SAFETY: it is `repr(C)`, and every field is made of maps.
unsafe impl Maps for LatentMaps {}

kernel! {
    /// Teams of blocks, as the schedule has them.
    pub static ATTENTION_LATENT_HOPPER: Hopper<LatentMaps, LatentParams> =
        |S: LatentSettings| attend::<type_of!(S.dtype), { S.rank / 2 }, { 2 * MAX_LATENT_RANK / S.rank }>;
    ATTENTION_LATENT_HOPPER_BF16_256 { dtype: BF16, rank: 256, block_q: 64 }
    ATTENTION_LATENT_HOPPER_BF16_512 { dtype: BF16, rank: 512, block_q: 64 }
    ATTENTION_LATENT_HOPPER_F16_256 { dtype: F16, rank: 256, block_q: 64 }
    ATTENTION_LATENT_HOPPER_F16_512 { dtype: F16, rank: 512, block_q: 64 }
}

/// A warpgroup holds `HALF` channels of the output.
#[repr(C)]
struct Shared<T, const HALF: usize, const STAGES: usize> {
    q: Ring<Stage<T, HALF>, 1>,
    keys: Ring<Stage<T, HALF>, STAGES>,
    handover: Ring<Handover, 1>,
    jobs: Ring<Work, 2>,
}

// SAFETY: it holds only shared cells.
unsafe impl<T, const HALF: usize, const STAGES: usize> Block for Shared<T, HALF, STAGES> {
    const THREADS: u32 = 3 * WARPGROUP;
}

/// 64 keys, or 64 queries.
#[repr(C)]
struct Stage<T, const HALF: usize> {
    halves: [Tile<T, 64, HALF>; 2],
    rotated: Tile<T, 64, MAX_LATENT_ROTATED>,
}

impl<T: Half, const HALF: usize> Stage<T, HALF> {
    const ROW_BYTES: u32 = (2 * HALF as u32 / 64 + 1) * PANEL_ROW_BYTES;

    /// Starts loading the rows from `row` on. TMA gives zeros for the channels that a map lacks.
    fn load_rows(
        &self,
        p: &Params,
        row: u32,
        maps: &[TensorMap; 2],
        [a, b, c]: [u32; 3],
        barrier: &Barrier,
        is_last_use: bool,
    ) {
        self.halves[0].stream_rows(row, &maps[0], [0, a, b, c], barrier, is_last_use);
        self.halves[1].stream_rows(row, &maps[0], [HALF as u32, a, b, c], barrier, is_last_use);
        let column = if p.rotated_dim() == 0 { MAX_LATENT_RANK as u32 } else { 0 };
        self.rotated.stream_rows(row, &maps[1], [column, a, b, c], barrier, is_last_use);
    }

    fn scores(&self, keys: &Self) -> Acc<KEYS> {
        // It is 0. The queries' descriptors would be hoisted out of the loop, and leave no uniform registers for the keys'.
        let row = shared_address(keys) >> 31 << 3;
        let half = |index: usize| self.halves[index].matrix().part::<64, HALF>(row, 0);
        multiply(half(0), keys.halves[0].transposed())
            .add(half(1), keys.halves[1].transposed())
            .add(self.rotated.matrix().part::<64, MAX_LATENT_ROTATED>(row, 0), keys.rotated.transposed())
            .wait()
    }
}

/// What each thread of the first warpgroup hands its twin in the second: a tile's probabilities, with the factors that
/// rescale the earlier sums. After a job's last tile come only factors, which normalize them.
#[repr(C)]
struct Handover {
    probabilities: [Array<u32, { 4 * WARPGROUP as usize }>; KEYS / 16],
    /// Two for every four lanes, which share their rows.
    factors: Array<f32, 64>,
}

impl Handover {
    fn send<T: Half>(slot: Slot<Self>, warpgroup: Warpgroup, probabilities: Option<&Frag<T, KEYS>>, factors: [f32; 2]) {
        let stage = slot.wait_empty();
        if let Some(probabilities) = probabilities {
            (0..KEYS / 16).for_each(|i| stage.probabilities[i].set_many(4 * warpgroup.thread, probabilities.square(i)));
        }
        if lane_id().is_multiple_of(4) {
            stage.factors.set_many(warpgroup.thread / 2, factors);
        }
        stage.mark_full();
    }

    fn probabilities<T: Half>(&self, warpgroup: Warpgroup) -> Frag<T, KEYS> {
        let squares: [_; KEYS / 16] = from_fn(|i| self.probabilities[i].get_many(4 * warpgroup.thread));
        Frag::from_squares(|square| squares[square as usize])
    }

    fn factors(&self, warpgroup: Warpgroup) -> [f32; 2] {
        self.factors.get_many(warpgroup.thread / 4 * 2)
    }
}

fn attend<T: Half, const HALF: usize, const STAGES: usize>(
    maps: &LatentMaps,
    params: &LatentParams,
    shared: &Shared<T, HALF, STAGES>,
) {
    init_barriers(3 * WARPGROUP, || {
        shared.q.init(Arrivals { full: 1, prepared: 0, empty: 4 });
        shared.keys.init(Arrivals { full: 1, prepared: 0, empty: 8 });
        shared.handover.init(Arrivals { full: 4, prepared: 0, empty: 4 });
        shared.jobs.init(Arrivals { full: 1, prepared: 0, empty: 8 });
    });
    // The planner sends no other out here.
    let params = &LatentParams { has_aligned_fours: true, ..params.specialized() };
    let warpgroup = Warpgroup::current();
    if warpgroup.index == 0 {
        grow_registers::<232>();
        shared.lead(params, warpgroup);
    } else if warpgroup.index == 1 {
        grow_registers::<208>();
        shared.follow(params, warpgroup);
    } else {
        shrink_registers::<64>();
        if warpgroup.warp == 0 {
            shared.produce(maps, params);
        }
    }
}

impl<T: Half, const HALF: usize, const STAGES: usize> Shared<T, HALF, STAGES> {
    /// The producer warp. Each lane copies one panel of a tile's keys: all of them, or a part of a page.
    fn produce(&self, maps: &LatentMaps, params: &LatentParams) {
        let p = &params.op;
        let mut jobs = self.jobs.slots();
        let mut queries = self.q.slots();
        let mut stages = self.keys.slots();
        let own_row = lane_id() * params.panel_rows;
        params.for_each_job(true, |job, keys| {
            let page_of =
                |first: u32| job.page_of(p, first + own_row, (own_row < KEYS as u32) & (first + own_row < keys.end));
            let mut page = page_of(keys.start);
            let tiles = KeyTiles::covering::<KEYS>(keys.clone());
            let work = jobs.advance().wait_empty();
            work.set(job, tiles, 1.0);
            work.mark_full();

            let q = queries.advance().wait_empty();
            if elect_one() {
                let barrier = q.full_barrier().expect((p.tiling.rows() * Stage::<T, HALF>::ROW_BYTES) as usize);
                q.load_rows(p, 0, &maps.q, [job.first_head, job.first_query, job.sequence], barrier, false);
            }
            for first in (0..tiles.count).map(|tile| tiles.first_key + tile * KEYS as u32) {
                let key = first + own_row;
                // TMA gives zeros for a bad page.
                let origin =
                    if p.block_table.is_given() { [key % p.page_size, page, 0] } else { [key, job.sequence, 0] };
                page = page_of(first + KEYS as u32);
                let stage = stages.advance().wait_empty();
                if elect_one() {
                    stage.full_barrier().expect(size_of_val(&*stage));
                }
                sync_warp();
                if own_row < KEYS as u32 {
                    stage.load_rows(p, own_row, &maps.cache, origin, stage.full_barrier(), params.reads_keys_once);
                }
            }
        });
        let last = jobs.advance().wait_empty();
        last.set_none();
        last.mark_full();
    }

    /// The first warpgroup: the scores, the softmax and the first half of the output.
    fn lead(&self, params: &LatentParams, warpgroup: Warpgroup) {
        let mut jobs = self.jobs.slots();
        let mut queries = self.q.slots();
        let mut stages = self.keys.slots();
        let mut handovers = self.handover.slots();
        loop {
            let work = jobs.advance().wait_full();
            let Some(tiles) = work.tiles() else { return };
            let p = &params.op;
            let rows = own_rows(warpgroup.first_row());
            let unmasked = uniform(work.job.get().visible(p, 0));
            let q = queries.advance().wait_full();
            let mut softmax = OnlineSoftmax::new(false);
            let mut out = Acc::zero();
            for first in (0..tiles.count).map(|tile| tiles.first_key + tile * KEYS as u32) {
                let keys = stages.advance().wait_full();
                let mut logits = logits(p, &q.scores(&keys));
                if !covers(&unmasked, first) {
                    logits = masked(p, &work.job.get(), rows, first, &logits).settled();
                    // The other warps' scores may still be reading the keys.
                    warpgroup.sync();
                    clear_hidden(p, &work.job.get(), &keys.halves[0], first, warpgroup);
                }
                let (probabilities, rescale) = probabilities(&mut softmax, &logits);
                Handover::send(handovers.advance(), warpgroup, Some(&probabilities), rescale);
                out = InFlight::new(scaled(&out, rescale)).add(probabilities, keys.halves[0].matrix()).wait();
                keys.release();
                sync_warp();
            }
            q.release();
            let normalizers = finish_softmax(p, &work.job.get(), rows, &softmax, true);
            Handover::send::<T>(handovers.advance(), warpgroup, None, normalizers);
            store::<HALF>(params, || work.job.get(), rows, 0, &scaled(&out, normalizers));
            work.release();
            sync_warp();
        }
    }

    /// The second warpgroup: the second half of the output.
    fn follow(&self, params: &LatentParams, warpgroup: Warpgroup) {
        let mut jobs = self.jobs.slots();
        let mut stages = self.keys.slots();
        let mut handovers = self.handover.slots();
        loop {
            let work = jobs.advance().wait_full();
            let Some(tiles) = work.tiles() else { return };
            let p = &params.op;
            let unmasked = uniform(work.job.get().visible(p, 0));
            let mut out = Acc::zero();
            for first in (0..tiles.count).map(|tile| tiles.first_key + tile * KEYS as u32) {
                let keys = stages.advance().wait_full();
                let handover = handovers.advance().wait_full();
                let probabilities = handover.probabilities::<T>(warpgroup);
                let rescale = handover.factors(warpgroup);
                handover.release();
                if !covers(&unmasked, first) {
                    clear_hidden(p, &work.job.get(), &keys.halves[1], first, warpgroup);
                }
                out = InFlight::new(scaled(&out, rescale)).add(probabilities, keys.halves[1].matrix()).wait();
                keys.release();
                sync_warp();
            }
            let handover = handovers.advance().wait_full();
            let out = scaled(&out, handover.factors(warpgroup));
            handover.release();
            store::<HALF>(params, || work.job.get(), own_rows(warpgroup.first_row()), HALF as u32, &out);
            work.release();
            sync_warp();
        }
    }
}

/// The shuffles tell `ptxas` that branches on it are uniform.
fn uniform(keys: Range<u32>) -> Range<u32> {
    warp_shuffle_idx(keys.start, 0)..warp_shuffle_idx(keys.end, 0)
}

/// Whether these `keys` include the whole tile from key `first` on.
fn covers(keys: &Range<u32>, first: u32) -> bool {
    (keys.start <= first) & (first + KEYS as u32 <= keys.end)
}

/// Sets the values that no query sees to zero, in a tile from key `first` on. A probability of 0 would not hide a NaN.
fn clear_hidden<T, const HALF: usize>(
    p: &Params,
    job: &Job,
    values: &Tile<T, 64, HALF>,
    first: u32,
    warpgroup: Warpgroup,
) {
    let row = warpgroup.thread / 2;
    if !job.visible_to_any(p).contains(&(first + row)) {
        for column in (0..HALF as u32 / 16).map(|turn| 16 * turn + warpgroup.thread % 2 * 8) {
            values.set_chunk(row, column, [0; 4]);
        }
    }
    warpgroup.publish();
}
