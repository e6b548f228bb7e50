//! Runs a grid of GPU threads on the CPU, one coroutine a thread.
//!
//! The simulator looks for faults, not for speed. Warps run in a seeded random order, asynchronous work completes as
//! late as it may, fresh shared memory is poisoned, and every access is checked, for races too. It knows barriers,
//! memory and the instructions of warps, and nothing of the ops.
//!
//! All functions but [`run`] are called by the kernel, and act for the thread that calls them. None of those that
//! kernels call is generic: the simulator is compiled once with full optimization, and the many kernels with little.

mod block;
mod cluster;
mod deferred;
mod formats;
mod matrix;
mod memory;
mod races;
mod reads;
mod scheduler;
mod sync;
mod tma;
mod warp;
mod wgmma;

pub use block::{block_index, fault, grid_size, require_hopper, thread_index};
pub use cluster::{cluster_rank, cluster_size, cluster_sync};
pub use deferred::{Queue, commit, defer, defer_until_awaited, drain};
pub use formats::{Format, pack_bf16, pack_f16, unpack_f16};
pub use matrix::{load_matrices, mma, move_matrix, store_matrices};
pub use memory::{
    POISON, Region, Registers, copy_async, fence_async_proxy, read_global, read_shared, read_shared_async, shared_base,
    update_global, write_global, write_shared, write_shared_async,
};
pub use sync::{barrier_sync, mbarrier_arrive, mbarrier_arrive_in, mbarrier_init, mbarrier_wait};
pub use tma::TensorBox;
pub use warp::{shuffle, vote_all, warp_sync};
pub use wgmma::{LeftOperand, SharedOperand, WarpSums};

use rayon::prelude::*;

/// Threads in a warp.
pub const WARP: usize = 32;

/// One launch of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Grid<'a> {
    /// The kernel's name, for reports.
    pub kernel: &'a str,
    /// Blocks in the grid.
    pub blocks: u32,
    /// Neighbouring blocks that make a cluster, and run together.
    pub cluster_size: u32,
    /// Threads in a block, a multiple of [`WARP`].
    pub threads: u32,
    /// Shared memory of a block.
    pub shared_bytes: usize,
    /// The most shared memory that the simulated GPU gives a block.
    pub max_shared_bytes: usize,
    /// Whether the kernel may use the instructions of compute capability 9.0.
    pub is_hopper: bool,
    /// All the global memory that the kernel may touch.
    pub regions: &'a [Region],
    /// Picks the order in which warps run.
    pub seed: u64,
}

/// What a kernel did wrong, and where.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{kernel}, block {block}, thread {thread}: {problem}")]
pub struct Fault {
    /// The kernel's name.
    pub kernel: String,
    /// The block that failed.
    pub block: u32,
    /// The thread that failed; in a deadlock, the first one that waits.
    pub thread: u32,
    /// What happened.
    pub problem: String,
}

/// Runs `kernel` once for every thread of `grid`, and reports the fault of the lowest cluster that has one.
///
/// # Safety
/// Every region must be live memory that nothing else writes during the call, nor reads where it is writable.
/// Clusters run in parallel, so none may touch bytes that another one writes, unless both use [`update_global`].
pub unsafe fn run(grid: &Grid, kernel: &(dyn Fn() + Sync)) -> Result<(), Fault> {
    if grid.shared_bytes > grid.max_shared_bytes {
        let problem =
            format!("needs {} bytes of shared memory, but the GPU has {}", grid.shared_bytes, grid.max_shared_bytes);
        return Err(Fault { kernel: grid.kernel.into(), block: 0, thread: 0, problem });
    }
    let clusters = (0..grid.blocks / grid.cluster_size).into_par_iter();
    let faults = clusters.map(|cluster| scheduler::run_cluster(grid, cluster * grid.cluster_size, kernel));
    faults.find_map_first(Result::err).map_or(Ok(()), Err)
}
