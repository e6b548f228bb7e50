//! Finding a sequence's tokens, in a batch of equal lengths or packed along one row.

use crate::AnyTensor;

/// The sequences of a batch.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Sequences {
    /// `cu_seqlens`, if they are packed. Kernels clamp what they read here, so that garbage causes no stray access.
    pub bounds: AnyTensor<1>,
    /// How many there are.
    pub count: u32,
    /// Tokens in one row of the batch.
    pub tokens: u32,
}

/// Consecutive tokens of one row of the batch.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub row: u32,
    pub start: u32,
    pub len: u32,
}

impl Sequences {
    /// The number of spans: the sequences, and then the padding after packed ones.
    pub fn spans(&self) -> u32 {
        self.count + u32::from(self.bounds.is_given())
    }

    /// Enough tiles of `size` tokens to cover every span, whatever the bounds hold.
    pub fn tiles(&self, size: u32) -> usize {
        if self.bounds.is_given() {
            (self.tokens / size) as usize + self.spans() as usize
        } else {
            self.tokens.div_ceil(size) as usize * self.count as usize
        }
    }

    fn start(&self, span: u32) -> u32 {
        if span > self.count { self.tokens } else { (self.bounds.index([span]).max(0) as u32).min(self.tokens) }
    }

    pub(crate) fn span(&self, span: u32) -> Span {
        if !self.bounds.is_given() {
            return Span { row: span, start: 0, len: self.tokens };
        }
        let start = self.start(span);
        Span { row: 0, start, len: self.start(span + 1).saturating_sub(start) }
    }

    /// The span that one of the [`tiles`](Self::tiles) belongs to, and its first token there, which may lie past the
    /// end.
    pub(crate) fn locate_tile(&self, tile: u32, size: u32) -> (u32, u32) {
        if !self.bounds.is_given() {
            let per_span = self.tokens.div_ceil(size).max(1);
            return (tile / per_span, tile % per_span * size);
        }
        let first_tile = |span| Self::first_tile(span, self.start(span), size);
        let span = self.last_span(|span| first_tile(span) <= tile);
        (span, tile.saturating_sub(first_tile(span)).saturating_mul(size))
    }

    /// The first of the tiles of a packed span that begins at `start`. Each span starts a new tile, which wastes at most one.
    pub(crate) fn first_tile(span: u32, start: u32, size: u32) -> u32 {
        start / size + span
    }

    /// The first of the tiles of span number `index`, packed or not.
    pub(crate) fn first_tile_of(&self, index: u32, span: Span, size: u32) -> u32 {
        if self.bounds.is_given() {
            Self::first_tile(index, span.start, size)
        } else {
            index * self.tokens.div_ceil(size)
        }
    }

    /// The packed span that holds `token`.
    pub(crate) fn locate_token(&self, token: u32) -> u32 {
        self.last_span(|span| self.start(span) <= token)
    }

    /// The last span for which `holds`, by binary search.
    fn last_span(&self, holds: impl Fn(u32) -> bool) -> u32 {
        let (mut low, mut high) = (0, self.count);
        while low < high {
            let middle = (low + high).div_ceil(2);
            if holds(middle) { low = middle } else { high = middle - 1 }
        }
        low
    }
}
