//! Makes one token's latent from the parts of the first product. Four warps take its first R channels, four a thread,
//! and a fifth takes the rotated pairs.

use core::array::from_fn;

use crate::arch::{
    block_idx, fma, follow_earlier_launch, kernel, lane_id, load_global, rsqrt, sync_threads, thread_idx,
};
use crate::tile::{Array, WARPGROUP, lanes_sum};
use crate::{Block, Tensor};

/// Parts that a thread has in flight.
const BATCH: usize = 8;

/// Where pair i lies among the rotated channels: at `i * step`, and `distance` further on.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Pairing {
    pub step: u32,
    pub distance: u32,
}

/// Parameters of [`MLA_REDUCE`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ReduceParams {
    /// `[B, parts, S, R + P]` in f32, with rows padded to whole fours.
    pub parts: Tensor<4>,
    /// `[B, S, R + P]`.
    pub latent: Tensor<3>,
    /// `[R + P]` in f32, padded in the same way, if there is one.
    pub bias: Tensor<1>,
    /// `[R]`, likewise. Without it there is no norm.
    pub norm: Tensor<1>,
    /// `[B, S, P / 2]`.
    pub cos: Tensor<3>,
    /// The same.
    pub sin: Tensor<3>,
    /// The number of parts.
    pub count: u32,
    /// S.
    pub tokens: u32,
    /// R.
    pub rank: u32,
    /// P / 2.
    pub pairs: u32,
    /// Where the pairs are read.
    pub from: Pairing,
    /// Where they are written.
    pub to: Pairing,
    /// Multiplies the product.
    pub scale: f32,
    /// The norm's epsilon.
    pub eps: f32,
    /// Whether the first R channels of each row of the latent are whole, aligned fours.
    pub is_aligned: bool,
}

kernel! {
    /// A block for each token.
    MLA_REDUCE: <(), ReduceParams> = general reduce;
}

struct Shared(Array<f32, 4>);

impl Block for Shared {
    const THREADS: u32 = WARPGROUP + 32;
    const PER_MULTIPROCESSOR: u32 = 5;
    const STARTS_EARLY: bool = true;
}

impl ReduceParams {
    /// `N` neighbouring channels of the product with its bias, from `channel` on.
    fn product<const N: usize>(&self, [batch, token]: [u32; 2], channel: u32, exists: bool) -> [f32; N] {
        let bias: [f32; N] = load_global(self.bias.at([channel]), exists && self.bias.is_given());
        let mut sums = [0.0; N];
        for first in (0..self.count).step_by(BATCH) {
            let parts: [[f32; N]; BATCH] = from_fn(|i| {
                let part = first + i as u32;
                load_global(self.parts.at([batch, part, token, channel]), exists && part < self.count)
            });
            sums = from_fn(|j| (0..BATCH).fold(sums[j], |sum, i| sum + parts[i][j]));
        }
        from_fn(|j| fma(sums[j], self.scale, bias[j]))
    }
}

fn reduce(_: &(), p: &ReduceParams, shared: &Shared) {
    let row = [block_idx() / p.tokens.max(1), block_idx() % p.tokens.max(1)];
    follow_earlier_launch();
    if thread_idx() < WARPGROUP { normalize(p, shared, row) } else { rotate(p, row) }
}

fn normalize(p: &ReduceParams, shared: &Shared, row @ [batch, token]: [u32; 2]) {
    const STEP: u32 = 4 * WARPGROUP;
    let read = |first: u32| {
        if first < p.rank && p.rank < first + 4 {
            // Nothing has written the row's padding.
            return [0, 1, 2, 3].map(|i| p.product::<1>(row, first + i, first + i < p.rank)[0]);
        }
        p.product::<4>(row, first, first < p.rank)
    };
    let weights = |first: u32| match p.norm.is_given() {
        true => load_global(p.norm.at([first]), first < p.rank),
        false => [1.0; 4],
    };
    // Up to R = 512, each channel is read once.
    let mut channel = 4 * thread_idx();
    let (mut weight, mut values, mut factor) = (weights(channel), read(channel), 1.0);
    if p.norm.is_given() {
        let add_squares = |sum: f32, values: [f32; 4]| (0..4).fold(sum, |sum, i| fma(values[i], values[i], sum));
        let rest = (channel + STEP..p.rank).step_by(STEP as usize).map(read);
        let squares = lanes_sum::<32>(rest.fold(add_squares(0.0, values), add_squares));
        if lane_id() == 0 {
            shared.0.set(thread_idx() / 32, squares);
        }
        sync_threads(WARPGROUP);
        let [a, b, c, d] = shared.0.get_many(0);
        factor = rsqrt((a + b + c + d) / p.rank as f32 + p.eps);
    }
    while channel < p.rank {
        let (results, at) =
            (from_fn(|i| values[i] * factor * weight[i]), |i: u32| p.latent.at([batch, token, channel + i]));
        match p.is_aligned {
            true => p.latent.store_fours(at(0), 1, |_| (0, results, true)),
            false => p.latent.store::<4>(|i| (at(i as u32), results[i], channel + (i as u32) < p.rank)),
        }
        channel += STEP;
        if channel < p.rank {
            (weight, values) = (weights(channel), read(channel));
        }
    }
}

fn rotate(p: &ReduceParams, row @ [batch, token]: [u32; 2]) {
    for pair in (lane_id()..p.pairs).step_by(32) {
        let channel = |Pairing { step, distance }, i: usize| p.rank + pair * step + i as u32 * distance;
        let [cos, sin] = [&p.cos, &p.sin].map(|table| table.fetch::<1>(|_| (table.at([batch, token, pair]), true)));
        let [[x], [y]] = [0, 1].map(|i| p.product(row, channel(p.from, i), true));
        let (cos, sin) = (cos.get(0), sin.get(0));
        let rotated = [fma(x, cos, -y * sin), fma(y, cos, x * sin)];
        p.latent.store::<2>(|i| (p.latent.at([batch, token, channel(p.to, i)]), rotated[i], true));
    }
}
