"""MLA's low-rank projection of keys and values, and attention on its latent cache."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from ferrokern import _layers, _native
from ferrokern._dispatch import Precision, call, define, define_declared, under_autocast, with_keywords

_store = _layers.Store(_native.MlaProjection)


def _fake_plain(hidden: Tensor, w_up_k: Tensor, kv_heads: int, **_: Any) -> list[Tensor]:
    if kv_heads < 1:
        raise ValueError(f"kv_heads is {kv_heads}, but must be at least 1")
    return [hidden.new_empty((*hidden.shape[:2], 2, kv_heads, w_up_k.shape[1] // kv_heads))]


def _fake_expand(latent: Tensor, sizes: Sequence[int], **_: Any) -> list[Tensor]:
    return [latent.new_empty((*latent.shape[:2], sizes[1], channels)) for channels in sizes[2:]]


def _fake_compress(hidden: Tensor, expands: bool, sizes: list[int], **_: Any) -> list[Tensor]:
    latent = hidden.new_empty((*hidden.shape[:2], sizes[0]))
    return [latent, *_fake_expand(latent, sizes)] if expands else [latent]


def _fake_attention(q: Tensor, rank: int, return_lse: bool, **_: Any) -> list[Tensor]:
    if rank < 1:
        raise ValueError(f"rank is {rank}, but must be at least 1")
    batch, queries, heads = q.shape[:3]
    out = q.new_empty((batch, queries, heads, rank))
    return [out, q.new_empty((batch, heads, queries), dtype=torch.float32)] if return_lse else [out]


def _compress_kernel(
    hidden: Tensor, cos: Tensor, sin: Tensor, expands: bool, layer: str, weights: list[Tensor], **_: Any
) -> list[Tensor]:
    return _store.find(layer, weights).compress(weights, hidden, cos, sin, expands)


def _expand_kernel(latent: Tensor, rotated: Tensor | None, layer: str, weights: list[Tensor], **_: Any) -> list[Tensor]:
    return _store.find(layer, weights).expand(weights, latent, rotated)


_plain = define_declared("mla_expand", _fake_plain, {"hidden": "[B, S, M]", "w_up_k": "[R, kv_heads·D]"})
_attention = define_declared("mla_attention", _fake_attention, {"q": "[B, Sq, H, R + P]"})
_compress = define(
    f"mla_compress(Tensor hidden, Tensor cos, Tensor sin, bool expands, int[] sizes, {_layers.SCHEMA}) -> Tensor[]",
    with_keywords(_compress_kernel),
    _fake_compress,
    layouts={"hidden": "[B, S, M]"},
)
_expand = define(
    f"mla_decompress(Tensor latent, Tensor? rotated, int[] sizes, {_layers.SCHEMA}) -> Tensor[]",
    with_keywords(_expand_kernel),
    _fake_expand,
    layouts={"latent": "[B, S, R + P]"},
)


def compress(layer: _layers.Layer, sizes: list[int], hidden: Tensor, cos: Tensor, sin: Tensor, expands: bool) -> Any:
    """`sizes` are R + P, the heads, and the channels of a head's keys and values. Only tracing reads them."""
    return call(
        _compress, hidden=hidden, cos=cos, sin=sin, expands=expands, sizes=sizes, layer=layer[0], weights=layer[1]
    )


def expand(layer: _layers.Layer, sizes: list[int], latent: Tensor, rotated: Tensor | None) -> tuple[Tensor, Tensor]:
    k, v = call(_expand, latent=latent, rotated=rotated, sizes=sizes, layer=layer[0], weights=layer[1])
    return k, v


def mla_expand(
    hidden: Tensor,
    w_down: Tensor,
    w_up_k: Tensor,
    w_up_v: Tensor,
    *,
    kv_heads: int = 4,
    precision: Precision | None = None,
) -> Tensor:
    """hidden @ w_down, then @ w_up_k and @ w_up_v.

    hidden is [B, S, M], w_down [M, R], the other weights [R, kv_heads * D], and out [B, S, 2, kv_heads, D], keys first.
    """
    precision = under_autocast(precision, hidden)
    outputs: list[Tensor] = call(
        _plain, hidden=hidden, w_down=w_down, w_up_k=w_up_k, w_up_v=w_up_v, kv_heads=kv_heads, precision=precision
    )
    return outputs[0]


