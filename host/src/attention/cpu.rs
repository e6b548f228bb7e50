//! Every attention on the reference.

use std::ops::Range;

use ferrokern_reference::Span;
use ferrokern_reference::attention::{Attention, QUERY_BLOCK};
use ndarray::{Array3, ArrayD, Axis, aview0, concatenate};

use super::call::{Arguments, Call};
use crate::backend::cpu::{BYTES_PER_INDEX, blocks, check_room, in_parallel};
use crate::{Result, View};

/// The rows of q in a job, which are tokens times the heads of a group. Each job widens its keys anew.
const JOB_ROWS: usize = 512;
/// The keys that a job holds at one time.
const KEY_BLOCK: usize = 512;

/// Some queries of one sequence.
struct Queries<'a> {
    /// Where they lie in q.
    span: Span,
    /// All the sequence's queries.
    sequence: &'a Span,
    /// The sequence's keys: for each [`KEY_BLOCK`] of them, the runs of k that hold those.
    keys: &'a [Vec<Span>],
}

/// # Safety
/// The outputs must be checked and in host memory.
pub unsafe fn compute(call: &Call, outputs: &[&View]) -> Result<()> {
    let out = outputs[0];
    if out.is_empty() {
        return Ok(());
    }
    let lse = outputs.get(1).map(|lse| lse.permuted(&[0, 2, 1]));
    // SAFETY: the caller vouches for them. What no sequence overwrites is padding.
    unsafe {
        out.assign(aview0(&0.0));
        lse.iter().for_each(|lse| lse.assign(aview0(&f64::NEG_INFINITY)));
    }

    let pages = call.op.block_table.as_ref().map_or(0, |table| table.shape[1]);
    let entries = 1 + pages + call.keys.tokens / KEY_BLOCK * usize::from(!call.keys.is_packed());
    check_room(call.queries.count.saturating_mul(entries * BYTES_PER_INDEX))?;
    let sequences = call.queries.spans()?;
    // The causal mask counts from the end, so leaving out the keys before `kv_starts` moves nothing.
    let keys = Vec::from_iter(call.key_runs()?.into_iter().map(in_key_blocks));
    let job_tokens = JOB_ROWS.div_ceil(call.group).min(call.queries.tokens);
    let queries = Vec::from_iter(sequences.iter().zip(&keys).flat_map(|(sequence, keys)| {
        let spans = blocks(sequence.tokens.clone(), job_tokens).map(|tokens| Span { row: sequence.row, tokens });
        spans.map(move |span| Queries { span, sequence, keys })
    }));

    let op = &call.op;
    let kv_heads = call.kv_heads();
    let reference = Attention {
        softmax_scale: call.softmax_scale(),
        causal: op.causal,
        window: op.window.unwrap_or(usize::MAX),
        softcap: op.softcap,
    };
    // Appending to an array may hold it three times over.
    let scratch = 3 * (job_tokens * call.group + KEY_BLOCK) * (call.key_dim + call.value_dim + QUERY_BLOCK);
    in_parallel(0..queries.len() * kv_heads, scratch, |job| {
        let queries = &queries[job / kv_heads];
        // SAFETY: the caller vouches for the outputs, and no other job has these queries and heads.
        unsafe { attend(op, reference, queries, job % kv_heads, out, lse.as_ref()) }
    })
}

/// Sorts the tokens of `runs` into blocks of [`KEY_BLOCK`]. The last may be shorter.
fn in_key_blocks(runs: Vec<Span>) -> Vec<Vec<Span>> {
    let mut blocks = Vec::new();
    let mut count = 0;
    for Span { row, mut tokens } in runs {
        while !tokens.is_empty() {
            let len = tokens.len().min(KEY_BLOCK - count % KEY_BLOCK);
            blocks.resize_with(count / KEY_BLOCK + 1, || Vec::with_capacity(1));
            blocks[count / KEY_BLOCK].push(Span { row, tokens: tokens.start..tokens.start + len });
            tokens.start += len;
            count += len;
        }
    }
    blocks
}

/// Computes `queries`, in the heads that read `kv_head`.
///
/// # Safety
/// That part of `out` and of `lse`, `[B, Sq, H]`, must be host memory that nothing else touches.
unsafe fn attend(
    op: &Arguments,
    reference: Attention,
    Queries { span, sequence, keys }: &Queries,
    kv_head: usize,
    out: &View,
    lse: Option<&View>,
) -> Result<()> {
    let group = op.q.shape[2] / op.k.shape[2];
    let heads = kv_head * group..(kv_head + 1) * group;
    let tokens = span.tokens.len();
    let key_count = keys.iter().flatten().map(|run| run.tokens.len()).sum();
    let visible = |token| reference.visible(token - sequence.tokens.start, sequence.tokens.len(), key_count);
    let seen = visible(span.tokens.start).start..visible(span.tokens.end - 1).end;

    let [q_scale, k_scale, v_scale] = op.scales.map_or([None; 3], |scales| scales.map(Some));
    let q = dequantize(op.q, q_scale, std::slice::from_ref(span), heads.clone())?;
    let q = q.into_shape_with_order((tokens * group, op.q.shape[3])).expect("as many elements");
    let visible = span.tokens.clone().flat_map(|token| std::iter::repeat_n(visible(token), group));
    let mut softmax = reference.start(q, visible.collect(), op.v.shape[3]);
    for (block, runs) in keys.iter().enumerate().take(seen.end.div_ceil(KEY_BLOCK)).skip(seen.start / KEY_BLOCK) {
        let k = dequantize(op.k, k_scale, runs, kv_head..kv_head + 1)?;
        let v = dequantize(op.v, v_scale, runs, kv_head..kv_head + 1)?;
        let k = if op.is_latent { concatenate![Axis(2), v, k] } else { k };
        softmax.add(block * KEY_BLOCK, k.index_axis(Axis(1), 0), v.index_axis(Axis(1), 0));
    }
    if let Some(sinks) = op.sinks {
        let sinks: ArrayD<f64> = sinks.narrow(0, heads.clone()).values()?;
        (0..tokens * group).for_each(|row| softmax.add_sink(row, sinks[row % group]));
    }

    let (rows, totals) = softmax.finish();
    let rows = rows.into_shape_with_order((tokens, group, op.v.shape[3])).expect("as many elements");
    let totals = totals.into_shape_with_order((tokens, group)).expect("as many elements");
    // SAFETY: the caller vouches for these parts.
    unsafe {
        out.of_span(span).narrow(1, heads.clone()).assign(rows.view());
        lse.iter().for_each(|lse| lse.of_span(span).narrow(1, heads.clone()).assign(totals.view()));
    }
    Ok(())
}

/// The tokens of `runs`, one after the other, as `[tokens, heads, channels]`. With a `scale`, `tensor` holds codes.
fn dequantize(tensor: &View, scale: Option<&View>, runs: &[Span], heads: Range<usize>) -> Result<Array3<f64>> {
    let mut values = Array3::zeros((0, heads.len(), tensor.shape[3]));
    for span in runs {
        let mut run = tensor.of_span(span).narrow(1, heads.clone()).signed().values()?;
        if let Some(scale) = scale {
            let scale = if scale.shape.len() == 1 { scale.clone() } else { scale.of_span(span) };
            let last = scale.shape.len();
            let scale: ArrayD<f64> = scale.narrow(last - 1, heads.clone()).values()?;
            run *= &scale.insert_axis(Axis(last));
        }
        values.append(Axis(0), run.view()).expect("all runs have the same heads and channels");
    }
    Ok(values)
}
