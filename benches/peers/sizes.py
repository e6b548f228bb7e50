"""Unusual sizes and types, each beside the usual call that is nearest to it. Errors are from our own `exact`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import ferrokern as fk

from . import attention, linear, triangle
from .harness import BF16, F32, TOLERANCES, Harness, distance


@dataclass
class Case:
    call: Callable[..., Any]  # It takes the precision.
    work: float  # In proportion to the operations of its matrix products.


def recurrence(rule: linear.Rule, tokens: int, k: int = 128, dtype: torch.dtype = BF16, expanded: bool = False) -> Case:
    q, keys, _, log_gate, beta = linear.draw((4, tokens, 32, k), dtype)
    if expanded:
        q, keys = (x[:, :, :1].expand_as(x) for x in (q, keys))
    inputs = q, keys, torch.randn(4, tokens, 32, 128, dtype=dtype), log_gate, beta
    return Case(partial(fk.linear_attention, *inputs, rule=rule, gate_space="log"), k)


def attend(batch: int, queries: int, keys: int, d: int = 128, page: int | None = None) -> Case:
    rows = (batch * keys // page, page) if page else (batch, keys)
    inputs, _ = attention.draw([(batch, queries, 32, d), *[(*rows, 8, d)] * 2], "token" if page else "head")
    options: dict[str, Any] = {}
    if page:
        options = {"block_table": torch.randperm(rows[0]).view(batch, -1), "kv_lens": torch.full((batch,), keys)}

    def call(precision: Any) -> Any:
        dtype = F32 if precision == "exact" else BF16
        return fk.int8_attention(*inputs, out_dtype=dtype, precision=precision, **options)

    return Case(call, d)


def update(n: int, c: int, h: int) -> Case:
    weights, pair = triangle.draw(c, h, BF16), torch.randn(1, n, n, c, dtype=BF16)
    layers = {x: fk.TriangleUpdate(weights, direction="outgoing", precision=x) for x in ("exact", "fast")}
    return Case(lambda precision: layers[precision](pair), 5 * c * h + c * c + n * h)


def expand(tokens: int, m: int, weight_type: torch.dtype) -> Case:
    weights = [(torch.randn(shape) / shape[0] ** 0.5).to(weight_type) for shape in [(m, 512), (512, m), (512, m)]]
    return Case(partial(fk.mla_expand, torch.randn(1, tokens, m, dtype=BF16), *weights, kv_heads=16), 1)


def compare(harness: Harness, name: str, usual: Case, unusual: dict[str, Callable[[], Case]]) -> None:
    usual_time = harness.micros(partial(usual.call, precision="fast"), graph=True)
    print(f"{name}: {usual_time:.1f}")
    for label, make in unusual.items():
        case = make()
        fast = partial(case.call, precision="fast")
        time, error = harness.micros(fast, graph=True), distance(fast(), case.call(precision="exact"))
        harness.failed |= not error <= TOLERANCES[BF16]
        ratio = time / usual_time * usual.work / case.work
        print(f"  {label}: {time:.1f} (error {error:.0e}), {ratio:.2f} times as long for the same work", flush=True)


def run(harness: Harness) -> None:
    [(tokens, keys, n, m)] = harness.sizes([(4096, 4080, 512, 2048)], (3, 48, 2, 16))
    rules: list[linear.Rule] = ["additive", "delta"]
    for rule in rules:
        make = partial(recurrence, rule, tokens)
        unusual: dict[str, Callable[[], Case]] = {f"K{k}": partial(make, k) for k in (192, 256)}
        unusual |= {"f32": partial(make, dtype=F32), "q and k expanded": partial(make, expanded=True)}
        compare(harness, f"{rule} B4 S{tokens} H32 K128 V128", make(), unusual)

    for batch, queries in [(4, keys), (64, 1)]:
        make = partial(attend, batch, queries, keys)
        name = f"attention B{batch} Sq{queries} Sk{keys} H32/8"
        compare(harness, f"{name} D64", make(64), {"D72": partial(make, 72)})
        compare(harness, f"{name} D128", make(), {"D120": partial(make, 120)})
        unusual = {f"pages of {page}": partial(make, page=page) for page in (1, 3, 4)}
        compare(harness, f"{name} D128, pages of 16", make(page=16), unusual)

    neighbours = {(64, 64): [(64, 32)], (128, 128): [(128, 32), (192, 128)], (256, 256): [(512, 512)]}
    for (c, h), widths in neighbours.items():
        unusual = {f"C{width[0]} H{width[1]}": partial(update, n, *width) for width in widths}
        compare(harness, f"triangle N{n} C{c} H{h}", update(n, c, h), unusual)

    make = partial(expand, 4 * tokens, m)
    compare(harness, f"mla T{4 * tokens} M{m} R512 H16", make(BF16), {"f32 weights": partial(make, F32)})
