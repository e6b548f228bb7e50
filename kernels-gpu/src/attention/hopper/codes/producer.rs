//! The producer warp. It is the tile scheduler, reads every index and scale, and starts every copy.

use core::array::from_fn;

use super::{CodeStage, HopperMaps, KEYS, QueryStage};
use crate::Tensor;
use crate::arch::{elect_one, inverse_power_of_two, lane_id, pin_struct, prefetch_l2, warp_shuffle_idx, warp_vote_all};
use crate::attention::Params;
use crate::attention::hopper::{HopperParams, KeyTiles, key_origin};
use crate::attention::job::{Job, StashedJob};
use crate::attention::tile_softmax::TileScales;
use crate::tensor::Fetched;
use crate::tile::{Empty, Slot, Stages, lanes_max};

pub fn load<'a, const BLOCK_Q: usize, const K_WIDTH: usize, const V_WIDTH: usize, const PER_TOKEN: bool>(
    maps: &HopperMaps,
    params: &HopperParams,
    mut jobs: impl Stages<'a, QueryStage<BLOCK_Q, K_WIDTH>>,
    mut codes: impl Stages<'a, CodeStage<K_WIDTH, V_WIDTH>>,
) {
    params.for_each_job(|p, job, split| {
        let keys = job.visible_to_any(p);
        // A copy must not cross the end of a page.
        let first_key = keys.start & !(if p.block_table.is_given() { params.panel_rows - 1 } else { 0 });
        let tiles = KeyTiles::covering::<KEYS>(split.of(first_key..keys.end, KEYS as u32));
        // The loop over the tiles has no registers for all of the job.
        let stashed = load_queries::<BLOCK_Q, K_WIDTH, PER_TOKEN>(maps, p, jobs.advance(), &job, tiles);

        let mut panels = Panels::new(p, params.panel_rows, stashed, tiles.first_key);
        let mut unit = ValueUnit::SMALLEST;
        for first in (0..tiles.count).map(|tile| tiles.first_key + tile * KEYS as u32) {
            let exists = own_keys(first).map(|key| keys.contains(&key));
            let scales = PER_TOKEN.then(|| panels.fetch_scales(p, &job, exists));
            let stage = codes.advance().wait_empty();
            panels.load(maps, job.kv_head, &stage);
            if let Some(scales) = scales {
                store_scales(&stage.scales, scales, &mut unit);
                stage.mark_full();
            }
            panels.advance(p, &job, stashed, first + KEYS as u32, PER_TOKEN);
        }
    });

    let last = jobs.advance().wait_empty();
    last.work.set_none();
    // This stands in for the arrival that would announce the queries' bytes.
    last.full_barrier().arrive_warp();
    last.mark_full();
}

/// The power of two in which a job's values are counted, so that a code times its scale fits f16. It only rises.
struct ValueUnit(f32);

impl ValueUnit {
    const SMALLEST: Self = Self(f32::MIN_POSITIVE);
    /// The largest scale in this unit. 128 times more would not fit.
    const LARGEST_SCALE: f32 = 511.0;
    /// A new unit leaves the largest scale this large at least. One that is 2²⁰ times smaller then has all its digits.
    const NEW_SCALE: f32 = 64.0;

    /// Rises as far as the warp's `scales` need, and gives them in the unit.
    fn apply(&mut self, scales: [f32; 2]) -> [f32; 2] {
        let largest = scales[0].abs().max(scales[1].abs());
        if !warp_vote_all(largest <= Self::LARGEST_SCALE * self.0) {
            let needed = lanes_max::<32>(largest) / Self::NEW_SCALE;
            self.0 = inverse_power_of_two(inverse_power_of_two(needed.max(self.0)));
        }
        scales.map(|scale| scale * inverse_power_of_two(self.0))
    }
}

/// Where a job's next 32 panels lie, one in each lane. A panel is the keys of one copy: a tile, or a part of a page.
///
/// The producer must start a tile in the time that the consumers take for one, and a read of the page table or a division
/// for each would use up most of that.
struct Panels {
    /// The logarithm of a panel's keys.
    bits: u32,
    /// This lane's panel: its page or its row of the batch, and its first token there.
    own: [u32; 2],
    /// Its panel among the 32 after those, whose page is on its way from memory.
    later: [u32; 2],
    /// The lane that has the current tile's first panel.
    first_lane: u32,
}

impl Panels {
    /// From key `first` on.
    fn new(p: &Params, panel_rows: u32, job: &StashedJob, first: u32) -> Self {
        let bits = panel_rows.trailing_zeros();
        let [own, later] = [0, 32].map(|panel| Self::locate(p, job, first + ((panel + lane_id()) << bits)));
        Self { bits, own, later, first_lane: 0 }
    }

    fn locate(p: &Params, job: &StashedJob, key: u32) -> [u32; 2] {
        let job = job.get();
        match p.block_table.is_given() {
            true => [job.page_of(p, key, key < job.keys.len), key % p.page_size],
            false => [job.keys.row, job.keys.start + key],
        }
    }

    /// Moves on to the next tile, which starts at key `first`.
    fn advance(&mut self, p: &Params, job: &Job, stashed: &StashedJob, first: u32, has_scales: bool) {
        self.first_lane += KEYS as u32 >> self.bits;
        // As an `if`, `ptxas` would predicate this and issue it every time.
        while self.first_lane >= 32 {
            self.own = self.later;
            self.later = Self::locate(&pin_struct(p), stashed, first + ((32 + lane_id()) << self.bits));
            self.first_lane -= 32;
            if has_scales && p.block_table.is_given() {
                self.prefetch_scales(p, job);
            }
        }
    }

