"""The triangle update beside cuEquivariance and PyTorch."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import ferrokern as fk

from .harness import BF16, F32, TOLERANCES, Call, Harness, compiled, peer

# B, N and C of GPU MODE's trimul contest.
CONTEST = [(2, 256, 128), (1, 512, 128), (1, 768, 128), (1, 1024, 128), (2, 256, 384), (1, 768, 384), (1, 1024, 384)]


def draw(c: int, h: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """A layer as Boltz has it, with biases on its norms only."""
    shapes = {"p_in": (2 * h, c), "g_in": (2 * h, c), "p_out": (c, h), "g_out": (c, c)}
    weights = {f"{name}.weight": torch.randn(shape) / shape[1] ** 0.5 for name, shape in shapes.items()}
    for name, size in [("norm_in", c), ("norm_out", h)]:
        weights |= {f"{name}.weight": torch.rand(size) + 0.5, f"{name}.bias": 0.1 * torch.randn(size)}
    return {name: weight.to(dtype) for name, weight in weights.items()}


def plain(w: dict[str, Tensor], pair: Tensor, mask: Tensor) -> Tensor:
    """The outgoing update."""
    x = F.layer_norm(pair, pair.shape[-1:], w["norm_in.weight"], w["norm_in.bias"])
    a, b = (F.linear(x, w["p_in.weight"]) * F.linear(x, w["g_in.weight"]).sigmoid() * mask[..., None]).chunk(2, -1)
    m = F.layer_norm(torch.einsum("bikh,bjkh->bijh", a, b), a.shape[-1:], w["norm_out.weight"], w["norm_out.bias"])
    return F.linear(x, w["g_out.weight"]).sigmoid() * F.linear(m, w["p_out.weight"])


def row(harness: Harness, b: int, n: int, c: int, h: int, dtype: torch.dtype, exact: bool = False) -> None:
    w, pair, mask = draw(c, h, dtype), torch.randn(b, n, n, c, dtype=dtype), (torch.rand(b, n, n) < 0.9).to(dtype)
    wanted = plain({name: weight.float() for name, weight in w.items()}, pair.float(), mask.float())
    ours = fk.TriangleUpdate(w, direction="outgoing", precision="exact" if exact else "fast")
    # Where we may round f32, so may they.
    rounds = dtype == F32 and not exact
    autocast = torch.autocast(pair.device.type, BF16, enabled=rounds, cache_enabled=False)
    calls: dict[str, Call] = {"ferrokern": partial(ours, pair, mask)}
    calls["compiled"] = autocast(partial(compiled(plain), w, pair, mask))
    if exact:
        calls["eager"] = partial(plain, w, pair, mask)
    else:
        named = {name.replace(".", "_"): weight for name, weight in w.items()}
        theirs = partial(peer("cuequivariance_torch.triangle_multiplicative_update"), pair, "outgoing", mask, **named)
        calls["cuequivariance"] = partial(theirs, precision="bfloat16" if rounds else None)
    # Three passes: the pair is read twice and written once, and a, b and m go out and back in 16 bits.
    work = 3 * pair.nbytes + 12 * b * n * n * h, 2 * b * n * n * (5 * c * h + c * c + n * h)
    name = f"triangle {str(dtype)[6:]} {'exact' if exact else 'fast'} B{b} N{n} C{c} H{h}"
    harness.row(name, work, wanted, TOLERANCES[F32 if exact else BF16], calls, graph=True)


def run(harness: Harness) -> None:
    for n in harness.sizes([384, 1001, 1024, 2048], 5):
        row(harness, 1, n, 128, 128, BF16)
    for n, c in harness.sizes([(384, 256), (700, 256), (768, 256), (768, 64), (512, 384)], (5, 256)):
        row(harness, 1, n, c, c, BF16)
    for b, n, c in harness.sizes(CONTEST, (2, 5, 64)):
        row(harness, b, n, c, 128, F32)
    for shape in harness.sizes([(1, 512, 128, 128), (2, 32, 64, 32)], (1, 5, 8, 8)):
        row(harness, *shape, F32, exact=True)
