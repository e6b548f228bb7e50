//! Plans the chunked kernels: the summaries of a sequence split, their scan, and the outputs.

use ferrokern_kernels::linear::*;
use ferrokern_kernels::{Kernel, Tensor};

use super::call::Call;
use super::sequence_split::{Load, Pass, Split};
use crate::planner::Planner;
use crate::view::optional_param;
use crate::{DType, Result, Tier};

/// A kernel that can make a call's summaries, or its outputs.
pub trait ChunkedKernel {
    /// Its times are the microseconds that an H100 was measured to take for a chunk.
    fn pass(&self, call: &Call, planner: &Planner) -> Pass;

    /// For a backward pass, the time of a chunk in the summaries that it adds to a split.
    fn summary_time(&self) -> Option<f64> {
        None
    }

    /// Adds a launch with a block for every combination of `blocks`.
    fn launch(&self, planner: &mut Planner, blocks: &[usize], params: ChunkedParams) -> Result<()>;
}

/// Takes the fastest of the kernels for the `outputs`, and returns it.
pub fn plan<'k, K: ChunkedKernel>(
    call: &Call,
    op: Params,
    summary: &dyn ChunkedKernel,
    outputs: &'k [K],
    planner: &mut Planner,
) -> Result<&'k K> {
    let Call { heads, key_dim, value_dim, .. } = *call;
    let has_pool = call.states.is_updated;
    let transition = if op.has_transition_matrices() { [key_dim; 2] } else { [1; 2] };
    let scan = LINEAR_SCAN.get(|kernel| key_dim <= kernel.key_dim);
    let scan_parts = value_dim.div_ceil(SCAN_COLUMNS as usize);
    let scan_waves = (heads * scan_parts).div_ceil(planner.resident_blocks(&scan.info));
    // If the decode kernel takes the short sequences, only the others get blocks.
    let shortest = op.lengths[0];
    let decodes = if shortest > 0 { call.sequences.count } else { 0 };
    let added_summary_time = outputs[0].summary_time();
    let summary_pass = summary.pass(call, planner);
    let load = Load {
        sequences: call.sequences,
        heads,
        multiprocessors: planner.multiprocessors(),
        // Without matrices a summary is so quick that the first segments would only hold it up.
        can_overlap: planner.has(Tier::Hopper) && op.has_transition_matrices() && added_summary_time.is_none(),
        summary: Pass { chunk_time: summary_pass.chunk_time + added_summary_time.unwrap_or(0.0), ..summary_pass },
        scan_time: scan_waves as f64 * if op.has_transition_matrices() { 4.2 } else { 0.6 },
        bytes_per_boundary: 4 * ((1 + usize::from(has_pool)) * key_dim * value_dim + transition[0] * transition[1]),
        bytes_per_token: 2 * (2 * key_dim / call.group + value_dim),
        bytes_beside: 2 * decodes * heads * key_dim * value_dim * call.states.dtype().size(),
    };
    let splits = outputs.iter().map(|kernel| (kernel, load.split(&kernel.pass(call, planner))));
    let (output, Split { segment_len, longest_whole, has_early_outputs, .. }) =
        splits.min_by(|a, b| a.1.time.total_cmp(&b.1.time)).expect("a call that fits has a kernel");
    let segment_len = segment_len as u32;
    let boundaries = SequenceSplit::boundaries(&op, segment_len);

    // Key channels are contiguous, and in whole pairs, as they are in the accumulators.
    let mut scratch = |[rows, columns]: [usize; 2]| {
        let view = planner.padded_scratch(DType::F32, &[boundaries, heads, columns, rows], 2);
        view.map(|view| view.permuted(&[0, 1, 3, 2]).param())
    };
    let states = scratch([key_dim, value_dim])?;
    let transitions = scratch(transition)?;
    let saved = if has_pool && !has_early_outputs { scratch([key_dim, value_dim])? } else { Tensor::absent() };
    let tokens = op.sequences.tokens;
    let most_segments = tokens.checked_div(shortest).map(|long| tokens / segment_len + long.min(op.sequences.spans()));
    let segments = most_segments.map_or(op.sequences.tiles(segment_len), |most| most as usize);
    let scheduled = planner.scratch_if(most_segments.is_some(), DType::F32, &[segments])?;
    let split = SequenceSplit {
        segment_len,
        longest_whole: longest_whole as u32,
        states,
        transitions,
        saved,
        scheduled: optional_param(scheduled.as_ref()),
        first_segments: if has_early_outputs { FirstSegments::Excluded } else { FirstSegments::Included },
    };
    let params = ChunkedParams { op, split };

    if let Some(capacity) = most_segments {
        planner.launch(&LINEAR_SCHEDULE, &[1], (), ScheduleParams { chunked: params, capacity })?;
    }
    let parts = output.pass(call, planner).parts;
    let firsts = boundaries.min(call.sequences.count);
    if has_early_outputs {
        let split = SequenceSplit { first_segments: FirstSegments::Only, ..split };
        output.launch(planner, &[firsts, heads, parts], ChunkedParams { op, split })?;
    }
    summary.launch(planner, &[boundaries, heads, load.summary.parts + load.summary.transition_parts], params)?;
    plan_scan(call, scan, params, planner)?;
    output.launch(planner, &[segments, heads, parts], params).map(|()| output)
}

/// Adds a scan over the boundaries, if a sequence can have more than one.
pub fn plan_scan<S>(
    call: &Call,
    kernel: &'static Kernel<(), ChunkedParams, S>,
    params: ChunkedParams,
    planner: &mut Planner,
) -> Result<()> {
    let segment_len = params.split.segment_len;
    if params.op.sequences.tokens.div_ceil(segment_len) <= 2 {
        return Ok(());
    }
    let firsts = SequenceSplit::boundaries(&params.op, segment_len).min(call.sequences.count);
    planner.launch(kernel, &[firsts, call.heads, call.value_dim.div_ceil(SCAN_COLUMNS as usize)], (), params)
}
