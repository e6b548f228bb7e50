//! The product in 16 bits on Hopper: persistent blocks, each with one producer and two consumer warpgroups.
//!
//! In f16, a product that feeds another may leave the type's range, and so carries a power of two for each row: its
//! unit. The triangle update's variants, which have a transposed operand, scale their result. The others read a scaled a.

use super::Transposed;
use crate::DType::{BF16, F16};
use crate::arch::{Half, kernel, lane_id, load_global, store_global};
use crate::dtype::type_of;
use crate::tile::{Epilogue, GEMM_ROWS, GEMM_STEP_K, GemmRoles, GemmShared, GemmStage, Origin, Place, Warpgroup};
use crate::{DType, Maps, Sizes, Tensor, TensorMap};

/// Tensor maps of the Hopper product, with their axes innermost first.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HopperMaps {
    /// `(K, rows, batch)`, or `(rows, K, batch)` if transposed.
    pub a: TensorMap,
    /// `(columns, K, batch)` for each side, or `(K, columns, batch)` if transposed.
    pub b: [TensorMap; 2],
    /// `(columns, rows, sides, batch)`.
    pub c: TensorMap,
}

// SAFETY: it is `repr(C)`, and every field is made of maps.
unsafe impl Maps for HopperMaps {}

/// Parameters of the Hopper product.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HopperParams {
    /// The sizes. K is not 0.
    pub sizes: Sizes,
    /// In f16, `[batch, tiles across, rows]` in f32: the units of the rows of c's tiles, or those of the rows of a.
    pub units: Tensor<3>,
    /// Whether the whole batch uses the same b.
    pub shares_b: bool,
}

/// Settings of the Hopper product.
pub struct HopperSettings {
    /// The type of all three matrices.
    pub dtype: DType,
    /// Columns of a tile.
    pub block_n: usize,
    /// The operands' layout.
    pub transposed: Transposed,
}

kernel! {
    /// A persistent grid.
    pub static MATMUL_HOPPER: Hopper<HopperMaps, HopperParams> = |S: HopperSettings| matmul::<
        type_of!(S.dtype),
        { S.block_n },
        { S.block_n / 64 },
        { stages(S.block_n) },
        { matches!(S.transposed, Transposed::A) },
        { matches!(S.transposed, Transposed::B) },
    >;
    MATMUL_HOPPER_BF16_64 { dtype: BF16, block_n: 64, transposed: Transposed::Neither }
    MATMUL_HOPPER_BF16_128 { dtype: BF16, block_n: 128, transposed: Transposed::Neither }
    MATMUL_HOPPER_BF16_192 { dtype: BF16, block_n: 192, transposed: Transposed::Neither }
    MATMUL_HOPPER_BF16_256 { dtype: BF16, block_n: 256, transposed: Transposed::Neither }
    MATMUL_HOPPER_BF16_AT_192 { dtype: BF16, block_n: 192, transposed: Transposed::A }
    MATMUL_HOPPER_BF16_AT_256 { dtype: BF16, block_n: 256, transposed: Transposed::A }
    MATMUL_HOPPER_BF16_BT_192 { dtype: BF16, block_n: 192, transposed: Transposed::B }
    MATMUL_HOPPER_BF16_BT_256 { dtype: BF16, block_n: 256, transposed: Transposed::B }
    MATMUL_HOPPER_F16_64 { dtype: F16, block_n: 64, transposed: Transposed::Neither }
    MATMUL_HOPPER_F16_128 { dtype: F16, block_n: 128, transposed: Transposed::Neither }
    MATMUL_HOPPER_F16_192 { dtype: F16, block_n: 192, transposed: Transposed::Neither }
    MATMUL_HOPPER_F16_256 { dtype: F16, block_n: 256, transposed: Transposed::Neither }
    MATMUL_HOPPER_F16_AT_192 { dtype: F16, block_n: 192, transposed: Transposed::A }
    MATMUL_HOPPER_F16_AT_256 { dtype: F16, block_n: 256, transposed: Transposed::A }
    MATMUL_HOPPER_F16_BT_192 { dtype: F16, block_n: 192, transposed: Transposed::B }
    MATMUL_HOPPER_F16_BT_256 { dtype: F16, block_n: 256, transposed: Transposed::B }
}

/// As many stages as fit in 192 KB.
const fn stages(block_n: usize) -> usize {
    (192 << 10) / (2 * GEMM_STEP_K as usize * (GEMM_ROWS as usize + block_n))
}

/// The size to which a row of a result in f16 is scaled: the top of the range, which leaves most room below.
const SCALED_RESULT: f32 = 16384.0;

/// A tile is `BLOCK_N` columns, or `SQUARES` squares, wide.
fn matmul<T: Half, const BLOCK_N: usize, const SQUARES: usize, const STAGES: usize, const AT: bool, const BT: bool>(
    maps: &HopperMaps,
    p: &HopperParams,
    shared: &GemmShared<T, SQUARES, STAGES, AT, BT>,
) {
    let tiles = || p.sizes.own_tiles([GEMM_ROWS, BLOCK_N as u32]);
    let steps = p.sizes.k_len.div_ceil(GEMM_STEP_K);

    let prefetch = || {
        if let Some(Origin { side, column, .. }) = tiles().next()
            && p.shares_b
            && p.sizes.has_few_rows()
        {
            GemmStage::<T, SQUARES>::prefetch(|square| (&maps.b[side as usize % 2], column + 64 * square, 0), steps);
        }
    };
    let produce = || {
        let mut slots = shared.ring.slots();
        for Origin { batch, side, row, column } in tiles() {
            let b = (&maps.b[side as usize % 2], column, if p.shares_b { 0 } else { batch });
            GemmStage::produce(&mut slots, (&maps.a, row, batch), b, 0..steps);
        }
    };
    let consume = |warpgroup: Warpgroup| {
        let mut slots = shared.ring.slots();
        let mut epilogue = Epilogue::new(&shared.staging, warpgroup, |panel, Origin { batch, side, row, column }| {
            panel.store(&maps.c, [column, row, side, batch]);
        });
        for origin in tiles() {
            let rows = Place::rows().map(|own| origin.row + 64 * warpgroup.index + warpgroup.first_row() + own);
            let unit_at = |half: usize| p.units.at([origin.batch, origin.column / BLOCK_N as u32, rows[half]]);
            let exists = rows.map(|row| row < p.sizes.rows);
            let a_units =
                (T::IS_F16 && !AT && !BT).then(|| [0, 1].map(|half| load_global::<f32>(unit_at(half), exists[half])));
            let sums = GemmStage::consume::<BLOCK_N, _>(&mut slots, warpgroup, steps, || epilogue.send_next());
            let result = match a_units {
                Some(units) => sums.map(|x, at| x * units[at.half()]),
                None if T::IS_F16 => {
                    let (scaled, units) = sums.scale_rows_to(SCALED_RESULT);
                    for half in 0..2 {
                        store_global(unit_at(half), units[half], exists[half] && lane_id().is_multiple_of(4));
                    }
                    scaled
                }
                None => sums,
            };
            epilogue.post(&result, origin);
        }
        epilogue.finish();
    };
    GemmRoles { prefetch, produce, spare: |_| {}, consume }.run(&shared.ring);
}
