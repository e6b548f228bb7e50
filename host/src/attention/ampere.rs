//! Plans prefill on the Ampere kernels, which take every call.

use ferrokern_kernels::Kernel;
use ferrokern_kernels::attention::*;

use super::call::Call;
use super::params;
use super::splits::Division;
use super::tiling::Lengths;
use crate::planner::Planner;
use crate::{Result, View};

pub fn plan_codes(call: &Call, op: Params, lengths: Lengths, out: &View, planner: &mut Planner) -> Result<()> {
    let kernel = ATTENTION_AMPERE.get(|kernel| {
        call.key_dim <= kernel.key_dim
            && call.value_dim <= kernel.value_dim
            && kernel.per_token == call.scales_each_key()
    });
    let AmpereSettings { block_q, value_dim, .. } = kernel.settings;
    let op = Params { tiling: call.prefill_tiling(block_q, lengths)?, ..op };
    launch(call, kernel, flush_floats(block_q, value_dim), op, out, planner)
}

/// Adds `kernel`, each block of which may flush so many floats, with its splits.
pub fn launch<S>(
    call: &Call,
    kernel: &'static Kernel<(), AmpereParams, S>,
    flush_floats: usize,
    op: Params,
    out: &View,
    planner: &mut Planner,
) -> Result<()> {
    let division = Division::of_prefill(call, &op.tiling, planner.resident_blocks(&kernel.info), out);
    division.plan(op, planner, |op, jobs, planner| {
        let flushed = params::flush_workspace(call, jobs, flush_floats, planner)?;
        planner.launch(kernel, &[jobs], (), AmpereParams { op, flushed, has_aligned_fours: out.has_aligned_fours() })
    })
}
