//! What the plans of all tiers share: the kernels' parameters, the flush's workspace, and a general kernel's launch.

use std::f64::consts::LOG2_E;
use std::num::NonZero;

use ferrokern_kernels::attention::*;
use ferrokern_kernels::{Kernel, Tensor};

use super::call::Call;
use super::tiling::ALL_LENGTHS;
use crate::planner::Planner;
use crate::view::optional_param;
use crate::{DType, Result, View};

/// A job walks its first query's window, one more key for each later query, and the rest of a tile of keys at each end.
const KEYS_AROUND_A_WINDOW: usize = 512;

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
    let longest_job = call.keys.tokens.min(call.most_visible_keys().saturating_add(KEYS_AROUND_A_WINDOW));
    let flushed = planner.scratch_if(longest_job > FLUSH_KEYS as usize, DType::F32, &[blocks, floats])?;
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
