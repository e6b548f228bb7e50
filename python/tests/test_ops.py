"""The Python package against plain PyTorch, on the CPU and on a GPU where there is one."""

import pytest
import torch
import torch.nn.functional as F
from plain import (
    assert_close,
    attention_inputs,
    boltz_weights,
    deepseek_weights,
    float_attention_inputs,
    linear_inputs,
    mixer,
    mixer_inputs,
    outgoing_update,
    recurrence,
    softmax_attention,
)

import ferrokern as fk


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 1e-2)])
def test_linear_attention(device, dtype, tolerance):
    inputs, initial = linear_inputs(2, 70, dtype), torch.randn(2, 2, 64, 64)
    before = initial.clone()
    out, state = fk.linear_attention(*inputs, rule="delta", initial_state=initial, return_state=True)
    assert (out.dtype, state.dtype) == (dtype, torch.float32)
    assert torch.equal(initial, before)
    for got, wanted in zip((out, state), recurrence(*inputs, initial), strict=True):
        assert_close(got, wanted, tolerance)


def test_a_pool_serves_inference_mode(device):
    with torch.inference_mode():
        pool = torch.zeros(1, 2, 64, 64)
        fk.linear_attention(*linear_inputs(1, 1), initial_state=pool, state_indices=torch.tensor([0]))
    assert pool.any()


def test_a_pool_is_updated_in_place(device):
    inputs, pool, slots = linear_inputs(2, 1), torch.randn(4, 2, 64, 64), torch.tensor([3, 1])
    wanted = pool.double()
    wanted_out, wanted[slots] = recurrence(*inputs, pool[slots])
    out, state = fk.linear_attention(*inputs, rule="delta", initial_state=pool, state_indices=slots, return_state=True)
    assert state is pool
    assert_close(out, wanted_out)
    assert_close(pool, wanted)
    with pytest.raises(ValueError, match="initial_state has strides"):
        fk.linear_attention(*inputs, initial_state=pool.mT, state_indices=slots)


def test_speculative_decoding_on_a_pool_of_16_bits(device):
    inputs, pool = linear_inputs(2, 2), torch.randn(6, 2, 64, 64, dtype=torch.bfloat16)
    slots = torch.tensor([[4, 0, 1], [2, -1, 3]])
    starts = torch.stack([pool[1], 0 * pool[2]])
    wanted = pool.double()
    wanted[[4, 2]] = recurrence(*(x[:, :1] for x in inputs), starts)[1]
    wanted_out, (wanted[0], _) = recurrence(*inputs, starts)
    options = {"state_indices": slots, "accepted": torch.tensor([3, 1]), "has_state": torch.tensor([True, False])}
    assert_close(fk.linear_attention(*inputs, rule="delta", initial_state=pool, **options), wanted_out)
    assert_close(pool, wanted, 2**-8)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-5), (torch.bfloat16, 1.5e-2)])
@pytest.mark.parametrize("tokens", [1, 70])
def test_gated_delta_mixer(device, tokens, dtype, tolerance):
    inputs = mixer_inputs(2, tokens, dtype)
    history, state = torch.randn(2, 3, 80).mT, torch.randn(2, 4, 8, 12)  # vLLM's history has its channels contiguous.
    wanted = mixer(*inputs, history, state)
    out = fk.gated_delta_mixer(*inputs, key_heads=2, conv_state=history, state=state)
    for got, right in zip((out, history, state), wanted, strict=True):
        assert_close(got, right, tolerance)
    assert_close(fk.gated_delta_mixer(*inputs, key_heads=2), mixer(*inputs, 0 * history, 0 * state)[0], tolerance)
    with pytest.raises(ValueError, match="conv_state is missing"):
        fk.gated_delta_mixer(*inputs, key_heads=2, state=state)


def test_int8_attention(device):
    inputs = attention_inputs(2, 40)
    codes, scales = inputs[:3], inputs[3:]
    q, k, v = ((x.double() * scale[..., None]).transpose(1, 2) for x, scale in zip(codes, scales, strict=True))
    wanted = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    out, lse = fk.int8_attention(*codes, *scales, return_lse=True)
    assert_close(out, wanted)
    assert_close(lse[:, :2, 0], (q[:, :2, 0] * k[:, :1, 0]).sum(-1) / 32**0.5)
    assert_close(fk.int8_attention(*codes, *scales, out_dtype=torch.float16), wanted, 1e-3)


