//! Bad input gets an error that names the argument.

use ferrokern::*;

use crate::data::Random;

crate::tests![
    linear_attention,
    speculative_slots,
    gated_delta_mixer,
    int8_attention,
    mla_expand,
    mla_attention,
    triangle_update,
    quantizing,
    mla_projection,
    layouts,
    workspaces
];

fn zeros(device: &Device, dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::from_f64(device, dtype, shape, &vec![0.0; shape.iter().product()]).unwrap()
}

fn indices(device: &Device, shape: &[usize], values: &[i32]) -> Tensor {
    Tensor::from_slice(device, shape, values).unwrap()
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, start: &str) {
    let message = result.err().expect("the call must be refused").to_string();
    assert!(message.starts_with(start) && !message.contains('\n'), "{message}");
}

fn linear_attention(device: &Device) {
    let float = |shape: &[usize]| zeros(device, DType::F32, shape);
    let x = float(&[1, 4, 2, 8]);
    let gate = float(&[1, 4, 2]);
    let run = |q, v, gate| LinearAttention::new(q, q, v, gate).run(device);
    let half = zeros(device, DType::F16, x.shape());
    let wide = float(&[1, 4, 2, 257]);
    let three = float(&[1, 4, 3, 8]);
    assert_refused(run(&x, &x, &three), "gate has shape [1, 4, 3, 8], but must be [B, S, H, K] = [1, 4, 2, 8]");
    assert_refused(run(&x, &half, &gate), "v is f16, but must have the type of q, f32");
    assert_refused(run(&wide, &x, &gate), "q has K = 257, above the limit of 256");
    assert_refused(run(&three, &x, &gate), "q has Hk = 3 heads, which must divide H = 2");
    let mut op = LinearAttention::new(&x, &x, &x, &gate);
    op.scale = 1e39;
    assert_refused(op.run(device), "scale is 1e39");

    let mut pool = float(&[3, 2, 8, 8]);
    for (bounds, slots, error) in [
        ([1, 2, 4], [0, 1], "cu_seqlens starts at 1"),
        ([0, 3, 2], [0, 1], "cu_seqlens falls from 3 to 2"),
        ([0, 2, 5], [0, 1], "cu_seqlens ends at 5"),
        ([0, 2, 4], [1, 1], "state_indices names slot 1 twice"),
        ([0, 2, 4], [0, 3], "state_indices names slot 3, outside"),
    ] {
        let bounds = indices(device, &[3], &bounds);
        let slots = indices(device, &[2], &slots);
        let mut op = LinearAttention::new(&x, &x, &x, &gate);
        op.cu_seqlens = Some(bounds.view());
        op.pool = Some(StatePool::new(&mut pool, &slots));
        assert_refused(op.run(device), error);
    }
}

fn speculative_slots(device: &Device) {
    let [x, gate, mut pool] =
        [&[2, 2, 1, 4][..], &[2, 2, 1], &[5, 1, 4, 4]].map(|shape| zeros(device, DType::F32, shape));
    for (shape, slots, accepted, error) in [
        (&[2][..], &[0, 1][..], [1, 1], "accepted needs state_indices of [N, T]"),
        (&[2, 1], &[0, 1], [1, 1], "state_indices has T = 1, but sequence 0 has 2 tokens"),
        (&[2, 2], &[0, 1, 2, 3], [1, 3], "accepted holds 3, but must be from 1 to T = 2"),
        (&[2, 2], &[0, 1, 2, 3], [0, 1], "accepted holds 0"),
        (&[2, 2], &[0, 1, 2, 1], [2, 1], "state_indices names slot 1 twice"),
    ] {
        let slots = indices(device, shape, slots);
        let accepted = indices(device, &[2], &accepted);
        let mut op = LinearAttention::new(&x, &x, &x, &gate);
        op.pool = Some(StatePool::new(&mut pool, &slots));
        op.accepted = Some(accepted.view());
        assert_refused(op.run(device), error);
    }
    let flags = indices(device, &[2], &[1, 0]);
    let mut op = LinearAttention::new(&x, &x, &x, &gate);
    op.has_state = Some(flags.view());
    assert_refused(op.run(device), "has_state is i32, but must be bool");
}

fn gated_delta_mixer(device: &Device) {
    let float = |shape: &[usize]| zeros(device, DType::F32, shape);
    let [qkv, z, a, vector, taps, five] =
        [&[1, 3, 10][..], &[1, 3, 2, 2], &[1, 3, 2], &[2], &[10, 4], &[10, 5]].map(float);
    let op = |taps, key_heads| GatedDeltaMixer::new([&qkv, &z, &a, &a], [taps, &vector, &vector, &vector], key_heads);
    assert_refused(op(&taps, 0).run(device), "key_heads is 0, but must divide H = 2");
    assert_refused(op(&taps, 2).run(device), "qkv has C = 10, but must have 2 · 2 · K + 4");
    assert_refused(op(&five, 1).run(device), "conv_weight has W = 5, above the limit of 4");

    let mut state = float(&[1, 2, 3, 2]);
    let mut history = float(&[1, 10, 4]);
    let mut stateful = op(&taps, 1);
    stateful.state = Some(state.view_mut());
    assert_refused(stateful.run(device), "conv_state is missing: state needs it");
    stateful.conv_state = Some(history.view_mut());
    assert_refused(stateful.run(device), "conv_state has shape [1, 10, 4], but must be [N, C, W − 1] = [1, 10, 3]");
}

