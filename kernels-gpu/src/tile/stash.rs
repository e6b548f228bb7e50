//! A value that waits in shared memory, so that it holds no registers between its uses.

use core::marker::PhantomData;

use super::Array;
use crate::arch::{lane_id, load_shared, pin, shared_address, store_shared, sync_threads, sync_warp, thread_idx};

/// A value as `N` words.
pub trait Words<const N: usize> {
    fn to_words(self) -> [u32; N];

    fn from_words(words: [u32; N]) -> Self;
}

impl<const N: usize> Words<N> for [u32; N] {
    fn to_words(self) -> Self {
        self
    }

    fn from_words(words: Self) -> Self {
        words
    }
}

impl Words<2> for u64 {
    fn to_words(self) -> [u32; 2] {
        [self as u32, (self >> 32) as u32]
    }

    fn from_words([low, high]: [u32; 2]) -> Self {
        Self::from(high) << 32 | Self::from(low)
    }
}

/// A value that is the same in a whole block, or in a whole warp.
#[repr(C)]
pub struct Stash<T, const N: usize>(Array<u32, N>, PhantomData<T>);

impl<T: Words<N>, const N: usize> Stash<T, N> {
    /// All the block's `threads` call this, once none of them reads the earlier value.
    pub fn set(&self, value: T, threads: u32) {
        if thread_idx() == 0 {
            Self::write(self.address(), value);
        }
        sync_threads(threads);
    }

    /// As [`set`](Self::set), for a value that only the calling warp reads.
    pub fn set_in_warp(&self, value: T) {
        // Outside the branch, or the address would stay in a register after it.
        let start = self.address();
        if lane_id() == 0 {
            Self::write(start, value);
        }
        sync_warp();
    }

    fn write(start: u32, value: T) {
        let words = value.to_words();
        (0..N).for_each(|index| store_shared(start + 4 * index as u32, words[index]));
    }

    /// Reads it. `ptxas` drops the loads of the fields that go unused.
    pub fn get(&self) -> T {
        let start = self.address();
        T::from_words(core::array::from_fn(|index| load_shared(start + 4 * index as u32)))
    }

    /// Pinned, or each word's address would be hoisted into a register of its own.
    fn address(&self) -> u32 {
        pin([shared_address(self)], 1)[0]
    }
}
