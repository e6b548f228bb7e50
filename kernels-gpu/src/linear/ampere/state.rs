//! A warp's 16 columns of the state, and their outputs.

use super::AmpereParams;
use super::products::{add_step, add_triangular, add_whole};
use crate::arch::{Half, exp2, inverse_power_of_two, lane_id, warp_shuffle_idx};
use crate::linear::CHUNK;
use crate::linear::chunk::part::Part;
use crate::linear::chunk::recurrence::with_column;
use crate::linear::chunk::state::{Units, finish_output, prediction_errors, start_output, state_update};
use crate::linear::chunk::state_columns::StateColumns;
use crate::linear::chunk::warp_column;
use crate::linear::chunk::{Chunk, Work};
use crate::tile::{Acc, Major, Place, Side, Tile};

pub(super) struct WarpState<const K: usize> {
    state: Acc<K>,
}

/// The products of the state with a chunk's queries and keys, where the launch needs them.
pub(super) struct Read {
    by_queries: Acc<64>,
    by_keys: Acc<64>,
    units: Units,
}

impl<const K: usize> WarpState<K> {
    /// Unless the launch `knows_states` at the boundaries, only a first segment starts from one.
    pub fn load(params: &AmpereParams, work: &Work, knows_states: bool) -> Self {
        Self { state: StateColumns::new(&params.chunked, *work, warp_column()).load_first(knows_states) }
    }

    /// The state after [`read`](Self::read).
    pub fn get(&self, read: &Read) -> Acc<K> {
        self.state.map(|x, at| x * read.units[at.half()])
    }

    /// `log_decay` is that of the whole segment. Only the first thread needs it.
    pub fn store(&self, params: &AmpereParams, work: &Work, log_decay: f32) {
        let columns = StateColumns::new(&params.chunked, *work, warp_column());
        if params.has_output {
            columns.store_final(&self.state);
        } else {
            columns.store_summary(&self.state, log_decay);
        }
    }

    /// Whether Q S waits until K S has been used. Beside the largest state, there are no registers for both.
    pub const DEFERS_QUERIES: bool = K > 128;

    /// K S, and Q S unless that is deferred. It leaves the state in the units of those products.
    pub fn read<T: Half, const V: usize>(&mut self, params: &AmpereParams, chunk: &Chunk<T, K, V>) -> Read {
        let units;
        (self.state, units) = if T::IS_F16 { self.state.scale_rows_to(1.0) } else { (self.state, [1.0; 2]) };
        Read {
            by_keys: self.times(chunk.k, params.chunked.op.delta),
            by_queries: self.times(chunk.q, params.has_output && !Self::DEFERS_QUERIES),
            units,
        }
    }

    /// The product of `tile` with the state, if it `is_needed`.
    fn times<T: Half>(&self, tile: &Tile<T, 64, K>, is_needed: bool) -> Acc<64> {
        if !is_needed {
            return Acc::zero().settled();
        }
        let b = tile.fragments(Side::B, Major::K, 0, 0);
        let mut sums = Acc::zero();
        for step in 0..K / 16 {
            // Settled, each square is rounded where it is used, and does not wait in registers for the next product.
            let square = self.state.part::<16>(step).settled();
            add_step(&mut sums, square.narrow::<T>().square(0), b, step);
        }
        sums
    }

    /// Stores the outputs of the chunk from token `first` on, and takes the state to its end. It returns W.
    pub fn advance<T: Half, const V: usize>(
        &mut self,
        params: &AmpereParams,
        out: Part,
        chunk: &Chunk<T, K, V>,
        [scores, inverse]: [&Tile<T, 64, 64>; 2],
        read: Read,
        first: u32,
    ) -> Acc<64> {
        let factors = chunk.factors;
        let (written, written_units) = if params.chunked.op.delta {
            let values = (chunk.v, warp_column());
            let (errors, units) = prediction_errors((read.by_keys, read.units), values, true, factors);
            (add_triangular(Acc::zero(), &errors, inverse).narrow(), units)
        } else {
            (chunk.v.read_transposed(0, warp_column()), [1.0; 2])
        };
        if params.has_output {
            let by_queries = if Self::DEFERS_QUERIES { self.times(chunk.q, true) } else { read.by_queries };
            let sums = start_output::<T>((by_queries, read.units), written_units, factors);
            let values = finish_output::<T>(add_triangular(sums, &written, scores), written_units, factors);
            // The warp has read its own columns of v, so they can stage the outputs.
            out.rows(&params.chunked.op.out, params.is_aligned, first).store_transposed(
                chunk.v,
                warp_column(),
                &values,
            );
        }

        let decay = exp2(factors.log_decay.get(CHUNK - 1));
        let (update, units) = state_update((written.widen(), written_units), factors);
        let per_unit = if T::IS_F16 { units.map(inverse_power_of_two) } else { [1.0; 2] };
        let kept = [0, 1].map(|half| read.units[half] * decay * per_unit[half]);
        let decayed = self.state.map(|x, at| x * kept[at.half()]);
        self.state = add_whole(decayed, &update, chunk.k).map(|x, at| x * units[at.half()]);
        written.widen().map(|x, at| x * written_units[at.half()])
    }

    /// As [`advance`](Self::advance), token by token in f32.
    pub fn step_through<T: Half, const V: usize>(
        &mut self,
        params: &AmpereParams,
        work: &Work,
        chunk: &Chunk<T, K, V>,
        read: Read,
        first: u32,
    ) -> Acc<64> {
        let p = &params.chunked.op;
        let job = &work.segment.job;
        let output = |token: u32, values: [f32; 2]| {
            let columns = Place::rows().map(|row| work.first_column + warp_column() + row);
            p.out.store::<2>(|half| {
                let is_own = lane_id().is_multiple_of(4) && columns[half] < p.value_dim;
                (p.out.at(job.value_at(first + token, columns[half])), values[half], is_own)
            });
        };
        let output = params.has_output.then_some(output);
        let key = |token: u32| chunk.exact_key(p, job, first, token);
        let tokens = warp_shuffle_idx(job.span.len - first, 0);
        let state = self.get(&read);
        let mut written = Acc::zero();
        let solved = |token, values| written = with_column(&written, token, values);
        self.state = chunk.step_through(state, warp_column(), tokens, !work.is_transition, key, (output, solved));
        written
    }
}
