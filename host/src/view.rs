//! Borrowed tensors.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::device::Memory;
use crate::{DType, Device, Error, Result};

/// One number for each dimension. A plan makes dozens of views, which must not cost an allocation each.
pub(crate) type Dimensions = SmallVec<[usize; 6]>;

/// A tensor that an op reads: an address, a type, a shape, and strides in elements.
#[derive(Debug)]
pub struct View<'a> {
    pub(crate) memory: Memory,
    pub(crate) address: u64,
    pub(crate) dtype: DType,
    pub(crate) shape: Dimensions,
    pub(crate) strides: Dimensions,
    /// Whether only the caller's word says whose memory it is.
    pub(crate) is_foreign: bool,
    borrow: PhantomData<&'a [u8]>,
}

/// `SmallVec` clones element by element, which would be a quarter of a plan's time.
impl Clone for View<'_> {
    fn clone(&self) -> Self {
        Self { shape: SmallVec::from_slice(&self.shape), strides: SmallVec::from_slice(&self.strides), ..*self }
    }
}

/// A tensor that an op writes.
#[derive(Debug)]
pub struct ViewMut<'a> {
    pub(crate) view: View<'a>,
    /// Ops write through a shared reference, so two threads must not hold one.
    exclusive: PhantomData<Cell<()>>,
}

impl<'a> View<'a> {
    /// A tensor in memory that the caller owns.
    ///
    /// # Safety
    /// For `'a`, and until every op launched on it has finished, all its elements must be live, initialized memory of
    /// `device` that nothing else writes.
    pub unsafe fn from_raw(
        device: &Device,
        address: u64,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        Ok(Self { is_foreign: true, ..Self::new(device.memory(), address, dtype, shape, strides)? })
    }

    /// The same view, of which a launch does not ask the driver whose memory it is, since its allocator has said so.
    #[doc(hidden)]
    #[must_use]
    pub fn vouched_for(self) -> Self {
        Self { is_foreign: false, ..self }
    }

