"""`attn_implementation="ferrokern_int8"` for Hugging Face transformers, and the int8 cache that goes with it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.cache_utils import Cache, CacheLayerMixin
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import AttentionInterface

from ferrokern import _autograd, _fallback, _versions
from ferrokern._attention import append_kv_int8, int8_attention, quantize_int8

__all__ = ["Int8Cache"]

_NAME = "ferrokern_int8"
# Options that change what attention computes or returns. So may any tensor but these.
_REFUSED = ("dropout", "softcap", "output_attentions")
_HARMLESS = ("position_ids", "cache_position", "num_items_in_batch", "shift_labels")


@dataclass(frozen=True)
class _Quantized:
    codes: Tensor  # [B, S, H, D]
    scale: Tensor  # [B, S, H]

    def floats(self, dtype: torch.dtype) -> Tensor:
        """The values in transformers' layout, [B, H, S, D]."""
        return (self.codes * self.scale[..., None]).to(dtype).transpose(1, 2)


@dataclass(frozen=True)
class _Mask:
    request: dict[str, Any]  # What transformers asked for, from which the model's own attention gets its mask.
    starts: Tensor | None = None
    window: int | None = None
    refusal: str | None = None  # Why our op cannot take it.


def _refuse(what: str) -> ValueError:
    return ValueError(f"{_NAME} cannot honour {what}")


def _same(a: Any, b: Any) -> bool:
    """Whether two mask functions were put together from the same parts."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if hasattr(a, "__code__") and hasattr(b, "__code__"):
        parts = [tuple(cell.cell_contents for cell in function.__closure__ or ()) for function in (a, b)]
        return a.__code__ is b.__code__ and _same(*parts)
    return isinstance(a, int) and isinstance(b, int) and a == b


def _mask(**request: Any) -> _Mask:
    _versions.require("transformers", _versions.TRANSFORMERS, _NAME)
    try:
        return _Mask(request, _starts(**request), request.get("local_size"))
    except ValueError as error:
        if not (torch.is_grad_enabled() or _autograd.in_forward_mode()):
            raise
        # If gradients turn out to be needed, the model's own attention runs, which takes any mask.
        return _Mask(request, refusal=str(error))


def _starts(
    *,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    **_: Any,
) -> Tensor | None:
    """Each row's first real key. It raises on a mask that our op cannot take."""
    windowed = local_size and _same(mask_function, masking_utils.sliding_window_causal_mask_function(local_size))
    if mask_function is not masking_utils.causal_mask_function and not windowed:
        raise _refuse(
            "this attention mask: it must be causal, with or without a sliding window, and not packed."
            " Under torch.compile, rows count as packed unless there is an attention_mask or a cache"
        )
    end = kv_offset + kv_length
    if isinstance(q_offset, Tensor) or q_offset + q_length != end:
        raise _refuse("a static cache: use ferrokern.hf.Int8Cache")
    if attention_mask is None:
        return None
    if attention_mask.shape[1] != end:
        raise _refuse(f"an attention_mask of {attention_mask.shape[1]} columns for {end} tokens")

    real = attention_mask[:, kv_offset:].bool()
    # Padding on the right needs no mask, as only other padding can see it.
    if ((real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, 0] > 1).any():
        raise _refuse("an attention_mask with padding between tokens: pad on the left")
    return (real.cumsum(1) == 0).sum(1)


def _quantized(states: Tensor | _Quantized) -> _Quantized:
    return states if isinstance(states, _Quantized) else _Quantized(*quantize_int8(states.transpose(1, 2), "token"))


def _changes_attention(name: str, option: object) -> bool:
    return name not in _HARMLESS if isinstance(option, Tensor) else name in _REFUSED and bool(option)


