//! One layer's step on the int8 cache of a transformers model.

use ferrokern::CacheStep;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::torch::{Described, Tensor, Torch, parse};

/// A [`CacheStep`] whose q, k and v are `[B, heads, S, D]`, on the cache's first `filled` rows or on all.
///
/// A `block_table` lists rows of the cache, counted as `slots` are.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "they are those of two ops")]
pub fn cache_step<'py>(
    q: Tensor<'py>,
    k: Tensor<'py>,
    v: Tensor<'py>,
    k_cache: Tensor<'py>,
    v_cache: Tensor<'py>,
    k_scale: Tensor<'py>,
    v_scale: Tensor<'py>,
    k_offset: Option<Tensor<'py>>,
    filled: Option<usize>,
    slots: Option<Tensor<'py>>,
    kv_lens: Option<Tensor<'py>>,
    kv_starts: Option<Tensor<'py>>,
    block_table: Option<Tensor<'py>>,
    window: Option<usize>,
    softmax_scale: Option<f64>,
    softcap: Option<f64>,
    sinks: Option<Tensor<'py>>,
    precision: Option<String>,
    is_first: bool,
) -> PyResult<Tensor<'py>> {
    let torch = Torch::on_device_of("q", &q)?;
    let new = |name, tensor| torch.readable(name, tensor).map(Described::tokens_first);
    let cached = |name, tensor| {
        let mut cache = Some(Described::of(name, tensor)?);
        if let Some(rows) = filled {
            cache = cache.and_then(|cache| cache.first_rows(rows));
        }
        if block_table.is_some() {
            cache = cache.and_then(Described::in_pages_of_one);
        }
        cache.ok_or_else(|| PyValueError::new_err(format!("{name} must be contiguous, and hold the filled rows")))
    };
    // SAFETY: the arguments and `torch` hold every tensor until this function returns.
    let step = unsafe {
        CacheStep {
            q: new("q", &q)?.view()?,
            k: new("k", &k)?.view()?,
            v: new("v", &v)?.view()?,
            k_cache: cached("k_cache", &k_cache)?.view_mut()?,
            v_cache: cached("v_cache", &v_cache)?.view_mut()?,
            k_scale: cached("k_scale", &k_scale)?.view_mut()?,
            v_scale: cached("v_scale", &v_scale)?.view_mut()?,
            k_offset: k_offset.as_ref().map(|offset| torch.view_mut("k_offset", offset)).transpose()?,
            slots: torch.optional("slots", &slots)?,
            kv_lens: torch.optional("kv_lens", &kv_lens)?,
            kv_starts: torch.optional("kv_starts", &kv_starts)?,
            block_table: torch.optional("block_table", &block_table)?,
            sinks: torch.optional("sinks", &sinks)?,
            window,
            softmax_scale,
            softcap,
            precision: parse(precision)?,
            is_first,
        }
    };
    Ok(torch.run(&step)?.remove(0))
}
