//! Prefill on `mma.sync`: Q Kᵀ on int8, and P V in 16 bits.
//!
//! A block's four warps take 16 or 32 queries each, and share steps of 32 keys, which `cp.async` double-buffers. During a
//! step's softmax they convert or load its values, so P V lags a step behind. Two blocks fit in 100 KB.

mod codes;
mod floats;
mod main_loop;
mod warp;

pub use codes::*;
pub use floats::*;

use super::Params;
use crate::Tensor;

const THREADS: u32 = 128;
/// Keys in a step.
const STEP: usize = 32;

/// Parameters of the Ampere kernels.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AmpereParams {
    /// The call.
    pub op: Params,
    /// `[blocks, flush_floats]`, for the accumulator flush. It is needed only past `FLUSH_KEYS` keys.
    pub flushed: Tensor<2>,
    /// Whether the rows of out are made of whole, aligned runs of four elements.
    pub has_aligned_fours: bool,
}
