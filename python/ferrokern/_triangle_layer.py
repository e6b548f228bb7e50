"""A triangle update's weights in any naming, and the update by PyTorch's own ops, which have derivatives."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Each of our layers, and what the other namings call it. Those that share a name are joined in this order.
SYNONYMS = {
    "layer_norm_in": ["norm_in", "norm_start"],
    "proj_a": ["linear_a_p", "linear_ab_p", "p_in", "proj_bundle"],
    "proj_b": ["linear_b_p", "linear_ab_p", "p_in", "proj_bundle"],
    "gate_a": ["linear_a_g", "linear_ab_g", "g_in", "proj_bundle"],
    "gate_b": ["linear_b_g", "linear_ab_g", "g_in", "proj_bundle"],
    "layer_norm_out": ["norm_out", "norm_mix"],
    "out_proj": ["linear_z", "p_out", "proj_emit"],
    "out_gate": ["linear_g", "g_out", "proj_gate"],
}


class Part(NamedTuple):
    """A norm or a linear layer."""

    source: str  # Its name among the weights.
    weight: Tensor
    bias: Tensor | None


def in_our_naming(weights: Mapping[str, Tensor]) -> dict[str, Part]:
    """The parts of a layer that lacks no weight. It checks their shapes."""
    sources = {
        ours: [name for name in (ours, *others) if f"{name}.weight" in weights][0] for ours, others in SYNONYMS.items()
    }
    channels, hidden = [weights[f"{sources[norm]}.weight"].numel() for norm in ("layer_norm_in", "layer_norm_out")]
    shapes = {"layer_norm_in": [channels], "layer_norm_out": [hidden]}
    shapes |= {"out_proj": [channels, hidden], "out_gate": [channels, channels]}
    parts = {}
    for ours, source in sources.items():
        joined = [name for name in sources if sources[name] == source]
        rows, *columns = shapes.get(ours, [hidden, channels])
        own = slice(joined.index(ours) * rows, (joined.index(ours) + 1) * rows)
        weight, bias = weights[f"{source}.weight"], weights.get(f"{source}.bias")
        _check_shape(f"{source}.weight", weight, [len(joined) * rows, *columns])
        _check_shape(f"{source}.bias", bias, [len(joined) * rows])
        parts[ours] = Part(source, weight[own], None if bias is None else bias[own])
    return parts


def _check_shape(name: str, tensor: Tensor | None, wanted: list[int]) -> None:
    if tensor is not None and list(tensor.shape) != wanted:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be {wanted}")


def update(
    weights: Mapping[str, Tensor],
    pair: Tensor,
    mask: Tensor | None,
    *,
    incoming: bool,
    eps: float,
    raw_gate: bool = False,
    residual: bool = False,
    exact: bool = False,
) -> Tensor:
    """Computes in bf16 if the pair or autocast has that type, and else in f32 or wider: m may exceed f16's range."""
    parts = in_our_naming(weights)
    channels = len(parts["layer_norm_in"].weight)
    if pair.ndim < 3 or pair.shape[-3] != pair.shape[-2] or pair.shape[-1] != channels or not pair.is_floating_point():
        raise ValueError(
            f"pair has shape {list(pair.shape)} in {pair.dtype}, but must be [..., N, N, {channels}] floats"
        )
    _check_shape("mask", mask, list(pair.shape[:-1]))
    device = "cuda" if pair.is_cuda else "cpu"
    wide = torch.promote_types(pair.dtype, torch.float32)
    asked = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else pair.dtype
    dtype = asked if asked == torch.bfloat16 and not exact else wide

    def cast(name: str, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        _, weight, bias = parts[name]
        return weight.to(dtype), None if bias is None else bias.to(dtype)

    def norm(name: str, x: Tensor) -> Tensor:
        return F.layer_norm(x.to(wide), x.shape[-1:], *cast(name, wide), eps).to(dtype)

    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, *cast(name, dtype))

    with torch.autocast(device, enabled=False):
        x = norm("layer_norm_in", pair)
        a, b = [linear(f"proj_{side}", x) * linear(f"gate_{side}", x).sigmoid() for side in "ab"]
        if mask is not None:
            a, b = [operand * mask[..., None].to(dtype) for operand in (a, b)]
        m = torch.einsum("...kih,...kjh->...ijh" if incoming else "...ikh,...jkh->...ijh", a, b)
        gate = linear("out_gate", pair.to(dtype) if raw_gate else x).sigmoid()
        out = gate * linear("out_proj", norm("layer_norm_out", m))
        return (out + pair if residual else out).to(pair.dtype)
