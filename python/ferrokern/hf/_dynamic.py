"""The layer of an int8 cache that grows as it needs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ferrokern.hf._layer import Indices, Int8Layer, NewTokens, check_crop
from ferrokern.hf._mask import Mask
from ferrokern.hf._padding import padding_of


def _spare_rows(kept: int) -> int:
    """With an eighth to spare, a token is copied 8 times on average, while every step reads it."""
    return kept // 8 + 16


class DynamicInt8Layer(Int8Layer):
    """Its tokens lie in order. When the buffers are full, those that a window still needs move to new ones."""

    is_croppable = True
    record_past = False  # Whether `crop` must be able to undo all that came since the last `crop`.
    first = 0  # The token in row 0.
    settled = 0  # While the past is recorded, the tokens that no `crop` will remove.

    def __init__(self, window: int | None) -> None:
        super().__init__(window)
        self.length = 0

    @property
    def is_sliding(self) -> bool:
        return self.window is not None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        kept = key_states.shape[2] - self._first_visible(key_states.shape[2])
        self._allocate(key_states, value_states, rows=kept + _spare_rows(kept))

    def _first_visible(self, token: int) -> int:
        return 0 if self.window is None else max(0, token - self.window + 1)

    def _advance(self, tokens: int) -> bool:
        start = self.length
        self.length += tokens
        if self.length - self.first > self.buffers[0].shape[1]:
            # A first prefill attends to its floats, so it need only store what the next token sees.
            oldest_query = self.settled if self.record_past else start or self.length
            self._move(max(self.first, self._first_visible(oldest_query)), start)
        return start == 0

    def _move(self, first: int, end: int) -> None:
        """Copies the tokens from `first` up to `end` into new buffers, which have room for the rest."""
        rows = self.length - first + _spare_rows(self.length - self._first_visible(self.length))
        old = self.buffers
        self.buffers = [x.new_empty((x.shape[0], rows, *x.shape[2:])) for x in old]
        if end > first:
            for buffer, kept in zip(self.buffers, old, strict=True):
                buffer[:, : end - first] = kept[:, first - self.first : end - self.first]
        self.first = first

    def _new_rows(self, new: NewTokens) -> Tensor:
        end = self.length - self.first
        return torch.arange(max(0, end - new.keys.shape[2]), end, device=new.keys.device)

    def _filled_by_first(self, tokens: int) -> int:
        return self.length - self.first

    def _indices(self, new: NewTokens, mask: Mask, queries: int) -> Indices | None:
        mask = mask if mask.window or not self.window else replace(mask, window=self.window)
        if (padding := padding_of(mask, queries, new.keys.device)) is None:
            return None
        first_visible = self._first_visible(self.length - new.keys.shape[2])
        return self._indices_in_order(new, padding, self.length - self.first, first_visible - self.first)

    def _with_past(self, new: NewTokens, mask: Mask) -> tuple[Tensor, Tensor, Mask]:
        start = self.length - new.keys.shape[2]
        keys, values = self._read(slice(self._first_visible(start) - self.first, start - self.first), new)
        return torch.cat([keys, new.keys], 2), torch.cat([values, new.values], 2), mask

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        kv_offset = self._first_visible(self.length)
        return self.length + query_length - kv_offset, kv_offset

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.window or -1

    def reset(self) -> None:
        self.buffers = []
        self.offset = self.pending = None
        self.length = self.first = self.settled = 0
        self.is_initialized = False

    def activate_past_recording(self, **_: Any) -> None:
        if not self.record_past:
            self.record_past = True
            self.settled = self.length

    def crop(self, tokens_to_remove: int) -> None:
        check_crop(tokens_to_remove)
        self._store_pending()
        length = max(0, self.length + int(tokens_to_remove))
        if length == 0:
            self.first = 0
        elif self._first_visible(length) < self.first:
            raise RuntimeError(
                f"tokens_to_remove is {tokens_to_remove}, but a sliding window has dropped keys that this would need:"
                " call the cache's activate_past_recording() before the tokens that may be removed"
            )
        self.length = self.settled = length