@pytest.mark.parametrize(("softcap", "has_sinks"), [(0.5, False), (None, True), (0.5, True)])
def test_int8_attention_with_softcap_and_sinks(device, softcap, has_sinks):
    inputs = attention_inputs(2, 40)
    floats = [codes * scale[..., None].double() for codes, scale in zip(inputs[:3], inputs[3:], strict=True)]
    options = {"softcap": softcap, "sinks": 2 + torch.randn(4) if has_sinks else None}
    got = fk.int8_attention(*inputs, return_lse=True, **options)
    for ours, wanted in zip(got, softmax_attention(*floats, causal=True, **options), strict=True):
        assert_close(ours, wanted, 4e-5 if softcap else 2e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize(
    ("causal", "softcap", "has_sinks"), [(False, None, False), (True, 0.5, False), (True, None, True)]
)
def test_attention(device, dtype, tolerance, causal, softcap, has_sinks):
    inputs = float_attention_inputs(2, 40, dtype)
    options = {"causal": causal, "softcap": softcap, "sinks": 2 + torch.randn(4) if has_sinks else None}
    got = fk.attention(*inputs, return_lse=True, **options)
    assert [x.dtype for x in got] == [dtype, torch.float32]
    for ours, wanted in zip(got, softmax_attention(*inputs, **options), strict=True):
        assert_close(ours, wanted, 3e-2 if device == "cuda" else tolerance)  # Only a GPU quantizes.


def test_mla_expand(device):
    hidden, down, ups = torch.randn(2, 5, 24), torch.randn(8, 24).T, torch.randn(2, 8, 12)
    wanted = torch.einsum("bsm,mr,prn->bspn", hidden.double(), down.double(), ups.double()).unflatten(-1, (3, 4))
    assert_close(fk.mla_expand(hidden, down, *ups, kv_heads=3), wanted)


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
def test_triangle_update(device, batch):
    weights = boltz_weights()
    checkpoint = {f"block.{name}": weight for name, weight in weights.items()} | {"block.step": torch.zeros(1).double()}
    update = fk.TriangleUpdate(checkpoint, prefix="block.", direction="outgoing")
    pair = torch.randn(*reversed(batch), 5, 5, 8).permute(*reversed(range(len(batch))), -3, -2, -1)
    mask = torch.rand(*batch, 5, 5) < 0.8
    assert_close(update(pair, mask, residual=True), pair + outgoing_update(weights, pair, mask))


def test_quantize_int8(device):
    x = torch.randn(2, 5, 16, 3).mT
    for per, dims in [("head", (0, 1, 3)), ("token", 3)]:
        codes, scale = fk.quantize_int8(x, per)
        assert_close(scale, x.abs().amax(dims) / 127, 1e-7)
        assert torch.equal(codes, (x / scale[..., None]).round().to(torch.int8))
        again, given = fk.quantize_int8(x, scale=scale)
        assert given is scale and torch.equal(again, codes)


def test_append_kv_int8(device):
    (k, v), slots = torch.randn(2, 1, 3, 2, 16), torch.tensor([[5, -1, 2]])
    k_cache, v_cache = torch.zeros(2, 2, 4, 2, 16, dtype=torch.int8)
    k_scale, v_scale = torch.zeros(2, 4, 2), torch.tensor(0.02).expand(2)
    fk.append_kv_int8(k, v, k_cache, v_cache, k_scale, v_scale, slots)
    wanted = *fk.quantize_int8(k, "token"), fk.quantize_int8(v, scale=v_scale)[0]
    for stored, new in zip((k_cache, k_scale, v_cache), wanted, strict=True):
        rows = stored.flatten(0, 1)
        assert torch.equal(rows[[5, 2]], new[0, [0, 2]]) and not rows[[0, 1, 3, 4, 6, 7]].any()


@pytest.mark.parametrize("fp8", [False, True])
def test_mla_projection(device, fp8):
    weights, hidden, angles = deepseek_weights(), torch.randn(2, 5, 24), torch.randn(5, 4)
    down, norm, up = (weight.double() for weight in weights.values())
    if fp8:
        codes = up.to(torch.float8_e4m3fn)
        weights |= {"kv_b_proj.weight": codes, "kv_b_proj.weight_scale_inv": torch.full((1, 1), 0.25)}
        up = codes.double() * 0.25
    layer, cos, sin = fk.MlaProjection(weights, kv_heads=2, v_dim=4), angles.cos(), angles.sin()

    latent, pairs = (hidden.double() @ down.T).split([16, 8], -1)
    latent, x, y = F.rms_norm(latent, [16], norm, 1e-6), pairs[..., ::2], pairs[..., 1::2]
    rotated = torch.cat([x * cos - y * sin, y * cos + x * sin], -1)
    k, v = (latent @ up.T).unflatten(-1, (2, 16)).split([12, 4], -1)
    wanted = torch.cat([latent, rotated], -1), torch.cat([k, rotated[:, :, None].expand(2, 5, 2, 8)], -1), v

    latent = layer.compress(hidden, cos, sin)
    apart = layer.expand(*latent.split([16, 8], -1))
    for outputs in [layer(hidden, cos, sin), (latent, *layer.expand(latent)), (latent, *apart)]:
        for got, right in zip(outputs, wanted, strict=True):
            assert_close(got, right)


def test_errors_name_the_argument(device):
    q, k, v, gate, _ = linear_inputs(1, 4)
    with pytest.raises(ValueError, match="gate has shape"):
        fk.linear_attention(q, k, v, gate[:, :2])
    with pytest.raises(ValueError, match="rule is .* additive or delta"):
        fk.linear_attention(q, k, v, gate, rule="hebbian")
    with pytest.raises(TypeError, match="k is torch.float64"):
        fk.linear_attention(q, k.double(), v, gate)
    with pytest.raises(TypeError, match="layer_norm_in.weight is torch.float64"):
        fk.TriangleUpdate({"layer_norm_in.weight": torch.ones(4).double()})
    with pytest.raises(TypeError, match="v is None"):
        fk.linear_attention(q, k, None, gate)
    with pytest.raises(TypeError, match="argument 'gate'"):
        fk.linear_attention(q, k, v, 0.5)
    with pytest.raises(TypeError, match="argument 'scale'"):
        fk.linear_attention(q, k, v, gate, scale="1")
    with pytest.raises(ValueError, match="meta"):
        fk.linear_attention(q, k, v, gate.to("meta"))
    with pytest.raises(TypeError, match="causal is None"):
        fk.int8_attention(*attention_inputs(1, 4), causal=None)
