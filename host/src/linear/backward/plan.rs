//! Plans [`LinearAttentionBackward`]: the chunked kernels or the general one, and then what finishes the gradients of q and k.

use ferrokern_kernels::linear::*;

use super::call::Outputs;
use super::{LinearAttentionBackward, chunked};
use crate::linear::{self, Call};
use crate::planner::Planner;
use crate::view::optional_param;
use crate::{DType, Precision, Result, Tier, View};

/// Each head's share of the gradients of q and of k, `[B, S, H, K]`, or already their sums.
pub type Shares<'v> = [View<'v>; 2];

pub fn plan(op: &LinearAttentionBackward, call: &Call, outputs: &Outputs<&View>, planner: &mut Planner) -> Result<()> {
    let params = linear::plan::params(call, outputs.v, None);
    let precision = Precision::resolve(op.precision, op.v.dtype);
    let on_hopper = planner.try_tier(Tier::Hopper, precision, || chunked::fit_hopper(op, call, outputs));
    let shares = match planner.try_tier(Tier::Ampere, precision, || chunked::fit(call)) {
        Some(()) => chunked::plan(op, call, outputs, params, on_hopper, planner),
        None => plan_general(op, call, outputs, params, planner),
    }?;
    if shares[0].address != outputs.q.address || op.normalize_qk {
        plan_finish(op, call, outputs, &shares, planner)?;
    }
    Ok(())
}

pub fn gradients(op: &LinearAttentionBackward, call: &Call, outputs: &Outputs<&View>, [q, k]: &Shares) -> Gradients {
    Gradients {
        out: op.grad_out.param(),
        final_state: optional_param(call.states.keys_first(op.grad_state.as_ref()).as_ref()),
        q: q.param(),
        k: k.param(),
        gate: outputs.gate.permuted(&[0, 1, 2]).param(),
        beta: optional_param(outputs.beta),
        initial_state: optional_param(call.states.keys_first(outputs.initial_state).as_ref()),
    }
}

fn plan_general<'v>(
    op: &LinearAttentionBackward,
    call: &Call,
    outputs: &Outputs<&View<'v>>,
    params: Params,
    planner: &mut Planner,
) -> Result<Shares<'v>> {
    let &Call { heads, key_dim, value_dim, .. } = call;
    let kernel = LINEAR_BACKWARD_GENERAL.get(|kernel| key_dim <= kernel.key_dim);
    let (batch, columns) = (kernel.settings.batch(), kernel.settings.columns());
    let [rows, tokens] = [op.v.shape[0], op.v.shape[1]];
    let mut scratch = |tokens: usize, floats: usize| planner.scratch(DType::F32, &[rows, tokens, heads, floats]);
    let shares = match op.q.dtype == DType::F32 && op.q.shape[2] == heads {
        true => [outputs.q.clone(), outputs.k.clone()],
        false => [scratch(tokens, key_dim)?, scratch(tokens, key_dim)?],
    };
    let gates = if call.has_channel_gates() { key_dim } else { 1 };
    let params = GeneralBackwardParams {
        op: params,
        gradients: gradients(op, call, outputs, &shares),
        checkpoints: scratch(tokens.saturating_sub(1) / batch, key_dim * columns.min(value_dim))?.param(),
        sums: scratch(if value_dim > columns { tokens } else { 0 }, 1 + gates)?.param(),
    };
    planner.launch(kernel, &[params.op.sequences.spans() as usize, heads], (), params).map(|()| shares)
}

fn plan_finish(
    op: &LinearAttentionBackward,
    call: &Call,
    outputs: &Outputs<&View>,
    shares: &Shares,
    planner: &mut Planner,
) -> Result<()> {
    let sizes = &op.q.shape;
    let lane_bits = (call.key_dim as u32).div_ceil(FINISH_CHANNELS).next_power_of_two().ilog2();
    let params = FinishParams {
        shares: shares.each_ref().map(View::param),
        inputs: [&op.q, &op.k].map(|input| optional_param(op.normalize_qk.then_some(input))),
        gradients: [outputs.q, outputs.k].map(View::param),
        sequences: call.sequences.param(),
        sizes: std::array::from_fn(|axis| sizes[axis] as u32),
        group: (shares[0].shape[2] / sizes[2]) as u32,
        lane_bits,
        has_aligned_fours: shares.iter().chain([&op.q, &op.k, outputs.q, outputs.k]).all(View::has_aligned_fours),
    };
    let kernel = &LINEAR_BACKWARD_FINISH;
    planner.launch_several(kernel, &sizes[..3], kernel.info.threads >> lane_bits, params)
}
