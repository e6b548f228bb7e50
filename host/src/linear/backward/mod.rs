//! The backward pass of gated linear attention.

mod call;
mod check;
mod chunked;
mod cpu;
mod plan;

use self::call::Call;
use super::{GateSpace, Rule, StateLayout};
use crate::op::{Dispatch, run_all};
use crate::planner::Planner;
use crate::{Device, Op, Precision, Result, Tensor, View};

arguments! {
    /// The gradients of a [`LinearAttention`](crate::LinearAttention) call without a pool, from that call's own arguments.
    ///
    /// The outputs are `grad_q`, `grad_k`, `grad_v` and `grad_gate`, and then `grad_beta` and `grad_initial_state` if those
    /// were given. Each has its input's shape and type.
    ///
    /// ```
    /// use ferrokern::{Device, LinearAttentionBackward, Op, Tensor};
    ///
    /// let device = Device::cpu();
    /// let x = Tensor::from_slice(&device, &[1, 2, 1, 1], &[1f32, 2.0])?;
    /// let gate = Tensor::from_slice(&device, &[1, 2, 1], &[1f32, 0.5])?;
    /// let grad_out = Tensor::from_slice(&device, &[1, 2, 1, 1], &[0f32, 1.0])?;
    /// let gradients = LinearAttentionBackward::new(&x, &x, &x, &gate, &grad_out).run(&device)?;
    /// assert_eq!(gradients.v.to_vec::<f32>()?, [1.0, 4.0]);
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    #[derive(Clone, Debug)]
    pub struct LinearAttentionBackward<'a> {
        required {
            /// `[B, S, Hk, K]`.
            q: View<'a>,
            /// Like q.
            k: View<'a>,
            /// `[B, S, H, V]`.
            v: View<'a>,
            /// `[B, S, H]` or `[B, S, H, K]`.
            gate: View<'a>,
            /// The gradient of the output, like v.
            grad_out: View<'a>,
        }
        optional {
            /// The gradient of the final states, in their shape and in any float type. None means zeros.
            grad_state: Option<View<'a>> = None,
            /// `[B, S, H]`. None means 1.
            beta: Option<View<'a>> = None,
            /// One state a sequence. None means zeros.
            initial_state: Option<View<'a>> = None,
            /// `[N + 1]`: the bounds of packed sequences. Later tokens get gradients of zero.
            cu_seqlens: Option<View<'a>> = None,
            /// What a token writes into the state.
            rule: Rule = Rule::Additive,
            /// Whether `gate` holds the gates or their logarithms. A logarithm that resets the state has a gradient of 0.
            gate_space: GateSpace = GateSpace::Linear,
            /// Multiplies the output. The default is 1.
            scale: f64 = 1.0,
            /// Whether q and k are first divided by `sqrt(Σx² + 1e-6)`.
            normalize_qk: bool = false,
            /// The order of the states' last two dimensions.
            state_layout: StateLayout = StateLayout::Kv,
            /// The default is exact for f32, and fast otherwise.
            precision: Option<Precision> = None,
            /// `[N]`, in bool. Where it is false, the sequence starts from zero, and its state gets a gradient of zero.
            has_state: Option<View<'a>> = None,
        }
    }
}

/// What [`LinearAttentionBackward`] returns: the gradient of each input.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct LinearAttentionGradients {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub gate: Tensor,
    pub beta: Option<Tensor>,
    pub initial_state: Option<Tensor>,
}

impl Op for LinearAttentionBackward<'_> {
    type Output = LinearAttentionGradients;

    fn run(&self, device: &Device) -> Result<Self::Output> {
        let call::Outputs { q, k, v, gate, beta, initial_state } = self.name_outputs(run_all(self, device)?);
        Ok(LinearAttentionGradients { q, k, v, gate, beta, initial_state })
    }
}

impl Dispatch for Call<'_> {
    fn plan(&self, outputs: &[&View], planner: &mut Planner) -> Result<()> {
        plan::plan(self.op, &self.forward()?, &self.op.name_outputs(outputs.iter().copied()), planner)
    }

    unsafe fn compute(&self, outputs: &[&View]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { cpu::compute(self.op, &self.forward()?, &self.op.name_outputs(outputs.iter().copied())) }
    }
}
