//! Packs a layer's weights as the other kernels read them, with each norm's weight and bias folded in.
//!
//! A warp takes one row of one linear layer. It is quick enough to run at every call, for weights that may change.

use core::array::from_fn;

use super::epilogue::chunked_channel;
use crate::arch::{block_idx, fma, inverse_power_of_two, kernel, lane_id, recip, rsqrt, store_global, thread_idx};
use crate::tile::lanes_sum;
use crate::{Block, Tensor};

/// The linear layers of one update.
pub const PACK_LAYERS: usize = 6;
/// Rows that a block takes.
pub const PACK_ROWS: u32 = 4;
/// A packed layer is addressed in squares of this many rows and columns.
pub const PACK_SQUARE: u32 = 64;

/// Columns that a lane has in flight.
const IN_FLIGHT: usize = 4;
/// A scaled row's product stays below twice this, and so within f16 under a mask below 2.
const SCALED_PRODUCT: f32 = 8192.0;

/// How a layer's rows are brought into the range of f16.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum RowScaling {
    /// They stay as they are.
    None,
    /// Each row's weights are scaled. The bias is added once that is undone.
    Weights,
    /// The bias is scaled along with them, so that the result fits f16 too.
    WeightsAndBias,
}

/// One linear layer to pack.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct PackLayer {
    /// `[rows, columns]`, in any float type.
    pub weight: Tensor<2>,
    /// `[rows]`, if given.
    pub bias: Tensor<1>,
    /// `[columns]`, if a norm comes before the layer.
    pub norm_weight: Tensor<1>,
    /// `[columns]`, if that norm has a bias.
    pub norm_bias: Tensor<1>,
    /// Where the weight goes: by square down, square across, row of the square, and column of the square.
    pub packed_weight: Tensor<4>,
    /// Where the bias goes, in f32: by square down, and row of the square.
    pub packed_bias: Tensor<2>,
    /// Where the factor that undoes each row's scaling goes, laid out as the bias.
    pub units: Tensor<2>,
    /// Where the sum of each packed row goes, laid out as the bias.
    pub sums: Tensor<2>,
    /// Output channels.
    pub rows: u32,
    /// Input channels.
    pub columns: u32,
    /// Each packed row is padded with zeros to this length, by less than 32.
    pub padded_columns: u32,
    /// Orders the rows for a result that is stored so many channels at a time: see `chunked_channel`. 2 keeps them.
    pub rows_per_chunk: u32,
    /// Orders the columns likewise, for an input that is loaded so.
    pub columns_per_chunk: u32,
    /// Multiplies the weight and the bias.
    pub factor: f32,
    /// How its rows are brought into range.
    pub scaling: RowScaling,
    /// Whether each row's mean is taken away, so that the product ignores the mean of its input.
    pub centres_rows: bool,
}

kernel! {
    /// The layers take turns along the grid, which covers the one with the most rows.
    pub static TRIANGLE_PACK: General<(), [PackLayer; PACK_LAYERS]> = pack;
}

struct Shared;

// SAFETY: it holds nothing.
unsafe impl Block for Shared {
    const THREADS: u32 = 32 * PACK_ROWS;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = 4;
    const INDEXES_PARAMS: bool = true;
}

fn pack(_: &(), layers: &[PackLayer; PACK_LAYERS], _: &Shared) {
    let layer = layers[block_idx() as usize % PACK_LAYERS];
    let row = block_idx() / PACK_LAYERS as u32 * PACK_ROWS + thread_idx() / 32;
    if row >= layer.rows {
        return;
    }
    let source = chunked_channel(row, layer.rows_per_chunk);
    let own_bias = layer.bias.fetch::<1>(|_| (layer.bias.at([source]), layer.bias.is_given()));

    let mut sum = 0.0;
    let mut squares = 0.0;
    let mut folded_bias = 0.0;
    for first in layer.steps() {
        let (weights, bias) = layer.fold(source, first);
        sum = (0..IN_FLIGHT).fold(sum, |sum, i| sum + weights[i]);
        squares = (0..IN_FLIGHT).fold(squares, |sum, i| fma(weights[i], weights[i], sum));
        folded_bias += bias;
    }
    let bias = own_bias.get(0) + lanes_sum::<32>(folded_bias);
    let mean = if layer.centres_rows { lanes_sum::<32>(sum) * recip(layer.columns as f32) } else { 0.0 };
    let [weight_scale, bias_scale] = layer.scales(lanes_sum::<32>(squares), bias);

    let (square, within) = (row / PACK_SQUARE, row % PACK_SQUARE);
    let mut packed_sum = 0.0;
    for first in layer.steps() {
        let packed = layer.fold(source, first).0.map(|weight| (weight - mean) * (weight_scale * layer.factor));
        let exists = |i: usize| own_column(first, i) < layer.columns;
        layer.packed_weight.store::<IN_FLIGHT>(|i| {
            let column = own_column(first, i);
            let address = layer.packed_weight.at([square, column / PACK_SQUARE, within, column % PACK_SQUARE]);
            (address, if exists(i) { packed[i] } else { 0.0 }, column < layer.padded_columns)
        });
        for i in 0..IN_FLIGHT {
            packed_sum += if exists(i) { layer.packed_weight.rounded(packed[i]) } else { 0.0 };
        }
    }
    store_global(layer.sums.at([square, within]), lanes_sum::<32>(packed_sum), lane_id() == 0);
    store_global(layer.packed_bias.at([square, within]), bias * (bias_scale * layer.factor), lane_id() == 0);
    store_global(layer.units.at([square, within]), inverse_power_of_two(weight_scale), lane_id() == 0);
}

fn own_column(first: u32, index: usize) -> u32 {
    first + 32 * index as u32 + lane_id()
}

impl PackLayer {
    /// The first column of each of a warp's steps along a row.
    fn steps(&self) -> impl Iterator<Item = u32> {
        (0..self.columns).step_by(32 * IN_FLIGHT)
    }

    /// This lane's weights in one step, times the norm's, and their share of what the norm's bias adds to the row's.
    fn fold(&self, row: u32, first: u32) -> ([f32; IN_FLIGHT], f32) {
        let fetch = |vector: Tensor<1>| {
            vector.fetch::<IN_FLIGHT>(|i| {
                let column = chunked_channel(own_column(first, i), self.columns_per_chunk);
                (vector.at([column]), vector.is_given() && column < self.columns)
            })
        };
        let weights = Tensor { address: self.weight.at([row, 0]), ..self.weight.along(1) };
        let [weights, factors, offsets] = [weights, self.norm_weight, self.norm_bias].map(fetch).map(|x| x.all());
        let folded = from_fn(|i| if self.norm_weight.is_given() { weights[i] * factors[i] } else { weights[i] });
        (folded, (0..IN_FLIGHT).fold(0.0, |sum, i| fma(weights[i], offsets[i], sum)))
    }

    /// The powers of two for the weights and for the bias of a row with this sum of squares.
    fn scales(&self, squares: f32, bias: f32) -> [f32; 2] {
        // A normalized input has the length √columns, so by Cauchy and Schwarz no product is larger than this.
        let largest_product = recip(rsqrt(squares * self.columns as f32));
        let scale_for = |largest: f32| SCALED_PRODUCT * inverse_power_of_two(largest.max(1e-15));
        match self.scaling {
            RowScaling::None => [1.0; 2],
            RowScaling::Weights => [scale_for(largest_product), 1.0],
            RowScaling::WeightsAndBias => [scale_for(largest_product + bias.abs()); 2],
        }
    }
}
