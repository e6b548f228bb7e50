//! [`LinearAttention`](super::LinearAttention) on the reference.

use ferrokern_reference::Span;
use ferrokern_reference::linear::{LinearAttention, Tokens};
use ndarray::{Array1, Array2, aview0};

use super::call::Call;
use super::{GateSpace, Rule};
use crate::backend::cpu::{BYTES_PER_INDEX, blocks, check_room, in_parallel};
use crate::{Result, View};

/// The tokens that a job holds at one time. A job is one head of one sequence.
pub const TOKEN_BLOCK: usize = 256;

impl Call<'_> {
    pub fn reference(&self) -> LinearAttention {
        LinearAttention { delta: self.op.rule == Rule::Delta, normalize: self.op.normalize_qk, scale: self.op.scale }
    }

    /// What reads one head's inputs.
    pub fn token_reader(&self) -> impl Fn(&Span, usize) -> Result<Tokens> + Sync {
        let super::LinearAttention { q, k, v, gate, beta, gate_space, .. } = self.op;
        let group = self.heads / k.shape[2];
        let gates = if self.has_channel_gates() { gate.clone() } else { gate.with_axis(3) };
        move |span, head| {
            let gate: Array2<f64> = of_head(&gates, span, head).values()?;
            let ones = || Ok(Array1::ones(span.tokens.len()));
            Ok(Tokens {
                q: of_head(q, span, head / group).values()?,
                k: of_head(k, span, head / group).values()?,
                v: of_head(v, span, head).values()?,
                beta: beta.as_ref().map_or_else(ones, |beta| of_head(beta, span, head).values())?,
                gate: if *gate_space == GateSpace::Log { gate.exp() } else { gate },
            })
        }
    }
}

/// # Safety
/// The outputs and the pool must be checked and in host memory.
pub unsafe fn compute(call: &Call, outputs: &[&View]) -> Result<()> {
    let &Call { heads, key_dim, value_dim, .. } = call;
    let (reference, read) = (call.reference(), call.token_reader());
    let out = outputs[0];
    let [initial, last] = call.states.ends(outputs.get(1).copied());
    // SAFETY: the caller vouches for it. What no sequence overwrites is padding.
    unsafe { out.assign(aview0(&0.0)) };
    check_room(call.sequences.count * BYTES_PER_INDEX)?;
    let spans = call.sequences.spans()?;
    let slots = call.states.slots(&spans)?;
    let scratch = key_dim * value_dim + TOKEN_BLOCK * (5 * key_dim + 3 * value_dim);
    in_parallel(0..spans.len() * heads, scratch, |job| {
        let sequence = &spans[job / heads];
        let head = job % heads;
        let Some(slots) = &slots[job / heads] else { return Ok(()) };
        let store = |state: &Array2<f64>, slot| {
            // SAFETY: it is a part of an output or of the pool, and no other sequence has this slot.
            last.iter().for_each(|states| unsafe { states.at(slot).at(head).assign(state.view()) });
        };
        let mut state = slots.read(initial.as_ref(), |states| states.at(head), [key_dim, value_dim])?;
        let block = if slots.after_tokens.is_some() { 1 } else { TOKEN_BLOCK };
        for (index, tokens) in blocks(sequence.tokens.clone(), block).enumerate() {
            let span = Span { row: sequence.row, tokens };
            let result = reference.run(&read(&span, head)?, &mut state);
            // SAFETY: it is a part of `out` that no other job has.
            unsafe { of_head(out, &span, head).assign(result.view()) };
            slots.after_tokens.iter().filter_map(|slots| slots[index]).for_each(|slot| store(&state, slot));
        }
        if slots.after_tokens.is_none() {
            store(&state, slots.start);
        }
        Ok(())
    })
}

/// One head's part of `tensor`, `[B, S, H, ...]`, as `[tokens, ...]`.
pub fn of_head<'v>(tensor: &View<'v>, span: &Span, head: usize) -> View<'v> {
    tensor.of_span(span).permuted(&[1, 0, 2][..tensor.shape.len() - 1]).at(head)
}
