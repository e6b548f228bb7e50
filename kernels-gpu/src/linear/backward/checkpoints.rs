//! What the forward kernels leave of each chunk for the way back: the state at its start, and under the delta rule its
//! inverse and W. W waits where the gradient of v will go.

use crate::arch::{
    Half, bulk_prefetch, inverse_power_of_two, lane_id, load_global, prefetch_l2, store_global, sync_threads,
    thread_idx,
};
use crate::linear::chunk::Work;
use crate::linear::{CHUNK, Params};
use crate::tile::{Acc, Array, Frag, Rows, Words, lanes_max};
use crate::{AnyTensor, Tensor};

/// The bytes of a square of 16 × 16.
const SQUARE_BYTES: u32 = 512;
/// In f16, a tile is scaled so that its largest magnitude is about this.
const TILE_SIZE: f32 = 1024.0;
/// No tile is scaled up from less than this, so that what is scaled along with it stays within f32.
const SMALLEST_SCALED: f32 = 1e-15;

/// The workspace. A state lies as the left operands of the warps that will read it: square by square, with key channels
/// for rows.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Checkpoints {
    /// `[B, S, H]`, with a head's rows contiguous. The rows of a chunk's tokens hold the state at its end. Once that has been
    /// read, they may take the head's share of the chunk's gradients.
    pub states: AnyTensor<3>,
    /// `[boundaries + N, H]`: the state at each segment's start. The N are there only with an initial state.
    pub first_states: AnyTensor<2>,
    /// Those boundaries.
    pub boundaries: u32,
    /// `[B, S, H, 64]`.
    pub inverses: Tensor<4>,
    /// `[B, S, H]`: each chunk's `Note`, at its first token.
    pub notes: AnyTensor<3>,
}

impl Checkpoints {
    /// The bytes of one state.
    pub fn state_bytes(key_dim: u32, value_dim: u32) -> u32 {
        key_dim.div_ceil(16) * value_dim.div_ceil(16) * SQUARE_BYTES
    }

    /// The state before token `first`.
    pub(in crate::linear) fn state(&self, p: &Params, work: &Work, first: u32) -> StoredState {
        let (segment, job) = (&work.segment, &work.segment.job);
        let slot = if segment.is_first { self.boundaries + job.sequence } else { segment.boundary.wrapping_sub(1) };
        let address =
            if first > 0 { self.states.at(job.gate_at(first - CHUNK)) } else { self.first_states.at([slot, job.head]) };
        let exists = first > 0 || !segment.is_first || p.initial_state.is_given() && job.span.len > 0;
        StoredState { address, squares: [if exists { p.key_dim.div_ceil(16) } else { 0 }, p.value_dim.div_ceil(16)] }
    }

    /// The inverse of the chunk from token `first` on.
    pub(in crate::linear) fn inverse<T: Half>(&self, work: &Work, first: u32) -> Rows {
        let job = &work.segment.job;
        let matrix = Tensor { address: self.inverses.at(job.value_at(first, 0)), ..self.inverses.along(1) };
        Rows { matrix, rows: job.span.len as i32 - first as i32, columns: CHUNK as i32, is_aligned: true }
            .in_chunks_of::<T>()
    }

    pub(in crate::linear) fn store_note(&self, work: &Work, first: u32, note: Note, wanted: bool) {
        let words = [note.state_unit, note.written_unit, f32::from(note.is_ill_conditioned), 0.0];
        store_global(self.notes.at(work.segment.job.gate_at(first)), words, wanted);
    }

    /// The words of a [`Note`].
    pub(in crate::linear) fn fetch_note(&self, work: &Work, first: u32) -> [f32; 4] {
        load_global(self.notes.at(work.segment.job.gate_at(first)), first < work.segment.job.span.len)
    }
}

/// How a chunk was stored.
#[derive(Clone, Copy)]
pub(in crate::linear) struct Note {
    /// What the stored state must be multiplied by.
    pub state_unit: f32,
    /// The same for W.
    pub written_unit: f32,
    /// Whether the chunk ran token by token, so that its inverse is of no use.
    pub is_ill_conditioned: bool,
}

