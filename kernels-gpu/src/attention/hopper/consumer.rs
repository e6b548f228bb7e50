//! The warpgroups that multiply. While one has the tensor cores, the other works out its softmax.

use core::ops::Range;

use super::parking::{Parking, STRETCH_KEYS};
use super::{Codes, HopperParams, Shared, Work};
use crate::arch::lane_id;
use crate::attention::job::{Job, mask};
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
    /// The keys whose scores need neither a mask nor their factors first.
    plain: Range<u32>,
}

impl Queries {
    /// Weighs the tile from key `first` on, and releases its stage.
    #[inline(always)]
    fn weigh<const KEYS: usize, const KW: usize, const VW: usize, const PER_TOKEN: bool>(
        &mut self,
        scores: Acc<KEYS, i32>,
        first: u32,
        (slot, stage): (Slot<Codes<KEYS, KW, VW>>, &Codes<KEYS, KW, VW>),
    ) -> Weighed<KEYS> {
        let (scores, factors) = (scores.map(|score, _| score as f32), self.factors);
        let is_plain = first >= self.plain.start && first + KEYS as u32 <= self.plain.end;
        let masked = |logits: Acc<KEYS>| {
            let sees = mask(&self.visible, first);
            logits.map(|logit, at| if sees(at) { logit } else { f32::NEG_INFINITY })
        };
        if PER_TOKEN {
            let k_scale = Columns::<KEYS>::read(&stage.k_scale, 0);
            let logits = scores.map(|score, at| score * (factors[at.half()] * k_scale[at]));
            let logits = if is_plain { logits } else { masked(logits) };
            let v_scale = Columns::<KEYS>::read(&stage.v_scale, 0);
            slot.release();
            return self.rows.weigh_scaled(&logits, |at| v_scale[at]);
        }
        slot.release();
        let (scores, factors) = match is_plain {
            true => (scores, factors),
            false => (masked(scores.map(|score, at| score * factors[at.half()])), [1.0; 2]),
        };
        self.rows.weigh(&scores, factors)
    }
}

impl<const DV: usize, const KW: usize, const VW: usize, const KEYS: usize, const JOBS: usize>
    Shared<DV, KW, VW, KEYS, JOBS>
{
    pub(super) fn consume<const D: usize, const PER_TOKEN: bool>(&self, params: &HopperParams, team: Warpgroup) {
        let (p, stretch) = (&params.op, STRETCH_KEYS / KEYS as u32);
        let (mut jobs, mut codes, mut values) = (self.queries.slots(), self.codes.slots(), self.values.slots());
        let (own_turn, other_turn) = (&self.turns[team.index as usize % 2], &self.turns[1 - team.index as usize % 2]);
        // The first consumer starts, as a fresh barrier counts as having ended an odd round.
        let mut round = team.index ^ 1;
        loop {
            // Asking again for each job keeps what follows from the answer out of the registers between jobs.
            let team = Warpgroup::current();
            let warp_row = 64 * team.index + team.first_row();
            let rows = Place::rows().map(|row| warp_row + row);
            let job_slot = jobs.advance();
            let stage = job_slot.loaded();
            let Some(Work { job, first_key, tiles, v_scale }) = stage.posted.get() else { return };
            let q = stage.codes.matrix().part::<64, D>(64 * team.index, 0);
            let score = |stage: &Codes<KEYS, KW, VW>| multiply(q, stage.k.transposed().part::<D, KEYS>(0, 0));

            let factors = rows.map(|row| stage.factors.get(row));
            let fuses = PER_TOKEN || (0..2).all(|half| factors[half] > 0.0 && factors[half] < LARGEST_FUSED_FACTOR);
            let plain = job.visible(p, warp_row + 15).start..if fuses { job.visible(p, warp_row).end } else { 0 };
            let visible = rows.map(|row| job.visible(p, row));
            let mut queries = Queries { rows: Rows::new(v_scale), factors, visible, plain };

            let slot = codes.advance();
            let keys = slot.loaded();
            let (weights, _) = queries.weigh::<KEYS, KW, VW, PER_TOKEN>(score(keys).wait(), first_key, (slot, keys));
            let (mut weights, mut out) = (weights.narrow(), Acc::<DV>::zero());
            let mut value_slot = values.advance();
            let mut v = value_slot.loaded();
            for tile in 1..tiles {
                let slot = codes.advance();
                let keys = slot.loaded();
                own_turn.wait(round);
                let sums = InFlight::new(out);
                let (scoring, mixing) = (score(keys), sums.add(weights, v.matrix()));
                other_turn.arrive_warp();
                round ^= 1;

                let (scores, first) = (scoring.wait_ahead_of::<1>(), first_key + tile * KEYS as u32);
                let (next, shrink) = queries.weigh::<KEYS, KW, VW, PER_TOKEN>(scores, first, (slot, keys));
                let (next, earlier_slot) = (next.settled(), core::mem::replace(&mut value_slot, values.advance()));
                // This wait's loop keeps `ptxas` from moving the next one above the softmax.
                v = value_slot.loaded();
                out = mixing.wait();
                earlier_slot.release();
                weights = next.narrow();
                let parks = tile.is_multiple_of(stretch);
                if shrink[0] != 1.0 || shrink[1] != 1.0 || parks {
                    out = out.map(|x, at| x * shrink[at.half()]).settled();
                    if parks {
                        Parking::of(params).park(&mut queries.rows, &out, tile > stretch);
                        out = Acc::zero().settled();
                    }
                }
            }
            // Reading the job again is cheaper than holding it in registers.
            let Some(Work { job, .. }) = stage.posted.get() else { return };
            job_slot.release();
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
