//! Plans the latent: in one launch if whole rows fill the GPU, and else by split-K with a launch that adds the splits.

use ferrokern_kernels::mla::*;
use ferrokern_kernels::{GEMM_ROWS, GEMM_STEP_K, Sizes, Tensor, TensorMap};

use super::in_one_row;
use crate::check::named;
use crate::matmul::{
    CLOCKS_AROUND_A_TILE, Matmul, Transposed, ampere_tile, hopper_tile, main_loop_clocks, operand_map, result_map,
};
use crate::planner::Planner;
use crate::tma::tensor_map;
use crate::{DType, Result, Tier, View};

const MAX_SPLITS: u32 = 16;

/// The bytes that an H100 moves through L2 and memory in one clock.
const BYTES_THROUGH_MEMORY: f64 = 2500.0;

/// A latent that is the product as it is.
pub fn plain(out: &View) -> Latent {
    Latent {
        out: out.param(),
        bias: Tensor::absent(),
        norm: Tensor::absent(),
        units: Tensor::absent(),
        cos: Tensor::absent(),
        sin: Tensor::absent(),
        tokens: out.shape[1] as u32,
        rank: out.shape[2] as u32,
        pairs: 0,
        reads_neighbours: false,
        writes_neighbours: false,
        scale: 1.0,
        eps: 0.0,
    }
}

/// Plans `out`, which `latent` describes, from `hidden · weight`, which the kernels of `tier` can read.
pub fn plan(
    hidden: &View,
    (weight, transposed): (&View, Transposed),
    out: &View,
    latent: Latent,
    tier: Tier,
    planner: &mut Planner,
) -> Result<()> {
    if (tier, transposed) == (Tier::Hopper, Transposed::B)
        && let Some((maps, params)) = whole_rows([hidden, weight, out], latent, planner)
    {
        let kernel = MLA_COMPRESS_HOPPER.get(|kernel| kernel.dtype == hidden.dtype);
        return planner.launch_persistent(kernel, [params.sizes.tiles([GEMM_ROWS, 1]), 1], maps, params);
    }
    let partials = partial_sums(hidden, (weight, transposed), tier, planner)?;
    let is_aligned = out.narrow(2, 0..latent.rank as usize).has_aligned_fours();
    let params = ReduceParams { partials: partials.param(), splits: partials.shape[1] as u32, latent, is_aligned };
    let kernel = MLA_REDUCE.get(|kernel| params.splits <= kernel.max_splits);
    planner.launch(kernel, &out.shape[..2], (), params)
}

/// The sizes of the first product, with K whole.
pub fn sizes_of(hidden: &View, columns: usize) -> Sizes {
    let [batch, rows, k_len] = [0, 1, 2].map(|axis| hidden.shape[axis] as u32);
    Sizes { batch, sides: 1, rows, columns: columns as u32, k_len }
}

/// The arguments of the kernel that needs no split-K, if it takes the call and is the faster way.
fn whole_rows(
    [hidden, weight, out]: [&View; 3],
    latent: Latent,
    planner: &Planner,
) -> Option<(CompressMaps, CompressParams)> {
    let normed = 0..latent.rank as usize;
    let passes = latent.rank.div_ceil(COMPRESS_PASS);
    if !latent.norm.is_given() || passes > 2 || 2 * latent.pairs > COMPRESS_ROTATED {
        return None;
    }
    let [hidden, out] = in_one_row([hidden, &out.narrow(2, normed.clone())]);
    named("latent", &out).check_mappable().ok()?;
    let sizes = sizes_of(&hidden, 1);
    let step_lines = passes * (GEMM_ROWS + COMPRESS_PASS) + COMPRESS_ROTATED;
    let clocks = tile_clocks(sizes.tiles([GEMM_ROWS, 1]), sizes.k_len.div_ceil(GEMM_STEP_K), step_lines, planner);
    (clocks < hopper_split_k(sizes_of(&hidden, weight.shape[1]), planner).clocks).then(|| {
        let maps = CompressMaps {
            hidden: operand_map(&hidden, false),
            normed_weight: operand_map(&weight.narrow(1, normed), true),
            rotated_weight: pairs_map(weight, &latent),
            out: result_map(&out),
        };
        (maps, CompressParams { sizes, latent })
    })
}

/// The map whose one panel has the weight's columns of every rotated pair as neighbours.
fn pairs_map(weight: &View, latent: &Latent) -> TensorMap {
    if latent.pairs == 0 {
        // A map cannot be empty, and nothing reads the product with these columns.
        return operand_map(weight, true);
    }
    let rotated = weight.narrow(1, latent.rank as usize..weight.shape[1]);
    let map = match latent.reads_neighbours {
        true => tensor_map(&rotated.divided(1, latent.pairs as usize), &[0, 2, 1], 2),
        false => tensor_map(&rotated.divided(1, 2), &[0, 1, 2], 2),
    };
    TensorMap { panel_layers: COMPRESS_ROTATED / 2, ..map }
}

