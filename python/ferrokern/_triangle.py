"""AlphaFold's triangle multiplicative update."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor

from ferrokern import _fallback, _layers, _native, _triangle_layer
from ferrokern._dispatch import Precision, call, check_choice, define, under_autocast, with_keywords

Direction = Literal["incoming", "outgoing"]
GateInput = Literal["raw", "normalized"]

store = _layers.Store(_native.TriangleUpdate)


def _with_one_batch(tensor: Any, kept: int) -> Any:
    """The tensor, or a copy of it if the dimensions before the last `kept` cannot be viewed as one."""
    return tensor if tensor is None or tensor.ndim <= kept + 1 else tensor.flatten(0, -kept - 1).view(tensor.shape)


def _kernel(
    pair: Tensor, mask: Tensor | None, residual: bool, precision: str | None, layer: str, weights: list[Tensor]
) -> Tensor:
    pair, mask = _with_one_batch(pair, 3), _with_one_batch(mask, 2)
    return store.find(layer, weights).call(weights, pair, mask, residual, precision)[0]


_update = define(
    f"triangle_update(Tensor pair, Tensor? mask, bool residual, str? precision, {_layers.SCHEMA}) -> Tensor",
    with_keywords(_kernel),
    lambda pair, **_: pair.new_empty(pair.shape),
)


def broadcast_mask(mask: Tensor | None, pair: Tensor) -> Tensor | None:
    """The mask as other libraries take it, repeated over the pair's sizes. One that does not fit is left to the op."""
    if not isinstance(mask, Tensor) or not isinstance(pair, Tensor) or mask.shape == pair.shape[:-1]:
        return mask
    sizes = pair.shape[:-1]
    aligned = zip(mask.shape[::-1], sizes[::-1], strict=False)
    fits = mask.ndim <= len(sizes) and all([size == 1 or size == wanted for size, wanted in aligned])
    return mask.expand(sizes) if fits else mask


def update(
    layer: _layers.Layer, pair: Tensor, mask: Tensor | None, residual: bool, precision: Precision | None
) -> Tensor:
    precision = under_autocast(precision, pair)
    out: Tensor = call(
        _update, pair=pair, mask=mask, residual=residual, precision=precision, layer=layer[0], weights=layer[1]
    )
    return out


def update_live(
    weights: Mapping[str, Tensor],
    pair: Tensor,
    mask: Tensor | None,
    residual: bool,
    *,
    direction: Direction,
    gate_input: GateInput,
    eps: float,
    precision: Precision | None,
) -> Tensor:
    """The update under these weights as they are now: by our op, or by PyTorch's where derivatives are needed."""
    if _fallback.derivative_obstacle([pair, mask, *weights.values()]):
        check_choice("direction", direction, Direction)
        options = {"incoming": direction == "incoming", "raw_gate": gate_input == "raw", "exact": precision == "exact"}
        return _triangle_layer.update(weights, pair, mask, residual=residual, eps=eps, **options)
    layer = _layers.live(weights, direction=direction, gate_input=gate_input, eps=eps, precision=None)
    return update(layer, pair, mask, residual, precision)


class TriangleUpdate(_layers.Snapshot):
    """AlphaFold's triangle multiplicative update, with its weights packed once, on their device.

    `weights` maps names to tensors, as a `state_dict` does, in our naming, OpenFold's, ESMFold's, Boltz's or
    ESMFold2's. Only those under `prefix` are read. Any naming but ours needs `direction`.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        *,
        prefix: str = "",
        direction: Direction | None = None,
        gate_input: GateInput | None = None,
        eps: float = 1e-5,
        precision: Precision | None = None,
    ) -> None:
        options = {"direction": direction, "gate_input": gate_input, "eps": eps, "precision": precision}
        super().__init__(store, weights, prefix, **options)
        self._precision = precision

    def __call__(self, pair: Tensor, mask: Tensor | None = None, *, residual: bool = False) -> Tensor:
        """The update of pair, [..., N, N, C], under mask, [..., N, N]. With `residual`, the pair is added to it."""
        return update(self._layer, pair, mask, residual, self._precision)
