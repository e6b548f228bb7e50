//! Softmax attention of one head, on values that their scales have already multiplied.

use std::ops::Range;

use ndarray::{Array1, Array2, ArrayView2, ArrayViewMut1, Axis, aview_mut1, s};

/// Queries whose scores exist at one time.
pub const QUERY_BLOCK: usize = 64;

/// Which keys a query sees, and how sharply.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// Multiplies the scores.
    pub softmax_scale: f64,
    /// Whether a query sees only the keys up to its own position, counted from the end.
    pub causal: bool,
    /// The most keys that a causal query sees.
    pub window: usize,
    /// Replaces each scaled score s by `softcap · tanh(s / softcap)`.
    pub softcap: Option<f64>,
}

impl Attention {
    /// The keys that `query` sees, in a sequence of so many `queries` and `keys`.
    pub fn visible(&self, query: usize, queries: usize, keys: usize) -> Range<usize> {
        let end = (query + 1 + keys).saturating_sub(queries);
        if self.causal { end.saturating_sub(self.window)..end } else { 0..keys }
    }

    /// Starts on q, `[rows, D]`. Each row has the keys that it sees in `visible`, whose bounds never fall.
    pub fn start(&self, q: Array2<f64>, visible: Vec<Range<usize>>, value_dim: usize) -> OnlineSoftmax {
        OnlineSoftmax {
            max: Array1::from_elem(q.nrows(), f64::NEG_INFINITY),
            sum: Array1::zeros(q.nrows()),
            out: Array2::zeros((q.nrows(), value_dim)),
            q: q * self.softmax_scale,
            visible,
            softcap: self.softcap,
        }
    }
}

/// Some queries' attention to the keys that were added so far.
#[derive(Debug)]
pub struct OnlineSoftmax {
    q: Array2<f64>,
    visible: Vec<Range<usize>>,
    softcap: Option<f64>,
    /// Each row's largest score.
    max: Array1<f64>,
    /// `Σ exp(score − max)`.
    sum: Array1<f64>,
    /// `Σ exp(score − max) · v`.
    out: Array2<f64>,
}

impl OnlineSoftmax {
    /// Adds the keys from number `first` on: k `[keys, D]` and v `[keys, Dv]`.
    pub fn add(&mut self, first: usize, k: ArrayView2<f64>, v: ArrayView2<f64>) {
        let index = |key: usize| key.saturating_sub(first).min(k.nrows());
        for start in (0..self.q.nrows()).step_by(QUERY_BLOCK) {
            let rows = start..self.q.nrows().min(start + QUERY_BLOCK);
            let seen = index(self.visible[rows.start].start)..index(self.visible[rows.end - 1].end);
            let mut scores = self.q.slice(s![rows.clone(), ..]).dot(&k.slice(s![seen.clone(), ..]).t());
            for (row, mut scores) in rows.clone().zip(scores.outer_iter_mut()) {
                let own = index(self.visible[row].start) - seen.start..index(self.visible[row].end) - seen.start;
                scores.slice_mut(s![..own.start]).fill(0.0);
                scores.slice_mut(s![own.end..]).fill(0.0);
                if own.is_empty() {
                    continue;
                }
                let mut scores = scores.slice_mut(s![own]);
                if let Some(cap) = self.softcap {
                    scores.mapv_inplace(|score| cap * (score / cap).tanh());
                }
                self.weigh(row, scores);
            }
            self.out.slice_mut(s![rows, ..]).scaled_add(1.0, &scores.dot(&v.slice(s![seen, ..])));
        }
    }

    /// Adds one more logit to a row, whose value is zero.
    pub fn add_sink(&mut self, row: usize, logit: f64) {
        if logit != f64::NEG_INFINITY {
            self.weigh(row, aview_mut1(&mut [logit]));
        }
    }

    /// Turns a row's new `scores` into weights, and rescales its earlier sums to go with them.
    fn weigh(&mut self, row: usize, mut scores: ArrayViewMut1<f64>) {
        let max = scores.fold(self.max[row], |max, &score| max.max(score));
        let rescale = (self.max[row] - max).exp();
        scores.mapv_inplace(|score| (score - max).exp());
        self.max[row] = max;
        self.sum[row] = self.sum[row] * rescale + scores.sum();
        self.out.row_mut(row).mapv_inplace(|out| out * rescale);
    }

    /// out, `[rows, Dv]`, and lse, `[rows]`. A row that saw no key gives zeros and −inf.
    pub fn finish(self) -> (Array2<f64>, Array1<f64>) {
        let divisor = self.sum.mapv(|sum| if sum == 0.0 { 1.0 } else { sum });
        (self.out / divisor.insert_axis(Axis(1)), self.max + self.sum.ln())
    }
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::*;

    #[test]
    fn equal_scores_average_the_window() {
        let attention = Attention { softmax_scale: 1.0, causal: true, window: 2, softcap: None };
        let visible = (0..4).map(|query| attention.visible(query, 4, 3)).collect();
        let mut softmax = attention.start(Array2::zeros((4, 1)), visible, 1);
        softmax.add(0, Array2::ones((3, 1)).view(), array![[2.0], [4.0], [8.0]].view());
        let (out, lse) = softmax.finish();
        assert_eq!(out, array![[0.0], [2.0], [3.0], [6.0]]);
        assert_eq!(lse, array![f64::NEG_INFINITY, 0.0, 2f64.ln(), 2f64.ln()]);
    }

    #[test]
    fn a_sink_shares_the_softmax_and_is_not_capped() {
        let attention = Attention { softmax_scale: 1.0, causal: false, window: 1, softcap: Some(2f64.ln()) };
        let mut softmax = attention.start(array![[1.0], [1.0]], vec![0..0, 0..1], 1);
        softmax.add(0, array![[100.0]].view(), array![[8.0]].view());
        (0..2).for_each(|row| softmax.add_sink(row, 6f64.ln()));
        let (out, lse) = softmax.finish();
        assert!(out[[0, 0]] == 0.0 && (lse[0] - 6f64.ln()).abs() < 1e-14);
        assert!((out[[1, 0]] - 2.0).abs() < 1e-14 && (lse[1] - 8f64.ln()).abs() < 1e-14);
    }

    #[test]
    fn a_later_and_larger_score_rescales_the_earlier_keys() {
        let attention = Attention { softmax_scale: 3f64.ln(), causal: false, window: 1, softcap: None };
        let mut softmax = attention.start(array![[1.0]], vec![attention.visible(0, 1, 2)], 1);
        softmax.add(0, array![[0.0]].view(), array![[8.0]].view());
        softmax.add(1, array![[1.0]].view(), array![[4.0]].view());
        let (out, lse) = softmax.finish();
        assert!((out[[0, 0]] - 5.0).abs() < 1e-14 && (lse[0] - 4f64.ln()).abs() < 1e-14);
    }
}
