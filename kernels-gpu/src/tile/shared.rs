//! Tiles in shared memory, in the layout that TMA writes and `wgmma` reads.

use core::array::from_fn;
use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::ops::Range;

use super::{Acc, Barrier, Columns, Corner, Frag, Matrix, Place, WARPGROUP, Warpgroup};
use crate::Tier;
use crate::arch::{
    Half, PANEL_ROW_BYTES, TensorMap, cluster_rank, cluster_size, lane_id, load_matrices, load_shared, shared_address,
    store_matrices, store_shared, swizzle, sync_warp, tma_load, tma_multicast, tma_prefetch, tma_store, tma_stream,
};

/// Rounds eight neighbours to a chunk of 16 bytes.
pub fn narrow_chunk<T: Half>(values: [f32; 8]) -> [u32; 4] {
    from_fn(|i| T::pack([values[2 * i], values[2 * i + 1]]))
}

pub fn widen_chunk<T: Half>(chunk: [u32; 4]) -> [f32; 8] {
    from_fn(|i| T::unpack(chunk[i / 2])[i % 2])
}

/// A matrix in shared memory, cut into swizzled panels of `ROWS` rows of 128 bytes.
#[repr(C, align(1024))]
pub struct Tile<T, const ROWS: usize, const COLUMNS: usize>(UnsafeCell<MaybeUninit<[[T; COLUMNS]; ROWS]>>);

impl<T, const ROWS: usize, const COLUMNS: usize> Tile<T, ROWS, COLUMNS> {
    /// Columns in the 16 bytes that stay together under the swizzle.
    const CHUNK: u32 = 16 / size_of::<T>() as u32;
    const PANEL_COLUMNS: u32 = PANEL_ROW_BYTES / size_of::<T>() as u32;
    const PANEL_BYTES: u32 = ROWS as u32 * PANEL_ROW_BYTES;

    fn address(&self, row: u32, column: u32) -> u32 {
        const { assert!(ROWS.is_multiple_of(8) && (COLUMNS as u32).is_multiple_of(Self::PANEL_COLUMNS)) };
        if cfg!(feature = "sim") {
            assert!(row < ROWS as u32 && column < COLUMNS as u32, "({row}, {column}) in a tile of {ROWS} × {COLUMNS}");
        }
        let within = swizzle(row * PANEL_ROW_BYTES + column % Self::PANEL_COLUMNS * size_of::<T>() as u32);
        shared_address(self) + column / Self::PANEL_COLUMNS * Self::PANEL_BYTES + within
    }

    fn for_each_panel(&self, [column, row, outer, outermost]: [u32; 4], mut copy: impl FnMut(u32, [u32; 4])) {
        for panel in 0..COLUMNS as u32 / Self::PANEL_COLUMNS {
            let first = panel * Self::PANEL_COLUMNS;
            copy(self.address(0, first), [column + first, row, outer, outermost]);
        }
    }

    /// Starts loading the tile from `origin`, innermost axis first. The map's panels must have `ROWS` rows.
    pub fn load(&self, map: &TensorMap, origin: [u32; 4], barrier: &Barrier) {
        self.for_each_panel(origin, |panel, origin| tma_load(panel, map, origin, shared_address(barrier)));
    }

    /// The same for a tile that every block of the cluster asks for, as its number `index`. They take turns to load for all.
    pub fn load_in_cluster(&self, index: u32, map: &TensorMap, origin: [u32; 4], barrier: &Barrier) {
        if cluster_size() == 1 {
            self.load(map, origin, barrier);
        } else if index & (cluster_size() - 1) == cluster_rank() {
            self.for_each_panel(origin, |panel, origin| tma_multicast(panel, map, origin, shared_address(barrier)));
        }
    }

    /// Starts loading the rows from `row` on, with a map whose panels have fewer rows.
    pub fn load_rows(&self, row: u32, map: &TensorMap, origin: [u32; 4], barrier: &Barrier) {
        let offset = row * PANEL_ROW_BYTES;
        self.for_each_panel(origin, |panel, origin| tma_load(panel + offset, map, origin, shared_address(barrier)));
    }

