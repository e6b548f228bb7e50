//! The warps that carry the state from step to step, and write the outputs. As in the other chunked kernels, value
//! channels are the rows of everything here.

use core::convert::identity;

use super::{ChannelGatesParams, STEP, Shared, Stage, VALUE_STAGES};
use crate::Tensor;
use crate::arch::{
    Bf16, copy_async_commit, copy_async_wait, exp2, fma, lane_id, rolled, warp_shuffle_idx, warp_vote_all,
};
use crate::linear::chunk::Work;
use crate::linear::chunk::state_columns::StateColumns;
use crate::linear::chunk::warp_column;
use crate::linear::gate::clamped_log2;
use crate::linear::{Job, Params};
use crate::tile::{Acc, Major, Place, Side, lanes_sum};

pub(super) fn advance<const K: usize, const V: usize, const STAGES: usize>(
    params: &ChannelGatesParams,
    shared: &Shared<K, V, STAGES>,
    work: &Work,
) {
    let p = &params.chunked.op;
    let job = &work.segment.job;
    let mut state = StateColumns::new(&params.chunked, *work, warp_column()).load_first::<K>(params.has_output);
    if warp_vote_all(work.segment.is_first && job.span.len > 0) {
        let gates = (&p.gate, job.channel_gate(p, 0, 0));
        state = map_with_row(p, &state, gates, identity, |x, gate, _| if gate == p.reset_gate { 0.0 } else { x });
    }

    let values = |step: u32| &shared.values[step as usize % VALUE_STAGES];
    let load_values = |step: u32| {
        shared.v.get().rows(&p.v, params.has_aligned_values, step * STEP).load_square(values(step), warp_column());
        copy_async_commit();
    };
    rolled(VALUE_STAGES as u32 - 1).for_each(load_values);
    for step in 0..shared.steps() {
        copy_async_wait::<{ VALUE_STAGES - 2 }>();
        Shared::<K, V, STAGES>::hand_over(step);
        load_values(step + VALUE_STAGES as u32 - 1);
        let stage = shared.stage(step);
        let first = step * STEP;
        if warp_vote_all(stage.is_well_conditioned.get(0) != 0) {
            let own = values(step).read_transposed(0, warp_column()).widen();
            if !params.has_output {
                stage.advance::<false>(p, &mut state, own);
            } else if let Some(out) = stage.advance::<true>(p, &mut state, own) {
                let rows = shared.out.get().rows(&p.out, params.has_aligned_values, first);
                rows.store_transposed(values(step), warp_column(), &out);
            }
        } else {
            for row in 0..warp_shuffle_idx(STEP.min(shared.work.get().segment.job.span.len - first), 0) {
                state = stage.advance_in_f32(params, &WarpColumns::new(p, &shared.work.get()), &state, first + row);
            }
        }
    }
    copy_async_wait::<0>();

    let columns = StateColumns::new(&params.chunked, shared.work.get(), warp_column());
    if params.has_output {
        columns.store_final(&state);
    } else {
        columns.store_summary(&state, 0.0);
    }
}

/// A warp's 16 columns of v and of the output.
struct WarpColumns {
    job: Job,
    first: u32,
    /// The end of those that exist.
    end: u32,
}

impl WarpColumns {
    fn new(p: &Params, work: &Work) -> Self {
        // A transition has no values.
        let end = if work.is_transition { 0 } else { p.value_dim };
        Self { job: work.segment.job, first: work.first_column + warp_column(), end }
    }

    /// The address in `x` of the thread's element of one `token` in its column `half`, and whether it exists.
    fn place(&self, x: &Tensor<4>, token: u32, half: usize) -> (u64, bool) {
        let column = self.first + Place::rows()[half];
        (x.at(self.job.value_at(token, column)), token < self.job.span.len && column < self.end)
    }
}

