//! The warpgroups that multiply. While one has the tensor cores, the other works out its softmax.

use core::ops::Range;

use super::parking::{Parking, STRETCH_KEYS};
use super::{Codes, HopperParams, Shared, Work};
use crate::arch::{lane_id, sync_warp, warp_shuffle_idx, warp_vote_all};
use crate::attention::job::{Job, limits};
use crate::attention::softmax::{Rows, Weighed};
use crate::attention::{Params, channel_at};
use crate::tile::{Acc, Columns, InFlight, Place, Slot, Warpgroup, multiply};

/// Below this, a factor keeps every logit small enough to be multiplied out inside the exponential's `fma`.
const LARGEST_FUSED_FACTOR: f32 = 1.0 / 16.0;

/// A thread's two queries.
struct Queries {
    rows: Rows,
    factors: [f32; 2],
    visible: [Range<u32>; 2],
    /// The keys that all of the warp's queries see.
    unmasked: Range<u32>,
    /// Whether the factors can wait for the exponential's `fma`, in the whole warp.
    fuses: bool,
}

impl Queries {
    /// Hides the keys that a query does not see, in the tile from key `first` on.
    #[inline(always)]
    fn masked<const KEYS: usize>(&self, mut logits: Acc<KEYS>, first: u32) -> Acc<KEYS> {
        let [starts, ends] = limits(&self.visible, first);
        if first < self.unmasked.start {
            logits = logits.map(|x, at| if at.is_before(starts[at.half()]) { f32::NEG_INFINITY } else { x }).settled();
        }
        if first + KEYS as u32 > self.unmasked.end {
            logits = logits.map(|x, at| if at.is_before(ends[at.half()]) { x } else { f32::NEG_INFINITY }).settled();
        }
        logits
    }

    /// Whether that tile's scores need neither a mask nor their factors first.
    fn is_plain<const KEYS: usize>(&self, first: u32) -> bool {
        self.fuses && first >= self.unmasked.start && first + KEYS as u32 <= self.unmasked.end
    }

    /// Weighs it, where keys and values have a scale per head.
    #[inline(always)]
    fn weigh<const KEYS: usize>(&mut self, scores: Acc<KEYS, i32>, first: u32) -> Weighed<KEYS> {
        // Settled, the scores are converted anew after a failed guess, rather than held in both forms.
        let (mut scores, mut factors) = (scores.settled().map(|score, _| score as f32), self.factors);
        if !self.fuses {
            (scores, factors) = (scores.map(|score, at| score * factors[at.half()]).settled(), [1.0; 2]);
        }
        self.rows.weigh(&self.masked(scores, first), factors)
    }

    /// The same with scales per token, which it reads from the stage before it releases that.
    #[inline(always)]
    fn weigh_scaled<const KEYS: usize, const KW: usize, const VW: usize>(
        &mut self,
        scores: Acc<KEYS, i32>,
        first: u32,
        (slot, stage): (Slot<Codes<KEYS, KW, VW>>, &Codes<KEYS, KW, VW>),
    ) -> Weighed<KEYS> {
        let k_scale = Columns::<KEYS>::read(&stage.k_scale, 0);
        let logits = self.masked(scores.map(|score, at| score as f32 * (self.factors[at.half()] * k_scale[at])), first);
        let v_scale = Columns::<KEYS>::read(&stage.v_scale, 0);
        slot.release();
        self.rows.weigh_scaled(&logits, |at| v_scale[at])
    }
}

