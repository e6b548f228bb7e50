//! The cost model of the chunked kernels, which decides into how many segments a sequence is divided.
//!
//! More segments keep more multiprocessors busy, but every segment but the last is read twice. A small model of the
//! launches picks the best count. Its times are microseconds on an H100.

use ferrokern_kernels::linear::CHUNK;

use crate::sequences::Sequences;

/// The time that a block takes to start and to finish.
const BLOCK_TIME: f64 = 7.0;
/// The share of its time that a block needs if it has a multiprocessor to itself, where two would fit.
const UNSHARED_TIME: f64 = 0.55;
/// The bytes that memory moves in that unit of time, for each multiprocessor.
const BANDWIDTH: f64 = 22_000.0;

/// One launch over the chunks.
#[derive(Clone, Copy)]
pub struct Pass {
    /// Blocks that share one head's columns.
    pub parts: usize,
    /// Further blocks that share one head's transition.
    pub transition_parts: usize,
    pub resident_blocks: usize,
    /// A block's time for one chunk, if memory does not hold it up.
    pub chunk_time: f64,
    /// What a later launch must move for each token and head, if this one makes the outputs.
    pub later_bytes_per_token: usize,
}

/// The work of one call.
pub struct Load<'v> {
    pub sequences: Sequences<'v>,
    pub heads: usize,
    pub multiprocessors: usize,
    /// Whether the first segments can get their outputs beside the summaries.
    pub can_overlap: bool,
    pub summary: Pass,
    /// The scan's time for one boundary.
    pub scan_time: f64,
    /// The workspace of one boundary of one head.
    pub bytes_per_boundary: usize,
    /// The inputs of one token of one head.
    pub bytes_per_token: usize,
    /// What the decode kernel moves beside the launch of the outputs, in a mixed batch.
    pub bytes_beside: usize,
}

/// How a call's sequences are divided.
pub struct Split {
    pub segment_len: usize,
    /// The longest sequence that stays whole.
    pub longest_whole: usize,
    /// Whether the first segments get their outputs beside the summaries.
    pub has_early_outputs: bool,
    pub time: f64,
}

impl Load<'_> {
    /// The fastest split with this launch of the outputs.
    pub fn split(&self, output: &Pass) -> Split {
        let chunk = CHUNK as usize;
        let chunks = self.sequences.tokens.div_ceil(chunk);
        // This keeps the workspace below the size of the inputs.
        let shortest = self.bytes_per_boundary / self.bytes_per_token / chunk + 1;
        let side_by_side = output.resident_blocks / (self.rows() * self.heads * output.parts);
        let candidates = |is_early: bool| {
            let most = (chunks / shortest).min(side_by_side + usize::from(is_early));
            (2..=most).map(move |segments| (self.time(output, chunks, segments, is_early), segments, is_early))
        };
        let whole = (self.time(output, chunks, 1, false), 1, false);
        let splits = candidates(false).chain(candidates(true).filter(|_| self.can_overlap));
        let (time, segments, has_early_outputs) = splits.fold(whole, |best, it| if it.0 < best.0 { it } else { best });
        let segment_len = chunks.div_ceil(segments) * chunk;
        // Beside other packed sequences, one that is only a little longer than a segment finishes sooner whole.
        let slack = if self.sequences.count > self.rows() { segment_len / 2 } else { 0 };
        Split { segment_len, longest_whole: segment_len + slack, has_early_outputs, time }
    }

    /// The lengths of packed sequences are on the GPU, so the model plans for the worst: one that fills the row.
    fn rows(&self) -> usize {
        if self.sequences.is_packed() { 1 } else { self.sequences.count }
    }

    fn time(&self, output: &Pass, chunks: usize, segments: usize, has_early_outputs: bool) -> f64 {
        let per_segment = chunks.div_ceil(segments) as f64;
        let heads = self.rows() * self.heads;
        // Of q, k and v a summary reads two, and the outputs add a fourth.
        let input_bytes = per_segment * (heads * CHUNK as usize * self.bytes_per_token) as f64;
        let [summary_bytes, output_bytes] = [2.0, 4.0].map(|tensors| input_bytes * tensors / 3.0);
        let memory_time = |bytes: f64| bytes / (BANDWIDTH * self.multiprocessors as f64);
        let share =
            |pass: &Pass, blocks_per_head: usize| (heads * blocks_per_head) as f64 / pass.resident_blocks as f64;
        let time = |pass: &Pass, load: f64, least: f64| {
            let is_unshared = pass.resident_blocks > self.multiprocessors && load <= 0.5;
            let chunk_time = if is_unshared { UNSHARED_TIME * pass.chunk_time } else { pass.chunk_time };
            (load.ceil() * per_segment * chunk_time).max(least) + load.ceil() * BLOCK_TIME
        };

        let early = usize::from(has_early_outputs);
        let summarized = segments - 1 - early;
        let chained = segments.saturating_sub(2);
        let summary_blocks = summarized * self.summary.parts + chained * self.summary.transition_parts;
        let first_load = share(&self.summary, summary_blocks) + share(output, early * output.parts);
        let first_bytes = summarized as f64 * summary_bytes + early as f64 * output_bytes;
        let first_least = memory_time(first_bytes).max(early as f64 * per_segment * output.chunk_time);
        let last_load = share(output, (segments - early) * output.parts);
        let last_bytes = (segments - early) as f64 * output_bytes + self.bytes_beside as f64;
        time(&self.summary, first_load, first_least)
            + chained as f64 * self.scan_time
            + time(output, last_load, memory_time(last_bytes))
            + memory_time((heads * self.sequences.tokens * output.later_bytes_per_token) as f64)
    }
}
