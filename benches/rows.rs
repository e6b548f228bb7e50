//! The calls that are timed, each with the least work that it must do.

use std::cell::RefCell;
use std::time::Duration;

use ferrokern::DType::{BF16, F32, I8, I32};
use ferrokern::*;

/// Random values repeat after this many, which keeps large tensors quick to make. It is a prime, so no row repeats.
const PERIOD: usize = 1_000_003;
const PAGE: usize = 16;

/// Holds a call's inputs, and says how long a number of its launches take.
pub type Timer = Box<dyn Fn(&Device, u64) -> Result<Duration>>;
type Prepare = Box<dyn Fn(&Device) -> Result<Timer>>;

/// One call.
pub struct Row {
    /// The op, and its form.
    pub op: &'static str,
    /// Its type and sizes.
    pub shape: String,
    /// What it must read and write.
    pub bytes: usize,
    /// The operations of its matrix products. Two on int8 count as one.
    pub operations: usize,
    prepare: Prepare,
}

impl Row {
    fn new<T: Fn(&Device, u64) -> Result<Duration> + 'static>(
        op: &'static str,
        shape: String,
        [bytes, operations]: [usize; 2],
        prepare: impl Fn(&Device) -> Result<T> + 'static,
    ) -> Self {
        Self { op, shape, bytes, operations, prepare: Box::new(move |device| Ok(Box::new(prepare(device)?))) }
    }

    /// Makes random inputs on `device`.
    pub fn prepare(&self, device: &Device) -> Result<Timer> {
        (self.prepare)(device)
    }
}

/// Uniform values from `low` to `high`.
fn random(device: &Device, dtype: DType, shape: &[usize], [low, high]: [f64; 2]) -> Result<Tensor> {
    let count: usize = shape.iter().product();
    let values = Vec::from_iter((0..PERIOD.min(count)).map(|_| low + (high - low) * fastrand::f64()));
    let period = Tensor::from_f64(&Device::cpu(), dtype, &[values.len()], &values)?.to_bytes()?;
    Tensor::from_bytes(device, dtype, shape, &period.repeat(count.div_ceil(PERIOD))[..count * dtype.size()])
}

fn shuffled_pages(device: &Device, shape: [usize; 2]) -> Result<Tensor> {
    let mut pages = Vec::from_iter(0..(shape[0] * shape[1]) as i32);
    fastrand::shuffle(&mut pages);
    Tensor::from_slice(device, &shape, &pages)
}

fn weights(device: &Device, dtype: DType, layers: &[(&str, &[usize])]) -> Result<Vec<(String, Tensor)>> {
    let weight = |&(name, shape)| Ok((format!("{name}.weight"), random(device, dtype, shape, [-0.1, 0.1])?));
    layers.iter().map(weight).collect()
}

/// The time of `launches` of `op` in a row, after one that loads its kernels.
pub fn time(device: &Device, op: &impl Op, launches: u64) -> Result<Duration> {
    let outputs = op.outputs()?.into_iter().map(|spec| Tensor::empty(device, spec.dtype, &spec.shape));
    let mut outputs: Vec<_> = outputs.collect::<Result<_>>()?;
    let outputs = Vec::from_iter(outputs.iter_mut().map(Tensor::view_mut));
    let mut workspace = Tensor::empty(device, DType::U8, &[op.plan(device, &outputs)?.workspace_bytes()])?;
    // SAFETY: `Device::time` waits for the default stream, and every tensor outlives it.
    let mut launch = |_| unsafe { op.launch(device, &outputs, &workspace.view_mut(), std::ptr::null_mut()) };
    device.time(|| launch(0))?;
    device.time(|| (0..launches).try_for_each(&mut launch))
}

/// With one token it is a decode step, which reads and writes the states.
fn linear(rule: Rule, dtype: DType, [b, s, h, d]: [usize; 4]) -> Row {
    let bytes = b * s * h * (4 * d * dtype.size() + 8) + if s == 1 { 8 * b * h * d * d } else { 0 };
    let name = if rule == Rule::Delta { "linear-delta" } else { "linear-additive" };
    Row::new(name, format!("{dtype} B{b} S{s} H{h} D{d}"), [bytes, 4 * b * s * h * d * d], move |device| {
        let bound = (d as f64).sqrt().recip();
        let head = || random(device, dtype, &[b, s, h, d], [-bound, bound]);
        let gate = || random(device, F32, &[b, s, h], [0.9, 1.0]);
        let [q, k, v, gate, beta] = [head()?, head()?, head()?, gate()?, gate()?];
        let state = random(device, F32, &[b, h, d, d], [-1.0, 1.0])?;
        Ok(move |device: &Device, launches| {
            let mut op = LinearAttention::new(&q, &k, &v, &gate);
            op.rule = rule;
            op.beta = Some(beta.view());
            op.initial_state = (s == 1).then(|| state.view());
            op.return_state = s == 1;
            time(device, &op, launches)
        })
    })
}

