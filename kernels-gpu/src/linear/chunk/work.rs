//! Which segment of which sequence a block takes, and which of its columns.

use super::{CHUNK, ChunkedParams};
use crate::arch::{block_idx, thread_idx, wait_unless, warp_vote_all};
use crate::linear::sequence_split::Segment;
use crate::linear::{Job, Params};
use crate::sequences::Span;
use crate::tile::{Stash, Words};

/// What a block does.
#[derive(Clone, Copy)]
pub(in crate::linear) struct Work {
    pub segment: Segment,
    pub first_column: u32,
    /// Whether its columns are those of the transition: a state that starts as the identity, with no values.
    pub is_transition: bool,
}

const WORK_WORDS: usize = 11;

/// The first token of each chunk of a segment of so many `tokens`.
pub(in crate::linear) fn chunks(tokens: u32) -> impl Iterator<Item = u32> {
    (0..tokens.div_ceil(CHUNK)).map(|chunk| chunk * CHUNK)
}

/// A block's [`Work`], for the kernels that have no registers to keep it in.
pub(in crate::linear) type StashedWork = Stash<Work, WORK_WORDS>;

impl Words<WORK_WORDS> for Work {
    fn to_words(self) -> [u32; WORK_WORDS] {
        let Segment { job: Job { sequence, span, head, slot }, is_first, later, boundary } = self.segment;
        let [is_transition, is_first] = [self.is_transition, is_first].map(u32::from);
        let slot = slot.unwrap_or(u32::MAX);
        let Span { row, start, len } = span;
        [row, start, len, head, self.first_column, is_transition, slot, is_first, later, boundary, sequence]
    }

    fn from_words(words: [u32; WORK_WORDS]) -> Self {
        let [row, start, len, head, first_column, is_transition, slot, is_first, later, boundary, sequence] = words;
        let job = Job { sequence, span: Span { row, start, len }, head, slot: (slot != u32::MAX).then_some(slot) };
        let segment = Segment { job, is_first: is_first != 0, later, boundary };
        Self { segment, first_column, is_transition: is_transition != 0 }
    }
}

impl Work {
    /// As [`find`](Self::find), through votes that tell `ptxas` that the control flow is uniform. Padding has no work, once
    /// the first so many `threads` have zeroed its outputs.
    pub fn start<const COLUMNS: usize>(
        params: &ChunkedParams,
        transitions_apart: bool,
        has_output: bool,
        threads: u32,
    ) -> Option<Self> {
        let found = Self::find::<COLUMNS>(params, transitions_apart, has_output);
        if warp_vote_all(found.is_none()) {
            return None;
        }
        let work = found.unwrap_or(Self::from_words([0; WORK_WORDS]));
        if warp_vote_all(work.segment.job.slot.is_none()) {
            if thread_idx() < threads {
                work.clear_output::<COLUMNS>(&params.op, threads);
            }
            return None;
        }
        Some(work)
    }

    /// The work of this block, which takes `COLUMNS` columns of the state, if it has any. Without `has_output` the launch
    /// summarizes the segments that end at a boundary. With `transitions_apart`, more blocks then find their transitions.
    /// This is also the kernel's grid dependency wait.
    pub fn find<const COLUMNS: usize>(
        ChunkedParams { op: p, split }: &ChunkedParams,
        transitions_apart: bool,
        has_output: bool,
    ) -> Option<Self> {
        if !wait_unless(split.is_beside_first_segments(has_output)) {
            return None;
        }
        let value_parts = p.value_dim.div_ceil(COLUMNS as u32);
        let has_transitions = transitions_apart && !has_output;
        let parts = value_parts + if has_transitions { p.key_dim.div_ceil(COLUMNS as u32) } else { 0 };
        let (index, part) = (block_idx() / parts, block_idx() % parts);
        let (index, head) = (index / p.heads, index % p.heads);
        let is_transition = has_transitions && part >= value_parts;
        let segment = split.find(p, has_output, index, head)?;
        let first_column = if is_transition { part - value_parts } else { part } * COLUMNS as u32;
        // The first segment starts from a known state, and so needs no transition.
        (!(is_transition && segment.is_first)).then_some(Self { segment, first_column, is_transition })
    }

    /// Zeroes the outputs of padding, with the block's first so many `threads`.
    pub fn clear_output<const COLUMNS: usize>(&self, p: &Params, threads: u32) {
        let (first_token, column) = (thread_idx() / COLUMNS as u32, thread_idx() % COLUMNS as u32);
        self.segment.job.clear_output(p, self.first_column + column, first_token, threads as usize / COLUMNS);
    }
}
