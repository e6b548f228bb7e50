//! The checks that all ops make of their tensors. Each error names the argument.

use std::collections::HashSet;

use smallvec::SmallVec;

use crate::device::Memory;
use crate::{DType, Error, Result, View};

pub const FLOATS: &[DType] = &[DType::F32, DType::BF16, DType::F16];
pub const CODES: &[DType] = &[DType::I8, DType::U8];
pub const INDICES: &[DType] = &[DType::I32, DType::U32, DType::I64];

/// The most elements along one dimension. Kernels count in 32 bits, and may count a tile past the end.
pub const MAX_SIZE: usize = (1 << 31) - (1 << 16);
/// The most channels in a head of linear or int8 attention.
pub const MAX_HEAD_DIM: usize = 256;

/// A tensor with the name that the user knows it by.
#[derive(Clone, Copy)]
pub struct Argument<'v> {
    pub name: &'v str,
    pub view: &'v View<'v>,
}

/// Names a tensor.
pub fn named<'v>(name: &'v str, view: &'v View<'v>) -> Argument<'v> {
    Argument { name, view }
}

/// The arguments that were given, of these optional ones.
pub fn given<'v, const N: usize>(arguments: [(&'v str, Option<&'v View<'v>>); N]) -> Vec<Argument<'v>> {
    arguments.into_iter().filter_map(|(name, view)| Some(named(name, view?))).collect()
}

impl Argument<'_> {
    pub fn of_type(self, allowed: &[DType]) -> Result<Self> {
        if allowed.contains(&self.view.dtype) {
            return Ok(self);
        }
        let allowed: Vec<_> = allowed.iter().map(DType::to_string).collect();
        Err(Error::dtype(self.name, format!("is {}, but must be {}", self.view.dtype, allowed.join(" or "))))
    }

    /// Checks that it has the type of `model`, which the error names too.
    pub fn typed_like(self, model: Argument) -> Result<Self> {
        let (own, wanted) = (self.view.dtype, model.view.dtype);
        let problem = || format!("is {own}, but must have the type of {}, {wanted}", model.name);
        if own == wanted { Ok(self) } else { Err(Error::dtype(self.name, problem())) }
    }

    /// Its sizes. `layout` names them, as in `[B, S, H]`.
    pub fn sizes<const RANK: usize>(self, layout: &str) -> Result<[usize; RANK]> {
        self.view.shape[..].try_into().map_err(|_| self.misshapen(layout))
    }

    pub fn shaped(self, layout: &str, wanted: &[usize]) -> Result<Self> {
        if self.view.shape() == wanted { Ok(self) } else { Err(self.misshapen(&format!("{layout} = {wanted:?}"))) }
    }

    pub fn misshapen(self, wanted: &str) -> Error {
        Error::shape(self.name, format!("has shape {:?}, but must be {wanted}", self.view.shape))
    }

    /// Checks that its `dimension` has a `size` from 1 to `limit`.
    pub fn within(self, dimension: &str, size: usize, limit: usize) -> Result<Self> {
        match size {
            0 => Err(Error::shape(self.name, format!("has {dimension} = 0, which must be at least 1"))),
            _ if size > limit => {
                Err(Error::Limit { argument: self.name.into(), dimension: dimension.into(), size, limit })
            }
            _ => Ok(self),
        }
    }

    /// Checks that its `kv_heads` divide the `heads`, and returns the size of a group.
    pub fn group(self, kv_heads: usize, heads: usize) -> Result<usize> {
        self.within("Hk", kv_heads, usize::MAX)?;
        let problem = || format!("has Hk = {kv_heads} heads, which must divide H = {heads}");
        if heads.is_multiple_of(kv_heads) { Ok(heads / kv_heads) } else { Err(Error::shape(self.name, problem())) }
    }

    /// Reads and checks its entries, which name distinct slots of a pool of `size`. A negative one is padding.
    pub fn slots(self, size: usize) -> Result<Vec<Option<usize>>> {
        self.view.indices()?.into_iter().map(self.slot_checker(size)).collect()
    }

    /// What makes those checks of one entry after another.
    pub fn slot_checker(self, size: usize) -> impl FnMut(i64) -> Result<Option<usize>> {
        let mut seen = HashSet::new();
        move |index| match usize::try_from(index) {
            Ok(slot) if slot >= size => {
                Err(Error::value(self.name, format!("names slot {slot}, outside the pool of {size}")))
            }
            Ok(slot) if !seen.insert(slot) => Err(Error::value(self.name, format!("names slot {slot} twice"))),
            slot => Ok(slot.ok()),
        }
    }

    /// Checks that it holds the scales of `codes`: one a head, or one a token and head.
    pub fn scales_of(self, codes: &[usize]) -> Result<Self> {
        let per_head = &codes[2..3];
        let per_token = &codes[..3];
        if self.of_type(FLOATS)?.view.shape() != per_head && self.view.shape() != per_token {
            return Err(self.misshapen(&format!("{per_head:?}, per head, or {per_token:?}, per token and head")));
        }
        Ok(self)
    }

    /// Checks what every kernel assumes of a tensor's place in memory.
    pub fn check_placement(self, memory: Memory) -> Result<()> {
        let View { shape, strides, dtype, address, .. } = self.view;
        self.within("a size", shape.iter().fold(1, |largest, &size| size.max(largest)), MAX_SIZE)?;
        let problem = if self.view.memory != memory {
            format!("is in {}, but the op runs in {memory}", self.view.memory)
        } else if self.view.is_empty() {
            return Ok(());
        } else if shape.last().zip(strides.last()).is_some_and(|(&size, &stride)| size > 1 && stride != 1) {
            format!("has strides {strides:?}, but the last must be 1")
        } else if *address == 0 || !address.is_multiple_of(dtype.size() as u64) {
            format!("has the address {address:#x}, which cannot hold {dtype}")
        } else {
            return Ok(());
        };
        Err(Error::layout(self.name, problem))
    }

    /// Checks that writing it changes neither another of its own elements nor any of `others`.
    pub fn check_exclusive<'o>(self, others: impl IntoIterator<Item = Argument<'o>>) -> Result<()> {
        if self.view.is_empty() {
            return Ok(());
        }
        let mut axes: SmallVec<[_; 6]> =
            self.view.strides.iter().zip(&self.view.shape).filter(|(_, size)| **size > 1).collect();
        axes.sort();
        if axes
            .iter()
            .try_fold(1, |reach, &(&stride, &size)| (stride >= reach).then(|| reach + stride * (size - 1)))
            .is_none()
        {
            return Err(Error::layout(
                self.name,
                format!("is written, but its strides {:?} overlap", self.view.strides),
            ));
        }
        match others.into_iter().find(|other| self.view.may_overlap(other.view)) {
            Some(other) => Err(Error::layout(self.name, format!("is written, but overlaps {}", other.name))),
            None => Ok(()),
        }
    }
}

/// Refuses a factor that the kernels' f32 cannot hold.
pub fn check_factor(name: &str, factor: f64) -> Result<()> {
    let problem = || format!("is {factor:e}, but must be finite in f32");
    if (factor as f32).is_finite() { Ok(()) } else { Err(Error::value(name, problem())) }
}
