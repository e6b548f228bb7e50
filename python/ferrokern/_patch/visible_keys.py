"""Turns the attention mask that transformers gives a layer into the indices of `mla_attention`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary


@dataclass
class VisibleKeys:
    """What the last query of each sequence sees. Each earlier query sees one key fewer than the next."""

    kv_lens: Tensor | None = None
    kv_starts: Tensor | None = None
    # Where hidden keys may lie between the others: each visible key's row in the whole cache, as a page of one.
    block_table: Tensor | None = None


# For each mask, the latest layer that has asked, and the answer. So a forward pass waits for the GPU only once.
_answers: Any = WeakTensorKeyDictionary()


def visible_keys(mask: Any, layer_index: int, batch: int, queries: int, keys: int) -> VisibleKeys | None:
    """None if the mask says more than which keys are real, or if that cannot be told."""
    if mask is None:  # With more queries, its meaning depends on the attention's implementation.
        return VisibleKeys() if queries == 1 else None
    if not isinstance(mask, Tensor):
        return None
    if mask.shape == (batch, keys) and queries == 1:  # FlashAttention's, which has only the padding.
        dense = mask[:, None].bool()
    elif mask.shape[1:] == (1, queries, keys) and len(mask) in (1, batch):
        dense = mask[:, 0].expand(batch, -1, -1)
    else:
        return None

    if torch.compiler.is_compiling() or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return _as_pages(dense[:, 0]) if queries == 1 and dense.dtype == torch.bool else None
    answer: VisibleKeys | None
    asked_by, answer = _answers.get(mask, (layer_index, None))
    if asked_by >= layer_index:  # A new forward pass, before which the mask may have been changed in place.
        answer = _read(dense)
    _answers[mask] = layer_index, answer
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
