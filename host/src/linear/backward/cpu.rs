//! [`LinearAttentionBackward`] on the reference.

use ferrokern_reference::Span;
use ndarray::{Array2, aview0, s};

use super::LinearAttentionBackward;
use super::call::Outputs;
use crate::backend::cpu::{BYTES_PER_INDEX, blocks, check_room, in_parallel};
use crate::linear::Call;
use crate::linear::cpu::of_head;
use crate::{GateSpace, Result, View};

/// A job is one key head of one sequence.
///
/// # Safety
/// The outputs must be checked and in host memory.
pub unsafe fn compute(op: &LinearAttentionBackward, call: &Call, outputs: &Outputs<&View>) -> Result<()> {
    let &Call { heads, key_dim, value_dim, .. } = call;
    let (reference, read) = (call.reference(), call.token_reader());
    let key_heads = op.k.shape[2];
    let group = heads / key_heads;
    let [initial, _] = call.states.ends(None);
    let (grad_final, grad_initial) =
        (call.states.keys_first(op.grad_state.as_ref()), call.states.keys_first(outputs.initial_state));
    let grad_gates = if call.has_channel_gates() { outputs.gate.clone() } else { outputs.gate.with_axis(3) };
    let Outputs { q, k, v, gate, beta, initial_state } = *outputs;
    for output in [q, k, v, gate].into_iter().chain(beta).chain(initial_state) {
        // SAFETY: the caller vouches for it. What no sequence overwrites is padding.
        unsafe { output.assign(aview0(&0.0)) };
    }

    check_room(call.sequences.count * BYTES_PER_INDEX)?;
    let spans = call.sequences.spans()?;
    let slots = call.states.slots(&spans)?;
    // A job keeps a state for each block, and one for each token of a block.
    let longest = spans.iter().map(|span| span.tokens.len()).max().unwrap_or(0);
    let block = longest.isqrt().max(1);
    let scratch = (2 * block + 8) * (key_dim * value_dim + 6 * key_dim + 4 * value_dim) + 2 * longest * key_dim;
    in_parallel(0..spans.len() * key_heads, scratch, |job| {
        let (number, key_head) = (job / key_heads, job % key_heads);
        let sequence = &spans[number];
        let slots = slots[number].as_ref().expect("without a pool every sequence has a slot");
        let spans =
            Vec::from_iter(blocks(sequence.tokens.clone(), block).map(|tokens| Span { row: sequence.row, tokens }));
        let mut key_gradients = [(); 2].map(|()| Array2::zeros((sequence.tokens.len(), key_dim)));
        for head in key_head * group..(key_head + 1) * group {
            let mut state = slots.read(initial.as_ref(), |states| states.at(head), [key_dim, value_dim])?;
            let mut checkpoints = Vec::new();
            for span in &spans {
                checkpoints.push(state.clone());
                reference.run(&read(span, head)?, &mut state);
            }
            let mut grad_state = match &grad_final {
                Some(states) => states.at(number).at(head).values()?,
                None => Array2::zeros((key_dim, value_dim)),
            };
            for (span, state) in spans.iter().zip(&checkpoints).rev() {
                let tokens = read(span, head)?;
                let grad_out = of_head(&op.grad_out, span, head).values()?;
                let mut own = reference.backward(&tokens, state, &grad_out, &mut grad_state);
                if op.gate_space == GateSpace::Log {
                    own.gate *= &tokens.gate;
                }
                let rows = span.tokens.start - sequence.tokens.start..span.tokens.end - sequence.tokens.start;
                key_gradients[0].slice_mut(s![rows.clone(), ..]).scaled_add(1.0, &own.q);
                key_gradients[1].slice_mut(s![rows, ..]).scaled_add(1.0, &own.k);
                // SAFETY: here and below, these are parts of the outputs that no other job has.
                unsafe {
                    of_head(v, span, head).assign(own.v.view());
                    of_head(&grad_gates, span, head).assign(own.gate.view());
                    beta.iter().for_each(|beta| of_head(beta, span, head).assign(own.beta.view()));
                }
            }
            if let Some(states) = grad_initial.as_ref().filter(|_| slots.has_state) {
                // SAFETY: see above.
                unsafe { states.at(number).at(head).assign(grad_state.view()) };
            }
        }
        for (output, gradient) in [q, k].into_iter().zip(&key_gradients) {
            // SAFETY: see above.
            unsafe { of_head(output, sequence, key_head).assign(gradient.view()) };
        }
        Ok(())
    })
}
