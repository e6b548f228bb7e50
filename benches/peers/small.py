"""Small exact calls, where latency is everything: each op's slowest shape with one size changed by a quarter."""

from collections.abc import Callable
from functools import partial

import torch

import ferrokern as fk

from . import attention, linear, triangle
from .harness import F32, Call, Harness


def linear_call(b: int, s: int, h: int, d: int) -> Call:
    return partial(fk.linear_attention, *linear.draw((b, s, h, d), F32), gate_space="log")


def triangle_call(b: int, n: int, c: int, h: int) -> Call:
    update = fk.TriangleUpdate(triangle.draw(c, h, F32), direction="incoming")
    return partial(update, torch.randn(b, n, n, c), torch.rand(b, n, n))


def attention_call(b: int, s: int, h: int, d: int) -> Call:
    return partial(fk.int8_attention, *attention.draw([(b, s, h, d)] * 3, "head")[0])


def mla_call(b: int, s: int, m: int, r: int, h: int, d: int) -> Call:
    shapes = [(b, s, m), (m, r), (r, h * d), (r, h * d)]
    return partial(fk.mla_expand, *(torch.randn(shape) for shape in shapes), kv_heads=h)


def run(harness: Harness) -> None:
    ops: list[tuple[Callable[..., Call], tuple[int, ...]]] = [
        (linear_call, (2, 128, 4, 24)),
        (triangle_call, (2, 32, 64, 32)),
        (attention_call, (2, 72, 4, 32)),
        (mla_call, (4, 96, 256, 48, 4, 32)),
    ]
    for make, shape in ops:
        # The largest and the smallest size, and their odd neighbours.
        shapes = {
            (*shape[:axis], size + sign * max(0, size // 4 - odd), *shape[axis + 1 :])
            for axis, size in enumerate(shape)
            for sign in (-1, 1)
            for odd in (0, 1)
        }
        times = {near: harness.micros(make(*near), graph=True) for near in harness.sizes(sorted(shapes), shape)}
        slowest = max(times, key=times.__getitem__)
        print(f"{make.__name__} near {shape}: at most {times[slowest]:.1f}, at {slowest}", flush=True)
