//! Decode, on every GPU: each tile of queries has its keys cut into pieces, and each warp takes one piece.
//!
//! A tile's 16 rows are the heads that share a key head, for as many tokens as fit. A strand is what a warp takes of a
//! token: those heads, and up to 128 of their value channels. Neighbouring warps take neighbouring strands of the same
//! keys, so that together they read long runs of the cache.
//!
//! | file | launch |
//! |---|---|
//! | `cut` | deals the pieces out by the sequences' lengths, if the host cannot know these |
//! | `piece` | attends over each piece, as exactly as f32 allows |
//! | `merge` | joins the pieces of each tile that has several, in a fixed order |

mod cut;
mod merge;
mod piece;

pub use cut::*;
pub use merge::*;
pub use piece::*;

use core::ops::Range;

use super::Params;
use super::job::Job;
use crate::Tensor;
use crate::arch::{block_idx, thread_idx, warp_shuffle_idx};

/// Rows in a tile.
pub const SPLIT_ROWS: u32 = 16;
/// Value channels in a strand.
pub const SPLIT_CHANNELS: u32 = 128;
/// Fewer keys are not worth a piece of their own.
pub const SHORTEST_PIECE: u32 = 128;
/// Warps in a block of the `piece` and `merge` kernels.
pub const SPLIT_WARPS: u32 = 4;

/// Parameters of the three kernels.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SplitParams {
    /// The call.
    pub op: Params,
    /// `[tiles + 1]`: each tile's first piece, and the number of pieces. Without it, all tiles have equally many.
    pub first_pieces: Tensor<1>,
    /// `[pieces]`: each piece's tile, or one past the last if it is not in use.
    pub owners: Tensor<1>,
    /// `[pieces, strands, rows, channels]` in f32: each piece's own output.
    pub partials: Tensor<4>,
    /// `[pieces, strands, rows, 2]`: its softmax's maximum and sum.
    pub statistics: Tensor<4>,
    /// Tiles of queries.
    pub tiles: u32,
    /// The pieces that there is room for.
    pub pieces: u32,
    /// Tokens in a tile.
    pub tile_tokens: u32,
    /// Heads in a tile.
    pub tile_heads: u32,
    /// Strands in a token.
    pub strands: u32,
    /// In `merge`, 2^this lanes go down the pieces. It is at most 5.
    pub merge_levels: u32,
}

/// The calling warp's number in the grid.
fn warp_number() -> u32 {
    // The shuffle tells `ptxas` that all that follows from it is uniform.
    warp_shuffle_idx(block_idx() * SPLIT_WARPS + thread_idx() / 32, 0)
}

/// One strand of one tile.
struct Strand {
    job: Job,
    /// Of the tile's heads, those that exist.
    heads: u32,
    first_channel: u32,
}

impl SplitParams {
    fn strand(&self, tile: u32, strand: u32) -> Option<Strand> {
        let (p, tile_heads) = (&self.op, self.tile_heads.max(1));
        let (channel_parts, head_parts) =
            (p.value_dim.div_ceil(SPLIT_CHANNELS).max(1), p.group.div_ceil(tile_heads).max(1));
        let (part, first_channel) = (strand / channel_parts, strand % channel_parts * SPLIT_CHANNELS);
        let in_group = part % head_parts * tile_heads;
        let job = Job::of_tile(p, tile, self.tile_tokens, part / head_parts * p.group + in_group)?;
        Some(Strand { job, heads: tile_heads.min(p.group - in_group), first_channel })
    }

    /// The job of the head in a strand's `row`, its token in the tile, and whether it exists.
    fn row(&self, strand: &Strand, row: u32) -> (Job, u32, bool) {
        let (token, head) = (row / self.tile_heads.max(1), row % self.tile_heads.max(1));
        let job = Job { head: strand.job.head + head, ..strand.job };
        (job, token, head < strand.heads && token < self.tile_tokens && job.has_query(token))
    }

    fn pieces_of(&self, tile: u32) -> Range<u32> {
        if self.first_pieces.is_given() {
            return self.first_pieces.index([tile]) as u32..self.first_pieces.index([tile + 1]) as u32;
        }
        let each = self.pieces / self.tiles.max(1);
        tile * each..(tile + 1) * each
    }

    fn tile_of(&self, piece: u32) -> Option<u32> {
        let owner = || match self.first_pieces.is_given() {
            true => self.owners.index([piece]) as u32,
            false => piece / (self.pieces / self.tiles.max(1)).max(1),
        };
        (piece < self.pieces).then(owner).filter(|&tile| tile < self.tiles)
    }
}
