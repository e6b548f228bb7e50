//! Each op on candle's tensors, against candle's own ops. With the `cuda` feature they run on the GPU.

use std::collections::HashMap;

use candle_core::{D, DType, Device, Result, Tensor, Var};
use ferrokern_candle::*;

fn device() -> Device {
    if cfg!(feature = "cuda") { Device::new_cuda(0).expect("the cuda feature needs a GPU") } else { Device::Cpu }
}

/// Values from −1 to 1 that follow from the `seed`. candle cannot seed its CPU generator.
fn floats(device: &Device, seed: u64, shape: &[usize]) -> Tensor {
    let mut random = fastrand::Rng::with_seed(seed);
    let values = Vec::from_iter((0..shape.iter().product()).map(|_: usize| 2.0 * random.f32() - 1.0));
    Tensor::from_vec(values, shape, device).unwrap()
}

#[track_caller]
fn assert_close(got: &Tensor, wanted: &Tensor, tolerance: f32) {
    let norm = |x: Tensor| x.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    assert_eq!(got.dims(), wanted.dims());
    let error = norm((got.to_dtype(DType::F32).unwrap() - wanted).unwrap()).unwrap() / norm(wanted.clone()).unwrap();
    assert!(error <= tolerance, "off by {error}");
}

/// q, k, v, gate, beta and a state, for 2 sequences of 5 tokens and 3 heads.
fn linear_inputs(device: &Device) -> Result<[Tensor; 6]> {
    let [q, k, v] = [(1, 4), (2, 4), (3, 6)].map(|(seed, channels)| floats(device, seed, &[2, 5, 3, channels]));
    let [gate, beta] = [4, 5].map(|seed| floats(device, seed, &[2, 5, 3]).abs());
    Ok([q, k, v, gate?, beta?, floats(device, 6, &[2, 3, 4, 6])])
}

fn delta_rule([q, k, v, gate, beta, state]: [&Tensor; 6]) -> Result<(Tensor, Tensor)> {
    let mut state = state.clone();
    let mut outs = Vec::new();
    for token in 0..q.dim(1)? {
        let [q, k, v] = [q, k, v].map(|x| x.get_on_dim(1, token)?.unsqueeze(2)?.contiguous());
        let [gate, beta] = [gate, beta].map(|x| x.get_on_dim(1, token)?.unsqueeze(2)?.unsqueeze(3));
        let k = k?;
        state = state.broadcast_mul(&gate?)?;
        state = (&state + k.t()?.broadcast_mul(&(v? - k.matmul(&state)?)?.broadcast_mul(&beta?)?)?)?;
        outs.push(q?.matmul(&state)?.squeeze(2)?);
    }
    Ok((Tensor::stack(&outs, 1)?, state))
}

fn our_delta_rule([q, k, v, gate, beta, state]: [&Tensor; 6]) -> LinearAttention {
    linear_attention(q, k, v, gate).beta(beta).initial_state(state).rule(Rule::Delta)
}

#[test]
fn linear_attention_on_views_and_pools() -> Result<()> {
    let device = device();
    let inputs = linear_inputs(&device)?;
    let (wanted, wanted_state) = delta_rule(inputs.each_ref())?;
    let [q, k, v, gate, beta, state] = &inputs;
    // q and k share a storage at different offsets, and the last dimension of v is strided.
    let joined = Tensor::cat(&[q, k], 3)?.contiguous()?;
    let (q, k, v) = (&joined.narrow(3, 0, 4)?, &joined.narrow(3, 4, 4)?, &v.t()?.contiguous()?.t()?);
    let (out, last) = our_delta_rule([q, k, v, gate, beta, state]).run_with_state()?;
    assert_close(&out, &wanted, 2e-5);
    assert_close(&last, &wanted_state, 2e-5);

    let pool = Tensor::cat(&[state, state], 0)?;
    let slots = Tensor::new(&[2u32, 1], &device)?;
    let call = our_delta_rule([q, k, v, gate, beta, &pool]).has_state(&Tensor::new(&[1u8, 1], &device)?);
    assert_close(&call.state_indices(&slots).run()?, &wanted, 2e-5);
    assert_close(&pool.index_select(&slots, 0)?, &wanted_state, 2e-5);
    assert_close(&pool.get(0)?, &state.get(0)?, 0.0);
    Ok(())
}

