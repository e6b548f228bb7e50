//! Checks the arguments of [`LinearAttentionBackward`].

use super::LinearAttentionBackward;
use super::call::Call;
use crate::check::{FLOATS, named};
use crate::op::Definition;
use crate::{LinearAttention, Result};

impl Definition for LinearAttentionBackward<'_> {
    type Checked<'s>
        = Call<'s>
    where
        Self: 's;

    fn check(&self) -> Result<Call<'_>> {
        let Self { q, k, v, gate, beta, initial_state, cu_seqlens, has_state, .. } = self.clone();
        let &Self { rule, gate_space, scale, normalize_qk, state_layout, precision, .. } = self;
        let forward = LinearAttention {
            beta,
            initial_state,
            cu_seqlens,
            has_state,
            rule,
            gate_space,
            scale,
            normalize_qk,
            state_layout,
            precision,
            ..LinearAttention::new(q, k, v, gate)
        };
        let call = forward.check()?;
        named("grad_out", &self.grad_out).typed_like(named("v", &self.v))?.shaped("[B, S, H, V]", &self.v.shape)?;
        if let Some(grad_state) = &self.grad_state {
            let (layout, shape) = call.states.shape(call.sequences.count, [call.heads, call.key_dim, call.value_dim]);
            named("grad_state", grad_state).of_type(FLOATS)?.shaped(layout, &shape)?;
        }
        Ok(Call { op: self, forward })
    }
}
