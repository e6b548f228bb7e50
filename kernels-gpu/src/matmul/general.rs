//! The product in f32, for any float types, sizes and strides. One block computes one tile.

use crate::arch::{block_idx, grid_dependency_wait, kernel, pin};
use crate::tile::Origin;
use crate::tile::fma::{self, SquareTile, Staging};
use crate::{Block, Sizes, Tensor, TileOrder};

/// Parameters of the general product.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct GeneralParams {
    /// `[batch, rows, K]`.
    pub a: Tensor<3>,
    /// `[batch, K, columns]` for each side.
    pub b: [Tensor<3>; 2],
    /// `[batch, sides, rows, columns]`.
    pub c: Tensor<4>,
    /// Those of c, at the kernel's size.
    pub tiles: TileOrder,
    /// Multiplies the result.
    pub scale: f32,
}

kernel! {
    /// Small tiles spread a small product over many blocks. Large ones read less shared memory for each FMA.
    pub static MATMUL_GENERAL: General<(), GeneralParams> = |S: SquareTile| matmul::<{ S.side / 16 }>;
    MATMUL_GENERAL_32 { side: 32 }
    MATMUL_GENERAL_64 { side: 64 }
    MATMUL_GENERAL_128 { side: 128 }
}

struct Shared<const R: usize>(Staging);

// SAFETY: it holds only shared cells.
unsafe impl<const R: usize> Block for Shared<R> {
    const THREADS: u32 = fma::THREADS;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = match R {
        2 => 3,
        4 => 2,
        _ => 1,
    };
    const DEFERS_GRID_DEPENDENCY_WAIT: bool = true;
}

fn matmul<const R: usize>(_: &(), p: &GeneralParams, shared: &Shared<R>) {
    let Sizes { rows, columns, k_len, .. } = p.tiles.sizes;
    let Origin { batch, side, row, column } = p.tiles.origin(block_idx());
    let [batch, side, row, column] = pin([batch, side, row, column], 4);
    grid_dependency_wait();
    let b = if side == 0 { p.b[0] } else { p.b[1] };
    let a = fma::plain(p.a.along(2), rows - row, |line| p.a.at([batch, row + line, 0]));
    let b = fma::plain(b.along(1), columns - column, |line| b.at([batch, 0, column + line]));
    let sums = fma::product::<R>(&shared.0, a, b, k_len, || {});

    let corner = fma::corner::<R>();
    for i in 0..R {
        p.c.store::<R>(|j| {
            let (row, column) = (row + corner.0 + fma::offset(i), column + corner.1 + fma::offset(j));
            (p.c.at([batch, side, row, column]), sums[i][j] * p.scale, row < rows && column < columns)
        });
    }
}
