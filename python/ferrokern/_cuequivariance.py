"""The triangle update under the signature of cuEquivariance. `compat` exports it."""

from typing import Any

import torch
from torch import Tensor

from ferrokern import _tracing, _triangle
from ferrokern._dispatch import Precision

# cuEquivariance's precisions, by their names in lower case, and ours.
_PRECISIONS: dict[str, Precision] = {
    "ieee": "exact",
    "tf32x3": "exact",
    "tf32": "fast",
    "bfloat16": "fast",
    "exact": "exact",
    "fast": "fast",
}


def triangle_multiplicative_update(
    x: Tensor,
    direction: _triangle.Direction = "outgoing",
    mask: Tensor | None = None,
    norm_in_weight: Tensor | None = None,
    norm_in_bias: Tensor | None = None,
    p_in_weight: Tensor | None = None,
    p_in_bias: Tensor | None = None,
    g_in_weight: Tensor | None = None,
    g_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None,
    norm_out_bias: Tensor | None = None,
    p_out_weight: Tensor | None = None,
    p_out_bias: Tensor | None = None,
    g_out_weight: Tensor | None = None,
    g_out_bias: Tensor | None = None,
    eps: float = 1e-5,
    precision: object = None,
) -> Tensor:
    """As in `cuequivariance_torch`, but every weight must be given. They are read at each call.

    `precision` is ours, or cuEquivariance's: its IEEE and TF32x3 mean `exact`, and its TF32 and "bfloat16" `fast`.
    Where gradients are needed it runs PyTorch's ops.
    """
    layers = {
        "norm_in": (norm_in_weight, norm_in_bias),
        "p_in": (p_in_weight, p_in_bias),
        "g_in": (g_in_weight, g_in_bias),
        "norm_out": (norm_out_weight, norm_out_bias),
        "p_out": (p_out_weight, p_out_bias),
        "g_out": (g_out_weight, g_out_bias),
    }
    weights = {}
    for name, (weight, bias) in layers.items():
        if weight is None:
            raise ValueError(f"{name}_weight is missing: ferrokern does not make weights up")
        weights[f"{name}.weight"] = weight
        if bias is not None:
            weights[f"{name}.bias"] = bias
    options: dict[str, Any] = {
        "direction": direction,
        "gate_input": "normalized",
        "precision": _our_precision(precision),
    }
    return _triangle.update_live(weights, x, _triangle.broadcast_mask(mask, x), False, eps=eps, **options)


@_tracing.constant  # A compiled graph is traced again when this setting changes.
def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # Reading `allow_tf32` raises once the newer setting has been used, which also reflects the older one.
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def _our_precision(theirs: object) -> Precision | None:
    name = "none" if theirs is None else str(getattr(theirs, "name", theirs)).lower()
    if name in ("none", "default"):
        return "fast" if _allows_tf32() else None
    if name not in _PRECISIONS:
        raise ValueError(f"precision is {theirs!r}, but must be None, default, {', '.join(_PRECISIONS)}")
    return _PRECISIONS[name]
