//! Chooses among the chunked kernels on `mma.sync`.

use ferrokern_kernels::linear::*;
use ferrokern_kernels::{Kernel, KernelInfo};

use super::Rule;
use super::call::Call;
use super::chunked::{self, ChunkedKernel};
use super::sequence_split::Pass;
use crate::plan::Unfit;
use crate::planner::Planner;
use crate::precision::operand_type;
use crate::{DType, Result, View};

/// With fewer channels all keys are alike, which magnifies their rounding, and a tile would be nearly all padding.
const FEWEST_CHANNELS: usize = 8;

pub fn fit(call: &Call) -> Result<(), Unfit> {
    if call.key_dim < FEWEST_CHANNELS {
        return Err(format!("K = {} is below {FEWEST_CHANNELS}", call.key_dim));
    }
    // Operands that carry such gates, and the rows of a state under them, differ in size by more than f16's range.
    if call.has_channel_gates() && call.op.v.dtype == DType::F16 {
        return Err("each channel has its own gate, and the type is f16".into());
    }
    // Such a call still passes its states on, and has no segment to do it.
    if call.sequences.tokens == 0 || call.sequences.count == 0 {
        return Err("there are no tokens".into());
    }
    Ok(())
}

pub fn plan(call: &Call, out: &View, op: Params, planner: &mut Planner) -> Result<()> {
    if call.has_channel_gates() {
        let [summary, output] = [false, true].map(|has_output| ChannelGates::new(call, out, has_output));
        return chunked::plan(call, op, &summary, &[output], planner).map(drop);
    }
    let [summary, output] = [false, true].map(|has_output| Ampere::new(call, out, has_output));
    chunked::plan(call, op, &summary, &[output], planner).map(drop)
}

/// The pass of a `kernel` whose blocks take so many `columns`, of the state or of a transition that `is_matrix`.
fn pass(call: &Call, planner: &Planner, kernel: &KernelInfo, columns: usize, is_matrix: bool, chunk_time: f64) -> Pass {
    Pass {
        parts: call.value_dim.div_ceil(columns),
        transition_parts: if is_matrix { call.key_dim.div_ceil(columns) } else { 0 },
        resident_blocks: planner.resident_blocks(kernel),
        chunk_time,
        later_bytes_per_token: 0,
    }
}

pub struct Ampere {
    kernel: &'static Kernel<(), AmpereParams, AmpereSettings>,
    has_output: bool,
    is_aligned: bool,
}

impl Ampere {
    pub fn new(call: &Call, out: &View, has_output: bool) -> Self {
        Self {
            kernel: LINEAR_AMPERE
                .get(|kernel| kernel.dtype == operand_type(out.dtype) && call.key_dim <= kernel.key_dim),
            has_output,
            is_aligned: [&call.op.q, &call.op.k, &call.op.v, out].iter().all(|view| view.has_rows_made_of(16)),
        }
    }
}

impl ChunkedKernel for Ampere {
    fn pass(&self, call: &Call, planner: &Planner) -> Pass {
        let AmpereSettings { key_dim, columns, .. } = self.kernel.settings;
        let delta = call.op.rule == Rule::Delta;
        let [summary_time, output_time] = if delta { [4.4, 6.5] } else { [2.4, 4.7] };
        let time = if self.has_output { output_time } else { summary_time };
        pass(call, planner, &self.kernel.info, columns, delta, if key_dim > 128 { 1.6 * time } else { time })
    }

    fn launch(&self, planner: &mut Planner, blocks: &[usize], chunked: ChunkedParams) -> Result<()> {
        let &Self { kernel, has_output, is_aligned } = self;
        planner.launch_beside(
            chunked.split.is_beside_first_segments(has_output),
            kernel,
            blocks,
            (),
            AmpereParams { chunked, has_output, is_aligned },
        )
    }
}

struct ChannelGates {
    kernel: &'static Kernel<(), ChannelGatesParams, ChannelGatesSettings>,
    has_output: bool,
    has_aligned_fours: bool,
    has_aligned_values: bool,
}

impl ChannelGates {
    fn new(call: &Call, out: &View, has_output: bool) -> Self {
        Self {
            kernel: LINEAR_CHANNEL_GATES.get(|kernel| call.key_dim <= kernel.key_dim),
            has_output,
            has_aligned_fours: [&call.op.q, &call.op.k, &call.op.gate].into_iter().all(View::has_aligned_fours),
            has_aligned_values: [&call.op.v, out].iter().all(|view| view.has_rows_made_of(16)),
        }
    }
}

impl ChunkedKernel for ChannelGates {
    fn pass(&self, call: &Call, planner: &Planner) -> Pass {
        let ChannelGatesSettings { key_dim, columns, .. } = self.kernel.settings;
        let time = if self.has_output { 7.8 } else { 6.6 };
        pass(call, planner, &self.kernel.info, columns, true, if key_dim > 128 { 2.3 * time } else { time })
    }

    fn launch(&self, planner: &mut Planner, blocks: &[usize], chunked: ChunkedParams) -> Result<()> {
        let &Self { kernel, has_output, has_aligned_fours, has_aligned_values } = self;
        planner.launch_beside(
            chunked.split.is_beside_first_segments(has_output),
            kernel,
            blocks,
            (),
            ChannelGatesParams { chunked, has_output, has_aligned_fours, has_aligned_values },
        )
    }
}