/// The backward pass alone. It reads the inputs and one gradient, and writes the inputs' gradients.
fn backward(rule: Rule, [b, s, h, d]: [usize; 4]) -> Row {
    let work = [b * s * h * (14 * d + 16), 12 * b * s * h * d * d];
    Row::new("linear-backward", format!("{rule} {BF16} B{b} S{s} H{h} D{d}"), work, move |device| {
        let bound = (d as f64).sqrt().recip();
        let head = || random(device, BF16, &[b, s, h, d], [-bound, bound]);
        let gate = || random(device, F32, &[b, s, h], [0.9, 1.0]);
        let [q, k, v, grad_out, gate, beta] = [head()?, head()?, head()?, head()?, gate()?, gate()?];
        Ok(move |device: &Device, launches| {
            let mut op = LinearAttentionBackward::new(&q, &k, &v, &gate, &grad_out);
            op.rule = rule;
            op.beta = Some(beta.view());
            time(device, &op, launches)
        })
    })
}

/// The delta rule with a gate for each key channel.
fn kda([b, s, h, d]: [usize; 4]) -> Row {
    let work = [b * s * h * (12 * d + 4), 6 * b * s * h * d * d];
    Row::new("linear-kda", format!("{BF16} B{b} S{s} H{h} D{d}"), work, move |device| {
        let head = || random(device, BF16, &[b, s, h, d], [-1.0, 1.0]);
        let [q, k, v] = [head()?, head()?, head()?];
        let gates = random(device, F32, &[b, s, h, d], [-0.5, 0.0])?;
        let beta = random(device, F32, &[b, s, h], [0.0, 1.0])?;
        Ok(move |device: &Device, launches| {
            let mut op = LinearAttention::new(&q, &k, &v, &gates);
            op.rule = Rule::Delta;
            op.gate_space = GateSpace::Log;
            op.normalize_qk = true;
            op.beta = Some(beta.view());
            time(device, &op, launches)
        })
    })
}

/// Qwen3.5's mixer, with its states.
fn mixer([b, s]: [usize; 2]) -> Row {
    let (key_heads, h, d, taps) = (16, 32, 128, 4);
    let c = (2 * key_heads + h) * d;
    let work = [2 * b * s * (c + 2 * h * d) + 8 * b * h * d * d, 6 * b * s * h * d * d];
    Row::new("mixer", format!("{BF16} B{b} S{s} H{h}/{key_heads} D{d}"), work, move |device| {
        let draw = |shape: &[usize]| random(device, BF16, shape, [-1.0, 1.0]);
        let inputs = [draw(&[b, s, c])?, draw(&[b, s, h, d])?, draw(&[b, s, h])?, draw(&[b, s, h])?];
        let weights = [draw(&[c, taps])?, draw(&[h])?, draw(&[h])?, draw(&[d])?];
        let states = RefCell::new([draw(&[b, c, taps - 1])?, random(device, F32, &[b, h, d, d], [-1.0, 1.0])?]);
        Ok(move |device: &Device, launches| {
            let mut states = states.borrow_mut();
            let mut op = GatedDeltaMixer::new(inputs.each_ref(), weights.each_ref(), key_heads);
            [op.conv_state, op.state] = states.each_mut().map(|state| Some(state.view_mut()));
            time(device, &op, launches)
        })
    })
}

/// Its floor assumes three passes, with a, b and m in 16 bits between them.
fn triangle(dtype: DType, [b, n, c, h]: [usize; 4]) -> Row {
    let work = [3 * c * dtype.size() + 12 * h, 2 * (5 * c * h + c * c + n * h)].map(|each| b * n * n * each);
    Row::new("triangle", format!("{dtype} B{b} N{n} C{c} H{h}"), work, move |device| {
        let inward = &[h, c][..];
        let inputs = ["proj_a", "gate_a", "proj_b", "gate_b"].map(|name| (name, inward));
        let others =
            [("layer_norm_in", &[c][..]), ("layer_norm_out", &[h]), ("out_proj", &[c, h]), ("out_gate", &[c, c])];
        let weights = weights(device, dtype, &[inputs, others].concat())?;
        let named = weights.iter().map(|(name, weight)| (name, weight));
        let update = TriangleUpdate::new(device, named, &TriangleOptions::default())?;
        let pair = random(device, dtype, &[b, n, n, c], [-1.0, 1.0])?;
        let mask = random(device, dtype, &[b, n, n], [0.0, 1.0])?;
        Ok(move |device: &Device, launches| {
            let mut op = update.call(&pair);
            op.mask = Some(mask.view());
            time(device, &op, launches)
        })
    })
}

