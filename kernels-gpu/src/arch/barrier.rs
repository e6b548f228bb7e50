//! Hopper's `mbarrier`, and the fence between ordinary and asynchronous access to shared memory.

#[cfg(not(target_arch = "nvptx64"))]
use super::*;

/// Starts a barrier whose phases end after `arrivals` arrivals and all the bytes that these announce.
pub fn mbarrier_init(address: u32, arrivals: u32) {
    gpu_or_sim!(
        ptx!("mbarrier.init.shared::cta.b64 [{}], {};", in(reg32) address, in(reg32) arrivals),
        sim::mbarrier_init(address, arrivals)
    )
}

/// Shows the barriers that the thread has started to its cluster, once [`sync_cluster`](super::sync_cluster) follows.
pub fn fence_mbarrier_init() {
    gpu_or_sim!(ptx!("fence.mbarrier_init.release.cluster;"), {})
}

/// Arrives, and releases the thread's earlier writes to those who wait.
pub fn mbarrier_arrive(address: u32) {
    gpu_or_sim!(ptx!("mbarrier.arrive.shared::cta.b64 _, [{}];", in(reg32) address), sim::mbarrier_arrive(address, 0))
}

/// The same in one lane of the warp. With a branch around the instruction, `ptxas` could take a loop for divergent.
pub fn mbarrier_arrive_elected(address: u32) {
    gpu_or_sim!(
        collective!(
            "{{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [{}]; }}",
            in(reg32) address,
        ),
        if lane_id() == 0 {
            mbarrier_arrive(address)
        }
    )
}

/// Arrives at the barrier that has this `address` in the block of this `rank`, if the cluster has such a block.
pub fn mbarrier_arrive_in(rank: u32, address: u32) {
    gpu_or_sim!(
        ptx!(
            "{{ .reg .pred p; .reg .b32 remote; setp.lt.u32 p, {rank}, {size};",
            "@p mapa.shared::cluster.u32 remote, {address}, {rank};",
            "@p mbarrier.arrive.shared::cluster.b64 _, [remote]; }}",
            rank = in(reg32) rank,
            size = in(reg32) super::cluster_size(),
            address = in(reg32) address,
        ),
        if rank < cluster_size() {
            sim::mbarrier_arrive_in(rank, address)
        }
    )
}

/// Arrives, and announces `bytes` that copies will bring in this phase.
pub fn mbarrier_arrive_expecting(address: u32, bytes: u32) {
    gpu_or_sim!(
        ptx!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};", in(reg32) address, in(reg32) bytes),
        sim::mbarrier_arrive(address, bytes)
    )
}

/// Waits for the end of the phase with this `parity`. On a fresh barrier, parity 1 has ended.
#[allow(named_asm_labels)] // PTX scopes a label to its braces.
pub fn mbarrier_wait(address: u32, parity: u32) {
    gpu_or_sim!(
        ptx!(
            "{{ .reg .pred done; again:",
            "mbarrier.try_wait.parity.shared::cta.b64 done, [{}], {};",
            "@!done bra again; }}",
            in(reg32) address,
            in(reg32) parity,
        ),
        sim::mbarrier_wait(address, parity)
    )
}

/// Makes the thread's writes to shared memory visible to `wgmma` and TMA, once a barrier follows.
pub fn fence_async_proxy() {
    gpu_or_sim!(ptx!("fence.proxy.async.shared::cta;"), sim::fence_async_proxy())
}
