//! The first product with its bias, norm and rotation. A block takes whole rows of the latent, 128 tokens at a time.
//!
//! Their sums do not fit in the registers, so it makes two passes. The first takes 256 channels and the rotated ones.
//! The 256 then wait in 16 bits, normalized among themselves, until the second pass has the rest of the norm.

use super::Latent;
use crate::DType::{BF16, F16};
use crate::arch::{Half, fma, kernel, lane_id, pin, recip, store_global};
use crate::dtype::type_of;
use crate::tensor::Fetched;
use crate::tile::{
    Acc, Array, Barrier, Epilogue, Extent, GEMM_STEP_K, GEMM_THREADS, GemmRoles, GemmShared, GemmStage, Origin, Place,
    SPARE_THREADS, Slots, Warpgroup, init_barriers, lanes_sum,
};
use crate::{Block, Maps, Tensor, TensorMap, TileOrder, Typed};

/// Channels under the norm that one pass takes.
pub const COMPRESS_PASS: u32 = PASS as u32;
/// The largest P.
pub const COMPRESS_ROTATED: u32 = 64;

const PASS: usize = 256;

/// Tensor maps of the kernels, with their axes innermost first.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CompressMaps {
    /// `(M, S, B)`.
    pub hidden: TensorMap,
    /// `(M, R)`.
    pub normed_weight: TensorMap,
    /// `(M, 2, P / 2)`, in panels of 32 pairs. Wherever a pair's rows lie, they arrive as neighbours.
    pub rotated_weight: TensorMap,
    /// `(R, S, B)`.
    pub out: TensorMap,
}

// SAFETY: it is `repr(C)`, and every field is a map.
unsafe impl Maps for CompressMaps {}

/// Parameters of the kernels.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CompressParams {
    /// The product's, with one side and one column.
    pub tiles: TileOrder,
    /// It has a norm, and R is a multiple of 8.
    pub latent: Latent,
}

kernel! {
    /// A persistent grid.
    pub static MLA_COMPRESS_HOPPER: Hopper<CompressMaps, CompressParams> = |S: Typed| compress::<type_of!(S.dtype)>;
    MLA_COMPRESS_HOPPER_BF16 { dtype: BF16 }
    MLA_COMPRESS_HOPPER_F16 { dtype: F16 }
}

/// Four squares of normed channels, and one of rotated ones.
const SQUARES: usize = 5;
const STAGES: usize = 3;

#[repr(C)]
struct Shared<T> {
    gemm: GemmShared<T, SQUARES, STAGES, false, true>,
    biases: Array<f32, { 2 * PASS }>,
    rotated_biases: Array<f32, { COMPRESS_ROTATED as usize }>,
    norm: Array<f32, { 2 * PASS }>,
    /// The spare warps load the biases and the norm under the first pass.
    vectors_loaded: Barrier,
}

// SAFETY: it holds only shared cells.
unsafe impl<T> Block for Shared<T> {
    const THREADS: u32 = GEMM_THREADS;
    const DEFERS_GRID_DEPENDENCY_WAIT: bool = true;
}

fn compress<T: Half>(maps: &CompressMaps, p: &CompressParams, shared: &Shared<T>) {
    let tiles = || p.tiles.own();
    let steps = p.tiles.sizes.k_len.div_ceil(GEMM_STEP_K);
    init_barriers(GEMM_THREADS, || shared.vectors_loaded.init(SPARE_THREADS));

    let produce = || {
        let mut slots = shared.gemm.ring.slots();
        for Origin { batch, row, .. } in tiles() {
            let hidden = (&maps.hidden, row, batch);
            let first =
                |square| if square < 4 { (&maps.normed_weight, 64 * square, 0) } else { (&maps.rotated_weight, 0, 0) };
            (0..steps).for_each(|step| GemmStage::produce_step(&mut slots, hidden, first, Extent::whole(5), step));
            if p.latent.rank > COMPRESS_PASS {
                // The second pass goes backwards, to meet what the first has left in L2.
                let second = |square| (&maps.normed_weight, COMPRESS_PASS + 64 * square, 0);
                (0..steps)
                    .rev()
                    .for_each(|step| GemmStage::produce_step(&mut slots, hidden, second, Extent::whole(4), step));
            }
        }
    };
    let consume = |warpgroup| {
        let mut slots = shared.gemm.ring.slots();
        for origin in tiles() {
            compress_tile(maps, p, shared, &mut slots, warpgroup, origin);
        }
    };
    let spare = |thread| load_vectors(&p.latent, shared, thread);
    GemmRoles { prefetch: || {}, produce, spare, consume }.run(&shared.gemm.ring);
}

fn load_vectors<T>(latent: &Latent, shared: &Shared<T>, thread: u32) {
    shared.biases.fill(&latent.bias, 0..latent.rank, [thread, SPARE_THREADS]);
    if thread < COMPRESS_ROTATED / 2 {
        let exists = thread < latent.pairs && latent.bias.is_given();
        let biases = latent.sources(thread).map(|channel| latent.bias.float([channel], exists));
        shared.rotated_biases.set_many(2 * thread, biases);
    }
    shared.norm.fill(&latent.norm, 0..latent.rank, [thread, SPARE_THREADS]);
    shared.vectors_loaded.arrive_lanes();
}

