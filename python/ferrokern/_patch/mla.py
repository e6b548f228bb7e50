"""The attention of DeepSeek-V2, V3 and their kin: our KV projection, and decoding on the latent cache."""

from typing import Any

import torch
from torch import Tensor

from ferrokern import _fallback, _layers, _mla, _native, _tracing, _versions
from ferrokern._dispatch import Precision
from ferrokern._patch import gradients, submodules
from ferrokern._patch.visible_keys import VisibleKeys, visible_keys

OLDEST_TRANSFORMERS = _versions.HYBRIDS

_USUAL_ORDER = ("hidden_states", "position_embeddings", "attention_mask", "cache")
# Each class, the order of its arguments, and how it rotates. "configured" leaves that to `rope_interleave`.
LAYERS = {
    "AXK1Attention": (_USUAL_ORDER, "configured"),
    "BailingHybridAttention": (_USUAL_ORDER, "interleaved"),
    "DeepseekV2Attention": (("hidden_states", "attention_mask", "cache", "position_embeddings"), "interleaved-kept"),
    "DeepseekV3Attention": (_USUAL_ORDER, "configured"),
    "Glm4MoeLiteAttention": (_USUAL_ORDER, "configured"),
    "KimiLinearAttention": (("hidden_states", "attention_mask", "cache"), None),
    "MiniCPM3Attention": (_USUAL_ORDER, "half"),
    "YoutuAttention": (_USUAL_ORDER, "configured"),
}

_REPLACED = ("kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj")
# At DeepSeek's sizes, attending on the latent takes fewer operations than expanding it up to about 170 queries.
_FEW_QUERIES = 64
_MAX_RANK = 512
_MAX_ROTATED = 64
# These compute plain attention under the mask that they are given.
_PLAIN_ATTENTIONS = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flash_attention_4")
# Each of these keywords would change what they compute or return.
_ATTENTION_OPTIONS = ("cu_seq_lens_q", "output_attentions", "position_bias", "s_aux", "sliding_window", "softcap")


def _bind(layer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
    """A call's arguments in the usual order, and then its other keywords."""
    named = {**dict(zip(LAYERS[type(layer).__name__][0], arguments, strict=False)), **options}
    hidden, positions, mask, cache = [named.pop(name, None) for name in _USUAL_ORDER]
    old_cache = named.pop("past_key_values", None)  # The cache's name in older releases.
    return hidden, positions, mask, old_cache if cache is None else cache, named


def obstacle(layer: Any, /, *arguments: Any, **options: Any) -> str | None:
    hidden, positions, mask, cache, _ = _bind(layer, arguments, options)
    tables = positions if isinstance(positions, tuple | list) else [positions]
    return (
        _fallback.input_obstacle("hidden_states", hidden)
        or ("qk_rope_head_dim is odd" if layer.qk_rope_head_dim % 2 else None)
        or submodules.obstacle(layer, _REPLACED, hidden.device, takes_fp8=True)
        or gradients.obstacle(layer, [hidden, mask, *tables], cache)
    )


def forward(layer: Any, precision: Precision | None, /, *arguments: Any, **options: Any) -> Any:
    hidden, positions, mask, cache, kwargs = _bind(layer, arguments, options)
    batch, queries = hidden.shape[:2]
    # A traced call can read only one query's mask. A higher limit would also bound the lengths of an exported graph.
    few_queries = 1 if torch.compiler.is_compiling() else _FEW_QUERIES
    decodes = cache is not None and queries <= few_queries and _can_absorb(layer, kwargs)
    if not decodes and _is_cublas_as_fast(hidden.device):
        return type(layer).forward(layer, *arguments, **options)

    kept, turned = _queries(layer, hidden, positions)
    projection = _projection(layer, kept.dtype, precision)
    rank = layer.kv_lora_rank
    sizes = [rank + layer.qk_rope_head_dim, layer.num_heads, layer.qk_head_dim, layer.v_head_dim]
    cos, sin = _angles(layer, hidden, positions)
    # The cast is the one that autocast would make.
    latent, *expanded = _mla.compress(projection, sizes, hidden.to(kept.dtype), cos, sin, expands=cache is None)

    if cache is not None:
        latent, rotated = latent[:, None].split([rank, layer.qk_rope_head_dim], -1)
        # Under autocast the model's own code caches wider types, and it may continue on this cache.
        parts = (
            latent.to(torch.promote_types(latent.dtype, layer.kv_a_layernorm.weight.dtype)),
            rotated.to(turned.dtype),
        )
        latent, rotated = [part[:, 0].to(kept.dtype) for part in cache.update(*parts, layer.layer_idx, kwargs=kwargs)]
        if decodes and (visible := visible_keys(layer, mask, batch, queries, latent.shape[1])):
            return _output(
                layer, hidden, _attend_on_latent(layer, precision, kept, turned, latent, rotated, visible)
            ), None
        expanded = list(_mla.expand(projection, sizes, latent, rotated))

    theirs = _fallback.modeling(layer)
    attend = theirs.ALL_ATTENTION_FUNCTIONS.get_interface(
        layer.config._attn_implementation, theirs.eager_attention_forward
    )
    kwargs |= {"dropout": layer.attention_dropout if layer.training else 0.0, "scaling": layer.scaling}
    k, v = [x.transpose(1, 2) for x in expanded]
    out, weights = attend(layer, torch.cat([kept, turned], -1), k, v, mask, **kwargs)
    return _output(layer, hidden, out), weights


@_tracing.constant
def _is_cublas_as_fast(device: torch.device) -> bool:
    """Whether a call that only projects gains nothing from our ops."""
    return device.type == "cuda" and not _native.is_hopper(device.index)


def _can_absorb(layer: Any, kwargs: dict[str, Any]) -> bool:
    """Whether `mla_attention` computes all that the model's own attention would, the mask aside."""
    return (
        layer.kv_lora_rank <= _MAX_RANK
        and layer.qk_rope_head_dim <= _MAX_ROTATED
        and layer.config._attn_implementation in _PLAIN_ATTENTIONS
        and not (layer.training and layer.attention_dropout)
        and not layer.config.output_attentions
        and all([kwargs.get(name) is None or kwargs[name] is False for name in _ATTENTION_OPTIONS])
    )


def _rope(layer: Any) -> str | None:
    rope = LAYERS[type(layer).__name__][1]
    if rope == "configured":
        return "interleaved" if layer.config.rope_interleave else "half"
    return rope


def _queries(layer: Any, hidden: Tensor, positions: Any) -> tuple[Tensor, Tensor]:
    """[B, H, S, Dn] and [B, H, S, P], from the model's own modules and functions."""
    theirs = _fallback.modeling(layer)
    if layer.q_lora_rank is None:
        q = layer.q_proj(hidden)
    else:
        q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(hidden)))
    q = torch.unflatten(q, -1, (layer.num_heads, -1)).transpose(1, 2)
    kept, turned = q.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], -1)
    rope = _rope(layer)
    if rope == "interleaved-kept":
        # Their function cannot take an empty tensor, so one head stands in for the keys.
        turned = theirs.apply_rotary_emb(turned, turned[:, :1], positions.to(q.device))[0]
    elif rope is not None:
        rotate = theirs.apply_rotary_pos_emb_interleave if rope == "interleaved" else theirs.apply_rotary_pos_emb
        turned = rotate(turned, turned[:, :0], *positions)[0]
    return kept, turned


