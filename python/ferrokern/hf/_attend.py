"""The function that transformers calls for attention, which picks the op for each call."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ferrokern import _autograd, _fallback
from ferrokern._attention import attention
from ferrokern.hf._layer import NewTokens, lengths
from ferrokern.hf._mask import NAME, Mask, refuse
from ferrokern.hf._padding import padding_of

# Options that change what attention computes or returns. So may any tensor but the harmless ones.
_CHANGING = ("dropout", "softcap", "output_attentions")
_HARMLESS = ("position_ids", "cache_position", "num_items_in_batch", "shift_labels")
_HONOURED = ("softcap", "s_aux")  # The second holds the sinks.
# Up to this many queries on a cache of floats, quantizing its keys again costs more than int8 saves.
_DECODE_QUERIES = 16


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Any,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Key and value are tensors, [B, Hk, Sk, D], or both the `NewTokens` of an int8 cache."""
    new = key if isinstance(key, NewTokens) else None
    states = (key, value) if new is None else (new.keys, new.values, *new.layer.buffers)
    softcap = options.get("softcap") or None
    sinks = options.get("s_aux")
    # Under either, adding a constant to a query's scores changes the result.
    is_plain = softcap is None and sinks is None
    mask = Mask(window=options.get("sliding_window")) if attention_mask is None else attention_mask

    reason = _fallback.derivative_obstacle((query, *states, *options.values()))
    if reason := reason or _fallback.input_obstacle("query", query):
        _fallback.warn_once(NAME, NAME, reason)
        if new is not None and isinstance(mask, Mask):
            key, value, attention_mask = new.layer.store_and_read(new, mask, may_offset=is_plain)
        elif new is not None:
            key, value, _ = new.layer.store_and_read(new, Mask(), may_offset=is_plain)
        return _own_attention(module, query, key, value, attention_mask, scaling=scaling, **options)

    _check(module, mask, options)
    if new is not None:
        if (out := new.layer.attend(query, new, mask, scaling, softcap, sinks)) is not None:
            return out, None
        key, value, mask = new.layer.store_and_read(new, mask, may_offset=is_plain)

    queries = query.shape[2]
    suits_sdpa = is_plain and queries <= _DECODE_QUERIES and key.shape[2] > queries
    if not suits_sdpa and (out := _attention(query, key, value, mask, scaling, softcap, sinks)) is not None:
        return out, None
    return _own_attention(module, query, key, value, mask, scaling=scaling, **options)


def _changes_attention(name: str, option: object) -> bool:
    return name not in _HARMLESS if isinstance(option, Tensor) else name in _CHANGING and bool(option)


def _check(module: torch.nn.Module, mask: object, options: dict[str, Any]) -> None:
    for name, option in options.items():
        if name not in _HONOURED and _changes_attention(name, option):
            raise refuse(name)
    if not isinstance(mask, Mask):
        raise refuse("a ready-made attention_mask: pass one of [batch, tokens]")
    if mask.refusal:
        raise refuse(mask.refusal)
    if options.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise refuse("attention that is not causal")


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    softmax_scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor | None:
    """Our op on floats, or None if only a dense mask will do."""
    padding = mask.once(("padding", query.device), lambda: padding_of(mask, query.shape[2], query.device))
    if padding is None:
        return None
    kv_lens = padding.kv_lens
    if kv_lens is None and mask.filled is not None:
        kv_lens = lengths(mask.filled, query)
    # Under autocast, RoPE leaves q and k in f32 beside a 16-bit v.
    out = attention(
        padding.order_queries(query.to(value.dtype)).transpose(1, 2),
        padding.order_keys(key.to(value.dtype)).transpose(1, 2),
        padding.order_keys(value).transpose(1, 2),
        causal=True,
        softmax_scale=softmax_scale,
        kv_lens=kv_lens,
        kv_starts=padding.kv_starts,
        window=padding.window,
        softcap=softcap,
        sinks=sinks,
    )
    restored: Tensor = padding.restore(out)
    return restored


def _own_attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The model's own attention: SDPA, or its eager function for what SDPA lacks."""
    extras = [name for name, option in options.items() if name != "dropout" and _changes_attention(name, option)]
    own: Any = sdpa_attention_forward
    if extras or _autograd.in_forward_mode():
        own = getattr(_fallback.modeling(module), "eager_attention_forward", own)
    is_sdpa = own is sdpa_attention_forward
    if is_sdpa and (lost := [name for name in extras if name in _HONOURED]):
        raise refuse(f"{lost[0]} in this call, which needs a model with an eager_attention_forward")

    if isinstance(mask, Mask):
        make: Any = masking_utils.sdpa_mask if is_sdpa else masking_utils.eager_mask
        dense = mask.once(("dense", query.device, is_sdpa), lambda: make(**mask.as_request(query, key.shape[2])))
    elif mask is not None and mask.dtype == torch.bool:  # The eager function adds its mask to the scores.
        dense = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
    else:
        dense = mask
    out, weights = own(module, query, key, value, dense, **options)
    return out, weights
