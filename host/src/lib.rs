//! GPU kernels for four ops that modern models spend their time in.
//!
//! | op | what it is |
//! |---|---|
//! | [`LinearAttention`] | gated linear attention, under the additive rule or the delta rule |
//! | [`LinearAttentionBackward`] | its gradients |
//! | [`GatedDeltaMixer`] | the delta rule with the convolution, the gates and the norm of a Gated DeltaNet layer |
//! | [`TriangleUpdate`] | AlphaFold's triangle multiplicative update |
//! | [`Attention`] | softmax attention on floats, with int8 scores |
//! | [`Int8Attention`] | softmax attention on int8 queries, keys and values |
//! | [`MlaAttention`] | attention on MLA's latent cache, without expanding it |
//! | [`QuantizeInt8`], [`AppendKvInt8`] | what makes those codes, and keeps a cache of them |
//! | [`MlaExpand`], [`MlaProjection`] | MLA's low-rank projection of keys and values |
//!
//! An op is a struct of arguments that implements [`Op`]. The safe layer, [`Op::run`], owns its buffers. The raw layer,
//! [`Op::launch`], works on an engine's own memory and stream.
//!
//! ```
//! use ferrokern::{Device, MlaExpand, Op, Tensor};
//!
//! let device = Device::cuda(0).unwrap_or_else(|_| Device::cpu());
//! let hidden = Tensor::from_slice(&device, &[1, 1, 2], &[1f32, 2.0])?;
//! let w_down = Tensor::from_slice(&device, &[2, 1], &[3f32, 4.0])?;
//! let w_up = Tensor::from_slice(&device, &[1, 2], &[1f32, 2.0])?;
//!
//! let mut op = MlaExpand::new(&hidden, &w_down, &w_up, &w_up);
//! op.kv_heads = 1;
//! assert_eq!(op.run(&device)?.to_vec::<f32>()?, [11.0, 22.0, 11.0, 22.0]);
//! # Ok::<(), ferrokern::Error>(())
//! ```

#[macro_use]
mod declare;

mod attention;
mod backend;
#[doc(hidden)]
pub mod bindings;
mod check;
#[cfg(test)]
mod conformance;
#[cfg(feature = "cust")]
mod cust_interop;
mod device;
mod error;
mod framework;
mod linear;
mod matmul;
mod mla;
mod op;
mod plan;
mod planner;
mod precision;
mod properties;
mod quantize;
mod sequences;
mod tensor;
mod tma;
mod triangle;
mod values;
mod view;
mod weights;

#[doc(hidden)]
pub use attention::CacheStep;
pub use attention::{Attention, AttentionOutput, Int8Attention, Int8AttentionOutput, MlaAttention};
pub use device::Device;
pub use error::{Error, Result};
pub use ferrokern_kernels::{DType, Tier};
pub use half::{bf16, f16};
pub use linear::{
    GateSpace, GatedDeltaMixer, LinearAttention, LinearAttentionBackward, LinearAttentionGradients,
    LinearAttentionOutput, Rule, StateLayout, StatePool,
};
#[doc(hidden)]
pub use mla::LiveMlaProjection;
pub use mla::{
    MlaCompress, MlaDecompress, MlaExpand, MlaKeysValues, MlaOptions, MlaProjection, MlaProjectionCall,
    MlaProjectionOutput, Rope,
};
pub use op::{Op, OutputSpec};
pub use plan::Plan;
pub use precision::Precision;
pub use quantize::{AppendKvInt8, Per, QuantizeInt8, QuantizeInt8Output};
pub use tensor::{Element, Tensor};
#[doc(hidden)]
pub use triangle::LiveTriangleUpdate;
pub use triangle::{Direction, GateInput, TriangleCall, TriangleOptions, TriangleUpdate};
pub use view::{View, ViewMut};
