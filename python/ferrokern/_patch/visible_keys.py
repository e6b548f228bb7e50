"""Turns the attention mask that transformers gives a layer into the indices of `mla_attention`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ferrokern import _tracing


@dataclass
class VisibleKeys:
    """What the last query of each sequence sees. Each earlier query sees one key fewer than the next."""

    kv_lens: Tensor | None = None
    kv_starts: Tensor | None = None
    # Where hidden keys may lie between the others: each visible key's row in the whole cache, as a page of one.
    block_table: Tensor | None = None


# For each mask, the latest layer that has asked, the mask's version then, and the answer. So a forward pass waits for
# the GPU only once.
_answers: Any = WeakTensorKeyDictionary()


def visible_keys(layer: Any, mask: Any, batch: int, queries: int, keys: int) -> VisibleKeys | None:
    """None if the mask says more than which keys are real, or if that cannot be told."""
    if mask is None:  # With more queries, its meaning depends on the attention's implementation.
        return VisibleKeys() if queries == 1 else None
    if not isinstance(mask, Tensor):
        return None
    implementation = layer.config._attn_implementation
    if implementation.startswith("flash"):  # Its mask has only the padding.
        if mask.shape != (batch, keys) or queries != 1:
            return None
        dense = mask[:, None].bool()
    else:
        is_bias = implementation == "eager" and mask.dtype == torch.bool  # It adds even such a mask to the scores.
        if is_bias or mask.shape[1:] != (1, queries, keys) or len(mask) not in (1, batch):
            return None
        dense = mask[:, 0].expand(batch, -1, -1)

    if not _tracing.may_read(mask):
        return _as_pages(dense[:, 0]) if queries == 1 and dense.dtype == torch.bool else None
    return _remembered(layer, mask, dense)


def _remembered(layer: Any, mask: Tensor, dense: Tensor) -> VisibleKeys | None:
    """The mask may have been changed in place, before a new forward pass or by a hook."""
    version = None if mask.is_inference() else mask._version
    answer: VisibleKeys | None
    asked_by, read_version, answer = _answers.get(mask, (layer.layer_idx, None, None))
    if asked_by >= layer.layer_idx or version != read_version or layer._forward_pre_hooks:
        answer = _read(dense)
    _answers[mask] = layer.layer_idx, version, answer
    return answer


def _read(mask: Tensor) -> VisibleKeys | None:
    """Looks at a mask, [B, Sq, Sk], on the host."""
    sees = mask if mask.dtype == torch.bool else mask == 0
    real = sees[:, -1]
    counts = real.cumsum(-1)
    later_queries = torch.arange(mask.shape[1] - 1, -1, -1, device=mask.device)[:, None]
    agrees = sees == (real[:, None] & (counts[:, None] <= counts[:, None, -1:] - later_queries))
    if mask.dtype != torch.bool:
        if not mask.is_floating_point():
            return None
        agrees &= sees | (mask <= torch.finfo(mask.dtype).min)  # Any other value is a bias.
        agrees &= sees.any(-1, keepdim=True)  # Under a sum, a query that sees no key averages them all.

    starts = (counts == 0).sum(-1)
    ends = starts + counts[:, -1]
    has_gaps = (real & (torch.arange(real.shape[1], device=mask.device) >= ends[:, None])).any()
    is_causal, needs_pages = torch.stack([agrees.all(), has_gaps]).tolist()
    if not is_causal:
        return None
    return _as_pages(real) if needs_pages else VisibleKeys(kv_lens=ends, kv_starts=starts)


def _as_pages(real: Tensor) -> VisibleKeys:
    batch, keys = real.shape
    counts = real.cumsum(-1)
    rows = torch.arange(batch * keys, device=real.device).view(batch, keys)
    # The hidden keys all go to one more column, which is then dropped.
    table = rows.new_zeros(batch, keys + 1).scatter(1, torch.where(real, counts - 1, keys), rows)
    return VisibleKeys(kv_lens=counts[:, -1].contiguous(), block_table=table[:, :keys])
