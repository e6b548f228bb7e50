"""What we make of transformers' request for an attention mask."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils

from ferrokern import _autograd, _versions

NAME = "ferrokern_int8"


@dataclass
class Mask:
    """The causal mask of one forward pass, which all layers of a kind share."""

    real: Tensor | None = None  # [B, Sk], false at padding.
    window: int | None = None
    filled: int | Tensor | None = None  # Of a static cache, the keys up to the last query's own.
    refusal: str | None = None  # Why our ops cannot take it.
    request: dict[str, Any] | None = None  # With a refusal, what transformers asked for.
    derived: dict[Any, Any] = field(default_factory=dict)

    # For a static cache, `generate` makes the mask and hands it to the model, which leaves one of this rank alone.
    ndim = 4

    def __getitem__(self, index: Any) -> "Mask":
        """The mask of the last few queries, which are all that Gemma 4 gives to the layers that share keys."""
        whole = slice(None)
        if self.refusal or index != (whole, whole, slice(index[2].start, None), whole):
            raise refuse("a model that takes its attention mask apart")
        return replace(self, derived={})

    def once(self, key: object, derive: Callable[[], Any]) -> Any:
        """Keeps what the first layer derives from the mask for the others."""
        if key not in self.derived:
            self.derived[key] = derive()
        return self.derived[key]

    def first(self, keys: int) -> "Mask":
        """The mask of a prefill into an empty cache, on its own keys alone."""
        if self.filled is None:
            return self
        narrowed: Mask = self.once(
            "first", lambda: Mask(None if self.real is None else self.real[:, :keys], self.window)
        )
        return narrowed

    def as_request(self, query: Tensor, keys: int) -> dict[str, Any]:
        """The arguments with which transformers makes a dense mask that means the same."""
        batch, _, queries, _ = query.shape
        filled = keys if self.filled is None else self.filled
        return self.request or {
            "batch_size": batch,
            "q_length": queries,
            "kv_length": keys,
            "q_offset": (filled.to(query.device) if isinstance(filled, Tensor) else filled) - queries,
            "mask_function": _mask_function(self.window),
            "attention_mask": None if self.real is None else self.real.to(query.device),
            "local_size": self.window,
            "allow_is_causal_skip": self.filled is None,
            "dtype": query.dtype,
            "device": query.device,
        }


def refuse(what: str) -> ValueError:
    return ValueError(f"{NAME} cannot honour {what}")


def make_mask(**request: Any) -> Mask:
    """The function that transformers calls for a mask. It reads nothing from the GPU."""
    _versions.require("transformers", _versions.TRANSFORMERS, NAME)
    if isinstance(made := request.get("attention_mask"), Mask):
        return made
    if not (obstacle := _obstacle(request)):
        return _causal_mask(**request)
    if not (torch.is_grad_enabled() or _autograd.in_forward_mode()):
        raise refuse(obstacle)
    # If gradients turn out to be needed, the model's own attention runs, which takes any mask.
    return Mask(refusal=obstacle, request=request)


def _mask_function(window: int | None) -> Callable[..., Any]:
    if window is None:
        return masking_utils.causal_mask_function
    return masking_utils.sliding_window_causal_mask_function(window)


def _same(a: Any, b: Any) -> bool:
    """Whether two mask functions were put together from the same parts."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if hasattr(a, "__code__") and hasattr(b, "__code__"):
        parts = [tuple(cell.cell_contents for cell in function.__closure__ or ()) for function in (a, b)]
        return a.__code__ is b.__code__ and _same(*parts)
    return isinstance(a, int) and isinstance(b, int) and a == b


_same_outside_the_graph = torch.compiler.disable(_same)


def _is_causal(
    *,
    q_length: int,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    local_size: int | None = None,
    use_vmap: bool = False,
    allow_is_causal_skip: bool = True,
    config: Any = None,
    **_: Any,
) -> bool:
    """Whether a request is for the causal mask, with or without a sliding window, and with nothing added."""
    wanted = _mask_function(local_size)
    if local_size is None:
        return mask_function is wanted
    if not torch.compiler.is_compiling():
        return _same(mask_function, wanted)
    # torch.compile cannot look into a closure. But whatever transformers adds to a mask forbids skipping it. So does a
    # decode on a static cache, where an addition shows in `use_vmap` or in the outermost function.
    is_bare = not use_vmap and (allow_is_causal_skip or q_length == 1) and mask_function.__code__ is wanted.__code__
    is_sliding = getattr(config, "sliding_window", None) and not getattr(config, "attention_chunk_size", None)
    return bool((is_bare and is_sliding) or _same_outside_the_graph(mask_function, wanted))


def _is_static(q_length: int, q_offset: int | Tensor, end: int) -> bool:
    """Whether the keys go on past the last query's own, as those of a static cache do."""
    return isinstance(q_offset, Tensor) or q_offset + q_length != end


def _obstacle(request: dict[str, Any]) -> str | None:
    """What our ops cannot honour in a request, if anything."""
    if not _is_causal(**request):
        return (
            "this attention mask: it must be causal, with or without a sliding window, and not packed."
            " Under torch.compile, rows count as packed unless there is an attention_mask or a cache"
        )
    end = request.get("kv_offset", 0) + request["kv_length"]
    columns = end if request.get("attention_mask") is None else request["attention_mask"].shape[1]
    if columns > end or (columns < end and not _is_static(request["q_length"], request.get("q_offset", 0), end)):
        return f"an attention_mask of {columns} columns for {end} tokens"
    return None


def _causal_mask(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    **_: Any,
) -> Mask:
    real = attention_mask[:, kv_offset:] if kv_offset and attention_mask is not None else attention_mask
    if not _is_static(q_length, q_offset, kv_offset + kv_length):
        return Mask(real, local_size)
    # The width must not change from step to step, or each would need its own CUDA graph.
    real = None if real is None else F.pad(real, (0, kv_length - real.shape[1]))
    return Mask(real, local_size, filled=q_offset + (q_length - kv_offset))
