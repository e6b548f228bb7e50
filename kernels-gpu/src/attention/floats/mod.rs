//! Attention from floats: how q and k become codes. v stays as it is.
//!
//! - The keys lose their mean, which softmax ignores. That is SageAttention's idea. Each row's logits then lack a shift,
//!   q · mean, which lse, the sinks and the soft cap get back.
//! - q and k are rotated alike, so that no channel stands out and sets the scale for all.
//! - A query has its own scale. A key shares its scale with the 15 others of its tile whose scores the same lane holds, so
//!   that it costs nothing a score.
//!
//! | file | what it holds |
//! |---|---|
//! | `rotate` | the rotation, and the rounding to codes |
//! | `keys` | the two launches that make the keys' codes |
//! | `queries` | the prologue in which a prefill makes its queries' codes |
//! | `narrow` | a launch that copies q or v into aligned rows of 16 bits, if they are not that |
//! | `general` | the op in f32, for a device that is held to the general tier |

mod general;
mod keys;
mod narrow;
mod queries;
mod rotate;

pub use general::*;
pub use keys::*;
pub use narrow::*;
pub(super) use queries::quantize_queries;

use core::ops::Range;

use super::Params;
use super::job::Job;
use super::splits::Split;
use crate::tile::Array;

/// The keys that share four scales. Such tiles start at a sequence's first key that is not hidden.
pub const GROUPED_KEYS: usize = 64;

/// The shift of each row of a job.
pub(super) type Shifts = Array<f32, 192>;

impl Job {
    /// A split's keys, from the start of a tile of groups on, in whole `step`s.
    pub(super) fn grouped_keys(&self, p: &Params, split: Split, step: u32) -> Range<u32> {
        let keys = self.visible_to_any(p);
        split.of(keys.start - (keys.start - self.first_key) % GROUPED_KEYS as u32..keys.end, step)
    }

    /// The address of the four scales of the tile that holds `key`.
    pub(super) fn group_scales(&self, p: &Params, key: u32) -> u64 {
        let first_tile = p.keys.first_tile_of(self.sequence, self.keys, GROUPED_KEYS as u32);
        p.k_scale.at([self.kv_head, first_tile + (key - self.first_key) / GROUPED_KEYS as u32, 0])
    }
}
