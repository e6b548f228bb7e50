//! Attention on MLA's latent cache.

mod check;
mod plan;
mod stream_k;

use super::call::{Arguments, Call};
use super::{AttentionOutput, cpu};
use crate::check::Argument;
use crate::op::{Checked, Dispatch, run_owned};
use crate::planner::Planner;
use crate::sequences::Sequences;
use crate::{Device, Op, OutputSpec, Precision, Result, View};

arguments! {
    /// Causal attention on MLA's latent cache, without expanding it. Every head's keys are the cache's rows, and its values
    /// their first R columns.
    ///
    /// The outputs are `out`, `[B, Sq, H, R]` in q's type, and with [`return_lse`](Self::return_lse) `lse`, `[B, H, Sq]`
    /// in f32. A query that sees no key gives zeros, and an lse of −∞.
    ///
    /// ```
    /// use ferrokern::{Device, MlaAttention, Op, Tensor};
    ///
    /// let device = Device::cpu();
    /// let q = Tensor::from_slice(&device, &[1, 1, 1, 2], &[0f32, 0.0])?;
    /// let latent = Tensor::from_slice(&device, &[1, 2, 2], &[5f32, 1.0, 15.0, 2.0])?;
    /// let out = MlaAttention::new(&q, &latent, 1usize, 0.5).run(&device)?.out;
    /// assert_eq!(out.to_vec::<f32>()?, [10.0]);
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    #[derive(Clone, Debug)]
    pub struct MlaAttention<'a> {
        required {
            /// `[B, Sq, H, R + P]`, with the keys' up-projection multiplied in. P is at most 64.
            q: View<'a>,
            /// `[B, Sk, R + P]` in q's type, or `[pages, page_size, R + P]` with a `block_table`. Beside `rotated` it has R columns.
            latent: View<'a>,
            /// R, at most 512.
            rank: usize,
            /// Multiplies the scores.
            softmax_scale: f64,
        }
        optional {
            /// The P rotated columns, for a cache that keeps them apart.
            rotated: Option<View<'a>> = None,
            /// `[B, max_pages]`: each sequence's pages. It needs `kv_lens`.
            block_table: Option<View<'a>> = None,
            /// `[B]`: each sequence's own Sk, for a cache that is partly filled.
            kv_lens: Option<View<'a>> = None,
            /// `[B]`: hides the keys before this position, for left padding.
            kv_starts: Option<View<'a>> = None,
            /// Whether the natural logarithm of each softmax's sum is an output.
            return_lse: bool = false,
            /// The default is exact for f32, and fast otherwise.
            precision: Option<Precision> = None,
        }
    }
}

impl Op for MlaAttention<'_> {
    type Output = AttentionOutput;

    fn run(&self, device: &Device) -> Result<Self::Output> {
        run_owned(self, device).map(|(out, lse)| AttentionOutput { out, lse })
    }
}

/// A checked [`MlaAttention`].
pub struct LatentCall<'v> {
    op: &'v MlaAttention<'v>,
    /// The cache's R columns and its P, each with one head.
    parts: [View<'v>; 2],
    keys: Sequences<'v>,
}

impl MlaAttention<'_> {
    /// Its arguments under the names that all attentions share.
    fn arguments<'v>(&'v self, [latent, rotated]: [&'v View<'v>; 2]) -> Arguments<'v> {
        Arguments {
            q: &self.q,
            k: rotated,
            v: latent,
            is_latent: true,
            scales: None,
            cu_seqlens_q: None,
            cu_seqlens_k: None,
            block_table: self.block_table.as_ref(),
            kv_lens: self.kv_lens.as_ref(),
            kv_starts: self.kv_starts.as_ref(),
            sinks: None,
            causal: true,
            softmax_scale: Some(self.softmax_scale),
            softcap: None,
            window: None,
            out_dtype: self.q.dtype,
            return_lse: self.return_lse,
            precision: Precision::resolve(self.precision, self.q.dtype),
            tensors: Vec::new(),
        }
    }
}

impl LatentCall<'_> {
    /// The same as an attention with one key head.
    fn attention(&self) -> Call<'_> {
        let [batch, tokens, heads, key_dim] = std::array::from_fn(|axis| self.op.q.shape[axis]);
        Call {
            op: self.op.arguments(self.parts.each_ref()),
            queries: Sequences::uniform(batch, tokens),
            keys: self.keys,
            heads,
            group: heads,
            key_dim,
            value_dim: self.op.rank,
        }
    }
}

impl Checked for LatentCall<'_> {
    fn inputs(&self) -> Vec<Argument<'_>> {
        self.op.read_tensors()
    }

    fn outputs(&self) -> Vec<OutputSpec> {
        self.attention().outputs()
    }

    fn check_indices(&self) -> Result<()> {
        self.attention().check_indices()
    }
}

impl Dispatch for LatentCall<'_> {
    fn plan(&self, outputs: &[&View], planner: &mut Planner) -> Result<()> {
        plan::plan(&self.attention(), outputs, planner)
    }

    unsafe fn compute(&self, outputs: &[&View]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { cpu::compute(&self.attention(), outputs) }
    }
}
