//! The output's stores. The weights' rows are in the order that makes a thread's results whole chunks.

use core::array::from_fn;

use super::Position;
use crate::arch::{lane_id, load_global, store_global};
use crate::tile::{Acc, Place, Warpgroup};
use crate::triangle::Params;
use crate::triangle::epilogue::Activation;

/// A thread's two positions of a tile.
pub struct OutputRows {
    /// The addresses of its first chunk of the first, in the output and in the pair.
    starts: [u64; 2],
    /// How many positions from the first on exist.
    left: i32,
}

impl OutputRows {
    pub fn new(p: &Params, at: Position, warpgroup: Warpgroup) -> Self {
        let j = at.column(0, warpgroup);
        let starts = [p.out, p.pair].map(|tensor| tensor.at([at.batch, at.i, j, 0]) + u64::from(16 * (lane_id() % 4)));
        Self { starts, left: if at.is_real { p.size as i32 - j as i32 } else { 0 } }
    }

    /// Stores the 64 channels from `first` on. With a residual, it adds the pair's.
    pub fn store<A: Activation>(&self, p: &Params, first: u32, out: &Acc<64>) {
        let offset = |chunk: usize| u64::from(first * size_of::<A>() as u32) + 64 * chunk as u64;
        let chunks = 16 / A::PER_CHUNK;
        for half in 0..2u32 {
            let exists = 8 * (half as i32) < self.left;
            let mut values: [f32; 16] = from_fn(|slot| out[Place::of(half as usize, slot)]);
            if p.residual {
                let source = self.starts[1] + u64::from(8 * half) * p.pair.strides[2];
                for chunk in 0..chunks {
                    let pair = load_global(source + offset(chunk), exists);
                    (0..A::PER_CHUNK).for_each(|i| values[chunk * A::PER_CHUNK + i] += A::element(pair, i));
                }
            }
            let target = self.starts[0] + u64::from(8 * half) * p.out.strides[2];
            for chunk in 0..chunks {
                store_global(target + offset(chunk), A::chunk(|i| values[chunk * A::PER_CHUNK + i]), exists);
            }
        }
    }
}