impl<const DV: usize, const KW: usize, const VW: usize, const KEYS: usize, const JOBS: usize>
    Shared<DV, KW, VW, KEYS, JOBS>
{
    pub(super) fn consume<const D: usize, const PER_TOKEN: bool>(&self, params: &HopperParams, team: Warpgroup) {
        let (p, stretch) = (&params.op, STRETCH_KEYS / KEYS as u32);
        let (mut jobs, mut codes, mut values) = (self.queries.slots(), self.codes.slots(), self.values.slots());
        let rows = Place::rows().map(|row| 64 * team.index + team.first_row() + row);
        loop {
            let job_slot = jobs.advance();
            let stage = job_slot.loaded();
            let Some(Work { job, first_key, v_scale, .. }) = stage.posted.get() else { return };
            // The job's later keys are for the other teams, and a team with no queries leaves at once.
            let end = if job.has_query(64 * team.index) { job.visible(p, 64 * team.index + 63).end } else { 0 };
            let tiles = warp_shuffle_idx(end.saturating_sub(first_key).div_ceil(KEYS as u32).max(1), 0);
            let q = stage.codes.matrix().part::<64, D>(64 * team.index, 0);
            let score = |stage: &Codes<KEYS, KW, VW>| multiply(q, stage.k.transposed().part::<D, KEYS>(0, 0));

            let factors = rows.map(|row| stage.factors.get(row));
            let visible = rows.map(|row| job.visible(p, row));
            let mut queries = Queries {
                rows: Rows::new(v_scale),
                factors,
                unmasked: warp_shuffle_idx(visible[1].start, 31)..warp_shuffle_idx(visible[0].end, 0),
                visible,
                fuses: warp_vote_all((0..2).all(|half| factors[half] > 0.0 && factors[half] < LARGEST_FUSED_FACTOR)),
            };

            let slot = codes.advance();
            let keys = slot.loaded();
            let scores = score(keys).wait();
            let (weights, _) = if PER_TOKEN {
                queries.weigh_scaled(scores, first_key, (slot, keys))
            } else {
                slot.release();
                queries.weigh(scores, first_key)
            };
            let (mut weights, mut out) = (weights.narrow(), Acc::<DV>::zero());
            for tile in 1..tiles {
                let (value_slot, slot) = (values.advance(), codes.advance());
                let (v, keys) = (value_slot.loaded(), slot.loaded());
                let sums = InFlight::new(out);
                let (scoring, mixing) = (score(keys), sums.add(weights, v.matrix()));
                let (scores, first) = (scoring.wait_ahead_of::<1>(), first_key + tile * KEYS as u32);

                // Half of the weights are guessed under the product, which is all that there are registers for.
                let (guesses, mut early) = (!PER_TOKEN && queries.is_plain::<KEYS>(first), Acc::<KEYS>::zero());
                let is_early = |at: Place| at.slot() < KEYS / 8;
                if !PER_TOKEN {
                    slot.release();
                }
                if guesses {
                    early = queries.rows.guess(&scores, factors);
                }
                out = mixing.wait();
                value_slot.release();
                let mut is_weighed = false;
                if guesses {
                    let guess = queries
                        .rows
                        .guess(&scores, factors)
                        .map(|late, at| if is_early(at) { early[at] } else { late });
                    weights = guess.narrow().settled();
                    is_weighed = queries.rows.accept(&guess);
                }
                if !is_weighed {
                    let (next, shrink) = if PER_TOKEN {
                        queries.weigh_scaled(scores, first, (slot, keys))
                    } else {
                        queries.weigh(scores, first)
                    };
                    (weights, out) = (next.narrow(), out.map(|x, at| x * shrink[at.half()]).settled());
                }
                if tile.is_multiple_of(stretch) {
                    Parking::of(params).park(&mut queries.rows, &out, tile > stretch);
                    out = Acc::zero().settled();
                }
            }
            // Reading the job again is cheaper than holding it in registers.
            let Some(Work { job, tiles: all_tiles, .. }) = stage.posted.get() else { return };
            job_slot.release();
            let value_slot = values.advance();
            let v = value_slot.loaded();
            out = InFlight::new(out).add(weights, v.matrix()).wait();
            value_slot.release();
            if tiles > stretch {
                out = Parking::of(params).collect(&mut queries.rows, &out);
            }

            let (out, statistics) = queries.rows.finish(&out);
            for half in 0..2 {
                job.store_lse(p, rows[half], statistics[half].lse(), lane_id().is_multiple_of(4));
                store(p, &job, rows[half], &out, half);
            }
            // Without this, `ptxas` takes the whole loop for divergent, and keeps nothing in uniform registers.
            sync_warp();
            for _ in tiles..all_tiles {
                codes.advance().skip();
                values.advance().skip();
            }
        }
    }
}

/// Stores one row, whose channels are in the wideners' order.
fn store<const DV: usize>(p: &Params, job: &Job, row: u32, out: &Acc<DV>, half: usize) {
    let start = p.out.at(channel_at(job.query_at(row), 4 * (lane_id() % 4)));
    p.out.store_fours(start, DV / 16, |group| {
        let (channel, values) = (16 * group as u32, [0, 2, 1, 3].map(|slot| out[Place::of(half, 4 * group + slot)]));
        (channel, values, job.has_query(row) && channel < p.value_dim)
    });
}
