//! Softmax attention: on int8 codes, on floats that the kernels quantize themselves, and on MLA's latent cache.

mod ampere;
mod cache_step;
mod call;
mod check;
mod cpu;
mod decode;
mod floats;
mod hopper;
mod latent;
mod params;
mod plan;
mod splits;
mod tiling;

pub use self::cache_step::CacheStep;
use self::call::Call;
pub use self::latent::MlaAttention;
use crate::op::{Dispatch, run_owned};
use crate::planner::Planner;
use crate::{DType, Device, Op, Precision, Result, Tensor, View};

arguments! {
    /// Softmax attention on int8 codes and their scales.
    ///
    /// ```text
    /// out = softmax(softmax_scale · (q·q_scale)(k·k_scale)ᵀ) (v·v_scale)
    /// ```
    ///
    /// The outputs are `out`, `[B, Sq, H, Dv]`, and with [`return_lse`](Self::return_lse) `lse`, `[B, H, Sq]` in f32. A
    /// query that sees no key gives zeros, and an lse of −∞.
    ///
    /// ```
    /// use ferrokern::{Device, Int8Attention, Op, Tensor};
    ///
    /// let device = Device::cpu();
    /// let zeros = Tensor::from_slice(&device, &[1, 2, 1, 1], &[0i8, 0])?;
    /// let v = Tensor::from_slice(&device, &[1, 2, 1, 1], &[10i8, 30])?;
    /// let scale = Tensor::from_slice(&device, &[1], &[0.5f32])?;
    /// let out = Int8Attention::new(&zeros, &zeros, &v, &scale, &scale, &scale).run(&device)?.out;
    /// assert_eq!(out.to_vec::<f32>()?, [5.0, 10.0]);
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    #[derive(Clone, Debug)]
    pub struct Int8Attention<'a> {
        required {
            /// `[B, Sq, H, D]`, in i8, or in u8 with the same bits. D is at most 256.
            q: View<'a>,
            /// `[B, Sk, Hk, D]`, or `[pages, page_size, Hk, D]` with a `block_table`. Hk divides H: grouped-query attention.
            k: View<'a>,
            /// Like k, with Dv channels, at most 256.
            v: View<'a>,
            /// `[H]`, or q's shape without D, in any float type.
            q_scale: View<'a>,
            /// `[Hk]`, or k's shape without D.
            k_scale: View<'a>,
            /// `[Hk]`, or v's shape without Dv.
            v_scale: View<'a>,
        }
        optional {
            /// `[N + 1]`: the bounds of N sequences' queries, packed along Sq with B = 1. The keys are then paged or packed.
            cu_seqlens_q: Option<View<'a>> = None,
            /// `[N + 1]`: the bounds of those sequences' keys.
            cu_seqlens_k: Option<View<'a>> = None,
            /// `[N, max_pages]`: each sequence's pages. It needs `kv_lens`.
            block_table: Option<View<'a>> = None,
            /// `[N]`: each sequence's own Sk, for a cache that is partly filled.
            kv_lens: Option<View<'a>> = None,
            /// `[N]`: hides the keys before this position, for left padding.
            kv_starts: Option<View<'a>> = None,
            /// Whether query i sees only the keys up to `i + Sk − Sq`. The default is true.
            causal: bool = true,
            /// Multiplies the scores. The default is 1 / √D.
            softmax_scale: Option<f64> = None,
            /// The type of `out`. The default is f32.
            out_dtype: DType = DType::F32,
            /// Whether the natural logarithm of each softmax's sum is an output.
            return_lse: bool = false,
            /// The most keys that a causal query sees: the last ones.
            window: Option<usize> = None,
            /// The default is exact for an f32 output, and fast otherwise.
            precision: Option<Precision> = None,
            /// Replaces each scaled score s by `softcap · tanh(s / softcap)`, before the mask.
            softcap: Option<f64> = None,
            /// `[H]`: one more logit in each of a head's rows, with a value of zero. It is neither scaled nor capped.
            sinks: Option<View<'a>> = None,
        }
    }
}