    /// The same, where L2 is to evict the rows first if this `is_last_use` of them.
    pub fn stream_rows(&self, row: u32, map: &TensorMap, origin: [u32; 4], barrier: &Barrier, is_last_use: bool) {
        let offset = row * PANEL_ROW_BYTES;
        self.for_each_panel(origin, |panel, origin| {
            tma_stream(panel + offset, map, origin, shared_address(barrier), is_last_use)
        });
    }

    /// Starts bringing what [`load`](Self::load) would read into L2.
    pub fn prefetch(map: &TensorMap, [column, row, outer, outermost]: [u32; 4]) {
        for panel in 0..COLUMNS as u32 / Self::PANEL_COLUMNS {
            tma_prefetch(map, [column + panel * Self::PANEL_COLUMNS, row, outer, outermost]);
        }
    }

    /// Starts storing the tile at `origin`.
    pub fn store(&self, map: &TensorMap, origin: [u32; 4]) {
        self.for_each_panel(origin, |panel, origin| tma_store(map, origin, panel));
    }

    /// Reads the 16 bytes from (`row`, `column`) on.
    pub fn chunk(&self, row: u32, column: u32) -> [u32; 4] {
        load_shared(self.address(row, column))
    }

    /// Writes a chunk, or a part of one, from (`row`, `column`) on.
    pub fn set_chunk<const WORDS: usize>(&self, row: u32, column: u32, chunk: [u32; WORDS]) {
        store_shared(self.address(row, column), chunk);
    }

    /// Deals the chunks of `rows` out to a warpgroup, and calls `action` with the row and column of each of this
    /// thread's.
    pub fn for_each_chunk(&self, rows: Range<u32>, warpgroup: Warpgroup, mut action: impl FnMut(u32, u32)) {
        let per_row = COLUMNS as u32 / Self::CHUNK;
        for chunk in (rows.start * per_row + warpgroup.thread..rows.end * per_row).step_by(WARPGROUP as usize) {
            action(chunk / per_row, chunk % per_row * Self::CHUNK);
        }
    }

    /// A thread's own corner of the tile, from which constant offsets are nearly free.
    pub fn corner(&self, row: u32, column: u32) -> Corner<'_, T> {
        Corner::new(self.address(row, column), Self::PANEL_BYTES)
    }

    /// The tile as an operand.
    pub fn matrix(&self) -> Matrix<'_, T, ROWS, COLUMNS, false> {
        Matrix::within(self, 0, Self::PANEL_BYTES)
    }

    /// The tile's transpose as an operand.
    pub fn transposed(&self) -> Matrix<'_, T, COLUMNS, ROWS, true> {
        Matrix::within(self, 0, Self::PANEL_BYTES)
    }
}

impl<const ROWS: usize, const COLUMNS: usize> Tile<f32, ROWS, COLUMNS> {
    /// Reads a warp's 16 rows from `row` on, a multiple of 16.
    pub fn read_floats(&self, row: u32) -> Acc<COLUMNS> {
        let first = Place::of(0, 0);
        let start = self.address(row + first.row(), first.column());
        Acc::from_groups(|group| {
            let column = 8 * group as u32;
            let upper = (start ^ (column % 32 * 4)) + column / 32 * Self::PANEL_BYTES;
            let [[a, b], [c, d]]: [[f32; 2]; 2] = [upper, upper + 8 * PANEL_ROW_BYTES].map(load_shared);
            [a, b, c, d]
        })
    }
}

/// A warp's copies between the tile and its registers. `row` and `column` are multiples of 16, and name the tile's
/// corner.
impl<T: Half, const ROWS: usize, const COLUMNS: usize> Tile<T, ROWS, COLUMNS> {
    /// The 64 columns from `64 * index` on.
    pub fn panel(&self, index: u32) -> &Tile<T, ROWS, 64> {
        // SAFETY: a panel of 16-bit elements is laid out as a tile of 64 columns, and this is one of the tile's panels.
        unsafe { &*core::ptr::from_ref(self).cast::<Tile<T, ROWS, 64>>().add(index as usize % (COLUMNS / 64)) }
    }

