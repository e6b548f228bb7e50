//! Plans the two steps of an [`MlaProjection`](super::MlaProjection).

use ferrokern_kernels::mla::*;
use ferrokern_kernels::{GEMM_ROWS, Sizes};

use super::check::{Call, Compression, Expansion};
use super::pack::{HEAD_PADDING, Packed, Scaled};
use crate::check::named;
use crate::matmul::{Matmul, operand_map, result_map};
use crate::mla::{down, in_one_row};
use crate::plan::{Planner, Unfit, count_tiles};
use crate::{DType, Result, View};

/// Whether the Hopper kernels take these tensors, of which the first has the call's type.
fn fit_hopper(weight: &Scaled, tensors: &[(&str, &View)]) -> Result<(), Unfit> {
    let first = named(tensors[0].0, tensors[0].1);
    first.is_f16()?;
    named("weights", &weight.weight.view()).typed_like(first).map_err(|error| error.to_string())?;
    tensors.iter().filter(|(_, view)| !view.is_empty()).try_for_each(|(name, view)| named(name, view).check_mappable())
}

pub fn compress(call: &Call, packed: &Packed, step: Compression, planner: &mut Planner) -> Result<()> {
    let (Compression { hidden, cos, sin, latent }, options) = (step, &call.layer.options);
    let (weight, pairs) = (&packed.matrices(hidden.dtype).down, call.layer.sizes.rotated as u32 / 2);
    let hopper = planner.hopper(call.precision(), || fit_hopper(weight, &[("hidden", hidden)])).is_some();
    let described = Latent {
        bias: packed.bias.view().param(),
        norm: packed.norm.view().param(),
        cos: cos.param(),
        sin: sin.param(),
        rank: call.layer.sizes.rank as u32,
        pairs,
        keeps_pairs: options.rope.interleaved()[1],
        scale: weight.scale,
        eps: options.eps as f32,
        ..down::plain(latent)
    };
    down::plan([hidden, &weight.weight.view().narrow(1, 0..latent.shape[2]), latent], described, hopper, planner)
}

pub fn expand(call: &Call, packed: &Packed, step: Expansion, planner: &mut Planner) -> Result<()> {
    let [latent, rotated, k, v] = in_one_row([&step.latent, &step.rotated, step.k, step.v]);
    let (up, key_dim) = (&packed.matrices(latent.dtype).up, call.layer.sizes.key_dim);
    let (weight, key_columns) = (up.weight.view(), key_dim.next_multiple_of(HEAD_PADDING));
    let (target, k) = (k.narrow(3, key_dim..k.shape[3]), k.narrow(3, 0..key_dim));
    let words = count_tiles(&[rotated.shape[0], rotated.shape[1], rotated.shape[2], rotated.dtype.size() / 2])?;
    let sizes = std::array::from_fn(|axis| target.shape[axis] as u32);
    let broadcast = Broadcast { rotated: rotated.param(), target: target.param(), sizes };

    let tensors = [("latent", &latent), ("rotated", &rotated), ("k", &k), ("v", &v)];
    if planner.hopper(call.precision(), || fit_hopper(up, &tensors)).is_some() {
        let matrix = weight.merged(1..3).expect("it is contiguous");
        let [batch, rows, depth, columns] =
            [k.shape[0], k.shape[1], matrix.shape[0], matrix.shape[1]].map(|size| size as u32);
        let (sizes, head_columns) = (Sizes { batch, sides: 1, rows, columns, depth }, weight.shape[2] as u32);
        let out = [k, v].map(|out| result_map(&out.permuted(&[0, 2, 1, 3])));
        let maps = UpMaps { latent: operand_map(&latent, false), weight: operand_map(&matrix, false), out };
        let params = UpParams { sizes, broadcast, head_columns, key_columns: key_columns as u32, scale: up.scale };
        let kernel = if latent.dtype == DType::F16 { &MLA_UP_HOPPER_F16 } else { &MLA_UP_HOPPER_BF16 };
        return planner.launch_persistent(kernel, [sizes.tiles([GEMM_ROWS, UP_WIDTH]), 1], maps, params);
    }

    // The heads are the products' batch.
    for (out, first) in [(k, 0), (v, key_columns)] {
        let b = weight.narrow(2, first..first + out.shape[3]).permuted(&[1, 0, 2]);
        for row in 0..latent.shape[0] {
            let c = out.at(row).permuted(&[1, 0, 2]).with_axis(1);
            Matmul { a: latent.at(row), b: [b.clone(), b.clone()], c, scale: up.scale }.general(planner)?;
        }
    }
    planner.launch_persistent(&MLA_BROADCAST, [words as usize, MLA_BROADCAST.threads as usize], (), broadcast)
}
