//! Assembles PTX as the driver will, to see what each kernel uses and to refuse what would run slowly.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use comfy_table::{Table, presets::NOTHING};
use rayon::prelude::*;
use regex_lite::Regex;

use crate::compiler::Module;

/// The GPUs beside sm_80 whose drivers compile its PTX.
const OTHER_TARGETS: [&str; 5] = ["sm_86", "sm_89", "sm_90", "sm_100", "sm_120"];

/// For which GPUs to assemble.
#[derive(Clone, Copy, PartialEq)]
pub enum Targets {
    /// Only the one that a module names.
    Own,
    /// Also the later ones that run it.
    All,
}

/// Leaves each module's `.ptx` and `.cubin` in `scratch`, for reading the SASS.
pub fn check(modules: &[Module], scratch: &Path, targets: Targets) -> Result<()> {
    if modules.is_empty() {
        return Ok(());
    }
    let reports: Vec<_> = modules.par_iter().map(|module| assemble(module, scratch, targets)).collect::<Result<_>>()?;
    let figures = [r"Used (\d+) registers", r"memory: (\d+) bytes", r"(\d+) bytes stack", r"(\d+) bytes spill stores"];
    let figures: Vec<_> = figures.into_iter().map(Regex::new).collect::<Result<_, _>>()?;

    let mut table = Table::new();
    table.load_preset(NOTHING).set_header(["kernel", "target", "registers", "shared", "stack", "spilled"]);
    let mut slow = Vec::new();
    for (module, reports) in modules.iter().zip(&reports) {
        for (target, report) in reports {
            // `ptxas` numbers its remarks on serialized `wgmma` and ignored `setmaxnreg` from C7500.
            let is_slow = module.tier != "General" && (!report.contains(" 0 bytes stack") || report.contains("(C75"));
            if is_slow || *target == module.target {
                let about = format!("{report}{}", module.text.lines().next().unwrap_or_default());
                let figure = |pattern: &Regex| pattern.captures(&about).map_or("?".into(), |found| found[1].to_owned());
                table.add_row([module.name.clone(), (*target).into()].into_iter().chain(figures.iter().map(figure)));
            }
            if is_slow {
                slow.push(format!("{} on {target}", module.name));
                slow.extend(report.lines().filter(|line| line.contains("(C75")).map(String::from));
            }
        }
    }
    println!("{table}");
    ensure!(
        slow.is_empty(),
        "tensor-core kernels must neither use the stack nor serialize wgmma:\n{}",
        slow.join("\n")
    );
    Ok(())
}

/// Returns each target with its report. The module's own comes last, so that its machine code is what stays.
fn assemble(module: &Module, scratch: &Path, targets: Targets) -> Result<Vec<(&'static str, String)>> {
    let [source, cubin] = ["ptx", "cubin"].map(|extension| scratch.join(&module.name).with_extension(extension));
    fs::write(&source, &module.text)?;
    let report = |target: &'static str| {
        let output = Command::new("ptxas").args(["-v", "-arch", target, "-o"]).args([&cubin, &source]).output();
        let output = output.context("running ptxas (see environment.yml)")?;
        let report = String::from_utf8(output.stderr)?;
        ensure!(output.status.success(), "ptxas refuses {} for {target}:\n{report}", module.name);
        Ok((target, report))
    };
    let others = if targets == Targets::All && module.target == "sm_80" { &OTHER_TARGETS[..] } else { &[] };
    others.iter().copied().chain([module.target]).map(report).collect()
}