    /// A contiguous tensor in host memory, in little-endian bytes.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Result<Self> {
        let view = Self::contiguous(Memory::Host, bytes.as_ptr().expose_provenance() as u64, dtype, shape)?;
        if view.span() != bytes.len() {
            let problem = format!("{shape:?} of {dtype} takes {} bytes, but {} were given", view.span(), bytes.len());
            return Err(Error::shape("shape", problem));
        }
        Ok(view)
    }

    pub(crate) fn new(memory: Memory, address: u64, dtype: DType, shape: &[usize], strides: &[usize]) -> Result<Self> {
        if shape.len() != strides.len() {
            return Err(Error::layout("strides", format!("{strides:?} do not match the shape {shape:?}")));
        }
        // Below these bounds no later arithmetic on sizes or offsets overflows.
        let fits = |elements: Option<usize>| elements.is_some_and(|count| count <= isize::MAX as usize / 16);
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
        let reach = shape
            .iter()
            .zip(strides)
            .try_fold(0usize, |reach, (&size, &stride)| reach.checked_add(size.max(1).checked_mul(stride)?));
        if !fits(count) || !fits(reach) {
            return Err(Error::shape("shape", format!("{shape:?} with strides {strides:?} is larger than any memory")));
        }
        Ok(Self {
            memory,
            address,
            dtype,
            shape: SmallVec::from_slice(shape),
            strides: SmallVec::from_slice(strides),
            is_foreign: false,
            borrow: PhantomData,
        })
    }

    pub(crate) fn contiguous(memory: Memory, address: u64, dtype: DType, shape: &[usize]) -> Result<Self> {
        let mut strides: Dimensions = smallvec![1; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
        }
        Self::new(memory, address, dtype, shape, &strides)
    }

    /// The address of its first element, for other libraries to use.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its size along each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Bytes from its first element to the end of its last.
    pub(crate) fn span(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        (1 + self.shape.iter().zip(&self.strides).map(|(size, stride)| (size - 1) * stride).sum::<usize>())
            * self.dtype.size()
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.span() as u64)
    }

    /// Whether the two may share a byte. Slices of one tensor that interleave, as a cache's keys and values can, do not.
    pub(crate) fn may_overlap(&self, other: &View) -> bool {
        let (own, theirs) = (self.addresses(), other.addresses());
        // Modulo one of the strides, each lies within one range of bytes.
        let are_apart_modulo = |period: u64| {
            let extent = |view: &View| {
                let reach =
                    |axis| view.byte_stride(axis).map_or(0, |stride| stride % period * (view.shape[axis] - 1) as u64);
                (0..view.shape.len()).map(reach).sum::<u64>() + view.dtype.size() as u64
            };
            let distance = (theirs.start % period + period - own.start % period) % period;
            extent(self) <= distance && distance + extent(other) <= period
        };
        let mut periods = (0..self.shape.len()).filter_map(|axis| self.byte_stride(axis)).filter(|&stride| stride > 0);
        own.start.max(theirs.start) < own.end.min(theirs.end) && !periods.any(are_apart_modulo)
    }

    /// The stride of `axis` in bytes, unless it has one element at most and so does not matter.
    pub(crate) fn byte_stride(&self, axis: usize) -> Option<u64> {
        (self.shape[axis] > 1).then(|| (self.strides[axis] * self.dtype.size()) as u64)
    }

    /// Whether every line along the last dimension starts at a multiple of `bytes`.
    pub(crate) fn has_rows_aligned_to(&self, bytes: u64) -> bool {
        let strides = (0..self.shape.len() - 1).filter_map(|axis| self.byte_stride(axis));
        strides.chain([self.address]).all(|offset| offset.is_multiple_of(bytes))
    }

    /// Whether every such line is made of whole, aligned runs of `bytes`.
    pub(crate) fn has_rows_made_of(&self, bytes: u64) -> bool {
        let row_bytes = (self.shape[self.shape.len() - 1] * self.dtype.size()) as u64;
        self.has_rows_aligned_to(bytes) && row_bytes.is_multiple_of(bytes)
    }

    /// Whether every such line is made of whole, aligned runs of four elements.
    pub(crate) fn has_aligned_fours(&self) -> bool {
        self.has_rows_made_of(4 * self.dtype.size() as u64)
    }

    /// The largest power of two up to 16 for which it [has rows made of](Self::has_rows_made_of) so many bytes.
    pub(crate) fn row_alignment(&self) -> u32 {
        [16, 8, 4, 2].into_iter().find(|&bytes| self.has_rows_made_of(bytes.into())).unwrap_or(1)
    }

    /// The same tensor, with codes that are held as u8 read as signed.
    pub(crate) fn signed(&self) -> Self {
        Self { dtype: if self.dtype == DType::U8 { DType::I8 } else { self.dtype }, ..self.clone() }
    }

    pub(crate) fn narrow(&self, axis: usize, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.shape[axis]);
        let mut part = self.clone();
        part.address += (range.start * self.strides[axis] * self.dtype.size()) as u64;
        part.shape[axis] = range.len();
        part
    }

    /// The view with its last dimension rounded up to a multiple of `pitch`, for which its rows must have room.
    pub(crate) fn with_padding(&self, pitch: usize) -> Self {
        let mut padded = self.clone();
        let last = self.shape.len() - 1;
        padded.shape[last] = self.shape[last].next_multiple_of(pitch);
        padded
    }

    /// The part at `index` of the first dimension, without that dimension.
    pub(crate) fn at(&self, index: usize) -> Self {
        let mut part = self.narrow(0, index..index + 1);
        part.shape.remove(0);
        part.strides.remove(0);
        part
    }

    /// The tokens of `span`, without the batch dimension.
    pub(crate) fn of_span(&self, span: &ferrokern_reference::Span) -> Self {
        self.at(span.row).narrow(0, span.tokens.clone())
    }

    /// The view with a dimension of size 1 at `axis`.
    pub(crate) fn with_axis(&self, axis: usize) -> Self {
        self.merged(axis..axis).expect("no dimensions always merge")
    }

    /// The view with a stride of 0 along `axis`, where it has one element, so that a kernel may use any index there.
    pub(crate) fn broadcast(&self, axis: usize) -> Self {
        let mut broadcast = self.clone();
        broadcast.strides[axis] = 0;
        broadcast
    }

    /// The view with `axis` as two dimensions, the outer of `count`, which divides it.
    pub(crate) fn divided(&self, axis: usize, count: usize) -> Self {
        let mut divided = self.clone();
        let inner = self.shape[axis] / count;
        divided.shape[axis] = inner;
        divided.shape.insert(axis, count);
        divided.strides.insert(axis, inner * self.strides[axis]);
        divided
    }

    /// The view with its dimensions in the order of `axes`.
    pub(crate) fn permuted(&self, axes: &[usize]) -> Self {
        let pick = |values: &[usize]| axes.iter().map(|&axis| values[axis]).collect();
        Self { shape: pick(&self.shape), strides: pick(&self.strides), ..*self }
    }

    /// The view with `axes` as one dimension, if their strides allow it. No axes make a dimension of size 1.
    pub(crate) fn merged(&self, axes: Range<usize>) -> Option<Self> {
        let (mut size, mut stride) = (1, 1);
        for axis in axes.clone().rev().filter(|&axis| self.shape[axis] != 1) {
            if size == 1 {
                stride = self.strides[axis];
            } else if self.strides[axis] != size * stride && !self.is_empty() {
                return None;
            }
            size *= self.shape[axis];
        }
        let replace = |values: &[usize], merged: usize| {
            values[..axes.start].iter().chain([&merged]).chain(&values[axes.end..]).copied().collect()
        };
        Some(Self { shape: replace(&self.shape, size), strides: replace(&self.strides, stride), ..*self })
    }

    /// The view as kernels take it. Leading dimensions that it lacks are broadcast. So are outer ones of size 1, whose
    /// strides may be anything: rows past the end are never read, but their addresses must be aligned like the others.
    pub(crate) fn param<const RANK: usize, D: TryFrom<DType>>(&self) -> ferrokern_kernels::Tensor<RANK, D> {
        let rank = self.shape.len();
        let mut strides = [0; RANK];
        for axis in (0..rank).filter(|&axis| self.shape[axis] != 1 || axis == rank - 1) {
            strides[RANK - rank + axis] = (self.strides[axis] * self.dtype.size()) as u64;
        }
        let dtype = self.dtype.try_into().ok().expect("the checks let only floats through where a kernel reads floats");
        ferrokern_kernels::Tensor { address: self.address, strides, dtype }
    }
}

/// An optional view as kernels take it.
pub(crate) fn optional_param<const RANK: usize, D>(view: Option<&View>) -> ferrokern_kernels::Tensor<RANK, D>
where
    D: TryFrom<DType> + Copy + Default,
{
    view.map_or(ferrokern_kernels::Tensor::absent(), View::param)
}

impl<'a> ViewMut<'a> {
    /// A tensor in memory that the caller owns.
    ///
    /// # Safety
    /// For `'a`, and until every op launched on it has finished, all its elements must be live memory of `device` that
    /// nothing else reads or writes.
    pub unsafe fn from_raw(
        device: &Device,
        address: u64,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        // SAFETY: the caller promises more than a reader needs.
        unsafe { View::from_raw(device, address, dtype, shape, strides) }.map(Self::new)
    }

    /// As [`View::vouched_for`].
    #[doc(hidden)]
    #[must_use]
    pub fn vouched_for(self) -> Self {
        Self::new(self.view.vouched_for())
    }

    pub(crate) fn new(view: View<'a>) -> Self {
        Self { view, exclusive: PhantomData }
    }
}
