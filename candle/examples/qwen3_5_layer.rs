//! Runs a Qwen3.5 linear-attention layer through prefill and decode, on our mixer and on candle's own ops, and holds both
//! against transformers.
//!
//! ```sh
//! python candle/examples/save_layer.py layer.safetensors
//! cargo run --release --package ferrokern-candle --features cuda --example qwen3_5_layer -- layer.safetensors
//! ```

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use candle_core::{D, DType, Device, Result, Tensor};
use clap::Parser;
use ferrokern_candle::gated_delta_mixer;

const EPS: f64 = 1e-6;

#[derive(Parser)]
struct Options {
    /// A layer's weights under transformers' names, with `hidden` and the `wanted` output.
    file: PathBuf,
    /// How many of the last tokens are decoded one by one.
    #[arg(long, default_value_t = 16)]
    steps: usize,
}

struct Layer {
    /// The input projections to qkv, z, a and b.
    projections: [Tensor; 4],
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    out_proj: Tensor,
    key_heads: usize,
    heads: usize,
    /// K and V, which are equal in every Qwen3.5.
    head_dim: usize,
}

/// What a sequence carries from call to call.
struct Cache {
    conv_state: Tensor,
    state: Tensor,
}

/// From qkv, z, a and b to the input of the output projection.
type Mixer = fn(&Layer, [Tensor; 4], &mut Cache) -> Result<Tensor>;

impl Layer {
    fn load(tensors: &HashMap<String, Tensor>, dtype: DType) -> anyhow::Result<Self> {
        let get = |name: &str, dtype| {
            anyhow::Ok(tensors.get(name).with_context(|| format!("{name} is missing"))?.to_dtype(dtype)?)
        };
        let [qkv, z, a, b] = ["qkv", "z", "a", "b"].map(|name| get(&format!("in_proj_{name}.weight"), dtype));
        let conv_weight = get("conv1d.weight", dtype)?.squeeze(1)?;
        let (a_log, norm_weight) = (get("A_log", DType::F32)?, get("norm.weight", DType::F32)?);
        let (heads, head_dim) = (a_log.dim(0)?, norm_weight.dim(0)?);
        Ok(Self {
            projections: [qkv?, z?, a?, b?],
            key_heads: (conv_weight.dim(0)? / head_dim.max(1)).saturating_sub(heads) / 2,
            dt_bias: get("dt_bias", DType::F32)?,
            out_proj: get("out_proj.weight", dtype)?,
            conv_weight,
            a_log,
            norm_weight,
            heads,
            head_dim,
        })
    }

    fn new_cache(&self, batch: usize) -> Result<Cache> {
        let (channels, taps) = self.conv_weight.dims2()?;
        let device = self.conv_weight.device();
        Ok(Cache {
            conv_state: Tensor::zeros((batch, channels, taps - 1), self.conv_weight.dtype(), device)?,
            state: Tensor::zeros((batch, self.heads, self.head_dim, self.head_dim), DType::F32, device)?,
        })
    }

    fn forward(&self, mixer: Mixer, hidden: &Tensor, cache: &mut Cache) -> Result<Tensor> {
        let (batch, tokens, _) = hidden.dims3()?;
        let linear = |x: &Tensor, weight: &Tensor| {
            x.reshape((batch * tokens, ()))?.matmul(&weight.t()?)?.reshape((batch, tokens, ()))
        };
        let [qkv, z, a, b] = self.projections.each_ref().map(|weight| linear(hidden, weight));
        let z = z?.reshape((batch, tokens, self.heads, self.head_dim))?;
        linear(&mixer(self, [qkv?, z, a?, b?], cache)?, &self.out_proj)
    }

    fn mix_with_ferrokern(&self, [qkv, z, a, b]: [Tensor; 4], cache: &mut Cache) -> Result<Tensor> {
        gated_delta_mixer(
            &qkv,
            &z,
            &a,
            &b,
            &self.conv_weight,
            &self.a_log,
            &self.dt_bias,
            &self.norm_weight,
            self.key_heads,
        )
        .conv_state(&cache.conv_state)
        .state(&cache.state)
        .run()
    }

