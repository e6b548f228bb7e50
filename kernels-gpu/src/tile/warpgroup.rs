//! Four neighbouring warps that work together.

use crate::arch::{
    elect_one, fence_async_proxy, pin, sync_barrier, thread_idx, tma_store_commit, tma_store_wait, warp_shuffle_idx,
};

/// Threads in a warpgroup.
pub const WARPGROUP: u32 = 128;

/// The calling thread's warpgroup.
#[derive(Clone, Copy)]
pub struct Warpgroup {
    /// Its index in the block.
    pub index: u32,
    /// The warp's index in the warpgroup.
    pub warp: u32,
    /// The thread's index in the warpgroup.
    pub thread: u32,
}

impl Warpgroup {
    pub fn current() -> Self {
        // The shuffle tells `ptxas` that the value is uniform, which keeps descriptors in uniform registers.
        let warp = warp_shuffle_idx(thread_idx() / 32, 0);
        Self { index: warp / 4, warp: warp % 4, thread: thread_idx() % WARPGROUP }
    }

    /// The same warpgroup behind an optimization barrier, so that the compiler cannot hoist what follows from it out of
    /// a loop, and then spill it.
    pub fn pinned(self) -> Self {
        let [warp, thread] = pin([self.warp, self.thread], 2);
        Self { warp, thread, ..self }
    }

    /// Whether this thread is the one that issues the warpgroup's copies.
    pub fn is_leader(self) -> bool {
        self.thread == 0
    }

    /// The same where all its threads ask together. Under this `ptxas` keeps the loop around it in uniform registers.
    pub fn elects(self) -> bool {
        self.warp == 0 && elect_one()
    }

    /// The first of the 16 rows that this warp holds of a register tile.
    pub fn first_row(self) -> u32 {
        16 * self.warp
    }

    pub fn sync(self) {
        sync_barrier(1 + self.index, WARPGROUP);
    }

    /// Makes what the warpgroup wrote to shared memory readable by its `wgmma` and TMA.
    pub fn publish(self) {
        fence_async_proxy();
        self.sync();
    }

    /// Sends a result through a staging tile: all threads `fill` it, and the leader starts the TMA stores of `send`.
    pub fn store_staged(self, fill: impl FnOnce(), send: impl FnOnce()) {
        self.stage(fill);
        self.send_staged(send);
    }

    /// The first half of that.
    pub fn stage(self, fill: impl FnOnce()) {
        self.finish_stores();
        self.sync();
        fill();
    }

    /// The second half.
    pub fn send_staged(self, send: impl FnOnce()) {
        self.publish();
        if self.is_leader() {
            send();
            tma_store_commit();
        }
    }

    /// Waits for the staged stores, which must not outlive the block's shared memory.
    pub fn finish_stores(self) {
        if self.is_leader() {
            tma_store_wait::<0>();
        }
    }
}
