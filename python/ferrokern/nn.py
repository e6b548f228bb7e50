"""The ops as modules. Each is called with its op's tensors in order, and holds its options."""

from typing import Any

import torch
from torch import Tensor

from ferrokern import _triangle, _triangle_layer
from ferrokern._attention import int8_attention
from ferrokern._dispatch import Precision, check_choice
from ferrokern._linear import linear_attention
from ferrokern._mla import mla_expand
from ferrokern._triangle import Direction, GateInput

__all__ = ["Int8Attention", "LinearAttention", "MlaExpand", "TriangleUpdate"]


class _WithOptions(torch.nn.Module):
    def __init__(self, **options: Any) -> None:
        """Takes the op's keyword arguments. A call's own override them."""
        super().__init__()
        self._options = options

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options.items())


class LinearAttention(_WithOptions):
    """`ferrokern.linear_attention`."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor | None = None, **options: Any) -> Any:
        return linear_attention(q, k, v, gate, beta, **{**self._options, **options})


class Int8Attention(_WithOptions):
    """`ferrokern.int8_attention`."""

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, q_scale: Tensor, k_scale: Tensor, v_scale: Tensor, **options: Any
    ) -> Any:
        return int8_attention(q, k, v, q_scale, k_scale, v_scale, **{**self._options, **options})


class MlaExpand(_WithOptions):
    """`ferrokern.mla_expand`."""

    def forward(self, hidden: Tensor, w_down: Tensor, w_up_k: Tensor, w_up_v: Tensor, **options: Any) -> Tensor:
        return mla_expand(hidden, w_down, w_up_k, w_up_v, **{**self._options, **options})


_PARAMETERS = [(f"{layer}.{part}", layer, part) for layer in _triangle_layer.SYNONYMS for part in ("weight", "bias")]


class TriangleUpdate(_WithOptions):
    """`ferrokern.TriangleUpdate`, with parameters in our naming, which it reads at each call. Biases are optional.

    Where gradients are needed it runs PyTorch's ops, so call it under `torch.no_grad()` for inference.
    """

    def __init__(
        self,
        pair_dim: int,
        hidden_dim: int,
        direction: Direction = "incoming",
        gate_input: GateInput = "raw",
        *,
        eps: float = 1e-5,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(direction=direction, gate_input=gate_input, precision=precision)
        check_choice("direction", direction, Direction)
        check_choice("gate_input", gate_input, GateInput)
        if precision is not None:
            check_choice("precision", precision, Precision)
        self.layer_norm_in = torch.nn.LayerNorm(pair_dim, eps)
        self.proj_a, self.gate_a, self.proj_b, self.gate_b = (torch.nn.Linear(pair_dim, hidden_dim) for _ in range(4))
        self.layer_norm_out = torch.nn.LayerNorm(hidden_dim, eps)
        self.out_proj, self.out_gate = torch.nn.Linear(hidden_dim, pair_dim), torch.nn.Linear(pair_dim, pair_dim)

    @classmethod
    def from_module(
        cls,
        layer: torch.nn.Module,
        direction: Direction | None = None,
        *,
        gate_input: GateInput | None = None,
        precision: Precision | None = None,
    ) -> "TriangleUpdate":
        """A copy of a layer in any naming that `ferrokern.TriangleUpdate` reads, with that naming's defaults.

        A module of this class passes its own options on.
        """
        if isinstance(layer, TriangleUpdate):
            direction, gate_input = direction or layer._options["direction"], gate_input or layer._options["gate_input"]
            precision = precision or layer._options["precision"]
        theirs = layer.state_dict()
        _triangle.TriangleUpdate(theirs, direction=direction, gate_input=gate_input)  # It names what is wrong.
        parts = _triangle_layer.in_our_naming(theirs)
        sizes = len(parts["layer_norm_in"].weight), len(parts["layer_norm_out"].weight)
        gate_input = gate_input or ("raw" if parts["out_proj"].source == "out_proj" else "normalized")
        eps = getattr(layer.get_submodule(parts["layer_norm_in"].source), "eps", 1e-5)
        module = cls(*sizes, direction or "incoming", gate_input, eps=eps, precision=precision)

        state: dict[str, Tensor] = {}
        for name, (_, weight, bias) in parts.items():
            state[f"{name}.weight"] = weight.clone()
            state[f"{name}.bias"] = weight.new_zeros(len(weight)) if bias is None else bias.clone()
        module.load_state_dict(state, assign=True)
        return module

    def _weights(self) -> dict[str, Tensor]:
        # Attributes would be ten times slower, and would see through an adapter.
        layers: dict[str, Any] = self._modules
        weights = {}
        for name, layer, part in _PARAMETERS:
            parameters = layers[layer]._parameters
            if part not in parameters:
                raise ValueError(f"{name} is under an adapter or a parametrization: merge it first")
            if parameters[part] is not None:
                weights[name] = parameters[part]
        return weights

    def forward(self, pair: Tensor, mask: Tensor | None = None, *, residual: bool = False) -> Tensor:
        return _triangle.update_live(self._weights(), pair, mask, residual, eps=self.layer_norm_in.eps, **self._options)