impl Note {
    pub fn from_words([state_unit, written_unit, is_ill_conditioned, _]: [f32; 4]) -> Self {
        Self { state_unit, written_unit, is_ill_conditioned: is_ill_conditioned != 0.0 }
    }
}

/// One state in the workspace. One that is not there has no squares, and reads as zeros.
#[derive(Clone, Copy)]
pub(in crate::linear) struct StoredState {
    address: u64,
    /// Along K and along V.
    squares: [u32; 2],
}

impl Words<4> for StoredState {
    fn to_words(self) -> [u32; 4] {
        let [low, high] = self.address.to_words();
        [low, high, self.squares[0], self.squares[1]]
    }

    fn from_words([low, high, along_k, along_v]: [u32; 4]) -> Self {
        Self { address: u64::from_words([low, high]), squares: [along_k, along_v] }
    }
}

impl StoredState {
    fn square(&self, along_k: u32, along_v: u32) -> (u64, bool) {
        let offset = (along_k * self.squares[1] + along_v) * SQUARE_BYTES + 16 * lane_id();
        (self.address + u64::from(offset), along_k < self.squares[0] && along_v < self.squares[1])
    }

    /// Stores a warp's 16 columns from `first_column` on, which it holds as rows.
    pub fn store<T: Half, const K: usize>(&self, first_column: u32, columns: &Frag<T, K>) {
        for index in 0..K / 16 {
            let (address, exists) = self.square(index as u32, first_column / 16);
            store_global(address, columns.part::<16>(index).transposed().square(0), exists);
        }
    }

    /// Reads a warp's 16 key channels from `first_row` on.
    pub fn load<T: Half, const V: usize>(&self, first_row: u32) -> Frag<T, V> {
        Frag::from_squares(|index| {
            let (address, exists) = self.square(first_row / 16, index);
            load_global(address, exists)
        })
    }

    /// Starts bringing it into L2, from one thread on Hopper.
    pub fn prefetch_in_bulk(&self) {
        if self.squares[0] > 0 {
            bulk_prefetch(self.address, self.squares[0] * self.squares[1] * SQUARE_BYTES);
        }
    }

    /// Starts bringing it into L2. The block has a thread for each of its lines.
    pub fn prefetch(&self) {
        let offset = 128 * thread_idx();
        prefetch_l2(self.address + u64::from(offset), offset < self.squares[0] * self.squares[1] * SQUARE_BYTES);
    }
}

/// How the warps that make a tile agree on the power of two that brings it into f16's range. bf16 needs none.
#[repr(C)]
pub(in crate::linear) struct CommonUnit(Array<f32, 8>);

impl CommonUnit {
    /// Rounds the warp's part of the tile. It is `warp` of so many `warps`, which all call this and meet in `sync`.
    pub fn narrow<T: Half, const N: usize>(
        &self,
        part: &Acc<N>,
        [warp, warps]: [u32; 2],
        sync: impl FnOnce(),
    ) -> Frag<T, N> {
        if !T::IS_F16 {
            return part.narrow();
        }
        let [upper, lower] = part.fold_rows([SMALLEST_SCALED; 2], |largest, x| largest.max(x.abs()));
        let largest = lanes_max::<32>(upper.max(lower));
        if lane_id() < 8 && lane_id() % warps == warp {
            self.0.set(lane_id(), largest);
        }
        sync();
        let factor = self.factor();
        part.map(|x, _| x * factor).narrow()
    }

    /// The same for all the block's `threads`.
    pub fn narrow_in_block<T: Half, const N: usize>(&self, part: &Acc<N>, threads: u32) -> Frag<T, N> {
        self.narrow(part, [thread_idx() / 32, threads / 32], || sync_threads(threads))
    }

    /// What the tile must be multiplied by.
    pub fn get<T: Half>(&self) -> f32 {
        if T::IS_F16 { inverse_power_of_two(self.factor()) } else { 1.0 }
    }

    fn factor(&self) -> f32 {
        let fours: [[f32; 4]; 2] = [0, 4].map(|first| self.0.get_many(first));
        TILE_SIZE * inverse_power_of_two((0..8).fold(0.0, |largest, i| fours[i / 4][i % 4].max(largest)))
    }
}
