//! The warp specialization and the main loop of a Hopper matrix product.

use core::ops::Range;

use super::product::multiply_in_branch;
use super::{
    Acc, Arrivals, Frag, Full, Matrix, Origin, Ring, Slots, Stages, Staging, Tile, TileOrder, WARPGROUP, Warpgroup,
    init_barriers, init_cluster_barriers, multiply,
};
use crate::Block;
use crate::arch::{
    Half, PANEL_ROW_BYTES, TensorMap, cluster_size, grid_dependency_wait, grow_registers, shrink_registers,
    tma_prefetch,
};

/// The part of K that one stage holds, and the rows in the panels of every map.
pub const GEMM_STEP_K: u32 = 64;
/// Rows of a tile.
pub const GEMM_ROWS: u32 = 64 * CONSUMERS as u32;
/// Threads in a block.
pub const GEMM_THREADS: u32 = (CONSUMERS as u32 + 1) * WARPGROUP;
/// The threads of the producer's warpgroup outside its first warp, which are free for other work.
pub const SPARE_THREADS: u32 = WARPGROUP - 32;

/// Warpgroups that multiply, each 64 rows of a tile.
const CONSUMERS: usize = 2;
/// A ring with this many stages can spare one for the consumers to run ahead with.
const DEEP_RING: usize = 6;
/// L2 holds this many steps of every block's weights.
const PREFETCHED_STEPS: u32 = 4;

/// The shared memory of a product whose results go through an [`Epilogue`](super::Epilogue).
#[repr(C)]
pub struct GemmShared<
    T,
    const SQUARES: usize,
    const STAGES: usize,
    const AT: bool = false,
    const BT: bool = false,
    const MULTICAST: bool = false,
> {
    pub ring: Ring<GemmStage<T, SQUARES, AT, BT, MULTICAST>, STAGES>,
    pub staging: [Staging<T>; 4 * CONSUMERS],
}

// SAFETY: it holds only tiles and barriers.
unsafe impl<T, const SQUARES: usize, const STAGES: usize, const AT: bool, const BT: bool, const MULTICAST: bool> Block
    for GemmShared<T, SQUARES, STAGES, AT, BT, MULTICAST>
{
    const THREADS: u32 = GEMM_THREADS;
    const DEFERS_GRID_DEPENDENCY_WAIT: bool = true;
}

/// What each thread of a warp-specialized block does.
pub struct GemmRoles<Prefetch, Produce, Spare, Consume> {
    /// The producer thread, before the grid dependency wait.
    pub prefetch: Prefetch,
    /// The producer thread.
    pub produce: Produce,
    /// Each of the [`SPARE_THREADS`], with its number.
    pub spare: Spare,
    /// Each consumer warpgroup.
    pub consume: Consume,
}

impl<Prefetch: FnOnce(), Produce: FnOnce(), Spare: FnOnce(u32), Consume: FnOnce(Warpgroup)>
    GemmRoles<Prefetch, Produce, Spare, Consume>
{
    /// Starts the ring's barriers, and gives each thread its role.
    pub fn run<S, const STAGES: usize>(self, ring: &Ring<S, STAGES>) {
        init_barriers(GEMM_THREADS, || ring.init(arrivals(1)));
        self.assign();
    }

    /// The same for stages that are `MULTICAST`.
    pub fn run_in_cluster<S, const STAGES: usize>(self, ring: &Ring<S, STAGES>) {
        init_cluster_barriers(GEMM_THREADS, || ring.init(arrivals(cluster_size())));
        self.assign();
    }

    fn assign(self) {
        let warpgroup = Warpgroup::current();
        if warpgroup.index == CONSUMERS as u32 && warpgroup.elects() {
            (self.prefetch)();
        }
        grid_dependency_wait();
        if warpgroup.index < CONSUMERS as u32 {
            grow_registers::<232>();
            (self.consume)(warpgroup);
        } else {
            shrink_registers::<40>();
            if warpgroup.elects() {
                (self.produce)();
            } else if warpgroup.warp > 0 {
                (self.spare)(warpgroup.thread - 32);
            }
        }
    }
}

fn arrivals(blocks: u32) -> Arrivals {
    Arrivals { full: 1, prepared: 0, empty: 4 * CONSUMERS as u32 * blocks }
}

/// What a tile loads of each stage. The rest keeps its old contents, and gives results that nothing may use.
#[derive(Clone, Copy)]
pub struct Extent {
    /// The consumers that have rows.
    pub consumers: u32,
    /// Rows in the panels of a's map.
    pub panel_rows: u32,
    /// Squares of b.
    pub squares: u32,
    /// Whether all blocks of the cluster are at the same b.
    pub multicasts_b: bool,
}

impl Extent {
    /// All of a, and so many `squares` of b.
    pub fn whole(squares: usize) -> Self {
        Self { consumers: CONSUMERS as u32, panel_rows: 64, squares: squares as u32, multicasts_b: false }
    }

