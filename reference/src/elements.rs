//! The way of each element type to f64 and back, a line of memory at a time.

use float8::F8E4M3;
use half::{bf16, f16};

/// Elements at equal distances in memory. They need no alignment.
#[derive(Clone, Copy)]
pub struct Line {
    /// The first.
    pub start: *mut u8,
    /// Bytes between neighbours.
    pub stride: usize,
    /// How many there are.
    pub len: usize,
}

/// How one type is stored.
pub struct Codec {
    widen: unsafe fn(Line, &mut Vec<f64>),
    round: unsafe fn(Line, &[f64]),
}

impl Codec {
    /// Appends the line's elements to `values`.
    ///
    /// # Safety
    /// They must be readable.
    pub unsafe fn widen(&self, line: Line, values: &mut Vec<f64>) {
        // SAFETY: the caller's promise is the same.
        unsafe { (self.widen)(line, values) }
    }

    /// Rounds `values` into the line.
    ///
    /// # Safety
    /// Its elements must be writable.
    pub unsafe fn round(&self, line: Line, values: &[f64]) {
        // SAFETY: the caller's promise is the same.
        unsafe { (self.round)(line, values) }
    }
}

macro_rules! codecs {
    ($($name:ident: $stored:ty, $widen:expr, $round:expr;)*) => {$(
        #[doc = concat!("The elements of ", stringify!($name), ".")]
        pub static $name: Codec = Codec {
            widen: |Line { start, stride, len }, values| {
                // SAFETY: the caller vouches for the memory, and arrays of bytes need no alignment.
                let stored = |index: usize| <$stored>::from_le_bytes(unsafe { *start.add(index * stride).cast() });
                values.extend((0..len).map(stored).map($widen));
            },
            round: |Line { start, stride, len }, values| {
                for (index, &value) in values[..len].iter().enumerate() {
                    let stored: $stored = $round(value);
                    // SAFETY: as above.
                    unsafe { *start.add(index * stride).cast() = stored.to_le_bytes() };
                }
            },
        };
    )*};
}

codecs! {
    F32: f32, f64::from, |value| value as f32;
    BF16: bf16, f64::from, bf16::from_f64;
    F16: f16, f64::from, f16::from_f64;
    F8_E4M3: u8, |bits| F8E4M3::from_bits(bits).to_f64(), |value| F8E4M3::from_f64(value).to_bits();
    F8_E8M0: u8, widen_exponent, round_to_exponent;
    I8: i8, f64::from, |value| value as i8;
    U8: u8, f64::from, |value| value as u8;
    BOOL: u8, f64::from, |value| u8::from(value != 0.0);
    I16: i16, f64::from, |value| value as i16;
    I32: i32, f64::from, |value| value as i32;
    U32: u32, f64::from, |value| value as u32;
    I64: i64, |value| value as f64, |value| value as i64;
}

fn widen_exponent(bits: u8) -> f64 {
    if bits == 255 { f64::NAN } else { 2f64.powi(i32::from(bits) - 127) }
}

fn round_to_exponent(value: f64) -> u8 {
    if value >= 0.0 { (value.log2().round() + 127.0) as u8 } else { 255 }
}
