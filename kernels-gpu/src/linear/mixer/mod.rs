//! What a Gated DeltaNet layer does around its delta rule: the causal convolution and the gates before, and the gated
//! norm after.
//!
//! A prefill runs `convolve`, the rule's own kernels, and `norm`. `decode` is all three in one launch.

mod convolve;
mod decode;
mod norm;

pub use convolve::*;
pub use decode::*;
pub use norm::*;

use core::array::from_fn;
use core::f32::consts::LOG2_E;

use super::gate::softplus;
use super::{Job, Params};
use crate::Tensor;
use crate::arch::{exp2, fma, pin, recip, rsqrt, sigmoid};

/// The most taps of the convolution. A shorter one counts as having zeros for its oldest.
pub const MAX_TAPS: usize = 4;
/// Tokens that a block of a prefill's passes takes.
pub const MIXER_TOKENS: u32 = 32;

/// Parameters of the mixer's kernels.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct MixerParams {
    /// The rule. In a prefill its inputs are in the workspace, with the gates as logarithms in f32.
    pub rule: Params,
    /// `[B, S, C]`.
    pub qkv: Tensor<3>,
    /// In a prefill, `[B, S, C]`: the rule's q, k and v together, in rows that are aligned and padded to four elements.
    pub convolved: Tensor<3>,
    /// The last step.
    pub norm: GatedNorm,
    /// `[B, S, H, V]`. It may be the rule's too.
    pub out: Tensor<4>,
    /// `[B, S, H]`.
    pub a: Tensor<3>,
    /// `[B, S, H]`.
    pub b: Tensor<3>,
    /// `[C, W]`.
    pub conv_weight: Tensor<2>,
    /// `[slots, C, W − 1]`, if given.
    pub conv_state: Tensor<3>,
    /// `[H]`.
    pub a_log: Tensor<1>,
    /// `[H]`.
    pub dt_bias: Tensor<1>,
    /// C.
    pub channels: u32,
    /// W.
    pub taps: u32,
    /// Multiplies beta.
    pub beta_scale: f32,
    /// Whether the rows of qkv, z and both outputs are made of whole, aligned runs of four elements.
    pub has_aligned_fours: bool,
}

/// The gated RMS norm of each head's outputs.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct GatedNorm {
    /// `[B, S, H, V]`.
    pub z: Tensor<4>,
    /// `[V]`.
    pub weight: Tensor<1>,
    /// Is added to the mean square.
    pub eps: f32,
}

impl GatedNorm {
    /// For a launch that has none.
    pub fn absent() -> Self {
        Self { z: Tensor::absent(), weight: Tensor::absent(), eps: 0.0 }
    }

    /// The norm of some of a head's outputs, all of whose `squares` are summed.
    pub(super) fn apply<const N: usize>(
        &self,
        p: &Params,
        out: [f32; N],
        squares: f32,
        weights: [f32; N],
        z: [f32; N],
    ) -> [f32; N] {
        let factor = rsqrt(fma(squares, recip(p.value_dim as f32), self.eps));
        from_fn(|i| out[i] * factor * weights[i] * silu(z[i]))
    }
}

/// The convolution of one sequence that is no padding.
struct Convolution<'a> {
    params: &'a MixerParams,
    job: &'a Job,
    slot: u32,
    /// How many of the rows before its first token `conv_state` holds.
    history: u32,
}

impl<'a> Convolution<'a> {
    fn new(params: &'a MixerParams, job: &'a Job, slot: u32) -> Self {
        Self { params, job, slot, history: if job.has_state(&params.rule) { params.taps - 1 } else { 0 } }
    }

    /// Starts reading a channel's taps, oldest first. A `channel` from C on reads as zeros, here and below.
    fn fetch_taps(&self, channel: u32) -> impl Fn() -> [f32; MAX_TAPS] + use<> {
        let MixerParams { conv_weight, channels, taps, .. } = self.params;
        let [channel] = pin([channel], 1);
        let fetched = conv_weight.fetch::<MAX_TAPS>(|index| {
            let tap = (index as u32 + taps).wrapping_sub(MAX_TAPS as u32);
            (conv_weight.at([channel, tap]), tap < *taps && channel < *channels)
        });
        move || from_fn(|index| fetched.get(index))
    }

