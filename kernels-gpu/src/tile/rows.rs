//! Rows of floats in global memory, of any type and alignment, on their way to or from a tile.

use core::array::from_fn;

use super::{Acc, Frag, Place, Tile, narrow_chunk, widen_chunk};
use crate::arch::{Half, lane_id, load_global, prefetch_l2, rolled, store_global, sync_warp, thread_idx};
use crate::{FloatType, Tensor, Tier};

/// A matrix in global memory, of type `T` or in f32 wherever a tile of `T` meets it.
#[derive(Clone, Copy)]
pub struct Rows {
    /// Its first element and its type, and the bytes between rows.
    pub matrix: Tensor<1>,
    /// How many rows exist. It may be negative.
    pub rows: i32,
    /// How many columns exist. It may be negative.
    pub columns: i32,
    /// Whether every row is made of whole, aligned runs of 16 bytes.
    pub is_aligned: bool,
}

impl Rows {
    /// The same matrix from a later row on.
    pub fn skip_rows(self, row: u32) -> Self {
        let matrix = Tensor { address: self.matrix.at([row]), ..self.matrix };
        Self { matrix, rows: self.rows - row as i32, ..self }
    }

    pub fn has(&self, row: u32, column: u32) -> bool {
        (row as i32) < self.rows && (column as i32) < self.columns
    }

    /// Whether its rows are whole chunks of a tile. Those come by `cp.async`, and all others through registers.
    pub fn is_in_chunks(&self) -> bool {
        self.is_aligned && self.matrix.dtype != FloatType::F32
    }

    /// The same matrix, which the caller knows to be so, and of type `T`.
    pub fn in_chunks_of<T: Half>(self) -> Self {
        let dtype = if T::IS_F16 { FloatType::F16 } else { FloatType::BF16 };
        Self { matrix: Tensor { dtype, ..self.matrix }, is_aligned: true, ..self }
    }

    /// Stores `tile`, times a `unit` in f16, in its corner. All the block's `THREADS` threads call this.
    pub fn store_tile<T: Half, const THREADS: u32, const ROWS: usize, const COLUMNS: usize>(
        &self,
        tile: &Tile<T, ROWS, COLUMNS>,
        unit: f32,
    ) {
        let per_row = COLUMNS as u32 / 8;
        let step = THREADS / per_row;
        let passes = ROWS as u32 / step;
        let (row, column) = (thread_idx() / per_row, thread_idx() % per_row * 8);
        let corner = tile.corner(row, column);
        let values =
            |pass: u32| widen_chunk::<T>(corner.get(pass * step, 0)).map(|x| if T::IS_F16 { x * unit } else { x });
        let address = |pass: u32, size: u32| {
            self.matrix.at([row]) + u64::from(column * size) + u64::from(pass * step) * self.matrix.strides[0]
        };
        let exists = |pass: u32, offset: u32| self.has(row + pass * step, column + offset);

        if self.is_in_chunks() {
            for pass in 0..passes {
                let chunk = if T::IS_F16 { narrow_chunk::<T>(values(pass)) } else { corner.get(pass * step, 0) };
                store_global(address(pass, 2), chunk, exists(pass, 0));
            }
            return;
        }
        let size = self.matrix.dtype.size() as u32;
        for pass in rolled(passes) {
            let (start, values) = (address(pass, size), values(pass));
            if self.is_aligned {
                let four = |first: usize| -> [f32; 4] { from_fn(|i| values[first + i]) };
                store_global(start, four(0), exists(pass, 0));
                store_global(start + 16, four(4), exists(pass, 4));
            } else {
                self.matrix.store::<8>(|i| (start + u64::from(i as u32 * size), values[i], exists(pass, i as u32)));
            }
        }
    }

