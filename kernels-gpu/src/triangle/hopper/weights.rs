//! The pipeline of a kernel's weights, in slices of 64 input channels.
//!
//! Every tile of positions uses all the weights in one order. If they fit in the ring they are loaded once and stay.
//! Otherwise they stream through it for every tile, from L2, and the blocks of a cluster share each load.

use crate::TensorMap;
use crate::arch::{Half, cluster_size};
use crate::tile::{Acc, Arrivals, Full, InFlight, LeftOperand, Ring, Slots, Stages, Tile, multiply};

/// Up to `SLICES` slices of one product, which has `ROWS` output channels.
type Stage<T, const ROWS: usize, const SLICES: usize> = [Tile<T, ROWS, 64>; SLICES];

/// A stage's barriers cost a consumer about 200 clocks, so narrow slices go in twos.
pub struct Weights<T, const ROWS: usize, const SLICES: usize, const STAGES: usize>(
    Ring<Stage<T, ROWS, SLICES>, STAGES>,
);

/// The slices of one tile: so many `steps`, each of products with so many `slices`.
#[derive(Clone, Copy)]
pub struct Round<const PRODUCTS: usize> {
    pub(super) steps: u32,
    pub(super) slices: [u32; PRODUCTS],
}

impl<const PRODUCTS: usize> Round<PRODUCTS> {
    /// How many stages they fill.
    pub fn stages(&self, slices_per_stage: usize) -> u32 {
        self.steps * (0..PRODUCTS).map(|product| self.slices[product].div_ceil(slices_per_stage as u32)).sum::<u32>()
    }
}

impl<T: Half, const ROWS: usize, const SLICES: usize, const STAGES: usize> Weights<T, ROWS, SLICES, STAGES> {
    /// Call this within `init_cluster_barriers`, with the number of consumer warpgroups.
    pub fn init(&self, consumers: u32) {
        self.0.init(Arrivals { full: 1, prepared: 0, empty: 4 * consumers * cluster_size() });
    }

    /// One thread loads the slices of so many `rounds`.
    pub fn produce<const PRODUCTS: usize>(&self, map: &TensorMap, round: Round<PRODUCTS>, rounds: u32) {
        let mut slots = self.0.slots();
        let streams = round.stages(SLICES) > STAGES as u32;
        for _ in 0..if streams { rounds } else { 1 } {
            let mut next = 0;
            for _ in 0..round.steps {
                for product in 0..PRODUCTS {
                    let end = next + round.slices[product];
                    while next < end {
                        let count = (end - next).min(SLICES as u32);
                        let stage = slots.advance().wait_empty();
                        let barrier = stage.full_barrier().expect(count as usize * size_of_val(&stage[0]));
                        for (slice, tile) in (next..next + count).zip(&*stage) {
                            tile.load_in_cluster(slice, map, [0, slice * ROWS as u32, 0, 0], barrier);
                        }
                        next += count;
                    }
                }
            }
        }
        if streams {
            slots.finish();
        }
    }

    /// If the weights stay, this waits for all of them.
    pub fn reader<const PRODUCTS: usize>(&self, round: Round<PRODUCTS>) -> Reader<'_, T, ROWS, SLICES, STAGES> {
        let stages = round.stages(SLICES);
        let streams = stages > STAGES as u32;
        (0..if streams { 0 } else { stages }).for_each(|stage| _ = self.0.slot(stage, 0).wait_full());
        Reader { slots: self.0.slots(), streams, in_use: None }
    }
}

/// A consumer's position among the slices.
pub struct Reader<'a, T, const ROWS: usize, const SLICES: usize, const STAGES: usize> {
    slots: Slots<'a, Stage<T, ROWS, SLICES>, STAGES>,
    streams: bool,
    /// The stage of the newest product.
    in_use: Option<Full<'a, Stage<T, ROWS, SLICES>>>,
}

impl<'a, T: Half, const ROWS: usize, const SLICES: usize, const STAGES: usize> Reader<'a, T, ROWS, SLICES, STAGES> {
    /// Goes to the first slice, once the last has been read.
    pub fn start_round(&mut self) {
        if !self.streams {
            self.slots.rewind();
        }
    }

    /// Starts the product of an input and the next `slices` slices. `input` gives its part for each. `meanwhile` runs under
    /// each stage's product, with the number of its first slice.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn multiply<L: LeftOperand<T, 64>>(
        &mut self,
        slices: u32,
        input: impl Fn(u32) -> L,
        mut meanwhile: impl FnMut(u32),
    ) -> InFlight<ROWS> {
        let stage = self.slots.advance().wait_full_if(self.streams);
        let mut sums = multiply(input(0), stage[0].transposed());
        sums = self.finish_stage(sums, stage, 0..slices, &input, &mut meanwhile);
        for index in 1..slices.div_ceil(SLICES as u32) {
            let first = index * SLICES as u32;
            let stage = self.slots.advance().wait_full_if(self.streams);
            sums = sums.add(input(first), stage[0].transposed());
            sums = self.finish_stage(sums, stage, first..slices, &input, &mut meanwhile);
        }
        sums
    }

    /// Adds a `stage`'s second slice, if the slices that are `left` include it, and releases the stage before.
    fn finish_stage<L: LeftOperand<T, 64>>(
        &mut self,
        mut sums: InFlight<ROWS>,
        stage: Full<'a, Stage<T, ROWS, SLICES>>,
        left: core::ops::Range<u32>,
        input: &impl Fn(u32) -> L,
        meanwhile: &mut impl FnMut(u32),
    ) -> InFlight<ROWS> {
        if let Some(earlier) = self.in_use.take()
            && self.streams
        {
            sums.wait_for_operands::<1>();
            earlier.release_in_cluster();
        }
        if SLICES == 2 && left.start + 1 < left.end {
            sums = sums.add(input(left.start + 1), stage[SLICES - 1].transposed());
        }
        self.in_use = Some(stage);
        meanwhile(left.start);
        sums
    }

    /// Waits for the newest product.
    pub fn finish(&mut self, sums: InFlight<ROWS>) -> Acc<ROWS> {
        let sums = sums.wait();
        if let Some(last) = self.in_use.take()
            && self.streams
        {
            last.release_in_cluster();
        }
        sums
    }
}