    /// Starts reading a channel's `N` inputs before the token `end`, of which some may precede the sequence.
    fn fetch_before<const N: usize>(&self, channel: u32, end: u32) -> impl Fn() -> [f32; N] + use<N> {
        let MixerParams { qkv, conv_state, channels, taps, .. } = self.params;
        let span = self.job.span;
        // Pinned, or a decode would keep every address in registers from one token to the next.
        let [channel] = pin([channel], 1);
        let token = |index: usize| end as i32 - (N - index) as i32;
        let exists = channel < *channels;
        let own = qkv.fetch::<N>(|index| {
            (qkv.at([span.row, span.start.wrapping_add_signed(token(index)), channel]), exists && token(index) >= 0)
        });
        let kept = conv_state.fetch::<N>(|index| {
            let is_kept = (-(self.history as i32)..0).contains(&token(index));
            (conv_state.at([self.slot, channel, (taps - 1).wrapping_add_signed(token(index))]), exists && is_kept)
        });
        // Of each two, one is zero.
        move || from_fn(|index| own.get(index) + kept.get(index))
    }

    /// Leaves a channel's last inputs in `conv_state`, once no other thread reads the earlier ones.
    fn keep_history(&self, channel: u32) {
        if self.params.conv_state.is_given() {
            self.store_history(channel, self.fetch_before(channel, self.job.span.len)());
        }
    }

    /// The same, for a thread that holds those `inputs`.
    fn store_history(&self, channel: u32, inputs: [f32; MAX_TAPS - 1]) {
        let MixerParams { conv_state, channels, taps, .. } = self.params;
        let start = conv_state.at([self.slot, channel, 0]);
        conv_state.store::<{ MAX_TAPS - 1 }>(|index| {
            let row = (index as u32 + taps).wrapping_sub(MAX_TAPS as u32);
            let address = start.wrapping_add(u64::from(row).wrapping_mul(conv_state.strides[2]));
            (address, inputs[index], conv_state.is_given() && row < taps - 1 && channel < *channels)
        });
    }
}

fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// One output of the convolution, after its activation.
fn convolved(taps: [f32; MAX_TAPS], inputs: [f32; MAX_TAPS]) -> f32 {
    silu((0..MAX_TAPS).fold(0.0, |sum, tap| fma(taps[tap], inputs[tap], sum)))
}

impl MixerParams {
    /// The same behind an optimization barrier, so that nothing which follows from them is hoisted out of a loop.
    fn pinned(&self) -> Self {
        let [channels, taps, heads, key_dim, value_dim] =
            pin([self.channels, self.taps, self.rule.heads, self.rule.key_dim, self.rule.value_dim], 5);
        Self {
            rule: Params { out: self.rule.out.pinned(), heads, key_dim, value_dim, ..self.rule },
            qkv: self.qkv.pinned(),
            norm: GatedNorm { z: self.norm.z.pinned(), weight: self.norm.weight.pinned(), ..self.norm },
            a: self.a.pinned(),
            b: self.b.pinned(),
            conv_weight: self.conv_weight.pinned(),
            conv_state: self.conv_state.pinned(),
            a_log: self.a_log.pinned(),
            dt_bias: self.dt_bias.pinned(),
            channels,
            taps,
            ..*self
        }
    }

    /// Starts reading what gives the logarithm of the gate, and beta, at this index of `a` and `b`, if that is `wanted`.
    fn fetch_gates(&self, index: [u32; 3], wanted: bool) -> impl Fn() -> [f32; 2] + use<> {
        let [a, b] = [self.a, self.b].map(|x| x.fetch::<1>(|_| (x.at(index), wanted)));
        let [a_log, dt_bias] = [self.a_log, self.dt_bias].map(|x| x.fetch::<1>(|_| (x.at([index[2]]), wanted)));
        let beta_scale = self.beta_scale;
        move || [-exp2(LOG2_E * a_log.get(0)) * softplus(a.get(0) + dt_bias.get(0)), beta_scale * sigmoid(b.get(0))]
    }
}
