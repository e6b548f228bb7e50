//! The first product, left in f32 for `reduce`. Its depth may be cut into parts, so that few tokens fill the GPU.

use crate::arch::{Bf16, F16, Half, block_idx, grid_dim, kernel, prefetch_global, store_global};
use crate::tile::{GEMM_ROWS, GEMM_STEP, GEMM_THREADS, GemmStage, Origin, Place, Ring, SPARE_THREADS, gemm_roles};
use crate::{Block, Maps, Sizes, Tensor, TensorMap};

/// Tensor maps of the kernels, with their axes innermost first.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct DownMaps {
    /// `(M, S, B)`.
    pub hidden: TensorMap,
    /// `(columns, M)`.
    pub weight: TensorMap,
}

// SAFETY: it is `repr(C)`, and every field is a map.
unsafe impl Maps for DownMaps {}

/// Parameters of the kernels.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct DownParams {
    /// The sides are the parts of the depth. Each has at least one step.
    pub sizes: Sizes,
    /// `[B, parts, S, columns]` in f32, with rows padded to whole pairs.
    pub parts: Tensor<4>,
    /// What the second product will read.
    pub ahead: Ahead,
}

/// Weights to bring into L2. With few tokens, memory would otherwise idle until the second product starts.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Ahead {
    /// Both have the sizes below.
    pub weights: [Tensor<2>; 2],
    /// Rows of each.
    pub rows: u32,
    /// Lines of 128 bytes in a row.
    pub lines: u32,
}

impl Ahead {
    /// Nothing.
    pub const NONE: Self = Self { weights: [Tensor::ABSENT; 2], rows: 0, lines: 0 };

    /// Does the share of one of each block's spare threads.
    fn prefetch(&self, thread: u32) {
        let (first, step) = (block_idx() * SPARE_THREADS + thread, grid_dim() * SPARE_THREADS);
        for index in (first..self.rows * self.lines).step_by(step as usize) {
            let (row, offset) = (index / self.lines.max(1), 128 * u64::from(index % self.lines.max(1)));
            (0..2).for_each(|side| prefetch_global(self.weights[side].at([row, 0]) + offset, true));
        }
    }
}

kernel! {
    /// The number is a tile's columns.
    MLA_DOWN_HOPPER_BF16_64: <DownMaps, DownParams> = hopper down::<Bf16, 64, 1, 8>;
    /// See above.
    MLA_DOWN_HOPPER_BF16_192: <DownMaps, DownParams> = hopper down::<Bf16, 192, 3, 5>;
    /// See above.
    MLA_DOWN_HOPPER_F16_64: <DownMaps, DownParams> = hopper down::<F16, 64, 1, 8>;
    /// See above.
    MLA_DOWN_HOPPER_F16_192: <DownMaps, DownParams> = hopper down::<F16, 192, 3, 5>;
}

struct Shared<T, const SQUARES: usize, const STAGES: usize>(Ring<GemmStage<T, SQUARES>, STAGES>);

impl<T, const SQUARES: usize, const STAGES: usize> Block for Shared<T, SQUARES, STAGES> {
    const THREADS: u32 = GEMM_THREADS;
}

fn down<T: Half, const WIDTH: usize, const SQUARES: usize, const STAGES: usize>(
    maps: &DownMaps,
    p: &DownParams,
    shared: &Shared<T, SQUARES, STAGES>,
) {
    let Sizes { sides, rows, columns, depth, .. } = p.sizes;
    let tiles = || p.sizes.own_tiles([GEMM_ROWS, WIDTH as u32]);
    let steps = |part: u32| {
        let [start, end] = [part, part + 1].map(|part| part * depth.div_ceil(GEMM_STEP) / sides.max(1));
        start..end
    };
    gemm_roles(
        &shared.0,
        |slots| {
            for Origin { batch, side, row, column } in tiles() {
                GemmStage::produce(slots, (&maps.hidden, row, batch), (&maps.weight, column, 0), steps(side));
            }
        },
        |thread| p.ahead.prefetch(thread),
        |slots, team| {
            for Origin { batch, side, row, column } in tiles() {
                let sums = GemmStage::consume::<WIDTH, _>(slots, team, steps(side).len() as u32, || {});
                let own = Place::rows().map(|own| row + 64 * team.index + team.first_row() + own);
                let (starts, limit) =
                    (own.map(|row| p.parts.at([batch, side, row, column])), Place::limit((columns - column) as i32));
                sums.for_each_pair(|pair, at| {
                    let address = starts[at.half()] + 4 * u64::from(at.column());
                    store_global(address, pair, own[at.half()] < rows && at.is_before(limit));
                });
            }
        },
    );
}
