//! Copies q or v into what the prefill kernels read: aligned rows of 16-bit floats, padded with zeros to 16 bytes.

use core::array::from_fn;

use crate::arch::{block_idx, kernel, store_global, thread_idx};
use crate::{Block, Tensor};

/// The largest bf16. The few f32 above it would round to infinity.
const LARGEST_BF16: f32 = f32::from_bits(0x7f7f_0000);

/// Parameters of [`ATTENTION_NARROW`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct NarrowParams {
    /// `[B, S, H, D]`.
    pub from: Tensor<4>,
    /// The same, in 16 bits.
    pub to: Tensor<4>,
    /// B, S, H and D.
    pub sizes: [u32; 4],
    /// Whether the rows of `from` are made of whole, aligned runs of four elements.
    pub has_aligned_fours: bool,
}

kernel! {
    /// A thread for every eight channels.
    pub static ATTENTION_NARROW: Ampere<(), NarrowParams> = narrow;
}

struct Shared;

// SAFETY: it holds nothing.
unsafe impl Block for Shared {
    const THREADS: u32 = 256;
}

fn narrow(_: &(), p: &NarrowParams, _: &Shared) {
    let [batch, tokens, heads, channels] = p.sizes.map(|size| size.max(1));
    let per_row = channels.div_ceil(8).max(1);
    let number = block_idx() * Shared::THREADS + thread_idx();
    let (row, channel) = (number / per_row, number % per_row * 8);
    let at = |channel: u32| [row / heads / tokens, row / heads % tokens, row % heads, channel];
    if at(0)[0] >= batch {
        return;
    }
    let run = |four: usize| (p.from.at(at(channel + 4 * four as u32)), (channels - channel) as i32 - 4 * four as i32);
    let fours = p.from.fetch_fours::<2>(p.has_aligned_fours, run).all();
    let in_range = |x: f32| if x.is_finite() { x.clamp(-LARGEST_BF16, LARGEST_BF16) } else { x };
    let pair = |word: usize| p.to.narrow_pair(from_fn(|i| in_range(fours[word / 2][word % 2 * 2 + i])));
    store_global::<[u32; 4]>(p.to.at(at(channel)), from_fn(pair), true);
}
