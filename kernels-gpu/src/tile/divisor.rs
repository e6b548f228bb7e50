//! Division by a number that the host knows, as a multiplication and a shift. The method is Granlund and Montgomery's.
//!
//! A GPU has no instruction that divides integers, and its stand-in takes some hundred clocks.

/// A divisor from 1 up, for numerators below 2³¹.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Divisor {
    value: u32,
    multiplier: u32,
    shift: u32,
}

impl Divisor {
    /// 0 counts as 1, and what exceeds every numerator as 2³¹.
    pub fn new(value: usize) -> Self {
        let value = value.clamp(1, 1 << 31) as u32;
        let shift = value.next_power_of_two().ilog2();
        Self { value, multiplier: ((1 << (31 + shift)) / u64::from(value) + 1) as u32, shift }
    }

    /// What it divides by.
    pub fn get(self) -> u32 {
        self.value
    }

    /// The quotient and the remainder.
    pub fn divide(self, numerator: u32) -> (u32, u32) {
        let quotient = ((u64::from(2 * numerator) * u64::from(self.multiplier)) >> 32) as u32 >> self.shift;
        (quotient, numerator - quotient * self.value)
    }
}

#[test]
fn it_agrees_with_division() {
    let around_powers =
        || (0..=31).flat_map(|power| [1u32 << power, 3 << power >> 2]).flat_map(|x| [x.max(1) - 1, x, x + 1]);
    for divisor in around_powers().chain(1..300).filter(|&divisor| divisor > 0) {
        let last_multiple = i32::MAX as u32 / divisor * divisor;
        for numerator in around_powers().chain([last_multiple, last_multiple.max(1) - 1]).filter(|&x| x < 1 << 31) {
            assert_eq!(Divisor::new(divisor as usize).divide(numerator), (numerator / divisor, numerator % divisor));
        }
    }
}
