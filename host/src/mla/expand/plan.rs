//! Plans [`MlaExpand`](super::MlaExpand): one launch where the latent can stay on the chip, and else two products.

use ferrokern_kernels::mla::*;
use ferrokern_kernels::{GEMM_ROWS, Sizes};

use super::call::Call;
use crate::check::named;
use crate::matmul::{Matmul, Transposed, operand_map, result_map};
use crate::mla::operands::Operands;
use crate::mla::{down, in_one_row};
use crate::plan::Unfit;
use crate::planner::Planner;
use crate::view::optional_param;
use crate::{DType, Result, Tier, View};

/// Each block of the small kernel reads all the weights, so it takes up to this many of their rows and columns.
const SMALL_SIDE: usize = 1024;
/// From this K on, a first product with too few tiles runs by split-K.
const DEEP: u32 = 1024;

/// `out` is `[B, S, 2, kv_heads · D]`.
pub fn expand<'v>(call: &Call<'v>, out: &View<'v>, planner: &mut Planner) -> Result<()> {
    let [hidden, out] = in_one_row([call.hidden.view, out]);
    let activations = [named("hidden", &hidden), named("out", &out)];
    let operands = Operands::choose(&activations, call.precision, |tier| fit_weights(call, tier), planner);
    let tier = operands.tier;
    let weights = call.weights.map(|weight| weight.view);
    let is_direct = tier > Tier::General && weights.iter().chain([&&hidden]).all(|matrix| operands.can_read(matrix));
    if !is_direct && let Some((blocks, params)) = small(&hidden, weights, &out, planner) {
        return planner.launch(&MLA_SMALL, &[blocks], (), params);
    }

    let mut readable = |matrix| operands.readable(matrix, None, planner);
    let [w_down, w_up_k, w_up_v] = [readable(weights[0])?, readable(weights[1])?, readable(weights[2])?];
    let hidden = readable(&hidden)?;
    // The zeros that pad a converted weight's rows then pad the latent's.
    let w_down = if tier == Tier::Ampere { w_down.with_padding(8) } else { w_down };
    let rank = w_down.shape[1];
    let sizes = down::sizes_of(&hidden, rank);
    let out = out.permuted(&[0, 2, 1, 3]);
    // Only the tokens spread the fused kernel over the GPU, so they must keep it three quarters busy.
    let tiles = sizes.tiles([GEMM_ROWS, 256]);
    if tier == Tier::Hopper && rank <= 256 && 4 * tiles >= 3 * tiles.next_multiple_of(planner.multiprocessors()) {
        return fused(&hidden, [&w_down, &w_up_k, &w_up_v], &out, sizes, planner);
    }

    let tokens = [hidden.shape[0], hidden.shape[1]];
    let latent = planner.scratch(operands.dtype, &[tokens[0], tokens[1], rank])?;
    // In f16 each row of the latent is scaled into range, which takes the launch that sees whole rows.
    let units = planner.scratch_if(latent.dtype == DType::F16, DType::F32, &tokens)?;
    if units.is_some() || wants_split_k(sizes, tier, planner) {
        let described = Latent { units: optional_param(units.as_ref()), ..down::plain(&latent) };
        down::plan(&hidden, (&w_down, Transposed::Neither), &latent, described, tier, planner)?;
    } else {
        let down = Matmul { a: hidden, b: [w_down.clone(), w_down], c: latent.with_axis(1), scale: 1.0 };
        down.plan(tier, Transposed::Neither, None, planner)?;
    }
    let latent = latent.narrow(2, 0..w_up_k.shape[0]);
    Matmul { a: latent, b: [w_up_k, w_up_v], c: out, scale: 1.0 }.plan(
        tier,
        Transposed::Neither,
        units.as_ref(),
        planner,
    )
}

fn fit_weights(call: &Call, tier: Tier) -> Result<(), Unfit> {
    let rank = call.weights[0].view.shape[1];
    if tier == Tier::Hopper && !rank.is_multiple_of(8) {
        return Err(format!("R = {rank} is not a multiple of 8"));
    }
    let has_f16 = call.hidden.view.dtype == DType::F16;
    match call.weights.iter().find(|weight| has_f16 && weight.view.dtype != DType::F16) {
        Some(weight) => Err(format!("{} is {}, which may not fit the f16 of hidden", weight.name, weight.view.dtype)),
        None => Ok(()),
    }
}

/// Whether the first product has too few tiles to fill the GPU.
fn wants_split_k(sizes: Sizes, tier: Tier, planner: &Planner) -> bool {
    sizes.k_len >= DEEP
        && match tier {
            Tier::Hopper => down::hopper_gains_by_split_k(sizes, planner),
            Tier::Ampere => down::equal_splits(sizes, tier, planner) > 1,
            _ => 2 * sizes.tiles([32; 2]) <= planner.multiprocessors(),
        }
}

/// The blocks and parameters of the kernel that takes a small call in one launch, if this is one.
fn small(hidden: &View, weights: [&View; 3], out: &View, planner: &Planner) -> Option<(usize, SmallParams)> {
    let [w_down, w_up_k, w_up_v] = weights;
    let [batch, tokens, model_dim] = [0, 1, 2].map(|axis| hidden.shape[axis]);
    let rank = w_down.shape[1];
    let columns = out.shape[3];
    let blocks = batch * tokens.div_ceil(SMALL_TOKENS as usize);
    let is_small = rank <= SMALL_RANK as usize
        && model_dim.max(2 * columns) <= SMALL_SIDE
        && blocks <= 2 * planner.multiprocessors();
    let params = || SmallParams {
        hidden: hidden.param(),
        down: w_down.param(),
        up: [w_up_k.param(), w_up_v.param()],
        out: out.param(),
        tokens: tokens as u32,
        model_dim: model_dim as u32,
        rank: rank as u32,
        columns: columns as u32,
        is_aligned: weights.iter().all(|weight| weight.dtype == DType::F32 && weight.has_rows_made_of(16)),
    };
    is_small.then(|| (blocks, params()))
}

fn fused(hidden: &View, weights: [&View; 3], out: &View, sizes: Sizes, planner: &mut Planner) -> Result<()> {
    let kernel = MLA_FUSED_HOPPER.get(|kernel| kernel.dtype == hidden.dtype && sizes.columns as usize <= kernel.rank);
    let [down, up @ ..] = weights.map(|weight| operand_map(weight, false));
    let maps = FusedMaps { hidden: operand_map(hidden, false), down, up, out: result_map(out) };
    let params = FusedParams { tiles: sizes.in_tiles([GEMM_ROWS, 256]), columns: out.shape[3] as u32 };
    planner.launch_persistent(kernel, [params.tiles.count as usize, 1], maps, params)
}
