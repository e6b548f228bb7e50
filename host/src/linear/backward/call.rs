//! A checked call of [`LinearAttentionBackward`], and its outputs.

use super::LinearAttentionBackward;
use crate::check::Argument;
use crate::linear::{self, LinearAttention};
use crate::op::{Checked, Definition};
use crate::{OutputSpec, Result};

pub struct Call<'v> {
    pub op: &'v LinearAttentionBackward<'v>,
    /// The call whose gradients it finds.
    pub forward: LinearAttention<'v>,
}

/// The gradient of each input.
pub struct Outputs<T> {
    pub q: T,
    pub k: T,
    pub v: T,
    pub gate: T,
    pub beta: Option<T>,
    pub initial_state: Option<T>,
}

impl LinearAttentionBackward<'_> {
    pub(super) fn name_outputs<T>(&self, outputs: impl IntoIterator<Item = T>) -> Outputs<T> {
        let mut outputs = outputs.into_iter();
        let [q, k, v, gate] = [(); 4].map(|()| outputs.next().expect("the outputs were checked"));
        Outputs { q, k, v, gate, beta: self.beta.as_ref().and_then(|_| outputs.next()), initial_state: outputs.next() }
    }
}

impl Call<'_> {
    pub fn forward(&self) -> Result<linear::Call<'_>> {
        self.forward.check()
    }
}

impl Checked for Call<'_> {
    fn inputs(&self) -> Vec<Argument<'_>> {
        self.op.read_tensors()
    }

    fn outputs(&self) -> Vec<OutputSpec> {
        let op = self.op;
        let inputs = [
            ("grad_q", Some(&op.q)),
            ("grad_k", Some(&op.k)),
            ("grad_v", Some(&op.v)),
            ("grad_gate", Some(&op.gate)),
            ("grad_beta", op.beta.as_ref()),
            ("grad_initial_state", op.initial_state.as_ref()),
        ];
        inputs
            .into_iter()
            .filter_map(|(name, input)| Some(OutputSpec::new(name, input?.dtype, &input?.shape)))
            .collect()
    }

    fn check_indices(&self) -> Result<()> {
        self.forward()?.check_indices()
    }
}
