//! Both products in one launch. A block takes 128 tokens down, and their latent never leaves its registers.

use super::SCALED_LATENT;
use crate::DType::{BF16, F16};
use crate::arch::{Half, kernel};
use crate::dtype::type_of;
use crate::tile::{Epilogue, Extent, GEMM_STEP_K, GemmRoles, GemmShared, GemmStage, Origin};
use crate::{DType, Maps, TensorMap, TileOrder};

/// Tensor maps of the fused kernels, with their axes innermost first.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct FusedMaps {
    /// `(M, S, B)`.
    pub hidden: TensorMap,
    /// `(R, M)`.
    pub down: TensorMap,
    /// `(columns, R)`, for the keys and for the values.
    pub up: [TensorMap; 2],
    /// `(columns, S, 2, B)`.
    pub out: TensorMap,
}

// SAFETY: it is `repr(C)`, and every field is made of maps.
unsafe impl Maps for FusedMaps {}

/// Parameters of the fused kernels.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct FusedParams {
    /// Those of the first product, each with whole rows.
    pub tiles: TileOrder,
    /// Columns of the keys, and of the values.
    pub columns: u32,
}

/// Settings of [`MLA_FUSED_HOPPER`].
pub struct FusedSettings {
    /// The type of all tensors.
    pub dtype: DType,
    /// The largest R.
    pub rank: usize,
    /// Stages of the one pipeline that feeds both products.
    pub stages: usize,
}

kernel! {
    /// A persistent grid.
    pub static MLA_FUSED_HOPPER: Hopper<FusedMaps, FusedParams> =
        |S: FusedSettings| expand::<type_of!(S.dtype), { S.rank }, { S.rank / 2 }, { S.rank / 64 }, { S.stages }>;
    MLA_FUSED_HOPPER_BF16_128 { dtype: BF16, rank: 128, stages: 6 }
    MLA_FUSED_HOPPER_BF16_256 { dtype: BF16, rank: 256, stages: 4 }
    MLA_FUSED_HOPPER_F16_128 { dtype: F16, rank: 128, stages: 6 }
    MLA_FUSED_HOPPER_F16_256 { dtype: F16, rank: 256, stages: 4 }
}

fn expand<T: Half, const RANK: usize, const HALF_RANK: usize, const SQUARES: usize, const STAGES: usize>(
    maps: &FusedMaps,
    p: &FusedParams,
    shared: &GemmShared<T, SQUARES, STAGES>,
) {
    let tiles = || p.tiles.own();
    let steps = p.tiles.sizes.k_len.div_ceil(GEMM_STEP_K);
    // The side and first column of each tile of the second product.
    let outputs = || (0..2 * p.columns.div_ceil(128)).map(|index| (index % 2, index / 2 * 128));

    let produce = || {
        let mut slots = shared.ring.slots();
        for Origin { batch, row, .. } in tiles() {
            GemmStage::produce(
                &mut slots,
                (&maps.hidden, row, batch),
                (&maps.down, 0, 0),
                Extent::whole(SQUARES),
                0..steps,
            );
            outputs().for_each(|(side, column)| GemmStage::produce_right(&mut slots, &maps.up[side as usize], column));
        }
    };
    let consume = |warpgroup| {
        let mut slots = shared.ring.slots();
        let mut epilogue =
            Epilogue::<T, 128, _>::new(&shared.staging, warpgroup, |panel, Origin { batch, side, row, column }| {
                panel.store(&maps.out, [column, row, side, batch]);
            });
        for origin in tiles() {
            let latent = GemmStage::consume::<RANK, _>(&mut slots, warpgroup, steps, || epilogue.send_next());
            let (latent, units) = latent.narrow_scaled(SCALED_LATENT);
            for (side, column) in outputs() {
                let sums = GemmStage::consume_right::<RANK, HALF_RANK, _>(&mut slots, &latent, || epilogue.send_next());
                epilogue.post(&sums.map(|x, at| x * units[at.half()]), Origin { side, column, ..origin });
            }
        }
        epilogue.finish();
    };
    GemmRoles { prefetch: || {}, produce, spare: |_| {}, consume }.run(&shared.ring);
}
