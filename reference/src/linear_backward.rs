//! The gradients of gated linear attention of one head, by the adjoint of its recurrence.

use ndarray::{Array1, Array2, ArrayView1, ArrayViewMut1, Axis, Zip, s};

use crate::linear::{LinearAttention, Tokens, recall};

impl LinearAttention {
    /// The gradients of `tokens` that start from `state`, given that of their output. `grad_state` goes from the gradient of
    /// the state after them to that of `state`.
    ///
    /// It keeps a state for each token. A gate of 0 has the gradient that the finite part of its state gives.
    pub fn backward(
        &self,
        tokens: &Tokens,
        state: &Array2<f64>,
        grad_out: &Array2<f64>,
        grad_state: &mut Array2<f64>,
    ) -> Tokens {
        let mut states = vec![state.clone()];
        for token in 0..tokens.beta.len() {
            let mut state = states[token].clone();
            self.run(&tokens.only(token), &mut state);
            states.push(state);
        }

        let zeros = |x: &Array2<f64>| Array2::zeros(x.raw_dim());
        let Tokens { q, k, v, gate, beta } = tokens;
        let mut gradients =
            Tokens { q: zeros(q), k: zeros(k), v: zeros(v), gate: zeros(gate), beta: Array1::zeros(beta.len()) };
        for token in (0..beta.len()).rev() {
            let gate_of = |channel: usize| gate[[token, channel % gate.ncols()]];
            let mut before = states[token].clone();
            for (_, mut line) in before.outer_iter_mut().enumerate().filter(|&(channel, _)| gate_of(channel) == 0.0) {
                line.mapv_inplace(|x| if x.is_finite() { x } else { 0.0 });
            }
            let decays = Array1::from_shape_fn(before.nrows(), gate_of).insert_axis(Axis(1));
            let decayed = &before * &decays;
            let (query, key) = (self.normalized(q.row(token)), self.normalized(k.row(token)));
            let error = if self.delta { &v.row(token) - recall(&decayed, &key) } else { v.row(token).to_owned() };

            let grad_read = &grad_out.row(token) * self.scale;
            add_outer(grad_state, &query, &grad_read);
            let grad_written = recall(grad_state, &key);
            let grad_v = &grad_written * beta[token];
            let mut grad_key = grad_state.dot(&error) * beta[token];
            if self.delta {
                grad_key -= &decayed.dot(&grad_v);
                add_outer(grad_state, &-&key, &grad_v);
            }
            for (channel, (line, earlier)) in grad_state.outer_iter().zip(before.outer_iter()).enumerate() {
                gradients.gate[[token, channel % gate.ncols()]] += line.dot(&earlier);
            }
            *grad_state *= &decays;

            self.through_norm(q.row(token), &states[token + 1].dot(&grad_read), gradients.q.row_mut(token));
            self.through_norm(k.row(token), &grad_key, gradients.k.row_mut(token));
            gradients.v.row_mut(token).assign(&grad_v);
            gradients.beta[token] = grad_written.dot(&error);
        }
        gradients
    }

    /// Writes the gradient of `x`, given that of x once it is normalized.
    fn through_norm(&self, x: ArrayView1<f64>, gradient: &Array1<f64>, result: ArrayViewMut1<f64>) {
        let unit = self.normalized(x);
        let along = if self.normalize { unit.dot(gradient) } else { 0.0 };
        let length = self.length(x);
        Zip::from(result)
            .and(gradient)
            .and(&unit)
            .for_each(|result, gradient, unit| *result = (gradient - along * unit) / length);
    }
}

impl Tokens {
    fn only(&self, token: usize) -> Self {
        let row = |x: &Array2<f64>| x.slice(s![token..=token, ..]).to_owned();
        let beta = Array1::from_elem(1, self.beta[token]);
        Self { q: row(&self.q), k: row(&self.k), v: row(&self.v), gate: row(&self.gate), beta }
    }
}

fn add_outer(matrix: &mut Array2<f64>, column: &Array1<f64>, row: &Array1<f64>) {
    matrix.outer_iter_mut().zip(column).for_each(|(mut line, &weight)| line.scaled_add(weight, row));
}

#[test]
fn finite_differences_agree() {
    const STEP: f64 = 1e-6;
    let (len, key_dim, value_dim) = (5, 3, 2);
    let wavy = |seed: f64, shape: [usize; 2]| {
        Array2::from_shape_fn(shape, |(i, j)| (seed * (1 + 7 * i + 3 * j * j) as f64).sin())
    };
    for [delta, normalize, has_channel_gates] in (0..8).map(|bits| [1, 2, 4].map(|bit| bits & bit != 0)) {
        let op = LinearAttention { delta, normalize, scale: -0.7 };
        let mut gate = wavy(4.0, [len, if has_channel_gates { key_dim } else { 1 }]);
        gate[[2, 0]] = 0.0;
        // q, k, v, the gates, beta and the state.
        let inputs = [
            wavy(1.0, [len, key_dim]),
            wavy(2.0, [len, key_dim]),
            wavy(3.0, [len, value_dim]),
            gate,
            wavy(5.0, [len, 1]),
            wavy(6.0, [key_dim, value_dim]),
        ];
        let unpack = |[q, k, v, gate, beta, state]: [Array2<f64>; 6]| {
            (Tokens { q, k, v, gate, beta: beta.column(0).to_owned() }, state)
        };
        let (grad_out, grad_final) = (wavy(7.0, [len, value_dim]), wavy(8.0, [key_dim, value_dim]));
        let loss = |which: usize, index: (usize, usize), change: f64| {
            let mut moved = inputs.clone();
            moved[which][index] += change;
            let (tokens, mut state) = unpack(moved);
            (op.run(&tokens, &mut state) * &grad_out).sum() + (state * &grad_final).sum()
        };

        let (tokens, state) = unpack(inputs.clone());
        let mut grad_state = grad_final.clone();
        let Tokens { q, k, v, gate, beta } = op.backward(&tokens, &state, &grad_out, &mut grad_state);
        for (which, gradient) in [q, k, v, gate, beta.insert_axis(Axis(1)), grad_state].iter().enumerate() {
            for (index, &got) in gradient.indexed_iter() {
                let wanted = (loss(which, index, STEP) - loss(which, index, -STEP)) / (2.0 * STEP);
                assert!((got - wanted).abs() < 1e-7, "{op:?}: input {which} at {index:?} has {got}, not {wanted}");
            }
        }
    }
}