class _AttentionOptions(TypedDict, total=False):
    block_table: Tensor | None
    kv_lens: Tensor | None
    kv_starts: Tensor | None
    precision: Precision | None


@overload
def mla_attention(
    q: Tensor,
    latent: Tensor,
    rotated: Tensor | None = None,
    *,
    rank: int,
    softmax_scale: float,
    return_lse: Literal[False] = False,
    **options: Unpack[_AttentionOptions],
) -> Tensor: ...
@overload
def mla_attention(
    q: Tensor,
    latent: Tensor,
    rotated: Tensor | None = None,
    *,
    rank: int,
    softmax_scale: float,
    return_lse: Literal[True],
    **options: Unpack[_AttentionOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def mla_attention(
    q: Tensor,
    latent: Tensor,
    rotated: Tensor | None = None,
    *,
    rank: int,
    softmax_scale: float,
    return_lse: bool,
    **options: Unpack[_AttentionOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...
def mla_attention(
    q: Tensor,
    latent: Tensor,
    rotated: Tensor | None = None,
    *,
    rank: int,
    softmax_scale: float,
    block_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    return_lse: bool = False,
    precision: Precision | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal attention on MLA's latent cache, whose rows are every head's keys, and in their first R columns values.

    q is [B, Sq, H, R + P], with the keys' up-projection multiplied in, and out [B, Sq, H, R]. R is `rank`. latent is
    [B, Sk, R + P] or [pages, page_size, R + P], or has R columns beside `rotated`'s P. `return_lse` returns (out, lse).
    """
    outputs: list[Tensor] = call(
        _attention,
        q=q,
        latent=latent,
        rank=rank,
        softmax_scale=softmax_scale,
        rotated=rotated,
        block_table=block_table,
        kv_lens=kv_lens,
        kv_starts=kv_starts,
        return_lse=return_lse,
        precision=under_autocast(precision, q),
    )
    return (outputs[0], outputs[1]) if return_lse else outputs[0]


class MlaProjection(_layers.Snapshot):
    """The KV projection of a layer of DeepSeek-V2 or V3, with its weights packed once, on their device.

    `weights` maps names to tensors, as a `state_dict` does. Under `prefix` it holds `kv_a_proj_with_mqa`,
    `kv_a_layernorm` and `kv_b_proj`. A weight in fp8 needs its `weight_scale_inv`. `dtype` promises that every call has
    that type, which saves the copies of the weights for the others.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        *,
        prefix: str = "",
        kv_heads: int,
        v_dim: int,
        rope: Literal["interleaved", "interleaved-kept", "half"] = "interleaved",
        eps: float = 1e-6,
        precision: Precision | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = {"kv_heads": kv_heads, "v_dim": v_dim, "rope": rope, "eps": eps, "precision": precision}
        super().__init__(_store, weights, prefix, dtype=dtype, **options)
        width = len(weights[f"{prefix}kv_a_proj_with_mqa.weight"])
        rows, rank = weights[f"{prefix}kv_b_proj.weight"].shape
        self._sizes = [width, kv_heads, rows // kv_heads - v_dim + width - rank, v_dim]

    def compress(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """The latent, [B, S, R + P], of hidden, [B, S, M]. cos and sin are [S, P / 2] or [B, S, P / 2]."""
        latent: Tensor = compress(self._layer, self._sizes, hidden, cos, sin, False)[0]
        return latent

    def expand(self, latent: Tensor, rotated: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """k, [B, S, kv_heads, Dn + P], and v, [B, S, kv_heads, v_dim], of a latent. Its last P may come apart."""
        return expand(self._layer, self._sizes, latent, rotated)

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Both steps: (latent, k, v)."""
        latent, k, v = compress(self._layer, self._sizes, hidden, cos, sin, True)
        return latent, k, v
