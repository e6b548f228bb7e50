"""The forward of a patched layer, which chooses between our ops and the model's own code at each call.

The file of a model, or of a family of them, has `LAYERS`, `OLDEST_TRANSFORMERS`, and two functions that take the layer
and then the arguments of its forward: `obstacle` says why our ops cannot serve the call, if they cannot, and `forward`
serves it, at a precision.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ferrokern import _fallback, _versions
from ferrokern._dispatch import Precision
from ferrokern._patch import folding, gated_delta, kda, mamba2, mla

MODELS: dict[str, Any] = {
    layer: family for family in (folding, gated_delta, kda, mamba2, mla) for layer in family.LAYERS
}


def oldest_transformers(kind: str) -> tuple[int, int]:
    """The oldest release in which a kind of layer can be patched."""
    # These two work on older releases than the rest of their families.
    is_first = kind in ("DeepseekV3Attention", "Qwen3NextGatedDeltaNet")
    return _versions.TRANSFORMERS if is_first else MODELS[kind].OLDEST_TRANSFORMERS


@dataclass
class Swap:
    """What `patch` leaves in a layer. Pickles of patched models name this class, its fields and `forward`."""

    kind: str  # A key of MODELS.
    precision: Precision | None
    warning_key: str  # The layers of one model share it, and so warn once between them.
    previous: Callable[..., Any] | None  # The layer's forward, if something had already replaced its class's.


def forward(layer: Any, swap: Swap, /, *arguments: Any, **options: Any) -> Any:
    if swap.previous is not None:
        _fallback.warn_once(swap.warning_key, swap.kind, "its forward had been replaced before it was patched")
        return swap.previous(*arguments, **options)
    model = MODELS[swap.kind]
    if reason := model.obstacle(layer, *arguments, **options):
        _fallback.warn_once(swap.warning_key, swap.kind, reason)
        return type(layer).forward(layer, *arguments, **options)
    return model.forward(layer, swap.precision, *arguments, **options)