fn int8_attention(device: &Device) {
    let x = zeros(device, DType::I8, &[1, 4, 2, 8]);
    let scale = zeros(device, DType::F32, &[2]);
    let table = indices(device, &[1, 1], &[1]);
    let four = indices(device, &[1], &[4]);
    let five = indices(device, &[1], &[5]);
    let valid = Int8Attention::new(&x, &x, &x, &scale, &scale, &scale);
    macro_rules! refuses {
        ($error:literal, $($field:ident = $value:expr),*) => {{
            let mut op = valid.clone();
            $(op.$field = $value;)*
            assert_refused(op.run(device), $error);
        }};
    }
    refuses!("k is f32", k = scale.view());
    refuses!("v_scale has shape [1]", v_scale = scale.strided(0, &[1], &[1]).unwrap());
    refuses!("softmax_scale is NaN", softmax_scale = Some(f64::NAN));
    refuses!("window needs causal", window = Some(2), causal = false);
    refuses!("kv_lens is missing", block_table = Some(table.view()));
    refuses!("kv_lens holds 5", kv_lens = Some(five.view()));
    refuses!("block_table names page 1", block_table = Some(table.view()), kv_lens = Some(four.view()));
    refuses!("softcap is 0.0", softcap = Some(0.0));
    refuses!("softcap is NaN", softcap = Some(f64::NAN));
    refuses!("sinks has shape [1]", sinks = Some(scale.strided(0, &[1], &[1]).unwrap()));
    refuses!("sinks is i8", sinks = Some(x.view()));

    let [halves, floats] = [DType::BF16, DType::F32].map(|dtype| zeros(device, dtype, x.shape()));
    assert_refused(Attention::new(&x, &x, &x).run(device), "q is i8");
    assert_refused(Attention::new(&halves, &halves, &floats).run(device), "v is f32");
}

fn mla_expand(device: &Device) {
    let [hidden, down, up] = [&[1, 2, 8][..], &[8, 4], &[4, 6]].map(|shape| zeros(device, DType::F32, shape));
    assert_refused(MlaExpand::new(&hidden, &down, &up, &down).run(device), "w_up_v has shape [8, 4]");
    assert_refused(
        MlaExpand::new(&hidden, &down, &up, &up).run(device),
        "kv_heads is 4, but must divide the 6 columns",
    );
}

fn mla_attention(device: &Device) {
    let [q, cache, part, wide] =
        [&[1, 1, 2, 6][..], &[1, 4, 6], &[1, 4, 4], &[1, 1, 2, 600]].map(|shape| zeros(device, DType::F32, shape));
    let op = |q, latent, rank: usize| MlaAttention::new(q, latent, rank, 1.0);
    assert_refused(op(&q, &cache, 7).run(device), "rank is 7, but must be from 1 to the 6 channels of q");
    assert_refused(op(&wide, &cache, 540).run(device), "rank has R = 540, above the limit of 512");
    assert_refused(op(&wide, &cache, 512).run(device), "q has P = 88, above the limit of 64");
    assert_refused(op(&q, &part, 4).run(device), "latent has shape [1, 4, 4], but must be [B, Sk, R + P] = [1, 4, 6]");
    let half = zeros(device, DType::F16, cache.shape());
    assert_refused(op(&q, &half, 4).run(device), "latent is f16, but must have the type of q");

    let mut in_parts = op(&q, &part, 4);
    in_parts.rotated = Some(part.view());
    assert_refused(in_parts.run(device), "rotated has shape [1, 4, 4], but must be [B, Sk, P] = [1, 4, 2]");
    let [table, lengths] = [indices(device, &[1, 1], &[1]), indices(device, &[1], &[3])];
    let mut paged = op(&q, &cache, 4);
    paged.block_table = Some(table.view());
    assert_refused(paged.run(device), "kv_lens is missing");
    paged.kv_lens = Some(lengths.view());
    if !device.is_gpu() {
        assert_refused(paged.run(device), "block_table names page 1 at [0, 0], outside the 1 pages of latent");
    }
}

