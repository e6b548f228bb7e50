//! Plans [`Int8Attention`](super::Int8Attention): picks between split-KV and the prefill of each tier.

use ferrokern_kernels::attention::*;

use super::call::Call;
use super::{ampere, hopper, split_kv};
use crate::planner::Planner;
use crate::view::optional_param;
use crate::{Result, Tier, View};

/// A call with up to this many queries a sequence, on average, is a decode.
const DECODE_QUERIES: usize = 16;
/// From this many keys on, an exact prefill runs on the tensor cores too, by split-KV.
const LONG_KEYS: usize = 512;

pub fn plan(call: &Call, outputs: &[&View], planner: &mut Planner) -> Result<()> {
    let op = &call.op;
    let Some([q_scale, k_scale, v_scale]) = op.scales else { todo!() };
    let params = Params {
        q: op.q.param(),
        k: op.k.param(),
        v: op.v.param(),
        q_scale: q_scale.param(),
        k_scale: k_scale.param(),
        v_scale: v_scale.param(),
        out: outputs[0].param(),
        lse: optional_param(outputs.get(1).copied()),
        queries: call.queries.param(),
        keys: call.keys.param(),
        kv_lens: optional_param(op.kv_lens),
        kv_starts: optional_param(op.kv_starts),
        block_table: optional_param(op.block_table),
        pages: op.k.shape[0] as u32,
        page_size: op.k.shape[1] as u32,
        heads: call.heads as u32,
        group: call.group as u32,
        key_dim: call.key_dim as u32,
        value_dim: call.value_dim as u32,
        window: op.window.and_then(|window| window.try_into().ok()).unwrap_or(u32::MAX),
        swizzled_heads: 1,
        log2_scale: (call.softmax_scale() * std::f64::consts::LOG2_E) as f32,
        causal: op.causal,
        alignment: op.q.row_alignment().min(op.k.row_alignment()).min(op.v.row_alignment()),
    };

    let out = outputs[0];
    let precision = op.precision;
    let can_split = planner.has(Tier::Ampere) && split_kv::fits(&params, out);
    if can_split && op.q.shape[0] * op.q.shape[1] <= DECODE_QUERIES * call.queries.count {
        return split_kv::plan(call, params, true, planner);
    }
    if let Some(fitted) = planner.try_tier(Tier::Hopper, precision, || hopper::fit(call, out)) {
        return hopper::plan(call, fitted, params, planner);
    }
    if planner.try_tier(Tier::Ampere, precision, || Ok(())).is_some() {
        return ampere::plan(call, params, out, planner);
    }
    if can_split && call.keys.tokens >= LONG_KEYS {
        return split_kv::plan(call, params, false, planner);
    }
    let kernel = ATTENTION_GENERAL.get(|kernel| call.key_dim.max(call.value_dim) <= kernel.head_dim);
    planner.launch(kernel, &[params.queries.tiles(GENERAL_QUERIES), call.heads], (), params)
}
