//! What lies in shared memory, and the tiles' way from and to global memory where all threads move them.

use core::array::from_fn;

use super::products::{Cores, Scaled};
use super::{BackwardParams, Step};
use crate::arch::{Half, load_global, thread_idx};
use crate::linear::CHUNK;
use crate::linear::backward::checkpoints::{CommonUnit, Note, StoredState};
use crate::linear::chunk::factors::PerToken;
use crate::linear::chunk::factors::TokenFactors;
use crate::linear::chunk::warp_column;
use crate::linear::chunk::{Chunk, StashedWork, Work};
use crate::tile::{Array, Rows, Stash, Tile, Words, narrow_chunk, widen_chunk};
use crate::{FloatType, Tensor, Tier};

/// In so many passes the block's threads cover a tile, each with a chunk of 16 bytes.
const PASSES: usize = 4;

pub type StoredKeyGradients = [[[u32; 4]; PASSES]; 2];

/// The row and the first column of this thread's chunk.
fn own_chunk<const D: usize>(pass: usize) -> [u32; 2] {
    let per_row = D as u32 / 8;
    [thread_idx() / per_row + 16 * pass as u32, thread_idx() % per_row * 8]
}

/// Loads of f32 that a thread has under way.
const IN_FLIGHT: usize = 4;

/// One chunk's inputs.
#[repr(C)]
pub struct Stage<T, const D: usize> {
    /// At the end, its gradient.
    pub q: Tile<T, 64, D>,
    /// The same.
    pub k: Tile<T, 64, D>,
    pub grad_out: Tile<T, 64, D>,
    /// The inverse, and then Lᵀ.
    pub inverse: Tile<T, 64, 64>,
}

/// What else is known of a chunk before its turn.
#[repr(C)]
pub struct Scalars {
    /// They are those for betas of 1.
    pub factors: TokenFactors,
    pub betas: PerToken,
    /// The words of its `Note`.
    pub note: Array<f32, 4>,
    pub state: Stash<StoredState, 4>,
}

/// The units of the tiles that the block makes.
#[repr(C)]
pub struct TileUnits {
    pub grad_state: CommonUnit,
    pub scores: CommonUnit,
    pub grad_v: CommonUnit,
    /// Those of P and of L.
    pub pairs: [CommonUnit; 2],
}

/// The tiles that no chunk needs before its turn.
#[repr(C)]
pub struct Tiles<T, const D: usize> {
    /// W.
    pub written: Tile<T, 64, D>,
    pub grad_v: Tile<T, 64, D>,
    /// (D ∘ Q Kᵀ)ᵀ without beta, and then Pᵀ.
    pub scores: Tile<T, 64, 64>,
}

/// The block's part of a tensor: its address, the bytes between its rows, and how many rows and columns it has. Taken from
/// the parameters, multiples of each stride would hold registers throughout.
#[repr(C)]
struct StashedRows(Stash<[u32; 6], 6>);

impl StashedRows {
    fn set(&self, tensor: &Tensor<4>, start: [u32; 4], sizes: [u32; 2], threads: u32) {
        let ([a, b], [c, d]) = (tensor.at(start).to_words(), tensor.strides[1].to_words());
        self.0.set([a, b, c, d, sizes[0], sizes[1]], threads);
    }

    fn get(&self, dtype: FloatType, is_aligned: bool) -> Rows {
        let [a, b, c, d, rows, columns] = self.0.get();
        let matrix = Tensor { address: u64::from_words([a, b]), strides: [u64::from_words([c, d])], dtype };
        Rows { matrix, rows: rows as i32, columns: columns as i32, is_aligned }
    }
}

/// What a block reads at every chunk of its work.
#[repr(C)]
pub struct Places {
    pub work: StashedWork,
    q: StashedRows,
    k: StashedRows,
    written: StashedRows,
    inverses: StashedRows,
    grad_out: StashedRows,
    grad_q: StashedRows,
    grad_k: StashedRows,
    grad_v: StashedRows,
}

impl Places {
    /// All the block's `threads` call this.
    pub fn set(&self, params: &BackwardParams, work: Work, sums_heads: bool, threads: u32) {
        let (p, gradients, job) = (&params.chunked.op, &params.gradients, &work.segment.job);
        let (key_head, own_head) = (job.key_at(p, 0, 0), job.value_at(0, 0));
        let [keys, values, pairs] = [p.key_dim, p.value_dim, CHUNK].map(|columns| [job.span.len, columns]);
        self.q.set(&p.q, key_head, keys, threads);
        self.k.set(&p.k, key_head, keys, threads);
        // Under the additive rule W is v.
        self.written.set(&if p.delta { p.out } else { p.v }, own_head, values, threads);
        self.inverses.set(&params.checkpoints.inverses, own_head, pairs, threads);
        self.grad_out.set(&gradients.out, own_head, values, threads);
        let gradients_head = if sums_heads { key_head } else { own_head };
        self.grad_q.set(&gradients.q, gradients_head, keys, threads);
        self.grad_k.set(&gradients.k, gradients_head, keys, threads);
        self.grad_v.set(&p.out, own_head, values, threads);
        self.work.set(work, threads);
    }
}

