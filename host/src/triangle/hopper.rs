//! Plans the Hopper kernels of the triangle update.

use ferrokern_kernels::triangle::*;
use ferrokern_kernels::{Divisor, Kernel};

use super::call::Call;
use super::layer::Settings;
use super::pack::{Format, Packed};
use super::stages::Stages;
use crate::check::named;
use crate::matmul::Matmul;
use crate::plan::Unfit;
use crate::planner::Planner;
use crate::tma::tensor_map;
use crate::view::optional_param;
use crate::{DType, Result, View};

type Projection = &'static Kernel<HopperMaps, HopperParams, HopperSettings>;

/// The input projection and the output projection for a layer of these sizes, and a pair of this type.
pub fn kernels(&Settings { channels, hidden, .. }: &Settings, dtype: DType) -> Result<[Projection; 2], Unfit> {
    if hidden > HOPPER_MAX_HIDDEN || !hidden.is_multiple_of(HOPPER_TILE as usize) {
        return Err(format!("H = {hidden} is not a multiple of {HOPPER_TILE} up to {HOPPER_MAX_HIDDEN}"));
    }
    let fit = |kernel: &HopperSettings| (kernel.dtype, kernel.channels) == (dtype, channels) && hidden <= kernel.hidden;
    let found = TRIANGLE_INPUT_HOPPER.find(fit).zip(TRIANGLE_OUTPUT_HOPPER.find(fit));
    found.map(Into::into).ok_or_else(|| format!("none of them has C = {channels} with H = {hidden}"))
}

/// How many neighbouring channels of the pair a thread takes at a time, in either projection.
pub fn channels_per_load(settings: &Settings, dtype: DType) -> u32 {
    match kernels(settings, dtype) {
        Ok([kernel, _]) if !kernel.settings.is_staged() => 16 / dtype.size() as u32,
        _ => 2,
    }
}

/// The kernels for a call.
pub fn fit(call: &Call, out: &View) -> Result<[Projection; 2], Unfit> {
    let kernels = kernels(&call.settings, call.pair.dtype)?;
    named("pair", &call.pair).check_mappable()?;
    named("out", out).check_mappable()?;
    call.check_packed(Format::Hopper { pair_type: call.pair.dtype })?;
    Ok(kernels)
}

pub fn plan(call: &Call, out: &View, kernels: [Projection; 2], weights: &Packed, planner: &mut Planner) -> Result<()> {
    let size = call.pair.shape[1];
    let is_f16 = call.pair.dtype == DType::F16;
    let Stages { params: op, operands, mixed, product, transposed, pitch } = Stages::new(call, out, weights, planner)?;
    // Stores fill the rows' padding too, as a part of a sector would have to be read first.
    let padded = |view: &View<'static>| view.with_padding(pitch);
    let product = Matmul { c: padded(&product.c), ..product };

    let [_, mixed_tile_width] = product.hopper_tile(transposed, planner);
    let tiles_across = size.div_ceil(mixed_tile_width as usize);
    let units_shape = [op.batch as usize, op.hidden as usize, tiles_across, size];
    let units = planner.scratch_if(is_f16, DType::F32, &units_shape)?;
    let moments = planner.scratch_if(op.normalized_gate, DType::F32, &[op.batch as usize, size, size, 2])?;
    let params = HopperParams {
        op,
        moments: optional_param(moments.as_ref()),
        mixed_units: optional_param(units.as_ref()),
        mixed_tile_width,
        tiles_per_row: Divisor::new(size.div_ceil(HOPPER_TILE as usize)),
        rows_per_pair: Divisor::new(size),
    };

    let [in_projection, output_projection] = kernels;
    let launch = |planner: &mut Planner, kernel: Projection, planes: &View, weights: View, [rows, stages]: [u32; 2]| {
        let pair = tensor_map(&call.pair, &[3, 2, 1, 0], HOPPER_TILE);
        let planes = tensor_map(planes, &[3, 1, 2, 0], HOPPER_TILE);
        let streams = stages as usize > kernel.settings.stages;
        let weights = tensor_map(&weights, &[1, 0], rows);
        let tiles = [params.tiles(), kernel.settings.consumers];
        let cluster_size = if streams { 2 } else { 1 };
        planner.launch_persistent_clusters(kernel, tiles, cluster_size, HopperMaps { pair, planes, weights }, params)
    };
    let [input_weights, output_weights] = weights.slices();
    launch(
        planner,
        in_projection,
        &padded(&operands),
        input_weights,
        [INPUT_SLICE_ROWS as u32, input_round(op.channels, op.hidden).stages(1)],
    )?;
    product.hopper(planner, transposed, units.and_then(|units| units.merged(0..2)).as_ref())?;
    launch(
        planner,
        output_projection,
        &mixed,
        output_weights,
        [HOPPER_TILE, output_round(op.channels, op.hidden).stages(OUTPUT_STAGE_SLICES)],
    )
}
