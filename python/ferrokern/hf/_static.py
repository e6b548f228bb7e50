"""The layers of an int8 cache of fixed size. A step on them keeps every address, and reads nothing from the GPU."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ferrokern.hf._layer import Indices, Int8Layer, NewTokens, check_crop, lengths
from ferrokern.hf._mask import Mask
from ferrokern.hf._padding import Padding, padding_of, real_keys_first


class StaticInt8Layer(Int8Layer):
    """Token t lies in row t."""

    is_compileable = True
    is_croppable = True
    is_sliding = False

    def __init__(self, max_cache_len: int, window: int | None = None) -> None:
        super().__init__(window)
        self.max_cache_len = max_cache_len
        self.length = torch.tensor(0)
        self.is_empty = True  # The host's own record, as it may not read the length.

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self._allocate(key_states, value_states, self.window or self.max_cache_len)
        self.length = self.length.new_zeros((), device=key_states.device)
        self._mark_static()

    def _mark_static(self) -> None:
        """CUDA graphs may update an input in place only if it is marked so."""
        if self.is_initialized and not torch.compiler.is_compiling():
            for tensor in (*self.buffers, self.offset, self.length):
                torch._dynamo.mark_static_address(tensor)

    def _advance(self, tokens: int) -> bool:
        if tokens > self.max_cache_len:
            raise ValueError(f"max_cache_len is {self.max_cache_len}, which cannot hold {tokens} tokens")
        self.length.add_(tokens)
        was_empty = self.is_empty
        if was_empty:
            self.is_empty = False
        return was_empty

    def _last_tokens(self, count: int) -> Tensor:
        return torch.arange(-count, 0, device=self.length.device) + self.length

    def _new_rows(self, new: NewTokens) -> Tensor:
        if new.is_first:
            return torch.arange(new.keys.shape[2], device=new.keys.device)
        # Past the end, a token would land in the next sequence's rows.
        torch._assert_async(self.length <= self.max_cache_len, "the Int8Cache is full: raise its max_cache_len")
        return self._last_tokens(new.keys.shape[2])

    def _filled_by_first(self, tokens: int) -> int | None:
        return tokens if tokens <= self.buffers[0].shape[1] else None

    def _indices(self, new: NewTokens, mask: Mask, queries: int) -> Indices | None:
        padding = padding_of(mask, queries, new.keys.device)
        return None if padding is None else self._indices_in_order(new, padding, self.length, first_row=0)

    def _with_past(self, new: NewTokens, mask: Mask) -> tuple[Tensor, Tensor, Mask]:
        keys, values = self._read(slice(None), new)
        rows = self._new_rows(new)
        mask = replace(mask, filled=self.length.clone())
        return keys.index_copy(2, rows, new.keys), values.index_copy(2, rows, new.values), mask

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, 0

    def get_seq_length(self) -> int | Tensor:  # type: ignore[override]  # As in transformers' own static layers.
        return 0 if self.is_empty else self.length

    def get_max_length(self) -> int:
        return self.max_cache_len

    def reset(self) -> None:
        self.length.zero_()
        self.pending = None
        self.is_empty = True

    def crop(self, tokens_to_remove: int) -> None:
        check_crop(tokens_to_remove)
        self._store_pending()
        if tokens_to_remove:
            self.length.add_(tokens_to_remove).clamp_(min=0)

    def _change_batch(self, change: Callable[[Tensor], Tensor]) -> None:
        super()._change_batch(change)
        self._mark_static()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._store_pending()
        for tensor in (*self.buffers, self.offset):
            if tensor is not None:
                tensor.copy_(tensor[beam_idx.to(tensor.device)])


class RingInt8Layer(StaticInt8Layer):
    """For a window shorter than the cache: token t lies in row t % window."""

    is_croppable = False
    is_sliding = True
    window: int

    def _new_rows(self, new: NewTokens) -> Tensor:
        return self._last_tokens(min(new.keys.shape[2], self.window)) % self.window

    def _indices(self, new: NewTokens, mask: Mask, queries: int) -> Indices | None:
        if new.keys.shape[2] > 1:
            return None  # The later tokens would overwrite keys that the earlier ones see.
        # One query sees the whole ring, so the order of its keys does not matter.
        if mask.real is None:
            slots = self._slots(self._new_rows(new))
            return Indices(Padding(), slots=slots, kv_lens=lengths(self.length.clamp(max=self.window), slots))
        last = self.length - 1
        tokens = last - (last - torch.arange(self.window, device=last.device)) % self.window
        return self._indices_in_order(new, real_keys_first(_are_real(tokens, mask, new)), self.window, first_row=0)

    def _with_past(self, new: NewTokens, mask: Mask) -> tuple[Tensor, Tensor, Mask]:
        if mask.refusal:
            raise ValueError(f"a static Int8Cache with a sliding window cannot honour {mask.refusal}")
        past = self.window - 1
        tokens = self._last_tokens(past + new.keys.shape[2])
        keys, values = self._read(tokens[:past] % self.window, new)
        unrolled = mask.once("unrolled", lambda: Mask(_are_real(tokens, mask, new), self.window))
        return torch.cat([keys, new.keys], 2), torch.cat([values, new.values], 2), unrolled

    def get_max_length(self) -> int:
        return self.window

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove < 0:
            raise RuntimeError(
                f"tokens_to_remove is {tokens_to_remove}, but a static cache overwrites the keys that leave a sliding"
                " window: use an Int8Cache without max_cache_len"
            )
        check_crop(tokens_to_remove)


def _are_real(tokens: Tensor, mask: Mask, new: NewTokens) -> Tensor:
    """For each sequence, which `tokens` exist and are no padding. Those before the first have negative numbers."""
    exist = (tokens >= 0).expand(new.keys.shape[0], -1)
    return exist if mask.real is None else exist & mask.real.to(tokens.device)[:, tokens.clamp(min=0)]