impl<C: Cores, T: Half, const D: usize, const THREADS: u32> Step<'_, C, T, D, THREADS> {
    /// The chunk, with dO for its values.
    pub fn chunk(&self) -> Chunk<'_, T, D, D> {
        Chunk { q: &self.stage.q, k: &self.stage.k, v: &self.stage.grad_out, factors: &self.scalars.factors }
    }

    /// The chunk's rows of a tensor of this type.
    fn typed_rows(&self, place: &StashedRows, dtype: FloatType) -> Rows {
        let rows = place.get(dtype, self.params.is_aligned).skip_rows(self.first);
        if C::TIER == Tier::Hopper { rows.in_chunks_of::<T>() } else { rows }
    }

    /// The same in the type of the inputs.
    fn rows(&self, place: &StashedRows) -> Rows {
        self.typed_rows(place, self.params.chunked.op.k.dtype)
    }

    fn inverse_rows(&self) -> Rows {
        self.rows(&self.places.inverses).in_chunks_of::<T>()
    }

    fn load<const COLUMNS: usize>(rows: Rows, tile: &Tile<T, 64, COLUMNS>) {
        rows.load::<T, THREADS, IN_FLIGHT, _, _>(tile);
    }

    pub fn load_stage(&self) {
        let Self { stage, places, .. } = *self;
        Self::load(self.rows(&places.k), &stage.k);
        Self::load(self.rows(&places.q), &stage.q);
        Self::load(self.rows(&places.grad_out), &stage.grad_out);
        if self.delta {
            Self::load(self.inverse_rows(), &stage.inverse);
        }
    }

    pub fn load_written(&self) {
        Self::load(self.rows(&self.places.written), &self.tiles.written);
    }

    /// Starts bringing the chunk's tiles into L2.
    pub fn prefetch(&self) {
        let Self { params, places, .. } = *self;
        self.rows(&places.q).prefetch::<THREADS>();
        self.rows(&places.k).prefetch::<THREADS>();
        self.rows(&places.grad_out).prefetch::<THREADS>();
        if self.delta {
            self.inverse_rows().prefetch::<THREADS>();
        }
        if !params.is_summary {
            self.rows(&places.written).prefetch::<THREADS>();
        }
    }

    pub fn note(&self) -> Note {
        Note::from_words(self.scalars.note.get_many(0))
    }

    /// The warp's key channels of S.
    pub fn load_state(&self) -> Scaled<T, D> {
        Scaled(self.scalars.state.get().load(warp_column()), [self.note().state_unit; 2])
    }

    pub fn store_grad_values(&self) {
        self.rows(&self.places.grad_v).store_tile::<T, THREADS, _, _>(&self.tiles.grad_v, self.units.grad_v.get::<T>());
    }

    /// Of dQ and dK in global memory, the chunks of `T` that this thread will store.
    pub fn load_key_gradients(&self) -> StoredKeyGradients {
        [&self.places.grad_q, &self.places.grad_k].map(|place| {
            let rows = self.rows(place);
            from_fn(|pass| {
                let [row, column] = own_chunk::<D>(pass);
                load_global(rows.matrix.at([row]) + u64::from(2 * column), rows.has(row, column))
            })
        })
    }

    pub fn add_key_gradients(&self, stored: StoredKeyGradients) {
        for side in 0..2 {
            let tile = if side == 0 { &self.stage.q } else { &self.stage.k };
            for pass in 0..PASSES {
                let [row, column] = own_chunk::<D>(pass);
                let [own, stored] = [tile.chunk(row, column), stored[side][pass]].map(widen_chunk::<T>);
                tile.set_chunk(row, column, narrow_chunk::<T>(from_fn(|i| own[i] + stored[i])));
            }
        }
    }

    pub fn store_key_gradients(&self) {
        let rows = |place| self.typed_rows(place, self.params.gradients.q.dtype);
        rows(&self.places.grad_q).store_tile::<T, THREADS, _, _>(&self.stage.q, 1.0);
        rows(&self.places.grad_k).store_tile::<T, THREADS, _, _>(&self.stage.k, 1.0);
    }
}
