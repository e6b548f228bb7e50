//! The only code of ferrokern that runs on the GPU. This crate is an implementation detail: use `ferrokern`.
//!
//! - `arch`: one function per instruction.
//! - `tile`: typed register and shared tiles, products, pipelines and epilogues.
//! - One module per family of kernels: its parameter structs, its mathematics on a tile, and a main loop for each tier.
//! - `registry`: the list of all kernels.
//!
//! `cargo xtask build-ptx` compiles it for the GPU. On the host it supplies the parameter structs and, with the `sim`
//! feature, the same kernels for the simulator.

#![cfg_attr(not(feature = "sim"), no_std)]
#![cfg_attr(
    target_arch = "nvptx64",
    feature(abi_ptx, asm_experimental_arch, core_float_math, link_llvm_intrinsics, stdarch_nvptx)
)]

mod arch;
mod dtype;
mod launch;
#[cfg(not(target_arch = "nvptx64"))]
mod registry;
mod sequences;
mod tensor;
mod tile;

#[cfg(any(not(target_arch = "nvptx64"), family = "attention"))]
pub mod attention;
#[cfg(any(not(target_arch = "nvptx64"), family = "conformance"))]
pub mod conformance;
#[cfg(any(not(target_arch = "nvptx64"), family = "linear"))]
pub mod linear;
#[cfg(any(not(target_arch = "nvptx64"), family = "matmul"))]
pub mod matmul;
#[cfg(any(not(target_arch = "nvptx64"), family = "mla"))]
pub mod mla;
#[cfg(any(not(target_arch = "nvptx64"), family = "triangle"))]
pub mod triangle;

pub use arch::{PANEL_ROW_BYTES, TensorMap};
pub use dtype::{DType, FloatType};
pub use launch::{Arguments, Block, Kernel, KernelInfo, Maps, Tier, Typed, Variants};
#[cfg(not(target_arch = "nvptx64"))]
pub use registry::all_kernels;
pub use sequences::Sequences;
pub use tensor::{AnyTensor, Tensor};
pub use tile::fma::SquareTile;
pub use tile::{Divisor, EPILOGUE_ROWS, GEMM_ROWS, GEMM_STEP_K, Sizes, TileOrder};
