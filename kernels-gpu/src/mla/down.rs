//! The first product by split-K, so that few tokens fill the GPU. It leaves partial sums in f32 for `reduce`.

use crate::DType::{BF16, F16};
use crate::arch::{Half, kernel, store_global};
use crate::dtype::type_of;
use crate::tile::{Extent, GEMM_STEP_K, GEMM_THREADS, GemmRoles, GemmStage, Origin, Place, Ring, Warpgroup};
use crate::{Block, DType, Maps, Sizes, Tensor, TensorMap, TileOrder};

/// Tensor maps of the kernels, with their axes innermost first.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct DownMaps {
    /// `(M, S, B)`.
    pub hidden: TensorMap,
    /// `(columns, M)`, or `(M, columns)` if transposed.
    pub weight: TensorMap,
}

// SAFETY: it is `repr(C)`, and every field is a map.
unsafe impl Maps for DownMaps {}

/// Parameters of the kernels.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct DownParams {
    /// They have 64 or 128 rows. The sides are the splits of K. Each has at least one step.
    pub tiles: TileOrder,
    /// `[B, splits, S, columns]` in f32, with rows padded to whole pairs.
    pub partials: Tensor<4>,
}

/// Settings of [`MLA_DOWN_HOPPER`].
pub struct DownSettings {
    /// The type of both operands.
    pub dtype: DType,
    /// Columns of a tile.
    pub block_n: usize,
    /// Stages of the pipeline.
    pub stages: usize,
    /// Whether the weight lies as checkpoints hold it, `[columns, M]`.
    pub k_major: bool,
}

kernel! {
    /// A persistent grid.
    pub static MLA_DOWN_HOPPER: Hopper<DownMaps, DownParams> =
        |S: DownSettings| down::<type_of!(S.dtype), { S.block_n }, { S.block_n / 64 }, { S.stages }, { S.k_major }>;
    MLA_DOWN_HOPPER_BF16_64 { dtype: BF16, block_n: 64, stages: 8, k_major: false }
    MLA_DOWN_HOPPER_BF16_192 { dtype: BF16, block_n: 192, stages: 5, k_major: false }
    MLA_DOWN_HOPPER_BF16_BT_64 { dtype: BF16, block_n: 64, stages: 8, k_major: true }
    MLA_DOWN_HOPPER_BF16_BT_192 { dtype: BF16, block_n: 192, stages: 5, k_major: true }
    MLA_DOWN_HOPPER_F16_64 { dtype: F16, block_n: 64, stages: 8, k_major: false }
    MLA_DOWN_HOPPER_F16_192 { dtype: F16, block_n: 192, stages: 5, k_major: false }
    MLA_DOWN_HOPPER_F16_BT_64 { dtype: F16, block_n: 64, stages: 8, k_major: true }
    MLA_DOWN_HOPPER_F16_BT_192 { dtype: F16, block_n: 192, stages: 5, k_major: true }
}

struct Shared<T, const SQUARES: usize, const STAGES: usize, const K_MAJOR: bool> {
    ring: Ring<GemmStage<T, SQUARES, false, K_MAJOR>, STAGES>,
}

// SAFETY: it holds only shared cells.
unsafe impl<T, const SQUARES: usize, const STAGES: usize, const K_MAJOR: bool> Block
    for Shared<T, SQUARES, STAGES, K_MAJOR>
{
    const THREADS: u32 = GEMM_THREADS;
    const DEFERS_GRID_DEPENDENCY_WAIT: bool = true;
}

fn down<T: Half, const BLOCK_N: usize, const SQUARES: usize, const STAGES: usize, const K_MAJOR: bool>(
    maps: &DownMaps,
    p: &DownParams,
    shared: &Shared<T, SQUARES, STAGES, K_MAJOR>,
) {
    let Sizes { sides: splits, rows, columns, k_len, .. } = p.tiles.sizes;
    let tiles = || p.tiles.own();
    let steps = |split: u32| {
        let [start, end] = [split, split + 1].map(|split| split * k_len.div_ceil(GEMM_STEP_K) / splits.max(1));
        start..end
    };
    let extent = |origin| Extent::whole(SQUARES).with_rows_of(&p.tiles, origin);

    let produce = || {
        let mut slots = shared.ring.slots();
        for origin @ Origin { batch, side: split, row, column } in tiles() {
            let weight = (&maps.weight, column, 0);
            GemmStage::produce(&mut slots, (&maps.hidden, row, batch), weight, extent(origin), steps(split));
        }
    };
    let consume = |warpgroup: Warpgroup| {
        let mut slots = shared.ring.slots();
        for origin @ Origin { batch, side: split, row, column } in tiles() {
            if warpgroup.index >= extent(origin).consumers {
                GemmStage::skip(&mut slots, steps(split).len() as u32);
                continue;
            }
            let sums = GemmStage::consume::<BLOCK_N, _>(&mut slots, warpgroup, steps(split).len() as u32, || {});
            let own_rows = Place::rows().map(|own| row + 64 * warpgroup.index + warpgroup.first_row() + own);
            let starts = own_rows.map(|row| p.partials.at([batch, split, row, column]));
            let limit = Place::limit((columns - column) as i32);
            sums.for_each_pair(|pair, at| {
                let address = starts[at.half()] + 4 * u64::from(at.column());
                store_global(address, pair, own_rows[at.half()] < rows && at.is_before(limit));
            });
        }
    };
    GemmRoles { prefetch: || {}, produce, spare: |_| {}, consume }.run(&shared.ring);
}
