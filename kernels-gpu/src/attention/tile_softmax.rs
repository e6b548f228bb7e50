//! The online softmax on a tile of integer scores: the scales, the mask, and the choice to skip the rescale.

use core::array::from_fn;
use core::marker::PhantomData;
use core::ops::Range;

use super::Params;
use super::floats::{GROUPED_KEYS, Shifts};
use super::job::{StashedJob, limits};
use super::softmax::{HEADROOM, OnlineSoftmax, Probabilities, probability_range};
use crate::arch::{Half, exp2, fma, lane_id, pin, thread_idx, warp_shuffle_idx, warp_vote_all};
use crate::tile::{Acc, Array, Columns, Place};

/// Below this, a factor keeps every logit small enough to be multiplied out inside the exponential's `fma`.
const LARGEST_FUSED_FACTOR: f32 = 1.0 / 16.0;
/// An update multiplies scales per token out first, which rounds a logit. Below this, that cannot show beside an `fma`.
const LARGEST_FUSED_LOGIT: f32 = 1024.0;

/// 1.5 · 2²³. Adding a score to its bits gives the bits of their sum, as long as the score is at most 2²², as all are.
pub const SCORE_BIAS: f32 = 12_582_912.0;

/// Which keys and values share a scale.
#[derive(Clone, Copy, PartialEq)]
pub enum Scaling {
    /// All of a head.
    Head,
    /// Of every [`GROUPED_KEYS`] keys, those whose scores one lane holds. The values are floats.
    Group,
    /// No keys share one. The values' scales go into the probabilities.
    Token,
    /// No keys share one. The values have been multiplied by their scales, in a unit that each tile names.
    TokenInUnits,
}

/// The scales of one tile, as far as its [`Scaling`] has any.
#[repr(C)]
pub struct TileScales<const KEYS: usize> {
    /// One for each group, or for each key in the order of [`set_keys`](Self::set_keys).
    pub k: Array<f32, KEYS>,
    pub v: Array<f32, KEYS>,
    pub v_unit: Array<f32, 1>,
}

impl<const KEYS: usize> TileScales<KEYS> {
    /// Writes the scales of one or two keys from `key` on. Of every 16 keys, the four whose scores one lane holds lie together.
    pub fn set_keys<const COUNT: usize>(&self, key: u32, scales: [f32; COUNT]) {
        self.k.set_many(key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2, scales);
    }
}

/// A thread's share of a tile's scales, on its way from shared memory.
pub struct OwnScales<'s, const KEYS: usize> {
    groups: [f32; 2],
    keys: [[f32; 4]; 8],
    v: &'s Array<f32, KEYS>,
    v_unit: f32,
}

/// Where a thread finds out about its two rows. Few tiles ask, and registers are short.
#[derive(Clone, Copy)]
pub struct OwnRows<'a> {
    pub p: &'a Params,
    pub job: &'a StashedJob,
    /// What the logits lack, if the keys lack their mean.
    pub shifts: Option<&'a Shifts>,
    /// The tiles of 16 rows that a warp has.
    pub warp_tiles: u32,
    /// Which of those this is.
    pub tile: u32,
}

impl OwnRows<'_> {
    /// Their places in the job. The barrier makes each use find them anew.
    pub fn rows(&self) -> [u32; 2] {
        let [thread] = pin([thread_idx()], 1);
        [0, 8].map(|lower| 16 * (thread / 32 * self.warp_tiles + self.tile) + thread % 32 / 4 + lower)
    }

    fn visible(&self) -> [Range<u32>; 2] {
        let job = self.job.get();
        self.rows().map(|row| job.visible(self.p, row))
    }

    fn shifts(&self) -> [f32; 2] {
        self.shifts.map_or([0.0; 2], |shifts| self.rows().map(|row| shifts.get(row)))
    }

    /// What the logits still lack after the softmax. A cap has taken the shifts in.
    pub fn remaining_shifts(&self) -> [f32; 2] {
        self.shifts().map(|shift| if self.p.has_cap() { 0.0 } else { shift })
    }
}

