//! Brings a chunk's q, k, v and factors into shared memory. Each load is one group of `cp.async`s.

use super::AmpereParams;
use crate::Tensor;
use crate::arch::{Half, copy_async_commit, thread_idx, warp_vote_all};
use crate::linear::CHUNK;
use crate::linear::chunk::factors::Gates;
use crate::linear::chunk::part::{Part, StashedPart};
use crate::linear::chunk::{Chunk, StashedWork, Work};
use crate::tile::Tile;

/// What a block reads at every chunk of its work.
#[repr(C)]
pub(super) struct Places {
    pub work: StashedWork,
    pub q: StashedPart,
    pub k: StashedPart,
    pub v: StashedPart,
    pub out: StashedPart,
}

impl Places {
    /// The block takes so many `columns` of the state, and all its `threads` call this.
    pub fn set(&self, params: &AmpereParams, work: Work, columns: u32, threads: u32) {
        let p = &params.chunked.op;
        self.q.set(Part::of_keys(p, &work, &p.q), threads);
        self.k.set(Part::of_keys(p, &work, &p.k), threads);
        self.v.set(Part::of_values(p, &work, columns, &p.v), threads);
        self.out.set(Part::of_values(p, &work, columns, &p.out), threads);
        self.work.set(work, threads);
    }
}

/// `IN_FLIGHT` is that of [`Rows::load`].
pub(super) struct Loader<'a, const THREADS: u32, const K_STAGES: usize, const IN_FLIGHT: usize> {
    params: &'a AmpereParams,
    places: &'a Places,
    /// In the warp that writes the factors, those of the next chunk whose keys are to be loaded. With one stage, the block
    /// waits for the keys anyway.
    gates: Option<Gates>,
}

impl<'a, const THREADS: u32, const K_STAGES: usize, const IN_FLIGHT: usize> Loader<'a, THREADS, K_STAGES, IN_FLIGHT> {
    pub fn new(params: &'a AmpereParams, places: &'a Places) -> Self {
        let gates = (K_STAGES > 1).then(|| Gates::fetch(&params.chunked.op, &places.work.get().segment.job, 0));
        Self { params, places, gates }
    }

    /// Loads a tile from token `first` on. If the block has to wait for that, it also starts bringing the next into L2.
    fn load<T: Half, const WIDTH: usize>(&self, tile: &Tile<T, 64, WIDTH>, part: Part, tensor: &Tensor<4>, first: u32) {
        // The four tensors have one type. Saying so lets their branches merge.
        let rows =
            part.rows(&Tensor { dtype: self.params.chunked.op.k.dtype, ..*tensor }, self.params.is_aligned, first);
        rows.load::<T, THREADS, IN_FLIGHT, _, _>(tile);
        if K_STAGES == 1 || !rows.is_in_chunks() {
            rows.skip_rows(CHUNK).prefetch::<THREADS>();
        }
    }

    pub fn load_queries<T: Half, const K: usize>(&self, q: &Tile<T, 64, K>, first: u32) {
        if self.params.has_output {
            self.load(q, self.places.q.get(), &self.params.chunked.op.q, first);
        }
        copy_async_commit();
    }

    /// Loads the keys, and has one warp write the factors: one of those with the less work before the next barrier.
    pub fn load_keys<T: Half, const K: usize, const V: usize>(&mut self, chunk: &Chunk<T, K, V>, first: u32) {
        let p = &self.params.chunked.op;
        self.load(chunk.k, self.places.k.get(), &p.k, first);
        copy_async_commit();
        if warp_vote_all(thread_idx() / 32 == if p.delta { THREADS / 32 - 4 } else { 0 }) {
            let job = &self.places.work.get().segment.job;
            chunk.factors.write(p, p.delta, &self.gates.take().unwrap_or_else(|| Gates::fetch(p, job, first)));
            self.gates = (K_STAGES > 1).then(|| Gates::fetch(p, job, first + CHUNK));
        }
    }

    pub fn load_values<T: Half, const V: usize>(&self, v: &Tile<T, 64, V>, first: u32) {
        self.load(v, self.places.v.get(), &self.params.chunked.op.v, first);
        copy_async_commit();
    }
}
