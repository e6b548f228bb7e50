//! The product in 16 bits on `mma.sync`, in persistent blocks.

use core::array::from_fn;

use super::{GeneralParams, Transposed};
use crate::DType::{BF16, F16};
use crate::arch::{Half, block_idx, grid_dim, kernel, load_global, pin, thread_idx, warp_shuffle_idx};
use crate::dtype::type_of;
use crate::tile::{Acc, Lines, Major, Multistage, MultistageStages, Origin, Place, Rows, Tile, WarpLines};
use crate::{Block, DType, FloatType, Sizes, Tensor};

/// Parameters of the Ampere product.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AmpereParams {
    /// a and b have the kernel's type and rows that are aligned to 16 bytes and padded to that, with zeros along K.
    /// c has that type or f32. K is not 0, and in bf16 the scale is 1.
    pub product: GeneralParams,
    /// In f16, `[batch, rows]` in f32, if given: what each row of a must be multiplied by.
    pub units: Tensor<2>,
    /// Whether the rows of c are aligned to 16 bytes, and may be written up to a multiple of that.
    pub is_aligned: bool,
}

/// Settings of the Ampere product.
pub struct AmpereSettings {
    /// The type of a and b.
    pub dtype: DType,
    /// The operands' layout.
    pub transposed: Transposed,
    /// Rows of a tile.
    pub block_m: usize,
    /// Columns of a tile.
    pub block_n: usize,
}

kernel! {
    /// A persistent grid. Only the largest tiles load little enough from L2 to keep the tensor cores busy.
    pub static MATMUL_AMPERE: Ampere<(), AmpereParams> = |S: AmpereSettings| matmul::<
        type_of!(S.dtype),
        { S.block_m },
        { S.block_n },
        { threads(S.block_m, S.block_n) },
        { S.block_m / 2 },
        { S.block_m / 32 },
        { matches!(S.transposed, Transposed::A) },
        { matches!(S.transposed, Transposed::B) },
    >;
    MATMUL_AMPERE_BF16_256 { dtype: BF16, transposed: Transposed::Neither, block_m: 128, block_n: 256 }
    MATMUL_AMPERE_BF16_128 { dtype: BF16, transposed: Transposed::Neither, block_m: 128, block_n: 128 }
    MATMUL_AMPERE_BF16_64 { dtype: BF16, transposed: Transposed::Neither, block_m: 64, block_n: 64 }
    MATMUL_AMPERE_BF16_AT_256 { dtype: BF16, transposed: Transposed::A, block_m: 128, block_n: 256 }
    MATMUL_AMPERE_BF16_AT_128 { dtype: BF16, transposed: Transposed::A, block_m: 128, block_n: 128 }
    MATMUL_AMPERE_BF16_AT_64 { dtype: BF16, transposed: Transposed::A, block_m: 64, block_n: 64 }
    MATMUL_AMPERE_BF16_BT_256 { dtype: BF16, transposed: Transposed::B, block_m: 128, block_n: 256 }
    MATMUL_AMPERE_BF16_BT_128 { dtype: BF16, transposed: Transposed::B, block_m: 128, block_n: 128 }
    MATMUL_AMPERE_BF16_BT_64 { dtype: BF16, transposed: Transposed::B, block_m: 64, block_n: 64 }
    MATMUL_AMPERE_F16_256 { dtype: F16, transposed: Transposed::Neither, block_m: 128, block_n: 256 }
    MATMUL_AMPERE_F16_128 { dtype: F16, transposed: Transposed::Neither, block_m: 128, block_n: 128 }
    MATMUL_AMPERE_F16_64 { dtype: F16, transposed: Transposed::Neither, block_m: 64, block_n: 64 }
    MATMUL_AMPERE_F16_AT_256 { dtype: F16, transposed: Transposed::A, block_m: 128, block_n: 256 }
    MATMUL_AMPERE_F16_AT_128 { dtype: F16, transposed: Transposed::A, block_m: 128, block_n: 128 }
    MATMUL_AMPERE_F16_AT_64 { dtype: F16, transposed: Transposed::A, block_m: 64, block_n: 64 }
    MATMUL_AMPERE_F16_BT_256 { dtype: F16, transposed: Transposed::B, block_m: 128, block_n: 256 }
    MATMUL_AMPERE_F16_BT_128 { dtype: F16, transposed: Transposed::B, block_m: 128, block_n: 128 }
    MATMUL_AMPERE_F16_BT_64 { dtype: F16, transposed: Transposed::B, block_m: 64, block_n: 64 }
}

/// Each warp takes a square, and two rows of them make a tile.
const fn threads(block_m: usize, block_n: usize) -> u32 {
    (4 * block_n / block_m * 32) as u32
}

