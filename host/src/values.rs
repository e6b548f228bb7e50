//! A view's elements as f64 on the host: for the `cpu` back end, for checking indices, and for packing weights.

use ferrokern_reference::elements::{self, Codec, Line};
use ndarray::{Array, ArrayView, ArrayViewD, Dimension};

use crate::backend::cpu::{BYTES_PER_INDEX, check_room, reserve};
use crate::device::Memory;
use crate::{DType, Error, Result, View};

impl View<'_> {
    pub(crate) fn pointer<T>(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    /// Calls `visit` with each line along the last dimension, in row-major order. The elements lie from `start` on.
    fn for_each_line(&self, axis: usize, start: *mut u8, visit: &mut dyn FnMut(Line)) {
        let len = self.shape.get(axis).copied().unwrap_or(1);
        let stride = self.strides.get(axis).map_or(0, |stride| stride * self.dtype.size());
        if axis + 1 >= self.shape.len() {
            return visit(Line { start, stride, len });
        }
        (0..len).for_each(|index| self.for_each_line(axis + 1, start.wrapping_add(index * stride), visit));
    }

    fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Its elements, from whichever device holds them. Reading a GPU waits for it. `D` must be the view's rank.
    pub(crate) fn values<D: Dimension>(&self) -> Result<Array<f64, D>> {
        let values = Array::from_shape_vec(&*self.shape, self.flat_values()?).expect("one value an element");
        Ok(values.into_dimensionality().expect("the rank was checked"))
    }

    /// The same in row-major order.
    pub(crate) fn flat_values(&self) -> Result<Vec<f64>> {
        match self.memory {
            _ if self.is_empty() => Ok(Vec::new()),
            _ if self.address == 0 => Err(Error::layout("tensor", "has a null address, and so no memory")),
            // SAFETY: whoever made the view vouches for its elements.
            Memory::Host => unsafe { self.widen(self.pointer()) },
            // SAFETY: the copy spans all the elements.
            Memory::Gpu(gpu) => unsafe { self.widen(gpu.download(self)?.as_ptr()) },
        }
    }

    /// The elements of an index tensor, in row-major order. A u32 from 2³¹ up is negative.
    pub(crate) fn indices(&self) -> Result<Vec<i64>> {
        let index =
            |value: f64| if self.dtype == DType::U32 { (value as u32).cast_signed().into() } else { value as i64 };
        check_room(self.len().saturating_mul(BYTES_PER_INDEX))?;
        Ok(self.flat_values()?.into_iter().map(index).collect())
    }

    /// # Safety
    /// The view's elements must lie in host memory from `start` on.
    unsafe fn widen(&self, start: *const u8) -> Result<Vec<f64>> {
        let mut values = reserve(self.len())?;
        let codec = codec(self.dtype);
        // SAFETY: the caller vouches for the memory.
        self.for_each_line(0, start.cast_mut(), &mut |line| unsafe { codec.widen(line, &mut values) });
        Ok(values)
    }

    /// Rounds `values` into the view. They have its shape, or broadcast to it.
    ///
    /// # Safety
    /// The view must be in host memory that the caller may write, and no two of its elements may overlap.
    pub(crate) unsafe fn assign<D: Dimension>(&self, values: ArrayView<f64, D>) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.assign_any_rank(values.into_dyn()) }
    }

    /// # Safety
    /// As for [`assign`](Self::assign).
    unsafe fn assign_any_rank(&self, values: ArrayViewD<f64>) {
        if self.is_empty() {
            return;
        }
        let values = values.broadcast(&self.shape[..]).expect("the values broadcast to the view");
        let mut rows = values.rows().into_iter();
        let codec = codec(self.dtype);
        self.for_each_line(0, self.pointer(), &mut |line| {
            let row = rows.next().expect("one row a line");
            // SAFETY: the caller vouches for the memory.
            unsafe { codec.round(line, row.as_standard_layout().as_slice().expect("the layout is standard")) };
        });
    }
}

fn codec(dtype: DType) -> &'static Codec {
    match dtype {
        DType::F32 => &elements::F32,
        DType::BF16 => &elements::BF16,
        DType::F16 => &elements::F16,
        DType::F8E4M3 => &elements::F8_E4M3,
        DType::F8E8M0 => &elements::F8_E8M0,
        DType::I8 => &elements::I8,
        DType::U8 => &elements::U8,
        DType::Bool => &elements::BOOL,
        DType::I16 => &elements::I16,
        DType::I32 => &elements::I32,
        DType::U32 => &elements::U32,
        DType::I64 => &elements::I64,
        other => unreachable!("{other} has no conversion"),
    }
}