/// The softmax of a thread's two queries, whose probabilities go to the tensor cores as `T`. Its functions name a tile by
/// its `first` key.
///
/// `BIASED` scores were summed from the bits of [`SCORE_BIAS`] on, and so need no conversion to floats.
pub struct TileSoftmax<'a, T, const BIASED: bool = false> {
    pub online: OnlineSoftmax,
    pub own: OwnRows<'a>,
    pub scaling: Scaling,
    /// What turns each query's scores into base-2 logits, but for the scales of a tile.
    factors: [f32; 2],
    /// The keys that all of the warp's queries see.
    unmasked: Range<u32>,
    /// Whether the factors can wait for the exponential's `fma`, in the whole warp.
    fuses_factors: bool,
    probability: PhantomData<T>,
}

impl<'a, T: Half, const BIASED: bool> TileSoftmax<'a, T, BIASED> {
    pub fn new(scaling: Scaling, factors: [f32; 2], own: OwnRows<'a>) -> Self {
        let [upper, lower] = own.visible();
        let is_small = |half: usize| factors[half] > 0.0 && factors[half] < LARGEST_FUSED_FACTOR;
        Self {
            online: OnlineSoftmax::new(matches!(scaling, Scaling::Token | Scaling::TokenInUnits)),
            own,
            scaling,
            factors,
            unmasked: warp_shuffle_idx(lower.start, 31)..warp_shuffle_idx(upper.end, 0),
            fuses_factors: !own.p.has_cap() & (scaling != Scaling::Head || warp_vote_all((0..2).all(is_small))),
            probability: PhantomData,
        }
    }

    /// The keys that need no mask, and whether their rescale [may be skipped](Self::try_skip_rescale).
    pub fn unmasked(&self) -> (Range<u32>, bool) {
        (self.unmasked.clone(), self.fuses_factors)
    }

    /// Replaces those keys, for a caller that holds them outside the registers between updates.
    pub fn set_unmasked(&mut self, keys: Range<u32>) {
        self.unmasked = keys;
    }

    fn as_float(score: i32) -> f32 {
        if BIASED { f32::from_bits(score.cast_unsigned()) - SCORE_BIAS } else { score as f32 }
    }

    /// Takes the bias's share of the logits out of a row's `offset`.
    fn less_bias(factor: f32, offset: f32) -> f32 {
        fma(-SCORE_BIAS, factor, offset)
    }

    fn is_per_token(&self) -> bool {
        matches!(self.scaling, Scaling::Token | Scaling::TokenInUnits)
    }

