//! Packs a layer's weights as the kernels read them: depth by columns, and padded.

use ferrokern_reference::mla::Projection;
use ndarray::{Array1, Array2, Array3, ArrayRef, Axis, Dimension, s};

use super::MlaOptions;
use crate::check::FLOATS;
use crate::weights::upload;
use crate::{DType, Device, Precision, Result, Tensor};

/// A head's key columns and its value columns are each padded to this many, which TMA stores at a time.
pub const HEAD_PADDING: usize = 64;
/// Rows are padded to this many elements, which keeps them aligned.
const ROW_PADDING: usize = 8;

#[derive(Debug)]
pub struct Packed {
    /// In f32.
    pub bias: Tensor,
    pub norm: Tensor,
    /// Each copy of the matrices, and the types of the calls that read it.
    copies: Vec<(Vec<DType>, Matrices)>,
}

#[derive(Debug)]
pub struct Matrices {
    /// `[M, R + P]`. Here and in the bias, each rotated pair is two neighbours.
    pub down: Scaled,
    /// `[R, kv_heads, columns]`.
    pub up: Scaled,
}

#[derive(Debug)]
pub struct Scaled {
    pub weight: Tensor,
    /// What a product with it must be multiplied by.
    pub scale: f32,
}

impl Scaled {
    fn new<D: Dimension>(device: &Device, dtype: DType, values: &ArrayRef<f64, D>) -> Result<Self> {
        // In f16 the largest weight goes to the top of the range, so that small ones keep their digits.
        let largest = values.fold(0f64, |largest, value| largest.max(value.abs()));
        let is_scaled = dtype == DType::F16 && (1e-30..1e30).contains(&largest);
        let scale = if is_scaled { (largest / 65504.0).log2().ceil().exp2() } else { 1.0 };
        Ok(Self { weight: upload(device, dtype, &values.mapv(|value| value / scale))?, scale: scale as f32 })
    }
}

impl Packed {
    pub fn new(device: &Device, layer: &Projection, lossless: DType, options: &MlaOptions) -> Result<Self> {
        let ((width, model_dim), (heads, per_head, rank), keys) = (layer.down.dim(), layer.up.dim(), layer.key_dim);
        let mut down = Array2::zeros((model_dim, width.next_multiple_of(ROW_PADDING)));
        let (pairs, mut order) = ((width - rank) / 2, Vec::from_iter(0..width));
        if !layer.interleaved[0] {
            order.splice(rank.., (rank..rank + pairs).flat_map(|first| [first, first + pairs]));
        }
        down.slice_mut(s![.., ..width]).assign(&layer.down.select(Axis(0), &order).t());
        let [key_columns, value_columns] = [keys, per_head - keys].map(|size| size.next_multiple_of(HEAD_PADDING));
        let (mut up, by_depth) =
            (Array3::zeros((rank, heads, key_columns + value_columns)), layer.up.view().permuted_axes([2, 0, 1]));
        up.slice_mut(s![.., .., ..keys]).assign(&by_depth.slice(s![.., .., ..keys]));
        up.slice_mut(s![.., .., key_columns..key_columns + per_head - keys]).assign(&by_depth.slice(s![
            ..,
            ..,
            keys..
        ]));

        // The tensor cores need weights of the call's own type.
        let is_fast = device.properties.hopper && options.precision != Some(Precision::Exact);
        let stored_for = |dtype: DType| if is_fast && dtype != DType::F32 { dtype } else { lossless };
        let mut copies = Vec::new();
        for &stored in FLOATS {
            let is_served =
                |&dtype: &DType| stored_for(dtype) == stored && options.dtype.is_none_or(|only| only == dtype);
            let served = Vec::from_iter(FLOATS.iter().copied().filter(is_served));
            if !served.is_empty() {
                copies.push((
                    served,
                    Matrices { down: Scaled::new(device, stored, &down)?, up: Scaled::new(device, stored, &up)? },
                ));
            }
        }
        let vector = |values: &Array1<f64>| {
            let mut padded = Array1::zeros(values.len().next_multiple_of(ROW_PADDING));
            padded.slice_mut(s![..values.len()]).assign(values);
            upload(device, DType::F32, &padded)
        };
        Ok(Self { bias: vector(&layer.bias.select(Axis(0), &order))?, norm: vector(&layer.norm)?, copies })
    }

    /// The copy for calls of a type that the options allow.
    pub fn matrices(&self, dtype: DType) -> &Matrices {
        &self.copies.iter().find(|(served, _)| served.contains(&dtype)).expect("the type was checked").1
    }
}
