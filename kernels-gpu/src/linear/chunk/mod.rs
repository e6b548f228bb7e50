//! The chunked form, on one chunk of 64 tokens. Nothing here knows how tiles arrive or how products are issued.
//!
//! Let γ be the decay from the chunk's start to each token, and D[t, s] = βₛ γₜ / γₛ for s ≤ t. With S the state at
//! the chunk's start:
//!
//! ```text
//! W   = V                                          additive
//! W   = (I + strict(D ∘ K Kᵀ))⁻¹ (V − γ K S)       delta
//! out = γ Q S + (D ∘ Q Kᵀ) W
//! S   = γ_last S + Kᵀ (D[last, ·] W)
//! ```
//!
//! | file | its part |
//! |---|---|
//! | [`factors`] | γ, β and the norms, for each token |
//! | [`scores`], [`inverse`] | the two 64 × 64 matrices, which do not depend on S |
//! | [`state`] | the steps between the products with S |
//! | [`state_columns`] | the way of S from and to global memory |
//! | [`work`] | which segment and columns a block takes |
//! | [`part`] | where a block's rows lie in global memory |
//! | [`recurrence`] | under the delta rule, the path in f32 for a chunk that 16-bit operands cannot carry |

pub mod factors;
pub mod inverse;
pub mod part;
pub mod recurrence;
pub mod scores;
pub mod state;
pub mod state_columns;
mod work;

use self::factors::TokenFactors;
pub(super) use self::work::{StashedWork, Work, chunks};
use super::{Params, SequenceSplit};
use crate::arch::thread_idx;
use crate::tile::Tile;

/// Tokens in a chunk.
pub const CHUNK: u32 = 64;

/// Parameters of the chunked kernels and of the scan.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ChunkedParams {
    /// The call.
    pub op: Params,
    /// How its sequences are split.
    pub split: SequenceSplit,
}

/// One chunk in shared memory. q and k stay as they were loaded, and their norms are in the factors.
pub(super) struct Chunk<'a, T, const K: usize, const V: usize> {
    pub q: &'a Tile<T, 64, K>,
    pub k: &'a Tile<T, 64, K>,
    pub v: &'a Tile<T, 64, V>,
    pub factors: &'a TokenFactors,
}

/// Where the warp's 16 columns start among the block's.
pub(super) fn warp_column() -> u32 {
    thread_idx() / 32 * 16
}
