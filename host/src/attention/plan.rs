//! Plans both attentions: gives each sequence to decode, or to the prefill of a tier.

use ferrokern_kernels::attention::*;

use super::call::Call;
use super::params::{general, params};
use super::tiling::ALL_LENGTHS;
use super::{ampere, decode, floats, hopper};
use crate::planner::Planner;
use crate::{Precision, Result, Tier, View};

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
