//! The Ampere kernel on floats. Its keys are codes already, and `cp.async` brings the values as they are.

use core::array::from_fn;

use super::main_loop::{Keys, Loader, Shared};
use super::{AmpereParams, STEP, THREADS};
use crate::arch::{Half, block_idx, copy_async_commit, kernel, thread_idx};
use crate::attention::Params;
use crate::attention::floats::{GROUPED_KEYS, Shifts, quantize_queries};
use crate::attention::job::Job;
use crate::attention::tile_softmax::{Scaling, TileSoftmax};
use crate::dtype::type_of;
use crate::tile::Corner;
use crate::{Block, DType};

/// Settings of [`ATTENTION_FLOATS_AMPERE`].
pub struct FloatAmpereSettings {
    /// The type of q and v.
    pub dtype: DType,
    /// The largest D, and the channels of the codes.
    pub key_dim: usize,
    /// The largest Dv.
    pub value_dim: usize,
    /// Queries in a job.
    pub block_q: usize,
}

kernel! {
    /// A block for each job.
    pub static ATTENTION_FLOATS_AMPERE: Ampere<(), AmpereParams> = |S: FloatAmpereSettings| attend::<
        type_of!(S.dtype),
        { S.block_q },
        { S.block_q / 64 },
        { S.key_dim },
        { S.value_dim },
        { S.key_dim.next_multiple_of(128) },
    >;
    ATTENTION_FLOATS_AMPERE_BF16_64 { dtype: DType::BF16, key_dim: 64, value_dim: 64, block_q: 128 }
    ATTENTION_FLOATS_AMPERE_BF16_128 { dtype: DType::BF16, key_dim: 128, value_dim: 128, block_q: 128 }
    ATTENTION_FLOATS_AMPERE_BF16_256 { dtype: DType::BF16, key_dim: 256, value_dim: 256, block_q: 64 }
    ATTENTION_FLOATS_AMPERE_F16_64 { dtype: DType::F16, key_dim: 64, value_dim: 64, block_q: 128 }
    ATTENTION_FLOATS_AMPERE_F16_128 { dtype: DType::F16, key_dim: 128, value_dim: 128, block_q: 128 }
    ATTENTION_FLOATS_AMPERE_F16_256 { dtype: DType::F16, key_dim: 256, value_dim: 256, block_q: 64 }
}

/// Adds the rows' shifts to the shared memory, for which the kernel on codes has no room.
#[repr(C)]
struct WithShifts<S> {
    shared: S,
    shifts: Shifts,
}

// SAFETY: it holds only another block's memory, and shared cells.
unsafe impl<S: Block> Block for WithShifts<S> {
    const THREADS: u32 = S::THREADS;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = S::BLOCKS_PER_MULTIPROCESSOR;
}

/// A warp takes `TILES` tiles of 16 queries.
fn attend<T: Half, const BLOCK_Q: usize, const TILES: usize, const D: usize, const DV: usize, const WIDTH: usize>(
    _: &(),
    params: &AmpereParams,
    WithShifts { shared, shifts }: &WithShifts<Shared<T, BLOCK_Q, WIDTH, WIDTH, DV>>,
) {
    let p = &params.op;
    let Some((job, split)) = Job::find(p, block_idx(), p.splits.in_use(p.tiling.tiles)) else { return };
    let keys = job.grouped_keys(p, split, GROUPED_KEYS as u32);
    let keys = Keys { scales: job.group_scales(p, keys.start), ..Keys::new(p, &job, keys) };

    // The first keys are on their way while the queries become codes.
    let loader = FloatLoader::<T, BLOCK_Q, D, DV, WIDTH>::new(shared);
    loader.load_keys(p, keys, 0);
    copy_async_commit();
    shared.job.set(job, THREADS);
    shared.keys.set(keys, THREADS);
    let softmax: [_; TILES] = from_fn(|tile| {
        let own = shared.own_rows::<TILES>(p, tile, Some(shifts));
        TileSoftmax::new(Scaling::Group, quantize_queries::<T, D, _, _>(own, &shared.q), own)
    });
    shared.attend::<TILES, D, _>(params, loader, softmax);
}

/// Four neighbouring threads share a key of each step.
struct FloatLoader<'a, T, const BLOCK_Q: usize, const D: usize, const DV: usize, const WIDTH: usize> {
    shared: &'a Shared<T, BLOCK_Q, WIDTH, WIDTH, DV>,
    codes: Corner<'a, i8>,
    values: Corner<'a, T>,
}

impl<'a, T: Half, const BLOCK_Q: usize, const D: usize, const DV: usize, const WIDTH: usize>
    FloatLoader<'a, T, BLOCK_Q, D, DV, WIDTH>
{
    fn new(shared: &'a Shared<T, BLOCK_Q, WIDTH, WIDTH, DV>) -> Self {
        let (row, quarter) = (thread_idx() / 4, thread_idx() % 4);
        Self {
            shared,
            codes: shared.codes[0].corner(row, 16 * quarter),
            values: shared.values[0].corner(row, 8 * quarter),
        }
    }

    fn load_keys(&self, p: &Params, keys: Keys, step: u32) {
        let key = Keys::own_key(step);
        let source = keys.dense_rows(p, key)[0] + u64::from(thread_idx() % 4 * 16);
        let corner = self.codes.in_stage(&self.shared.codes, step);
        for column in (0..D as u32 / 64).map(|run| 64 * run) {
            corner.copy::<16>(0, column, source + u64::from(column), key < keys.len);
        }
        let scales = keys.scales + u64::from(step / (GROUPED_KEYS / STEP) as u32 * 16);
        if thread_idx() == 0 {
            self.shared.scales[step as usize % 2].k.copy_four(0, scales, key < keys.len);
        }
    }

    fn load_values(&self, p: &Params, keys: Keys, step: u32) {
        let key = Keys::own_key(step);
        let own = thread_idx() % 4 * 8;
        let source = keys.dense_rows(p, key)[1] + u64::from(2 * own);
        let channels = if key < keys.len { p.value_dim as i32 - own as i32 } else { 0 };
        let corner = self.values.in_stage(&self.shared.values, step);
        for column in (0..DV as u32 / 32).map(|run| 32 * run) {
            corner.copy::<16>(0, column, source + u64::from(2 * column), (column as i32) < channels);
        }
    }
}

impl<T: Half, const BLOCK_Q: usize, const D: usize, const DV: usize, const WIDTH: usize> Loader
    for FloatLoader<'_, T, BLOCK_Q, D, DV, WIDTH>
{
    fn is_plain(_: &Params) -> bool {
        // Every call is plain, but with its loads among P V this variant spills a register on sm_120.
        !(T::IS_F16 && DV == 128)
    }

    fn load(&mut self, p: &Params, keys: Keys, step: u32) {
        self.load_keys(p, keys, step);
        self.load_values(p, keys, step - 1);
        copy_async_commit();
    }
}