    /// The same with only the rows that the tile at `origin` has, of a K-major a.
    pub fn with_rows_of(self, tiles: &TileOrder, origin: Origin) -> Self {
        Self {
            consumers: 1 + u32::from(tiles.rows_from(origin) > tiles.consumer_rows()),
            panel_rows: tiles.panel_rows(),
            ..self
        }
    }
}

/// One step along K of the operands of a tile that is `SQUARES` squares of 64 wide. `a` is K-major, or MN-major if
/// `A_TRANSPOSED`. `b` is MN-major, or K-major if `B_TRANSPOSED`. Either way, neighbouring squares make one operand.
/// If it is `MULTICAST`, the blocks of a cluster may load `b` for each other.
#[repr(C)]
pub struct GemmStage<
    T,
    const SQUARES: usize,
    const A_TRANSPOSED: bool = false,
    const B_TRANSPOSED: bool = false,
    const MULTICAST: bool = false,
> {
    a: [Tile<T, 64, 64>; CONSUMERS],
    b: [Tile<T, 64, 64>; SQUARES],
}

/// An operand's map, the tile's first row or column in it, and its batch.
type Source<'a> = (&'a TensorMap, u32, u32);

impl<T: Half, const SQUARES: usize, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool, const MULTICAST: bool>
    GemmStage<T, SQUARES, A_TRANSPOSED, B_TRANSPOSED, MULTICAST>
{
    /// Loads these `steps` of one tile's operands.
    pub fn produce<const STAGES: usize>(
        slots: &mut Slots<Self, STAGES>,
        a: Source,
        (b, column, batch): Source,
        extent: Extent,
        steps: Range<u32>,
    ) {
        for step in steps {
            Self::produce_step(slots, a, |square| (b, column + 64 * square, batch), extent, step);
        }
    }

    /// Loads one step, with each square of `b` from a source of its own.
    pub fn produce_step<'a, const STAGES: usize>(
        slots: &mut Slots<Self, STAGES>,
        (a, row, batch): Source,
        b: impl Fn(u32) -> Source<'a>,
        Extent { consumers, panel_rows, squares, multicasts_b }: Extent,
        step: u32,
    ) {
        let k = step * GEMM_STEP_K;
        let stage = slots.advance().wait_empty();
        let barrier = stage.full_barrier().expect(((consumers * panel_rows + squares * 64) * PANEL_ROW_BYTES) as usize);
        for (square, tile) in (0..).zip(&stage.a) {
            let row = row + panel_rows * square;
            if square < consumers {
                tile.load(a, if A_TRANSPOSED { [row, k, batch, 0] } else { [k, row, batch, 0] }, barrier);
            }
        }
        for (square, tile) in (0..).zip(&stage.b) {
            let (b, column, batch) = b(square);
            if square < squares && multicasts_b {
                tile.load_in_cluster(square + step, b, Self::b_origin(column, k, batch), barrier);
            } else if square < squares {
                tile.load(b, Self::b_origin(column, k, batch), barrier);
            }
        }
    }

    /// Starts bringing the first of a tile's `steps` of `b` into L2. That needs no earlier launch to have ended.
    pub fn prefetch<'a>(b: impl Fn(u32) -> Source<'a>, steps: u32) {
        for step in 0..steps.min(PREFETCHED_STEPS) {
            for square in 0..SQUARES as u32 {
                let (b, column, batch) = b(square);
                tma_prefetch(b, Self::b_origin(column, step * GEMM_STEP_K, batch));
            }
        }
    }

    fn release(stage: Full<Self>) {
        if MULTICAST { stage.release_in_cluster() } else { stage.release() }
    }

    /// Lets so many `steps` go by, in a consumer that has no rows.
    pub fn skip<const STAGES: usize>(slots: &mut Slots<Self, STAGES>, steps: u32) {
        (0..steps).for_each(|_| Self::release(slots.advance().wait_full()));
    }

    fn b_origin(column: u32, k: u32, batch: u32) -> [u32; 4] {
        if B_TRANSPOSED { [k, column, batch, 0] } else { [column, k, batch, 0] }
    }

    fn left(&self, warpgroup: Warpgroup) -> Matrix<'_, T, 64, 64, A_TRANSPOSED> {
        Matrix::within(&self.a, warpgroup.index * size_of_val(&self.a[0]) as u32, 64 * PANEL_ROW_BYTES)
    }

    fn right<const FIRST: usize, const WIDTH: usize>(&self) -> Matrix<'_, T, 64, WIDTH, B_TRANSPOSED> {
        debug_assert!(FIRST + WIDTH <= 64 * SQUARES);
        Matrix::within(&self.b[FIRST / 64], 0, 64 * PANEL_ROW_BYTES)
    }

    /// The warpgroup's 64 rows of one tile's product, in its first `WIDTH` columns. `steps` is not 0, and `meanwhile`
    /// runs once under each.
    pub fn consume<const WIDTH: usize, const STAGES: usize>(
        slots: &mut Slots<Self, STAGES>,
        warpgroup: Warpgroup,
        steps: u32,
        mut meanwhile: impl FnMut(),
    ) -> Acc<WIDTH> {
        if STAGES >= DEEP_RING {
            return Self::consume_ahead(slots, warpgroup, steps, meanwhile);
        }
        let sums = Self::main_loop(
            slots,
            steps,
            |stage| multiply_in_branch(stage.left(warpgroup), stage.right::<0, WIDTH>()),
            |sums, stage, _| sums.add(stage.left(warpgroup), stage.right::<0, WIDTH>()),
            |sums| {
                meanwhile();
                sums.wait_for_operands::<0>();
            },
        );
        sums.wait()
    }

    /// The same with one step always in flight. Narrow steps are too short to hide a wait, and a tile may have one consumer.
    fn consume_ahead<const WIDTH: usize, const STAGES: usize>(
        slots: &mut Slots<Self, STAGES>,
        warpgroup: Warpgroup,
        steps: u32,
        mut meanwhile: impl FnMut(),
    ) -> Acc<WIDTH> {
        let mut previous = slots.advance().wait_full();
        let mut sums = multiply_in_branch(previous.left(warpgroup), previous.right::<0, WIDTH>());
        for _ in 1..steps {
            meanwhile();
            let stage = slots.advance().wait_full();
            sums = sums.add(stage.left(warpgroup), stage.right::<0, WIDTH>());
            sums.wait_for_operands::<1>();
            Self::release(previous);
            previous = stage;
        }
        let sums = sums.wait();
        Self::release(previous);
        sums
    }

    /// As [`consume`](Self::consume) with 64 more columns, for a tile that is wider than one instruction.
    pub fn consume_wide<const WIDTH: usize, const STAGES: usize>(
        slots: &mut Slots<Self, STAGES>,
        warpgroup: Warpgroup,
        steps: u32,
    ) -> (Acc<WIDTH>, Acc<64>) {
        let (first, rest) = Self::main_loop(
            slots,
            steps,
            |stage| {
                let a = stage.left(warpgroup);
                (multiply(a, stage.right::<0, _>()), multiply(a, stage.right::<WIDTH, _>()))
            },
            |(first, rest), stage, _| {
                let a = stage.left(warpgroup);
                (first.add(a, stage.right::<0, _>()), rest.add(a, stage.right::<WIDTH, _>()))
            },
            |(_, rest)| rest.wait_for_operands::<0>(),
        );
        (first.wait(), rest.wait())
    }

    /// Runs `start` on the first stage and `add` on the others. Each stage is released as soon as `wait` has seen it read,
    /// and the other consumer keeps the tensor cores busy over that wait.
    fn main_loop<Sums, const STAGES: usize>(
        slots: &mut Slots<Self, STAGES>,
        steps: u32,
        start: impl FnOnce(&Self) -> Sums,
        add: impl Fn(Sums, &Self, u32) -> Sums,
        mut wait: impl FnMut(&Sums),
    ) -> Sums {
        let stage = slots.advance().wait_full();
        let mut sums = start(&stage);
        wait(&sums);
        Self::release(stage);
        for step in 1..steps {
            let stage = slots.advance().wait_full();
            sums = add(sums, &stage, step);
            wait(&sums);
            Self::release(stage);
        }
        sums
    }
}

