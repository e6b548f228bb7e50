//! The sequence split: a long sequence runs as segments side by side, so that a few heads fill the GPU.
//!
//! A segment maps the state at its start to `state · transition + contribution`. One launch summarizes every segment
//! but the last in this way, the scan chains the summaries into the state at each boundary, and then all segments run
//! at once.
//!
//! A first segment needs no summary, as its state is known. Where launches can overlap, it therefore gets its outputs early,
//! beside the summaries, and leaves its last state at its boundary. That makes room for one more segment.

use super::{Job, Params};
use crate::Tensor;
use crate::arch::load_global;

/// Where sequences are split, and the workspace for each boundary and head.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SequenceSplit {
    /// Tokens in a segment, the last of a sequence aside.
    pub segment_len: u32,
    /// Sequences up to this length stay whole. It is at least `segment_len`.
    pub longest_whole: u32,
    /// `[boundaries, H, K, V]`: the contribution of the segment before the boundary, and after the scan the state there.
    pub states: Tensor<4>,
    /// That segment's transition: `[boundaries, H, K, K]` if that is a matrix, and otherwise one factor for each head.
    pub transitions: Tensor<4>,
    /// `[boundaries, H, K, V]`: a copy of each split sequence's initial state, at its first boundary. Its last segment may
    /// overwrite the slot before the first has read it. It is given only with a pool and [`FirstSegments::Included`].
    pub saved: Tensor<4>,
    /// If another launch takes the short sequences, the numbers of the segments of the others, and then `NO_SEGMENT`.
    pub scheduled: Tensor<1>,
    /// What this launch does about the first segments of the sequences that are split.
    pub first_segments: FirstSegments,
}

/// See [`SequenceSplit::first_segments`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum FirstSegments {
    /// It takes them with the others.
    Included,
    /// It makes their outputs, and takes no others.
    Only,
    /// It leaves them to such a launch. Summaries run beside that one.
    Excluded,
}

/// Fills the end of [`SequenceSplit::scheduled`].
pub(super) const NO_SEGMENT: u32 = u32::MAX;

/// A segment of one head of one sequence.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    /// The head, with only this segment's tokens.
    pub job: Job,
    pub is_first: bool,
    /// Segments of the sequence after this one.
    pub later: u32,
    /// The number of the boundary at its end, if there is one. The boundary at its start is the one before.
    pub boundary: u32,
}

impl Segment {
    fn is_summarized(&self) -> bool {
        self.later > 0 && self.job.slot.is_some()
    }
}

impl SequenceSplit {
    /// How many boundaries the workspace must hold, whatever the lengths of packed sequences are.
    pub fn boundaries(p: &Params, segment_len: u32) -> usize {
        let rows = if p.sequences.bounds.is_given() { 1 } else { p.sequences.count as usize };
        rows * (p.sequences.tokens.saturating_sub(1) / segment_len) as usize
    }

    /// The segment at this `index` of a launch's grid, if there is one. Without `has_output` it ends at a boundary.
    pub(super) fn find(&self, p: &Params, has_output: bool, index: u32, head: u32) -> Option<Segment> {
        let segment = match (has_output, self.first_segments) {
            (true, FirstSegments::Only) => self.first_segment(p, index, head),
            (true, _) => self.segment(p, index, head),
            (false, _) => self.segment_before(p, index, head),
        }?;
        let is_done = self.first_segments == FirstSegments::Excluded && segment.is_first && segment.is_summarized();
        (!is_done).then_some(segment)
    }

    /// Whether a launch runs beside the one before.
    pub fn is_beside_first_segments(&self, has_output: bool) -> bool {
        !has_output && self.first_segments == FirstSegments::Excluded
    }

    /// The segment at this `index` of the scheduled ones, or else of all the [`tiles`](crate::Sequences::tiles) of
    /// `segment_len`, if it exists.
    fn segment(&self, p: &Params, index: u32, head: u32) -> Option<Segment> {
        let listed = load_global(self.scheduled.at([index]), self.scheduled.is_given());
        let tile = Some(if self.scheduled.is_given() { listed } else { index }).filter(|&tile| tile != NO_SEGMENT)?;
        let (span, first) = p.sequences.locate_tile(tile, self.segment_len);
        self.segment_from(p, span, first, head, tile.wrapping_sub(span))
    }

    /// The first segment of a sequence that is split, if there is one at this `index`. That counts the sequences or the
    /// boundaries, whichever are fewer.
    pub(super) fn first_segment(&self, p: &Params, index: u32, head: u32) -> Option<Segment> {
        let per_row = (p.sequences.tokens - 1) / self.segment_len;
        let is_packed = p.sequences.bounds.is_given();
        if is_packed && per_row < p.sequences.count {
            return self.segment_before(p, index, head).filter(|segment| segment.is_first);
        }
        let boundary = if is_packed { p.sequences.span(index).start / self.segment_len } else { index * per_row };
        self.segment_from(p, index, 0, head, boundary).filter(Segment::is_summarized)
    }

    /// The segment that ends at this `boundary`, if there is such a boundary.
    fn segment_before(&self, p: &Params, boundary: u32, head: u32) -> Option<Segment> {
        let (span, first_boundary) = if p.sequences.bounds.is_given() {
            let span = p.sequences.locate_token((boundary + 1) * self.segment_len - 1);
            (span, p.sequences.span(span).start / self.segment_len)
        } else {
            let per_span = (p.sequences.tokens - 1) / self.segment_len;
            (boundary / per_span, boundary - boundary % per_span)
        };
        let first = boundary.checked_sub(first_boundary)? * self.segment_len;
        self.segment_from(p, span, first, head, boundary).filter(Segment::is_summarized)
    }

    fn segment_from(&self, p: &Params, span: u32, first: u32, head: u32, boundary: u32) -> Option<Segment> {
        let mut job = p.job(span, head);
        let is_first = first == 0;
        if job.span.len <= self.longest_whole {
            return is_first.then_some(Segment { job, is_first, later: 0, boundary });
        }
        let rest = job.span.len.checked_sub(first).filter(|&rest| rest > 0)?;
        // Only garbage in `cu_seqlens` numbers a segment otherwise, and the workspace has no such boundary.
        if p.sequences.bounds.is_given() && boundary != (job.span.start + first) / self.segment_len {
            return None;
        }
        job.span.start += first;
        job.span.len = rest.min(self.segment_len);
        Some(Segment { job, is_first, later: (rest - 1) / self.segment_len, boundary })
    }
}
