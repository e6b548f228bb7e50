//! One layer's step on an int8 cache. An eager model is bound by the host, so this is one call with few launches.

mod check;
mod cpu;
mod plan;

use super::call::Call;
use crate::check::{Argument, given};
use crate::op::{Checked, Dispatch, run_owned};
use crate::planner::Planner;
use crate::quantize::Append;
use crate::{Device, Op, OutputSpec, Precision, Result, Tensor, View, ViewMut};

/// Appends `k − k_offset` and v to a cache, and attends causally. It serves the Python package, and is no part of the
/// interface. Its fields are those of [`AppendKvInt8`](crate::AppendKvInt8) and [`Int8Attention`](crate::Int8Attention).
///
/// The output is `out`, in q's type.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct CacheStep<'a> {
    /// `[B, Sq, H, D]`, in floats.
    pub q: View<'a>,
    pub k: View<'a>,
    pub v: View<'a>,
    pub k_cache: ViewMut<'a>,
    pub v_cache: ViewMut<'a>,
    /// In f32 and for each token, as `v_scale` is.
    pub k_scale: ViewMut<'a>,
    pub v_scale: ViewMut<'a>,
    /// `[B, Hk, D]` in f32.
    pub k_offset: Option<ViewMut<'a>>,
    /// Without them, the new tokens end in the caches' last rows, and any that do not fit are dropped.
    pub slots: Option<View<'a>>,
    pub kv_lens: Option<View<'a>>,
    pub kv_starts: Option<View<'a>>,
    pub block_table: Option<View<'a>>,
    pub sinks: Option<View<'a>>,
    pub window: Option<usize>,
    pub softmax_scale: Option<f64>,
    pub softcap: Option<f64>,
    pub precision: Option<Precision>,
    /// The first step attends to k and v as floats, and first sets `k_offset` to a vector near their mean key.
    pub is_first: bool,
}

impl Op for CacheStep<'_> {
    type Output = Tensor;

    fn run(&self, device: &Device) -> Result<Tensor> {
        run_owned(self, device).map(|(out, _)| out)
    }
}

/// A checked [`CacheStep`].
pub struct Step<'v> {
    op: &'v CacheStep<'v>,
    append: Append<'v>,
    /// Its q is in floats, and it has no scales.
    attention: Call<'v>,
}

impl<'v> Step<'v> {
    fn k_offset(&self) -> Option<&'v View<'v>> {
        self.op.k_offset.as_ref().map(|offset| &offset.view)
    }

    /// The attention of a later step, once q has its `codes` and their `scale`.
    fn on_codes<'c>(&'c self, codes: &'c View<'c>, scale: &'c View<'c>) -> Call<'c> {
        let mut call = self.attention.clone();
        call.op.q = codes;
        call.op.scales = Some([scale, &self.op.k_scale.view, &self.op.v_scale.view]);
        call
    }
}

impl Checked for Step<'_> {
    fn inputs(&self) -> Vec<Argument<'_>> {
        self.append.inputs()
    }

    fn updated(&self) -> Vec<Argument<'_>> {
        let mut updated = self.append.updated();
        updated.extend(given([("k_offset", self.k_offset().filter(|_| self.op.is_first))]));
        updated
    }

    fn outputs(&self) -> Vec<OutputSpec> {
        self.attention.outputs()
    }

    fn check_indices(&self) -> Result<()> {
        self.append.check_indices()?;
        self.attention.check_indices()
    }
}

impl Dispatch for Step<'_> {
    fn plan(&self, outputs: &[&View], planner: &mut Planner) -> Result<()> {
        plan::plan(self, outputs, planner)
    }

    unsafe fn compute(&self, outputs: &[&View]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { cpu::compute(self, outputs) }
    }
}
