//! Ping-pong scheduling: warpgroups take the tensor cores in turn, so that each one's epilogue runs under the others'
//! products. Left alone, warpgroups that share their operands stay in step, and the tensor cores idle at every epilogue.

use super::{Barrier, Warpgroup};

/// The order of the block's first `WARPGROUPS`.
#[repr(C)]
pub struct Turns<const WARPGROUPS: usize>([Barrier; WARPGROUPS]);

impl<const WARPGROUPS: usize> Turns<WARPGROUPS> {
    /// Call this within `init_barriers`.
    pub fn init(&self) {
        self.0.iter().for_each(|barrier| barrier.init(4));
    }

    /// Waits for the warpgroup's turn number `turn`.
    pub fn wait(&self, turn: u32, warpgroup: Warpgroup) {
        self.0[warpgroup.index as usize % WARPGROUPS].wait(turn + u32::from(warpgroup.index == 0));
    }

    /// Lets the next warpgroup start.
    pub fn pass(&self, warpgroup: Warpgroup) {
        self.0[(warpgroup.index as usize + 1) % WARPGROUPS].arrive_warp();
    }
}