/// Combines each element of the `state` with its key channel's entry of the row of `x` at `address`, once that is
/// `converted`. It holds 64 channels at a time.
fn map_with_row<const K: usize, const RANK: usize>(
    p: &Params,
    state: &Acc<K>,
    (x, address): (&Tensor<RANK>, u64),
    converted: impl Fn(f32) -> f32,
    mut change: impl FnMut(f32, f32, Place) -> f32,
) -> Acc<K> {
    let start = address + u64::from(Place::of(0, 0).column()) * x.dtype.size() as u64;
    let end = Place::limit(p.key_dim as i32);
    let mut entries = [0.0; 16];
    Acc::from_parts(|part| {
        if part % 4 == 0 {
            let place = |slot: usize| Place::of(0, 4 * part + slot);
            let fetched = x.fetch_in_rows(|slot| (start, place(slot).column_offset(), place(slot).is_before(end)));
            entries = fetched.all().map(&converted);
        }
        state.part::<16>(part).map(|x, at| change(x, entries[part % 4 * 4 + at.slot()], at)).settled()
    })
}

/// `factor` times the dot product of such a `row` with each of the thread's two columns of the state.
fn project<const K: usize>(p: &Params, state: &Acc<K>, row: (&Tensor<4>, u64), factor: f32) -> [f32; 2] {
    let mut sums = [0.0; 2];
    map_with_row(p, state, row, identity, |x, entry, at| {
        sums[at.half()] = fma(x, entry, sums[at.half()]);
        x
    });
    sums.map(|sum| factor * lanes_sum::<4>(sum))
}

impl<const K: usize> Stage<K> {
    /// Takes the state to the step's end, and returns the step's outputs if the launch has any.
    #[inline(always)]
    fn advance<const OUTPUT: bool>(&self, p: &Params, state: &mut Acc<K>, values: Acc<16>) -> Option<Acc<16>> {
        let [keys, queries] = [&self.recalling, &self.queries].map(|tile| tile.fragments(Side::B, Major::K, 0, 0));
        let mut recalled = Acc::<16>::zero();
        let mut read = Acc::<16>::zero();
        for part in 0..K / 16 {
            let square = state.part::<16>(part).narrow::<Bf16>().square(0);
            recalled.accumulate::<Bf16>(0, square, &[keys.read(0, 16 * part as u32)]);
            if OUTPUT {
                read.accumulate::<Bf16>(0, square, &[queries.read(0, 16 * part as u32)]);
            }
        }

        let mut written = values;
        if p.delta {
            let errors = recalled.map_with(&self.k_factor, 0, |x, factor, at| fma(-x, factor, written[at]));
            written = Acc::zero().add_product(&errors.narrow(), &self.inverse.get());
        }
        let out = OUTPUT.then(|| {
            read.map_with(&self.q_factor, 0, |x, factor, _| x * factor)
                .add_product(&written.narrow(), &self.scores.get())
        });

        let update = written.map_with(&self.weight, 0, |x, weight, _| x * weight).narrow::<Bf16>().square(0);
        let keys = self.writing.fragments(Side::B, Major::Mn, 0, 0);
        *state = state.map_with(&self.decay, 0, |x, decay, _| x * decay);
        (0..K / 16).for_each(|part| state.accumulate::<Bf16>(part, update, &[keys.read(0, 16 * part as u32)]));
        out
    }

    /// The same for one `token` in f32, from global memory. It takes the steps of the delta rule that 16-bit operands
    /// [cannot carry](crate::linear::chunk::recurrence), and stores its output itself.
    #[inline(always)]
    fn advance_in_f32(&self, params: &ChannelGatesParams, warp: &WarpColumns, state: &Acc<K>, token: u32) -> Acc<K> {
        let p = &params.chunked.op;
        let job = &warp.job;
        let row = token % STEP;
        let gates = (&p.gate, job.channel_gate(p, token, 0));
        let decayed =
            map_with_row(p, state, gates, |gate| exp2(clamped_log2(gate, p.log_gates)), |x, gate, _| x * gate);

        let key = (&p.k, p.k.at(job.key_at(p, token, 0)));
        let recalled = project(p, &decayed, key, self.k_factor.get(row));
        let values = p.v.fetch::<2>(|half| warp.place(&p.v, token, half));
        let weight = self.weight.get(row);
        let written = [0, 1].map(|half| weight * (values.get(half) - recalled[half]));
        let state = map_with_row(p, &decayed, key, identity, |x, key, at| fma(key, written[at.half()], x));

        if params.has_output {
            let out = project(p, &state, (&p.q, p.q.at(job.key_at(p, token, 0))), self.q_factor.get(row));
            p.out.store::<2>(|half| {
                let (address, exists) = warp.place(&p.out, token, half);
                (address, out[half], exists && lane_id().is_multiple_of(4))
            });
        }
        state
    }
}