struct Shared<T, const BLOCK_M: usize, const BLOCK_N: usize>(MultistageStages<T, BLOCK_M, BLOCK_N>);

// SAFETY: it holds only tiles.
unsafe impl<T, const BLOCK_M: usize, const BLOCK_N: usize> Block for Shared<T, BLOCK_M, BLOCK_N> {
    const THREADS: u32 = threads(BLOCK_M, BLOCK_N);
    const BLOCKS_PER_MULTIPROCESSOR: u32 = 256 / BLOCK_N as u32;
}

/// A warp's square has the side `WARP_SIDE`, which is `WARP_TILES` tiles of 16.
fn matmul<
    T: Half,
    const BLOCK_M: usize,
    const BLOCK_N: usize,
    const THREADS: u32,
    const WARP_SIDE: usize,
    const WARP_TILES: usize,
    const AT: bool,
    const BT: bool,
>(
    _: &(),
    params: &AmpereParams,
    shared: &Shared<T, BLOCK_M, BLOCK_N>,
) {
    let p = &params.product;
    let tiles = p.tiles.count;
    let majors = [if AT { Major::Mn } else { Major::K }, if BT { Major::K } else { Major::Mn }];

    let mut pipeline = Multistage::start(&shared.0, THREADS, |product| {
        let tile = block_idx().saturating_add(product * grid_dim());
        let lines = operands(p, majors, p.tiles.origin(tile.min(tiles - 1)));
        lines.map(|lines| Lines { count: if tile < tiles { lines.count } else { 0 }, ..lines })
    });

    let warp = warp_shuffle_idx(thread_idx() / 32, 0);
    let (row, column) = (warp % 2 * WARP_SIDE as u32, warp / 2 * WARP_SIDE as u32);
    let a = WarpLines::<WARP_TILES>::from(majors[0], row);
    let b = WarpLines::<WARP_TILES>::from(majors[1], column);
    for tile in (block_idx()..tiles).step_by(grid_dim() as usize) {
        let sums: [Acc<WARP_SIDE>; WARP_TILES] = pipeline.multiply(a, b, p.tiles.sizes.k_len, |_| {});
        let origin = p.tiles.origin(pin([tile], 1)[0]);
        let origin = Origin { row: origin.row + row, column: origin.column + column, ..origin };
        store(params, pipeline.staging(), &sums, origin);
    }
    pipeline.finish();
}

fn operands(p: &GeneralParams, majors: [Major; 2], origin: Origin) -> [Lines; 2] {
    let Origin { batch, side, row, column } = origin;
    let Sizes { rows, columns, k_len, .. } = p.tiles.sizes;
    let b = if side == 0 { p.b[0] } else { p.b[1] };
    let a_stride = p.a.strides[if majors[0] == Major::K { 1 } else { 2 }];
    let b_stride = b.strides[if majors[1] == Major::K { 2 } else { 1 }];
    [
        Lines::of_matrix(majors[0], p.a.at([batch, row, 0]), a_stride, (rows - row) as i32, k_len),
        Lines::of_matrix(majors[1], b.at([batch, 0, column]), b_stride, (columns - column) as i32, k_len),
    ]
}

/// The epilogue: stores a warp's square at `origin`.
fn store<T: Half, const SIDE: usize, const TILES: usize>(
    &AmpereParams { product: ref p, units, is_aligned }: &AmpereParams,
    staging: &Tile<T, 16, 64>,
    sums: &[Acc<SIDE>; TILES],
    Origin { batch, side, row, column }: Origin,
) {
    let c = Rows {
        matrix: Tensor { address: p.c.at([batch, side, row, column]), ..p.c.along(2) },
        rows: p.tiles.sizes.rows as i32 - row as i32,
        columns: p.tiles.sizes.columns as i32 - column as i32,
        is_aligned,
    };
    let factor = |row: u32| {
        let is_scaled = units.is_given() && row < p.tiles.sizes.rows;
        let unit: f32 = load_global(units.at([batch, row]), is_scaled);
        if is_scaled { unit * p.scale } else { p.scale }
    };
    let factors: [[f32; 2]; TILES] =
        from_fn(|tile| Place::rows().map(|own| if T::IS_F16 { factor(row + 16 * tile as u32 + own) } else { 1.0 }));
    let scaled = |tile: usize| sums[tile].map(|sum, at| sum * factors[tile][at.half()]);
    if p.c.dtype == FloatType::F32 {
        (0..TILES).for_each(|tile| c.skip_rows(16 * tile as u32).store_f32(&scaled(tile)));
    } else {
        (0..TILES).for_each(|tile| c.skip_rows(16 * tile as u32).store(staging, &scaled(tile).narrow()));
    }
}
