//! `ferrokern demo`: the four ops on small inputs, and those that are built on them.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use comfy_table::{Table, presets::NOTHING};
use ferrokern::{DType, Device, Tensor};

use crate::files::{OutputFile, Stored};
use crate::inputs::Inputs;
use crate::operation::Operation;
use crate::session::{Report, Session};

/// What `exact` promises.
const EXACT: f64 = 2e-5;
/// What attention on floats does.
const QUANTIZED: f64 = 3e-2;

/// An input's name, type and shape, and the range of its random values.
type Recipe = (String, DType, Vec<usize>, [f64; 2]);

/// One op's call.
struct Row {
    /// The op's name, and the flags that it needs.
    command: &'static str,
    shape: &'static str,
    inputs: Vec<Recipe>,
    tolerance: f64,
}

fn floats(names: &[&str], shape: &[usize], range: [f64; 2]) -> Vec<Recipe> {
    names.iter().map(|name| (name.to_string(), DType::F32, shape.into(), range)).collect()
}

fn triangle_inputs() -> Vec<Recipe> {
    let layers = |names: &[&str], shape: &[usize], range| {
        let parts = names.iter().map(|name| {
            [
                floats(&[&format!("{name}.weight")], shape, range),
                floats(&[&format!("{name}.bias")], &shape[..1], [-0.1, 0.1]),
            ]
        });
        parts.flatten().flatten().collect()
    };
    [
        floats(&["pair"], &[2, 32, 32, 64], [-1.0, 1.0]),
        layers(&["layer_norm_in"], &[64], [0.5, 1.5]),
        layers(&["proj_a", "gate_a", "proj_b", "gate_b"], &[32, 64], [-0.2, 0.2]),
        layers(&["layer_norm_out"], &[32], [0.5, 1.5]),
        layers(&["out_proj"], &[64, 32], [-0.2, 0.2]),
        layers(&["out_gate"], &[64, 64], [-0.2, 0.2]),
    ]
    .concat()
}

fn rows() -> [Row; 7] {
    let unit = |names: &[&str], shape: &[usize]| floats(names, shape, [-1.0, 1.0]);
    let linear = [unit(&["q", "k", "v"], &[2, 128, 4, 24]), floats(&["gate", "beta"], &[2, 128, 4], [0.5, 1.0])];
    let mixer = [
        unit(&["qkv"], &[2, 40, 128]),
        unit(&["z"], &[2, 40, 4, 16]),
        unit(&["a", "b"], &[2, 40, 4]),
        unit(&["conv_weight"], &[128, 4]),
        unit(&["a_log", "dt_bias"], &[4]),
        unit(&["norm_weight"], &[16]),
    ];
    let codes = ["q", "k", "v"].map(|name| (name.into(), DType::I8, vec![2, 72, 4, 32], [-128.0, 128.0]));
    let int8 = [codes.into(), floats(&["q_scale", "k_scale", "v_scale"], &[4], [0.01, 0.02])];
    let expand = [
        unit(&["hidden"], &[4, 96, 256]),
        floats(&["w_down"], &[256, 48], [-0.1, 0.1]),
        floats(&["w_up_k", "w_up_v"], &[48, 128], [-0.2, 0.2]),
    ];
    let latent = [unit(&["q"], &[2, 1, 4, 64]), unit(&["latent"], &[2, 96, 64])];
    let row = |command, shape, inputs, tolerance| Row { command, shape, inputs, tolerance };
    [
        row("linear-attention", "B2 S128 H4 K24 V24", linear.concat(), EXACT),
        row("gated-delta-mixer --key-heads 2", "B2 S40 H4 K16 V16", mixer.concat(), 1.5 * EXACT),
        row("triangle-update", "B2 N32 C64 H32", triangle_inputs(), EXACT),
        row("int8-attention", "B2 S72 H4 D32", int8.concat(), EXACT),
        row("attention", "B1 S72 H2 D32", unit(&["q", "k", "v"], &[1, 72, 2, 32]), QUANTIZED),
        row("mla-expand", "B4 S96 M256 R48 H4 D32", expand.concat(), EXACT),
        row("mla-attention --rank 48 --softmax-scale 0.125", "B2 S96 H4 R48 P16", latent.concat(), EXACT),
    ]
}

fn draw((name, dtype, shape, [low, high]): &Recipe, random: &mut fastrand::Rng) -> Result<Stored> {
    let values = Vec::from_iter((0..shape.iter().product()).map(|_: usize| low + (high - low) * random.f64()));
    Stored::new(name, &Tensor::from_f64(&Device::cpu(), *dtype, shape, &values)?)
}

fn relative_error(got: &Report, wanted: &Report) -> Result<f64> {
    let values = |Stored { dtype, shape, bytes, .. }: &Stored| {
        Tensor::from_bytes(&Device::cpu(), *dtype, shape, bytes)?.to_f64()
    };
    let (got, wanted) = (values(&got.outputs[0])?, values(&wanted.outputs[0])?);
    let squares = got.iter().zip(&wanted).map(|(got, wanted)| (got - wanted).powi(2));
    Ok((squares.sum::<f64>() / wanted.iter().map(|x| x * x).sum::<f64>()).sqrt())
}

pub fn run(device: &Device, save: Option<&Path>) -> Result<()> {
    let mut table = Table::new();
    let mut random = fastrand::Rng::with_seed(0);
    let mut wrong = Vec::new();
    table.load_preset(NOTHING).set_header(["op", "shape", "kernels", "time", "error"]);
    for Row { command, shape, inputs, tolerance } in rows() {
        let words = Vec::from_iter(command.split(' '));
        let name = words[0];
        let inputs: Vec<_> = inputs.iter().map(|recipe| draw(recipe, &mut random)).collect::<Result<_>>()?;
        if let Some(folder) = save {
            std::fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {folder:?}"))?;
            OutputFile::new(&folder.join(name).with_extension("safetensors"))?.write(&inputs)?;
        }
        let operation = Operation::called(name).context("the op is unknown")?;
        let flags = operation.command().try_get_matches_from(&words)?;
        let execute = |device: &Device| {
            let session =
                Session { device, inputs: Inputs::in_memory(&inputs)?, verbose: false, timed: device.is_gpu() };
            (operation.execute)(&session, &flags)
        };
        let report = execute(device)?;
        let error = relative_error(&report, &execute(&Device::cpu())?)?;
        wrong.extend((error.is_nan() || error > tolerance).then_some(name));
        let kernels = Vec::from_iter(report.plan.kernels()).join("\n");
        table.add_row([name, shape, &kernels, &format!("{:.1?}", report.time), &format!("{error:.1e}")]);
    }
    writeln!(std::io::stdout(), "On {device}, against the f64 reference:\n{}", table.trim_fmt())?;
    if device.is_gpu() && cfg!(debug_assertions) {
        writeln!(
            std::io::stdout(),
            "These times are mostly an unoptimized host's. For the kernels' own, add --release."
        )?;
    }
    ensure!(wrong.is_empty(), "{} is off by more than its tolerance", wrong.join(" and "));
    Ok(())
}
