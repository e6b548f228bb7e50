//! The chores of this repository: `cargo xtask --help`.

mod bundle;
mod compiler;
mod family;
mod ptx;
mod ptxas;
mod wheels;

use std::path::{Path, PathBuf};

use clap::Parser;

#[derive(Parser)]
#[command(about = "The chores of this repository")]
enum Task {
    /// Compiles the families of kernels whose sources changed, and writes the modules that differ into `host/ptx`.
    BuildPtx {
        /// Write nothing, and fail unless a fresh build of every family equals what is there.
        #[arg(long)]
        check: bool,
        /// For a quick look: only the kernels of one family whose names contain one of the parts.
        #[arg(long, num_args = 2.., value_names = ["FAMILY", "PART"], conflicts_with = "check")]
        only: Vec<String>,
    },
    /// Gathers the command, the tests, the benchmarks and the wheel for a GPU machine that has no Rust.
    Bundle {
        /// The folder to put them in.
        #[arg(default_value = "target/bundle")]
        folder: PathBuf,
    },
    /// Builds the Python wheels: manylinux_2_28 for x86-64 and aarch64, and Windows for x86-64.
    Wheels {
        /// The folder to put them in.
        #[arg(long, default_value = "target/wheels")]
        out: PathBuf,
        /// The platforms to build for. The default is all.
        #[arg(value_enum)]
        platforms: Vec<wheels::Platform>,
    },
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::BuildPtx { check: true, .. } => ptx::check(),
        Task::BuildPtx { only, .. } => match only.split_first() {
            Some((family, parts)) => ptx::build_some(family, parts),
            None => ptx::build(),
        },
        Task::Bundle { folder } => bundle::gather(&std::path::absolute(folder)?),
        Task::Wheels { out, platforms } => wheels::build(&platforms, &std::path::absolute(out)?),
    }
}
