//! Rust to PTX with the stock compiler: needs the `rust-src` component, and nothing from CUDA.

use std::fs;

use anyhow::{Context, Result, ensure};
use regex_lite::Regex;
use xshell::{Shell, cmd};

use crate::family::Family;
use crate::root;

const RUSTFLAGS: &[&str] = &[
    // PTX 8.0 is what a driver for CUDA 12.0 reads. Hopper's instructions are inline text, which LLVM does not check.
    "-Ctarget-cpu=sm_80",
    "-Ctarget-feature=+ptx80",
    // rustc warns that this feature is unstable, at every build. Clippy reads the same sources for the host.
    "-Awarnings",
    "-Zmerge-functions=disabled",
    "-Zunstable-options",
    "-Cpanic=immediate-abort",
    // Never copy a collective instruction into the arms of a branch.
    "-Zmir-enable-passes=-JumpThreading",
    "-Cllvm-args=-force-attribute=convergent",
    // Arrays stay in registers only if every call is inlined and every constant loop unrolled.
    "-Cllvm-args=-inline-threshold=1000000",
    "-Cllvm-args=-unroll-threshold=20000",
    "-Cllvm-args=-unroll-full-max-count=256",
    "-Cllvm-args=-unroll-runtime=false",
    "-Cllvm-args=-unroll-allow-partial=false",
    // Merging the stores of two branches selects between their addresses, which also moves an array to memory.
    "-Cllvm-args=-sink-common-insts=false",
];

/// One kernel, as a module of its own.
pub struct Module {
    pub name: String,
    pub tier: String,
    pub target: &'static str,
    pub text: String,
}

/// The family's kernels whose names contain one of `parts`, or all of them if there is none.
pub fn compile(family: Family, parts: &[String]) -> Result<Vec<Module>> {
    // Some tiers have a `thread_idx` of their own.
    let mut modules = compile_with(family, parts, &["--cfg", "pinned_thread_idx"])?;
    modules.extend(compile_with(family, parts, &[])?);
    Ok(modules)
}

fn compile_with(family: Family, parts: &[String], flags: &[&str]) -> Result<Vec<Module>> {
    let shell = Shell::new()?;
    shell.change_dir(root());
    let file = shell.create_dir(family.scratch())?.join("all.ptx");
    // Cargo locks its target folder, so each thread has its own. That also builds `core` only once a thread.
    let folder = root().join(format!("target/ptx/cargo-{}", rayon::current_thread_index().unwrap_or(0)));
    let selection = format!("family=\"{}\"", family.0);
    let build = "rustc --quiet --package ferrokern-kernels --profile ptx --crate-type staticlib".split(' ');
    let target = ["--target", "nvptx64-nvidia-cuda", "-Zbuild-std=core"];
    // Cargo does not know of the file, which another thread may have written since.
    let clean = "clean --quiet --package ferrokern-kernels --profile ptx --target nvptx64-nvidia-cuda".split(' ');
    let _folder = shell.push_env("CARGO_TARGET_DIR", folder);
    cmd!(shell, "cargo {clean...}").quiet().run()?;
    cmd!(shell, "cargo {build...} {target...} -- --cfg {selection} {flags...} --emit asm={file}")
        .env("FERROKERN_BUILD_ONLY", parts.join(" "))
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTFLAGS", RUSTFLAGS.join(" "))
        .quiet()
        .run()
        .context("compiling for the GPU, which needs the rust-src component (see environment.yml)")?;
    split(&fs::read_to_string(file)?).context(family.0)
}

/// Cuts the compiler's output into one module a kernel, and writes into each what rustc has no syntax for.
fn split(ptx: &str) -> Result<Vec<Module>> {
    let comments = Regex::new(r"(?m)[ \t]*(//.*|/\*.*\*/)")?;
    let ptx = comments.replace_all(ptx, "");
    let ptx: String = ptx.lines().filter(|line| !line.trim().is_empty()).flat_map(|line| [line, "\n"]).collect();
    ensure!(!ptx.contains(".func") && !ptx.contains("\n.global"), "a call or a constant table was not inlined");
    let markers = Regex::new(r#"\s*\.pragma "(?:tier (\w+)|bounds (\d+) (\d+) (\d+))";"#)?;
    // Labels carry the function's number, which would change a module whenever a kernel before it comes or goes.
    let ptx = Regex::new(r"(\$L__BB|__local_depot)\d+")?.replace_all(&ptx, "${1}0");
    // A kernel that was not asked for is empty.
    let modules = ptx.split(".visible .entry ").skip(1).filter(|entry| markers.is_match(entry)).map(|entry| {
        let (name, _) = entry.split_once('(').context("an entry point has no parameters")?;
        let mut found = markers.captures_iter(entry);
        let (tier, bounds) = found.next().zip(found.next()).with_context(|| format!("{name} lacks its markers"))?;
        let target = if &tier[1] == "Hopper" { "sm_90a" } else { "sm_80" };
        let entry = markers
            .replace_all(entry, "")
            .replacen("{", &format!(".maxntid {}\n.minnctapersm {}\n{{", &bounds[2], &bounds[3]), 1)
            // Tensor maps need 64 bytes, and rustc 1.95 crashes on a parameter aligned above 16.
            .replacen(".param .align 16 ", ".param .align 64 ", 1);
        let hopper_only = if target == "sm_80" { &["griddepcontrol", "barrier.cluster"][..] } else { &[] };
        let entry = hopper_only.iter().fold(entry, |entry, name| entry.replace(name, &format!("// {name}")));
        let text = format!(
            "// Generated from kernels-gpu. Dynamic shared memory: {} bytes.\n\
             .version 8.0\n.target {target}\n.address_size 64\n\
             .extern .shared .align 1024 .b8 dynamic_shared[];\n.visible .entry {entry}",
            &bounds[4],
        );
        Ok(Module { name: name.into(), tier: tier[1].into(), target, text })
    });
    modules.collect()
}
