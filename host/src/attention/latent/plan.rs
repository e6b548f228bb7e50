//! Plans [`MlaAttention`](super::MlaAttention): one kernel of a tier, and the combining of its splits.

use ferrokern_kernels::attention::*;
use ferrokern_kernels::{Kernel, Maps, TensorMap};

use super::stream_k::Schedule;
use crate::attention::call::Call;
use crate::attention::tiling::ALL_LENGTHS;
use crate::attention::{hopper, params, splits};
use crate::check::named;
use crate::plan::Unfit;
use crate::planner::Planner;
use crate::precision::operand_type;
use crate::{DType, Result, Tier, View};

pub fn plan(call: &Call, outputs: &[&View], planner: &mut Planner) -> Result<()> {
    let out = outputs[0];
    let op = params::params(call, outputs);
    let precision = call.op.precision;
    let dtype = operand_type(call.op.q.dtype);

    if let Some(mut maps) = planner.try_tier(Tier::Hopper, precision, || fit_hopper(call, out)) {
        let kernel = ATTENTION_LATENT_HOPPER.get(|kernel| kernel.dtype == dtype && call.value_dim <= kernel.rank);
        let tiling = tiling(call, kernel.settings.block_q)?;
        maps.q = maps.q.map(|map| TensorMap { panel_rows: tiling.heads, panel_layers: tiling.tokens, ..map });
        return launch(call, (kernel, maps), Params { tiling, ..op }, maps.cache[0].panel_rows, out, planner);
    }
    if planner.try_tier(Tier::Ampere, precision, || Ok(())).is_some() {
        let rows = call.heads.saturating_mul(call.queries.tokens).min(32);
        let kernel = ATTENTION_LATENT_AMPERE.get(|kernel| kernel.dtype == dtype && rows <= kernel.block_q);
        let op = Params { tiling: tiling(call, kernel.settings.block_q)?, ..op };
        return launch(call, (kernel, ()), op, 0, out, planner);
    }
    let op = Params { tiling: tiling(call, GENERAL_LATENT_QUERIES as usize)?, ..op };
    launch(call, (&ATTENTION_LATENT_GENERAL, ()), op, 0, out, planner)
}

fn fit_hopper(call: &Call, out: &View) -> Result<LatentMaps, Unfit> {
    let op = &call.op;
    named("q", op.q).check_half()?;
    named("out", out).check_mappable()?;
    let key_rows = hopper::copied_keys(call, LATENT_KEYS)?;
    let cache = |name, part| named(name, part).map(&[3, 1, 0], key_rows);
    let q = |channels| named("q", &op.q.narrow(3, channels)).map(&[3, 2, 1, 0], 1);
    let latent = (cache("latent", op.v)?, q(0..call.value_dim)?);
    let rotated = match call.key_dim > call.value_dim {
        true => (cache("the rotated part", op.k)?, q(call.value_dim..call.key_dim)?),
        false => latent,
    };
    Ok(LatentMaps { q: [latent.1, rotated.1], cache: [latent.0, rotated.0] })
}

/// The fewest tiles of up to so many `rows`. Each reads all its keys, however few of its rows are in use.
fn tiling(call: &Call, rows: usize) -> Result<Tiling> {
    let tokens = |heads: usize| (rows / heads).min(call.queries.tokens);
    let jobs = |&heads: &usize| call.heads.div_ceil(heads) * call.queries.tokens.div_ceil(tokens(heads));
    let heads = (1..=call.heads.min(rows)).rev().min_by_key(jobs).expect("there is a head");
    call.tiling(tokens(heads), heads, ALL_LENGTHS)
}

fn launch<M: Maps + Send, S>(
    call: &Call,
    (kernel, maps): (&'static Kernel<M, LatentParams, S>, M),
    mut op: Params,
    panel_rows: u32,
    out: &View,
    planner: &mut Planner,
) -> Result<()> {
    let tiles = op.tiling.tiles as usize;
    let head_groups = op.tiling.head_groups as usize;
    let resident_teams = (planner.resident_blocks(&kernel.info) / head_groups).max(1);
    let Schedule { stream_k, teams, may_divide } = Schedule::new(call, tiles, resident_teams)?;
    let divided = if may_divide { tiles.min(teams) } else { 0 };
    if may_divide {
        op.splits = Splits {
            divided: planner.scratch(DType::U32, &[divided, 4])?.param(),
            ..splits::partial_results(&op, 2 * teams, out.dtype, planner)?
        };
    }
    let has_aligned_fours = out.has_aligned_fours();
    planner.launch(
        kernel,
        &[teams, head_groups],
        maps,
        LatentParams {
            op,
            stream_k,
            panel_rows,
            has_aligned_fours,
            reads_keys_once: op.tiling.tiles == op.queries.count,
        },
    )?;
    splits::combine(op, divided, teams.div_ceil(tiles), has_aligned_fours, planner)
}
