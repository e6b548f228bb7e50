//! The ops of [`ferrokern`] as safe functions of candle tensors.
//!
//! A function takes an op's required arguments, and returns a call whose methods set the others. They have the names and
//! meanings of the fields of the op's struct. `run` starts it on the tensors' device and stream, with memory from candle's
//! allocator, and does not wait. CUDA devices need the `cuda` feature. On the CPU, the f64 reference runs.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use ferrokern_candle::{Rule, linear_attention};
//!
//! let device = Device::cuda_if_available(0)?;
//! let x = Tensor::randn(0f32, 1.0, (1, 100, 4, 64), &device)?;
//! let gate = Tensor::rand(0f32, 1.0, (1, 100, 4), &device)?;
//! let (out, state) = linear_attention(&x, &x, &x, &gate).rule(Rule::Delta).normalize_qk(true).run_with_state()?;
//! assert_eq!((out.dims(), state.dims()), (x.dims(), &[1, 4, 64, 64][..]));
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! candle has neither i8 nor bool, so int8 codes and `has_state` are held as u8.
//!
//! [`linear_attention`] has a backward pass. One through any other op's output is an error. As with candle's own in-place
//! ops, no gradient flows through a tensor that an op updates.

mod arguments;
mod autograd;
mod launch;
mod layers;
mod memory;
mod ops;

pub use ferrokern::{
    Direction, GateInput, GateSpace, MlaOptions, Per, Precision, Rope, Rule, StateLayout, TriangleOptions,
};
pub use layers::{MlaProjection, TriangleUpdate};
pub use ops::*;
