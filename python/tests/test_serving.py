"""What servers do to the ops: huge tensors, huge grids, ragged batches under load, and threads.

On the CPU these run at small sizes, which checks the tests themselves and the Python layer.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from plain import assert_close, attention_inputs, boltz_weights, deepseek_weights, linear_inputs

import ferrokern as fk

pytestmark = pytest.mark.usefixtures("no_grad")

BF16 = torch.bfloat16
both_tiers = pytest.mark.parametrize("precision", ["fast", "exact"])


@pytest.fixture
def count(device):
    """How many parts of a size reach past 2^31 elements."""
    if device == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 64 << 30:
            pytest.skip("needs 64 GiB on the GPU")
    return lambda part, total=2**31: total // part + 2 if device == "cuda" else 3


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


@both_tiers
def test_the_far_end_of_linear_attention(count, precision):
    batch = count(128 * 32 * 64)
    x, gate = torch.randn(batch, 128, 32, 64, dtype=BF16), torch.rand(batch, 128, 32)
    options = {"rule": "delta", "normalize_qk": True, "precision": precision}
    for packed in (False, True):
        inputs = [tensor.flatten(0, 1)[None] if packed else tensor for tensor in (x, x, x, gate)]
        out = fk.linear_attention(*inputs, cu_seqlens=128 * torch.arange(batch + 1) if packed else None, **options)
        wanted = fk.linear_attention(*[x[-1:].cpu()] * 3, gate[-1:].cpu(), **options)
        assert_close(out[-1:, -128:].cpu(), wanted, 1e-2)


def test_the_last_slot_of_a_huge_state_pool(count):
    pool, inputs = torch.randn(count(2 * 64 * 64), 2, 64, 64), linear_inputs(1, 1)
    wanted = fk.linear_attention(*inputs, initial_state=pool[-1:].clone(), return_state=True)
    assert_close(
        fk.linear_attention(*inputs, initial_state=pool, state_indices=torch.tensor([len(pool) - 1])), wanted[0]
    )
    assert_close(pool[-1:], wanted[1])


@both_tiers
def test_the_far_end_of_quantizing_and_attention(count, precision):
    x = torch.randn(count(128 * 32 * 64), 128, 32, 64, dtype=BF16)
    (quantized, scale), last = fk.quantize_int8(x, "token"), fk.quantize_int8(x[-1:].cpu(), "token")
    assert torch.equal(quantized[-1:].cpu(), last[0])
    out = fk.int8_attention(*[quantized] * 3, *[scale] * 3, out_dtype=BF16, precision=precision)
    assert_close(out[-1:].cpu(), fk.int8_attention(*[last[0]] * 3, *[last[1]] * 3), 3e-3)


@pytest.mark.parametrize("queries", [1, 32])
def test_a_million_keys_do_not_drift(device, queries):
    """The tensor cores truncate their sums, which shows most where all values have one sign."""
    keys = 2**20 if device == "cuda" else 50
    inputs = [codes(1, queries, 1, 64), *codes(2, 1, keys, 1, 64), *torch.full((3, 1), 0.01)]
    inputs[2] &= 127
    assert_close(
        fk.int8_attention(*inputs, precision="fast").cpu(), fk.int8_attention(*(x.cpu() for x in inputs)), 1e-3
    )


def test_the_last_page_of_a_pool_past_4_gib(count):
    pages, (k, v) = count(16 * 8 * 128, 2**32), torch.randn(2, 1, 16, 8, 128)
    cache = [torch.zeros(pages, 16, 8, 128, dtype=torch.int8) for _ in "kv"] + [torch.zeros(pages, 16, 8) for _ in "kv"]
    fk.append_kv_int8(k, v, *cache, 16 * (pages - 1) + torch.arange(16)[None])
    (q, q_scale), (k, k_scale), (v, v_scale) = (
        fk.quantize_int8(x, "token") for x in (torch.randn(1, 1, 32, 128), k, v)
    )
    where = {"block_table": torch.tensor([[pages - 1]]), "kv_lens": torch.tensor([16])}
    out = fk.int8_attention(q, *cache[:2], q_scale, *cache[2:], **where)
    assert_close(out, fk.int8_attention(q, k, v, q_scale, k_scale, v_scale))


@both_tiers
def test_the_last_page_of_a_huge_latent_cache(count, precision):
    q, pages = torch.randn(1, 1, 16, 576, dtype=BF16), torch.randn(count(64 * 576), 64, 576, dtype=BF16)
    where = {"block_table": torch.tensor([[len(pages) - 1]]), "kv_lens": torch.tensor([64]), "precision": precision}
    out = fk.mla_attention(q, pages, rank=512, softmax_scale=0.04, **where)
    assert_close(out.cpu(), fk.mla_attention(q.cpu(), pages[-1:].cpu(), rank=512, softmax_scale=0.04), 1e-2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.float32, 2e-5)])
def test_long_rows_of_a_latent_cache_do_not_drift(device, dtype, tolerance):
    batch, keys = (300, 2**20) if device == "cuda" else (2, 100)  # Each sequence is more than a block's share.
    q, cache = torch.randn(1, 1, 1, 16, dtype=dtype), 1 + torch.rand(1, keys, 16, dtype=dtype)
    wanted = (0.1 * q[0].double() @ cache.double().mT).softmax(-1) @ cache[..., :8].double()
    out = fk.mla_attention(q.repeat(batch, 1, 1, 1), cache.repeat(batch, 1, 1), rank=8, softmax_scale=0.1)
    assert_close(out, wanted.expand_as(out), tolerance)


@both_tiers
def test_the_far_end_of_mla(count, precision):
    hidden = torch.randn(1, count(1024), 1024, dtype=BF16)
    weights = [torch.randn(shape, dtype=BF16) for shape in [(1024, 64), (64, 512), (64, 512)]]
    wanted = fk.mla_expand(*(x.cpu() for x in (hidden[:, -2:], *weights)))
    assert_close(fk.mla_expand(hidden, *weights, precision=precision)[:, -2:].cpu(), wanted, 1e-2)

    shapes = {"kv_a_proj_with_mqa": (80, 1024), "kv_a_layernorm": (64,), "kv_b_proj": (8 * 240, 64)}
    weights, angles = {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}, hidden[..., :8]
    layer = fk.MlaProjection(weights, kv_heads=8, v_dim=128, precision=precision)
    wanted = layer(hidden[:, -2:].clone(), angles[:, -2:], angles[:, -2:])
    for got, right in zip(layer(hidden, angles, angles), wanted, strict=True):
        assert_close(got[:, -2:], right, 1e-2)


def test_the_last_rows_of_a_huge_pair(device, count):
    size = 4100 if count(1) > 3 else 9
    w = {name: weight / weight.shape[-1] ** 0.5 for name, weight in boltz_weights(128, 128).items()}
    pair = torch.randn(size, size, 128, dtype=BF16)
    out = fk.TriangleUpdate(w, direction="outgoing")(pair)

    # In the outgoing direction, the last corner of the result needs only the last rows of the pair.
    x = F.layer_norm(pair[-8:].float(), [128], w["norm_in.weight"])
    a, b = (x @ w["p_in.weight"].T * (x @ w["g_in.weight"].T).sigmoid()).chunk(2, -1)
    m = F.layer_norm(torch.einsum("ikh,jkh->ijh", a, b), [128], w["norm_out.weight"])
    assert_close(out[-8:, -8:], (x[:, -8:] @ w["g_out.weight"].T).sigmoid() * (m @ w["p_out.weight"].T), 1e-2)


@both_tiers
@pytest.mark.parametrize("tokens", [1, 20])
def test_more_than_65535_sequences(device, tokens, precision):
    batch = 70_000 if device == "cuda" else 3
    bounds = tokens * torch.arange(batch + 1)

    def holds(op, inputs, *packings, tolerance=1e-2):
        wanted = op(*(x[-1:] for x in inputs))
        assert_close(op(*inputs)[-1:], wanted, tolerance)
        for packing in packings:
            assert_close(op(*(x.flatten(0, 1)[None] for x in inputs), **packing)[:, -tokens:], wanted, tolerance)

    holds(fk.nn.LinearAttention(precision=precision), linear_inputs(batch, tokens, BF16), {"cu_seqlens": bounds})
    packing = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
    holds(fk.nn.Int8Attention(precision=precision), attention_inputs(batch, tokens), packing, tolerance=1e-3)
    holds(fk.nn.TriangleUpdate(64, 64, precision=precision), [torch.randn(batch, 2, 2, 64, dtype=BF16)])
    on_latent = partial(fk.mla_attention, rank=16, softmax_scale=0.2, precision=precision)
    holds(on_latent, [torch.randn(batch, 1, 2, 24, dtype=BF16), torch.randn(batch, tokens, 24, dtype=BF16)])
    layer = fk.MlaProjection(deepseek_weights(), kv_heads=2, v_dim=4, precision=precision)
    holds(lambda x: layer(x, x[..., :4], x[..., 4:8])[1], [torch.randn(batch, tokens, 24, dtype=BF16)])


def ragged_calls(lengths, heads):
    """Calls of each op on a packed batch that has empty sequences."""
    tokens, bounds = sum(lengths), torch.tensor([0, *lengths]).cumsum(0)
    x, gate = torch.randn(3, 1, tokens, heads, 128, dtype=BF16), torch.rand(1, tokens, heads) ** 0.1
    states = {"initial_state": torch.randn(len(lengths), heads, 128, 128), "return_state": True, "cu_seqlens": bounds}
    (q, k, v), scale = codes(3, 1, tokens, heads, 128), 0.02 * torch.rand(1, tokens, heads)
    one_each, update = torch.arange(len(lengths) + 1), fk.nn.TriangleUpdate(128, 128).bfloat16()
    update.requires_grad_(False)  # Other threads have their own `no_grad`.
    pair, weight = torch.randn(1, 2 * heads, 2 * heads, 128, dtype=BF16), torch.randn(128, 128, dtype=BF16)
    first = slice(len(lengths))
    latent, kv_lens = torch.randn(len(lengths), max(lengths), 576, dtype=BF16), torch.tensor(lengths)
    absorbed = torch.randn(len(lengths), 1, heads, 576, dtype=BF16)
    return [
        lambda: fk.linear_attention(*x, gate, gate, rule="delta", normalize_qk=True, **states),
        lambda: fk.linear_attention(*x, gate, **states),
        lambda: fk.int8_attention(q, k, v, *[scale] * 3, out_dtype=BF16, cu_seqlens_q=bounds, cu_seqlens_k=bounds),
        lambda: fk.int8_attention(
            q[:, first], k, v, scale[:, first], scale, scale, cu_seqlens_q=one_each, cu_seqlens_k=bounds
        ),
        lambda: fk.quantize_int8(x[0]),
        lambda: update(pair),
        lambda: fk.mla_expand(x[0].flatten(1, 2), weight, weight, weight),
        lambda: fk.mla_attention(absorbed, latent, rank=512, softmax_scale=0.04, kv_lens=kv_lens),
    ]


def same_bits(got, wanted):
    return torch.equal(got, wanted) if isinstance(got, torch.Tensor) else all(map(torch.equal, got, wanted))


def own_stream(device):
    return torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext()


def test_ragged_batches_give_the_same_bits_under_load(device):
    on_gpu = device == "cuda"
    load = torch.randn((4096, 4096) if on_gpu else (4, 4), dtype=BF16)
    for call in (
        ragged_calls([1003, 0, 977, 1024, 1, 1100, 0, 959, 1001, 990], 48) if on_gpu else ragged_calls([5, 0, 2], 2)
    ):
        wanted = call()
        for run in range(200 if on_gpu else 2):
            with own_stream(device):
                for _ in range(4 * (run % 2)):
                    load @ load
            assert same_bits(call(), wanted)


def test_eight_threads_on_their_own_streams(device):
    """Run alone, as `pytest -k eight_threads`, it starts with no kernel loaded."""
    calls = ragged_calls([700, 0, 130], 8) if device == "cuda" else ragged_calls([5, 0, 2], 2)
    getattr(torch, device).synchronize()

    def work(first):
        with own_stream(device):
            results = {index: calls[index]() for index in [(first + step) % len(calls) for step in range(len(calls))]}
            getattr(torch, device).synchronize()
            return results

    with ThreadPoolExecutor(8) as threads:
        for results in list(threads.map(work, range(8))):
            assert all(same_bits(result, calls[index]()) for index, result in results.items())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_next_call_works_after_a_failure():
    with torch.device("cuda"):
        q, k, v, gate, _ = linear_inputs(1, 20)
    wanted = fk.linear_attention(q, k, v, gate)
    with pytest.raises(ValueError, match="gate is in host memory"):
        fk.linear_attention(q, k, v, gate.cpu())
    with pytest.raises(torch.cuda.OutOfMemoryError):
        fk.linear_attention(*(x.expand(2**30, *x.shape[1:]) for x in (q, k, v, gate.contiguous())))
    assert torch.equal(fk.linear_attention(q, k, v, gate), wanted)
