//! Sums the heads' shares of the gradients of q and k in a fixed order, and takes them back through the norms.

use core::array::from_fn;

use crate::arch::{block_idx, fma, kernel, thread_idx};
use crate::linear::{dot, inverse_norm};
use crate::tile::lanes_reduce;
use crate::{Block, Sequences, Tensor};

/// Channels that a lane takes.
pub const FINISH_CHANNELS: u32 = 8;

/// Parameters of [`LINEAR_BACKWARD_FINISH`]. Each pair is of q and of k.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct FinishParams {
    /// `[B, S, H, K]`.
    pub shares: [Tensor<4>; 2],
    /// `[B, S, Hk, K]`, if they are normalized.
    pub inputs: [Tensor<4>; 2],
    /// `[B, S, Hk, K]`. They may be the shares.
    pub gradients: [Tensor<4>; 2],
    /// Where the sequences lie.
    pub sequences: Sequences,
    /// B, S, Hk and K.
    pub sizes: [u32; 4],
    /// H / Hk.
    pub group: u32,
    /// The logarithm of the lanes that share a row.
    pub lane_bits: u32,
    /// Whether all rows are made of whole, aligned runs of four elements.
    pub has_aligned_fours: bool,
}

kernel! {
    /// A group of lanes for each token and key head.
    pub static LINEAR_BACKWARD_FINISH: General<(), FinishParams> = finish;
}

struct Shared;

// SAFETY: it holds nothing.
unsafe impl Block for Shared {
    const THREADS: u32 = 256;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = 4;
}

type Channels = [f32; FINISH_CHANNELS as usize];

fn finish(_: &(), p: &FinishParams, _: &Shared) {
    let [batch, tokens, heads, key_dim] = p.sizes.map(|size| size.max(1));
    let row = block_idx() * (Shared::THREADS >> p.lane_bits) + (thread_idx() >> p.lane_bits);
    let [sequence, token, head] = [row / heads / tokens, row / heads % tokens, row % heads];
    let channel = thread_idx() % (1 << p.lane_bits) * FINISH_CHANNELS;
    let channels = if sequence < batch { key_dim as i32 - channel as i32 } else { 0 };
    let at = |head: u32, offset: u32| [sequence, token, head, channel + offset];
    // The two tensors have one type, so that their loads share a branch.
    let read = |pair: &[Tensor<4>; 2], head: u32, channels: i32| -> [Channels; 2] {
        let run = |run: usize| (pair[run / 2].at(at(head, 4 * (run as u32 % 2))), channels - 4 * (run as i32 % 2));
        let fours = pair[0].fetch_fours::<4>(p.has_aligned_fours, run).all();
        from_fn(|side| from_fn(|i| fours[2 * side + i / 4][i % 4]))
    };

    let mut sums = read(&p.shares, head * p.group, channels);
    for member in 1..p.group {
        let shares = read(&p.shares, head * p.group + member, channels);
        sums = from_fn(|side| from_fn(|i| sums[side][i] + shares[side][i]));
    }
    if p.inputs[0].is_given() {
        let is_padding = p.sequences.bounds.is_given() && token >= p.sequences.span(p.sequences.count).start;
        let inputs = read(&p.inputs, head, if is_padding { 0 } else { channels });
        sums = from_fn(|side| projected(sums[side], inputs[side], p.lane_bits));
    }
    for side in 0..2 {
        let (target, sums) = (&p.gradients[side], sums[side]);
        if p.has_aligned_fours {
            let four = |four: usize| (4 * four as u32, from_fn(|i| sums[4 * four + i]), 4 * (four as i32) < channels);
            target.store_fours(target.at(at(head, 0)), 2, four);
        } else {
            target.store::<8>(|i| (target.at(at(head, i as u32)), sums[i], (i as i32) < channels));
        }
    }
}

/// A `gradient` less its part along the normalized `x`.
fn projected(gradient: Channels, x: Channels, lane_bits: u32) -> Channels {
    let sum = |own: f32| lanes_reduce(own, lane_bits, |a, b| a + b);
    let norm = inverse_norm(sum(dot(&x, &x)));
    let unit = x.map(|x| x * norm);
    let along = sum(dot(&unit, &gradient));
    from_fn(|i| fma(-along, unit[i], gradient[i]))
}
