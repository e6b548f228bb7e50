//! A block's part of q, k, v or the output, in the few words that its main loop needs.

use super::Work;
use crate::Tensor;
use crate::linear::Params;
use crate::tile::{Rows, Stash, Words};

#[derive(Clone, Copy)]
pub struct Part {
    start: u64,
    tokens: u32,
    columns: u32,
}

pub type StashedPart = Stash<Part, 4>;

impl Words<4> for Part {
    fn to_words(self) -> [u32; 4] {
        let [low, high] = self.start.to_words();
        [low, high, self.tokens, self.columns]
    }

    fn from_words([low, high, tokens, columns]: [u32; 4]) -> Self {
        Self { start: u64::from_words([low, high]), tokens, columns }
    }
}

impl Part {
    /// The part of q or k.
    pub(in crate::linear) fn of_keys(p: &Params, work: &Work, x: &Tensor<4>) -> Self {
        let job = &work.segment.job;
        Self { start: x.at(job.key_at(p, 0, 0)), tokens: job.span.len, columns: p.key_dim }
    }

    /// The part of v or the output, in a block that takes so many `columns`. A transition has no values.
    pub(in crate::linear) fn of_values(p: &Params, work: &Work, columns: u32, x: &Tensor<4>) -> Self {
        let job = &work.segment.job;
        let columns = if work.is_transition { 0 } else { (p.value_dim - work.first_column).min(columns) };
        Self { start: x.at(job.value_at(0, work.first_column)), tokens: job.span.len, columns }
    }

    /// Its rows from token `first` on.
    pub fn rows(self, tensor: &Tensor<4>, is_aligned: bool, first: u32) -> Rows {
        let matrix = Tensor { address: self.start, ..tensor.along(1) };
        Rows { matrix, rows: self.tokens as i32, columns: self.columns as i32, is_aligned }.skip_rows(first)
    }
}