/// `paged` has small pages in random order, scales per token, and lengths from half to one and a half times `sk`.
fn attention(name: &'static str, dtype: DType, [b, sq, sk, h, hk, d]: [usize; 6], paged: bool) -> Row {
    let pairs = b * h * (sq * sk - sq * (sq - 1) / 2);
    let bytes = b * (sq * h * d * (1 + dtype.size()) + 2 * sk * hk * (d + if paged { 4 } else { 0 }));
    Row::new(name, format!("{dtype} B{b} S{sk} H{h}/{hk} D{d}"), [bytes, 3 * pairs * d], move |device| {
        let most_pages = (3 * sk / 2).div_ceil(PAGE);
        let tokens = if paged { [b * most_pages, PAGE] } else { [b, sk] };
        let codes = |[b, s]: [usize; 2], heads| random(device, I8, &[b, s, heads, d], [-128.0, 128.0]);
        let scales =
            |[b, s]: [usize; 2], heads| random(device, F32, &[b, s, heads][if paged { 0 } else { 2 }..], [0.01, 0.02]);
        let [q, k, v] = [codes([b, sq], h)?, codes(tokens, hk)?, codes(tokens, hk)?];
        let [q_scale, k_scale, v_scale] = [scales([b, sq], h)?, scales(tokens, hk)?, scales(tokens, hk)?];
        let lengths = Vec::from_iter((0..b).map(|row| (sk / 2 + sk * (2 * row + 1) / (2 * b)) as f64));
        let table = shuffled_pages(device, [b, most_pages])?;
        let lengths = Tensor::from_f64(device, I32, &[b], &lengths)?;
        Ok(move |device: &Device, launches| {
            let mut op = Int8Attention::new(&q, &k, &v, &q_scale, &k_scale, &v_scale);
            op.out_dtype = dtype;
            op.block_table = paged.then(|| table.view());
            op.kv_lens = paged.then(|| lengths.view());
            time(device, &op, launches)
        })
    })
}

/// Causal, with every pass that quantizes.
fn floats([b, s, h, hk, d]: [usize; 5]) -> Row {
    let work = [4 * b * s * (h + hk) * d, 3 * b * h * s * (s + 1) / 2 * d];
    Row::new("attention-floats", format!("{BF16} B{b} S{s} H{h}/{hk} D{d}"), work, move |device| {
        let draw = |heads| random(device, BF16, &[b, s, heads, d], [-1.0, 1.0]);
        let [q, k, v] = [draw(h)?, draw(hk)?, draw(hk)?];
        Ok(move |device: &Device, launches| {
            let mut op = Attention::new(&q, &k, &v);
            op.causal = true;
            time(device, &op, launches)
        })
    })
}

fn quantize(shape @ [b, s, h, d]: [usize; 4]) -> Row {
    Row::new("quantize", format!("bf16 B{b} S{s} H{h} D{d}"), [b * s * h * (3 * d + 4), 0], move |device| {
        let x = random(device, BF16, &shape, [-1.0, 1.0])?;
        Ok(move |device: &Device, launches| {
            let mut op = QuantizeInt8::new(&x);
            op.per = Per::Token;
            time(device, &op, launches)
        })
    })
}

fn mla(dtype: DType, [t, m, r, h, d]: [usize; 5]) -> Row {
    let sides = m + 2 * h * d;
    let work = [(t + r) * sides * dtype.size(), 2 * t * r * sides];
    Row::new("mla-expand", format!("{dtype} T{t} M{m} R{r} H{h} D{d}"), work, move |device| {
        let matrix = |shape: &[usize]| random(device, dtype, shape, [-0.1, 0.1]);
        let [hidden, down] = [matrix(&[1, t, m])?, matrix(&[m, r])?];
        let [up_k, up_v] = [matrix(&[r, h * d])?, matrix(&[r, h * d])?];
        Ok(move |device: &Device, launches| {
            let mut op = MlaExpand::new(&hidden, &down, &up_k, &up_v);
            op.kv_heads = h;
            time(device, &op, launches)
        })
    })
}

