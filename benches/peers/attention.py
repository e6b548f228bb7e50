"""Both attentions beside FlashAttention and cuDNN. Beside codes, those get their inputs converted for free."""

from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import ferrokern as fk

from .harness import BF16, F32, Call, Harness, peer

# B, S, Hk and D, with 32 heads.
PREFILLS = [(4, 4096, 32, 128), (1, 16384, 32, 128), (4, 4096, 8, 128), (16, 1024, 32, 128), (8, 2048, 32, 64)]
DECODES = [(64, 4096, 8, 128), (1, 131072, 8, 128)]
# B, S, H, Hk, D and whether it is causal. The last two are a video model's and an image model's.
FLOATS = [(4, 4096, 32, 8, 128, 1), (1, 16384, 32, 8, 128, 1), (16, 1024, 32, 32, 128, 1)]
FLOATS += [(1, 32760, 12, 12, 128, 0), (2, 4429, 24, 24, 64, 0)]
# Decodes, prefills, the queries of each prefill, and every sequence's keys.
BATCHES = [(64, 1, 2048, 4096), (255, 1, 3900, 4096), (0, 4, 4096, 4096), (0, 1, 64, 131072)]
FLOAT_TOLERANCE = 3e-2
TOLERANCES = {BF16: 3e-3, F32: 2e-5}
PAGE = 16


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, *, causal: bool = True) -> Tensor:
    with sdpa_kernel(backend):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(
            q, k, v, is_causal=causal and q.shape[2] > 1, enable_gqa=q.shape[1] > k.shape[1]
        ).transpose(1, 2)


def plain(q: Tensor, k: Tensor, v: Tensor, *, causal: bool = True) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    return sdpa(SDPBackend.EFFICIENT_ATTENTION if q.is_cuda else SDPBackend.MATH, q, k, v, causal=causal)


def draw(shapes: list[tuple[int, ...]], per: Any) -> tuple[list[Tensor], list[Tensor]]:
    """The codes of q, k and v followed by their scales, and the floats that those stand for."""
    codes, scales = zip(*(fk.quantize_int8(torch.randn(shape), per) for shape in shapes), strict=True)
    return [*codes, *scales], [x * scale[..., None] for x, scale in zip(codes, scales, strict=True)]


def dense(harness: Harness, shape: tuple[int, ...], dtype: torch.dtype = BF16, per: str = "head") -> None:
    b, sq, sk, h, hk, d = shape
    inputs, floats = draw([(b, sq, h, d), (b, sk, hk, d), (b, sk, hk, d)], per)
    halves = [x.to(BF16) for x in floats]
    calls: dict[str, Call] = {"ferrokern": partial(fk.int8_attention, *inputs, out_dtype=dtype)}
    calls["fa2-bf16"] = partial(sdpa, SDPBackend.FLASH_ATTENTION, *halves)
    if dtype == F32:
        calls["sdpa-f32"] = partial(sdpa, SDPBackend.EFFICIENT_ATTENTION, *floats)
    else:
        # With no number of splits, it chooses its own.
        flash3 = partial(peer("fa3_fwd_interface.flash_attn_func"), causal=True, num_splits=int(sq > 1))
        calls["cudnn-bf16"], calls["fa3-bf16"] = (
            partial(sdpa, SDPBackend.CUDNN_ATTENTION, *halves),
            partial(flash3, *halves),
        )
        calls["fa3-fp8"] = partial(flash3, *(x.to(torch.float8_e4m3fn) for x in floats))
    # Half the scores are masked, and a product in int8 costs half of one in 16 bits.
    work = 3 * inputs[0].numel() + 2 * inputs[1].numel(), 1.5 * b * h * sq * sk * d
    name = f"attention {str(dtype)[6:]} B{b} Sq{sq} Sk{sk} H{h}/{hk} D{d}, scales per {per}"
    harness.row(name, work, plain(*floats), TOLERANCES[dtype], calls, graph=dtype == F32 or sq == 1)


def paged(harness: Harness, b: int, s: int, hk: int, d: int) -> None:
    """As servers decode: shuffled pages, scales per token, and uneven lengths whose mean is `s`."""
    lengths, width = s // 2 + s * (2 * torch.arange(b) + 1) // (2 * b), 3 * s // 2 // PAGE + 1
    inputs, (q, k, v) = draw([(b, 1, 32, d), *[(b * width, PAGE, hk, d)] * 2], "token")
    table = torch.randperm(b * width).view(b, width)
    rows = [plain(q[i, None], *(x[table[i]].flatten(0, 1)[None, : lengths[i]] for x in (k, v))) for i in range(b)]
    ours = partial(fk.int8_attention, *inputs, block_table=table, kv_lens=lengths, out_dtype=BF16)
    name, work = f"attention paged B{b} Sk{s} H32/{hk} D{d}", (2 * b * s * hk * (d + 4), 0)
    harness.row(name, work, torch.cat(rows), TOLERANCES[BF16], {"ferrokern": ours}, graph=True)


