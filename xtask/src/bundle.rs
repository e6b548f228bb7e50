//! Gathers everything that runs on a GPU into one folder.

use std::path::Path;

use anyhow::{Context, Result};
use cargo_metadata::{Artifact, Message};
use xshell::{Shell, cmd};

use crate::root;

/// The name in the bundle of what cargo built.
fn name(artifact: &Artifact) -> Option<&'static str> {
    match (artifact.target.name.as_str(), artifact.target.is_bin(), artifact.profile.test) {
        ("ferrokern", true, false) => Some("ferrokern"),
        ("ferrokern", false, true) => Some("test-instructions"),
        ("ops", ..) => Some("test-ops"),
        _ => None,
    }
}

pub fn gather(folder: &Path) -> Result<()> {
    let shell = Shell::new()?;
    shell.change_dir(root());
    shell.create_dir(folder)?;

    let targets = "-p ferrokern -p ferrokern-cli --bin ferrokern --tests".split(' ');
    let messages = cmd!(shell, "cargo build --release {targets...} --message-format json-render-diagnostics").read()?;
    for message in Message::parse_stream(messages.as_bytes()) {
        if let Message::CompilerArtifact(artifact) = message?
            && let Some((name, program)) = name(&artifact).zip(artifact.executable)
        {
            shell.copy_file(program, folder.join(name))?;
        }
    }

    cmd!(shell, "maturin build --out {folder}").run().context("building the wheel (pip install maturin)")?;
    for source in ["python/tests", "python/examples", "benches/peers"] {
        let target = shell.create_dir(folder.join(source))?;
        for file in shell.read_dir(source)?.iter().filter(|file| file.is_file()) {
            shell.copy_file(file, &target)?;
        }
    }
    shell.copy_file("xtask/test-on-gpu", folder)?;
    println!("{} is ready. docs/testing.md says how to run what it holds.", folder.display());
    Ok(())
}
