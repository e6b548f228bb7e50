//! The second product, with each 64 columns stored where they belong in k or v.
//!
//! The product's columns are each head's keys and then its values, both padded to whole panels. TMA pads the weight
//! with zeros and clips the result. Meanwhile the producer's spare warps fill in the rotated channels.

use core::array::from_fn;

use super::Broadcast;
use crate::DType::{BF16, F16};
use crate::arch::{Half, kernel, pin};
use crate::dtype::type_of;
use crate::tile::{Epilogue, Extent, GEMM_STEP_K, GemmRoles, GemmShared, GemmStage, Origin, SPARE_THREADS};
use crate::{Maps, TensorMap, TileOrder, Typed};

/// Columns of a tile.
pub const UP_WIDTH: u32 = WIDTH as u32;

const WIDTH: usize = 256;
const SQUARES: usize = WIDTH / 64;
const STAGES: usize = 4;

/// Tensor maps of the kernels, with their axes innermost first.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct UpMaps {
    /// `(R, S, B)`.
    pub latent: TensorMap,
    /// `(R, channels, heads)`: the weight's rows for the keys, and for the values.
    pub weight: [TensorMap; 2],
    /// `(channels, S, heads, B)`: k without its rotated channels, and v.
    pub out: [TensorMap; 2],
}

// SAFETY: it is `repr(C)`, and every field is made of maps.
unsafe impl Maps for UpMaps {}

/// Parameters of the kernels.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct UpParams {
    /// The product's, with one side, and [`UP_WIDTH`] wide.
    pub tiles: TileOrder,
    /// The copy, of rows that are aligned to 16 bytes.
    pub broadcast: Broadcast,
    /// The product's columns for one head.
    pub head_columns: u32,
    /// The columns that make one head's keys.
    pub key_columns: u32,
    /// Multiplies a result in f16, whose weights are scaled into range.
    pub scale: f32,
}

kernel! {
    /// A persistent grid.
    pub static MLA_UP_HOPPER: Hopper<UpMaps, UpParams> = |S: Typed| up::<type_of!(S.dtype)>;
    MLA_UP_HOPPER_BF16 { dtype: BF16 }
    MLA_UP_HOPPER_F16 { dtype: F16 }
}

impl UpParams {
    /// Whether one of the product's columns makes k (0) or v (1), and its channel and head there.
    fn locate(&self, column: u32) -> (usize, u32, u32) {
        let (head, within) = (column / self.head_columns.max(1), column % self.head_columns.max(1));
        if within < self.key_columns { (0, within, head) } else { (1, within - self.key_columns, head) }
    }
}

fn up<T: Half>(maps: &UpMaps, p: &UpParams, shared: &GemmShared<T, SQUARES, STAGES, false, true>) {
    let tiles = || p.tiles.own();
    let steps = p.tiles.sizes.k_len.div_ceil(GEMM_STEP_K);
    let weights = |column: u32| {
        // Pinned, or the divisions would sink into the loop over K and hold up every step's loads.
        let places: [_; SQUARES] = from_fn(|square| {
            let (side, channel, head) = p.locate(column + 64 * square as u32);
            pin([side as u32, channel, head], 3)
        });
        move |square: u32| {
            let [side, channel, head] = places[square as usize];
            (&maps.weight[side as usize % 2], channel, head)
        }
    };

    let prefetch = || {
        for first in tiles().take(p.tiles.sizes.has_few_rows().into()) {
            GemmStage::<T, SQUARES, false, true>::prefetch(weights(first.column), steps);
        }
    };
    let produce = || {
        let mut slots = shared.ring.slots();
        for Origin { batch, row, column, .. } in tiles() {
            let latent = (&maps.latent, row, batch);
            let weights = weights(column);
            (0..steps)
                .for_each(|step| GemmStage::produce_step(&mut slots, latent, weights, Extent::whole(SQUARES), step));
        }
    };
    let spare = |thread| p.broadcast.copy::<[u32; 4]>(thread, SPARE_THREADS);
    let consume = |warpgroup| {
        let mut slots = shared.ring.slots();
        let mut epilogue =
            Epilogue::<T, WIDTH, _>::new(&shared.staging, warpgroup, |panel, Origin { batch, row, column, .. }| {
                let (side, channel, head) = p.locate(column);
                panel.store(&maps.out[side], [channel, row, head, batch]);
            });
        for origin in tiles() {
            let sums = GemmStage::consume::<WIDTH, _>(&mut slots, warpgroup, steps, || epilogue.send_next());
            epilogue.post(&if T::IS_F16 { sums.map(|x, _| x * p.scale) } else { sums }, origin);
        }
        epilogue.finish();
    };
    GemmRoles { prefetch, produce, spare, consume }.run(&shared.ring);
}