#[test]
fn gradients_reach_every_tracked_input_from_either_output() -> Result<()> {
    let variables = linear_inputs(&device())?.map(|x| Var::from_tensor(&x).unwrap());
    for (tracked, losses) in [(0..6, 0..2), (1..2, 0..1), (3..6, 1..2)] {
        // Each input is itself the result of an op.
        let inputs: [_; 6] = std::array::from_fn(|i| match tracked.contains(&i) {
            true => variables[i].affine(0.9, 0.0).unwrap(),
            false => variables[i].as_detached_tensor(),
        });
        let gradients = |(out, state): (Tensor, Tensor)| {
            let terms = [out.sqr()?.sum_all()?, state.sin()?.sum_all()?];
            Tensor::stack(&terms[losses.clone()], 0)?.sum_all()?.backward()
        };
        let got = gradients(our_delta_rule(inputs.each_ref()).run_with_state()?)?;
        let wanted = gradients(delta_rule(inputs.each_ref())?)?;
        for variable in &variables[tracked] {
            assert_close(got.get(variable).unwrap(), wanted.get(variable).unwrap(), 1e-4);
        }
    }
    Ok(())
}

#[test]
fn a_backward_pass_through_another_op_is_an_error() -> Result<()> {
    let x = Var::from_tensor(&floats(&device(), 1, &[1, 3, 2, 8]))?;
    let error = attention(&x, &x, &x).run()?.sum_all()?.backward().unwrap_err();
    assert!(error.to_string().contains("backward is not supported for Attention"), "{error}");
    Ok(())
}

/// Attention of the last token, with its lse. The tensors are `[B, S, H, D]`.
fn last_token(q: &Tensor, k: &Tensor, v: &Tensor, scale: f64) -> Result<(Tensor, Tensor)> {
    let [q, k, v] = [q, k, v].map(|x| x.transpose(1, 2)?.contiguous());
    let weights = (q?.broadcast_matmul(&k?.t()?)? * scale)?.exp()?;
    let sums = weights.sum_keepdim(D::Minus1)?;
    Ok((weights.broadcast_div(&sums)?.broadcast_matmul(&v?)?.transpose(1, 2)?, sums.log()?.squeeze(3)?))
}

#[test]
fn attention_on_floats_and_on_a_cache_of_codes() -> Result<()> {
    let device = device();
    let [q, k, v] = [(1, 1), (2, 7), (3, 7)].map(|(seed, tokens)| floats(&device, seed, &[1, tokens, 2, 16]));
    let (wanted, wanted_lse) = last_token(&q, &k, &v, 0.25)?;
    let [low_q, low_k, low_v] = [&q, &k, &v].map(|x| x.to_dtype(DType::BF16).unwrap());
    assert_close(&attention(&low_q, &low_k, &low_v).causal(true).run()?, &wanted, 3e-2);

    // Both caches are parts of one tensor, and so are both scales.
    let caches = Tensor::zeros((2, 1, 7, 2, 16), DType::U8, &device)?;
    let scales = Tensor::zeros((2, 1, 7, 2), DType::F32, &device)?;
    let [k_cache, v_cache, k_scale, v_scale] = [caches.get(0)?, caches.get(1)?, scales.get(0)?, scales.get(1)?];
    append_kv_int8(&k, &v, &k_cache, &v_cache, &k_scale, &v_scale, &Tensor::arange(0i64, 7, &device)?.unsqueeze(0)?)
        .run()?;
    let (codes, q_scale) = quantize_int8(&q).per(Per::Token).run()?;
    let (out, lse) = int8_attention(&codes, &k_cache, &v_cache, &q_scale, &k_scale, &v_scale).run_with_lse()?;
    assert_close(&out, &wanted, 3e-2);
    assert_close(&lse, &wanted_lse, 3e-2);
    Ok(())
}