    /// The same by candle's own ops, with the recurrence token by token.
    fn mix_with_candle(&self, [qkv, z, a, b]: [Tensor; 4], cache: &mut Cache) -> Result<Tensor> {
        let (batch, tokens, heads, head_dim) = z.dims4()?;
        let convolved =
            self.convolve(&qkv, cache)?.silu()?.to_dtype(DType::F32)?.reshape((batch, tokens, (), head_dim))?;
        let unit_heads = |first: usize| {
            let x = convolved.narrow(2, first, self.key_heads)?;
            let x = x.broadcast_div(&(x.sqr()?.sum_keepdim(D::Minus1)? + EPS)?.sqrt()?)?;
            x.unsqueeze(3)?.repeat((1, 1, 1, heads / self.key_heads, 1))?.reshape(z.shape())
        };
        let (q, k) = ((unit_heads(0)? / (head_dim as f64).sqrt())?, unit_heads(self.key_heads)?);
        let v = convolved.narrow(2, 2 * self.key_heads, heads)?;
        let softplus = (a.to_dtype(DType::F32)?.broadcast_add(&self.dt_bias)?.exp()? + 1.0)?.log()?;
        let gate = softplus.broadcast_mul(&self.a_log.exp()?)?.neg()?.exp()?.unsqueeze(3)?;
        let beta = (b.to_dtype(DType::F32)?.neg()?.exp()? + 1.0)?.recip()?.unsqueeze(3)?;

        let mut outs = Vec::new();
        for token in 0..tokens {
            let row = |x: &Tensor| x.get_on_dim(1, token)?.unsqueeze(2)?.contiguous();
            let (key, state) = (row(&k)?, cache.state.broadcast_mul(&row(&gate)?)?);
            let written = (row(&v)? - key.matmul(&state)?)?.broadcast_mul(&row(&beta)?)?;
            cache.state = (state + key.t()?.broadcast_mul(&written)?)?;
            outs.push(row(&q)?.matmul(&cache.state)?.squeeze(2)?);
        }
        let out = Tensor::stack(&outs, 1)?;
        let normed = out.broadcast_div(&(out.sqr()?.mean_keepdim(D::Minus1)? + EPS)?.sqrt()?)?;
        (normed.broadcast_mul(&self.norm_weight)? * z.to_dtype(DType::F32)?.silu()?)?.to_dtype(z.dtype())
    }

    fn convolve(&self, qkv: &Tensor, cache: &mut Cache) -> Result<Tensor> {
        let (tokens, taps) = (qkv.dim(1)?, self.conv_weight.dim(1)?);
        let rows = Tensor::cat(&[&cache.conv_state.t()?, qkv], 1)?;
        cache.conv_state = rows.narrow(1, tokens, taps - 1)?.t()?;
        let tap = |tap| rows.narrow(1, tap, tokens)?.broadcast_mul(&self.conv_weight.get_on_dim(1, tap)?);
        (1..taps).try_fold(tap(0)?, |sum, index| sum + tap(index)?)
    }
}

/// The output of a prefill and of so many decode `steps`, and the time of each of the two.
fn generate(layer: &Layer, mixer: Mixer, hidden: &Tensor, steps: usize) -> Result<(Tensor, [Duration; 2])> {
    let (batch, tokens, _) = hidden.dims3()?;
    let mut cache = layer.new_cache(batch)?;
    let now = || hidden.device().synchronize().map(|()| Instant::now());
    let start = now()?;
    let mut outs = vec![layer.forward(mixer, &hidden.narrow(1, 0, tokens - steps)?, &mut cache)?];
    let prefilled = now()?;
    for token in tokens - steps..tokens {
        outs.push(layer.forward(mixer, &hidden.narrow(1, token, 1)?, &mut cache)?);
    }
    let decoded = now()?;
    Ok((Tensor::cat(&outs, 1)?, [prefilled - start, decoded - prefilled]))
}

fn main() -> anyhow::Result<()> {
    let Options { file, steps } = Options::parse();
    let device = Device::cuda_if_available(0)?;
    let (dtype, tolerance) = if device.is_cuda() { (DType::BF16, 3e-2) } else { (DType::F32, 1e-4) };
    let tensors = candle_core::safetensors::load(&file, &device).with_context(|| format!("cannot read {file:?}"))?;
    let layer = Layer::load(&tensors, dtype)?;
    let (hidden, wanted) = tensors.get("hidden").zip(tensors.get("wanted")).context("hidden or wanted is missing")?;
    let (hidden, tokens) = (hidden.to_dtype(dtype)?, hidden.dim(1)?);
    ensure!((1..tokens).contains(&steps), "--steps is {steps}, but must be from 1 to below the {tokens} tokens");

    let norm = |x: &Tensor| x.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    for (name, mixer) in [("ferrokern", Layer::mix_with_ferrokern as Mixer), ("candle", Layer::mix_with_candle)] {
        // The first run loads the kernels.
        generate(&layer, mixer, &hidden, steps)?;
        let (out, [prefill, decode]) = generate(&layer, mixer, &hidden, steps)?;
        let error = norm(&(out.to_dtype(DType::F32)? - wanted)?)? / norm(wanted)?;
        let step = decode / steps as u32;
        println!(
            "{name}: a prefill of {} in {prefill:.1?}, a decode step in {step:.1?}, off by {error:.1e}",
            tokens - steps
        );
        ensure!(error <= tolerance, "{name} does not match transformers");
    }
    Ok(())
}
