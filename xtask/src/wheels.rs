//! Builds the Python wheels of every platform on one Linux machine. Zig links them, against an old glibc or for Windows.

use std::path::Path;

use anyhow::{Context, Result};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::root;

#[derive(Clone, Copy, ValueEnum)]
pub enum Platform {
    X86_64,
    Aarch64,
    Windows,
}

impl Platform {
    fn flags(self) -> &'static str {
        match self {
            Self::X86_64 => "--target x86_64-unknown-linux-gnu --compatibility manylinux_2_28",
            Self::Aarch64 => "--target aarch64-unknown-linux-gnu --compatibility manylinux_2_28",
            Self::Windows => "--target x86_64-pc-windows-gnullvm",
        }
    }
}

pub fn build(platforms: &[Platform], folder: &Path) -> Result<()> {
    let shell = Shell::new()?;
    shell.change_dir(root());
    for platform in if platforms.is_empty() { Platform::value_variants() } else { platforms } {
        let flags = platform.flags().split(' ');
        // The standard library is built from source, as for the GPU, so no target needs installing.
        cmd!(shell, "maturin build --locked --zig {flags...} -Zbuild-std --out {folder}")
            .env("RUSTC_BOOTSTRAP", "1")
            .run()
            .context(
                "building a wheel, which needs rust-src (see environment.yml) and `pip install maturin ziglang`",
            )?;
    }
    Ok(())
}
