//! The way back over the chunks, on the tensor cores of either tier.
//!
//! In the terms of [`chunk`](crate::linear::chunk), with dS the gradient of the state at the chunk's end, c = D[last, ·],
//! and T the inverse:
//!
//! ```text
//! dV  = Tᵀ ((D ∘ Q Kᵀ)ᵀ dO + c K dS)                 without T under the additive rule
//! P   = D ∘ dO Wᵀ
//! L   = −strict(D ∘ dV Wᵀ)                           under the delta rule, as every term with dV is
//! dQ  = γ dO Sᵀ + P K
//! dK  = c W dSᵀ − γ dV Sᵀ + Pᵀ Q + (L + Lᵀ) K
//! dS  = γ_last dS + (γ Q)ᵀ dO − (γ K)ᵀ dV            at the chunk's start
//! ```
//!
//! A block takes one head. All its warps work on the same chunk, in phases with barriers between. A warp has 16 value
//! channels of dV and dS, and 16 key channels of dQ and dK, all as rows. S is thus a left operand, which goes from
//! global memory straight to registers.
//!
//! | file | its part |
//! |---|---|
//! | `values` | dV and dS, which is all that a segment's summary needs |
//! | `pairs` | the 64 × 64 matrices |
//! | `keys` | dQ and dK |
//! | `gates` | the factors, and the gradients of the gates and of beta |
//! | `ends` | dS from and to global memory |
//! | `tiles` | what lies in shared memory, and its loads and stores by all threads |
//! | `products` | the instructions of the two tiers |
//! | `ampere`, `hopper` | the main loops |

mod ampere;
mod ends;
mod gates;
mod hopper;
mod keys;
mod pairs;
mod products;
mod tiles;
mod values;

pub use ampere::*;
pub use hopper::*;

use self::gates::Shares;
use self::tiles::{Places, Scalars, Stage, TileUnits, Tiles};
use super::{Checkpoints, Gradients};
use crate::DType;
use crate::arch::{warp_shuffle_idx, warp_vote_all};
use crate::linear::chunk::Work;
use crate::linear::{CHUNK, ChunkedParams};
use crate::tile::Warpgroup;

/// Parameters of the chunked backward kernels.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct BackwardParams {
    /// The call. The split's `states` hold their gradients.
    pub chunked: ChunkedParams,
    /// What it reads and writes.
    pub gradients: Gradients,
    /// What the forward kernel has left.
    pub checkpoints: Checkpoints,
    /// Whether the launch only finds what each segment but a first adds to the state's gradient at its start.
    pub is_summary: bool,
    /// Whether the rows of q, k, v, out and their gradients are made of whole, aligned runs of 16 bytes. Hopper needs that, and
    /// 16-bit types.
    pub is_aligned: bool,
}

/// Settings of [`LINEAR_BACKWARD_AMPERE`] and [`LINEAR_BACKWARD_HOPPER`].
pub struct BackwardSettings {
    /// The type of the tensor cores' operands.
    pub dtype: DType,
    /// The largest K, and the largest V.
    pub head_dim: usize,
}

/// The block's work on the chunk from token `first` on.
struct Step<'a, C, T, const D: usize, const THREADS: u32> {
    #[expect(dead_code, reason = "it names the type")]
    cores: C,
    params: &'a BackwardParams,
    tiles: &'a Tiles<T, D>,
    stage: &'a Stage<T, D>,
    scalars: &'a Scalars,
    units: &'a TileUnits,
    places: &'a Places,
    shares: &'a Shares,
    warpgroup: Warpgroup,
    first: u32,
    /// These two are the call's.
    delta: bool,
    log_gates: bool,
}

impl BackwardParams {
    /// Finds the block's work in this `round` of so many over a group's heads, and returns its number of chunks if it has any.
    /// All the block's `threads` call this.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn start<const D: usize>(&self, places: &Places, [round, rounds]: [u32; 2], threads: u32) -> Option<u32> {
        let work = Work::find::<D>(&self.chunked, false, true)
            .filter(|work| !(self.is_summary && work.segment.is_first))
            .filter(|work| work.segment.job.head % rounds.max(1) == round)?;
        let job = &work.segment.job;
        if warp_vote_all(job.slot.is_none()) {
            self.gradients.clear(&self.chunked.op, job, threads);
            return None;
        }
        places.set(self, work, rounds > 1, threads);
        // An empty sequence passes its state's gradient through one chunk of no tokens.
        Some(warp_shuffle_idx(job.span.len.div_ceil(CHUNK).max(1), 0))
    }
}
