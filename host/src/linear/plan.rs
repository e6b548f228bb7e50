//! Plans [`LinearAttention`](super::LinearAttention): the decode kernel for short sequences, and the chunked kernels or
//! the general one for the rest.

use ferrokern_kernels::linear::*;

use super::call::Call;
use super::states::States;
use super::{GateSpace, Rule, ampere, hopper};
use crate::planner::Planner;
use crate::sequences::Sequences;
use crate::view::optional_param;
use crate::{Precision, Result, Tier, View};

/// Up to this many tokens a sequence, moving the states is most of the work.
const DECODE_TOKENS: usize = 4;
/// In a full GPU, the decode kernel's work on this many tokens takes about as long as a chunked kernel's block does.
const MOST_DECODE_TOKENS: u32 = 16;
/// From this many heads of all sequences for each multiprocessor, a launch of their own for the short ones can pay.
const MIXED_BATCH_HEADS: usize = 4;

pub fn plan(call: &Call, outputs: &[&View], planner: &mut Planner) -> Result<()> {
    plan_before_norm(call, outputs, None, planner).map(drop)
}

/// The same for the mixer, whose `norm` a chunked kernel may apply. Returns the lengths of the sequences that still lack it,
/// if there can be any.
pub fn plan_before_norm(
    call: &Call,
    outputs: &[&View],
    norm: Option<GatedNorm>,
    planner: &mut Planner,
) -> Result<Option<[u32; 2]>> {
    let returned = outputs.get(1).copied();
    let params = params(call, outputs[0], returned);
    let all = Some(params.lengths);
    let is_speculative = call.states.token_slots().is_some();
    let fits_decode = fits_decode(call.key_dim, call.value_dim, &call.states, returned);

    if is_speculative {
        planner.pass_over(Tier::Ampere, "every token's state is stored".into());
        if fits_decode { plan_decode(call, params, planner) } else { plan_general(call, params, planner) }?;
        return Ok(all);
    }
    if fits_decode && has_only_decodes(&call.sequences) {
        planner.pass_over(Tier::Ampere, "the sequences are short".into());
        return plan_decode(call, params, planner).map(|()| all);
    }
    if !(fits_decode && may_mix(call, planner)) {
        let is_normed = plan_prefill(call, outputs[0], params, norm, planner)?;
        return Ok(if is_normed { None } else { all });
    }
    // The lengths are on the GPU, so both launches look at every sequence, and each skips the other's. The decode kernel
    // counts on following the other directly.
    let [short, long] = [[0, MOST_DECODE_TOKENS], [MOST_DECODE_TOKENS + 1, u32::MAX]];
    let is_normed = plan_prefill(call, outputs[0], Params { lengths: long, ..params }, norm, planner)?;
    plan_decode(call, Params { lengths: short, ..params }, planner)?;
    Ok(if is_normed { Some(short) } else { all })
}

/// Whether a decode kernel can move these states four elements at a time.
pub fn fits_decode(key_dim: usize, value_dim: usize, states: &States, returned: Option<&View>) -> bool {
    key_dim.is_multiple_of(4)
        && value_dim.is_multiple_of(4)
        && states.stored(returned).into_iter().flatten().all(View::has_aligned_fours)
}

/// Whether the sequences are short. Packed ones count as such if they leave no room for a prefill, unless some are empty.
pub fn has_only_decodes(sequences: &Sequences) -> bool {
    let &Sequences { count, tokens, .. } = sequences;
    match sequences.is_packed() {
        true => tokens <= DECODE_TOKENS * count && tokens < count + MOST_DECODE_TOKENS as usize,
        false => tokens <= DECODE_TOKENS,
    }
}

/// Whether the batch may hold both prefills and so many decodes that each kind should get its own kernel.
fn may_mix(call: &Call, planner: &Planner) -> bool {
    let &Sequences { count, tokens, .. } = &call.sequences;
    call.sequences.is_packed()
        && count * call.heads >= MIXED_BATCH_HEADS * planner.multiprocessors()
        && tokens > MOST_DECODE_TOKENS as usize
        && count + tokens / (CHUNK as usize) < MAX_SCHEDULED_SEGMENTS
}

/// Returns whether the outputs have gone through the `norm`.
fn plan_prefill(
    call: &Call,
    out: &View,
    params: Params,
    norm: Option<GatedNorm>,
    planner: &mut Planner,
) -> Result<bool> {
    let precision = Precision::resolve(call.op.precision, out.dtype);
    if let Some(maps) = planner.try_tier(Tier::Hopper, precision, || hopper::fit(call, out)) {
        return hopper::plan(call, out, &maps, params, norm, planner);
    }
    match planner.try_tier(Tier::Ampere, precision, || ampere::fit(call)) {
        Some(()) => ampere::plan(call, out, params, planner),
        None => plan_general(call, params, planner),
    }?;
    Ok(false)
}

fn plan_decode(call: &Call, params: Params, planner: &mut Planner) -> Result<()> {
    let is_extended = params.has_channel_gates || params.token_slots > 0;
    let kernel = LINEAR_DECODE.get(|kernel| call.key_dim <= kernel.key_dim && kernel.is_extended == is_extended);
    planner.launch_beside(params.is_beside_prefill(), kernel, &blocks(&params, DECODE_COLUMNS), (), params)
}

fn plan_general(call: &Call, params: Params, planner: &mut Planner) -> Result<()> {
    let kernel =
        LINEAR_GENERAL.get(|kernel| call.key_dim <= kernel.key_dim && kernel.channel_gates == call.has_channel_gates());
    planner.launch(kernel, &blocks(&params, GENERAL_COLUMNS), (), params)
}

/// A block for each sequence and head, and so many `columns`.
fn blocks(params: &Params, columns: u32) -> [usize; 3] {
    [params.sequences.spans(), params.heads, params.value_dim.div_ceil(columns)].map(|count| count as usize)
}

pub fn params(call: &Call, out: &View, returned: Option<&View>) -> Params {
    let &Call { op, states, .. } = call;
    let [initial_state, final_state] = states.ends(returned);
    let state_indices = match states.token_slots() {
        Some(_) => optional_param(states.indices),
        None => optional_param(states.indices.map(|indices| indices.with_axis(1)).as_ref()),
    };
    Params {
        q: op.q.param(),
        k: op.k.param(),
        v: op.v.param(),
        out: out.param(),
        gate: op.gate.permuted(&[0, 1, 2]).param(),
        beta: optional_param(op.beta.as_ref()),
        initial_state: optional_param(initial_state.as_ref()),
        final_state: optional_param(final_state.as_ref()),
        state_indices,
        accepted: optional_param(states.accepted),
        has_state: optional_param(states.has_state),
        pool_size: states.pool_size().unwrap_or(0) as u32,
        token_slots: states.token_slots().unwrap_or(0) as u32,
        lengths: [0, u32::MAX],
        sequences: call.sequences.param(),
        heads: call.heads as u32,
        group: call.group as u32,
        key_dim: call.key_dim as u32,
        value_dim: call.value_dim as u32,
        scale: op.scale as f32,
        reset_gate: if op.gate_space == GateSpace::Log { f32::NEG_INFINITY } else { 0.0 },
        delta: op.rule == Rule::Delta,
        log_gates: op.gate_space == GateSpace::Log,
        has_channel_gates: call.has_channel_gates(),
        normalize: op.normalize_qk,
    }
}
