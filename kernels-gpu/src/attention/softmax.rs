//! The online softmax, in base 2: each row keeps a running maximum and sum, and its earlier sums are rescaled when the
//! maximum rises. The probabilities are not normalized until the end.

use crate::arch::{Half, exp2, fma, inverse_power_of_two, log2, recip};
use crate::tile::{Acc, Place, lanes_sum};

/// Probabilities go up to 2^this, so that small ones stay within f16's normal range.
const LARGEST_EXPONENT: f32 = 15.0;
/// How far below that the largest probability starts, so that a row's logits may rise before it needs a rescale.
pub const HEADROOM: f32 = 5.0;

/// How large the probabilities of one type are.
pub struct ProbabilityRange {
    /// After a rescale, the largest is 2^this.
    exponent: f32,
    /// Those of a thread's row of a tile must sum to less.
    pub limit: f32,
}

pub const fn probability_range<T: Half>() -> ProbabilityRange {
    match T::IS_F16 {
        true => ProbabilityRange { exponent: LARGEST_EXPONENT - HEADROOM, limit: 65504.0 },
        // Values in bf16 span all of f32's range. Small probabilities keep the sum of the largest ones within it.
        false => ProbabilityRange { exponent: -14.0, limit: 1.0 / 128.0 },
    }
}

/// The running maximum and sum of one row.
#[derive(Clone, Copy)]
pub struct RowStatistics {
    /// What is subtracted from every logit: the largest so far, or a little less.
    pub max: f32,
    /// This thread's share of Σ 2^(logit − max).
    pub sum: f32,
}

impl RowStatistics {
    /// A finite floor rather than −∞ keeps a row that has seen no key free of ∞ − ∞.
    pub const EMPTY: Self = Self { max: f32::MIN, sum: 0.0 };

    /// Moves to a new maximum, and returns the factor that rescales the row's earlier sums.
    pub fn raise(&mut self, max: f32) -> f32 {
        let rescale = exp2(self.max - max);
        *self = Self { max, sum: self.sum * rescale };
        rescale
    }

    /// Takes in the logit of a `sink`, or −∞, and returns the factor that normalizes the row's sums: 0 if it saw nothing.
    /// `sum` must be the whole row's.
    pub fn finish(&mut self, sink: f32) -> f32 {
        let rescale = self.raise(self.max.max(sink));
        self.sum += exp2(sink - self.max);
        if self.sum == 0.0 { 0.0 } else { rescale * recip(self.sum) }
    }

    /// The row's log-sum-exp in base 2, or −∞ if it saw nothing.
    pub fn log2_sum(self) -> f32 {
        self.max + log2(self.sum)
    }
}

/// The online softmax of a thread's two rows of a register tile, whose probabilities go to the tensor cores in 16 bits.
#[derive(Clone, Copy)]
pub struct OnlineSoftmax {
    rows: [RowStatistics; 2],
    /// What a sum of probabilities times codes must be multiplied by.
    units: [f32; 2],
}

/// A tile's probabilities, and the factors that rescale each row's earlier sums.
pub type Probabilities<const N: usize> = (Acc<N>, [f32; 2]);

impl OnlineSoftmax {
    /// `is_scaled` says that each value has a scale of its own.
    pub fn new(is_scaled: bool) -> Self {
        Self { rows: [RowStatistics::EMPTY; 2], units: [if is_scaled { 0.0 } else { 1.0 }; 2] }
    }

    /// Takes in the logits `scores · factors`, for values that share a scale. Each factor is 1, or keeps the logits small.
    /// `snap` may move a row's new maximum a little.
    pub fn update<T: Half, const N: usize>(
        &mut self,
        scores: &Acc<N>,
        factors: [f32; 2],
        snap: impl Fn(usize, f32) -> f32,
    ) -> Probabilities<N> {
        let maxima = scores.row_maxima([f32::MIN; 2]);
        let rescale = [0, 1].map(|half| {
            let largest = maxima[half] * factors[half];
            // A large logit has no digits left to hold the small offset.
            let offset = if largest.abs() > 1e6 { largest } else { largest - probability_range::<T>().exponent };
            let row = &mut self.rows[half];
            row.raise(snap(half, offset).max(row.max))
        });
        let probabilities = scores.map(|score, at| exp2(fma(score, factors[at.half()], -self.rows[at.half()].max)));
        probabilities.for_each(|probability, at| self.rows[at.half()].sum += probability);
        (probabilities, rescale)
    }