def _angles(layer: Any, hidden: Tensor, positions: Any) -> list[Tensor]:
    """cos and sin, [B, S, P / 2]."""
    pairs = layer.qk_rope_head_dim // 2
    rope = _rope(layer)
    if rope is None:
        tables = [hidden.new_ones(pairs), hidden.new_zeros(pairs)]
    elif rope == "interleaved-kept":
        tables = list(torch.view_as_real(positions.to(hidden.device)).movedim(-1, 0).contiguous())
    else:
        tables = [table[..., :pairs] for table in positions]  # They hold every angle twice.
    return [table.expand(*hidden.shape[:2], pairs) for table in tables]


def _projection(layer: Any, dtype: torch.dtype, precision: Precision | None) -> _layers.Layer:
    return _layers.live(
        submodules.weights(layer, _REPLACED),
        dtype=str(dtype),
        kv_heads=layer.num_heads,
        v_dim=layer.v_head_dim,
        rope=_rope(layer) or "half",
        eps=layer.kv_a_layernorm.variance_epsilon,
        precision=precision,
    )


def _attend_on_latent(
    layer: Any,
    precision: Precision | None,
    kept: Tensor,
    turned: Tensor,
    latent: Tensor,
    rotated: Tensor,
    visible: VisibleKeys,
) -> Tensor:
    """[B, S, H, v_dim]. The up-projections go into the few queries and outputs, and not into all of the cache."""
    batch, heads, queries, _ = kept.shape
    rank = layer.kv_lora_rank
    weight = submodules.float_weight(layer.kv_b_proj, latent.dtype).reshape(heads, -1, rank)
    to_keys, to_values = weight.split([layer.qk_nope_head_dim, layer.v_head_dim], 1)
    absorbed = torch.bmm(kept.transpose(0, 1).flatten(1, 2), to_keys).view(heads, batch, queries, rank)
    q = torch.cat([absorbed.permute(1, 2, 0, 3), turned.transpose(1, 2)], -1).to(latent.dtype)
    if visible.block_table is not None:
        latent, rotated = latent.flatten(0, 1)[:, None], rotated.flatten(0, 1)[:, None]
    out = _mla.mla_attention(
        q,
        latent,
        rotated,
        rank=rank,
        softmax_scale=layer.scaling,
        block_table=visible.block_table,
        kv_lens=visible.kv_lens,
        kv_starts=visible.kv_starts,
        precision=precision,
    )
    values = torch.bmm(out.flatten(0, 1).transpose(0, 1), to_values.mT)
    return values.view(heads, batch, queries, layer.v_head_dim).permute(1, 2, 0, 3)


def _output(layer: Any, hidden: Tensor, out: Tensor) -> Any:
    if "g_proj" in layer._modules:  # Bailing gates each head.
        out = out * layer.g_proj(hidden).float().sigmoid().to(hidden.dtype)[..., None]
    return layer.o_proj(out.flatten(2))