def mixed(harness: Harness, decodes: int, prefills: int, queries: int, keys: int) -> None:
    """A server's batch over shuffled pages, with scales per token. FlashAttention-3 gets a dense cache."""
    lengths = [1] * decodes + [queries] * prefills
    pages = len(lengths) * keys // PAGE
    inputs, (q, k, v) = draw([(1, sum(lengths), 32, 128), *[(pages, PAGE, 8, 128)] * 2], "token")
    table = torch.randperm(pages).view(len(lengths), -1)
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    kv_lens = torch.full((len(lengths),), keys, dtype=torch.int32)
    k, v = (x[table].flatten(1, 2) for x in (k, v))
    wanted = []
    for rows, own_k, own_v in zip(q[0].split(lengths), k, v, strict=True):
        scores = torch.einsum("qhgd,khd->hgqk", rows.unflatten(1, (8, 4)), own_k) / 128**0.5
        scores.masked_fill_(torch.ones(len(rows), keys, dtype=torch.bool).triu(keys - len(rows) + 1), -torch.inf)
        wanted.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), own_v).flatten(1, 2))

    ours = partial(fk.int8_attention, *inputs, cu_seqlens_q=bounds, block_table=table, kv_lens=kv_lens, out_dtype=BF16)
    flash3 = partial(peer("fa3_fwd_interface.flash_attn_with_kvcache"), q[0].to(BF16), k.to(BF16), v.to(BF16))
    calls: dict[str, Call] = {"ferrokern": lambda: ours()[0]}
    calls["fa3-bf16"] = partial(flash3, cache_seqlens=kv_lens, cu_seqlens_q=bounds, max_seqlen_q=queries, causal=True)
    work = 2 * inputs[1].numel(), 3 * 32 * 128 * sum(length * (keys - length / 2) for length in lengths)
    name = f"attention paged, {decodes} decodes and {prefills} of {queries} queries on {keys} keys"
    harness.row(name, work, torch.cat(wanted), TOLERANCES[BF16], calls, graph=True)


def from_floats(harness: Harness, b: int, s: int, h: int, hk: int, d: int, causal: int) -> None:
    """bf16 in and out, with every pass that quantizes."""
    q, k, v = (torch.randn(b, s, heads, d, dtype=BF16) for heads in (h, hk, hk))
    calls: dict[str, Call] = {
        "ferrokern": partial(fk.attention, q, k, v, causal=bool(causal)),
        "fa2-bf16": partial(sdpa, SDPBackend.FLASH_ATTENTION, q, k, v, causal=bool(causal)),
        "cudnn-bf16": partial(sdpa, SDPBackend.CUDNN_ATTENTION, q, k, v, causal=bool(causal)),
        "fa3-bf16": partial(peer("fa3_fwd_interface.flash_attn_func"), q, k, v, causal=bool(causal)),
    }
    name = f"attention on floats B{b} S{s} H{h}/{hk} D{d}, {'causal' if causal else 'full'}"
    wanted = plain(q.float(), k.float(), v.float(), causal=bool(causal))
    harness.row(name, (0, b * h * s * s * d * (1.5 if causal else 3)), wanted, FLOAT_TOLERANCE, calls)


def quantize(harness: Harness, shape: tuple[int, ...]) -> None:
    x = torch.randn(shape, dtype=BF16)
    # A division by a number would multiply by its reciprocal, and so round ties otherwise.
    scale = x.float().abs().amax(3) / torch.full(shape[:3], 127.0)
    wanted, work = ((x.float() / scale[..., None]).round(), scale), (3 * x.numel() + scale.nbytes, 0)
    harness.row(f"quantize per token {shape}", work, wanted, 0, {"ferrokern": partial(fk.quantize_int8, x, "token")})


def run(harness: Harness) -> None:
    for b, s, hk, d in harness.sizes(PREFILLS, (2, 20, 8, 16)):
        dense(harness, (b, s, s, 32, hk, d))
    for b, s, hk, d in harness.sizes(PREFILLS[2:3], (2, 32, 8, 16)):
        dense(harness, (b, s, s, 32, hk, d), per="token")
    for batch in harness.sizes(BATCHES, (2, 1, 20, 32)):
        mixed(harness, *batch)
    for sizes in harness.sizes(FLOATS, (2, 20, 4, 2, 16, 1)):
        from_floats(harness, *sizes)
    for b, s, hk, d in harness.sizes(DECODES, (2, 40, 8, 16)):
        dense(harness, (b, 1, s, 32, hk, d))
        paged(harness, b, s, hk, d)
    for shape in harness.sizes([(4, 4096, 32, 128)], (2, 3, 4, 16)):
        quantize(harness, shape)
    dense(harness, (2, 72, 72, 4, 4, 32), F32)