    /// Loads its corner into `tile`, with zeros past its ends. All the block's `THREADS` threads call this. In f32, each
    /// has `IN_FLIGHT` loads under way at a time.
    pub fn load<T: Half, const THREADS: u32, const IN_FLIGHT: usize, const ROWS: usize, const COLUMNS: usize>(
        &self,
        tile: &Tile<T, ROWS, COLUMNS>,
    ) {
        let per_row = COLUMNS as u32 / 8;
        let step = THREADS / per_row;
        let passes = ROWS as u32 / step;
        let (row, column) = (thread_idx() / per_row, thread_idx() % per_row * 8);
        let corner = tile.corner(row, column);
        let address = |pass: u32, size: u32| {
            self.matrix.at([row]) + u64::from(column * size) + u64::from(pass * step) * self.matrix.strides[0]
        };
        let exists = |pass: u32, offset: u32| self.has(row + pass * step, column + offset);
        let set = |pass: u32, values: [f32; 8]| corner.set(pass * step, 0, narrow_chunk::<T>(values));

        if self.is_in_chunks() {
            (0..passes).for_each(|pass| corner.copy::<16>(pass * step, 0, address(pass, 2), exists(pass, 0)));
        } else if self.is_aligned {
            let together = IN_FLIGHT as u32 / 2;
            for first in rolled(passes / together).map(|batch| batch * together) {
                let fours: [[f32; 4]; IN_FLIGHT] = from_fn(|i| {
                    let pass = first + i as u32 / 2;
                    let offset = i as u32 % 2 * 4;
                    load_global(address(pass, 4) + u64::from(4 * offset), exists(pass, offset))
                });
                (0..IN_FLIGHT / 2).for_each(|i| set(first + i as u32, from_fn(|j| fours[2 * i + j / 4][j % 4])));
            }
        } else {
            rolled(passes).for_each(|pass| set(pass, self.read_eight(row + pass * step, column)));
        }
    }

    /// Reads eight neighbours at any alignment, with zeros past the ends.
    fn read_eight(&self, row: u32, column: u32) -> [f32; 8] {
        let start = self.matrix.at([row]) + u64::from(column * self.matrix.dtype.size() as u32);
        self.matrix.fetch_in_rows(|i| (start, i as u32, self.has(row, column + i as u32))).all()
    }

    /// Starts bringing its first 64 rows into L2, up to 1024 bytes of each. All the block's `THREADS` threads call this.
    pub fn prefetch<const THREADS: u32>(&self) {
        let per_row = THREADS / 64;
        let row = thread_idx() / per_row;
        let bytes = self.columns * self.matrix.dtype.size() as i32;
        for turn in 0..8 / per_row {
            let offset = 128 * (turn * per_row + thread_idx() % per_row);
            prefetch_l2(self.matrix.at([row]) + u64::from(offset), (row as i32) < self.rows && (offset as i32) < bytes);
        }
    }
}

/// A warp's accesses to the first 16 rows, as a register tile.
impl Rows {
    /// Stores `N` columns in `T`, through `staging`.
    pub fn store<T: Half, const N: usize>(&self, staging: &Tile<T, 16, 64>, frag: &Frag<T, N>) {
        let address = |row: u32, column: u32| self.matrix.at([row]) + u64::from(2 * column);
        staging.stage(frag);
        if self.is_aligned {
            return staging.for_each_staged::<N>(|row, column, chunk| {
                store_global(address(row, column), chunk, self.has(row, column));
            });
        }
        for index in rolled(N as u32 / 2).map(|turn| 32 * turn + lane_id()) {
            let (row, column) = (index / N as u32, index % N as u32);
            store_global(address(row, column), staging.bits(row, column), self.has(row, column));
        }
    }

    /// Stores `N` columns in f32.
    pub fn store_f32<const N: usize>(&self, values: &Acc<N>) {
        let place = self.places(4);
        if self.is_aligned {
            values.for_each_pair(|pair, at| store_global(place(at).0, pair, place(at).1));
        } else {
            values.for_each(|value, at| store_global(place(at).0, value, place(at).1));
        }
    }

    /// Loads `N` columns of `T`, or of f32 if `is_f32`.
    pub fn read<T: Half, const N: usize>(&self, is_f32: bool) -> Acc<N> {
        let place = self.places(if is_f32 { 4 } else { 2 });
        match (is_f32, self.is_aligned) {
            (true, _) => Acc::from_fn(|at| load_global(place(at).0, place(at).1)),
            (false, true) => Acc::from_pairs(|at| T::unpack(load_global(place(at).0, place(at).1))),
            (false, false) => Acc::from_fn(|at| T::unpack(load_global::<u16>(place(at).0, place(at).1).into())[0]),
        }
    }

