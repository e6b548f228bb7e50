//! Gated linear attention.

mod ampere;
mod backward;
mod call;
mod check;
mod chunked;
mod cpu;
mod hopper;
mod mixer;
mod plan;
mod sequence_split;
mod states;

pub use self::backward::{LinearAttentionBackward, LinearAttentionGradients};
use self::call::Call;
pub use self::mixer::GatedDeltaMixer;
use crate::op::{Dispatch, run_owned};
use crate::planner::Planner;
use crate::{Device, Op, Precision, Result, Tensor, View, ViewMut};

choice! {
    /// What a token writes into the state.
    #[derive(Default)]
    Rule for "rule" {
        /// `beta · k ⊗ v`: simple GLA, RetNet, Mamba-2's scan.
        #[default]
        Additive = "additive",
        /// `beta · k ⊗ (v − kᵀ state)`: Gated DeltaNet, Qwen3-Next.
        Delta = "delta",
    }
}

choice! {
    /// What the gate tensor holds.
    #[derive(Default)]
    GateSpace for "gate_space" {
        /// The gates.
        #[default]
        Linear = "linear",
        /// Their natural logarithms.
        Log = "log",
    }
}

choice! {
    /// The order of a state's last two dimensions.
    #[derive(Default)]
    StateLayout for "state_layout" {
        /// `[N, H, K, V]`.
        #[default]
        Kv = "kv",
        /// `[N, H, V, K]`.
        Vk = "vk",
    }
}

/// States that are read and updated in place.
#[derive(Debug)]
#[non_exhaustive]
pub struct StatePool<'a> {
    /// One state a slot, in any float type. Errors call it `initial_state`.
    pub states: ViewMut<'a>,
    /// `[N]`: each sequence's slot, none twice. A negative one marks padding, whose output is zero.
    ///
    /// For speculative decoding it is `[N, T]`, and a sequence has at most T tokens. It starts from the slot that
    /// [`accepted`](LinearAttention::accepted) picks, and the state after its token t goes to entry t, unless that is negative.
    pub state_indices: View<'a>,
}

impl<'a> StatePool<'a> {
    /// The slots `state_indices` of `states`.
    pub fn new(states: impl Into<ViewMut<'a>>, state_indices: impl Into<View<'a>>) -> Self {
        Self { states: states.into(), state_indices: state_indices.into() }
    }
}

arguments! {
    /// Gated linear attention. For each token and head:
    ///
    /// ```text
    /// state = gate · state
    /// state += beta · k ⊗ v                   or, under the delta rule, beta · k ⊗ (v − kᵀ state)
    /// out = scale · qᵀ state
    /// ```
    ///
    /// The outputs are `out`, which is like v, and `state` with [`return_state`](Self::return_state).
    ///
    /// ```
    /// use ferrokern::{Device, LinearAttention, Op, Tensor};
    ///
    /// let device = Device::cpu();
    /// let x = Tensor::from_slice(&device, &[1, 2, 1, 1], &[1f32, 2.0])?;
    /// let gate = Tensor::from_slice(&device, &[1, 2, 1], &[1f32, 0.5])?;
    /// let out = LinearAttention::new(&x, &x, &x, &gate).run(&device)?.out;
    /// assert_eq!(out.to_vec::<f32>()?, [1.0, 9.0]);
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    #[derive(Debug)]
    pub struct LinearAttention<'a> {
        required {
            /// `[B, S, Hk, K]`, in f32, bf16 or f16. K is at most 256.
            q: View<'a>,
            /// Like q.
            k: View<'a>,
            /// `[B, S, H, V]`, in q's type. Hk divides H, and V is at most 256.
            v: View<'a>,
            /// `[B, S, H]`, or `[B, S, H, K]` for a gate a key channel, in any float type. A gate of 0 resets the state, or
            /// its row. Fast precision needs gates from 0 to 1.
            gate: View<'a>,
        }
        optional {
            /// `[B, S, H]`, in any float type. None means 1.
            beta: Option<View<'a>> = None,
            /// One state a sequence, which stays as it is. The final states have its float type. None means zeros in f32.
            initial_state: Option<View<'a>> = None,
            /// Each sequence's slot in a pool of states, which are then read and updated in place.
            pool: Option<StatePool<'a>> = None,
            /// `[N + 1]`: the bounds of N sequences that are packed along S, with B = 1. Later tokens get an output of zero.
            cu_seqlens: Option<View<'a>> = None,
            /// What a token writes into the state.
            rule: Rule = Rule::Additive,
            /// Whether `gate` holds the gates or their logarithms.
            gate_space: GateSpace = GateSpace::Linear,
            /// Multiplies the output. The default is 1.
            scale: f64 = 1.0,
            /// Whether q and k are first divided by `sqrt(Σx² + 1e-6)`.
            normalize_qk: bool = false,
            /// Whether the final states are an output. With a pool they never are, since it holds them.
            return_state: bool = false,
            /// The order of the states' last two dimensions.
            state_layout: StateLayout = StateLayout::Kv,
            /// The default is exact for an f32 output, and fast otherwise.
            precision: Option<Precision> = None,
            /// `[N]`, in bool. Where it is false, the sequence starts from zero, whatever its state or slot holds.
            has_state: Option<View<'a>> = None,
            /// `[N]`, beside slots of `[N, T]`: the entry that each sequence starts from, from 1 to T. None means 1.
            accepted: Option<View<'a>> = None,
        }
    }
}

/// What [`LinearAttention`] returns.
#[derive(Debug)]
#[non_exhaustive]
pub struct LinearAttentionOutput {
    /// `[B, S, H, V]`.
    pub out: Tensor,
    /// The final states, if asked for.
    pub state: Option<Tensor>,
}

impl Op for LinearAttention<'_> {
    type Output = LinearAttentionOutput;

    fn run(&self, device: &Device) -> Result<Self::Output> {
        run_owned(self, device).map(|(out, state)| LinearAttentionOutput { out, state })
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
