"""Padding in the terms of our ops, which see one run of keys a sequence.

Padding on the left is `kv_starts`. Any other is taken out by reordering: the real keys go to the front, and the real
queries to the back, where the causal mask aligns them with their own keys.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ferrokern import _tracing
from ferrokern.hf._mask import Mask


@dataclass(frozen=True)
class Padding:
    window: int | None = None
    kv_starts: Tensor | None = None  # [B]
    key_order: Tensor | None = None  # [B, Sk]: the keys' columns, real ones first.
    kv_lens: Tensor | None = None  # [B], with `key_order`: how many are real.
    query_order: Tensor | None = None  # [B, Sq]: the queries' columns, real ones last.
    query_places: Tensor | None = None  # [B, Sq]: its inverse.

    def order_keys(self, states: Tensor) -> Tensor:
        """Reorders keys or values, [B, Hk, Sk, D]."""
        return (
            states if self.key_order is None else _take_tokens(states.transpose(1, 2), self.key_order).transpose(1, 2)
        )

    def order_queries(self, query: Tensor) -> Tensor:
        """Reorders queries, [B, H, Sq, D]."""
        if self.query_order is None:
            return query
        return _take_tokens(query.transpose(1, 2), self.query_order).transpose(1, 2)

    def restore(self, out: Tensor) -> Tensor:
        """Puts the outputs, [B, Sq, H, Dv], back in their queries' first order."""
        return out if self.query_places is None else _take_tokens(out, self.query_places)


def padding_of(mask: Mask, queries: int, device: torch.device) -> Padding | None:
    """How our ops can hide the mask's padding. If they cannot, only a dense mask will do."""
    if mask.real is None:
        return Padding(mask.window)
    real = mask.real.to(device)
    keys = real.shape[1]
    end = keys if mask.filled is None else mask.filled
    end = end.to(device) if isinstance(end, Tensor) else end
    is_readable = _tracing.may_read(real) and not (queries == 1 and mask.filled is not None)
    if is_readable and real.all():
        return Padding(mask.window)

    columns = torch.arange(keys, device=device)
    real = real if mask.filled is None else real & (columns < end)
    if is_readable and _is_one_run(real, queries):
        return Padding(mask.window, kv_starts=(real.cumsum(1) == 0).sum(1))
    if mask.window is not None and mask.window < keys:
        # transformers counts padding as part of a window, so each query would need a window of its own.
        if queries > 1:
            return None
        real = real & (columns >= end - mask.window)
    if queries == 1:
        return real_keys_first(real)
    real_queries = real[:, columns[:queries] + (end - queries)]
    places = _places(~real_queries)
    order = _inverse(_places(real))
    return Padding(key_order=order, kv_lens=real.sum(1), query_order=_inverse(places), query_places=places)


def real_keys_first(real: Tensor) -> Padding:
    """For one query a sequence, which sees just the `real` keys."""
    return Padding(key_order=_inverse(_places(real)), kv_lens=real.sum(1))


def _is_one_run(real: Tensor, queries: int) -> bool:
    """Whether `kv_starts` is enough. Padding on the right of a prefill needs no mask, as only other padding sees it."""
    run_ends = real[:, :-1] & ~real[:, 1:]
    if queries == 1:
        return not run_ends.any()
    return bool((run_ends.sum(1) + real[:, -1] <= 1).all())


def _places(goes_first: Tensor) -> Tensor:
    """Each column's place after a stable partition of its row. A scan costs far less than a sort."""
    ahead = goes_first.cumsum(1)
    columns = torch.arange(goes_first.shape[1], device=goes_first.device)
    return torch.where(goes_first, ahead - 1, ahead[:, -1:] + columns - ahead)


def _inverse(permutations: Tensor) -> Tensor:
    columns = torch.arange(permutations.shape[1], device=permutations.device).expand_as(permutations)
    return torch.empty_like(permutations).scatter(1, permutations, columns)


def _take_tokens(x: Tensor, columns: Tensor) -> Tensor:
    return x[torch.arange(x.shape[0], device=x.device)[:, None], columns]
