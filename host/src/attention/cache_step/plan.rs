//! Plans a [`CacheStep`](super::CacheStep).

use ferrokern_kernels::attention::*;

use super::Step;
use crate::attention::splits::Division;
use crate::attention::{floats, params, plan};
use crate::planner::Planner;
use crate::quantize::{self, Conversion};
use crate::{DType, Result, Tier, View};

/// A launch of the short kernel, or of the combine, costs about as much as this many keys in a block.
const LAUNCH_KEYS: usize = 768;
/// The quantizing launch and the decode kernel together cost at least this many.
const DECODE_KEYS: usize = 2816;

pub fn plan(step: &Step, outputs: &[&View], planner: &mut Planner) -> Result<()> {
    let Step { op, append, attention } = step;
    let append_alone = |planner: &mut Planner| {
        quantize::plan::step(quantize::plan::step_params(append, step.k_offset(), None)?, planner)
    };
    if outputs[0].is_empty() {
        return append_alone(planner);
    }
    let params = params::params(attention, outputs);
    if op.is_first {
        if let Some(offset) = step.k_offset() {
            floats::plan_key_means(attention, params, offset, planner)?;
        }
        append_alone(planner)?;
        return floats::plan(attention, params, step.k_offset(), outputs[0], planner);
    }

    // The short kernel keeps q's codes to itself, so the cache's stand in for their layout.
    let unstored = Conversion { x: &op.q, ..append.conversions()[0] };
    let new = quantize::plan::step_params(append, step.k_offset(), Some(unstored))?;
    if let Some(splits) = short_splits(step, &new, outputs[0], planner) {
        let tiling = attention.tiling(1, 1, 0..=1)?;
        let params = Params { k_scale: new.append.first.scale, v_scale: new.append.second.scale, tiling, ..params };
        return Division::Even(splits).plan(params, planner, |op, jobs, planner| {
            planner.launch(&ATTENTION_SHORT_STEP, &[jobs], (), ShortStepParams { op, new })
        });
    }

    let codes = planner.scratch(DType::I8, &op.q.shape)?;
    let scale = planner.scratch(DType::F32, &op.q.shape[..3])?;
    let queries = Conversion { x: &op.q, codes: &codes, scale: &scale, computes_scale: true };
    quantize::plan::step(quantize::plan::step_params(append, step.k_offset(), Some(queries))?, planner)?;
    plan::plan(&step.on_codes(&codes, &scale), outputs, planner)
}

/// The splits of each sequence's keys, if the short kernel can take the step and is the faster.
fn short_splits(step: &Step, new: &QuantizeStepParams, out: &View, planner: &Planner) -> Option<usize> {
    let call = &step.attention;
    let is_aligned = new.append.first.is_aligned && new.append.second.is_aligned && new.queries.first.is_aligned;
    let is_one_token = call.queries.tokens == 1 && step.op.k.shape[1] == 1;
    if !(planner.has(Tier::Ampere) && is_one_token && is_aligned && out.has_aligned_fours()) {
        return None;
    }
    let blocks = call.queries.count * call.heads;
    let resident = planner.resident_blocks(&ATTENTION_SHORT_STEP.info);
    // The costs were measured with 8 lanes a key.
    let keys = (call.most_visible_keys() << new.append.lane_bits) / 8;
    let cost = |splits: usize| {
        let combine = if splits > 1 { LAUNCH_KEYS } else { 0 };
        (blocks * splits).div_ceil(resident).saturating_mul(LAUNCH_KEYS + keys / splits) + combine
    };
    let splits = [1, (resident / blocks).max(1)].into_iter().min_by_key(|&splits| cost(splits))?;
    (cost(splits) <= DECODE_KEYS + LAUNCH_KEYS).then_some(splits)
}