fn compress_tile<T: Half>(
    maps: &CompressMaps,
    p: &CompressParams,
    shared: &Shared<T>,
    slots: &mut Slots<GemmStage<T, SQUARES, false, true>, STAGES>,
    warpgroup: Warpgroup,
    origin: Origin,
) {
    let latent = &p.latent;
    let steps = p.tiles.sizes.k_len.div_ceil(GEMM_STEP_K);
    let biased = |x, bias, _| if T::IS_F16 { fma(x, latent.scale, bias) } else { x + bias };
    let squares_of = |sums: &Acc<PASS>| sums.fold_rows([0.0; 2], |sum, x| fma(x, x, sum)).map(lanes_sum::<4>);

    // First pass: the rotated channels are complete at once.
    let rows = Place::rows().map(|own| origin.row + 64 * warpgroup.index + warpgroup.first_row() + own);
    let rows =
        rows.map(|row| (latent.token(origin.batch, row), if row < p.tiles.sizes.rows { latent.pairs } else { 0 }));
    let rotation = Rotation::fetch(latent, rows);
    let (first, pairs) = GemmStage::consume_wide::<PASS, _>(slots, warpgroup, steps);
    shared.vectors_loaded.wait(0);
    rotation.store::<T>(latent, &pairs.map_with(&shared.rotated_biases, 0, biased));

    // Its other channels wait in 16 bits. With an epsilon of 0, the floor keeps a half of zeros from turning into NaN.
    let first = first.map_with(&shared.biases, 0, biased);
    let mut squares = squares_of(&first);
    let early_factors = squares.map(|sum| latent.factor(sum.max(1e-30)));
    let first = first.map(|x, at| x * early_factors[at.half()]).narrow::<T>().settled();

    let mut epilogue =
        Epilogue::<T, PASS, _>::new(&shared.gemm.staging, warpgroup, |panel, Origin { batch, row, column, .. }| {
            panel.store(&maps.out, [column, row, batch, 0]);
        });
    let mut store_normalized = |sums: &Acc<PASS>, column: u32, factors: [f32; 2]| {
        let normalized = sums.map_with(&shared.norm, column, |x, weight, at| x * factors[at.half()] * weight);
        epilogue.post(&normalized, Origin { column, ..origin });
        epilogue.send_all();
    };
    // Second pass: after it the norm is known.
    if latent.rank > COMPRESS_PASS {
        let second = GemmStage::consume::<PASS, _>(slots, warpgroup, steps, || {});
        let second = second.map_with(&shared.biases, COMPRESS_PASS, biased);
        let more = squares_of(&second);
        squares = [0, 1].map(|half| squares[half] + more[half]);
        store_normalized(&second, COMPRESS_PASS, squares.map(|sum| latent.factor(sum)));
    }
    let remaining_factors = [0, 1].map(|half| latent.factor(squares[half]) * recip(early_factors[half]));
    store_normalized(&first.settled().widen(), 0, remaining_factors);
    epilogue.finish();
}

/// The cosines and sines of this thread's pairs: every fourth, in each of its two rows.
struct Rotation {
    /// Each row's batch and token, and how many pairs it has.
    rows: [([u32; 2], u32); 2],
    tables: [Fetched<16>; 2],
}

impl Rotation {
    fn fetch(latent: &Latent, rows: [([u32; 2], u32); 2]) -> Self {
        let first = Self::first_pair();
        let fetch = |table: &Tensor<3>| {
            let starts = rows.map(|([batch, token], _)| table.at([batch, token, first]));
            table.fetch_in_rows(|index| {
                let half = index % 2;
                let further = index as u32 / 2 * 4;
                (starts[half], further, first + further < rows[half].1)
            })
        };
        Self { rows, tables: [fetch(&latent.cos), fetch(&latent.sin)] }
    }

    fn store<T: Half>(self, latent: &Latent, pairs: &Acc<64>) {
        let starts = self.rows.map(|([batch, token], _)| latent.out.at([batch, token, 0]));
        let first = Self::first_pair();
        let [cos, sin] = self.tables.map(|table| table.all());
        pairs.for_each_pair(|values, at| {
            let pair = first + 2 * at.slot() as u32;
            let index = at.slot() + at.half();
            for (channel, value) in latent.rotated(pair, values, [cos[index], sin[index]]) {
                let exists = pair < self.rows[at.half()].1;
                store_global(starts[at.half()] + 2 * u64::from(channel), T::pack([value, 0.0]) as u16, exists);
            }
        });
    }

    /// Pinned, or every pair's offset would be worked out once and hold a register for all tiles.
    fn first_pair() -> u32 {
        pin([lane_id() % 4], 1)[0]
    }
}
