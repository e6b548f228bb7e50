"""The op of one layer's step on the int8 cache: it stores the new keys and values, quantizes q, and attends."""

from typing import Any

import torch
from torch import Tensor

from ferrokern import _native
from ferrokern._dispatch import define, is_watched, with_keywords


def _fake(q: Tensor, v: Tensor, **_: Any) -> Tensor:
    batch, heads, queries, _channels = q.shape
    return q.new_empty((batch, queries, heads, v.shape[3]))


_op = define(
    "cache_step(Tensor q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor(c!) k_scale,"
    " Tensor(d!) v_scale, Tensor(e!)? k_offset, SymInt? filled, Tensor? slots, Tensor? kv_lens, Tensor? kv_starts,"
    " Tensor? block_table, int? window, float? softmax_scale, float? softcap, Tensor? sinks, str? precision,"
    " bool is_first) -> Tensor",
    with_keywords(_native.cache_step),
    _fake,
    layouts={"q": "[B, H, S, D]", "v": "[B, Hk, S, Dv]"},
)


def cache_step(*arguments: Any) -> Tensor:
    """Takes the schema's arguments in order. The caller has checked q's type, and that no derivative is needed.

    An eager model is bound by the host, so this does less than `call`. Autograd never saves the cache's buffers, so
    their versions need no counting.
    """
    out: Tensor = (_op if torch.compiler.is_compiling() or is_watched() else _native.cache_step)(*arguments)
    return out
