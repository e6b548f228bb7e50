//! The ops of `ferrokern run`, and how their tensors reach the library.

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Command};
use ferrokern::bindings::{Declared, Kind, Parameter, Value, Values};
use ferrokern::*;

use crate::flags;
use crate::session::{Report, Session};

pub struct Operation {
    pub name: &'static str,
    about: &'static str,
    parameters: &'static [Parameter],
    pub execute: fn(&Session, &ArgMatches) -> Result<Report>,
}

/// An op whose parameters are all that it needs. The inputs in `echoed` are written along with its outputs.
macro_rules! plain {
    ($name:literal, $op:ident, $about:literal $(, echoed = $echoed:literal)?) => {
        Operation {
            name: $name,
            about: $about,
            parameters: $op::PARAMETERS,
            execute: |session, flags| {
                let mut tensors = Tensors::load($op::PARAMETERS, session)?;
                let report = session.run(&$op::from_values(tensors.values(flags))?)?;
                report.with(tensors.written(&[$($echoed)?]))
            },
        }
    };
}

pub const OPERATIONS: &[Operation] = &[
    plain!("linear-attention", LinearAttention, "Gated linear attention. It writes out [state]."),
    plain!(
        "gated-delta-mixer",
        GatedDeltaMixer,
        "A Gated DeltaNet layer between its projections. It writes out [conv_state, state]."
    ),
    Operation {
        name: "triangle-update",
        about: "The triangle multiplicative update: pair, a layer's weights [mask] to out.",
        parameters: TriangleOptions::PARAMETERS,
        execute: triangle_update,
    },
    plain!("int8-attention", Int8Attention, "Attention on int8. It writes out [lse]."),
    plain!("attention", Attention, "Attention on floats, with int8 scores. It writes out [lse]."),
    plain!("quantize-int8", QuantizeInt8, "Floats to int8. It writes codes and scale.", echoed = "scale"),
    plain!("append-kv-int8", AppendKvInt8, "Quantizes k and v into a cache. It writes both caches and both scales."),
    plain!("mla-expand", MlaExpand, "MLA's low-rank projection. It writes out."),
    Operation {
        name: "mla-project",
        about: "DeepSeek's KV projection: hidden, cos, sin, a layer's weights to latent, k, v.",
        parameters: MlaOptions::PARAMETERS,
        execute: mla_project,
    },
    plain!("mla-attention", MlaAttention, "Attention on MLA's latent cache. It writes out [lse]."),
];

impl Operation {
    pub fn called(name: &str) -> Option<&'static Self> {
        OPERATIONS.iter().find(|operation| operation.name == name)
    }

    /// The op's flags, with its tensors in the help.
    pub fn command(&self) -> Command {
        let command = Command::new(self.name).about(self.about).args(self.parameters.iter().filter_map(flags::flag));
        let describe = |Parameter { name, doc, default, .. }: &Parameter| {
            format!("\n  {name}{}: {doc}", if default.is_some() { " (optional)" } else { "" })
        };
        let tensors = String::from_iter(self.parameters.iter().filter(is_tensor).map(describe));
        let command = if tensors.is_empty() { command } else { command.after_help(format!("Tensors:{tensors}")) };
        // This one belongs to a call, and not to the layer.
        let residual =
            Arg::new("residual").long("residual").action(ArgAction::SetTrue).help("Adds the pair to the output");
        command.args((self.name == "triangle-update").then_some(residual))
    }
}

fn is_tensor(parameter: &&Parameter) -> bool {
    matches!(parameter.kind, Kind::Tensor | Kind::Updated)
}

/// The tensors of a call that were found, each with whether the op updates it.
struct Tensors {
    parameters: &'static [Parameter],
    found: Vec<(&'static str, Tensor, bool)>,
}

impl Tensors {
    fn load(parameters: &'static [Parameter], session: &Session) -> Result<Self> {
        let mut found = Vec::new();
        for parameter in parameters.iter().filter(is_tensor) {
            let tensor = match parameter.default {
                None => Some(session.required(parameter.name)?),
                Some(_) => session.optional(parameter.name)?,
            };
            let is_updated = parameter.is_updated(parameters, |name| session.inputs.has(name));
            found.extend(tensor.map(|tensor| (parameter.name, tensor, is_updated)));
        }
        Ok(Self { parameters, found })
    }

    /// All the call's arguments.
    fn values(&mut self, flags: &ArgMatches) -> Values<'_> {
        let mut values = flags::values(self.parameters, flags);
        for (name, tensor, is_updated) in &mut self.found {
            values.push((
                name,
                if *is_updated { Value::Updated(tensor.view_mut()) } else { Value::Tensor(tensor.view()) },
            ));
        }
        values
    }

    /// Those that the op has updated, and those called `echoed`. An updated `initial_state` is now the `state`.
    fn written(&self, echoed: &[&str]) -> Vec<(&str, &Tensor)> {
        let written = self.found.iter().filter(|(name, _, is_updated)| *is_updated || echoed.contains(name));
        written.map(|(name, tensor, _)| (name.trim_start_matches("initial_"), tensor)).collect()
    }
}

fn triangle_update(session: &Session, flags: &ArgMatches) -> Result<Report> {
    let options = TriangleOptions::from_values(flags::values(TriangleOptions::PARAMETERS, flags))?;
    let update = session.layer(|_| true, |weights| TriangleUpdate::new(session.device, weights, &options))?;
    let pair = session.required("pair")?;
    let mask = session.optional("mask")?;
    let mut op = update.call(&pair);
    op.mask = mask.as_ref().map(Tensor::view);
    op.residual = flags.get_flag("residual");
    session.run(&op)
}

fn mla_project(session: &Session, flags: &ArgMatches) -> Result<Report> {
    let hidden = session.required("hidden")?;
    let cos = session.required("cos")?;
    let sin = session.required("sin")?;
    let options = MlaOptions::from_values(flags::values(MlaOptions::PARAMETERS, flags))?;
    let may_have_bias = |part: &str| part.ends_with("kv_a_proj_with_mqa");
    let layer = session.layer(may_have_bias, |weights| MlaProjection::new(session.device, weights, &options))?;
    session.run(&layer.call(&hidden, &cos, &sin))
}
