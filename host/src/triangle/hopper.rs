//! Plans the Hopper kernels of the triangle update.

use ferrokern_kernels::triangle::*;
use ferrokern_kernels::{Kernel, Tensor};
use ferrokern_reference::triangle::TriangleUpdate;

use super::check::Call;
use super::pack::ForHopper;
use super::plan::Stages;
use crate::check::named;
use crate::matmul::{Matmul, Transposed};
use crate::plan::{Planner, Unfit};
use crate::tma::tensor_map;
use crate::{DType, Result, View};

type Kernels = [&'static Kernel<HopperMaps, HopperParams>; 3];

/// For each C, the first and the last kernel, in bf16, f16 and f32.
#[rustfmt::skip]
static KERNELS: [(usize, Kernels, Kernels); 4] = [
    (64, [&TRIANGLE_PROJECT_HOPPER_BF16_64, &TRIANGLE_PROJECT_HOPPER_F16_64, &TRIANGLE_PROJECT_HOPPER_F32_64],
        [&TRIANGLE_GATHER_HOPPER_BF16_64, &TRIANGLE_GATHER_HOPPER_F16_64, &TRIANGLE_GATHER_HOPPER_F32_64]),
    (128, [&TRIANGLE_PROJECT_HOPPER_BF16_128, &TRIANGLE_PROJECT_HOPPER_F16_128, &TRIANGLE_PROJECT_HOPPER_F32_128],
        [&TRIANGLE_GATHER_HOPPER_BF16_128, &TRIANGLE_GATHER_HOPPER_F16_128, &TRIANGLE_GATHER_HOPPER_F32_128]),
    (256, [&TRIANGLE_PROJECT_HOPPER_BF16_256, &TRIANGLE_PROJECT_HOPPER_F16_256, &TRIANGLE_PROJECT_HOPPER_F32_256],
        [&TRIANGLE_GATHER_HOPPER_BF16_256, &TRIANGLE_GATHER_HOPPER_F16_256, &TRIANGLE_GATHER_HOPPER_F32_256]),
    (384, [&TRIANGLE_PROJECT_HOPPER_BF16_384, &TRIANGLE_PROJECT_HOPPER_F16_384, &TRIANGLE_PROJECT_HOPPER_F32_384],
        [&TRIANGLE_GATHER_HOPPER_BF16_384, &TRIANGLE_GATHER_HOPPER_F16_384, &TRIANGLE_GATHER_HOPPER_F32_384]),
];

/// The kernels for a layer of these sizes.
pub fn fits(layer: &TriangleUpdate) -> Result<[Kernels; 2], Unfit> {
    let (channels, hidden) = layer.out_proj.weight.dim();
    if hidden > HOPPER_MAX_HIDDEN || !hidden.is_multiple_of(HOPPER_TILE as usize) {
        return Err(format!("H = {hidden} is not a multiple of {HOPPER_TILE} up to {HOPPER_MAX_HIDDEN}"));
    }
    let found = KERNELS.iter().find(|(size, ..)| *size == channels).map(|&(_, first, last)| [first, last]);
    found.ok_or_else(|| format!("C = {channels} is not one of {:?}", KERNELS.map(|(size, ..)| size)))
}

/// The kernels and the weights for a call.
pub fn fit<'v>(call: &Call<'v>, out: &View) -> Result<([Kernels; 2], &'v ForHopper), Unfit> {
    let kernels = fits(&call.op.update.layer)?;
    named("pair", &call.pair).check_mappable()?;
    named("out", out).check_mappable()?;
    let packed = call.op.update.hopper.iter().find(|packed| packed.pair_type == call.pair.dtype);
    Ok((kernels, packed.ok_or("the weights were packed for the general kernels")?))
}

pub fn plan(
    call: &Call,
    out: &View,
    (kernels, packed): ([Kernels; 2], &ForHopper),
    planner: &mut Planner,
) -> Result<()> {
    let (layer, size, is_f16) = (&call.op.update.layer, call.pair.shape[1], call.pair.dtype == DType::F16);
    let layers = packed.biases.each_ref().map(|bias| Layer { weight: Tensor::ABSENT, bias: bias.view().param() });
    // Whole cache lines for each row of a large plane, and what TMA needs for a small one.
    let planes = (packed.project_weights.dtype(), if size > 256 { 64 } else { 8 });
    let Stages { params: op, operands, mixed, product } = Stages::new(call, out, layers, planes, planner)?;

    let product_scale = if is_f16 { 0.5f64.powi(size.ilog2().div_ceil(2) as i32) } else { 1.0 };
    let mixed_eps = (layer.eps * (packed.mixed_scale * product_scale).powi(2)) as f32;
    let mut params = HopperParams { op, mixed_eps, mask_maxima: Tensor::ABSENT };
    if is_f16 && call.mask.as_ref().is_some_and(|mask| mask.dtype != DType::Bool) {
        let parts = [op.batch as usize, MASK_PARTS as usize];
        params.mask_maxima = planner.scratch(DType::F32, &parts)?.param();
        planner.launch(&TRIANGLE_MASK_MAXIMA, &parts, (), params)?;
    }

    let [project, gather] = kernels.map(|[bf16, f16, f32]| match call.pair.dtype {
        DType::BF16 => bf16,
        DType::F16 => f16,
        _ => f32,
    });
    let launch = |planner: &mut Planner, kernel: &'static Kernel<_, _>, planes: &View, weights: View, rows: u32| {
        let pair = tensor_map(&call.pair, &[3, 2, 1, 0], HOPPER_TILE);
        let (planes, weights) = (tensor_map(planes, &[3, 1, 2, 0], HOPPER_TILE), tensor_map(&weights, &[1, 0], rows));
        // All warpgroups but one take tiles.
        let tiles = [params.tiles(), kernel.threads as usize / 128 - 1];
        planner.launch_persistent(kernel, tiles, HopperMaps { pair, planes, weights }, params)
    };
    // Stores fill the rows' padding too, as a part of a sector would have to be read first.
    let padded = |view: &View<'static>| view.with_padding(planes.1);
    launch(planner, project, &padded(&operands), packed.project_weights.view(), PROJECT_ROWS as u32)?;
    let transposed = if layer.incoming { Transposed::A } else { Transposed::B };
    Matmul { scale: product_scale as f32, c: padded(&product.c), ..product }.hopper(planner, transposed)?;
    launch(planner, gather, &mixed, packed.gather_weights.view(), HOPPER_TILE)
}
