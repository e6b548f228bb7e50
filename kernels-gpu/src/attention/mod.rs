//! Attention with int8 scores, and on MLA's latent cache, with grouped-query heads and paged caches.
//!
//! | file | what it holds |
//! |---|---|
//! | `job` | which queries a block takes, their masks, and the page table |
//! | `splits` | split-KV: its schedule, and the combining of its results |
//! | `scores`, `softmax`, `tile_softmax` | the logits, the online softmax, and its use on a tile of integer scores |
//! | `flush`, `epilogue` | the accumulator flush of long rows, and the stores |
//! | `general` | everything in f32 |
//! | `ampere`, `hopper` | the main loops for prefill, on codes and on floats |
//! | `decode` | the main loop for a few queries |
//! | `short_step` | quantizing, appending and decode in one launch, for a short cache |
//! | `latent` | attention on the latent cache, in each tier |
//! | `floats` | how attention on floats makes its codes |
//! | `quantize` | the ops that make codes |
//! | `fill` | the first values of heads' scales, and of Hopper's job counter |

mod ampere;
mod decode;
mod epilogue;
mod fill;
mod floats;
mod flush;
mod general;
mod hopper;
mod job;
mod latent;
mod quantize;
mod scores;
mod short_step;
mod softmax;
mod splits;
mod tile_softmax;

pub use ampere::*;
pub use decode::*;
pub use fill::*;
pub use floats::*;
pub use flush::{FLUSH_KEYS, flush_floats};
pub use general::*;
pub use hopper::*;
pub use job::Tiling;
pub use latent::*;
pub use quantize::*;
pub use short_step::*;
pub use splits::*;

use core::num::NonZeroU32;

use crate::arch::{block_idx, pick_bytes, rolled, sub_f16x2, thread_idx, warp_shuffle_idx};
use crate::{AnyTensor, Sequences, Tensor};

/// Parameters of all the kernels that attend.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Params {
    /// `[B, Sq, H, D]`.
    pub q: AnyTensor<4>,
    /// `[B, Sk, Hk, D]`, or `[pages, page size, Hk, D]`.
    pub k: AnyTensor<4>,
    /// As k, with Dv.
    pub v: AnyTensor<4>,
    /// q's shape without D. A scale per head has strides of 0, here and below.
    pub q_scale: Tensor<3>,
    /// k's shape without D. From floats, it is `[Hk, tiles, 4]` in f32, and q and v have no scales.
    pub k_scale: Tensor<3>,
    /// v's shape without Dv.
    pub v_scale: Tensor<3>,
    /// `[sequences, Hk, D]` in f32: what the keys' codes lack, if lse, the sinks or the cap need it back.
    pub key_means: Tensor<3>,
    /// `[H]`, if given.
    pub sinks: Tensor<1>,
    /// `[B, Sq, H, Dv]`.
    pub out: Tensor<4>,
    /// `[B, H, Sq]`, if wanted.
    pub lse: Tensor<3>,
    /// Where each sequence's queries lie.
    pub queries: Sequences,
    /// Where each sequence's keys lie. With pages, `tokens` is what a row of the table can hold.
    pub keys: Sequences,
    /// Each sequence's number of keys, if given.
    pub kv_lens: AnyTensor<1>,
    /// Each sequence's first visible key, if given.
    pub kv_starts: AnyTensor<1>,
    /// `[sequences, max pages]`, if the keys are paged.
    pub block_table: AnyTensor<2>,
    /// How the launch packs the queries into tiles.
    pub tiling: Tiling,
    /// How it divides their keys.
    pub splits: Splits,
    /// Pages in the cache.
    pub pages: u32,
    /// Keys in a page.
    pub page_size: NonZeroU32,
    /// H.
    pub heads: u32,
    /// H / Hk: the query heads that share a key head under grouped-query attention.
    pub group: u32,
    /// D.
    pub key_dim: u32,
    /// Dv.
    pub value_dim: u32,
    /// The most keys that a causal query sees.
    pub window: u32,
    /// The softmax scale times log2(e).
    pub log2_scale: f32,
    /// The soft cap times log2(e), or 0.
    pub log2_cap: f32,
    /// The inverse of that.
    pub inverse_cap: f32,
    /// Whether a query sees only the keys up to its own position.
    pub causal: bool,
    /// The largest power of two, up to 16, such that the rows of q, k and v are made of aligned runs of so many bytes.
    pub alignment: u32,
}

/// Bytes 0 and 2 of a word of codes, and bytes 1 and 3, as pairs of f16. They are exact.
fn widen_codes(word: u32) -> [u32; 2] {
    // Under the byte 0x64, code + 128 reads as the f16 1152 + code.
    [0x4240, 0x4341].map(|choice| sub_f16x2(pick_bytes(word ^ 0x8080_8080, 0x6464_6464, choice), 0x6480_6480))
}

/// The calling warp's number in a grid whose blocks have so many `warps`.
fn warp_number(warps: u32) -> u32 {
    // The shuffle tells `ptxas` that all that follows from it is uniform.
    warp_shuffle_idx(block_idx() * warps + thread_idx() / 32, 0)
}

/// [`rolled`], in a kernel for so many `CHANNELS`. Above 64, `ptxas` would hoist the bound and have no register for it, which
/// it cannot do with a shuffle. The whole warp calls this.
fn rolled_for<const CHANNELS: usize>(count: u32) -> core::ops::Range<u32> {
    if CHANNELS > 64 { 0..warp_shuffle_idx(count, 0) } else { rolled(count) }
}

/// A row's index with a channel after it.
fn channel_at([outer, token, head]: [u32; 3], channel: u32) -> [u32; 4] {
    [outer, token, head, channel]
}
