//! Reductions and scans over the lanes of a warp.

use crate::arch::{lane_id, warp_shuffle_idx, warp_shuffle_xor};

/// Combines the values of each aligned group of 2^`levels` lanes, in every one of them.
pub fn lanes_reduce(value: f32, levels: u32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    (0..levels).fold(value, |value, level| combine(value, warp_shuffle_xor(value, 1 << level)))
}

/// The sum over each aligned group of `LANES` lanes, in every one of them.
pub fn lanes_sum<const LANES: u32>(value: f32) -> f32 {
    lanes_reduce(value, LANES.ilog2(), |a, b| a + b)
}

/// The maximum over each aligned group of `LANES` lanes, in every one of them.
pub fn lanes_max<const LANES: u32>(value: f32) -> f32 {
    lanes_reduce(value, LANES.ilog2(), f32::max)
}

/// The sum over each group of eight lanes that are `stride` apart, in every one of them. `stride` is 1, 2 or 4.
pub fn strided_sum(value: f32, stride: u32) -> f32 {
    (0..3).fold(value, |sum, level| sum + warp_shuffle_xor(sum, stride << level))
}

/// Eight sums over each aligned group of eight lanes, in seven shuffles: lane i of the group gets that of `values[i]`.
pub fn scatter_sums(values: [f32; 8]) -> f32 {
    halve_sums::<2, 1>(halve_sums::<4, 2>(halve_sums::<8, 4>(values, 4), 2), 1)[0]
}

/// Sums `N` values over pairs of lanes that differ in one `bit`. The lower lane gets the first `HALF`, and the other the rest.
pub fn halve_sums<const N: usize, const HALF: usize>(values: [f32; N], bit: u32) -> [f32; HALF] {
    const { assert!(N == 2 * HALF) };
    core::array::from_fn(|i| {
        let (lower, upper) = (values[i], values[i + HALF]);
        let (kept, sent) = if lane_id() & bit != 0 { (upper, lower) } else { (lower, upper) };
        kept + warp_shuffle_xor(sent, bit)
    })
}

/// The sum over this lane and those before it.
pub fn prefix_sum(value: f32) -> f32 {
    (0..5).fold(value, |sum, level| {
        let earlier = f32::from_bits(warp_shuffle_idx(sum.to_bits(), lane_id().wrapping_sub(1 << level)));
        if lane_id() >= 1 << level { sum + earlier } else { sum }
    })
}
