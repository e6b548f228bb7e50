//! Which queries a block or a warp takes, which keys they see, and where those lie.

use core::ops::Range;

use super::Params;
use super::splits::Split;
use crate::AnyTensor;
use crate::arch::load_global;
use crate::sequences::Span;
use crate::tile::{Limit, Place, Stash, Words, grouped_tile};

/// How a launch packs queries into the rows of its tiles: token by token, and within a token by head. Grouped-query
/// heads then share their loads of keys, and a few queries fill a tile.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Tiling {
    /// Tokens in a tile.
    pub tokens: u32,
    /// Heads in a tile, all of one key head.
    pub heads: u32,
    /// 2¹⁶ / `heads`, rounded up.
    pub heads_inverse: u32,
    /// How many such groups of heads a token has.
    pub head_groups: u32,
    /// Tiles of tokens. With packed queries, some are empty.
    pub tiles: u32,
    /// The launch takes the sequences with at least this many queries.
    pub fewest_queries: u32,
    /// And with at most this many. If a tile holds them, each sequence has one tile.
    pub most_queries: u32,
    /// The L2 swizzle: blocks take the tiles of this many head groups side by side, so their keys should fit in L2.
    pub swizzled_groups: u32,
}

impl Tiling {
    /// The rows of a tile that are in use.
    pub fn rows(&self) -> u32 {
        self.tokens * self.heads
    }

    /// The token of a row below 256.
    fn token_of(&self, row: u32) -> u32 {
        (row * self.heads_inverse) >> 16
    }
}

/// One head group of a tile of queries, and their sequence's keys.
#[derive(Clone, Copy)]
pub struct Job {
    pub sequence: u32,
    pub first_head: u32,
    pub kv_head: u32,
    pub queries: Span,
    pub first_query: u32,
    pub keys: Span,
    pub first_key: u32,
    /// Its place among the partial results, or [`WHOLE`] if it has all its keys.
    pub partial: u32,
}

pub const WHOLE: u32 = u32::MAX;

pub type StashedJob = Stash<Job, 12>;

impl Words<12> for Job {
    fn to_words(self) -> [u32; 12] {
        let Self { sequence, first_head, kv_head, queries: q, first_query, keys: k, first_key, partial } = self;
        [sequence, kv_head, k.row, k.start, k.len, first_key, q.len, first_query, q.row, q.start, first_head, partial]
    }

    fn from_words(words: [u32; 12]) -> Self {
        let [
            sequence,
            kv_head,
            k_row,
            k_start,
            k_len,
            first_key,
            q_len,
            first_query,
            q_row,
            q_start,
            first_head,
            partial,
        ] = words;
        let queries = Span { row: q_row, start: q_start, len: q_len };
        let keys = Span { row: k_row, start: k_start, len: k_len };
        Self { sequence, first_head, kv_head, queries, first_query, keys, first_key, partial }
    }
}

/// One row of a job.
#[derive(Clone, Copy)]
pub struct Query {
    /// Its index in q, out and `q_scale`. If it does not exist, that of the nearest one which does.
    pub at: [u32; 3],
    pub exists: bool,
}

impl Params {
    /// A sequence's keys, and the first of them that is not hidden. The padding after packed sequences has none.
    pub(super) fn keys_of(&self, sequence: u32) -> (Span, u32) {
        if sequence >= self.queries.count {
            return (Span { row: 0, start: 0, len: 0 }, 0);
        }
        let length = |lengths: &AnyTensor<1>| lengths.is_given().then(|| lengths.index([sequence]).max(0) as u32);
        let mut keys = self.keys.span(sequence);
        keys.len = keys.len.min(length(&self.kv_lens).unwrap_or(u32::MAX));
        (keys, length(&self.kv_starts).unwrap_or(0).min(keys.len))
    }
}

impl Job {
    /// A prefill's job `number`, of those of all head groups and of the `splits` in use, if it holds any query. Under a
    /// causal mask later tiles are the longer ones, so they go first.
    pub fn find(p: &Params, number: u32, splits: u32) -> Option<(Self, Split)> {
        let head_groups = p.tiling.head_groups.max(1);
        if number >= splits * head_groups {
            return None;
        }
        let rows = if p.queries.bounds.is_given() { 1 } else { p.queries.count.max(1) };
        let per_row = splits / rows;
        let (line, from_end) = grouped_tile(number, [rows * head_groups, per_row], p.tiling.swizzled_groups);
        Self::of_split(p, (line / head_groups + 1) * per_row - 1 - from_end, line % head_groups)
    }

