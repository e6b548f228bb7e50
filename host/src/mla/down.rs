//! Plans the latent: in one launch if whole rows fill the GPU, and else by split-K with a launch that adds the splits.

use ferrokern_kernels::mla::*;
use ferrokern_kernels::{GEMM_ROWS, GEMM_STEP_K, Sizes, Tensor, TensorMap};

use super::in_one_row;
use crate::check::named;
use crate::matmul::cost::{ampere_tile, cheapest, hopper_clocks, hopper_tile, reduction_clocks};
use crate::matmul::{Matmul, Transposed, left_map, operand_map, result_map};
use crate::planner::Planner;
use crate::tma::tensor_map;
use crate::{DType, Result, Tier, View};

const MAX_SPLITS: u32 = 16;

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
        return planner.launch_persistent(kernel, [params.tiles.count as usize, 1], maps, params);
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
    let whole_row = [GEMM_ROWS, passes * COMPRESS_PASS + COMPRESS_ROTATED];
    let clocks = hopper_clocks(sizes, whole_row, planner);
    (clocks < hopper_split_k(sizes_of(&hidden, weight.shape[1]), planner).1).then(|| {
        let maps = CompressMaps {
            hidden: operand_map(&hidden, false),
            normed_weight: operand_map(&weight.narrow(1, normed), true),
            rotated_weight: pairs_map(weight, &latent),
            out: result_map(&out),
        };
        (maps, CompressParams { tiles: sizes.in_tiles([GEMM_ROWS, 1]), latent })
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
    let split_k = (tier == Tier::Hopper).then(|| hopper_split_k(sizes, planner).0);
    sizes.sides = split_k.as_ref().map_or_else(|| equal_splits(sizes, tier, planner), |split_k| split_k.splits);

    let count = sizes.sides as usize;
    let scratch = planner.padded_scratch(DType::F32, &[count, batch * tokens, columns], 4)?;
    let in_rows = |batch| scratch.divided(1, batch).permuted(&[1, 0, 2, 3]);
    let partials = in_rows(row.shape[0]);
    if let Some(SplitK { tile: tile @ [_, width], .. }) = split_k {
        let k_major = transposed == Transposed::B;
        let kernel = MLA_DOWN_HOPPER
            .get(|kernel| (kernel.dtype, kernel.k_major, kernel.block_n) == (hidden.dtype, k_major, width as usize));
        let tiles = sizes.in_tiles(tile);
        let maps = DownMaps { hidden: left_map(&row, &tiles), weight: operand_map(weight, k_major) };
        let params = DownParams { tiles, partials: partials.param() };
        planner.launch_persistent(kernel, [tiles.count as usize, 1], maps, params)?;
    } else {
        let (a, b, c) = match count {
            1 => (row, weight.clone(), partials),
            _ => (row.at(0).divided(1, count).permuted(&[1, 0, 2]), weight.divided(0, count), scratch.with_axis(1)),
        };
        Matmul { a, b: [b.clone(), b], c, scale: 1.0 }.plan(tier, transposed, None, planner)?;
    }
    Ok(in_rows(batch))
}

/// Whether split-K with its reduction is predicted to beat one product on Hopper.
pub fn hopper_gains_by_split_k(sizes: Sizes, planner: &Planner) -> bool {
    hopper_split_k(sizes, planner).1 < hopper_tile(sizes, planner).1
}

struct SplitK {
    tile: [u32; 2],
    splits: u32,
}

/// The best split-K on Hopper, and its clocks with those of the reduction.
fn hopper_split_k(sizes: Sizes, planner: &Planner) -> (SplitK, f64) {
    let steps = sizes.k_len.div_ceil(GEMM_STEP_K);
    cheapest([[128, 64], [64, 64], [128, 192]].into_iter().flat_map(|tile| {
        // More splits than fill one wave only add partial sums.
        let most = (planner.multiprocessors() / sizes.tiles(tile).max(1)).clamp(2, MAX_SPLITS as usize) as u32;
        (1..=most.min(steps)).map(move |splits| {
            let split = Sizes { sides: splits, k_len: sizes.k_len.div_ceil(splits), ..sizes };
            let product = hopper_clocks(split, tile, planner);
            (SplitK { tile, splits }, product + reduction_clocks(sizes, splits))
        })
    }))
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