/// With the rank and the heads of DeepSeek's models.
fn projection([t, m, h]: [usize; 3]) -> Row {
    let [r, p, d] = [512, 64, 128];
    let parameters = m * (r + p) + r * h * 2 * d;
    let work = [2 * (t * (m + r + p + h * (2 * d + p)) + parameters), 2 * t * parameters];
    Row::new("mla-project", format!("bf16 T{t} M{m} R{r} H{h}"), work, move |device| {
        let layers =
            [("kv_a_proj_with_mqa", &[r + p, m][..]), ("kv_a_layernorm", &[r]), ("kv_b_proj", &[h * 2 * d, r])];
        let weights = weights(device, BF16, &layers)?;
        let mut options = MlaOptions::new(h, d);
        options.dtype = Some(BF16);
        let layer = MlaProjection::new(device, weights.iter().map(|(name, weight)| (name, weight)), &options)?;
        let hidden = random(device, BF16, &[1, t, m], [-1.0, 1.0])?;
        let angles = random(device, F32, &[t, p / 2], [-1.0, 1.0])?;
        Ok(move |device: &Device, launches| time(device, &layer.call(&hidden, &angles, &angles), launches))
    })
}

/// A decode step on DeepSeek's latent cache, in pages of 64 in random order.
fn latent([b, s, h]: [usize; 3]) -> Row {
    let [r, p, page] = [512, 64, 64];
    let work = [2 * b * (s * (r + p) + h * (2 * r + p)), 2 * b * s * h * (2 * r + p)];
    Row::new("mla-attention", format!("bf16 B{b} S{s} H{h}"), work, move |device| {
        let q = random(device, BF16, &[b, 1, h, r + p], [-1.0, 1.0])?;
        let cache = random(device, BF16, &[b * s / page, page, r + p], [-1.0, 1.0])?;
        let table = shuffled_pages(device, [b, s / page])?;
        let lengths = Tensor::from_slice(device, &[b], &vec![s as i32; b])?;
        Ok(move |device: &Device, launches| {
            let mut op = MlaAttention::new(&q, &cache, r, 0.1);
            op.block_table = Some(table.view());
            op.kv_lens = Some(lengths.view());
            time(device, &op, launches)
        })
    })
}

/// Two products so large and square that they run at the best bf16 matrix rate that our kernels reach.
pub fn largest_products() -> Row {
    mla(BF16, [8192, 8192, 4096, 32, 128])
}

/// Every row. The last of each op is a small call, where latency is everything.
pub fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    for rule in [Rule::Additive, Rule::Delta] {
        let shapes = [[4, 4096, 32, 128], [1, 32768, 16, 128], [8, 2048, 32, 64], [128, 1, 32, 128]];
        rows.extend(shapes.map(|shape| linear(rule, BF16, shape)));
        rows.extend(shapes[..2].iter().map(|&shape| backward(rule, shape)));
    }
    rows.extend([[4, 4096, 32, 128], [1, 2048, 32, 128], [1, 32768, 16, 128]].map(kda));
    rows.extend([[4, 4096], [1, 8192], [1, 1], [128, 1]].map(mixer));
    rows.push(linear(Rule::Additive, F32, [2, 128, 4, 24]));

    rows.extend([384, 1001, 1024, 2048].map(|n| triangle(BF16, [1, n, 128, 128])));
    rows.extend([384, 768].map(|n| triangle(BF16, [1, n, 256, 256])));
    rows.push(triangle(F32, [2, 32, 64, 32]));

    let prefills = [[4, 4096, 32, 128], [1, 16384, 32, 128], [4, 4096, 8, 128], [16, 1024, 32, 128], [8, 2048, 32, 64]];
    rows.extend(prefills.map(|[b, s, hk, d]| attention("attention", BF16, [b, s, s, 32, hk, d], false)));
    for (name, paged) in [("attention-decode", false), ("attention-decode-paged", true)] {
        rows.extend([[64, 4096], [1, 131072]].map(|[b, s]| attention(name, BF16, [b, 1, s, 32, 8, 128], paged)));
    }
    rows.extend([[4, 4096, 32, 8, 128], [1, 16384, 32, 8, 128], [16, 1024, 32, 32, 128]].map(floats));
    rows.extend([quantize([4, 4096, 32, 128]), attention("attention", F32, [2, 72, 72, 4, 4, 32], false)]);

    let large = [[8192, 7168, 512, 128, 128], [16384, 2048, 512, 16, 128], [16384, 2560, 256, 40, 64]];
    let others = [[65536, 1024, 128, 8, 64], [64, 7168, 512, 128, 128]];
    rows.extend(large.into_iter().chain(others).map(|shape| mla(BF16, shape)));
    rows.extend([[8192, 7168, 128], [16384, 2048, 16]].map(projection));
    rows.extend([[64, 4096, 16], [64, 4096, 128], [1, 32768, 128]].map(latent));
    rows.extend([[4096, 2048, 512, 16, 128], [384, 256, 48, 4, 32]].map(|shape| mla(F32, shape)));
    rows
}
