//! Checked calls of [`QuantizeInt8`] and [`AppendKvInt8`](super::AppendKvInt8).

use super::{Per, QuantizeInt8};
use crate::check::Argument;
use crate::op::Checked;
use crate::{DType, OutputSpec, Result, View};

/// One tensor on its way to codes.
#[derive(Clone, Copy)]
pub struct Conversion<'v> {
    pub x: &'v View<'v>,
    pub codes: &'v View<'v>,
    pub scale: &'v View<'v>,
    pub computes_scale: bool,
}

pub struct Quantize<'v>(pub &'v QuantizeInt8<'v>);

impl<'v> Quantize<'v> {
    pub fn conversion(&self, outputs: &[&'v View]) -> Conversion<'v> {
        let scale = self.0.scale.as_ref().unwrap_or_else(|| outputs[1]);
        Conversion { x: &self.0.x, codes: outputs[0], scale, computes_scale: self.0.scale.is_none() }
    }
}

impl Checked for Quantize<'_> {
    fn inputs(&self) -> Vec<Argument<'_>> {
        self.0.read_tensors()
    }

    fn outputs(&self) -> Vec<OutputSpec> {
        let shape = &self.0.x.shape;
        let scale = OutputSpec::new("scale", DType::F32, &shape[if self.0.per == Per::Head { 2..3 } else { 0..3 }]);
        [OutputSpec::new("codes", DType::I8, shape)]
            .into_iter()
            .chain(self.0.scale.is_none().then_some(scale))
            .collect()
    }
}

pub struct Append<'v> {
    /// For the keys and for the values: the new tokens, the cache and the scale.
    pub sides: [[Argument<'v>; 3]; 2],
    /// Without them, the new tokens end in each sequence's last row.
    pub slots: Option<Argument<'v>>,
    /// The tensors that are not part of the cache.
    pub read: Vec<Argument<'v>>,
}

impl Append<'_> {
    pub fn conversions(&self) -> [Conversion<'_>; 2] {
        self.sides.map(|side| {
            let [x, codes, scale] = side.map(|argument| argument.view);
            Conversion { x, codes, scale, computes_scale: scale.shape.len() > 1 }
        })
    }

    pub fn read_slots(&self) -> Result<Vec<Option<usize>>> {
        let [new, cache, _] = self.sides[0].map(|argument| &argument.view.shape);
        let last_rows = |sequence: usize| {
            (0..new[1]).map(move |token| Some(sequence * cache[1] + (cache[1] + token).checked_sub(new[1])?))
        };
        match self.slots {
            Some(slots) => slots.slots(cache[0] * cache[1]),
            None => Ok((0..new[0]).flat_map(last_rows).collect()),
        }
    }

    fn scales(&self, stored: bool) -> impl Iterator<Item = Argument<'_>> {
        self.sides.iter().map(|side| side[2]).filter(move |scale| (scale.view.shape.len() > 1) == stored)
    }
}

impl Checked for Append<'_> {
    fn inputs(&self) -> Vec<Argument<'_>> {
        self.read.iter().copied().chain(self.scales(false)).collect()
    }

    fn updated(&self) -> Vec<Argument<'_>> {
        self.sides.iter().map(|side| side[1]).chain(self.scales(true)).collect()
    }

    fn outputs(&self) -> Vec<OutputSpec> {
        Vec::new()
    }

    fn check_indices(&self) -> Result<()> {
        self.read_slots().map(drop)
    }
}
