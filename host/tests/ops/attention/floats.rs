//! Attention on floats.

use ferrokern::{Attention, DType, Device};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::case::*;
use crate::data::{Data, Random};
use crate::lab::{Claim, Setup};
use crate::placed::Placed;
use crate::strategies::*;

const TOLERANCE: f64 = 3e-2;

struct Inputs {
    /// q, k and v.
    tensors: [Data; 3],
    indices: Indices,
    options: Options,
}

impl Inputs {
    /// Whatever the indices hide is NaN.
    fn new(case: &Case) -> Self {
        let [kv_heads, group, key_dim, value_dim] = case.sizes;
        let mut random = Random::new(case.setup.seed);
        let ([q_rows, k_rows], indices, hidden) = arrange(case, &mut random);
        let shapes = [(q_rows, kv_heads * group, key_dim), (k_rows, kv_heads, key_dim), (k_rows, kv_heads, value_dim)];
        let mut tensors = shapes.map(|([outer, tokens], heads, channels)| {
            random.centred(case.setup.dtype, &[outer, tokens, heads, channels], 1.0)
        });
        for tensor in &mut tensors[1..] {
            let rows = tensor.values.chunks_mut(kv_heads * tensor.shape[3]);
            rows.zip(&hidden).filter(|(_, hidden)| **hidden).for_each(|(row, _)| row.fill(f64::NAN));
        }
        Self { tensors, indices, options: Options::draw(&mut random, kv_heads * group) }
    }

    /// One sequence of one head, with no option but lse.
    fn plain(setup: Setup, lengths: (usize, usize), channels: usize) -> Self {
        let inputs = Self::new(&case((setup, vec![lengths], [1, 1, channels, channels], Cache::Dense)));
        let options =
            Options { causal: false, softmax_scale: None, window: None, return_lse: true, softcap: None, sinks: None };
        Self { options, ..inputs }
    }

    /// Changes each value of one of the tensors, given its token and its channel.
    fn change(&mut self, tensor: usize, change: impl Fn(f64, usize, usize) -> f64) {
        let Data { dtype, shape, values } = &self.tensors[tensor];
        self.tensors[tensor] = Data::from_fn(*dtype, shape, |i| change(values[i], i / shape[3], i % shape[3]));
    }

    fn hold(&self, device: &Device, setup: Setup, tolerance: f64) {
        setup.compare(device, tolerance, |lab| {
            let [q, k, v] = self.tensors.each_ref().map(|x| lab.place(x));
            let indices = self.indices.each_ref().map(|data| data.as_ref().map(|data| lab.place(data)));
            let sinks = self.options.sinks.as_ref().map(|sinks| lab.place(sinks));
            let mut op = Attention::new(q.view(), k.view(), v.view());
            [op.cu_seqlens_q, op.cu_seqlens_k, _, op.kv_lens, op.kv_starts] =
                indices.each_ref().map(|x| x.as_ref().map(Placed::view));
            op.sinks = sinks.as_ref().map(Placed::view);
            Options { causal: op.causal, softmax_scale: op.softmax_scale, window: op.window, .. } = self.options;
            Options { return_lse: op.return_lse, softcap: op.softcap, .. } = self.options;
            lab.run(&op)
        });
    }
}

fn holds(device: &Device, case: Case) {
    Inputs::new(&case).hold(device, case.setup, TOLERANCE);
}

fn cases(setup: impl Strategy<Value = Setup>, caches: &'static [Cache]) -> impl Strategy<Value = Case> {
    let channels = prop_oneof![2 => aligned_channels(), 1 => (size(64), size(64)), 1 => (size(256), size(256))];
    let sizes = (size(2), size(3), channels).prop_map(|(heads, group, (k, v))| [heads, group, k, v]);
    (setup, vec((length(80), length(280)), 1..=2), sizes, select(caches)).prop_map(case)
}

pub fn floats_of_any_shape(device: &Device) {
    for_all(device, 40, cases(claiming(Claim::Right), &[Cache::Dense, Cache::Padded, Cache::Packed]), holds);
}

pub fn floats_give_the_same_bits(device: &Device) {
    for_all(device, 3, cases(claiming(Claim::Repeatable), &[Cache::Padded, Cache::Packed]), holds);
}

pub fn floats_with_bad_indices(device: &Device) {
    for_all(device, 20, cases(claiming(Claim::Contained), &[Cache::Padded, Cache::Packed]), holds);
}

pub fn every_float_variant(device: &Device) {
    for dtype in [DType::BF16, DType::F16] {
        for channels in [64, 128, 256] {
            let setup = Setup::fastest(dtype);
            Inputs::plain(setup, (20, 270), channels).hold(device, setup, TOLERANCE);
        }
    }
}

/// The keys drift, so that later tiles outgrow the maxima so far. With one multiprocessor, a job has enough to flush.
pub fn floats_in_splits_and_flushes(device: &Device) {
    for (multiprocessors, keys, cache) in
        [(132, 1700, Cache::Padded), (132, 1700, Cache::Packed), (1, 17_000, Cache::Dense)]
    {
        let setup = Setup { multiprocessors, ..Setup::fastest(DType::BF16) };
        let mut inputs = Inputs::new(&case((setup, vec![(9, keys)], [1, 2, 16, 16], cache)));
        inputs.change(1, |k, token, _| k + 1.0 + (token > keys / 2) as u8 as f64 * 3.0);
        let sinks = Some(Data::new(DType::F32, &[2], [3.0, 9.0]));
        inputs.options = Options { window: None, return_lse: true, softcap: None, sinks, ..inputs.options };
        inputs.hold(device, setup, TOLERANCE);
    }
}

pub fn keys_with_an_offset_or_outliers(device: &Device) {
    for (dtype, offset) in [(DType::BF16, 30.0), (DType::F16, 300.0), (DType::F32, 1e5)] {
        let setup = Setup::fastest(dtype);
        let mut inputs = Inputs::plain(setup, (30, 200), 64);
        inputs.change(1, |k, _, channel| k + offset * (channel % 3) as f64);
        inputs.hold(device, setup, TOLERANCE);
    }
    let setup = Setup::fastest(DType::BF16);
    let mut inputs = Inputs::plain(setup, (64, 300), 128);
    inputs.change(1, |k, _, channel| if channel < 4 { 20.0 * k } else { k });
    inputs.hold(device, setup, 4e-2);
    // A plain Hadamard matrix would turn such queries into one spike.
    let mut inputs = Inputs::plain(setup, (30, 200), 128);
    inputs.change(0, |q, _, _| 0.5 * q + 1.5);
    inputs.hold(device, setup, TOLERANCE);
}

/// The values all have one sign, so their sum over the keys is far past their type's range.
pub fn float_values_of_any_size(device: &Device) {
    for (dtype, size) in [(DType::BF16, 1e38), (DType::F32, 1e-36), (DType::F16, 2e4), (DType::F16, 1e-4)] {
        let setup = Setup::fastest(dtype);
        let mut inputs = Inputs::plain(setup, (5, 300), 16);
        inputs.change(2, |v, _, _| size * (1.5 + v.abs()));
        inputs.hold(device, setup, TOLERANCE);
    }
}
