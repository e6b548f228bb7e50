"""`mla_attention` under the signatures of FlashMLA's dense decoding."""

from typing import Any

from torch import Tensor

from ferrokern._dispatch import check_layout, refuse_options
from ferrokern._mla import mla_attention

# It only chooses among FlashMLA's own kernels.
_HINTS = ("use_legacy",)


def get_mla_metadata(*_: Any, **__: Any) -> tuple[None, None]:
    """As in `flash_mla`. Our kernels schedule themselves, so there is nothing to prepare."""
    return None, None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Any = None,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """As in `flash_mla`, for dense attention on a cache of floats with one head. It returns (out, lse).

    The schedule is ignored, and pages may be of any size.
    """
    refuse_options({"is_fp8_kvcache": is_fp8_kvcache, "indices": indices, **kwargs}, _HINTS)
    check_layout("q", q, "[B, Sq, H, D]")
    check_layout("k_cache", k_cache, "[pages, page_size, 1, D]")
    if k_cache.shape[2] != 1:
        raise ValueError(f"k_cache has {k_cache.shape[2]} heads, but must have 1")

    batch, queries, heads, width = q.shape
    # Where all of a sequence's queries see the same keys, they are as good as more heads of one query.
    is_folded = not causal and queries > 1
    out, lse = mla_attention(
        q.flatten(1, 2)[:, None] if is_folded else q,
        k_cache[:, :, 0],
        rank=head_dim_v,
        softmax_scale=width**-0.5 if softmax_scale is None else softmax_scale,
        block_table=block_table,
        kv_lens=cache_seqlens,
        return_lse=True,
    )
    if is_folded:
        return out.view(batch, queries, heads, head_dim_v), lse.view(batch, queries, heads).mT.contiguous()
    return out, lse
