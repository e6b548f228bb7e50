//! What turns the first product into the latent: the bias, the norm and the rotation.

use crate::Tensor;
use crate::arch::{fma, recip, rsqrt};

/// The latent, and all that it is made of beside the product. There, each rotated pair is two neighbours.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Latent {
    /// `[B, S, R + P]`.
    pub out: Tensor<3>,
    /// `[R + P]` in f32, padded to whole fours, if there is one.
    pub bias: Tensor<1>,
    /// `[R]`, likewise. Without it there is no norm.
    pub norm: Tensor<1>,
    /// `[B, S, P / 2]`.
    pub cos: Tensor<3>,
    /// The same.
    pub sin: Tensor<3>,
    /// S.
    pub tokens: u32,
    /// R.
    pub rank: u32,
    /// P / 2.
    pub pairs: u32,
    /// Whether a pair stays two neighbours. Otherwise it goes to the two halves of the rotated channels.
    pub keeps_pairs: bool,
    /// Multiplies the product.
    pub scale: f32,
    /// The norm's epsilon.
    pub eps: f32,
}

impl Latent {
    /// The batch and token of a row that is counted from the first token of `batch` on.
    pub(super) fn token(&self, batch: u32, row: u32) -> [u32; 2] {
        [batch + row / self.tokens.max(1), row % self.tokens.max(1)]
    }

    /// The norm's factor for a row with this sum of squares.
    pub(super) fn factor(&self, squares: f32) -> f32 {
        rsqrt(fma(squares, recip(self.rank as f32), self.eps))
    }

    /// The two channels of pair number `pair` in the latent, each with its value.
    pub(super) fn rotated(&self, pair: u32, [x, y]: [f32; 2], [cos, sin]: [f32; 2]) -> [(u32, f32); 2] {
        let (first, distance) = if self.keeps_pairs { (2 * pair, 1) } else { (pair, self.pairs) };
        [(self.rank + first, fma(x, cos, -y * sin)), (self.rank + first + distance, fma(y, cos, x * sin))]
    }
}
