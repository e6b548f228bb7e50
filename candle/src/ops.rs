//! The ops that keep nothing between calls.

use candle_core::{DType, Result, Tensor};
use ferrokern::{GateSpace, Per, Precision, Rule, StateLayout};

use crate::arguments::{Arguments, launch};
use crate::autograd::{Gradients, attach, attach_refusal, untracked};

/// Declares each op's function and its call, which has the name of the library's struct.
macro_rules! ops {
    ($(
        $(#[$doc:meta])*
        pub fn $function:ident($($required:ident: $required_type:ty),*) -> $op:ident { $($option:ident: $type:ty),* }
    )*) => {
        $(
            $(#[$doc])*
            #[doc = concat!("\n\n[`ferrokern::", stringify!($op), "`] has the shapes and the options.")]
            #[allow(clippy::too_many_arguments)]
            pub fn $function($($required: $required_type),*) -> $op {
                $op(Arguments::default()$(.with(stringify!($required), $required))*)
            }

            #[doc = concat!("A call of [`", stringify!($function), "`].")]
            #[derive(Clone, Debug)]
            #[must_use = "nothing happens until it runs"]
            pub struct $op(Arguments);

            impl $op {
                $(
                    #[doc = concat!("Sets `", stringify!($option), "`.")]
                    pub fn $option(self, $option: $type) -> Self {
                        Self(self.0.with(stringify!($option), $option))
                    }
                )*
            }
        )*

        #[test]
        fn every_parameter_can_be_given() {
            use ferrokern::bindings::Declared;
            $(
                let mut ours = vec![$(stringify!($required),)* $(stringify!($option),)*];
                let theirs = ferrokern::$op::PARAMETERS.iter().map(|parameter| parameter.name);
                // The choice of the method that runs the call stands for these.
                let mut theirs = Vec::from_iter(theirs.filter(|name| !name.starts_with("return_")));
                ours.sort_unstable();
                theirs.sort_unstable();
                assert_eq!(ours, theirs);
            )*
        }
    };
}

ops! {
    /// Gated linear attention. With `state_indices`, `initial_state` is a pool that is updated in place, and there is no
    /// backward pass.
    pub fn linear_attention(q: &Tensor, k: &Tensor, v: &Tensor, gate: &Tensor) -> LinearAttention {
        beta: &Tensor, initial_state: &Tensor, state_indices: &Tensor, cu_seqlens: &Tensor, has_state: &Tensor,
        accepted: &Tensor, rule: Rule, gate_space: GateSpace, scale: f64, normalize_qk: bool, state_layout: StateLayout,
        precision: Precision
    }

    /// All that lies between the projections of a Gated DeltaNet layer. `conv_state` and `state` are updated in place.
    pub fn gated_delta_mixer(
        qkv: &Tensor, z: &Tensor, a: &Tensor, b: &Tensor, conv_weight: &Tensor, a_log: &Tensor, dt_bias: &Tensor,
        norm_weight: &Tensor, key_heads: usize
    ) -> GatedDeltaMixer {
        conv_state: &Tensor, state: &Tensor, state_indices: &Tensor, cu_seqlens: &Tensor, has_state: &Tensor,
        beta_scale: f64, eps: f64, state_layout: StateLayout, precision: Precision
    }

    /// Softmax attention on floats, with int8 scores.
    pub fn attention(q: &Tensor, k: &Tensor, v: &Tensor) -> Attention {
        cu_seqlens_q: &Tensor, cu_seqlens_k: &Tensor, kv_lens: &Tensor, kv_starts: &Tensor, sinks: &Tensor, causal: bool,
        softmax_scale: f64, window: usize, softcap: f64
    }

    /// Softmax attention on int8 codes, which are held as u8.
    pub fn int8_attention(
        q: &Tensor, k: &Tensor, v: &Tensor, q_scale: &Tensor, k_scale: &Tensor, v_scale: &Tensor
    ) -> Int8Attention {
        cu_seqlens_q: &Tensor, cu_seqlens_k: &Tensor, block_table: &Tensor, kv_lens: &Tensor, kv_starts: &Tensor,
        sinks: &Tensor, causal: bool, softmax_scale: f64, window: usize, softcap: f64, out_dtype: DType,
        precision: Precision
    }

    /// Floats to int8 codes, which are held as u8.
    pub fn quantize_int8(x: &Tensor) -> QuantizeInt8 { per: Per, scale: &Tensor }

    /// Quantizes k and v into a cache, in place.
    pub fn append_kv_int8(
        k: &Tensor, v: &Tensor, k_cache: &Tensor, v_cache: &Tensor, k_scale: &Tensor, v_scale: &Tensor, slots: &Tensor
    ) -> AppendKvInt8 {}

    /// MLA's low-rank projection of keys and values.
    pub fn mla_expand(hidden: &Tensor, w_down: &Tensor, w_up_k: &Tensor, w_up_v: &Tensor) -> MlaExpand {
        kv_heads: usize, precision: Precision
    }

    /// Attention on MLA's latent cache.
    pub fn mla_attention(q: &Tensor, latent: &Tensor, rank: usize, softmax_scale: f64) -> MlaAttention {
        rotated: &Tensor, block_table: &Tensor, kv_lens: &Tensor, kv_starts: &Tensor, precision: Precision
    }
}

/// The outputs of an op that has no backward pass.
macro_rules! for_inference {
    ($op:ident, $arguments:expr) => {
        attach_refusal(stringify!($op), $arguments.tensors(), launch!($op, $arguments)?)
    };
}

/// The first output and the second. An op that was given a `stand_in` for the second has none.
fn two(mut outputs: Vec<Tensor>, stand_in: Option<&Tensor>) -> (Tensor, Tensor) {
    let second = outputs.get(1).or(stand_in).expect("the op has a second output, or was given it").clone();
    (outputs.swap_remove(0), second)
}

macro_rules! with_one_output {
    ($($op:ident),*) => {$(
        impl $op {
            /// Starts the op, and returns `out`.
            pub fn run(self) -> Result<Tensor> {
                Ok(for_inference!($op, self.0)?.swap_remove(0))
            }
        }
    )*};
}

with_one_output!(GatedDeltaMixer, Attention, Int8Attention, MlaExpand, MlaAttention);

macro_rules! with_lse {
    ($($op:ident),*) => {$(
        impl $op {
            /// Starts the op, and returns `out` and `lse`.
            pub fn run_with_lse(self) -> Result<(Tensor, Tensor)> {
                let arguments = self.0.with("return_lse", true);
                Ok(two(for_inference!($op, arguments)?, None))
            }
        }
    )*};
}

with_lse!(Attention, Int8Attention, MlaAttention);

impl QuantizeInt8 {
    /// Starts the op, and returns the codes and their scale.
    pub fn run(self) -> Result<(Tensor, Tensor)> {
        Ok(two(for_inference!(QuantizeInt8, self.0)?, self.0.tensor("scale")))
    }
}

impl AppendKvInt8 {
    /// Starts the op.
    pub fn run(self) -> Result<()> {
        launch!(AppendKvInt8, self.0).map(drop)
    }
}

impl LinearAttention {
    /// Starts the op, and returns `out`.
    pub fn run(self) -> Result<Tensor> {
        Ok(self.outputs()?.swap_remove(0))
    }

    /// Starts the op, and returns `out` and the final states, or the pool that holds them.
    pub fn run_with_state(self) -> Result<(Tensor, Tensor)> {
        let call = Self(self.0.with("return_state", true));
        Ok(two(call.outputs()?, call.0.tensor("initial_state")))
    }

    fn outputs(&self) -> Result<Vec<Tensor>> {
        if self.0.tensor("state_indices").is_some() {
            return for_inference!(LinearAttention, self.0);
        }
        let saved = self.clone();
        attach(self.0.tensors(), launch!(LinearAttention, self.0)?, move |outputs| saved.gradients(&outputs))
    }

    fn gradients(&self, outputs: &Gradients<usize>) -> Result<Gradients<&'static str>> {
        let zeros = || self.0.tensor("v").expect("v is required").zeros_like();
        let mut arguments = self.0.clone().with("grad_out", &outputs.get(&0).cloned().map_or_else(zeros, Ok)?);
        if let Some(grad_state) = outputs.get(&1) {
            arguments = arguments.with("grad_state", grad_state);
        }
        let gradients = launch!(LinearAttentionBackward, arguments)?.into_iter().map(untracked);
        let names = ["q", "k", "v", "gate", "beta", "initial_state"];
        Ok(names.into_iter().filter(|name| self.0.tensor(name).is_some()).zip(gradients).collect())
    }
}
