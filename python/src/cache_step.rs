//! One layer's step on the int8 cache of a transformers model. An eager decode is bound by the host, so this is one
//! call that looks at each tensor once.

use ferrokern::{AppendKvInt8, Int8Attention, QuantizeStep};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::torch::{Described, Tensor, Torch, parse};

/// Appends `k − k_offset` and v to the cache, and attends to it with q. Those three are `[B, heads, S, D]`.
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
    slots: Tensor<'py>,
    kv_lens: Tensor<'py>,
    kv_starts: Option<Tensor<'py>>,
    block_table: Option<Tensor<'py>>,
    window: Option<usize>,
    softmax_scale: Option<f64>,
    softcap: Option<f64>,
    sinks: Option<Tensor<'py>>,
    precision: Option<String>,
) -> PyResult<Tensor<'py>> {
    let torch = Torch::on_device_of("q", &q)?;
    let new = |name, tensor| torch.readable(name, tensor).map(Described::tokens_first);
    let cached = |name, tensor| match Described::of(name, tensor)? {
        cache if block_table.is_none() => Ok(cache),
        cache => cache.in_pages_of_one().ok_or_else(|| PyValueError::new_err(format!("{name} must be contiguous"))),
    };
    let queries = new("q", &q)?;
    let k_cache = cached("k_cache", &k_cache)?;
    let v_cache = cached("v_cache", &v_cache)?;
    let k_scale = cached("k_scale", &k_scale)?;
    let v_scale = cached("v_scale", &v_scale)?;

    let quantized = {
        let slots = torch.view("slots", &slots)?;
        let k_offset = torch.optional("k_offset", &k_offset)?;
        // SAFETY: the arguments and `torch` hold every tensor until this function returns.
        let step = unsafe {
            let append = AppendKvInt8::new(
                new("k", &k)?.view()?,
                new("v", &v)?.view()?,
                k_cache.view_mut()?,
                v_cache.view_mut()?,
                k_scale.view_mut()?,
                v_scale.view_mut()?,
                slots,
            );
            QuantizeStep { q: queries.view()?, append, k_offset }
        };
        torch.run_described(&step)?
    };

    let [(_, q_codes), (_, q_scale)] = &quantized[..] else { unreachable!("a step gives codes and their scale") };
    // SAFETY: the same holds, and `quantized` holds its two. The views that write the cache are gone.
    let mut op = unsafe {
        Int8Attention::new(
            q_codes.view()?,
            k_cache.view()?,
            v_cache.view()?,
            q_scale.view()?,
            k_scale.view()?,
            v_scale.view()?,
        )
    };
    op.out_dtype = queries.dtype();
    op.kv_lens = Some(torch.view("kv_lens", &kv_lens)?);
    op.kv_starts = torch.optional("kv_starts", &kv_starts)?;
    op.block_table = torch.optional("block_table", &block_table)?;
    op.sinks = torch.optional("sinks", &sinks)?;
    op.window = window;
    op.softmax_scale = softmax_scale;
    op.softcap = softcap;
    op.precision = parse(precision)?;
    Ok(torch.run(&op)?.remove(0))
}