    /// Starts reading the scales that there are. The others are 1.
    pub fn read<'s, const KEYS: usize>(&self, scales: &'s TileScales<KEYS>) -> OwnScales<'s, KEYS> {
        let own = lane_id() % 4;
        let has_group = |tile: usize| self.scaling == Scaling::Group && tile * GROUPED_KEYS < KEYS;
        let has_keys = |part: usize| self.is_per_token() && 16 * part < KEYS;
        OwnScales {
            groups: from_fn(|tile| if has_group(tile) { scales.k.get(4 * tile as u32 + own) } else { 1.0 }),
            keys: from_fn(|part| if has_keys(part) { scales.k.get_many(16 * part as u32 + 4 * own) } else { [1.0; 4] }),
            v: &scales.v,
            v_unit: if self.scaling == Scaling::TokenInUnits { scales.v_unit.get(0) } else { 1.0 },
        }
    }

    /// What gives each score's factor, with the scale of its group if it has one.
    fn tile_factors(&self, groups: [f32; 2]) -> impl Fn(Place) -> f32 + use<T, BIASED> {
        let factors = groups.map(|scale| self.factors.map(|factor| factor * scale));
        move |at| factors[at.column_offset() as usize / GROUPED_KEYS][at.half()]
    }

    /// The scores as floats, times each key's own scale.
    fn key_scaled<const KEYS: usize>(scores: &Acc<KEYS, i32>, scales: &OwnScales<KEYS>) -> Acc<KEYS> {
        scores.map(|score, at| Self::as_float(score) * scales.keys[at.slot() / 4][at.slot() % 4])
    }

    /// The skipped rescale: the probabilities of a tile with no mask and no cap, under the maxima so far. That spares
    /// finding the tile's own.
    /// It tells whether they fit, in the whole warp. If not, nothing has changed, and the tile needs an `update`.
    /// `finish` puts them in the form that the caller keeps.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn try_skip_rescale<R, const KEYS: usize>(
        &mut self,
        scores: &Acc<KEYS, i32>,
        scales: &OwnScales<KEYS>,
        finish: impl FnOnce(Acc<KEYS>) -> R,
    ) -> (R, bool) {
        let factor = self.tile_factors(scales.groups);
        let offsets = self.online.offsets();
        let is_per_token = self.is_per_token();
        let probabilities = if BIASED && !is_per_token {
            let offset = |at: Place| Self::less_bias(factor(at), offsets[at.half()]);
            scores.map(|score, at| exp2(fma(f32::from_bits(score.cast_unsigned()), factor(at), offset(at))))
        } else {
            Self::key_scaled(scores, scales).map(|score, at| exp2(fma(score, factor(at), offsets[at.half()])))
        };
        let sums = probabilities.fold_rows([-0.0; 2], |sum, probability| sum + probability);

        let are_logits_small = !is_per_token || offsets[0].abs().max(offsets[1].abs()) < LARGEST_FUSED_LOGIT;
        let has_same_unit = self.scaling != Scaling::TokenInUnits || self.online.has_unit(scales.v_unit);
        let (operand, bounds) = if self.scaling == Scaling::Token {
            let v_scale = Columns::<KEYS>::read(scales.v, 0);
            let scaled = self.online.fold_scales(&probabilities, |at| v_scale[at]);
            (scaled, scaled.fold_rows(sums, |bound, x| bound.max(x.abs())))
        } else {
            (probabilities, sums)
        };
        let operand = finish(operand);
        let is_in_range = bounds[0].max(bounds[1]) < probability_range::<T>().limit;
        // With `BIASED` scores, the caller has asked `unmasked` about that.
        let has_fused_factors = BIASED || self.scaling != Scaling::Head || self.fuses_factors;
        let fits = warp_vote_all(has_fused_factors & is_in_range & are_logits_small & has_same_unit);
        self.online.add_sums(sums.map(|sum| if fits { sum } else { 0.0 }));
        (operand, fits)
    }

    /// Takes in any tile.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn update<const KEYS: usize>(
        &mut self,
        scores: Acc<KEYS, i32>,
        first: u32,
        scales: &TileScales<KEYS>,
    ) -> Probabilities<KEYS> {
        let scales = self.read(scales);
        let mut scores = Self::key_scaled(&scores.settled(), &scales);
        let mut factors = self.factors;
        if self.scaling != Scaling::Head || !self.fuses_factors {
            let factor = self.tile_factors(scales.groups);
            scores = self.capped(scores.map(|score, at| score * factor(at))).settled();
            factors = [1.0; 2];
        }
        let scores = self.masked(scores, first);
        if self.scaling == Scaling::Token {
            let v_scale = Columns::<KEYS>::read(scales.v, 0);
            return self.online.update_scaled(&scores, HEADROOM, |at| v_scale[at]);
        }
        // The bias is large, so taking it out of a maximum rounds. The maximum moves to where that is exact.
        let snaps = BIASED && self.scaling == Scaling::Head && self.fuses_factors;
        let snap = |half: usize, max: f32| match snaps {
            true => Self::less_bias(factors[half], -Self::less_bias(factors[half], -max)),
            false => max,
        };
        let (probabilities, rescale) = self.online.update::<T, KEYS>(&scores, factors, snap);
        let to_unit = if self.scaling == Scaling::TokenInUnits { self.online.change_unit(scales.v_unit) } else { 1.0 };
        (probabilities, rescale.map(|rescale| rescale * to_unit))
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn capped<const KEYS: usize>(&self, logits: Acc<KEYS>) -> Acc<KEYS> {
        let p = self.own.p;
        if !p.has_cap() {
            logits
        } else if self.scaling == Scaling::Group {
            let shifts = self.own.shifts();
            logits.settled().map(|logit, at| p.roughly_capped(logit + shifts[at.half()])).settled()
        } else {
            logits.settled().map(|logit, _| p.capped(logit)).settled()
        }
    }

    /// Hides the keys that a query does not see.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn masked<const KEYS: usize>(&self, mut logits: Acc<KEYS>, first: u32) -> Acc<KEYS> {
        if first < self.unmasked.start {
            let [starts, _] = limits(&self.own.visible(), first);
            logits = logits.map(|x, at| if at.is_before(starts[at.half()]) { f32::NEG_INFINITY } else { x }).settled();
        }
        if first + KEYS as u32 > self.unmasked.end {
            let [_, ends] = limits(&self.own.visible(), first);
            logits = logits.map(|x, at| if at.is_before(ends[at.half()]) { x } else { f32::NEG_INFINITY }).settled();
        }
        logits
    }
}
