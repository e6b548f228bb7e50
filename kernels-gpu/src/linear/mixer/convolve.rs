//! A prefill's first pass: the convolution and the gates. A thread slides along the tokens of four channels.

use core::array::from_fn;

use super::{Convolution, MAX_TAPS, MIXER_TOKENS, MixerParams, convolved};
use crate::Block;
use crate::arch::{block_idx, kernel, prefetch_l2, store_global, thread_idx};
use crate::linear::Job;

/// Channels that a block takes.
pub const CONVOLVE_CHANNELS: u32 = 4 * Shared::THREADS;

/// Tokens that a thread has in flight.
const IN_FLIGHT: usize = 8;

kernel! {
    /// A block for each tile of tokens and each `CONVOLVE_CHANNELS`. An empty sequence has a tile too.
    pub static MIXER_CONVOLVE: General<(), MixerParams> = convolve;
}

struct Shared;

// SAFETY: it holds nothing.
unsafe impl Block for Shared {
    const THREADS: u32 = 128;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = 3;
}

fn convolve(_: &(), params: &MixerParams, _: &Shared) {
    let p = &params.rule;
    let parts = params.channels.div_ceil(CONVOLVE_CHANNELS);
    let part = block_idx() % parts;
    let (span, first) = p.sequences.locate_tile(block_idx() / parts, MIXER_TOKENS);
    let job = p.job(span, 0);
    // The rule reads nothing of padding.
    let Some(slot) = job.slot else { return };
    let end = job.span.len.min(first.saturating_add(MIXER_TOKENS));
    let convolution = Convolution::new(params, &job, slot);
    let channel = part * CONVOLVE_CHANNELS + 4 * thread_idx();
    if first < end {
        prefetch(params, &job, part * CONVOLVE_CHANNELS, [first, end]);
        slide(&convolution, channel, first, end);
        store_gates(params, &job, [first, end], [part, parts]);
    }
    // Only a sequence's first tile reaches back into the history, so that one may replace it.
    if first == 0 {
        (0..4).for_each(|i| convolution.keep_history(channel + i));
    }
}

/// Starts bringing the block's tile into L2. A thread has too few registers to keep memory busy with its own loads.
fn prefetch(params: &MixerParams, job: &Job, first_channel: u32, [first, end]: [u32; 2]) {
    let qkv = &params.qkv;
    let start = qkv.at([job.span.row, job.span.start + first, first_channel]);
    let bytes = (params.channels - first_channel).min(CONVOLVE_CHANNELS) * qkv.dtype.size() as u32;
    // Sixteen lanes take a row, with a line each.
    let offset = thread_idx() % 16 * 128;
    for row in (0..MIXER_TOKENS).step_by(Shared::THREADS as usize / 16).map(|row| row + thread_idx() / 16) {
        prefetch_l2(start + u64::from(row) * qkv.strides[1] + u64::from(offset), offset < bytes && first + row < end);
    }
}

/// Convolves the four channels from `channel` on, over these tokens.
fn slide(convolution: &Convolution, channel: u32, first: u32, end: u32) {
    let &Convolution { params: MixerParams { qkv, convolved: target, channels, has_aligned_fours, .. }, job, .. } =
        convolution;
    let taps = [0, 1, 2, 3].map(|i| convolution.fetch_taps(channel + i));
    let earlier = [0, 1, 2, 3].map(|i| convolution.fetch_before::<{ MAX_TAPS - 1 }>(channel + i, first));
    let taps = taps.map(|wait| wait());
    let mut windows: [[f32; MAX_TAPS]; 4] = earlier.map(|wait| wait()).map(|[a, b, c]| [0.0, a, b, c]);

    let count = *channels as i32 - channel as i32;
    for start in (first..end).step_by(IN_FLIGHT) {
        let index = [job.span.row, job.span.start + start, channel];
        let exists = |row: usize| start + (row as u32) < end;
        let source = |row: usize| (qkv.at(index) + row as u64 * qkv.strides[1], if exists(row) { count } else { 0 });
        let outputs = qkv.fetch_fours::<IN_FLIGHT>(*has_aligned_fours, source).all().map(|inputs| {
            windows = from_fn(|i| from_fn(|tap| if tap + 1 < MAX_TAPS { windows[i][tap + 1] } else { inputs[i] }));
            from_fn(|i| convolved(taps[i], windows[i]))
        });
        let pitch = (target.strides[1] / target.dtype.size() as u64) as u32;
        target.store_fours(target.at(index), IN_FLIGHT, |row| {
            (row as u32 * pitch, outputs[row], exists(row) && count > 0)
        });
    }
}

/// Writes the gates and the betas of these tokens, as one `part` of the `parts` that share them.
fn store_gates(params: &MixerParams, job: &Job, [first, end]: [u32; 2], [part, parts]: [u32; 2]) {
    let p = &params.rule;
    for entry in
        (part * Shared::THREADS + thread_idx()..(end - first) * p.heads).step_by((parts * Shared::THREADS) as usize)
    {
        let index = [job.span.row, job.span.start + first + entry / p.heads, entry % p.heads];
        let [gate, beta] = params.fetch_gates(index, true)();
        store_global(p.gate.at(index), gate, true);
        store_global(p.beta.at(index), beta, true);
    }
}
