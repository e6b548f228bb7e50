//! Checks the arguments of [`QuantizeInt8`], [`AppendKvInt8`] and [`QuantizeStep`].

use super::call::{Append, Quantize, Step};
use super::{AppendKvInt8, QuantizeInt8, QuantizeStep};
use crate::Result;
use crate::check::{Argument, CODES, FLOATS, INDICES, named};
use crate::op::Definition;

fn floats(x: Argument) -> Result<[usize; 4]> {
    let sizes @ [_, _, heads, channels] = x.of_type(FLOATS)?.sizes("[B, S, H, D]")?;
    x.within("H", heads, usize::MAX)?.within("D", channels, usize::MAX).map(|_| sizes)
}

impl Definition for QuantizeInt8<'_> {
    type Checked<'s>
        = Quantize<'s>
    where
        Self: 's;

    fn check(&self) -> Result<Quantize<'_>> {
        let sizes = floats(named("x", &self.x))?;
        self.scale.iter().try_for_each(|scale| named("scale", scale).scales_of(&sizes).map(drop))?;
        Ok(Quantize(self))
    }
}

impl Definition for AppendKvInt8<'_> {
    type Checked<'s>
        = Append<'s>
    where
        Self: 's;

    fn check(&self) -> Result<Append<'_>> {
        let sides = [
            [named("k", &self.k), named("k_cache", &self.k_cache.view), named("k_scale", &self.k_scale.view)],
            [named("v", &self.v), named("v_cache", &self.v_cache.view), named("v_scale", &self.v_scale.view)],
        ];
        const CACHE: &str = "[pages, page_size, Hk, D]";
        let [batch, tokens, heads, _] = floats(sides[0][0])?;
        let [pages, page_size, ..] = sides[0][1].sizes::<4>(CACHE)?;
        for [new, cache, scale] in sides {
            let [.., channels] = floats(new)?;
            new.shaped("[B, S, Hk, D]", &[batch, tokens, heads, channels])?;
            cache.of_type(CODES)?.shaped(CACHE, &[pages, page_size, heads, channels])?;
            scale.scales_of(&cache.view.shape)?;
        }
        let slots = named("slots", &self.slots).of_type(INDICES)?.shaped("[B, S]", &[batch, tokens])?;
        Ok(Append { sides, slots, read: self.read_tensors() })
    }
}

impl Definition for QuantizeStep<'_> {
    type Checked<'s>
        = Step<'s>
    where
        Self: 's;

    fn check(&self) -> Result<Step<'_>> {
        floats(named("q", &self.q))?;
        let append = self.append.check()?;
        if let Some(k_offset) = &self.k_offset {
            let [batch, _, heads, channels] = floats(append.sides[0][0])?;
            named("k_offset", k_offset).of_type(FLOATS)?.shaped("[B, Hk, D]", &[batch, heads, channels])?;
        }
        Ok(Step { q: &self.q, append, k_offset: self.k_offset.as_ref() })
    }
}
