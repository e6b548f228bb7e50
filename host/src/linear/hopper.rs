//! Chooses among the chunked Hopper kernels.

use ferrokern_kernels::Kernel;
use ferrokern_kernels::linear::*;

use super::call::Call;
use super::chunked::{self, ChunkedKernel};
use super::sequence_split::Pass;
use super::{Rule, ampere};
use crate::check::named;
use crate::plan::Unfit;
use crate::planner::Planner;
use crate::{Result, View};

/// The axes of every map.
pub const AXES: &[usize] = &[3, 1, 2, 0];

pub struct Hopper<'a> {
    kernel: &'static Kernel<ChunkedMaps, HopperParams, HopperSettings>,
    maps: &'a ChunkedMaps,
    norm: Option<GatedNorm>,
}

pub fn fit(call: &Call, out: &View) -> Result<ChunkedMaps, Unfit> {
    let op = call.op;
    named("q", &op.q).check_half()?;
    if call.has_channel_gates() {
        return Err("each channel has its own gate".into());
    }
    LINEAR_HOPPER.find(|kernel| takes(call, kernel)).ok_or_else(|| format!("K = {} is too large", call.key_dim))?;
    let map = |name, view: &View| named(name, view).map(AXES, CHUNK);
    let [q, k] = [&op.q, &op.k].map(|view| view.narrow(2, 0..call.heads / call.group));
    Ok(ChunkedMaps { q: map("q", &q)?, k: map("k", &k)?, v: map("v", &op.v)?, out: map("out", out)? })
}

fn takes(call: &Call, kernel: &HopperSettings) -> bool {
    (kernel.dtype, kernel.delta) == (call.op.q.dtype, call.op.rule == Rule::Delta)
        && call.key_dim.max(64).next_power_of_two() == kernel.key_dim
}

/// The kernels that take the call, and leave what it `writes`.
fn writing<'a>(
    writes: Writes,
    call: &Call,
    maps: &'a ChunkedMaps,
    norm: Option<GatedNorm>,
) -> impl Iterator<Item = Hopper<'a>> {
    let fitting =
        LINEAR_HOPPER.0.iter().filter(move |kernel| kernel.settings.writes == writes && takes(call, &kernel.settings));
    fitting.map(move |kernel| Hopper { kernel, maps, norm })
}

/// There is none for the largest state, beside which no registers are left for a transition.
pub fn summary<'a>(call: &Call, maps: &'a ChunkedMaps) -> Option<Hopper<'a>> {
    writing(Writes::Summaries, call, maps, None).next()
}

/// Returns whether the outputs have gone through the `norm`.
pub fn plan(
    call: &Call,
    out: &View,
    maps: &ChunkedMaps,
    op: Params,
    norm: Option<GatedNorm>,
    planner: &mut Planner,
) -> Result<bool> {
    let writing = |writes| writing(writes, call, maps, norm);
    let normed =
        writing(Writes::NormedOutputs).filter(|it| norm.is_some() && call.value_dim <= it.kernel.settings.columns);
    let outputs = Vec::from_iter(normed.chain(writing(Writes::Outputs)));
    let chosen = match summary(call, maps) {
        Some(summary) => chunked::plan(call, op, &summary, &outputs, planner),
        None => chunked::plan(call, op, &ampere::Ampere::new(call, out, false), &outputs, planner),
    }?;
    Ok(chosen.kernel.settings.writes == Writes::NormedOutputs)
}

impl ChunkedKernel for Hopper<'_> {
    fn pass(&self, call: &Call, planner: &Planner) -> Pass {
        let HopperSettings { delta, key_dim, columns, writes, .. } = self.kernel.settings;
        let [additive_time, delta_time] = match (writes, key_dim, columns) {
            (Writes::Summaries, ..) => [0.75, 2.8],
            (Writes::NormedOutputs, ..) => [f64::NAN, 3.8],
            (Writes::Outputs, 256, _) => [1.8, 3.0],
            (Writes::Outputs, 128, 64) => [2.1, 1.85],
            (Writes::Outputs, ..) => [1.45, 2.8],
        };
        Pass {
            parts: call.value_dim.div_ceil(columns),
            transition_parts: 0,
            resident_blocks: planner.resident_blocks(&self.kernel.info),
            chunk_time: if delta { delta_time } else { additive_time },
            // The norm's own pass reads the outputs and z, and writes the outputs again.
            later_bytes_per_token: if self.norm.is_some() && writes == Writes::Outputs {
                3 * 2 * call.value_dim
            } else {
                0
            },
        }
    }

    fn launch(&self, planner: &mut Planner, blocks: &[usize], chunked: ChunkedParams) -> Result<()> {
        let norm = self.norm.unwrap_or_else(GatedNorm::absent);
        let beside = chunked.split.is_beside_first_segments(self.kernel.settings.writes != Writes::Summaries);
        planner.launch_beside(beside, self.kernel, blocks, *self.maps, HopperParams { chunked, norm })
    }
}
