//! A plain array in shared memory.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::ops::Range;

use crate::Tensor;
use crate::arch::{Word, copy_async, load_shared, shared_address, store_shared};

/// `N` values in shared memory. Only the simulator checks indices.
#[repr(C, align(16))]
pub struct Array<T, const N: usize>(UnsafeCell<MaybeUninit<[T; N]>>);

impl<T: Word, const N: usize> Array<T, N> {
    fn address<W>(&self, index: u32) -> u32 {
        if cfg!(feature = "sim") {
            assert!(index as usize + size_of::<W>() / size_of::<T>() <= N, "index {index} in a shared array of {N}");
        }
        shared_address(self) + index * size_of::<T>() as u32
    }

    pub fn get(&self, index: u32) -> T {
        load_shared(self.address::<T>(index))
    }

    pub fn set(&self, index: u32, value: T) {
        store_shared(self.address::<T>(index), value);
    }

    /// Reads 1, 2 or 4 neighbours at once. `index` is a multiple of their number.
    pub fn get_many<const COUNT: usize>(&self, index: u32) -> [T; COUNT] {
        load_shared(self.address::<[T; COUNT]>(index))
    }

    /// Writes 1, 2 or 4 neighbours at once. `index` is a multiple of their number.
    pub fn set_many<const COUNT: usize>(&self, index: u32, values: [T; COUNT]) {
        store_shared(self.address::<[T; COUNT]>(index), values);
    }
}

impl<const N: usize> Array<f32, N> {
    /// Starts a `cp.async` of four aligned neighbours, or of zeros unless the source `exists`.
    pub fn copy_four(&self, index: u32, from: u64, exists: bool) {
        copy_async::<16>(self.address::<[f32; 4]>(index), from, exists);
    }

    /// Copies in this part of a `vector`, and zeros after it or if it is absent. The caller is `thread` of the
    /// `threads` that do so.
    pub fn fill(&self, vector: &Tensor<1>, part: Range<u32>, [thread, threads]: [u32; 2]) {
        for index in (thread..N as u32).step_by(threads as usize) {
            self.set(index, vector.float([part.start + index], vector.is_given() && part.start + index < part.end));
        }
    }
}
