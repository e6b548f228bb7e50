//! Gated linear attention of one head, as its recurrence.

use ndarray::{Array1, Array2, ArrayView1};

/// The options.
#[derive(Clone, Copy, Debug)]
pub struct LinearAttention {
    /// Whether the rule is the delta rule.
    pub delta: bool,
    /// Whether q and k are first scaled to unit length.
    pub normalize: bool,
    /// Multiplies the output.
    pub scale: f64,
}

/// One head's inputs for some tokens in a row, or their gradients.
#[derive(Debug)]
pub struct Tokens {
    /// `[tokens, K]`.
    pub q: Array2<f64>,
    /// `[tokens, K]`.
    pub k: Array2<f64>,
    /// `[tokens, V]`.
    pub v: Array2<f64>,
    /// `[tokens, 1]`, or `[tokens, K]` for a gate a channel. They are not logarithms.
    pub gate: Array2<f64>,
    /// `[tokens]`.
    pub beta: Array1<f64>,
}

impl LinearAttention {
    /// Takes `state`, `[K, V]`, through the tokens, and returns their output, `[tokens, V]`.
    pub fn run(&self, Tokens { q, k, v, gate, beta }: &Tokens, state: &mut Array2<f64>) -> Array2<f64> {
        let mut out = Array2::zeros(v.raw_dim());
        for (token, mut out) in out.outer_iter_mut().enumerate() {
            let q = self.normalized(q.row(token));
            let k = self.normalized(k.row(token));
            let v = v.row(token);
            for (mut line, &gate) in state.outer_iter_mut().zip(gate.row(token).iter().cycle()) {
                if gate == 0.0 { line.fill(0.0) } else { line *= gate }
            }
            let written = if self.delta { &v - recall(state, &k) } else { v.to_owned() } * beta[token];
            state.outer_iter_mut().zip(&k).for_each(|(mut line, &k)| line.scaled_add(k, &written));
            out.assign(&(recall(state, &q) * self.scale));
        }
        out
    }

    /// What q or k is divided by.
    pub(crate) fn length(&self, x: ArrayView1<f64>) -> f64 {
        if self.normalize { (x.dot(&x) + 1e-6).sqrt() } else { 1.0 }
    }

    pub(crate) fn normalized(&self, x: ArrayView1<f64>) -> Array1<f64> {
        &x / self.length(x)
    }
}

/// `xᵀ state`.
pub(crate) fn recall(state: &Array2<f64>, x: &Array1<f64>) -> Array1<f64> {
    let mut sum = Array1::zeros(state.ncols());
    state.outer_iter().zip(x).for_each(|(line, &weight)| sum.scaled_add(weight, &line));
    sum
}

#[test]
fn the_delta_rule_replaces_what_the_additive_rule_adds_to() {
    use ndarray::array;
    let key = array![[1.0], [1.0]];
    let tokens =
        Tokens { q: key.clone(), k: key, v: array![[4.0], [10.0]], gate: array![[0.5], [0.5]], beta: array![1.0, 1.0] };
    let run = |delta| LinearAttention { delta, normalize: false, scale: 2.0 }.run(&tokens, &mut array![[8.0]]);
    assert_eq!(run(false), array![[16.0], [28.0]]);
    assert_eq!(run(true), array![[8.0], [20.0]]);
}