def _attend_on_floats(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The model's own attention: SDPA, or its eager function for what SDPA lacks."""
    extras = [name for name, option in options.items() if name != "dropout" and _changes_attention(name, option)]
    attend: Any = sdpa_attention_forward
    if extras or _autograd.in_forward_mode():
        attend = getattr(sys.modules[type(module).__module__], "eager_attention_forward", attend)
    if isinstance(mask, _Mask):
        make_mask: Any = masking_utils.sdpa_mask if attend is sdpa_attention_forward else masking_utils.eager_mask
        mask = make_mask(**mask.request)
    elif mask is not None and mask.dtype == torch.bool:  # The eager function adds its mask to the scores.
        mask = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
    out, weights = attend(module, query, key, value, mask, **options)
    return out, weights


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | _Quantized,
    value: Tensor | _Quantized,
    attention_mask: object,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    sources = [x.scale if isinstance(x, _Quantized) else x for x in (query, key, value, *options.values())]
    if reason := _fallback.derivative_obstacle(sources) or _fallback.input_obstacle("query", query):
        _fallback.warn_once(_NAME, _NAME, reason)
        key = key.floats(query.dtype) if isinstance(key, _Quantized) else key
        value = value.floats(query.dtype) if isinstance(value, _Quantized) else value
        return _attend_on_floats(module, query, key, value, attention_mask, scaling=scaling, **options)

    for name, option in options.items():
        if _changes_attention(name, option):
            raise _refuse(name)
    if attention_mask is None:
        attention_mask = _Mask({}, window=options.get("sliding_window"))
    if not isinstance(attention_mask, _Mask):
        raise _refuse("a ready-made attention_mask: pass one of [batch, tokens]")
    if attention_mask.refusal:
        raise ValueError(attention_mask.refusal)
    if options.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise _refuse("attention that is not causal")

    q, k, v = _quantized(query), _quantized(key), _quantized(value)
    starts = attention_mask.starts
    out = int8_attention(
        *(q.codes, k.codes, v.codes, q.scale, k.scale, v.scale),
        softmax_scale=scaling,
        out_dtype=query.dtype,
        kv_starts=None if starts is None else starts.to(query.device),
        window=attention_mask.window,
    )
    return out, None


class _Int8Layer(CacheLayerMixin):
    """One layer's keys and values, in buffers that grow by half when they are full."""

    is_sliding = False
    is_croppable = True

    def __init__(self) -> None:
        CacheLayerMixin.__init__(self)
        self.buffers: list[Tensor] = []  # The codes of k and of v, then their scales.
        self.length = 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        (batch, heads), new = key_states.shape[:2], key_states.new_empty
        self.buffers = [new((batch, 0, heads, x.shape[3]), dtype=torch.int8) for x in (key_states, value_states)]
        self.buffers += [new((batch, 0, heads), dtype=torch.float32) for _ in range(2)]
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if not _fallback.derivative_obstacle([key_states, value_states]):
            self._append(key_states, value_states)
            return self._stored()

        # The model's own attention will run, and gradients must reach the new tokens, so those stay floats.
        keys, values = self._stored()
        all_keys = torch.cat([keys.floats(key_states.dtype), key_states], 2)
        all_values = torch.cat([values.floats(value_states.dtype), value_states], 2)
        self._append(key_states, value_states)
        return all_keys, all_values

    def _stored(self) -> tuple[_Quantized, _Quantized]:
        k, v, k_scale, v_scale = [buffer[:, : self.length] for buffer in self.buffers]
        return _Quantized(k, k_scale), _Quantized(v, v_scale)

    def _append(self, key_states: Tensor, value_states: Tensor) -> None:
        (batch, room), end = self.buffers[0].shape[:2], self.length + key_states.shape[2]
        if end > room:
            room, old = max(end, room + room // 2), self.buffers
            self.buffers = [x.new_empty((batch, room, *x.shape[2:])) for x in old]
            for buffer, kept in zip(self.buffers, old, strict=True):
                buffer[:, : self.length] = kept[:, : self.length]
        device, (k, v, k_scale, v_scale) = key_states.device, self.buffers
        slots = torch.arange(0, batch * room, room, device=device)[:, None] + torch.arange(
            self.length, end, device=device
        )
        append_kv_int8(key_states.transpose(1, 2), value_states.transpose(1, 2), k, v, k_scale, v_scale, slots)
        self.length = end

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.buffers, self.length, self.is_initialized = [], 0, False

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(
                f"tokens_to_remove is {tokens_to_remove}, but counts back from the end: it must be negative"
            )
        self.length = max(0, self.length + int(tokens_to_remove))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.buffers = [buffer[indices.to(buffer.device)] for buffer in self.buffers]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.buffers = [buffer.repeat_interleave(repeats, 0) for buffer in self.buffers]


class Int8Cache(Cache):
    """Keys and values in int8, with a scale for each token and head, for a model with this `config`.

    Without it, the model keeps them as floats, and they are quantized again at every step.
    """

    def __init__(self, config: Any) -> None:
        _versions.require("transformers", _versions.TRANSFORMERS, "Int8Cache")
        config = config.get_text_config(decoder=True)
        if config._attn_implementation != _NAME:
            raise ValueError(f"config has attn_implementation={config._attn_implementation!r}, but must have {_NAME!r}")
        kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        if kinds or hasattr(config, "kv_lora_rank"):
            raise ValueError(f"config is for {config.model_type}, whose layers cache more than keys and values")
        super().__init__(layers=[_Int8Layer() for _ in range(config.num_hidden_layers)])


AttentionInterface.register(_NAME, _attend)
masking_utils.AttentionMaskInterface.register(_NAME, torch.compiler.disable(_mask))
