"""The op of one layer's step on the int8 cache: it stores the new keys and values, quantizes q, and attends."""

from typing import Any

from torch import Tensor

from ferrokern import _native
from ferrokern._dispatch import define


def _fake(q: Tensor, v: Tensor, **_: Any) -> Tensor:
    batch, heads, queries, _channels = q.shape
    return q.new_empty((batch, queries, heads, v.shape[3]))


cache_step = define(
    "cache_step(Tensor q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor(c!) k_scale,"
    " Tensor(d!) v_scale, Tensor? k_offset, Tensor slots, Tensor kv_lens, Tensor? kv_starts, Tensor? block_table,"
    " int? window, float? softmax_scale, float? softcap, Tensor? sinks, str? precision) -> Tensor",
    _native.cache_step,
    _fake,
    layouts={"q": "[B, H, S, D]", "v": "[B, Hk, S, Dv]"},
    written=lambda k_cache, v_cache, k_scale, v_scale, **_: [k_cache, v_cache, k_scale, v_scale],
)
