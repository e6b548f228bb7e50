//! Gates in the forms that keep a slow decay accurate. Rounding a gate near 1 at every token would drift.

use core::f32::consts::{LN_2, LOG2_E};

use crate::arch::{exp2, fma, log2};

/// The lowest log2 of a gate: it resets any state, and a chunk's sum of these still has digits to spare.
pub const LOWEST_LOG2: f32 = -87.0;
/// The highest. It lets a gate that was rounded to just above 1 pass.
const HIGHEST_LOG2: f32 = 1.0 / 64.0;
/// Nearer to 1 than this, the instruction's logarithm has too few digits.
const SERIES_RADIUS: f32 = 1.0 / 32.0;

/// A factor of decay.
#[derive(Clone, Copy)]
pub struct Decay {
    pub factor: f32,
    /// `factor - 1`, with the digits that `factor` has no room for.
    pub change: f32,
}

impl Decay {
    pub const NONE: Self = Self { factor: 1.0, change: 0.0 };

    pub fn from_gate(gate: f32, is_log: bool) -> Self {
        if !is_log {
            return Self { factor: gate, change: gate - 1.0 };
        }
        let series = gate * polynomial(gate, [1.0, 1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0]);
        let factor = exp2(gate * LOG2_E);
        if gate.abs() < 0.25 {
            Self { factor: 1.0 + series, change: series }
        } else {
            Self { factor, change: factor - 1.0 }
        }
    }

    /// This decay followed by `next`.
    pub fn then(self, next: Self) -> Self {
        Self { factor: self.factor * next.factor, change: fma(self.change, next.factor, next.change) }
    }

    /// Gates far from 1 whose product is near it cancel in `change`. It may only refine `factor`.
    pub fn reconciled(self) -> Self {
        let coarse = self.factor - 1.0;
        Self { change: if (self.change - coarse).abs() < 8e-6 { self.change } else { coarse }, ..self }
    }

    /// `factor * state + added`. A small change joins what is added before it meets the state, or it would be lost.
    pub fn apply(self, state: f32, added: f32) -> f32 {
        let (kept, rest) = if self.change.abs() < 0.5 { (1.0, self.change) } else { (0.0, self.factor) };
        fma(kept, state, fma(rest, state, added))
    }

    /// The same for a state that comes with what its roundings have lost, as in Kahan's summation.
    pub fn compensated(self, [state, lost]: [f32; 2], added: f32) -> [f32; 2] {
        let (kept, rest) = if self.change.abs() < 0.5 { (state, self.change) } else { (0.0, self.factor) };
        let step = fma(rest, state, fma(self.factor, lost, added));
        let sum = kept + step;
        [sum, step - (sum - kept)]
    }
}

/// The log2 of a gate for `fast`, which turns a gate outside [0, 1] into NaN.
pub fn clamped_log2(gate: f32, is_log: bool) -> f32 {
    let change = gate - 1.0;
    let series = ln_1p_series(change);
    let log = match (is_log, change.abs() < SERIES_RADIUS) {
        (true, _) => gate * LOG2_E,
        (false, true) => series * LOG2_E,
        (false, false) => log2(gate),
    };
    if log <= HIGHEST_LOG2 { log.max(LOWEST_LOG2) } else { f32::NAN }
}

/// ln(1 + eˣ), with all its digits where it is tiny.
pub fn softplus(x: f32) -> f32 {
    let small = exp2(-LOG2_E * x.abs());
    let rest = if small < SERIES_RADIUS { ln_1p_series(small) } else { LN_2 * log2(1.0 + small) };
    x.max(0.0) + rest
}

/// ln(1 + x), for |x| below [`SERIES_RADIUS`].
fn ln_1p_series(x: f32) -> f32 {
    x * polynomial(x, [1.0, -1.0 / 2.0, 1.0 / 3.0, -1.0 / 4.0])
}

fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    (0..N - 1).rev().fold(coefficients[N - 1], |sum, power| fma(sum, x, coefficients[power]))
}
