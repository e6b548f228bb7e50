//! Plans [`Attention`](super::Attention): the passes that prepare its operands, and then a prefill.

use ferrokern_kernels::attention::*;

use super::call::Call;
use super::tiling::ALL_LENGTHS;
use super::{ampere, hopper, params};
use crate::check::named;
use crate::plan::Unfit;
use crate::planner::Planner;
use crate::precision::operand_type;
use crate::tma::tensor_map;
use crate::view::optional_param;
use crate::{DType, Precision, Result, Tier, View};

/// The 16-bit floats in 16 bytes.
const CHUNK: usize = 8;

/// `means` are the keys', if an earlier launch has found them.
pub fn plan(call: &Call, op: Params, means: Option<&View>, out: &View, planner: &mut Planner) -> Result<()> {
    if planner.try_tier(Tier::Ampere, Precision::Fast, || Ok(())).is_none() {
        return params::general(call, &ATTENTION_FLOATS_GENERAL, GENERAL_FLOAT_QUERIES, op, planner);
    }
    let dtype = operand_type(call.op.q.dtype);
    let fits = |own: DType, key_dim, value_dim| own == dtype && call.key_dim <= key_dim && call.value_dim <= value_dim;
    let q = narrowed(call.op.q, dtype, planner)?;
    let v = narrowed(call.op.v, dtype, planner)?;
    let op = Params { q: q.param(), v: v.param(), ..op };

    if planner.try_tier(Tier::Hopper, Precision::Fast, || fits_hopper(&v, out)).is_some() {
        let kernel = ATTENTION_FLOATS_HOPPER.get(|kernel| fits(kernel.dtype, kernel.key_dim, kernel.value_dim));
        let FloatHopperSettings { key_dim, value_dim, block_q, block_k, .. } = kernel.settings;
        let (op, codes) = quantize_keys(call, op, means, key_dim, planner)?;
        let map = |view, rows: usize| tensor_map(view, hopper::KEY_AXES, rows as u32);
        let maps = FloatMaps { k: map(&codes, block_k), v: map(&v, block_k), v_rows: map(&v, 1) };
        let op = Params { tiling: call.prefill_tiling(block_q, ALL_LENGTHS)?, ..op };
        let launch = hopper::Launch {
            kernel,
            maps,
            flush_floats: flush_floats(block_q, value_dim),
            panel_rows: maps.k.panel_rows,
        };
        return launch.plan(call, op, out, planner);
    }
    let kernel = ATTENTION_FLOATS_AMPERE.get(|kernel| fits(kernel.dtype, kernel.key_dim, kernel.value_dim));
    let FloatAmpereSettings { key_dim, value_dim, block_q, .. } = kernel.settings;
    let (op, _) = quantize_keys(call, op, means, key_dim, planner)?;
    let op = Params { tiling: call.prefill_tiling(block_q, ALL_LENGTHS)?, ..op };
    ampere::launch(call, kernel, flush_floats(block_q, value_dim), op, out, planner)
}

fn fits_hopper(v: &View, out: &View) -> Result<(), Unfit> {
    named("v", v).check_mappable()?;
    hopper::check_out(out)
}

/// `x` in `dtype` and in rows of whole, aligned chunks: itself if it is that, and otherwise a copy.
fn narrowed<'v>(x: &View<'v>, dtype: DType, planner: &mut Planner) -> Result<View<'v>> {
    if x.dtype == dtype && x.has_rows_made_of(16) {
        return Ok(x.clone());
    }
    let copy = planner.padded_scratch(dtype, &x.shape, CHUNK)?.with_padding(CHUNK);
    let sizes = std::array::from_fn(|axis| x.shape[axis] as u32);
    let params = NarrowParams { from: x.param(), to: copy.param(), sizes, has_aligned_fours: x.has_aligned_fours() };
    let counts = [x.shape[0], x.shape[1], x.shape[2], copy.shape[3] / CHUNK];
    planner.launch_several(&ATTENTION_NARROW, &counts, ATTENTION_NARROW.info.threads, params)?;
    Ok(copy)
}

fn key_params(call: &Call, op: Params, means: &View) -> KeyParams {
    let k = call.op.k;
    let width = means.shape[2] as u32;
    KeyParams { op, floats: k.param(), means: means.param(), width, has_aligned_fours: k.has_aligned_fours() }
}

/// Adds the launch that fills `means`, `[sequences, Hk, D or more]` in f32.
pub fn plan_key_means(call: &Call, op: Params, means: &View, planner: &mut Planner) -> Result<()> {
    planner.launch(&ATTENTION_KEY_MEAN, &means.shape[..2], (), key_params(call, op, means))
}

/// Adds the launches that make the keys' codes, of `width` channels, and returns those with the parameters that name them.
fn quantize_keys(
    call: &Call,
    op: Params,
    means: Option<&View>,
    width: usize,
    planner: &mut Planner,
) -> Result<(Params, View<'static>)> {
    let k = call.op.k;
    let kv_heads = call.kv_heads();
    let means = match means.filter(|means| means.shape[2] == width && means.has_aligned_fours()) {
        Some(means) => means.clone(),
        None => {
            let means = planner.scratch(DType::F32, &[call.keys.count, kv_heads, width])?;
            plan_key_means(call, op, &means, planner)?;
            means
        }
    };
    let tiles = op.keys.tiles(GROUPED_KEYS as u32);
    // A head's keys lie together, so that a tile is one run of memory.
    let codes = planner.scratch(DType::I8, &[k.shape[0], kv_heads, k.shape[1], width])?.permuted(&[0, 2, 1, 3]);
    let scales = planner.scratch(DType::F32, &[kv_heads, tiles, 4])?;
    let needs_shifts = call.op.return_lse || call.op.sinks.is_some() || call.op.softcap.is_some();
    let key_means = optional_param(needs_shifts.then_some(&means));
    let op = Params { k: codes.param(), k_scale: scales.param(), key_means, ..op };
    let kernel = ATTENTION_KEY_CODES.get(|kernel| kernel.width == width);
    planner.launch(kernel, &[tiles, kv_heads], (), key_params(call, op, &means))?;
    Ok((op, codes))
}
