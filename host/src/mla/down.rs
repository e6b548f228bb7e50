//! Plans the first product as parts in f32, and the launch that makes the latent from them.

use ferrokern_kernels::mla::*;
use ferrokern_kernels::{GEMM_ROWS, GEMM_STEP, Sizes, Tensor};

use super::in_one_row;
use crate::matmul::{Matmul, operand_map};
use crate::plan::Planner;
use crate::{DType, Result, View};

const MAX_PARTS: u32 = 16;

/// Plans `hidden · weight`, and returns the parameters that store it in `latent` as it is.
pub fn product(
    hidden: &View,
    weight: &View,
    latent: &View,
    hopper: bool,
    planner: &mut Planner,
) -> Result<ReduceParams> {
    let [batch, tokens, columns] = [hidden.shape[0], hidden.shape[1], weight.shape[1]];
    let [row] = in_one_row([hidden]);
    let [rows, depth] = [row.shape[1] as u32, row.shape[2] as u32];
    let mut sizes = Sizes { batch: row.shape[0] as u32, sides: 1, rows, columns: columns as u32, depth };
    let width;
    (width, sizes.sides) = if hopper { hopper_cut(sizes, planner) } else { (0, general_parts(sizes, planner)) };

    let count = sizes.sides as usize;
    let scratch = planner.padded_scratch(DType::F32, &[count, batch * tokens, columns], 4)?;
    let in_rows = |batch| scratch.divided(1, batch).permuted(&[1, 0, 2, 3]);
    let parts = in_rows(row.shape[0]);
    if hopper {
        let kernel = match (hidden.dtype, width) {
            (DType::F16, 64) => &MLA_DOWN_HOPPER_F16_64,
            (DType::F16, _) => &MLA_DOWN_HOPPER_F16_192,
            (_, 64) => &MLA_DOWN_HOPPER_BF16_64,
            _ => &MLA_DOWN_HOPPER_BF16_192,
        };
        let maps = DownMaps { hidden: operand_map(&row, false), weight: operand_map(weight, false) };
        let params = DownParams { sizes, parts: parts.param() };
        planner.launch_persistent(kernel, [sizes.tiles([GEMM_ROWS, width]), 1], maps, params)?;
    } else if count == 1 {
        Matmul { a: row, b: [weight.clone(), weight.clone()], c: parts, scale: 1.0 }.general(planner)?;
    } else {
        let (a, b) = (row.at(0).divided(1, count).permuted(&[1, 0, 2]), weight.divided(0, count));
        Matmul { a, b: [b.clone(), b], c: scratch.with_axis(1), scale: 1.0 }.general(planner)?;
    }
    Ok(ReduceParams {
        parts: in_rows(batch).param(),
        latent: latent.param(),
        bias: Tensor::ABSENT,
        norm: Tensor::ABSENT,
        cos: Tensor::ABSENT,
        sin: Tensor::ABSENT,
        count: sizes.sides,
        tokens: tokens as u32,
        rank: columns as u32,
        pairs: 0,
        from: Pairing::default(),
        to: Pairing::default(),
        scale: 1.0,
        eps: 0.0,
        is_aligned: false,
    })
}

pub fn reduce(mut params: ReduceParams, latent: &View, planner: &mut Planner) -> Result<()> {
    params.is_aligned = latent.narrow(2, 0..params.rank as usize).has_rows_made_of(4 * latent.dtype.size() as u64);
    planner.launch(&MLA_REDUCE, &latent.shape[..2], (), params)
}

/// The width of a tile and the number of parts that take the fewest clocks, by a count of bytes.
fn hopper_cut(sizes: Sizes, planner: &Planner) -> (u32, u32) {
    const BYTES_INTO_A_BLOCK: f64 = 48.0;
    const BYTES_THROUGH_MEMORY: f64 = 2500.0;
    const CLOCKS_AROUND_A_TILE: f64 = 2000.0;
    let steps = sizes.depth.div_ceil(GEMM_STEP);
    let clocks = |&(width, parts): &(u32, u32)| {
        let rounds = Sizes { sides: parts, ..sizes }.tiles([GEMM_ROWS, width]).div_ceil(planner.multiprocessors());
        let tile_bytes = f64::from(steps.div_ceil(parts)) * f64::from(2 * GEMM_STEP * (GEMM_ROWS + width));
        let part_bytes = 8.0 * sizes.tiles([1, 1]) as f64 * f64::from(parts);
        (rounds as f64 * (tile_bytes / BYTES_INTO_A_BLOCK + CLOCKS_AROUND_A_TILE) + part_bytes / BYTES_THROUGH_MEMORY)
            as u64
    };
    let cuts = (1..=steps.min(MAX_PARTS)).flat_map(|parts| [(64, parts), (192, parts)]);
    cuts.min_by_key(clocks).expect("the depth is at least 1")
}

/// The general product takes parts as its batch, so they must be equal, and the tokens in one row.
fn general_parts(sizes: Sizes, planner: &Planner) -> u32 {
    const SHORTEST_PART: u32 = 256;
    let room = (2 * planner.multiprocessors() / sizes.tiles([32; 2])) as u32;
    let most = if sizes.batch == 1 { room.min(MAX_PARTS).min(sizes.depth / SHORTEST_PART) } else { 1 };
    (2..=most).rfind(|&parts| sizes.depth.is_multiple_of(parts)).unwrap_or(1)
}
