//! Finds a layer in a checkpoint, under whichever of the known namings it uses.

use super::layer::{Affine, Layer, Settings};
use super::{Direction, GateInput, TriangleOptions};
use crate::weights::{Weight, Weights, check_eps};
use crate::{Error, Result};

/// The most channels, in the pair and in a and b.
const MAX_CHANNELS: usize = 1024;

/// The layers' names. Projections and gates that share one are joined in one weight, in the order of these fields.
struct Naming {
    norms: [&'static str; 2],
    projections: [&'static str; 2],
    gates: [&'static str; 2],
    output: &'static str,
    output_gate: &'static str,
}

const NORMS: [&str; 2] = ["layer_norm_in", "layer_norm_out"];
const OURS: Naming = Naming {
    norms: NORMS,
    projections: ["proj_a", "proj_b"],
    gates: ["gate_a", "gate_b"],
    output: "out_proj",
    output_gate: "out_gate",
};
const OPENFOLD: Naming = Naming {
    norms: NORMS,
    projections: ["linear_a_p", "linear_b_p"],
    gates: ["linear_a_g", "linear_b_g"],
    output: "linear_z",
    output_gate: "linear_g",
};
const OPENFOLD_FUSED: Naming = Naming { projections: ["linear_ab_p"; 2], gates: ["linear_ab_g"; 2], ..OPENFOLD };
const BOLTZ: Naming = Naming {
    norms: ["norm_in", "norm_out"],
    projections: ["p_in"; 2],
    gates: ["g_in"; 2],
    output: "p_out",
    output_gate: "g_out",
};
const ESMFOLD2: Naming = Naming {
    norms: ["norm_start", "norm_mix"],
    projections: ["proj_bundle"; 2],
    gates: ["proj_bundle"; 2],
    output: "proj_emit",
    output_gate: "proj_gate",
};
const NAMINGS: [Naming; 5] = [OURS, OPENFOLD, OPENFOLD_FUSED, BOLTZ, ESMFOLD2];

impl Naming {
    /// The naming with the most weights present, so that a missing one is reported under its right name.
    fn detect(weights: &Weights) -> &'static Self {
        let present = |naming: &&Self| {
            let layers = [naming.norms, naming.projections, naming.gates, [naming.output, naming.output_gate]];
            layers.as_flattened().iter().filter(|layer| weights.has(layer, "weight")).count()
        };
        NAMINGS.iter().rev().max_by_key(present).unwrap_or(&OURS)
    }
}

/// Checks the layer's tensors and options. It reads no tensor's contents.
pub fn find_layer<'w>(weights: &Weights<'_, 'w>, options: &TriangleOptions) -> Result<Layer<'w>> {
    let (naming, markers) = (Naming::detect(weights), NAMINGS.map(|naming| naming.projections[0]));
    let affine = |layer: &str, layout: &str, shape: &[usize]| -> Result<Affine<'w>> {
        let weight = weights.weight(layer, &markers)?.of_floats(layout, shape)?;
        Ok(Affine { weight, bias: weights.bias(layer, shape[0])? })
    };
    let norm = |layer: &str, dimension: &str, layout: &str| -> Result<(Affine<'w>, usize)> {
        let weight = weights.weight(layer, &markers)?;
        let [channels] = weight.argument().sizes(layout)?;
        weight.argument().within(dimension, channels, MAX_CHANNELS)?;
        Ok((affine(layer, layout, &[channels])?, channels))
    };

    let (norm_in, channels) = norm(naming.norms[0], "C", "[C]")?;
    let (norm_out, hidden) = norm(naming.norms[1], "H", "[H]")?;
    let inputs = [naming.projections, naming.gates].concat();
    let input = |index: usize| -> Result<Affine<'w>> {
        let sharing = |layers: &[&str]| layers.iter().filter(|&&layer| layer == inputs[index]).count();
        let parts = sharing(&inputs);
        let layout = if parts == 1 { "[H, C]".into() } else { format!("[{parts}H, C]") };
        let joined = affine(inputs[index], &layout, &[parts * hidden, channels])?;
        let first = sharing(&inputs[..index]) * hidden;
        let part = |whole: Weight<'w>| Weight { view: whole.view.narrow(0, first..first + hidden), ..whole };
        Ok(Affine { weight: part(joined.weight), bias: joined.bias.map(part) })
    };
    let [proj_a, proj_b, gate_a, gate_b] = [input(0)?, input(1)?, input(2)?, input(3)?];
    let out_proj = affine(naming.output, "[C, H]", &[channels, hidden])?;
    let out_gate = affine(naming.output_gate, "[C, C]", &[channels, channels])?;

    let is_ours = naming.output == OURS.output;
    let hint = "these weights' names are the same for incoming and outgoing, so say which they are";
    let direction = options
        .direction
        .or(is_ours.then_some(Direction::Incoming))
        .ok_or_else(|| Error::missing("direction", hint))?;
    check_eps(options.eps)?;
    let settings = Settings {
        channels,
        hidden,
        incoming: direction == Direction::Incoming,
        normalized_gate: options.gate_input.map_or(!is_ours, |input| input == GateInput::Normalized),
        eps: options.eps,
        precision: options.precision,
    };
    Ok(Layer { parts: [norm_in, norm_out, proj_a, proj_b, gate_a, gate_b, out_proj, out_gate], settings })
}
