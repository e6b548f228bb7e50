//! Floats to the int8 codes and scales that [`Int8Attention`](crate::Int8Attention) takes.

mod call;
mod check;
pub(crate) mod cpu;
pub(crate) mod plan;

use self::call::Quantize;
pub(crate) use self::call::{Append, Conversion};
use crate::op::{Dispatch, run_owned};
use crate::planner::Planner;
use crate::{Device, Op, Result, Tensor, View, ViewMut};

choice! {
    /// Which values share a scale.
    #[derive(Default)]
    Per for "per" {
        /// All of one head, over the whole batch.
        #[default]
        Head = "head",
        /// One head of one token.
        Token = "token",
    }
}

arguments! {
    /// Quantizes a tensor, in f32 arithmetic.
    ///
    /// ```text
    /// scale = max(largest |x|, 1e-4) / 127
    /// codes = clamp(round_half_even(x / scale), −127, 127)
    /// ```
    ///
    /// The outputs are `codes`, like x in i8, and unless one is given `scale`, `[H]` or `[B, S, H]` in f32. A NaN makes its
    /// scale NaN, and a NaN quotient gives the code 0.
    ///
    /// ```
    /// use ferrokern::{Device, Op, QuantizeInt8, Tensor};
    ///
    /// let device = Device::cpu();
    /// let x = Tensor::from_slice(&device, &[1, 1, 1, 3], &[254f32, 5.0, -7.0])?;
    /// let quantized = QuantizeInt8::new(&x).run(&device)?;
    /// assert_eq!(quantized.codes.to_vec::<i8>()?, [127, 2, -4]);
    /// assert_eq!(quantized.scale.unwrap().to_vec::<f32>()?, [2.0]);
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    #[derive(Clone, Debug)]
    pub struct QuantizeInt8<'a> {
        required {
            /// `[B, S, H, D]`, in f32, bf16 or f16.
            x: View<'a>,
        }
        optional {
            /// Which values share a computed scale.
            per: Per = Per::Head,
            /// `[H]` or `[B, S, H]`: the scale to use, whatever `per` says.
            scale: Option<View<'a>> = None,
        }
    }
}

/// What [`QuantizeInt8`] returns.
#[derive(Debug)]
#[non_exhaustive]
pub struct QuantizeInt8Output {
    /// `[B, S, H, D]`.
    pub codes: Tensor,
    /// The scale, unless it was given.
    pub scale: Option<Tensor>,
}

impl Op for QuantizeInt8<'_> {
    type Output = QuantizeInt8Output;

    fn run(&self, device: &Device) -> Result<Self::Output> {
        run_owned(self, device).map(|(codes, scale)| QuantizeInt8Output { codes, scale })
    }
}

arguments! {
    /// Quantizes new keys and values into a cache, paged or not, as [`QuantizeInt8`] does. It is one launch, and has no
    /// outputs.
    ///
    /// ```
    /// use ferrokern::{AppendKvInt8, Device, Op, Tensor};
    ///
    /// let device = Device::cpu();
    /// let new = Tensor::from_slice(&device, &[1, 1, 1, 2], &[127f32, -3.0])?;
    /// let slots = Tensor::from_slice(&device, &[1, 1], &[1i32])?;
    /// let cache = || Tensor::from_slice(&device, &[1, 2, 1, 2], &[0i8; 4]);
    /// let scale = || Tensor::from_slice(&device, &[1, 2, 1], &[0f32; 2]);
    /// let (mut k_cache, mut v_cache, mut k_scale, mut v_scale) = (cache()?, cache()?, scale()?, scale()?);
    ///
    /// AppendKvInt8::new(&new, &new, &mut k_cache, &mut v_cache, &mut k_scale, &mut v_scale, &slots).run(&device)?;
    /// assert_eq!(k_cache.to_vec::<i8>()?, [0, 0, 127, -3]);
    /// assert_eq!(k_scale.to_vec::<f32>()?, [0.0, 1.0]);
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    #[derive(Debug)]
    pub struct AppendKvInt8<'a> {
        required {
            /// `[B, S, Hk, D]`, in f32, bf16 or f16.
            k: View<'a>,
            /// `[B, S, Hk, Dv]`.
            v: View<'a>,
            /// `[pages, page_size, Hk, D]` or `[B, Sk, Hk, D]`, in i8 or u8.
            k_cache: ViewMut<'a>,
            /// As `k_cache`, with Dv.
            v_cache: ViewMut<'a>,
            /// `[Hk]`, which is only read, or the cache's shape without D, where each new token's scale is stored.
            k_scale: ViewMut<'a>,
            /// As `k_scale`, for the values.
            v_scale: ViewMut<'a>,
            /// `[B, S]`: each token's row, counted over the caches' first two dimensions. A negative one marks padding.
            slots: View<'a>,
        }
        optional {}
    }
}

impl Op for AppendKvInt8<'_> {
    type Output = ();

    fn run(&self, device: &Device) -> Result<()> {
        self.run_into(device, &mut [])
    }
}

impl Dispatch for Quantize<'_> {
    fn plan(&self, outputs: &[&View], planner: &mut Planner) -> Result<()> {
        plan::quantize(self.conversion(outputs), planner)
    }

    unsafe fn compute(&self, outputs: &[&View]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { cpu::quantize(self.conversion(outputs)) }
    }
}

impl Dispatch for Append<'_> {
    fn plan(&self, _: &[&View], planner: &mut Planner) -> Result<()> {
        plan::append(self, planner)
    }

    unsafe fn compute(&self, _: &[&View]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { cpu::append(self.conversions(), None, &self.read_slots()?) }
    }
}
