//! The backward pass of linear attention.
//!
//! It runs the forward pass again to leave checkpoints of the state, and then goes through each sequence from its end,
//! with the state's gradient in registers.
//!
//! | file | what it holds |
//! |---|---|
//! | `general` | both passes token by token, in f32 |
//! | `checkpoints` | what the chunked forward kernels leave for `chunked` |
//! | `chunked` | the pass from the end on the tensor cores, in either tier |
//! | `scan` | the state's gradient at the boundaries of a sequence split |
//! | `finish` | the sum over grouped heads, and the way back through the norms of q and k |

pub(super) mod checkpoints;
mod chunked;
mod finish;
mod general;
mod scan;

pub use checkpoints::Checkpoints;
pub use chunked::*;
pub use finish::*;
pub use general::*;
pub use scan::*;

use super::{Job, Params};
use crate::Tensor;
use crate::arch::{lane_id, thread_idx};

/// The gradients that a call reads and writes, each shaped like its tensor in [`Params`]. That of v goes to
/// [`Params::out`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Gradients {
    /// The output's, which is read.
    pub out: Tensor<4>,
    /// Read, if given.
    pub final_state: Tensor<4>,
    /// `[B, S, H, K]`: each head's share. Under `normalize` it has the norm's factor, but not yet its projection.
    /// Where a group's heads take turns to add theirs up, it has only the key heads.
    pub q: Tensor<4>,
    /// As q.
    pub k: Tensor<4>,
    /// Written.
    pub gate: Tensor<3>,
    /// Written, if given.
    pub beta: Tensor<3>,
    /// Written, if given.
    pub initial_state: Tensor<4>,
}

impl Gradients {
    /// Zeroes those of padding. All the block's `threads` call this.
    fn clear(&self, p: &Params, job: &Job, threads: u32) {
        let gates = if p.has_channel_gates { p.key_dim } else { 1 };
        for token in (thread_idx() / 32..job.span.len).step_by(threads as usize / 32) {
            let at = job.gate_at(token);
            for channel in (lane_id()..p.key_dim.max(p.value_dim)).step_by(32) {
                let clear = |x: &Tensor<4>, channels: u32| {
                    x.store::<1>(|_| (x.at(job.value_at(token, channel)), 0.0, channel < channels));
                };
                clear(&self.q, p.key_dim);
                clear(&self.k, p.key_dim);
                clear(&p.out, p.value_dim);
                self.gate.store::<1>(|_| (self.gate_channel(at, channel), 0.0, channel < gates));
                self.beta.store::<1>(|_| (self.beta.at(at), 0.0, channel == 0 && self.beta.is_given()));
            }
        }
    }

    /// The address of the gradient of one key `channel`'s gate.
    fn gate_channel(&self, at: [u32; 3], channel: u32) -> u64 {
        self.gate.at(at) + u64::from(channel) * self.gate.dtype.size() as u64
    }
}

/// A reset on a sequence's first token discards what is not finite in the state. The gate's gradient depends on the rest.
fn finite_or_zero(x: f32) -> f32 {
    if x.is_finite() { x } else { 0.0 }
}