    /// The row of an 8 × 8 matrix that this lane names, in square number `square`.
    fn square_address<const TRANSPOSED: bool>(&self, row: u32, column: u32, square: u32) -> u32 {
        let line = lane_id() % 8;
        let lower = lane_id() / 8 % 2 * 8;
        let right = lane_id() / 16 * 8;
        // Squares below each other share their swizzle, and those side by side differ in it by a constant. Saying so
        // keeps the compiler from holding every address in a register of its own.
        match TRANSPOSED {
            true => self.address(right + line, column + lower) + (row + 16 * square) * PANEL_ROW_BYTES,
            false => {
                let column = column + 16 * square;
                (self.address(row + lower + line, right) ^ (column % 64 * 2)) + column / 64 * Self::PANEL_BYTES
            }
        }
    }

    /// Reads 16 rows and `N` columns.
    pub fn read<const N: usize>(&self, row: u32, column: u32) -> Frag<T, N> {
        Frag::from_squares(|square| load_matrices::<false>(self.square_address::<false>(row, column, square)))
    }

    /// Reads `N` rows and 16 columns, transposed.
    pub fn read_transposed<const N: usize>(&self, row: u32, column: u32) -> Frag<T, N> {
        Frag::from_squares(|square| load_matrices::<true>(self.square_address::<true>(row, column, square)))
    }

    /// Writes 16 rows and `N` columns.
    pub fn write<const N: usize>(&self, row: u32, column: u32, frag: &Frag<T, N>) {
        for square in 0..N / 16 {
            store_matrices::<false>(self.square_address::<false>(row, column, square as u32), frag.square(square));
        }
    }

    /// As [`write`](Self::write), with the instructions of `tier`: only Hopper has `stmatrix`.
    pub fn write_on<const N: usize>(&self, tier: Tier, row: u32, column: u32, frag: &Frag<T, N>) {
        if tier == Tier::Hopper {
            return self.write(row, column, frag);
        }
        // As with `stmatrix`, the warp's earlier reads come first.
        sync_warp();
        let first = Place::of(0, 0);
        let corner = self.corner(row + first.row(), column + first.column());
        for square in 0..N / 16 {
            let words = frag.square(square);
            (0..4).for_each(|i| corner.set(i as u32 % 2 * 8, 16 * square as u32 + i as u32 / 2 * 8, words[i]));
        }
    }

    /// The same memory as a tile of the other 16-bit type.
    pub fn cast<U: Half>(&self) -> &Tile<U, ROWS, COLUMNS> {
        // SAFETY: both types have 16 bits, and a tile may hold any.
        unsafe { &*core::ptr::from_ref(self).cast() }
    }

    /// Writes the transpose of `frag`: `N` rows and 16 columns.
    pub fn write_transposed<const N: usize>(&self, row: u32, column: u32, frag: &Frag<T, N>) {
        for square in 0..N / 16 {
            store_matrices::<true>(self.square_address::<true>(row, column, square as u32), frag.square(square));
        }
    }
}

/// A thread's own accesses, for the few steps that the tensor cores do not take.
impl<T: Half, const ROWS: usize, const COLUMNS: usize> Tile<T, ROWS, COLUMNS> {
    pub fn get(&self, row: u32, column: u32) -> f32 {
        T::unpack(self.bits(row, column).into())[0]
    }

    pub fn bits(&self, row: u32, column: u32) -> u16 {
        load_shared(self.address(row, column))
    }

    pub fn set(&self, row: u32, column: u32, value: f32) {
        store_shared(self.address(row, column), T::pack([value, 0.0]) as u16);
    }

    /// Reads the thread's columns of one row.
    pub fn read_row(&self, row: u32) -> Columns<COLUMNS> {
        Columns::from_pairs(|column| T::unpack(load_shared(self.address(row, column))))
    }
}
