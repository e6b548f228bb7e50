//! Each op in plain f64, short enough to check by eye. It knows nothing of GPUs.
//!
//! Each function takes a block of a call, such as some tokens of one head, and runs on the caller's thread.
//! Arguments are taken as checked: shapes that disagree, and indices out of range, panic.

pub mod attention;
pub mod elements;
pub mod linear;
mod linear_backward;
pub mod mixer;
pub mod mla;
pub mod quantize;
pub mod triangle;

use std::ops::Range;

/// Where a sequence lies in a tensor of `[B, S, ...]`.
#[derive(Clone, Debug)]
pub struct Span {
    /// Its index along B.
    pub row: usize,
    /// Its tokens along S.
    pub tokens: Range<usize>,
}
