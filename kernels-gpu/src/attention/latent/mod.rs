//! Attention on MLA's latent cache. All heads share their keys, so heads are the rows of the products. A key is a value
//! with a few rotated channels after it, so one load of a tile serves both products.
//!
//! In the [`Params`], v is the latent, `[B, Sk, 1, R]`, k is only the rotated part, and q has the channels of both.
//!
//! | file | what it holds |
//! |---|---|
//! | `stream_k` | how the blocks share out the keys |
//! | `rows` | the softmax and the epilogue of both tiers of tensor cores |
//! | `general`, `ampere`, `hopper` | the main loops |

mod ampere;
mod general;
mod hopper;
mod rows;
mod stream_k;

pub use ampere::*;
pub use general::*;
pub use hopper::*;
pub use stream_k::StreamK;

use super::{Params, Tiling};
use crate::{DType, Sequences, Tensor};

/// The largest R.
pub const MAX_LATENT_RANK: usize = 512;
/// The largest P.
pub const MAX_LATENT_ROTATED: usize = 64;
/// Keys in a tile on Hopper. In every tier, a split starts at a multiple of this.
pub const LATENT_KEYS: usize = 64;

/// Parameters of the kernels on the latent cache.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct LatentParams {
    /// The call.
    pub op: Params,
    /// How the blocks share out the keys.
    pub stream_k: StreamK,
    /// On Hopper, the rows in the panels of the cache's maps: a power of two that divides a tile's keys, and a page's.
    pub panel_rows: u32,
    /// Whether the rows of out are made of whole, aligned runs of four elements.
    pub has_aligned_fours: bool,
    /// Whether each sequence has one tile. Its keys then leave L2 first, and the code and the partial results stay.
    pub reads_keys_once: bool,
}

/// Settings of the tensor cores' kernels on the latent cache.
pub struct LatentSettings {
    /// The type of the operands.
    pub dtype: DType,
    /// The largest R.
    pub rank: usize,
    /// Queries in a job.
    pub block_q: usize,
}

impl LatentParams {
    /// The same, with the options that this op lacks as constants. That removes their code from every block's prologue.
    fn specialized(&self) -> Self {
        let unpacked = |sequences| Sequences { bounds: Tensor::absent(), ..sequences };
        let op = Params {
            queries: unpacked(self.op.queries),
            keys: unpacked(self.op.keys),
            tiling: Tiling { fewest_queries: 0, most_queries: u32::MAX, ..self.op.tiling },
            causal: true,
            window: u32::MAX,
            ..self.op
        };
        Self { op, ..*self }
    }
}

impl Params {
    /// P.
    fn rotated_dim(&self) -> u32 {
        self.key_dim - self.value_dim
    }
}
