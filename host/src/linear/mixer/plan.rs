//! Plans [`GatedDeltaMixer`](super::GatedDeltaMixer): one launch for a decode step, and otherwise a pass on either side of
//! the rule's own plan.

use ferrokern_kernels::linear::*;

use super::call::Call;
use crate::check::MAX_HEAD_DIM;
use crate::linear::{self, GateSpace, LinearAttention, Rule};
use crate::planner::Planner;
use crate::view::optional_param;
use crate::{DType, Precision, Result, Tier, View};

/// The largest cluster that every Hopper GPU launches.
const MAX_CLUSTER_SIZE: usize = 8;

pub fn plan(call: &Call, out: &View, planner: &mut Planner) -> Result<()> {
    if call.key_dim <= MIXER_DECODE_KEY_DIM
        && linear::plan::has_only_decodes(&call.sequences)
        && linear::plan::fits_decode(call.key_dim, call.value_dim, &call.states, None)
    {
        return plan_decode(call, out, planner);
    }
    plan_prefill(call, out, planner)
}

fn plan_decode(call: &Call, out: &View, planner: &mut Planner) -> Result<()> {
    planner.pass_over(Tier::Ampere, "the call is a decode step".into());
    // The kernel makes the rule's inputs itself, so these only lend their shapes.
    let rule = rule(call, &call.op.qkv, [&call.op.a, &call.op.b], Precision::Exact);
    let params = params(call, &rule, &call.op.qkv, [out, out]);
    let width = call.value_dim.max(MIXER_DECODE_WARP_COLUMNS as usize).next_power_of_two();
    let blocks = |kernel: &MixerDecodeSettings| call.group().div_ceil(kernel.columns / width);
    let most_blocks = if planner.has(Tier::Hopper) { MAX_CLUSTER_SIZE } else { 1 };
    let is_single_step = !call.sequences.is_packed() && call.sequences.tokens == 1;
    let fitting = MIXER_DECODE.find(|kernel| {
        kernel.single_step == is_single_step && width <= kernel.columns && blocks(kernel) <= most_blocks
    });
    let cluster_size = fitting.map_or(1, |kernel| blocks(&kernel.settings) as u32);
    let kernel =
        fitting.unwrap_or_else(|| MIXER_DECODE.get(|kernel| !kernel.single_step && kernel.columns == MAX_HEAD_DIM));
    let clusters = [params.rule.sequences.spans() as usize, call.op.key_heads];
    planner.launch_clusters(kernel, &clusters, cluster_size, (), MixerDecodeParams { mixer: params, cluster_size })
}

fn plan_prefill(call: &Call, out: &View, planner: &mut Planner) -> Result<()> {
    let op = call.op;
    // A few tokens run in f32 anyway, so rounding the rule's inputs would gain nothing.
    let is_short = linear::plan::has_only_decodes(&call.sequences);
    let asked = if is_short { Precision::Exact } else { Precision::resolve(op.precision, out.dtype) };
    // The convolution's output and the rule's may leave f16's range, and bf16 is too coarse for an f16 output.
    let precision = if out.dtype == DType::F16 { Precision::Exact } else { asked };
    let dtype = if precision == Precision::Fast { DType::BF16 } else { DType::F32 };
    let convolved = planner.padded_scratch(dtype, &op.qkv.shape, 8)?;
    let gate = planner.scratch(DType::F32, &op.a.shape)?;
    let beta = planner.scratch(DType::F32, &op.a.shape)?;
    let rule_out = if dtype == out.dtype { out.clone() } else { planner.scratch(dtype, &out.shape)? };
    let rule = rule(call, &convolved, [&gate, &beta], precision);
    let params = params(call, &rule, &convolved, [&rule_out, out]);

    // An empty sequence may have to clear its history, so it has a tile too.
    let tiles = params.rule.sequences.tiles(MIXER_TOKENS).max(call.sequences.count);
    planner.launch(&MIXER_CONVOLVE, &[tiles, params.channels.div_ceil(CONVOLVE_CHANNELS) as usize], (), params)?;
    let can_fuse = dtype == out.dtype && op.z.has_rows_made_of(16);
    let fused = can_fuse.then_some(params.norm);
    let unnormed = linear::plan::plan_before_norm(&rule_call(call, &rule), &[&rule_out], fused, planner)?;
    if precision != asked {
        planner.try_tier(Tier::Ampere, asked, || Err::<(), _>("the mixer's type is f16".into()));
    }
    let Some(lengths) = unnormed else { return Ok(()) };
    let norm = MIXER_NORM.get(|kernel| call.value_dim <= kernel.value_dim);
    planner.launch(norm, &[tiles, call.heads], (), MixerParams { rule: Params { lengths, ..params.rule }, ..params })
}

/// The rule on q, k and v as they lie in `qkv`.
fn rule<'v>(call: &Call, qkv: &View<'v>, [gate, beta]: [&View<'v>; 2], precision: Precision) -> LinearAttention<'v> {
    let [q, k, v] = call.parts().map(|channels| qkv.narrow(2, channels));
    let [q, k] = [q, k].map(|x| x.divided(2, call.op.key_heads));
    LinearAttention {
        beta: Some(beta.clone()),
        rule: Rule::Delta,
        gate_space: GateSpace::Log,
        scale: call.scale(),
        normalize_qk: true,
        precision: Some(precision),
        ..LinearAttention::new(q, k, v.divided(2, call.heads), gate.clone())
    }
}

fn rule_call<'v>(call: &Call<'v>, op: &'v LinearAttention<'v>) -> linear::Call<'v> {
    let &Call { sequences, states, heads, key_dim, value_dim, .. } = call;
    linear::Call { op, sequences, states, heads, group: call.group(), key_dim, value_dim }
}

fn params(call: &Call, rule: &LinearAttention, convolved: &View, [rule_out, out]: [&View; 2]) -> MixerParams {
    let op = call.op;
    MixerParams {
        rule: linear::plan::params(&rule_call(call, rule), rule_out, None),
        qkv: op.qkv.param(),
        convolved: convolved.param(),
        norm: GatedNorm { z: op.z.param(), weight: op.norm_weight.param(), eps: op.eps as f32 },
        out: out.param(),
        a: op.a.param(),
        b: op.b.param(),
        conv_weight: op.conv_weight.param(),
        conv_state: optional_param(call.conv_state()),
        a_log: op.a_log.param(),
        dt_bias: op.dt_bias.param(),
        channels: op.qkv.shape[2] as u32,
        taps: op.conv_weight.shape[1] as u32,
        beta_scale: op.beta_scale as f32,
        has_aligned_fours: [&op.qkv, &op.z, rule_out, out].into_iter().all(View::has_aligned_fours),
    }
}