#[test]
fn mla() -> Result<()> {
    let device = device();
    let [hidden, down, up] = [&[1, 7, 12][..], &[12, 10], &[10, 8]].map(|shape| floats(&device, 1, shape));
    let keys = hidden.broadcast_matmul(&down)?.broadcast_matmul(&up)?;
    assert_close(
        &mla_expand(&hidden, &down, &up, &up).kv_heads(2).run()?.get_on_dim(2, 1)?.flatten_from(2)?,
        &keys,
        2e-5,
    );

    let shapes = [("kv_a_proj_with_mqa", &[10, 12][..]), ("kv_a_layernorm", &[8]), ("kv_b_proj", &[2 * 7, 8])];
    let weights = HashMap::from(shapes.map(|(name, shape)| (format!("{name}.weight"), floats(&Device::Cpu, 2, shape))));
    let layer = MlaProjection::new(&device, &weights, &MlaOptions::new(2, 4))?;
    let angles = floats(&device, 3, &[7, 1]);
    let latent = layer.compress(&hidden, &angles.cos()?, &angles.sin()?)?;
    let (normed, rotated) = (latent.narrow(2, 0, 8)?, latent.narrow(2, 8, 2)?);
    let up = weights["kv_b_proj.weight"].to_device(&device)?;
    let wanted = normed.contiguous()?.broadcast_matmul(&up.t()?)?.reshape((1, 7, 2, 7))?.narrow(3, 3, 4)?;
    assert_close(&layer.expand(&normed, Some(&rotated))?.1, &wanted, 2e-5);

    let q = floats(&device, 4, &[1, 1, 3, 10]);
    let (wanted, _) = last_token(&q, &latent.unsqueeze(2)?, &normed.unsqueeze(2)?, 0.3)?;
    assert_close(&mla_attention(&q, &latent, 8, 0.3).run()?, &wanted, 2e-5);
    Ok(())
}

#[test]
fn the_triangle_update_adds_what_the_library_computes() -> Result<()> {
    let device = device();
    let shapes = [
        ("norm_in", &[4][..]),
        ("norm_out", &[4]),
        ("p_in", &[8, 4]),
        ("g_in", &[8, 4]),
        ("p_out", &[4, 4]),
        ("g_out", &[4, 4]),
    ];
    let weights = Vec::from_iter(
        (0..).zip(shapes).map(|(seed, (name, shape))| (format!("tri.{name}.weight"), floats(&device, seed, shape))),
    );
    let mut options = TriangleOptions::default();
    options.prefix = "tri.".into();
    options.direction = Some(Direction::Outgoing);
    let (pair, mask) = (floats(&device, 7, &[3, 3, 4]), floats(&device, 8, &[3, 3]));
    let layer = TriangleUpdate::new(&device, weights.iter().map(|(name, weight)| (name, weight)), &options)?;

    let cpu = ferrokern::Device::cpu();
    let owned = |x: &Tensor| {
        ferrokern::Tensor::from_slice(&cpu, x.dims(), &x.flatten_all().unwrap().to_vec1::<f32>().unwrap()).unwrap()
    };
    let owned_weights = Vec::from_iter(weights.iter().map(|(name, weight)| (name, owned(weight))));
    let plain =
        ferrokern::TriangleUpdate::new(&cpu, owned_weights.iter().map(|(name, weight)| (*name, weight)), &options)
            .unwrap();
    let (owned_pair, owned_mask) = (owned(&pair), owned(&mask));
    let mut op = plain.call(&owned_pair);
    op.mask = Some(owned_mask.view());
    let update =
        Tensor::from_vec(ferrokern::Op::run(&op, &cpu).unwrap().to_vec::<f32>().unwrap(), pair.dims(), &device)?;
    assert_close(&layer.forward(&pair, Some(&mask), true)?, &(update + &pair)?, 2e-5);
    Ok(())
}

#[test]
fn bad_input_is_named() -> Result<()> {
    let device = device();
    let [q, k, v, gate, ..] = &linear_inputs(&device)?;
    let refusal = |call: LinearAttention| call.run().unwrap_err().to_string();
    assert!(refusal(linear_attention(q, v, v, gate)).starts_with("k has shape [2, 5, 3, 6]"));
    assert!(refusal(linear_attention(q, k, v, &gate.to_dtype(DType::F64)?)).starts_with("gate is f64"));
    // A pool that is also an input must neither deadlock nor be written.
    let x = floats(&device, 1, &[1, 4, 4, 4]);
    let call = linear_attention(&x, &x, &x, &x).initial_state(&x).state_indices(&Tensor::new(&[0u32], &device)?);
    assert!(refusal(call).starts_with("initial_state is written, but overlaps"));
    Ok(())
}