    /// One head group of a split that is in use, if it holds any query.
    pub fn of_split(p: &Params, split: u32, head_group: u32) -> Option<(Self, Split)> {
        let owner = p.splits.owner(split);
        let job = Self::of_tile(p, owner.tile, head_group)?;
        let partial = if owner.count > 1 { split * p.tiling.head_groups + head_group } else { WHOLE };
        Some((Self { partial, ..job }, Split { index: split - owner.first, count: owner.count }))
    }

    /// One head group of a tile, if it holds any query that the launch takes.
    pub fn of_tile(p: &Params, tile: u32, head_group: u32) -> Option<Self> {
        let Tiling { tokens, heads, fewest_queries, most_queries, .. } = p.tiling;
        let (sequence, first_query) =
            if most_queries <= tokens { (tile, 0) } else { p.queries.locate_tile(tile, tokens) };
        let queries = p.queries.span(sequence);
        if first_query >= queries.len || queries.len < fewest_queries || queries.len > most_queries {
            return None;
        }
        let (keys, first_key) = p.keys_of(sequence);
        let per_kv_head = p.group.div_ceil(heads.max(1)).max(1);
        let kv_head = head_group / per_kv_head;
        let first_head = kv_head * p.group + head_group % per_kv_head * heads;
        Some(Self { sequence, first_head, kv_head, queries, first_query, keys, first_key, partial: WHOLE })
    }

    fn last_token(&self, p: &Params) -> u32 {
        p.tiling.tokens.min(self.queries.len - self.first_query) - 1
    }

    /// Whether any query lies in the rows from this one on.
    pub fn reaches(&self, p: &Params, row: u32) -> bool {
        p.tiling.token_of(row) <= self.last_token(p)
    }

    pub fn query(&self, p: &Params, row: u32) -> Query {
        let token = p.tiling.token_of(row);
        let head = self.first_head + row - token * p.tiling.heads;
        let last_token = self.last_token(p);
        let last_head = (self.kv_head + 1) * p.group - 1;
        Query {
            at: [self.queries.row, self.queries.start + self.first_query + token.min(last_token), head.min(last_head)],
            exists: (token <= last_token) & (head <= last_head),
        }
    }

    /// Starts reading the number of a key's page, if the keys are paged and it is `wanted`.
    pub fn page_of(&self, p: &Params, key: u32, wanted: bool) -> u32 {
        // Of an i64, the low half holds every valid number.
        let entry = || p.block_table.at([self.sequence, key / p.page_size]);
        if p.block_table.is_given() { load_global(entry(), wanted) } else { 0 }
    }

    /// The index of a key in k, v and their scales.
    pub fn key_at(&self, p: &Params, key: u32, page: u32) -> [u32; 3] {
        match p.block_table.is_given() {
            true => self.paged_at(p, page, key % p.page_size),
            false => self.dense_at(key),
        }
    }

    /// The same without pages.
    pub fn dense_at(&self, key: u32) -> [u32; 3] {
        [self.keys.row, self.keys.start + key, self.kv_head]
    }

    /// The index of a page's `row` in k, v and their scales. A bad page number gives some other page.
    pub fn paged_at(&self, p: &Params, page: u32, row: u32) -> [u32; 3] {
        [page.min(p.pages.saturating_sub(1)), row, self.kv_head]
    }

    /// The keys that the query in `row` sees. Both ends rise with the row.
    pub fn visible(&self, p: &Params, row: u32) -> Range<u32> {
        if !p.causal {
            return self.first_key..self.keys.len;
        }
        let token = p.tiling.token_of(row).min(p.tiling.tokens - 1);
        let later_queries = self.queries.len.saturating_sub(self.first_query + token + 1);
        let end = self.keys.len.saturating_sub(later_queries);
        self.first_key.max(end.saturating_sub(p.window))..end
    }

    /// The keys that any of its queries sees.
    pub fn visible_to_any(&self, p: &Params) -> Range<u32> {
        self.visible(p, 0).start..self.visible(p, p.tiling.rows() - 1).end
    }
}

/// Where the `visible` keys of a thread's two rows start and where they end, in a register tile whose first key is
/// `first`.
pub fn limits(visible: &[Range<u32>; 2], first: u32) -> [[Limit; 2]; 2] {
    let from_first = |key: u32| Place::limit(key as i32 - first as i32);
    [[0, 1].map(|half| from_first(visible[half].start)), [0, 1].map(|half| from_first(visible[half].end))]
}

/// Tells which scores count, in a register tile whose first key is `first`.
pub fn mask(visible: &[Range<u32>; 2], first: u32) -> impl Fn(Place) -> bool {
    let [starts, ends] = limits(visible, first);
    move |at| !at.is_before(starts[at.half()]) && at.is_before(ends[at.half()])
}
