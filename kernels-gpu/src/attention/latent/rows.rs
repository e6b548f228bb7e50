//! The softmax and the epilogue of a thread's two rows.

use super::LatentParams;
use crate::arch::{Half, lane_id};
use crate::attention::Params;
use crate::attention::epilogue::store_channels;
use crate::attention::job::{Job, mask};
use crate::attention::softmax::OnlineSoftmax;
use crate::tile::{Acc, Frag, Place};

/// The rows of the thread, in a warp that holds the 16 from `first` on.
pub fn own_rows(first: u32) -> [u32; 2] {
    Place::rows().map(|row| first + row)
}

pub fn logits<const KEYS: usize>(p: &Params, scores: &Acc<KEYS>) -> Acc<KEYS> {
    scores.map(|score, _| score * p.log2_scale)
}

/// Hides the keys that these `rows` do not see, in a tile from key `first` on.
pub fn masked<const KEYS: usize>(p: &Params, job: &Job, rows: [u32; 2], first: u32, logits: &Acc<KEYS>) -> Acc<KEYS> {
    let visible = rows.map(|row| job.visible(p, row));
    let sees = mask(&visible, first);
    logits.map(|logit, at| if sees(at) { logit } else { f32::NEG_INFINITY })
}

/// Takes in a tile, and gives its probabilities and the factors that rescale the earlier sums.
pub fn probabilities<T: Half, const KEYS: usize>(
    softmax: &mut OnlineSoftmax,
    logits: &Acc<KEYS>,
) -> (Frag<T, KEYS>, [f32; 2]) {
    let (probabilities, rescale) = softmax.update::<T, KEYS>(logits, [1.0; 2], |_, max| max);
    (probabilities.narrow(), rescale)
}

pub fn scaled<const N: usize>(sums: &Acc<N>, factors: [f32; 2]) -> Acc<N> {
    sums.map(|sum, at| sum * factors[at.half()])
}

/// Stores the statistics of these `rows` if they are `wanted`, and returns the factors that normalize their sums.
pub fn finish_softmax(p: &Params, job: &Job, rows: [u32; 2], softmax: &OnlineSoftmax, wanted: bool) -> [f32; 2] {
    let mut totals = softmax.totals();
    [0, 1].map(|half| {
        let normalizer = totals[half].finish(f32::NEG_INFINITY);
        job.store_statistics(p, rows[half], totals[half], 0.0, wanted & lane_id().is_multiple_of(4));
        normalizer
    })
}

/// Stores the channels of these `rows` from `start` on.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn store<const N: usize>(params: &LatentParams, job: impl Fn() -> Job, rows: [u32; 2], start: u32, out: &Acc<N>) {
    store_channels::<N, true>(&params.op, job, rows, start, out, false, params.has_aligned_fours);
}
