//! A producer's loads of one step, straight into its registers. A thread has two tokens, and four of every 16 channels.

use core::array::from_fn;

use super::decayed::Values;
use super::{ChannelGatesParams, STEP};
use crate::arch::{lane_id, prefetch_l2};
use crate::linear::Job;
use crate::linear::gate::clamped_log2;
use crate::tensor::{Fetched, Fours};
use crate::tile::Place;
use crate::{FloatType, Tensor};

/// Whether the inputs are as KDA models pass them. A function that takes `USUAL` for that then needs no branch.
pub fn are_usual(params: &ChannelGatesParams) -> bool {
    let p = &params.chunked.op;
    params.has_aligned_fours & p.log_gates & (p.k.dtype == FloatType::BF16) & (p.gate.dtype == FloatType::F32)
}

/// The thread's first channel among every 16.
pub fn own_channel() -> u32 {
    lane_id() % 4 * 4
}

pub struct Inputs<'a> {
    params: &'a ChannelGatesParams,
    /// Where the thread's first token's channels start in q, k and the gates.
    starts: [u64; 3],
    /// The tokens of the segment from that one on.
    remaining: i32,
    betas: Fetched<2>,
}

impl<'a> Inputs<'a> {
    pub(in crate::linear) fn new(params: &'a ChannelGatesParams, job: &Job, step: u32) -> Self {
        let p = &params.chunked.op;
        let token = step * STEP + Place::rows()[0];
        let remaining = job.span.len as i32 - token as i32;
        let at = job.key_at(p, token, own_channel());
        let starts = [p.q.at(at), p.k.at(at), job.channel_gate(p, token, own_channel())];
        let beta =
            |further: u32| (p.beta.at(job.gate_at(token + further)), (further as i32) < remaining && p.beta.is_given());
        Self { params, starts, remaining, betas: p.beta.fetch(|half| beta(8 * half as u32)) }
    }

    fn exists(&self, half: usize) -> bool {
        8 * (half as i32) < self.remaining
    }

    /// The rows of q, k and the gates, from the thread's first token on, each with whether the launch needs it.
    fn rows<const USUAL: bool>(&self) -> [(Tensor<1>, bool); 3] {
        let p = &self.params.chunked.op;
        // q and k have one type. Saying so lets their branches merge.
        let [keys, gates] = if USUAL { [FloatType::BF16, FloatType::F32] } else { [p.k.dtype, p.gate.dtype] };
        let rows = |which: usize, x: Tensor<1>, dtype| Tensor { address: self.starts[which], dtype, ..x };
        [
            (rows(0, p.q.along(1), keys), self.params.has_output),
            (rows(1, p.k.along(1), keys), true),
            (rows(2, p.gate.along(1), gates), true),
        ]
    }

    /// Starts reading the 16 channels from `first` on, of those three. Without `QUERIES`, q is zero.
    pub fn fetch<const USUAL: bool, const QUERIES: bool>(&self, first: u32) -> [Fours<2>; 3] {
        let count = self.params.chunked.op.key_dim as i32 - (first + own_channel()) as i32;
        let [q, k, gates] = self.rows::<USUAL>();
        let fetch = |(rows, is_needed): (Tensor<1>, bool)| {
            rows.fetch_fours(USUAL || self.params.has_aligned_fours, |half| {
                let address = rows.at([8 * half as u32]) + u64::from(first) * rows.dtype.size() as u64;
                (address, if self.exists(half) & is_needed { count } else { 0 })
            })
        };
        [if QUERIES { fetch(q) } else { Fours::zeros() }, fetch(k), fetch(gates)]
    }

    /// Starts bringing the rows of the step that lies so many tokens `further` into L2.
    pub fn prefetch<const USUAL: bool, const K: usize>(&self, further: u32) {
        let tensors = self.rows::<USUAL>();
        for which in 0..3 {
            let (rows, is_needed) = tensors[which];
            let size = rows.dtype.size() as u32;
            let bytes = if is_needed { self.params.chunked.op.key_dim * size } else { 0 };
            // The four lanes of a token take a line each, twice if the row may be that long.
            for access in 0..if K > 128 { 4 } else { 2 } {
                let row = further + access % 2 * 8;
                let offset = 128 * (access / 2 * 4 + lane_id() % 4);
                let address = rows.at([row]) + u64::from(offset) - u64::from(own_channel() * size);
                prefetch_l2(address, offset < bytes && (row as i32) < self.remaining);
            }
        }
    }

    /// The log2 of the `gates`. Tokens past the end decay nothing.
    pub fn logs<const USUAL: bool>(&self, gates: Values) -> Values {
        let logs = gates.map(|gates| gates.map(|gate| clamped_log2(gate, USUAL || self.params.chunked.op.log_gates)));
        // A missing token's gates were read as 0, which is already their logarithm.
        from_fn(|half| if USUAL || self.exists(half) { logs[half] } else { [0.0; 4] })
    }

    /// Tokens past the end add nothing.
    pub fn betas(&self) -> [f32; 2] {
        let is_given = self.params.chunked.op.beta.is_given();
        [0, 1].map(|half| if is_given { self.betas.get(half) } else { self.exists(half).into() })
    }
}
