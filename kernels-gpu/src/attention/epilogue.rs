//! The end of a row: its sink, and the stores of its output and lse, or of a split's partial result.

use core::array::from_fn;
use core::f32::consts::{LN_2, LOG2_E};
use core::hint::select_unpredictable;

use super::job::{Job, Query, WHOLE};
use super::softmax::RowStatistics;
use super::tile_softmax::{Scaling, TileSoftmax};
use super::{Params, channel_at};
use crate::arch::{lane_id, store_global, warp_shuffle_xor};
use crate::tile::{Acc, Place};
use crate::{FloatType, Tensor};

impl Job {
    /// The base-2 logit of a query's sink, or −∞. A split leaves it to the combine kernel, and padding has none.
    pub fn sink(&self, p: &Params, query: Query) -> f32 {
        let has_sink = p.sinks.is_given() & (self.partial == WHOLE) & (self.sequence < p.queries.count);
        let sink = p.sinks.float([query.at[2]], has_sink);
        if has_sink { sink * LOG2_E } else { f32::NEG_INFINITY }
    }

    /// Where a row's output goes, from `channel` on.
    pub fn target(&self, p: &Params, row: u32, channel: u32) -> Tensor<0> {
        self.target_as::<false>(p, row, channel)
    }

    /// The same where partial results are in out's type if `ROUNDED`, and else in f32.
    pub fn target_as<const ROUNDED: bool>(&self, p: &Params, row: u32, channel: u32) -> Tensor<0> {
        let whole = p.out.at(channel_at(self.query(p, row).at, channel));
        let partial = p.splits.partials.at([self.partial, row, channel]);
        let address = select_unpredictable(self.partial == WHOLE, whole, partial);
        let dtype = select_unpredictable(ROUNDED || self.partial == WHOLE, p.out.dtype, FloatType::F32);
        Tensor { address, strides: [], dtype }
    }

    /// Stores a row's lse, or a split's statistics, if that is `wanted`. Its logits lacked `shift`.
    pub fn store_statistics(&self, p: &Params, row: u32, statistics: RowStatistics, shift: f32, wanted: bool) {
        let Query { at: [batch, token, head], exists } = self.query(p, row);
        let is_whole = self.partial == WHOLE;
        let lse = (statistics.log2_sum() + shift) * LN_2;
        store_global(p.lse.at([batch, head, token]), lse, wanted & exists & is_whole & p.lse.is_given());
        let partial = p.splits.statistics.at([self.partial, row, 0]);
        store_global(partial, [statistics.max, statistics.sum, shift, 0.0], wanted & exists & !is_whole);
    }
}

/// Ends a thread's two rows of a prefill. `v_scale` is the scale that all values share, or 1. With `has_aligned_fours`, the
/// rows of out are made of whole, aligned runs of four elements.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn store_rows<T, const BIASED: bool, const DV: usize>(
    TileSoftmax { online, own, scaling, .. }: &TileSoftmax<T, BIASED>,
    sums: &Acc<DV>,
    v_scale: f32,
    has_aligned_fours: bool,
) {
    let p = own.p;
    let rows = own.rows();
    let shifts = own.remaining_shifts();
    let job = own.job.get();
    let sinks = [0, 1].map(|half| job.sink(p, job.query(p, rows[half])) - shifts[half]);
    let from_codes = *scaling != Scaling::Group;
    let (out, statistics) = online.finish(sums, from_codes.then_some(v_scale), sinks);
    (0..2).for_each(|half| {
        job.store_statistics(p, rows[half], statistics[half], shifts[half], lane_id().is_multiple_of(4))
    });
    store_channels::<DV, false>(p, || own.job.get(), rows, 0, &out, from_codes, has_aligned_fours);
}

/// Stores `DV` channels of a thread's two `rows`, from channel `start` on. See [`Job::target_as`] for `ROUNDED`.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn store_channels<const DV: usize, const ROUNDED: bool>(
    p: &Params,
    job: impl Fn() -> Job,
    rows: [u32; 2],
    start: u32,
    out: &Acc<DV>,
    from_codes: bool,
    has_aligned_fours: bool,
) {
    let first = start + if from_codes { lane_id() % 4 * 4 } else { lane_id() % 2 * 8 + lane_id() / 2 % 2 * 4 };
    let channels = p.value_dim as i32 - first as i32;
    for half in 0..2 {
        let (job, row) = (job(), rows[half]);
        let target = job.target_as::<ROUNDED>(p, row, first);
        let has_query = job.query(p, row).exists;
        let exists = |channel: usize| has_query && (channel as i32) < channels;
        let fours: [[f32; 4]; 16] =
            from_fn(|group| if group < DV / 16 { four_neighbours(out, from_codes, half, group) } else { [0.0; 4] });
        if has_aligned_fours {
            target.store_fours(target.address, DV / 16, |group| (16 * group as u32, fours[group], exists(16 * group)));
            continue;
        }
        for group in 0..DV / 16 {
            let address = |channel: usize| target.address + (channel * target.dtype.size()) as u64;
            target.store::<4>(|i| (address(16 * group + i), fours[group][i], exists(16 * group + i)));
        }
    }
}

/// This lane's four of a `group` of 16 channels.
fn four_neighbours<const DV: usize>(out: &Acc<DV>, from_codes: bool, half: usize, group: usize) -> [f32; 4] {
    let [a, b, c, d] = from_fn(|slot| out[Place::of(half, 4 * group + slot)]);
    if from_codes {
        // The even channels come first, as `widen_codes` leaves them.
        return [a, c, b, d];
    }
    // Of two neighbouring lanes, the first takes both their pairs among the first 8 channels.
    let is_first = lane_id().is_multiple_of(2);
    let [x, y] = (if is_first { [c, d] } else { [a, b] }).map(|sent| warp_shuffle_xor(sent, 1));
    if is_first { [a, b, x, y] } else { [x, y, c, d] }
}
