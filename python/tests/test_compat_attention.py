"""`compat.sageattn` and `compat.scaled_dot_product_attention`, against PyTorch's own attention."""

import pytest
import torch
import torch.nn.functional as F
from plain import assert_close, float_attention_inputs, softmax_attention

from ferrokern.compat import sageattn, scaled_dot_product_attention


def tolerance(device):
    return 3e-2 if device == "cuda" else 2e-5  # Only a GPU quantizes.


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(20, 20), (7, 20), (20, 7)])
@pytest.mark.parametrize(
    ("outer", "enable_gqa"),
    [
        ([(2, 4)] * 3, False),
        ([()] * 3, False),
        ([(3,)] * 3, False),
        ([(2, 3, 2)] * 3, False),
        ([(2, 4), (1, 1), (1, 1)], False),
        ([(2, 1, 1), (3, 4), ()], False),
        ([(2, 4), (2, 2), (2, 2)], True),
        ([(2, 6), (1, 2), (2, 3)], True),
    ],
    ids=str,
)
def test_pytorchs_shapes_and_causal_mask(device, outer, enable_gqa, queries, keys, is_causal):
    inner = (queries, 32), (keys, 32), (keys, 24)
    inputs = [torch.randn(*a, *b) for a, b in zip(outer, inner, strict=True)]
    options = {"is_causal": is_causal, "scale": 0.2, "enable_gqa": enable_gqa}
    wanted = F.scaled_dot_product_attention(*(x.double() for x in inputs), **options)
    assert_close(scaled_dot_product_attention(*inputs, **options), wanted, tolerance(device))


def test_autocast_casts_as_it_does_for_pytorch(device):
    q, k, v = torch.randn(3, 2, 2, 20, 32)
    with torch.autocast(device, torch.bfloat16):
        got = scaled_dot_product_attention(q, k, v.bfloat16())
    assert got.dtype == torch.bfloat16
    assert_close(got, F.scaled_dot_product_attention(q, k, v), 3e-2)


@pytest.mark.parametrize("is_causal", [False, True])
def test_sageattn_in_both_layouts(device, is_causal):
    q, k, v = float_attention_inputs(2, 20)
    wanted, wanted_lse = softmax_attention(q / 2, k, v, is_causal)
    options = {"is_causal": is_causal, "sm_scale": 32**-0.5 / 2}
    got = sageattn(q, k, v, "NHD", **options, attn_mask=None, dropout_p=0.0, pv_accum_dtype="fp32")
    assert_close(got, wanted, tolerance(device))
    got, lse = sageattn(*(x.transpose(1, 2) for x in (q, k, v)), return_lse=True, **options)
    assert_close(got.transpose(1, 2), wanted, tolerance(device))
    assert_close(lse, wanted_lse, tolerance(device))


def test_both_compile_whole():
    def both(q, k):
        return sageattn(q, k, k), scaled_dot_product_attention(q, k[0], k[0], is_causal=True, enable_gqa=True)

    inputs = torch.randn(2, 4, 9, 16), torch.randn(2, 2, 5, 16)
    compiled = torch.compile(both, backend="eager", fullgraph=True, dynamic=True)
    assert all(map(torch.equal, compiled(*inputs), both(*inputs)))


def test_what_we_cannot_honour_raises():
    x, mask = torch.randn(2, 4, 6, 16), torch.ones(6, 6, dtype=torch.bool)
    for cause, call in [
        ("attn_mask", lambda: scaled_dot_product_attention(x, x, x, mask)),
        ("dropout_p", lambda: scaled_dot_product_attention(x, x, x, dropout_p=0.1)),
        ("key has 2 heads.*enable_gqa", lambda: scaled_dot_product_attention(x, x[:, :2], x[:, :2])),
        ("key has 3 heads", lambda: scaled_dot_product_attention(x, x[:, :3], x[:, :3], enable_gqa=True)),
        ("value has 5 tokens", lambda: scaled_dot_product_attention(x[:, :, :2], x, x[:, :, :5], is_causal=True)),
        ("batch shapes", lambda: scaled_dot_product_attention(x.repeat(2, 1, 1, 1), x, x)),
        ("query must be", lambda: scaled_dot_product_attention(x[0, 0, 0], x, x)),
        ("attn_mask", lambda: sageattn(x, x, x, attn_mask=mask)),
        ("dropout_p", lambda: sageattn(x, x, x, dropout_p=0.1)),
        ("scale", lambda: sageattn(x, x, x, scale=0.5)),
        ("tensor_layout", lambda: sageattn(x, x, x, "BHSD")),
        ("is_causal", lambda: sageattn(x[:, :, :2], x, x, is_causal=True)),
        ("k has shape", lambda: sageattn(x, x[0], x)),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
