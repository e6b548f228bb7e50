//! Checks the arguments of [`QuantizeInt8`] and [`AppendKvInt8`].

use super::call::{Append, Quantize};
use super::{AppendKvInt8, QuantizeInt8};
use crate::check::{Argument, CODES, FLOATS, INDICES, named};
use crate::op::Definition;
use crate::{Result, View, ViewMut};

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
        let caches = [&self.k_cache, &self.v_cache, &self.k_scale, &self.v_scale];
        Append::checked([&self.k, &self.v], caches, Some(&self.slots), self.read_tensors())
    }
}

impl<'v> Append<'v> {
    /// `caches` are those of k and of v, and then their scales.
    pub fn checked(
        [k, v]: [&'v View; 2],
        caches: [&'v ViewMut; 4],
        slots: Option<&'v View>,
        read: Vec<Argument<'v>>,
    ) -> Result<Self> {
        let [k_cache, v_cache, k_scale, v_scale] = caches.map(|cache| &cache.view);
        let sides = [
            [named("k", k), named("k_cache", k_cache), named("k_scale", k_scale)],
            [named("v", v), named("v_cache", v_cache), named("v_scale", v_scale)],
        ];
        const CACHE: &str = "[pages, page_size, Hk, D]";
        let [batch, tokens, heads, _] = floats(sides[0][0])?;
        let [pages, page_size, ..] = sides[0][1].sizes::<4>(CACHE)?;
        let pages = if slots.is_some() { pages } else { batch };
        for [new, cache, scale] in sides {
            let [.., channels] = floats(new)?;
            new.shaped("[B, S, Hk, D]", &[batch, tokens, heads, channels])?;
            cache.of_type(CODES)?.shaped(CACHE, &[pages, page_size, heads, channels])?;
            scale.scales_of(&cache.view.shape)?;
        }
        let slots = slots.map(|slots| named("slots", slots).of_type(INDICES)?.shaped("[B, S]", &[batch, tokens]));
        Ok(Self { sides, slots: slots.transpose()?, read })
    }
}