    /// What gives the address of each of the thread's elements of `size` bytes, and whether it exists.
    fn places(&self, size: u32) -> impl Fn(Place) -> (u64, bool) {
        let starts = Place::rows().map(|row| self.matrix.at([row]) + u64::from(size * Place::of(0, 0).column()));
        let ends = Place::rows().map(|row| Place::limit(if (row as i32) < self.rows { self.columns } else { 0 }));
        move |at| (starts[at.half()] + u64::from(size * at.column_offset()), at.is_before(ends[at.half()]))
    }
}

/// A warp's accesses to the 16 columns from `first_column` on, through the same columns of a tile.
impl Rows {
    /// The row and column of the lane's chunk among the first 16 rows. Eight lanes take eight rows, which lie in different
    /// banks.
    fn own_chunk(first_column: u32) -> (u32, u32) {
        (lane_id() / 16 * 8 + lane_id() % 8, first_column + lane_id() / 8 % 2 * 8)
    }

    /// Loads 16 rows, with zeros past the ends. If they are [in chunks](Self::is_in_chunks), this only starts a `cp.async`.
    pub fn load_square<T: Half, const COLUMNS: usize>(&self, tile: &Tile<T, 16, COLUMNS>, first_column: u32) {
        let (row, column) = Self::own_chunk(first_column);
        if self.is_in_chunks() {
            tile.corner(row, column).copy::<16>(
                0,
                0,
                self.matrix.at([row]) + u64::from(2 * column),
                self.has(row, column),
            );
        } else {
            tile.set_chunk(row, column, narrow_chunk::<T>(self.read_eight(row, column)));
        }
    }

    /// Stores `values`, which have a row for each of those columns.
    pub fn store_transposed<T: Half, const ROWS: usize, const COLUMNS: usize>(
        &self,
        staging: &Tile<T, ROWS, COLUMNS>,
        first_column: u32,
        values: &Acc<ROWS>,
    ) {
        if self.is_in_chunks() {
            let values = values.narrow::<T>();
            for square in 0..ROWS / 16 {
                staging.write_on(
                    Tier::Ampere,
                    16 * square as u32,
                    first_column,
                    &values.part::<16>(square).transposed(),
                );
            }
            sync_warp();
            let (row, column) = Self::own_chunk(first_column);
            let start = self.matrix.at([row]) + u64::from(2 * column);
            for further in (0..ROWS as u32 / 16).map(|square| 16 * square) {
                let address = start + u64::from(further) * self.matrix.strides[0];
                store_global(address, staging.chunk(row + further, column), self.has(row + further, column));
            }
            return;
        }
        let row = Place::of(0, 0).column();
        let column = first_column + Place::rows()[0];
        let size = self.matrix.dtype.size() as u32;
        let start = self.matrix.at([row]) + u64::from(size * column);
        for group in 0..ROWS / 8 {
            self.matrix.store::<4>(|i| {
                let half = i as u32 / 2;
                let further = 8 * group as u32 + i as u32 % 2;
                let address = start + u64::from(further) * self.matrix.strides[0] + u64::from(8 * half * size);
                (address, values[Place::of(i / 2, 2 * group + i % 2)], self.has(row + further, column + 8 * half))
            });
        }
    }
}

/// A warp's own tile, through which its results leave in whole lines.
impl<T: Half> Tile<T, 16, 64> {
    pub fn stage<const N: usize>(&self, frag: &Frag<T, N>) {
        self.write_on(Tier::Ampere, 0, 0, frag);
        sync_warp();
    }

    /// Visits this lane's chunks of the first `N` columns, each with its row and column.
    pub fn for_each_staged<const N: usize>(&self, visit: impl Fn(u32, u32, [u32; 4])) {
        let per_row = N as u32 / 8;
        for pass in 0..per_row / 2 {
            let (row, column) = (pass * 32 / per_row + lane_id() / per_row, lane_id() % per_row * 8);
            visit(row, column, self.chunk(row, column));
        }
    }
}
