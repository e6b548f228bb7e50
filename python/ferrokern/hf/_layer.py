"""What the layers of the int8 cache share: their buffers, the keys' offset, and storing and attending.

Every token has its row, padding too, so a later mask may hide any of them.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from ferrokern._attention import append_kv_int8
from ferrokern._dispatch import under_autocast
from ferrokern.hf._mask import Mask, refuse
from ferrokern.hf._padding import Padding, padding_of
from ferrokern.hf._step import cache_step


@dataclass
class NewTokens:
    """What `update` returns for both keys and values. Attention stores them, in the launch that quantizes q."""

    layer: "Int8Layer"
    keys: Tensor  # [B, Hk, S, D]
    values: Tensor
    is_first: bool  # Whether the layer held nothing before.
    floats: tuple[Tensor, Tensor, Mask] | None = None  # Kept for later layers that share these keys.

    def to(self, device: torch.device) -> "NewTokens":
        """Such a layer may ask for them on its own device."""
        if device != self.keys.device:
            raise refuse("layers on different devices that share their keys")
        return self


@dataclass(frozen=True)
class Indices:
    """The index tensors of one step, which are the same for all layers of a kind."""

    padding: Padding
    filled: int | None = None  # The rows in use, if the host knows them and the new tokens are the last. Otherwise:
    slots: Tensor | None = None
    kv_lens: Tensor | None = None
    kv_starts: Tensor | None = None
    block_table: Tensor | None = None


class Int8Layer(CacheLayerMixin):
    """One layer's keys and values in int8, with a scale for each token and head.

    The keys are stored less an offset for each sequence and head, the mean of its first keys. That takes out a bias
    which would use up the codes' range, and shifts all of a query's scores alike, which softmax ignores.
    """

    # Pickles of ferrokern 0.1 lack these.
    window: int | None = None
    offset: Tensor | None = None  # [B, Hk, D]
    pending: NewTokens | None = None  # Tokens that are counted, but not stored yet.

    def __init__(self, window: int | None) -> None:
        CacheLayerMixin.__init__(self)
        self.window = window
        self.buffers: list[Tensor] = []  # The codes of k and of v, [B, rows, Hk, D], then their scales.

    @abstractmethod
    def _advance(self, tokens: int) -> bool:
        """Counts new tokens and makes room for them. It returns whether they are the first."""

    @abstractmethod
    def _new_rows(self, new: NewTokens) -> Tensor:
        """The rows of the new tokens, or of as many of the last ones as the layer keeps."""

    @abstractmethod
    def _filled_by_first(self, tokens: int) -> int | None:
        """The rows that so many first tokens fill, if those that it keeps lie in order from row 0."""

    @abstractmethod
    def _indices(self, new: NewTokens, mask: Mask, queries: int) -> Indices | None:
        """The step's indices, unless it cannot attend to the buffers as they lie."""

    @abstractmethod
    def _with_past(self, new: NewTokens, mask: Mask) -> tuple[Tensor, Tensor, Mask]:
        """The stored keys and values as floats, with the new ones as they came, and the mask that fits them."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self._store_pending()
        new = self.pending = NewTokens(self, key_states, value_states, self._advance(key_states.shape[2]))
        return new, new

    def attend(
        self,
        query: Tensor,
        new: NewTokens,
        mask: Mask,
        softmax_scale: float | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor | None:
        """Stores the new tokens and attends, in one call. If that cannot serve, it does nothing and returns None."""
        if new.floats is not None:  # A later layer that shares these keys follows the first.
            return None
        make_indices = self._first_indices if new.is_first else self._indices
        key = ("indices", query.device, self.window)
        indices: Indices | None = mask.once(key, lambda: make_indices(new, mask, query.shape[2]))
        if indices is None:
            return None
        q, k, offset = indices.padding.order_queries(query), new.keys, self.offset
        if new.is_first:
            if q.dtype != new.values.dtype:  # Under autocast, RoPE leaves q and k in f32 beside a 16-bit v.
                q, k = q.to(new.values.dtype), k.to(new.values.dtype)
            offset = offset if softcap is None and sinks is None else None
        out = cache_step(
            q,
            k,
            new.values,
            *self.buffers,
            offset,
            indices.filled,
            indices.slots,
            indices.kv_lens,
            indices.kv_starts,
            indices.block_table,
            indices.padding.window,
            softmax_scale,
            softcap,
            sinks,
            under_autocast(None, query),
            new.is_first,
        )
        self.pending = None
        if new.is_first:
            new.floats = new.keys, new.values, mask.first(new.keys.shape[2])
        return indices.padding.restore(out)

    def _first_indices(self, new: NewTokens, mask: Mask, queries: int) -> Indices | None:
        """The mean key of a padded batch needs the mask, so that goes the way of `store_and_read`."""
        tokens = new.keys.shape[2]
        filled = self._filled_by_first(tokens)
        padding = padding_of(mask.first(tokens), queries, new.keys.device)
        if filled is None or padding is None or padding.kv_starts is not None or padding.key_order is not None:
            return None
        return Indices(padding, filled)

    def store_and_read(self, new: NewTokens, mask: Mask, may_offset: bool) -> tuple[Tensor, Tensor, Mask]:
        """Stores the new tokens, and returns all keys and values as floats, with the mask that fits them."""
        if new.floats is not None:
            keys, values, fitted = new.floats
            return keys, values, replace(fitted, derived={})  # This layer may have fewer queries.
        if new.is_first:
            new.floats = new.keys, new.values, mask.first(new.keys.shape[2])
            if may_offset and self.offset is not None:
                self.offset.copy_(_mean_key(new.keys.detach(), new.floats[2].real))
        else:
            new.floats = self._with_past(new, mask)
        self._store_pending()
        return new.floats

    def _allocate(self, keys: Tensor, values: Tensor, rows: int) -> None:
        batch, heads, _, channels = keys.shape
        # A static layer is read whole under a mask, which would not hide a NaN.
        make = keys.new_zeros if self.is_compileable else keys.new_empty
        self.buffers = [make((batch, rows, heads, x.shape[3]), dtype=torch.int8) for x in (keys, values)]
        self.buffers += [make((batch, rows, heads), dtype=torch.float32) for _ in range(2)]
        self.offset = keys.new_zeros((batch, heads, channels), dtype=torch.float32)
        self.is_initialized = True

    def _slots(self, rows: Tensor) -> Tensor:
        """Rows of each sequence, counted over the whole batch."""
        batch, room = self.buffers[0].shape[:2]
        if batch == 1:
            return rows.view(1, -1)
        return torch.arange(0, batch * room, room, device=rows.device)[:, None] + rows

    def _store_pending(self) -> None:
        if self.pending is None:
            return
        new, self.pending = self.pending, None
        rows = self._new_rows(new)
        dropped = new.keys.shape[2] - rows.shape[0]
        if rows.shape[0] > 0:
            k, v = (x[:, :, dropped:].transpose(1, 2) for x in (new.keys, new.values))
            k = k if self.offset is None else k - self.offset[:, None]
            k_cache, v_cache, k_scale, v_scale = self.buffers
            append_kv_int8(k, v, k_cache, v_cache, k_scale, v_scale, self._slots(rows))

    def _read(self, rows: slice | Tensor, new: NewTokens) -> tuple[Tensor, Tensor]:
        """The keys and values in some rows, as floats in the new ones' types and layout."""
        k, v, k_scale, v_scale = (buffer[:, rows].float() for buffer in self.buffers)
        k, v = k * k_scale[..., None], v * v_scale[..., None]
        k = k if self.offset is None else k + self.offset[:, None]
        return k.to(new.keys.dtype).transpose(1, 2), v.to(new.values.dtype).transpose(1, 2)

    def _indices_in_order(self, new: NewTokens, padding: Padding, end: int | Tensor, first_row: int) -> Indices:
        """For keys that lie in order before row `end`, with the mask's first column in `first_row`."""
        kv_starts = None if padding.kv_starts is None else padding.kv_starts + first_row
        if padding.key_order is None and not isinstance(end, Tensor):
            return Indices(padding, filled=end, kv_starts=kv_starts)
        slots = self._slots(self._new_rows(new))
        if padding.key_order is not None and padding.kv_lens is not None:
            # With pages of one token, a page table can list any keys.
            block_table = self._slots(padding.key_order + first_row).int()
            return Indices(padding, slots=slots, kv_lens=padding.kv_lens, block_table=block_table)
        return Indices(padding, slots=slots, kv_lens=lengths(end, slots), kv_starts=kv_starts)

    def _change_batch(self, change: Callable[[Tensor], Tensor]) -> None:
        self._store_pending()
        self.buffers = [change(buffer) for buffer in self.buffers]
        self.offset = None if self.offset is None else change(self.offset)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change_batch(lambda x: x[torch.as_tensor(indices, device=x.device)])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_batch(lambda x: x.repeat_interleave(repeats, 0))


def lengths(length: int | Tensor, batched: Tensor) -> Tensor:
    """`kv_lens` that gives each sequence of a tensor the same length."""
    if isinstance(length, Tensor):
        return length.to(batched.device).repeat(batched.shape[0])
    return batched.new_full(batched.shape[:1], length, dtype=torch.int32)


def check_crop(tokens_to_remove: int) -> None:
    if tokens_to_remove > 0:
        raise ValueError(f"tokens_to_remove is {tokens_to_remove}, but counts back from the end: it must be negative")


def _mean_key(keys: Tensor, real: Tensor | None) -> Tensor:
    if real is None:
        return keys.mean(2, dtype=torch.float32)
    # A row that is all padding so far has the bias in those keys too.
    counted = (real | ~real.any(1, keepdim=True)).to(keys.device)[:, None, :, None]
    return torch.where(counted, keys, 0).sum(2, dtype=torch.float32) / counted.sum(2)
