//! Plans both attentions: gives each sequence to decode, or to the prefill of a tier.

use std::f64::consts::LOG2_E;
use std::num::NonZero;

use ferrokern_kernels::attention::*;
use ferrokern_kernels::{Kernel, Tensor};

use super::call::Call;
use super::tiling::ALL_LENGTHS;
use super::{ampere, decode, floats, hopper};
use crate::planner::Planner;
use crate::view::optional_param;
use crate::{DType, Precision, Result, Tier, View};

/// An exact call runs on the decode kernels if it has up to this many queries a sequence, on average.
const FEW_QUERIES: usize = 16;
/// It does so too from this many keys on.
const LONG_KEYS: usize = 512;

pub fn plan(call: &Call, outputs: &[&View], planner: &mut Planner) -> Result<()> {
    let op = params(call, outputs);
    let out = outputs[0];
    if call.op.scales.is_none() {
        return floats::plan(call, op, None, out, planner);
    }

    let queries = call.queries;
    let can_decode = planner.has(Tier::Ampere) && decode::fits(&op, out);
    let tile_tokens = decode::tile_tokens(call, DECODE_ROWS);
    if can_decode && queries.is_packed() && queries.tokens == queries.count {
        // Unless some are empty, every sequence has one query.
        return decode::plan(call, op, 1, ALL_LENGTHS, planner);
    }
    let has_few = call.mean_queries() <= FEW_QUERIES;
    let suits_exact = call.op.precision == Precision::Exact && (has_few || call.keys.tokens >= LONG_KEYS);
    if can_decode && (queries.tokens <= tile_tokens || suits_exact) {
        return decode::plan(call, op, tile_tokens, ALL_LENGTHS, planner);
    }

    let on_hopper = planner.try_tier(Tier::Hopper, call.op.precision, || hopper::fit_codes(call, out));
    if planner.try_tier(Tier::Ampere, call.op.precision, || Ok(())).is_none() {
        let kernel = ATTENTION_GENERAL.get(|kernel| call.key_dim.max(call.value_dim) <= kernel.head_dim);
        return general(call, kernel, GENERAL_QUERIES, op, planner);
    }
    // The host cannot read the lengths of packed sequences, so each of two launches skips the other's.
    let mut lengths = ALL_LENGTHS;
    if can_decode && queries.is_packed() && queries.count > 1 {
        // The decode kernels are a sixth faster with half their rows, and most of these sequences have one query.
        let tokens = decode::tile_tokens(call, DECODE_ROWS / 2);
        decode::plan(call, op, tokens, 0..=tokens as u32, planner)?;
        lengths = tokens as u32 + 1..=u32::MAX;
    }
    match on_hopper {
        Some(launch) => hopper::plan_codes(call, launch, op, lengths, out, planner),
        None => ampere::plan_codes(call, op, lengths, out, planner),
    }
}

/// Adds a general kernel, whose blocks take so many `queries` of one head.
pub fn general<S>(
    call: &Call,
    kernel: &'static Kernel<(), Params, S>,
    queries: u32,
    op: Params,
    planner: &mut Planner,
) -> Result<()> {
    let tiling = call.tiling(queries as usize, 1, ALL_LENGTHS)?;
    planner.launch(kernel, &[tiling.tiles as usize, call.heads], (), Params { tiling, ..op })
}

/// Room for so many `blocks` to flush their accumulators of so many `floats`, if the keys are long enough for that.
pub fn flush_workspace(call: &Call, blocks: usize, floats: usize, planner: &mut Planner) -> Result<Tensor<2>> {
    let flushed = planner.scratch_if(call.keys.tokens > FLUSH_KEYS as usize, DType::F32, &[blocks, floats])?;
    Ok(optional_param(flushed.as_ref()))
}

/// The call as the kernels take it, but for what each launch adds.
pub fn params(call: &Call, outputs: &[&View]) -> Params {
    let op = &call.op;
    let [q_scale, k_scale, v_scale] = [0, 1, 2].map(|index| optional_param(op.scales.map(|scales| scales[index])));
    Params {
        q: op.q.param(),
        k: op.k.param(),
        v: op.v.param(),
        q_scale,
        k_scale,
        v_scale,
        key_means: optional_param(None),
        sinks: optional_param(op.sinks),
        out: outputs[0].param(),
        lse: optional_param(outputs.get(1).copied()),
        queries: call.queries.param(),
        keys: call.keys.param(),
        kv_lens: optional_param(op.kv_lens),
        kv_starts: optional_param(op.kv_starts),
        block_table: optional_param(op.block_table),
        tiling: Tiling::default(),
        splits: Splits::none(),
        pages: op.k.shape[0] as u32,
        page_size: NonZero::new(op.k.shape[1] as u32).unwrap_or(NonZero::<u32>::MIN),
        heads: call.heads as u32,
        group: call.group as u32,
        key_dim: call.key_dim as u32,
        value_dim: call.value_dim as u32,
        window: op.window.and_then(|window| window.try_into().ok()).unwrap_or(u32::MAX),
        log2_scale: (call.softmax_scale() * LOG2_E) as f32,
        log2_cap: op.softcap.map_or(0.0, |cap| cap * LOG2_E) as f32,
        inverse_cap: op.softcap.map_or(0.0, |cap| (cap * LOG2_E).recip()) as f32,
        causal: op.causal,
        alignment: op.q.row_alignment().min(op.k.row_alignment()).min(op.v.row_alignment()),
    }
}