/// Plans `hidden · weight` in f32, as `[B, splits, S, columns]`.
fn partial_sums(
    hidden: &View,
    (weight, transposed): (&View, Transposed),
    tier: Tier,
    planner: &mut Planner,
) -> Result<View<'static>> {
    let [batch, tokens, columns] = [hidden.shape[0], hidden.shape[1], weight.shape[1]];
    let [row] = in_one_row([hidden]);
    let mut sizes = sizes_of(&row, columns);
    let split_k = (tier == Tier::Hopper).then(|| hopper_split_k(sizes, planner));
    sizes.sides = split_k.as_ref().map_or_else(|| equal_splits(sizes, tier, planner), |split_k| split_k.splits);

    let count = sizes.sides as usize;
    let scratch = planner.padded_scratch(DType::F32, &[count, batch * tokens, columns], 4)?;
    let in_rows = |batch| scratch.divided(1, batch).permuted(&[1, 0, 2, 3]);
    let partials = in_rows(row.shape[0]);
    if let Some(SplitK { width, .. }) = split_k {
        let k_major = transposed == Transposed::B;
        let kernel = MLA_DOWN_HOPPER
            .get(|kernel| (kernel.dtype, kernel.k_major, kernel.block_n) == (hidden.dtype, k_major, width as usize));
        let maps = DownMaps { hidden: operand_map(&row, false), weight: operand_map(weight, k_major) };
        let params = DownParams { sizes, partials: partials.param() };
        planner.launch_persistent(kernel, [sizes.tiles([GEMM_ROWS, width]), 1], maps, params)?;
    } else {
        let (a, b, c) = match count {
            1 => (row, weight.clone(), partials),
            _ => (row.at(0).divided(1, count).permuted(&[1, 0, 2]), weight.divided(0, count), scratch.with_axis(1)),
        };
        Matmul { a, b: [b.clone(), b], c, scale: 1.0 }.plan(tier, transposed, None, planner)?;
    }
    Ok(in_rows(batch))
}

/// The clocks that `tiles` take, each of `steps` that load so many lines of the operands.
fn tile_clocks(tiles: usize, steps: u32, lines: u32, planner: &Planner) -> f64 {
    tiles.div_ceil(planner.multiprocessors()) as f64 * (main_loop_clocks(steps, lines) + CLOCKS_AROUND_A_TILE)
}

/// Whether split-K with its reduction is predicted to beat one product on Hopper.
pub fn hopper_gains_by_split_k(sizes: Sizes, planner: &Planner) -> bool {
    hopper_split_k(sizes, planner).clocks < hopper_tile(sizes, planner).1
}

struct SplitK {
    /// Columns of a tile.
    width: u32,
    splits: u32,
    /// The predicted time, with that of the reduction.
    clocks: f64,
}

fn hopper_split_k(sizes: Sizes, planner: &Planner) -> SplitK {
    let steps = sizes.k_len.div_ceil(GEMM_STEP_K);
    let split_k = |width: u32, splits: u32| {
        let tiles = Sizes { sides: splits, ..sizes }.tiles([GEMM_ROWS, width]);
        let product = tile_clocks(tiles, steps.div_ceil(splits), GEMM_ROWS + width, planner);
        SplitK { width, splits, clocks: product + reduction_clocks(sizes, splits) }
    };
    let choices = (1..=steps.min(MAX_SPLITS)).flat_map(|splits| [split_k(64, splits), split_k(192, splits)]);
    choices.min_by_key(|split_k| split_k.clocks as u64).expect("K is at least 1")
}

/// The splits of K below Hopper. There they are the product's batch, so they must be equal, and the tokens in one row.
pub fn equal_splits(sizes: Sizes, tier: Tier, planner: &Planner) -> u32 {
    const SHORTEST_SPLIT: u32 = 256;
    let most = if sizes.batch == 1 { (sizes.k_len / SHORTEST_SPLIT).clamp(1, MAX_SPLITS) } else { 1 };
    if tier == Tier::General {
        let room = (2 * planner.multiprocessors() / sizes.tiles([32; 2])) as u32;
        return (2..=most.min(room)).rfind(|&splits| sizes.k_len.is_multiple_of(splits)).unwrap_or(1);
    }
    let clocks = |splits: u32| {
        let split = Sizes { batch: sizes.batch * splits, k_len: sizes.k_len / splits, ..sizes };
        ampere_tile(split, planner).1 + if splits > 1 { reduction_clocks(sizes, splits) } else { 0.0 }
    };
    // Each split must start at a multiple of 16 bytes.
    let choices = (1..=most).filter(|&splits| splits == 1 || sizes.k_len.is_multiple_of(8 * splits));
    choices.min_by_key(|&splits| clocks(splits) as u64).unwrap_or(1)
}

/// The clocks in which the partial sums are written, and then read and added by a launch of their own.
fn reduction_clocks(sizes: Sizes, splits: u32) -> f64 {
    8.0 * sizes.tiles([1, 1]) as f64 * f64::from(splits) / BYTES_THROUGH_MEMORY + CLOCKS_AROUND_A_TILE
}
