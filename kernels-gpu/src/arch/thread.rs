//! Where a thread is, and how it talks to its warp and block. Names follow `cuda_std`.

#[cfg(not(target_arch = "nvptx64"))]
use super::*;

/// The thread's index in its block.
///
/// In the Ampere tier, and in the Hopper tier of both attentions, each call is pinned. LLVM would hoist every address that
/// follows from it out of the main loops, and those have no registers to spare. `ptxas` still hoists what fits.
pub fn thread_idx() -> u32 {
    gpu_or_sim!(
        {
            // SAFETY: it reads a special register. As an intrinsic, it tells LLVM the value's range.
            let index = unsafe { core::arch::nvptx::_thread_idx_x() as u32 };
            if cfg!(pinned_thread_idx) { super::pin([index], 1)[0] % 1024 } else { index }
        },
        sim::thread_index()
    )
}

/// The block's index in the grid.
pub fn block_idx() -> u32 {
    gpu_or_sim!(compute!("mov.u32 {}, %ctaid.x;"), sim::block_index())
}

/// The number of blocks in the grid.
pub fn grid_dim() -> u32 {
    gpu_or_sim!(compute!("mov.u32 {}, %nctaid.x;"), sim::grid_size())
}

/// `0..count`, for a loop that neither LLVM nor `ptxas` may unroll. They cannot know that a grid has under 2³¹ blocks.
pub fn rolled(count: u32) -> core::ops::Range<u32> {
    0..count + (grid_dim() >> 31)
}

/// A loop that never runs. `ptxas` would otherwise move later arithmetic up, and hold its results in registers.
pub fn scheduling_barrier() {
    rolled(0).for_each(|_| sync_warp());
}

/// The thread's index in its warp.
pub fn lane_id() -> u32 {
    thread_idx() % 32
}

/// Waits for the block's first `threads` threads, which are usually all of them.
pub fn sync_threads(threads: u32) {
    gpu_or_sim!(collective!("bar.sync 0, {};", in(reg32) threads), sim::barrier_sync(0, threads))
}

/// Waits for the `threads` threads that use barrier `id`, from 1 to 15.
///
/// An id in a register reserves all 16 barriers, which is harmless at one or two blocks a multiprocessor.
pub fn sync_barrier(id: u32, threads: u32) {
    gpu_or_sim!(collective!("bar.sync {}, {};", in(reg32) id, in(reg32) threads), sim::barrier_sync(id, threads))
}

/// [`sync_barrier`] for warps that come to it at different instructions, which `bar.sync` does not allow.
pub fn sync_barrier_unaligned(id: u32, threads: u32) {
    gpu_or_sim!(collective!("barrier.sync {}, {};", in(reg32) id, in(reg32) threads), sync_barrier(id, threads))
}

/// The block's index in its cluster. Only sm_90 has it.
pub fn cluster_rank() -> u32 {
    gpu_or_sim!(compute!("mov.u32 {}, %cluster_ctarank;"), sim::cluster_rank())
}

/// The number of blocks in a cluster. Only sm_90 has it.
pub fn cluster_size() -> u32 {
    gpu_or_sim!(compute!("mov.u32 {}, %cluster_nctarank;"), sim::cluster_size())
}

/// Waits for all threads of the block's cluster, and orders no memory. Only sm_90 has it: in the other tiers it is a comment
/// that the host revives on Hopper, where alone it launches clusters.
pub fn sync_cluster() {
    gpu_or_sim!(
        collective!("barrier.cluster.arrive.relaxed.aligned;", "barrier.cluster.wait.aligned;"),
        sim::cluster_sync()
    )
}

/// Waits for the rest of the warp, and orders its memory accesses.
pub fn sync_warp() {
    gpu_or_sim!(collective!("bar.warp.sync -1;"), sim::warp_sync())
}

/// The `value` of the lane whose index differs from this one's in the bits of `mask`.
pub fn warp_shuffle_xor(value: f32, mask: u32) -> f32 {
    gpu_or_sim!(
        {
            let other;
            collective!("shfl.sync.bfly.b32 {}, {}, {}, 31, -1;", out(reg32) other, in(reg32) value, in(reg32) mask);
            other
        },
        f32::from_bits(sim::shuffle(value.to_bits(), lane_id() ^ mask))
    )
}

/// The `value` of lane `lane % 32`.
pub fn warp_shuffle_idx(value: u32, lane: u32) -> u32 {
    gpu_or_sim!(
        {
            let other;
            collective!("shfl.sync.idx.b32 {}, {}, {}, 31, -1;", out(reg32) other, in(reg32) value, in(reg32) lane);
            other
        },
        sim::shuffle(value, lane)
    )
}

/// The same for an address.
pub fn warp_shuffle_address(address: u64, lane: u32) -> u64 {
    u64::from(warp_shuffle_idx((address >> 32) as u32, lane)) << 32 | u64::from(warp_shuffle_idx(address as u32, lane))
}

/// Whether `condition` holds in every lane.
pub fn warp_vote_all(condition: bool) -> bool {
    gpu_or_sim!(
        {
            let all: u32;
            collective!(
                "{{ .reg .pred p; setp.ne.b32 p, {1}, 0; vote.sync.all.pred p, p, -1; selp.b32 {0}, 1, 0, p; }}",
                out(reg32) all,
                in(reg32) u32::from(condition),
            );
            all != 0
        },
        sim::vote_all(condition)
    )
}

/// True in one lane of the warp, the same each time. Under it `ptxas` issues a TMA copy at once, and not in a loop over the
/// lanes. Only sm_90 has it.
pub fn elect_one() -> bool {
    gpu_or_sim!(
        {
            let elected: u32;
            collective!("{{ .reg .pred p; elect.sync _|p, -1; selp.b32 {}, 1, 0, p; }}", out(reg32) elected);
            elected != 0
        },
        {
            sim::require_hopper("elect.sync");
            sim::vote_all(true) && lane_id() == 0
        }
    )
}

/// Lowers the warpgroup's registers per thread to `N`, for others to take.
pub fn shrink_registers<const N: u32>() {
    gpu_or_sim!(collective!("setmaxnreg.dec.sync.aligned.u32 {};", const N), sim::require_hopper("setmaxnreg"))
}

/// Raises the warpgroup's registers per thread to `N`.
pub fn grow_registers<const N: u32>() {
    gpu_or_sim!(collective!("setmaxnreg.inc.sync.aligned.u32 {};", const N), sim::require_hopper("setmaxnreg"))
}
