//! The tensor memory accelerator. Every copy moves one panel: rows of 128 bytes, in the 128-byte swizzle.

#[cfg(not(target_arch = "nvptx64"))]
use super::*;

/// Bytes in a panel's row.
pub const PANEL_ROW_BYTES: u32 = 128;

/// A tensor of four axes, innermost first, from which TMA cuts panels. A panel's rows go along axis 1, and
/// then along axis 2 if it has several layers.
///
/// The simulator reads this description. For the GPU, the launch overwrites it with the driver's opaque encoding.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(16))]
pub struct TensorMap {
    /// The first element, aligned to 16 bytes.
    pub address: u64,
    /// Elements along each axis. Reads past them give zeros, and writes past them are dropped.
    pub sizes: [u64; 4],
    /// Bytes between neighbours along the outer axes, multiples of 16.
    pub strides: [u64; 3],
    /// The size of an element.
    pub element_bytes: u32,
    /// A panel's extent along axis 1.
    pub panel_rows: u32,
    /// Its extent along axis 2.
    pub panel_layers: u32,
    /// Pads the description to the size of the encoding.
    pub reserved: [u32; 13],
}

const _: () = assert!(size_of::<TensorMap>() == 128);

/// Where the byte at `address` of an unswizzled panel really lies: its 16-byte chunk is xored with its row.
pub fn swizzle(address: u32) -> u32 {
    address ^ (address >> 3 & 0x70)
}

/// Starts copying the panel at `origin` to shared memory. Its bytes count towards the `mbarrier` at `barrier`.
pub fn tma_load(to: u32, map: &TensorMap, origin: [u32; 4], barrier: u32) {
    gpu_or_sim!(
        ptx!(
            "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes",
            "[{}], [{}, {{{}, {}, {}, {}}}], [{}];",
            in(reg32) to, in(reg64) map,
            in(reg32) origin[0], in(reg32) origin[1], in(reg32) origin[2], in(reg32) origin[3],
            in(reg32) barrier,
        ),
        map.simulated(origin).load(to, barrier)
    )
}

/// The same, where L2 is to evict the panel first if it `is_last_use`.
pub fn tma_stream(to: u32, map: &TensorMap, origin: [u32; 4], barrier: u32, is_last_use: bool) {
    gpu_or_sim!(
        ptx!(
            "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint",
            "[{}], [{}, {{{}, {}, {}, {}}}], [{}], {};",
            in(reg32) to, in(reg64) map,
            in(reg32) origin[0], in(reg32) origin[1], in(reg32) origin[2], in(reg32) origin[3],
            in(reg32) barrier, in(reg64) eviction_policy(is_last_use),
        ),
        {
            _ = is_last_use;
            tma_load(to, map, origin, barrier)
        }
    )
}

/// A policy for L2: to evict `first`, or as it normally does.
#[cfg(target_arch = "nvptx64")]
fn eviction_policy(first: bool) -> u64 {
    let (early, normal): (u64, u64);
    ptx!("createpolicy.fractional.L2::evict_first.b64 {};", out(reg64) early);
    ptx!("createpolicy.fractional.L2::evict_normal.b64 {};", out(reg64) normal);
    if first { early } else { normal }
}

/// The same into every block of the cluster, with one read of L2. The bytes count towards each block's own barrier.
pub fn tma_multicast(to: u32, map: &TensorMap, origin: [u32; 4], barrier: u32) {
    gpu_or_sim!(
        ptx!(
            "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster",
            "[{}], [{}, {{{}, {}, {}, {}}}], [{}], {};",
            in(reg32) to, in(reg64) map,
            in(reg32) origin[0], in(reg32) origin[1], in(reg32) origin[2], in(reg32) origin[3],
            in(reg32) barrier, in(reg16) (1u16 << super::cluster_size()) - 1,
        ),
        map.simulated(origin).multicast(to, barrier)
    )
}

/// Starts bringing the panel at `origin` into L2. It is only a hint.
pub fn tma_prefetch(map: &TensorMap, origin: [u32; 4]) {
    gpu_or_sim!(
        ptx!(
            "cp.async.bulk.prefetch.tensor.4d.L2.global [{}, {{{}, {}, {}, {}}}];",
            in(reg64) map,
            in(reg32) origin[0], in(reg32) origin[1], in(reg32) origin[2], in(reg32) origin[3],
        ),
        map.simulated(origin).prefetch()
    )
}

/// The same for so many `bytes` from `address` on. Both are multiples of 16.
pub fn bulk_prefetch(address: u64, bytes: u32) {
    gpu_or_sim!(ptx!("cp.async.bulk.prefetch.L2.global [{}], {};", in(reg64) address, in(reg32) bytes), {
        sim::require_hopper("cp.async.bulk.prefetch");
        _ = [address, address + u64::from(bytes) - 16].map(|end| load_global::<[u32; 4]>(end, true));
    })
}

/// Starts copying a panel from shared memory to `origin`.
pub fn tma_store(map: &TensorMap, origin: [u32; 4], from: u32) {
    gpu_or_sim!(
        ptx!(
            "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [{}, {{{}, {}, {}, {}}}], [{}];",
            in(reg64) map,
            in(reg32) origin[0], in(reg32) origin[1], in(reg32) origin[2], in(reg32) origin[3],
            in(reg32) from,
        ),
        map.simulated(origin).store(from)
    )
}

/// Closes the thread's group of stores.
pub fn tma_store_commit() {
    gpu_or_sim!(ptx!("cp.async.bulk.commit_group;"), sim::commit(sim::Queue::Stores))
}

/// Waits until the thread's stores, but for its `LATER` newest groups, have read their shared memory.
pub fn tma_store_wait<const LATER: usize>() {
    gpu_or_sim!(ptx!("cp.async.bulk.wait_group.read {};", const LATER), sim::drain(sim::Queue::Stores, LATER))
}

#[cfg(feature = "sim")]
impl TensorMap {
    fn simulated(&self, origin: [u32; 4]) -> sim::TensorBox {
        let Self { address, sizes, strides, element_bytes, panel_rows, panel_layers, .. } = *self;
        sim::TensorBox { address, sizes, strides, element_bytes, origin, rows: panel_rows, layers: panel_layers }
    }
}