    /// Starts bringing the scales of this lane's page into L2, from where a tile's arrive while its copies start.
    fn prefetch_scales(&self, p: &Params, job: &Job) {
        let prefetch = |scale: &Tensor<3>| {
            let first = scale.at(job.paged_at(p, self.own[0], self.own[1]));
            // Up to 16 keys with 8 heads, where their scales lie together.
            let reach = (scale.strides[1] as u32).wrapping_mul((1 << self.bits) - 1);
            (0..4).for_each(|line| prefetch_l2(first + 128 * u64::from(line), 128 * line <= reach));
        };
        prefetch(&p.k_scale.pinned());
        prefetch(&p.v_scale.pinned());
    }

    /// The place of one of the current tile's panels.
    fn place(&self, panel: u32) -> [u32; 2] {
        self.own.map(|part| warp_shuffle_idx(part, self.first_lane + panel))
    }

    /// Starts the copies of the current tile. TMA gives zeros for a bad page.
    fn load<const K_WIDTH: usize, const V_WIDTH: usize>(
        &self,
        maps: &HopperMaps,
        kv_head: u32,
        stage: &Empty<CodeStage<K_WIDTH, V_WIDTH>>,
    ) {
        // A branch or a shuffle takes a lone warp as long as a copy does, so the usual pages of 16 keys get straight code.
        // Wider tiles leave the time for a loop, and have too many copies for the uniform registers.
        if K_WIDTH == 128 && self.bits == 4 {
            return self.load_panels::<4, _, _>(maps, kv_head, stage, 0, 4);
        }
        let mut panel = 0;
        while panel < KEYS as u32 >> self.bits {
            self.load_panels::<1, _, _>(maps, kv_head, stage, panel, self.bits);
            panel += 1;
        }
    }

    /// The same for `COUNT` panels of 2^`bits` keys, from the `first` on.
    fn load_panels<const COUNT: usize, const K_WIDTH: usize, const V_WIDTH: usize>(
        &self,
        maps: &HopperMaps,
        kv_head: u32,
        stage: &Empty<CodeStage<K_WIDTH, V_WIDTH>>,
        first: u32,
        bits: u32,
    ) {
        let places: [_; COUNT] = from_fn(|panel| self.place(first + panel as u32));
        let barrier = stage.full_barrier();
        if elect_one() {
            if first == 0 {
                barrier.expect(size_of_val(&stage.k) + size_of_val(&stage.v));
            }
            for panel in 0..COUNT {
                let row = (first + panel as u32) << bits;
                let origin = key_origin([places[panel][0], places[panel][1], kv_head]);
                stage.k.load_rows(row, &maps.k, origin, barrier);
                stage.v.load_rows(row, &maps.v, origin, barrier);
            }
        }
    }

    /// Starts reading the scales of k and of v for this lane's two keys of the current tile. They are 0 unless it `exists`.
    fn fetch_scales(&self, p: &Params, job: &Job, exists: [bool; 2]) -> [Fetched<2>; 2] {
        // The keys are neighbours, and so lie in one panel.
        let [row, _] = own_keys(0);
        let [outer, token] = self.place(row >> self.bits);
        let at = job.paged_at(p, outer, token + row % (1 << self.bits));
        [&p.k_scale, &p.v_scale].map(|scale| scale.fetch(|i| (scale.at(at) + i as u64 * scale.strides[1], exists[i])))
    }
}

/// Fills a job's stage with its work, its queries and their factors, and returns the job there.
fn load_queries<'a, const BLOCK_Q: usize, const WIDTH: usize, const PER_TOKEN: bool>(
    maps: &HopperMaps,
    p: &Params,
    slot: Slot<'a, QueryStage<BLOCK_Q, WIDTH>>,
    job: &Job,
    tiles: KeyTiles,
) -> &'a StashedJob {
    let row = |i: usize| 32 * i as u32 + lane_id();
    let of_head = |scale: &Tensor<3>| scale.fetch::<1>(|_| (scale.at([0, 0, job.kv_head]), !PER_TOKEN));
    let k_scale = of_head(&p.k_scale);
    let v_scale = of_head(&p.v_scale);
    let q_scales = p.q_scale.fetch::<6>(|i| (p.q_scale.at(job.query(p, row(i)).at), i < BLOCK_Q / 32));

    let stage = slot.wait_empty();
    if lane_id() == 0 {
        let [batch, token, head] = job.query(p, 0).at;
        let bytes = p.tiling.rows() as usize * WIDTH;
        stage.codes.load(&maps.q, [0, head, token, batch], stage.full_barrier().expect(bytes));
    }
    let [k_scale, v_scale] = [k_scale, v_scale].map(|scale| if PER_TOKEN { 1.0 } else { scale.get(0) });
    stage.work.set(*job, tiles, v_scale);
    (0..BLOCK_Q / 32).for_each(|i| stage.factors.set(row(i), p.log2_scale * q_scales.get(i) * k_scale));
    &stage.mark_full_and_keep().work.job
}

/// The two keys that this lane looks up, of the tile from key `first` on.
fn own_keys(first: u32) -> [u32; 2] {
    [0, 1].map(|i| first + 2 * lane_id() + i)
}

fn store_scales(scales: &TileScales<KEYS>, [k_scale, v_scale]: [Fetched<2>; 2], unit: &mut ValueUnit) {
    let v_scale = unit.apply([0, 1].map(|i| v_scale.get(i)));
    let [key, _] = own_keys(0);
    scales.set_keys(key, [0, 1].map(|i| k_scale.get(i)));
    scales.v.set_many(key, v_scale);
    if lane_id() == 0 {
        scales.v_unit.set(0, unit.0);
    }
}
