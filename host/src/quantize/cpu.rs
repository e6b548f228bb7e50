//! The ops that quantize, on the reference.

use ferrokern_reference::quantize;
use ndarray::{ArrayD, Axis, Ix2, aview0};

use super::call::Conversion;
use crate::backend::cpu::{check_room, in_parallel, token_blocks};
use crate::{Result, View};

/// The values that a job holds at one time, unless one token has more.
const BLOCK_VALUES: usize = 1 << 16;
/// The f64 values that converting one value may take: itself, and a scale twice.
const SCRATCH_PER_VALUE: usize = 3;

/// # Safety
/// What it writes must be checked and in host memory.
pub unsafe fn quantize(Conversion { x, codes, scale, computes_scale }: Conversion) -> Result<()> {
    let is_per_token = scale.shape.len() == 3;
    if computes_scale && !is_per_token {
        // SAFETY: the caller vouches for it.
        unsafe { write_head_scales(x, scale) }?;
    }
    let token_values = (x.shape[2] * x.shape[3]).max(1);
    let tokens = BLOCK_VALUES.div_ceil(token_values);
    in_parallel(token_blocks(&x.shape, tokens), SCRATCH_PER_VALUE * tokens * token_values, |span| {
        let scale = if is_per_token { scale.of_span(&span) } else { scale.clone() };
        // SAFETY: what this writes are parts of the outputs that no other job has.
        unsafe { convert(x.of_span(&span).values()?, &scale, computes_scale && is_per_token, &codes.of_span(&span)) }
    })
}

/// # Safety
/// The same, and the slots must lie in the cache.
pub unsafe fn append([k, v]: [Conversion; 2], k_offset: Option<&View>, slots: &[Option<usize>]) -> Result<()> {
    // SAFETY: the caller's promise is the same.
    unsafe { append_one(k, k_offset, slots).and_then(|()| append_one(v, None, slots)) }
}

/// # Safety
/// As for [`append`].
unsafe fn append_one(
    Conversion { x, codes, scale, computes_scale }: Conversion,
    offset: Option<&View>,
    slots: &[Option<usize>],
) -> Result<()> {
    check_room(SCRATCH_PER_VALUE * x.shape[2] * x.shape[3] * size_of::<f64>())?;
    let tokens = x.shape[1];
    let page_size = codes.shape[1];
    for (token, &slot) in slots.iter().enumerate() {
        let Some(slot) = slot else { continue };
        let (page, row) = (slot / page_size, slot % page_size);
        let scale = if computes_scale { scale.at(page).at(row) } else { scale.clone() };
        let mut values = x.at(token / tokens).at(token % tokens).values()?;
        if let Some(offset) = offset {
            values = quantize::centred(values, offset.at(token / tokens).values()?);
        }
        // SAFETY: these are parts of what the caller vouches for.
        unsafe { convert(values, &scale, computes_scale, &codes.at(page).at(row)) }?;
    }
    Ok(())
}

/// # Safety
/// `scale`, `[H]`, must be checked and in host memory.
unsafe fn write_head_scales(x: &View, scale: &View) -> Result<()> {
    let tokens = BLOCK_VALUES.div_ceil(x.shape[3].max(1));
    in_parallel(0..x.shape[2], tokens * x.shape[3], |head| {
        let mut amax = 0.0;
        for span in token_blocks(&x.shape, tokens) {
            amax = quantize::amax(amax, x.of_span(&span).permuted(&[1, 0, 2]).at(head).values::<Ix2>()?.view());
        }
        // SAFETY: it is a part of `scale` that no other job has.
        unsafe { scale.at(head).assign(aview0(&quantize::scale(amax))) };
        Ok(())
    })
}

/// Writes the codes of `x`, `[..., H, D]`. If it `computes_scale`, it first writes one for each line of D.
///
/// # Safety
/// What it writes must be host memory that nothing else touches.
unsafe fn convert(x: ArrayD<f64>, scale: &View, computes_scale: bool, codes: &View) -> Result<()> {
    if computes_scale {
        let scales = x.map_axis(Axis(x.ndim() - 1), |line| quantize::scale(quantize::amax(0.0, line)));
        // SAFETY: the caller vouches for it.
        unsafe { scale.assign(scales.view()) };
    }
    // The scales are read back, as their type may have rounded them.
    let values = quantize::codes(x, scale.values()?);
    // SAFETY: the caller vouches for them.
    unsafe { codes.signed().assign(values.view()) };
    Ok(())
}
