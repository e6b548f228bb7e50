"""Linear attention's forward and backward pass together, and a training step of one Qwen3.5 layer at its real sizes.

An error is that of the worst gradient. The op's are held against our `exact` ones, which the tests hold against f64.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import ferrokern as fk

from . import hybrids, linear
from .harness import BF16, TOLERANCES, Call, Harness, peer

# The rule, B, S, Hk, H and D.
ROWS = [
    ("delta", 4, 4096, 32, 32, 128),
    ("delta", 8, 2048, 16, 32, 128),
    ("delta", 1, 32768, 16, 16, 128),
    ("delta", 8, 2048, 32, 32, 64),
    ("additive", 4, 4096, 32, 32, 128),
]
# Two runs of a whole layer and its backward pass in bf16.
LAYER_TOLERANCE = 0.06

flash_qla = peer("flash_qla.chunk_gated_delta_rule")


def gradients(function: Callable[..., Tensor], inputs: list[Tensor], leaves: list[Tensor], upstream: Tensor) -> Any:
    with torch.enable_grad():
        out = function(*inputs)
    return torch.autograd.grad(out, leaves, upstream)


def op(harness: Harness, rule: Any, b: int, s: int, key_heads: int, h: int, d: int) -> None:
    q, k, v, log_gate, beta = linear.draw((b, s, h, d), BF16)
    inputs = [x.contiguous().requires_grad_() for x in (q[:, :, :key_heads], k[:, :, :key_heads], v, log_gate, beta)]
    through = partial(gradients, inputs=inputs, leaves=inputs, upstream=torch.randn_like(v))
    ours = partial(fk.linear_attention, rule=rule, gate_space="log")
    calls: dict[str, Call] = {"ferrokern": partial(through, ours)}
    if rule == "delta" and d == 128:
        calls["flash-qla"] = partial(through, lambda *inputs: flash_qla(*inputs, scale=1.0)[0])
    # Each pass reads q, k and v. The gradients and the output are written, and the output's is read.
    work = (3 * sum(x.nbytes for x in inputs[:3]) + 2 * v.nbytes, 0)
    name = f"backward {rule} B{b} S{s} H{h}/{key_heads} D{d}"
    harness.row(name, work, through(partial(ours, precision="exact")), 2 * TOLERANCES[BF16], calls)


@contextmanager
def with_rule(layer: Any, rule: Callable[..., Any]) -> Iterator[None]:
    """Within it, the unpatched layer calls another function for its delta rule."""
    with mock.patch.object(sys.modules[type(layer).__module__], "torch_chunk_gated_delta_rule", rule):
        yield


def layer_step(harness: Harness, config: Any, batch: int, tokens: int) -> None:
    layers = hybrids.layers("qwen3_5", config)
    hidden = torch.randn(batch, tokens, config.hidden_size, dtype=BF16, requires_grad=True)
    upstream = torch.randn_like(hidden)

    def step(layer: Any) -> Any:
        return gradients(layer.train(), [hidden], [hidden, *layer.parameters()], upstream)

    def step_on_flash_qla() -> Any:
        def rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **_: Any) -> Any:
            return flash_qla(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)

        with with_rule(layers["unpatched"], rule):
            return step(layers["unpatched"])

    calls: dict[str, Call] = {label: partial(step, layer) for label, layer in layers.items()}
    calls["flash-qla"] = step_on_flash_qla
    name = f"qwen3_5, training step of B{batch} S{tokens}"
    harness.row_with_peaks(name, calls["unpatched"]()[0], LAYER_TOLERANCE, calls)


def run(harness: Harness) -> None:
    for row in harness.sizes(ROWS, ("delta", 2, 9, 1, 2, 8)):
        op(harness, *row)
    config_class, _, tiny = hybrids.MODELS["qwen3_5"]
    config = peer(f"transformers.{config_class}")(**(tiny if harness.dry_run else {}))
    for batch, tokens in harness.sizes([(4, 4096)], (1, 9)):
        layer_step(harness, config, batch, tokens)
