//! The product in 16 bits on Hopper: persistent blocks, each with one producer and two consumer warpgroups.
//!
//! In f16, a product that feeds another may leave the type's range, and so carries a power of two for each row: its
//! unit. The triangle update's variants, which have a transposed operand, scale their result. The others read a scaled a.

use super::Transposed;
use crate::DType::{BF16, F16};
use crate::arch::{Half, cluster_size, kernel, lane_id, load_global, store_global};
use crate::dtype::type_of;
use crate::tile::{
    Epilogue, Extent, GEMM_ROWS, GEMM_STEP_K, GemmRoles, GemmShared, GemmStage, Origin, Place, Slots, Tile, Warpgroup,
};
use crate::{DType, Maps, Tensor, TensorMap, TileOrder};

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
    /// They have the kernel's width, and 64, 96 or 128 rows: with a transposed operand 128. K is not 0.
    pub tiles: TileOrder,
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
    /// A persistent grid. If the tiles are even in number, it may have clusters of two, which share their loads of b.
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
    shared: &GemmShared<T, SQUARES, STAGES, AT, BT, true>,
) {
    let tiles = || p.tiles.own();
    let steps = p.tiles.sizes.k_len.div_ceil(GEMM_STEP_K);
    let extent = |origin: Origin| {
        let extent = Extent::whole(SQUARES).with_rows_of(&p.tiles, origin);
        // A protein has any length, while MLA's sizes fill their tiles.
        let squares = (p.tiles.sizes.columns - origin.column).div_ceil(64).min(extent.squares);
        if AT || BT { Extent { squares, panel_rows: 64, ..extent } } else { extent }
    };

    let prefetch = || {
        if let Some(Origin { side, column, .. }) = tiles().next()
            && p.shares_b
        {
            GemmStage::<T, SQUARES>::prefetch(|square| (&maps.b[side as usize % 2], column + 64 * square, 0), steps);
        }
    };
    let produce = || {
        let mut slots = shared.ring.slots();
        for tile in p.tiles.own_numbers() {
            let origin @ Origin { batch, side, row, column } = p.tiles.origin(tile);
            let multicasts_b = cluster_size() > 1 && {
                let other = p.tiles.origin(tile ^ 1);
                (other.batch, other.side, other.column) == (batch, side, column)
            };
            let b = (&maps.b[side as usize % 2], column, if p.shares_b { 0 } else { batch });
            GemmStage::produce(
                &mut slots,
                (&maps.a, row, batch),
                b,
                Extent { multicasts_b, ..extent(origin) },
                0..steps,
            );
        }
        slots.finish();
    };
    let consume = |warpgroup: Warpgroup| {
        let epilogue =
            Epilogue::<T, BLOCK_N, _>::new(&shared.staging, warpgroup, |panel, Origin { batch, side, row, column }| {
                panel.store(&maps.c, [column, row, side, batch]);
            });
        let mut consumer = Consumer { p, warpgroup, slots: shared.ring.slots(), epilogue };
        for origin in tiles() {
            let Extent { consumers, squares, .. } = extent(origin);
            match squares {
                _ if warpgroup.index >= consumers => GemmStage::skip(&mut consumer.slots, steps),
                1 => consumer.multiply::<64>(origin),
                2 if SQUARES >= 2 => consumer.multiply::<128>(origin),
                3 if SQUARES >= 3 => consumer.multiply::<192>(origin),
                _ => consumer.multiply::<BLOCK_N>(origin),
            }
        }
        consumer.epilogue.finish();
    };
    GemmRoles { prefetch, produce, spare: |_| {}, consume }.run_in_cluster(&shared.ring);
}

/// A warpgroup that multiplies stages of type `S`.
struct Consumer<'a, S, const STAGES: usize, E> {
    p: &'a HopperParams,
    warpgroup: Warpgroup,
    slots: Slots<'a, S, STAGES>,
    epilogue: E,
}

impl<T: Half, const BLOCK_N: usize, const SQUARES: usize, const STAGES: usize, const AT: bool, const BT: bool, F>
    Consumer<'_, GemmStage<T, SQUARES, AT, BT, true>, STAGES, Epilogue<'_, T, BLOCK_N, F>>
where
    F: Fn(&Tile<T, 16, 64>, Origin),
{
    /// Makes the first `WIDTH` columns of the warpgroup's rows of a tile.
    fn multiply<const WIDTH: usize>(&mut self, origin: Origin) {
        let Self { p, warpgroup, slots, epilogue } = self;
        let steps = p.tiles.sizes.k_len.div_ceil(GEMM_STEP_K);
        let first_row = origin.row + p.tiles.consumer_rows() * warpgroup.index;
        let rows = Place::rows().map(|own| first_row + warpgroup.first_row() + own);
        let unit_at = |half: usize| p.units.at([origin.batch, origin.column / BLOCK_N as u32, rows[half]]);
        let exists = rows.map(|row| row < p.tiles.sizes.rows);
        let a_units =
            (T::IS_F16 && !AT && !BT).then(|| [0, 1].map(|half| load_global::<f32>(unit_at(half), exists[half])));
        let sums = GemmStage::consume::<WIDTH, _>(slots, *warpgroup, steps, || epilogue.send_next());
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
        if warpgroup.first_row() < p.tiles.consumer_rows() {
            // The epilogue adds 64 rows for each warpgroup.
            epilogue.post(&result, Origin { row: first_row.wrapping_sub(64 * warpgroup.index), ..origin });
        }
    }
}
