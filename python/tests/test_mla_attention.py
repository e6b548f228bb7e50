"""`mla_attention`, and FlashMLA's function on top of it, against plain PyTorch."""

import pytest
import torch
from plain import assert_close

import ferrokern as fk
from ferrokern.compat import flash_mla_with_kvcache, get_mla_metadata


def plain(q, keys, rank, scale, lengths, causal=True):
    scores = scale * torch.einsum("bqhd,bkd->bhqk", q.double(), keys.double())
    later = causal * torch.arange(q.shape[1] - 1, -1, -1)[:, None]
    scores = scores.masked_fill(torch.arange(keys.shape[1]) >= lengths[:, None, None, None] - later, -torch.inf)
    return torch.einsum("bhqk,bkr->bqhr", scores.softmax(-1), keys[..., :rank].double()), scores.logsumexp(-1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
def test_a_cache_whole_or_in_two_parts(device, dtype, tolerance):
    q, cache, lengths = (
        torch.randn(2, 3, 5, 40, dtype=dtype),
        torch.randn(2, 300, 40, dtype=dtype),
        torch.tensor([300, 7]),
    )
    wanted = plain(q, cache, 32, 0.2, lengths)
    cache[1, 7:] = torch.nan
    for parts in ([cache], cache.split([32, 8], -1)):
        out, lse = fk.mla_attention(q, *parts, rank=32, softmax_scale=0.2, kv_lens=lengths, return_lse=True)
        assert (out.dtype, lse.dtype) == (dtype, torch.float32)
        assert_close(out, wanted[0], tolerance)
        assert_close(lse, wanted[1], tolerance)


def paged(queries):
    q, pages = torch.randn(2, queries, 4, 576, dtype=torch.bfloat16), torch.randn(4, 64, 1, 576, dtype=torch.bfloat16)
    return q, pages, torch.randperm(4).int().view(2, 2), torch.tensor([100, 9], dtype=torch.int32)


@pytest.mark.parametrize(("queries", "causal"), [(1, False), (3, False), (3, True)])
def test_flash_mlas_dense_form(device, queries, causal):
    q, pages, table, lengths = inputs = paged(queries)
    got = flash_mla_with_kvcache(*inputs, 512, *get_mla_metadata(lengths, 4, 1), causal=causal, use_legacy=True)
    for ours, wanted in zip(got, plain(q, pages[table].flatten(1, 3), 512, 1 / 24, lengths, causal), strict=True):
        assert_close(ours, wanted, 1e-2)


@pytest.mark.parametrize("name", ["is_fp8_kvcache", "indices", "attn_sink", "enable_batch_invariant"])
def test_flash_mlas_other_forms_raise(name):
    with pytest.raises(ValueError, match=f"{name} is set"):
        flash_mla_with_kvcache(*paged(1), 512, **{name: True})


def test_flash_mla_with_several_key_heads_raises():
    q, pages, *indices = paged(1)
    with pytest.raises(ValueError, match="k_cache has 2 heads"):
        flash_mla_with_kvcache(q, pages.expand(-1, -1, 2, -1), *indices, 512)