/// A product whose `a` is in the consumers' registers, with K = 64 · `SQUARES`. Its tiles are 128 wide, so two stages
/// cover K.
impl<T: Half, const SQUARES: usize> GemmStage<T, SQUARES> {
    /// Loads `b` from `column` on.
    pub fn produce_right<const STAGES: usize>(slots: &mut Slots<Self, STAGES>, b: &TensorMap, column: u32) {
        let along_k = SQUARES as u32 / 2;
        for step in 0..2 {
            let stage = slots.advance().wait_empty();
            let barrier = stage.full_barrier().expect(size_of_val(&stage.b));
            for (square, tile) in (0..).zip(&stage.b) {
                let k = (step * along_k + square % along_k) * 64;
                tile.load(b, [column + square / along_k * 64, k, 0, 0], barrier);
            }
        }
    }

    fn half_of_right<const HALF_K: usize>(&self) -> Matrix<'_, T, HALF_K, 128, false> {
        Matrix::within(&self.b, 0, HALF_K as u32 * PANEL_ROW_BYTES)
    }

    /// The warpgroup's 64 rows of the product.
    pub fn consume_right<const K: usize, const HALF_K: usize, const STAGES: usize>(
        slots: &mut Slots<Self, STAGES>,
        a: &Frag<T, K>,
        mut meanwhile: impl FnMut(),
    ) -> Acc<128> {
        const { assert!(K == 64 * SQUARES && K == 2 * HALF_K) };
        let sums = Self::main_loop(
            slots,
            2,
            |stage| multiply(a.part::<HALF_K>(0), stage.half_of_right()),
            |sums, stage, step| sums.add(a.part::<HALF_K>(step as usize), stage.half_of_right()),
            |sums| {
                meanwhile();
                sums.wait_for_operands::<0>();
            },
        );
        sums.wait()
    }
}
