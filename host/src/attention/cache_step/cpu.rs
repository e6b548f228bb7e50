//! A [`CacheStep`](super::CacheStep) on the reference.

use ndarray::{Array2, Ix2};

use super::Step;
use crate::attention::cpu;
use crate::quantize::{self, Conversion};
use crate::{DType, Device, Result, Tensor, View};

/// # Safety
/// All that it writes must be checked and in host memory, and the indices checked.
pub unsafe fn compute(step: &Step, outputs: &[&View]) -> Result<()> {
    let op = step.op;
    // SAFETY: the caller vouches for the step's tensors, and the two made here are written before they are read.
    unsafe {
        if let Some(offset) = step.k_offset().filter(|_| op.is_first) {
            write_mean_keys(step, offset)?;
        }
        quantize::cpu::append(step.append.conversions(), step.k_offset(), &step.append.read_slots()?)?;
        if op.is_first {
            return cpu::compute(&step.attention, outputs);
        }
        let mut codes = Tensor::empty(&Device::cpu(), DType::I8, &op.q.shape)?;
        let mut scale = Tensor::empty(&Device::cpu(), DType::F32, &op.q.shape[..3])?;
        let (codes, scale) = (&codes.view_mut().view, &scale.view_mut().view);
        quantize::cpu::quantize(Conversion { x: &op.q, codes, scale, computes_scale: true })?;
        cpu::compute(&step.on_codes(codes, scale), outputs)
    }
}

/// The mean of each sequence's keys that nothing hides.
///
/// # Safety
/// `means` must be checked and in host memory.
unsafe fn write_mean_keys(step: &Step, means: &View) -> Result<()> {
    let k = &step.op.k;
    for (sequence, runs) in step.attention.key_runs()?.iter().enumerate() {
        let mut mean = Array2::zeros((k.shape[2], k.shape[3]));
        let tokens = runs.iter().flat_map(|run| run.tokens.clone());
        let weight = (tokens.clone().count() as f64).recip();
        for token in tokens {
            mean.scaled_add(weight, &k.at(sequence).at(token).values::<Ix2>()?);
        }
        // SAFETY: the caller vouches for it.
        unsafe { means.at(sequence).assign(mean.view()) };
    }
    Ok(())
}
