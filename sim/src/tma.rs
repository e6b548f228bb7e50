//! The tensor memory accelerator, for boxes whose rows are 128 bytes, in the 128-byte swizzle.

use crate::block::{fault, require_hopper};
use crate::cluster::{cluster_size, reach};
use crate::deferred::{Queue, defer, defer_until_awaited};
use crate::memory::{CHUNK, POISON, Registers, read_global, read_shared_async, write_global, write_shared_async};

pub(crate) const ROW_BYTES: u32 = 128;

/// Where the byte at `address` of an unswizzled box really lies.
pub(crate) fn swizzle(address: u32) -> u32 {
    address ^ ((address / ROW_BYTES % 8) * CHUNK as u32)
}

/// A box in a tensor of four axes, innermost first.
#[derive(Clone, Copy, Debug)]
pub struct TensorBox {
    /// The tensor's first element.
    pub address: u64,
    /// Elements along each axis. Reads past them give zeros, and writes past them are dropped.
    pub sizes: [u64; 4],
    /// Bytes between neighbours along the outer axes.
    pub strides: [u64; 3],
    /// The size of an element.
    pub element_bytes: u32,
    /// The box's first element.
    pub origin: [u32; 4],
    /// The box's extent along axis 1.
    pub rows: u32,
    /// The box's extent along axis 2.
    pub layers: u32,
}

/// Sixteen bytes of a copy, of which the first `inside` lie in the tensor.
struct Chunk {
    shared: u32,
    global: u64,
    inside: u64,
}

impl TensorBox {
    /// Starts copying the box to shared memory. Its bytes count towards the `mbarrier` at `barrier`.
    pub fn load(self, to: u32, barrier: u32) {
        // The copy may land at any time from now on, so whoever still reads the old contents gets poison.
        self.chunks(to).for_each(|chunk| write_shared_async(chunk.shared, bytemuck::cast([POISON; CHUNK])));
        defer_until_awaited(barrier, self.bytes(), move || self.chunks(to).for_each(Chunk::load));
    }

    /// The same into every block of the cluster, each with its own `barrier`.
    pub fn multicast(self, to: u32, barrier: u32) {
        (0..cluster_size()).for_each(|rank| reach(rank, || self.load(to, barrier)));
    }

    /// Starts copying shared memory to the box.
    pub fn store(self, from: u32) {
        let chunks = self.chunks(from);
        defer(Queue::Stores, || chunks.for_each(Chunk::store));
    }

    /// Checks a hint to bring the box into L2.
    pub fn prefetch(self) {
        drop(self.chunks(0));
    }

    fn bytes(&self) -> u32 {
        self.rows * self.layers * ROW_BYTES
    }

    fn chunks(self, shared: u32) -> impl Iterator<Item = Chunk> {
        require_hopper("TMA");
        let [column, row, layer, outermost] = self.origin;
        let first_byte = u64::from(column) * u64::from(self.element_bytes);
        let mut global_offsets = self.strides.into_iter().chain([self.address, first_byte]);
        if !shared.is_multiple_of(ROW_BYTES) || global_offsets.any(|offset| !offset.is_multiple_of(CHUNK as u64)) {
            fault(format!("misaligned TMA copy between {shared} and {self:?}"));
        }
        (0..self.rows * self.layers).flat_map(move |line| {
            let outer = [row + line % self.rows, layer + line / self.rows, outermost].map(u64::from);
            let exists = (0..3).all(|axis| outer[axis] < self.sizes[axis + 1]);
            let row_bytes = if exists { self.sizes[0] * u64::from(self.element_bytes) } else { 0 };
            let start =
                (0..3).fold(self.address, |at, axis| at.wrapping_add(outer[axis].wrapping_mul(self.strides[axis])));
            (0..ROW_BYTES).step_by(CHUNK).map(move |offset| Chunk {
                shared: swizzle(shared + line * ROW_BYTES + offset),
                global: start.wrapping_add(first_byte + u64::from(offset)),
                inside: row_bytes.saturating_sub(first_byte + u64::from(offset)),
            })
        })
    }
}

impl Chunk {
    fn load(self) {
        let byte = |index: u64| if index < self.inside { read_global(self.global + index, 1)[0] as u8 } else { 0 };
        let registers: Registers = match self.inside {
            0 => [0; 4],
            16.. => read_global(self.global, CHUNK),
            _ => bytemuck::cast::<[u8; CHUNK], _>(std::array::from_fn(|index| byte(index as u64))),
        };
        write_shared_async(self.shared, registers);
    }

    fn store(self) {
        let registers = read_shared_async(self.shared, CHUNK);
        if self.inside >= 16 {
            return write_global(self.global, CHUNK, registers);
        }
        for (index, byte) in (0..self.inside).zip(bytemuck::cast::<_, [u8; CHUNK]>(registers)) {
            write_global(self.global + index, 1, [byte.into(); 4]);
        }
    }
}