    /// Takes in `logits`, and folds each value's own scale into its probability. The units follow the largest such
    /// product so far, and leave it `headroom` powers of two to grow by.
    pub fn update_scaled<const N: usize>(
        &mut self,
        logits: &Acc<N>,
        headroom: f32,
        v_scale: impl Fn(Place) -> f32,
    ) -> Probabilities<N> {
        let maxima = logits.row_maxima(self.rows.map(|row| row.max));
        let earlier = [0, 1].map(|half| self.units[half] * self.rows[half].raise(maxima[half]));
        let probabilities = logits.map(|logit, at| exp2(logit - maxima[at.half()]));
        probabilities.for_each(|probability, at| self.rows[at.half()].sum += probability);

        let scaled = probabilities.map(|probability, at| probability * v_scale(at));
        let largest = scaled.map(|x, _| x.abs()).row_maxima([0.0; 2]);
        let target = (1 << (LARGEST_EXPONENT - headroom) as u32) as f32;
        let needed = largest.map(|largest| (largest / target).max(f32::MIN_POSITIVE));
        let units = [0, 1].map(|half| earlier[half].max(needed[half]));
        let inverses = units.map(recip);
        self.units = units;
        // The reciprocal is inexact, and a factor that should be 1 would drift over many tiles.
        let rescale =
            [0, 1].map(|half| if earlier[half] == units[half] { 1.0 } else { earlier[half] * inverses[half] });
        (scaled.map(|x, at| x * inverses[at.half()]), rescale)
    }

    /// What is added to each row's logits.
    pub fn offsets(&self) -> [f32; 2] {
        self.rows.map(|row| -row.max)
    }

    /// Folds each value's own scale into probabilities that were made under a skipped rescale, in the units so far.
    pub fn fold_scales<const N: usize>(&self, probabilities: &Acc<N>, v_scale: impl Fn(Place) -> f32) -> Acc<N> {
        let inverses = self.units.map(recip);
        probabilities.map(|probability, at| probability * v_scale(at) * inverses[at.half()])
    }

    /// Adds the sums of probabilities that were made under a skipped rescale.
    pub fn add_sums(&mut self, sums: [f32; 2]) {
        (0..2).for_each(|half| self.rows[half].sum += sums[half]);
    }

    /// Whether the sums are in this unit, where both rows share one.
    pub fn has_unit(&self, unit: f32) -> bool {
        self.units[0] == unit
    }

    /// Moves both rows to a `unit`, which is a power of two, and returns the factor that rescales their earlier sums.
    pub fn change_unit(&mut self, unit: f32) -> f32 {
        let rescale = self.units[0] * inverse_power_of_two(unit);
        self.units = [unit; 2];
        rescale
    }

    /// Gives a row's statistics for the accumulator flush to store, and starts its sum anew.
    pub fn flush_row(&mut self, half: usize) -> [f32; 4] {
        let row = &mut self.rows[half];
        [row.max, core::mem::take(&mut row.sum), self.units[half], 0.0]
    }

    /// Adds such statistics back, and returns the factor that rescales the sums that were flushed with them.
    pub fn restore_row(&mut self, half: usize, [max, sum, units, _]: [f32; 4]) -> f32 {
        let rescale = exp2(max - self.rows[half].max);
        self.rows[half].sum += sum * rescale;
        if units == self.units[half] { rescale } else { units * rescale * recip(self.units[half]) }
    }

    /// Each row's statistics, with its whole sum.
    pub fn totals(&self) -> [RowStatistics; 2] {
        self.rows.map(|row| RowStatistics { sum: lanes_sum::<4>(row.sum), ..row })
    }

    /// Normalizes the `sums` of probabilities times codes, and gives each row's statistics with its whole sum. `v_scale`
    /// is None for floats. For codes it is the scale that all share, or 1.
    pub fn finish<const N: usize>(
        self,
        sums: &Acc<N>,
        v_scale: Option<f32>,
        sinks: [f32; 2],
    ) -> (Acc<N>, [RowStatistics; 2]) {
        let mut rows = self.totals();
        let unit = |half: usize, v_scale: f32| if rows[half].sum == 0.0 { 0.0 } else { self.units[half] * v_scale };
        let units = [0, 1].map(|half| v_scale.map_or(1.0, |v_scale| unit(half, v_scale)));
        let factors = [0, 1].map(|half| rows[half].finish(sinks[half]));
        // The product of the two could leave f32's range.
        (sums.map(|x, at| x * factors[at.half()] * units[at.half()]), rows)
    }
}
