//! The steps between the products with the state.
//!
//! Everything here is transposed, with value channels for rows. The state, W and the output are then left operands in
//! registers, and no product has to go through shared memory on its way to the next.

use super::factors::TokenFactors;
use crate::arch::{Half, fma, inverse_power_of_two};
use crate::tile::{Acc, Columns, Frag, Tile};

/// In f16, the size to which V − γ K S is scaled. W, which sums 64 of those with weights up to a few, then still fits.
const ERROR_SIZE: f32 = 128.0;

/// What a thread's two rows of a tile must be multiplied by. Only f16 needs units other than 1.
pub type Units = [f32; 2];

/// V − γ K S, from the product `recalled` = K S. The warp's values start at `column` of `v`.
pub fn prediction_errors<T: Half, const V: usize>(
    (recalled, state_units): (Acc<64>, Units),
    (v, column): (&Tile<T, 64, V>, u32),
    has_values: bool,
    factors: &TokenFactors,
) -> (Frag<T, 64>, Units) {
    let errors = Acc::<64>::from_parts(|part| {
        let values = v.read_transposed::<16>(16 * part as u32, column);
        let values = if has_values { values } else { Acc::zero().narrow() }.widen();
        let k_decay = Columns::<16>::read(&factors.k_decay, 16 * part as u32);
        recalled.part(part).map(|x, at| fma(x * state_units[at.half()], k_decay[at], values[at]))
    });
    errors.narrow_scaled(ERROR_SIZE)
}

/// γ Q S, from the product `read` = Q S, as the sums to which (D ∘ Q Kᵀ) W is added.
pub fn start_output<T: Half>(
    (read, read_units): (Acc<64>, Units),
    written_units: Units,
    factors: &TokenFactors,
) -> Acc<64> {
    // In f16 the sum runs in the units of its second term. Those of the scores are already out of `q_decay`.
    let ratios = [0, 1].map(|half| read_units[half] * inverse_power_of_two(written_units[half]));
    read.map_with(&factors.q_decay, 0, |x, decay, at| if T::IS_F16 { x * ratios[at.half()] } else { x } * decay)
}

/// The output, from those sums once they are complete.
pub fn finish_output<T: Half>(sums: Acc<64>, written_units: Units, factors: &TokenFactors) -> Acc<64> {
    if !T::IS_F16 {
        return sums;
    }
    sums.map_with(&factors.score_units, 0, |x, unit, at| x * written_units[at.half()] * unit)
}

/// D[last, ·] W, which Kᵀ multiplies into the state.
pub fn state_update<T: Half>((written, units): (Acc<64>, Units), factors: &TokenFactors) -> (Frag<T, 64>, Units) {
    written.map_with(&factors.carry, 0, |x, carry, at| x * units[at.half()] * carry).narrow_scaled(1.0)
}

/// The state in the `units` of its update, so that the two can share an accumulator.
pub fn in_units<T: Half, const K: usize>(state: Acc<K>, units: Units) -> Acc<K> {
    let per_unit = if T::IS_F16 { units.map(inverse_power_of_two) } else { [1.0; 2] };
    state.map(|x, at| x * per_unit[at.half()])
}