fn triangle_update(device: &Device) {
    let weights = crate::triangle::weights(&mut Random::new(0), 4, 3, false);
    let weights = Vec::from_iter(
        weights.iter().map(|(name, data)| (format!("block.{name}"), zeros(device, data.dtype, &data.shape))),
    );
    let build = |prefix: &str, count| {
        let mut options = TriangleOptions::default();
        options.prefix = prefix.into();
        TriangleUpdate::new(device, weights[..count].iter().map(|(name, tensor)| (name, tensor)), &options)
    };
    assert_refused(build("", 8), r#"layer_norm_in.weight is missing: such layers are under the prefixes ["block."]"#);
    assert_refused(build("block.", 7), "block.out_gate.weight is missing");
    let pair = zeros(device, DType::F32, &[1, 2, 3, 4]);
    assert_refused(build("block.", 8).unwrap().call(&pair).run(device), "pair has shape [1, 2, 3, 4]");
}

fn quantizing(device: &Device) {
    let x = zeros(device, DType::F32, &[1, 2, 2, 8]);
    let three = zeros(device, DType::F32, &[3]);
    assert_refused(QuantizeInt8::new(&three).run(device), "x has shape [3]");
    let mut op = QuantizeInt8::new(&x);
    op.scale = Some(three.view());
    assert_refused(op.run(device), "scale has shape [3]");

    for (dtype, slots, error) in [
        (DType::F16, [0, 1], "k_cache is f16"),
        (DType::I8, [0, 4], "slots names slot 4, outside the pool of 4"),
        (DType::I8, [2, 2], "slots names slot 2 twice"),
    ] {
        let [mut k, mut v] = [(); 2].map(|()| zeros(device, dtype, &[2, 2, 2, 8]));
        let [mut k_scale, mut v_scale] = [(); 2].map(|()| zeros(device, DType::F32, &[2]));
        let slots = indices(device, &[1, 2], &slots);
        assert_refused(
            AppendKvInt8::new(&x, &x, &mut k, &mut v, &mut k_scale, &mut v_scale, &slots).run(device),
            error,
        );
    }
}

fn mla_projection(device: &Device) {
    let float = |shape: &[usize]| zeros(device, DType::F32, shape);
    let norm = float(&[4]);
    let up = float(&[6, 4]);
    let hidden = float(&[1, 3, 8]);
    let angles = float(&[3, 1]);
    // `extra` names a fourth tensor.
    let build = |down: View, extra: Option<&str>| {
        let names = ["kv_a_proj_with_mqa.weight", "kv_a_layernorm.weight", "kv_b_proj.weight"].into_iter().chain(extra);
        MlaProjection::new(device, names.zip([down, norm.view(), up.view(), norm.view()]), &MlaOptions::new(2, 1))
    };
    assert_refused(build(float(&[5, 8]).view(), None), "kv_a_proj_with_mqa.weight has shape [5, 8]");
    let down = float(&[6, 8]);
    assert_refused(build(down.view(), Some("kv_b_proj.bias")), "kv_b_proj.bias is given");
    assert_refused(build(down.strided(0, &[1 << 28, 1 << 28], &[0, 0]).unwrap(), None), "out of memory");
    let layer = build(down.view(), None).unwrap();
    assert_refused(layer.compress(&hidden, &angles, &norm).run(device), "sin has shape [4]");
    assert_refused(layer.expand(&hidden).run(device), "latent has shape [1, 3, 8]");
}

fn layouts(device: &Device) {
    let x = zeros(device, DType::F32, &[1, 4, 2, 8]);
    let gate = zeros(device, DType::F32, &[1, 4, 2]);
    let mut out = zeros(device, DType::F32, &[64]);
    let transposed = x.strided(0, x.shape(), &[0, 1, 4, 8]).unwrap();
    assert_refused(
        LinearAttention::new(&x, transposed, &x, &gate).run(device),
        "k has strides [0, 1, 4, 8], but the last must be 1",
    );
    assert_refused(x.strided(1, x.shape(), &[0, 16, 8, 1]), "strides");
    assert_refused(Tensor::empty(device, DType::F32, &[1 << 40, 1 << 40]), "shape");
    let overlapping = out.strided_mut(0, x.shape(), &[0, 8, 8, 1]).unwrap();
    assert_refused(
        LinearAttention::new(&x, &x, &x, &gate).run_into(device, &mut [overlapping]),
        "out is written, but its strides",
    );
    // SAFETY: the call is refused before anything is written.
    let alias = unsafe { ViewMut::from_raw(device, x.view().address(), DType::F32, x.shape(), &[0, 16, 8, 1]) };
    assert_refused(
        LinearAttention::new(&x, &x, &x, &gate).run_into(device, &mut [alias.unwrap()]),
        "out is written, but overlaps q",
    );
}

fn workspaces(device: &Device) {
    let [hidden, weight, mut out] =
        [&[1, 2, 68][..], &[68, 68], &[1, 2, 2, 4, 17]].map(|shape| zeros(device, DType::F32, shape));
    let op = MlaExpand::new(&hidden, &weight, &weight, &weight);
    let mut workspace = zeros(device, DType::U8, &[16]);
    // SAFETY: nothing is launched.
    let result = unsafe { op.launch(device, &[out.view_mut()], &workspace.view_mut(), std::ptr::null_mut()) };
    assert_refused(result, "workspace has 16 bytes, but the call needs 544");
}
