//! The product in 16 bits on Hopper: persistent blocks, each with one producer and two consumer warpgroups.

use crate::arch::{Bf16, F16, Half, kernel};
use crate::tile::{GEMM_ROWS, GEMM_STEP, GemmShared, GemmStage, Origin, Outbox, gemm_roles};
use crate::{Maps, Sizes, TensorMap};

/// Tensor maps of the Hopper product, with their axes innermost first.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HopperMaps {
    /// `(depth, rows, batch)`, or `(rows, depth, batch)` if transposed.
    pub a: TensorMap,
    /// `(columns, depth, batch)` for each side, or `(depth, columns, batch)` if transposed.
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
    /// The sizes. The depth is not 0.
    pub sizes: Sizes,
    /// Multiplies a result in f16, to keep it in range.
    pub scale: f32,
    /// Whether the whole batch uses the same b.
    pub shares_b: bool,
}

const STAGES: usize = 4;

macro_rules! variants {
    ($($name:ident = $type:ty, $width:literal, $a_transposed:literal, $b_transposed:literal;)*) => {
        kernel! {$(
            /// The number is a tile's columns. `AT` and `BT` name the operand that is stored transposed.
            $name: <HopperMaps, HopperParams> =
                hopper matmul::<$type, $width, { $width / 64 }, $a_transposed, $b_transposed>;
        )*}
    };
}

variants! {
    MATMUL_HOPPER_BF16_256 = Bf16, 256, false, false;
    MATMUL_HOPPER_BF16_AT_192 = Bf16, 192, true, false;
    MATMUL_HOPPER_BF16_AT_256 = Bf16, 256, true, false;
    MATMUL_HOPPER_BF16_BT_192 = Bf16, 192, false, true;
    MATMUL_HOPPER_BF16_BT_256 = Bf16, 256, false, true;
    MATMUL_HOPPER_F16_256 = F16, 256, false, false;
    MATMUL_HOPPER_F16_AT_192 = F16, 192, true, false;
    MATMUL_HOPPER_F16_AT_256 = F16, 256, true, false;
    MATMUL_HOPPER_F16_BT_192 = F16, 192, false, true;
    MATMUL_HOPPER_F16_BT_256 = F16, 256, false, true;
}

/// A tile is `WIDTH` columns, or `SQUARES` squares, wide.
fn matmul<T: Half, const WIDTH: usize, const SQUARES: usize, const AT: bool, const BT: bool>(
    maps: &HopperMaps,
    p: &HopperParams,
    shared: &GemmShared<T, SQUARES, STAGES, AT, BT>,
) {
    let (tiles, steps) = (|| p.sizes.own_tiles([GEMM_ROWS, WIDTH as u32]), p.sizes.depth.div_ceil(GEMM_STEP));
    gemm_roles(
        &shared.ring,
        || {
            if let Some(Origin { side, column, .. }) = tiles().next()
                && p.shares_b
                && p.sizes.has_few_rows()
            {
                GemmStage::<T, SQUARES>::prefetch((&maps.b[side as usize % 2], column, 0), steps);
            }
        },
        |slots| {
            for Origin { batch, side, row, column } in tiles() {
                let b = (&maps.b[side as usize % 2], column, if p.shares_b { 0 } else { batch });
                GemmStage::produce(slots, (&maps.a, row, batch), b, 0..steps);
            }
        },
        |_| {},
        |slots, team| {
            let mut outbox = Outbox::new(&shared.staging, team, |panel, Origin { batch, side, row, column }| {
                panel.store(&maps.c, [column, row, side, batch]);
            });
            for origin in tiles() {
                let sums = GemmStage::consume::<WIDTH, _>(slots, team, steps, || outbox.send_next());
                outbox.post(&if T::IS_F16 { sums.map(|x, _| x * p.scale) } else { sums }, origin);
            }
            outbox.finish();
        },
    );
}
