"""`attention` under the signatures of SageAttention and of PyTorch. `compat` exports them."""

import math
from typing import Any

import torch
from torch import Tensor

from ferrokern._attention import attention
from ferrokern._dispatch import check_layout, refuse_options

# These only choose among SageAttention's own kernels.
_SAGE_HINTS = ("qk_quant_gran", "pv_accum_dtype", "quantization_backend", "smooth_k", "smooth_v")


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """As in `sageattention`. "HND" is [B, H, S, D], "NHD" is [B, S, H, D], and lse is [B, H, Sq] in both.

    The original drops keywords that it does not know, such as `attn_mask`. Here one that is set raises.
    """
    refuse_options(kwargs | {"dropout_p": kwargs.get("dropout_p") or None}, _SAGE_HINTS, "sageattn")
    if tensor_layout not in ("HND", "NHD"):
        raise ValueError(f"tensor_layout is {tensor_layout!r}, but must be HND or NHD")
    heads_first = tensor_layout == "HND"
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        _check_tensor(name, tensor)
        check_layout(name, tensor, "[B, H, S, D]" if heads_first else "[B, S, H, D]")
    if heads_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if is_causal and q.shape[1] != k.shape[1]:
        raise ValueError(f"is_causal needs as many queries as keys, but there are {q.shape[1]} and {k.shape[1]}")

    result = attention(q, k, v, causal=bool(is_causal), softmax_scale=sm_scale, return_lse=bool(return_lse))
    if not heads_first:
        return result
    return (result[0].transpose(1, 2), result[1]) if isinstance(result, tuple) else result.transpose(1, 2)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As in `torch.nn.functional`, without `attn_mask` and dropout. Query i of a causal call sees the keys up to i."""
    if attn_mask is not None:
        raise ValueError("attn_mask is set, but ferrokern's attention takes no mask other than is_causal")
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {dropout_p}, but must be 0")
    tensors = {"query": query, "key": key, "value": value}
    for name, tensor in tensors.items():
        _check_tensor(name, tensor)
        if tensor.ndim < 2 or tensor.is_nested:
            raise ValueError(f"{name} must be a dense tensor of [..., S, D]")
    if key.shape[-2] != value.shape[-2]:
        raise ValueError(f"value has {value.shape[-2]} tokens, but key has {key.shape[-2]}")

    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = (_autocast(x)[(None,) * (max(rank, 4) - x.ndim)] for x in (query, key, value))
    batch = _batch_shape(q, k, v)
    heads, kv_heads = _head_counts(q, k, v, enable_gqa)
    q = _tokens_first(q, batch, heads)
    k, v = _tokens_first(k, batch, kv_heads), _tokens_first(v, batch, kv_heads)

    out = _causal_from_the_top_left(q, k, v, scale) if is_causal else attention(q, k, v, softmax_scale=scale)
    out = out.transpose(1, 2)
    return out if rank == 4 else out.reshape((*batch, *out.shape[1:])[-rank:])


def _check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is {type(tensor).__name__}, but must be a tensor")


def _autocast(x: Tensor) -> Tensor:
    """PyTorch's function is among those that autocast runs in 16 bits."""
    device = "cuda" if x.is_cuda else "cpu"
    is_cast = torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(device)) if is_cast else x


def _batch_shape(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    shapes = q.shape[:-3], k.shape[:-3], v.shape[:-3]
    if shapes[0] == shapes[1] == shapes[2]:
        return tuple(shapes[0])
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise ValueError(f"query, key and value have the batch shapes {shapes}, which do not broadcast") from None


def _head_counts(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[int, int]:
    """H and Hk. A single head of keys that is broadcast is the same as one group."""
    counts = {"query": q.shape[-3], "key": k.shape[-3], "value": v.shape[-3]}
    heads = counts["query"] if enable_gqa else max(counts.values())
    for name, count in counts.items():
        if enable_gqa and (count == 0 or heads % count):
            raise ValueError(f"{name} has {count} heads, which must divide query's {heads}")
        if not enable_gqa and count not in (1, heads):
            raise ValueError(f"{name} has {count} heads, but must have 1 or {heads} without enable_gqa")
    if counts["key"] == counts["value"]:
        return heads, counts["key"]
    return heads, heads


def _tokens_first(x: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """[..., heads or fewer, S, D] as [B, S, heads, D]. It is a view wherever the strides allow one."""
    if x.shape[-3] not in (1, heads):
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    if x.shape[:-2] != (*batch, heads):
        x = x.expand(*batch, heads, -1, -1)
    return (x if x.ndim == 4 else x.reshape(math.prod(batch), *x.shape[-3:])).transpose(1, 2)


def _causal_from_the_top_left(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """Our mask is aligned at the bottom right, which is the same on a square."""
    queries, keys = q.shape[1], k.shape[1]
    if queries <= keys:
        return attention(q, k[:, :queries], v[:, :queries], causal=True, softmax_scale=scale)
    square = attention(q[:, :keys], k, v, causal=True, softmax_scale=scale)
    return torch.cat([square, attention(q[:, keys:], k, v, softmax_scale=scale)], 1)
