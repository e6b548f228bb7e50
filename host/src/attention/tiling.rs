//! Chooses how a launch packs the queries into tiles.

use std::ops::RangeInclusive;

use ferrokern_kernels::attention::Tiling;

use super::call::Call;
use crate::Result;
use crate::planner::count_tiles;

/// A launch takes the sequences whose numbers of queries lie in such a range.
pub type Lengths = RangeInclusive<u32>;

pub const ALL_LENGTHS: Lengths = 0..=u32::MAX;

/// What the keys and values of the heads that run side by side may take of L2.
const L2_BYTES: usize = 16 << 20;
/// The rows of a prefill's tile that work or idle together: those of a warpgroup, or of two warps.
const ROW_GRANULE: usize = 64;

impl Call<'_> {
    /// Tiles of so many `tokens` and `heads`.
    pub fn tiling(&self, tokens: usize, heads: usize, lengths: Lengths) -> Result<Tiling> {
        let queries = self.queries.param();
        let tiles =
            if *lengths.end() as usize <= tokens { queries.spans() as usize } else { queries.tiles(tokens as u32) };
        let per_kv_head = self.group.div_ceil(heads);
        Ok(Tiling {
            tokens: tokens as u32,
            heads: heads as u32,
            heads_inverse: (1u32 << 16).div_ceil(heads as u32),
            head_groups: (self.kv_heads() * per_kv_head) as u32,
            tiles: count_tiles(&[tiles])?,
            fewest_queries: *lengths.start(),
            most_queries: *lengths.end(),
            swizzled_groups: (self.swizzled_kv_heads() * per_kv_head) as u32,
        })
    }

    /// The tiles of up to `rows` rows that leave a prefill the least work.
    pub fn prefill_tiling(&self, rows: usize, lengths: Lengths) -> Result<Tiling> {
        let queries = self.mean_queries();
        let work = |&heads: &usize| {
            let tokens = rows / heads;
            // The fewer tokens a tile has, the less of it lies above the causal diagonal.
            let keys = self.most_visible_keys() + if self.op.causal { tokens } else { 1 };
            (self.group.div_ceil(heads) * queries.div_ceil(tokens)).saturating_mul(keys)
        };
        let heads = (1..=self.group.min(ROW_GRANULE)).min_by_key(work).unwrap_or(1);
        let mut tokens = rows / heads;
        if !self.queries.is_packed() || self.queries.count == 1 {
            // As many tiles, but of one size.
            let even_rows = queries.div_ceil(queries.div_ceil(tokens)) * heads;
            tokens = tokens.min(even_rows.next_multiple_of(ROW_GRANULE) / heads);
        }
        self.tiling(tokens.min(self.queries.tokens), heads, lengths)
    }

    /// A sequence's queries, on average.
    pub fn mean_queries(&self) -> usize {
        self.queries.tokens.div_ceil(if self.queries.is_packed() { self.queries.count.max(1) } else { 1 })
    }

    /// The most keys that one query may see.
    pub fn most_visible_keys(&self) -> usize {
        self.keys.tokens.min(self.op.window.unwrap_or(usize::MAX))
    }

    /// How many key heads a prefill's blocks take side by side, so that their keys and values stay in L2.
    fn swizzled_kv_heads(&self) -> usize {
        let kv_heads = self.op.q.shape[0] * self.kv_heads();
        let key_bytes = self.key_dim + self.value_dim * if self.op.scales.is_some() { 1 } else { 2 };
        let fitting = (L2_BYTES / (self.keys.tokens * key_bytes).max(1)).max(1);
        // The groups are of equal size, since a small last one would start its longest tiles too late.
        kv_heads.div_ceil(kv_heads.div_ceil(fitting))
    }
}
