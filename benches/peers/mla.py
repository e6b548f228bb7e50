"""MLA's projections beside cuBLAS and torch.compile, attention on its cache beside FlashMLA, and a layer's decode."""

import copy
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ferrokern as fk

from .harness import BF16, F32, TOLERANCES, Call, Harness, compiled, peer
from .hybrids import TOLERANCE as LAYER_TOLERANCE
from .models import TINY

# T, M, R, H and D.
SHAPES = [(8192, 7168, 512, 128, 128), (16384, 2048, 512, 16, 128), (16384, 2560, 256, 40, 64)]
SHAPES += [(65536, 1024, 128, 8, 64), (64, 7168, 512, 128, 128)]
# The token counts between those, at the sizes of DeepSeek-V3 and V2-Lite.
TOKENS = (1, 4, 16, 128, 256, 400, 600, 800, 1100, 1700, 2900)
SHAPES += [(t, m, 512, h, 128) for m, h in [(7168, 128), (2048, 16)] for t in TOKENS]


def expand(harness: Harness, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    t, m, r, h, d = shape
    hidden, down = torch.randn(1, t, m, dtype=dtype), (torch.randn(m, r) / m**0.5).to(dtype)
    ups = [(torch.randn(r, h * d) / r**0.5).to(dtype) for _ in range(2)]
    both = torch.cat(ups, 1)  # cuBLAS gets this for free.
    calls: dict[str, Call] = {"ferrokern": partial(fk.mla_expand, hidden, down, *ups, kv_heads=h)}
    calls["cublas"] = lambda: (hidden @ down @ both).view(1, t, 2, h, d)
    wanted, sides = (hidden.float() @ down.float() @ both.float()).view(1, t, 2, h, d), m + 2 * h * d
    name, work = f"mla {str(dtype)[6:]} T{t} M{m} R{r} H{h} D{d}", ((t + r) * sides * dtype.itemsize, 2 * t * r * sides)
    harness.row(name, work, wanted, TOLERANCES[dtype], calls, graph=t < 512)


def plain(hidden: Tensor, cos: Tensor, sin: Tensor, down: Tensor, norm: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    latent, pairs = F.linear(hidden, down).split([512, 64], -1)
    latent, x, y = F.rms_norm(latent, [512], norm, 1e-6), pairs[..., ::2], pairs[..., 1::2]
    rotated = torch.cat([x * cos - y * sin, y * cos + x * sin], -1).to(hidden.dtype)
    k, v = F.linear(latent, up).unflatten(-1, (-1, 256)).chunk(2, -1)
    return torch.cat([latent, rotated], -1), torch.cat([k, rotated[:, :, None].expand(*k.shape[:3], 64)], -1), v


def project(harness: Harness, t: int, m: int, h: int) -> None:
    """With the rank and the heads of DeepSeek's models."""
    weights = {
        "kv_a_proj_with_mqa.weight": (torch.randn(576, m) / m**0.5).to(BF16),
        "kv_a_layernorm.weight": torch.rand(512, dtype=BF16) + 0.5,
        "kv_b_proj.weight": (torch.randn(256 * h, 512) / 512**0.5).to(BF16),
    }
    angles = 6 * torch.rand(t, 32)
    inputs = [torch.randn(1, t, m, dtype=BF16), angles.cos(), angles.sin(), *weights.values()]
    ours = fk.MlaProjection(weights, kv_heads=h, v_dim=128, dtype=BF16)
    calls: dict[str, Call] = {"ferrokern": partial(ours, *inputs[:3]), "compiled": partial(compiled(plain), *inputs)}
    work = 2 * t * (m + 576 + 320 * h), 2 * t * (576 * m + 512 * 256 * h)
    harness.row(f"projection T{t} M{m} H{h}", work, plain(*(x.float() for x in inputs)), TOLERANCES[BF16], calls)


def attend(harness: Harness, b: int, s: int, h: int) -> None:
    """A decode step, in pages of 64 in random order."""
    q, pages = torch.randn(b, 1, h, 576, dtype=BF16), torch.randn(b * s // 64, 64, 1, 576, dtype=BF16)
    table = torch.randperm(len(pages), dtype=torch.int32).view(b, -1)
    inputs = q, pages, table, torch.full((b,), s, dtype=torch.int32), 512
    keys = pages[table].flatten(1, 3).float()
    wanted = (q[:, 0].float() @ keys.mT / 24).softmax(-1) @ keys[..., :512]
    schedule = cache(peer("flash_mla.get_mla_metadata"))  # FlashMLA fills it in at its first call.
    calls: dict[str, Call] = {
        "ferrokern": partial(fk.compat.flash_mla_with_kvcache, *inputs),
        "flash-mla": lambda: peer("flash_mla.flash_mla_with_kvcache")(*inputs, *schedule(), use_legacy=True),
    }
    work = pages.nbytes, 2 * b * s * h * (576 + 512)
    harness.row(f"mla attention B{b} S{s} H{h}", work, wanted[:, None], TOLERANCES[BF16], calls, graph=True)


def decode(harness: Harness, batch: int, tokens: int) -> None:
    """One step of the attention of a DeepSeek-V3 layer, on a dynamic cache."""
    config = peer("transformers.DeepseekV3Config")(**(TINY if harness.dry_run else {}), attn_implementation="sdpa")
    theirs = "transformers.models.deepseek_v3.modeling_deepseek_v3"
    layer = peer(f"{theirs}.DeepseekV3Attention")(config, 0).to(BF16).eval()
    patched = copy.deepcopy(layer)
    fk.patch(patched)
    hidden = torch.randn(batch, 1, config.hidden_size, dtype=BF16)
    angles = peer(f"{theirs}.DeepseekV3RotaryEmbedding")(config)(hidden, torch.full((1, 1), tokens))
    kept = peer("transformers.DynamicCache")()
    kept.update(*[torch.randn(batch, 1, tokens, width, dtype=BF16) for width in (512, 64)], 0)
    earlier = kept.layers[0].keys, kept.layers[0].values

    def step(layer: Any) -> Any:
        kept.layers[0].keys, kept.layers[0].values = earlier
        return layer(hidden, angles, None, kept)[0]

    calls = {"ferrokern": partial(step, patched), "unpatched": partial(step, layer)}
    harness.row(f"deepseek_v3, decode B{batch} S{tokens}", None, step(layer), LAYER_TOLERANCE, calls, graph=True)


def run(harness: Harness) -> None:
    for shape in harness.sizes(SHAPES, (5, 64, 32, 2, 16)):
        expand(harness, shape, BF16)
    for t, m, h in harness.sizes([(8192, 7168, 128), (16384, 2048, 16)], (5, 64, 2)):
        project(harness, t, m, h)
    for b, s, h in harness.sizes([(64, 4096, 16), (64, 4096, 128), (1, 32768, 128)], (2, 64, 2)):
        attend(harness, b, s, h)
    for b, s in harness.sizes([(1, 4096), (8, 4096)], (2, 5)):
        decode(harness, b, s)
    for shape in harness.sizes([(4096, 2048, 512, 16, 128), (384, 256, 48, 4, 32)], (5, 64, 32, 2, 16)):
        expand(harness, shape, F32)