/// What [`Int8Attention`] returns.
#[derive(Debug)]
#[non_exhaustive]
pub struct Int8AttentionOutput {
    /// `[B, Sq, H, Dv]`.
    pub out: Tensor,
    /// `[B, H, Sq]`, if asked for.
    pub lse: Option<Tensor>,
}

impl Op for Int8Attention<'_> {
    type Output = Int8AttentionOutput;

    fn run(&self, device: &Device) -> Result<Self::Output> {
        run_owned(self, device).map(|(out, lse)| Int8AttentionOutput { out, lse })
    }
}

arguments! {
    /// Softmax attention on floats, with the scores taken from int8 codes of q and k that the kernels make themselves.
    ///
    /// The outputs are `out`, `[B, Sq, H, Dv]` in q's type, and with [`return_lse`](Self::return_lse) `lse`, `[B, H, Sq]`
    /// in f32. They are within 3e-2 of the formula on typical inputs. The `cpu` back end does not quantize.
    ///
    /// ```
    /// use ferrokern::{Attention, Device, Op, Tensor};
    ///
    /// let device = Device::cpu();
    /// let zeros = Tensor::from_slice(&device, &[1, 2, 1, 1], &[0f32, 0.0])?;
    /// let v = Tensor::from_slice(&device, &[1, 2, 1, 1], &[5f32, 15.0])?;
    /// let mut op = Attention::new(&zeros, &zeros, &v);
    /// op.causal = true;
    /// assert_eq!(op.run(&device)?.out.to_vec::<f32>()?, [5.0, 10.0]);
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    #[derive(Clone, Debug)]
    pub struct Attention<'a> {
        required {
            /// `[B, Sq, H, D]`, in f32, bf16 or f16. D is at most 256.
            q: View<'a>,
            /// `[B, Sk, Hk, D]`, in q's type. Hk divides H: grouped-query attention.
            k: View<'a>,
            /// Like k, with Dv channels, at most 256.
            v: View<'a>,
        }
        optional {
            /// Whether query i sees only the keys up to `i + Sk − Sq`. The default is false.
            causal: bool = false,
            /// Whether the natural logarithm of each softmax's sum is an output.
            return_lse: bool = false,
            /// Multiplies the scores. The default is 1 / √D.
            softmax_scale: Option<f64> = None,
            /// `[N + 1]`: the bounds of N sequences' queries, packed along Sq with B = 1. It needs `cu_seqlens_k`.
            cu_seqlens_q: Option<View<'a>> = None,
            /// `[N + 1]`: the bounds of those sequences' keys.
            cu_seqlens_k: Option<View<'a>> = None,
            /// `[B]`: each sequence's own Sk, for a cache that is partly filled.
            kv_lens: Option<View<'a>> = None,
            /// `[B]`: hides the keys before this position, for left padding.
            kv_starts: Option<View<'a>> = None,
            /// The most keys that a causal query sees: the last ones.
            window: Option<usize> = None,
            /// Replaces each scaled score s by `softcap · tanh(s / softcap)`, before the mask.
            softcap: Option<f64> = None,
            /// `[H]`: one more logit in each of a head's rows, with a value of zero. It is neither scaled nor capped.
            sinks: Option<View<'a>> = None,
        }
    }
}

/// What [`Attention`] and [`MlaAttention`] return.
pub type AttentionOutput = Int8AttentionOutput;

impl Op for Attention<'_> {
    type Output = AttentionOutput;

    fn run(&self, device: &Device) -> Result<Self::Output> {
        run_owned(self, device).map(|(out, lse)| AttentionOutput { out, lse })
    }
}

impl Dispatch for Call<'_> {
    fn plan(&self, outputs: &[&View], planner: &mut Planner) -> Result<()> {
        plan::plan(self, outputs, planner)
    }

    unsafe fn compute(&self, outputs: &[&View]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { cpu::compute(self, outputs) }
    }
}
