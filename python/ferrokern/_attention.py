"""Attention on int8 and on floats, and the ops that make codes."""

from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from ferrokern import _native
from ferrokern._dispatch import Arguments, Precision, call, declared, define, define_declared, under_autocast


def _fake_attention(
    q: Tensor, v: Tensor, return_lse: bool, out_dtype: torch.dtype | None = None, **_: Any
) -> list[Tensor]:
    batch, queries, heads = q.shape[:3]
    out = q.new_empty((batch, queries, heads, v.shape[3]), dtype=out_dtype)
    return [out, q.new_empty((batch, heads, queries), dtype=torch.float32)] if return_lse else [out]


def _fake_quantize(x: Tensor, per: str, scale: Tensor | None) -> list[Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.int8)
    shape = x.shape[2:3] if per == "head" else x.shape[:3]
    return [codes, x.new_empty(shape, dtype=torch.float32)] if scale is None else [codes]


def _append_in_place(arguments: Arguments) -> None:
    _native.run("append_kv_int8", arguments)


def _appended_to(arguments: Arguments) -> list[Tensor]:
    scales = arguments["k_scale"], arguments["v_scale"]
    return [arguments["k_cache"], arguments["v_cache"], *[scale for scale in scales if scale.ndim > 1]]


_LAYOUTS = {"q": "[B, Sq, H, D]", "v": "[B, Sk, Hk, Dv]"}
_attention = define_declared("attention", _fake_attention, _LAYOUTS)
_int8_attention = define_declared("int8_attention", _fake_attention, _LAYOUTS)
_quantize = define_declared("quantize_int8", _fake_quantize, {"x": "[B, S, H, D]"})
_append = define(
    f"append_kv_int8({declared('append_kv_int8', ['k_cache', 'v_cache', 'k_scale', 'v_scale'])}) -> ()",
    _append_in_place,
    lambda **_: None,
    written=_appended_to,
)


class _Options(TypedDict, total=False):
    causal: bool
    softmax_scale: float | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    kv_lens: Tensor | None
    kv_starts: Tensor | None
    window: int | None
    softcap: float | None
    sinks: Tensor | None


class _Int8Options(_Options, total=False):
    out_dtype: torch.dtype
    block_table: Tensor | None
    precision: Precision | None


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[_Options]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[_Options]
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    return_lse: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    kv_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(softmax_scale * q @ k.T) @ v on floats, with the scores from int8 codes that the kernels make.

    q is [B, Sq, H, D], k [B, Sk, Hk, D], v [B, Sk, Hk, Dv] and out [B, Sq, H, Dv], all of one type. The error is about
    1e-2. A causal query i sees the keys up to i + Sk - Sq. `return_lse` returns (out, lse).
    """
    if causal is None:  # The dispatcher would take it.
        raise TypeError("causal is None: leave it out for its default")
    outputs: list[Tensor] = call(
        _attention,
        q=q,
        k=k,
        v=v,
        causal=causal,
        return_lse=return_lse,
        softmax_scale=softmax_scale,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        kv_lens=kv_lens,
        kv_starts=kv_starts,
        window=window,
        softcap=softcap,
        sinks=sinks,
    )
    return (outputs[0], outputs[1]) if return_lse else outputs[0]


@overload
def int8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Int8Options],
) -> Tensor: ...
@overload
def int8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Int8Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def int8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    *,
    return_lse: bool,
    **options: Unpack[_Int8Options],
) -> Tensor | tuple[Tensor, Tensor]: ...
def int8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    *,
    causal: bool = True,
    softmax_scale: float | None = None,
    out_dtype: torch.dtype = torch.float32,
    return_lse: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    block_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    window: int | None = None,
    precision: Precision | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(softmax_scale * (q * q_scale) @ (k * k_scale).T) @ (v * v_scale), on int8 codes.

    q is [B, Sq, H, D], k [B, Sk, Hk, D], v [B, Sk, Hk, Dv] and out [B, Sq, H, Dv]. A scale is one number a head, or has
    its tensor's shape without D. A causal query i sees the keys up to i + Sk - Sq. `return_lse` returns (out, lse).
    """
    if causal is None or out_dtype is None:  # The dispatcher would take either.
        raise TypeError(f"{'causal' if causal is None else 'out_dtype'} is None: leave it out for its default")
    outputs: list[Tensor] = call(
        _int8_attention,
        q=q,
        k=k,
        v=v,
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        block_table=block_table,
        kv_lens=kv_lens,
        kv_starts=kv_starts,
        causal=causal,
        softmax_scale=softmax_scale,
        out_dtype=out_dtype,
        return_lse=return_lse,
        window=window,
        precision=under_autocast(precision, q),
        softcap=softcap,
        sinks=sinks,
    )
    return (outputs[0], outputs[1]) if return_lse else outputs[0]


def quantize_int8(
    x: Tensor, per: Literal["head", "token"] = "head", scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The int8 codes of x, [B, S, H, D], and their scale: max(largest |x|, 1e-4) / 127.

    The scale is [H] over the whole batch, or [B, S, H] with per="token". One that is given is used and returned.
    """
    outputs: list[Tensor] = call(_quantize, x=x, per=per, scale=scale)
    return outputs[0], outputs[1] if scale is None else scale


def append_kv_int8(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, k_scale: Tensor, v_scale: Tensor, slots: Tensor
) -> None:
    """Quantizes new keys and values, [B, S, Hk, D], into a cache, in place and in one launch.

    `slots`, [B, S], gives each token's row, counted over the cache's first two dimensions. A negative one is padding.
    Scales per token are computed and stored. Scales per head are read.
    """
    # A scale per head is only read, so it may be copied.
    k_scale, v_scale = [x.contiguous() if isinstance(x, Tensor) and x.ndim == 1 else x for x in (k_scale, v_scale)]
    call(_append, k=k, v=v, k_cache=k_cache, v_cache=v_cache, k_scale=k_scale, v_scale=v_scale, slots=slots)
