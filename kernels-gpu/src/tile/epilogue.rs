//! The epilogue of a Hopper product, which stores one tile while the tensor cores are at the next.
//!
//! A result waits in registers, rounded to 16 bits, and leaves one panel at a time. Each warp stages and stores its own
//! rows, so no barrier is needed, and nearly all shared memory is left for the operands.

use super::{Acc, Frag, Origin, Tile, Warpgroup};
use crate::arch::{Half, fence_async_proxy, lane_id, sync_warp, tma_store_commit, tma_store_wait};

/// Rows in the panels of a map that an `Epilogue` stores to.
pub const EPILOGUE_ROWS: u32 = 16;

/// A warp's double buffer: it writes one panel while TMA stores the other.
pub type Staging<T> = [Tile<T, 16, 64>; 2];

/// A warp's 16 rows of a result with `WIDTH` columns. `store` starts the copy of one panel to its origin.
pub struct Epilogue<'a, T, const WIDTH: usize, F> {
    staging: &'a Staging<T>,
    store: F,
    first_row: u32,
    result: Frag<T, WIDTH>,
    origin: Origin,
    /// The result's panels, and how many of them are on their way.
    panels: u32,
    sent: u32,
    turn: u32,
}

impl<'a, T: Half, const WIDTH: usize, F: Fn(&Tile<T, 16, 64>, Origin)> Epilogue<'a, T, WIDTH, F> {
    /// An epilogue with nothing to store yet.
    pub fn new<const WARPS: usize>(staging: &'a [Staging<T>; WARPS], warpgroup: Warpgroup, store: F) -> Self {
        let warp = 4 * warpgroup.index + warpgroup.warp;
        let result = Acc::zero().narrow();
        let staging = &staging[warp as usize % WARPS];
        Self {
            staging,
            store,
            first_row: EPILOGUE_ROWS * warp,
            result,
            origin: Origin::default(),
            panels: WIDTH as u32 / 64,
            sent: WIDTH as u32 / 64,
            turn: 0,
        }
    }

    /// Takes the warp's rows of the tile at `origin`, which has up to `WIDTH` columns.
    pub fn post<const N: usize>(&mut self, sums: &Acc<N>, origin: Origin) {
        self.send_all();
        let result = sums.narrow::<T>();
        self.result =
            Frag::from_squares(|square| if square < N as u32 / 16 { result.square(square as usize) } else { [0; 4] });
        self.panels = N as u32 / 64;
        self.sent = 0;
        self.origin = Origin { row: origin.row.wrapping_add(self.first_row), ..origin };
    }

    /// Sends one panel, if one is left.
    pub fn send_next(&mut self) {
        if self.sent == self.panels {
            return;
        }
        let staging = &self.staging[self.turn as usize % 2];
        self.wait::<1>();
        for panel in 0..WIDTH / 64 {
            if panel as u32 == self.sent {
                staging.write(0, 0, &self.result.part::<64>(panel));
            }
        }
        fence_async_proxy();
        sync_warp();
        if lane_id() == 0 {
            (self.store)(staging, Origin { column: self.origin.column + 64 * self.sent, ..self.origin });
            tma_store_commit();
        }
        self.sent += 1;
        self.turn ^= 1;
    }

    /// Sends what is left, and waits for the stores, which must not outlive the block's shared memory.
    pub fn finish(mut self) {
        self.send_all();
        self.wait::<0>();
    }

    /// Sends every panel that is left.
    pub fn send_all(&mut self) {
        while self.sent != self.panels {
            self.send_next();
        }
    }

    fn wait<const LATER: usize>(&self) {
        if lane_id() == 0 {
            tma_store_wait::<LATER>();
        }
        sync_warp();
    }
}
