//! Plans the ops that quantize.

use ferrokern_kernels::Kernel;
use ferrokern_kernels::attention::*;

use super::call::{Append, Conversion};
use crate::planner::{Planner, count_tiles};
use crate::view::optional_param;
use crate::{Result, View};

fn params(conversions: [Conversion; 2], slots: Option<&View>) -> QuantizeParams {
    let [first, second] = conversions.map(|Conversion { x, codes, scale, computes_scale }| Quantized {
        x: x.param(),
        codes: codes.param(),
        scale: scale.param(),
        channels: x.shape[3] as u32,
        stores_scale: computes_scale && scale.shape.len() > 1,
        is_aligned: x.has_rows_aligned_to(16) && codes.has_rows_made_of(QUANTIZE_CHUNK.into()),
    });
    let lanes = first.channels.max(second.channels).div_ceil(QUANTIZE_CHUNK).next_power_of_two().min(32);
    let Conversion { x, codes, .. } = conversions[0];
    QuantizeParams {
        first,
        second,
        slots: optional_param(slots),
        cache: [0, 1].map(|axis| codes.shape[axis] as u32),
        sizes: [0, 1, 2].map(|axis| x.shape[axis] as u32),
        lane_bits: lanes.ilog2(),
    }
}

fn groups_per_block(kernel: &Kernel<(), QuantizeParams>, params: &QuantizeParams) -> u32 {
    kernel.info.threads >> params.lane_bits
}

pub fn quantize(conversion: Conversion, planner: &mut Planner) -> Result<()> {
    let params = params([conversion; 2], None);
    let sizes = &conversion.x.shape[..3];
    if conversion.computes_scale && !params.first.stores_scale {
        planner.fill(conversion.scale, scale_for(0.0).to_bits())?;
        let per_block = groups_per_block(&HEAD_SCALES, &params);
        let groups = (planner.resident_blocks(&HEAD_SCALES.info) * per_block as usize).max(sizes[2]);
        planner.launch_several(&HEAD_SCALES, &[groups.min(count_tiles(sizes)? as usize)], per_block, params)?;
    }
    let is_short = params.first.is_aligned && params.first.channels <= QUANTIZE_CHUNK << params.lane_bits;
    let kernel = if is_short { &QUANTIZE_SHORT } else { &QUANTIZE };
    planner.launch_several(kernel, sizes, groups_per_block(kernel, &params), params)
}

fn append_params(call: &Append) -> QuantizeParams {
    params(call.conversions(), call.slots.map(|slots| slots.view))
}

pub fn append(call: &Append, planner: &mut Planner) -> Result<()> {
    let params = append_params(call);
    planner.launch_several(&APPEND, &params.sizes.map(|size| size as usize), groups_per_block(&APPEND, &params), params)
}

/// Describes appending `k − k_offset` and v, and quantizing the `queries` if there are any.
pub fn step_params(call: &Append, k_offset: Option<&View>, queries: Option<Conversion>) -> Result<QuantizeStepParams> {
    let blocks = |params: &QuantizeParams| {
        let rows = count_tiles(&params.sizes.map(|size| size as usize))?;
        Ok(rows.div_ceil(QUANTIZE_STEP.info.threads >> params.lane_bits))
    };
    let mut append = append_params(call);
    let k_offset = k_offset.map(|offset| offset.with_axis(1));
    append.first.is_aligned &= k_offset.iter().all(|offset| offset.has_rows_aligned_to(16));
    let queries = queries.map(|queries| params([queries; 2], None));
    Ok(QuantizeStepParams {
        append,
        queries: queries.unwrap_or(append),
        k_offset: optional_param(k_offset.as_ref()),
        kv_blocks: blocks(&append)?,
        q_blocks: queries.as_ref().map_or(Ok(0), blocks)?,
    })
}

pub fn step(params: QuantizeStepParams, planner: &mut Planner) -> Result<()> {
    planner.launch(&QUANTIZE_STEP, &[2 * params.kv_blocks as usize + params.q_blocks as usize], (), params)
}
