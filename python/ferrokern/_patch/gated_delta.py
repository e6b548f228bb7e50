"""The Gated DeltaNet layers of Qwen3.5 and its kin. They keep their projections, and our mixer does the rest.

In training, and where the mixer cannot stand in for a layer's convolution or norm, our delta rule runs between the
layer's own.
"""

from typing import Any

import torch
from torch import Tensor

from ferrokern import _versions
from ferrokern._dispatch import Precision
from ferrokern._mixer import gated_delta_mixer, log_gate
from ferrokern._patch import gradients, recurrent, submodules

OLDEST_TRANSFORMERS = _versions.HYBRIDS
LAYERS = (
    "LaraMiniGatedDeltaNet",
    "OlmoHybridGatedDeltaNet",
    "Qwen3NextGatedDeltaNet",
    "Qwen3_5GatedDeltaNet",
    "Qwen3_5MoeGatedDeltaNet",
    "Qwen4ExpTextGatedDeltaNet",
    "Qwen4MoeTextGatedDeltaNet",
    "Qwen4TextGatedDeltaNet",
)

_SILU = ("silu", "swish")
_MAX_TAPS = 4


def obstacle(layer: Any, /, *arguments: Any, **keywords: Any) -> str | None:
    head_dim = max(layer.head_k_dim, layer.head_v_dim)
    return recurrent.obstacle(layer, recurrent.read_call(*arguments, **keywords), ("A_log", "dt_bias"), head_dim)


def forward(layer: Any, precision: Precision | None, /, *arguments: Any, **keywords: Any) -> Tensor:
    call = recurrent.read_call(*arguments, **keywords)
    state = recurrent.starting_state(layer, call, needs_bounds=True)
    hidden = recurrent.mask_padding(layer, call, call.hidden_states)
    qkv, z, a, b = _project(layer, hidden)
    norm, out_proj = ("o_norm", "o_proj") if "o_norm" in layer._modules else ("norm", "out_proj")
    beta_scale = 2.0 if getattr(layer, "allow_neg_eigval", False) else 1.0
    options: dict[str, Any] = {"cu_seqlens": call.cu_seq_lens_q, "precision": precision}

    cache = call.cache
    suits_cache = cache is None or (call.seq_idx is None and _is_plain(layer, cache))
    if suits_cache and _mixer_serves(layer, norm, qkv) and not gradients.obstacle(layer, [qkv, z, a, b], cache):
        out = _mix(layer, layer._modules[norm], [qkv, z, a, b], state, cache, beta_scale=beta_scale, **options)
    else:
        convolved = recurrent.convolve(layer, call, qkv)
        q, k, v = convolved.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
        inputs = [
            q.unflatten(-1, (-1, layer.head_k_dim)),
            k.unflatten(-1, (-1, layer.head_k_dim)),
            v.unflatten(-1, (-1, layer.head_v_dim)),
            log_gate(a, layer.A_log, layer.dt_bias),
            beta_scale * b.sigmoid(),
        ]
        out = recurrent.delta_rule(layer, inputs, state, cache, **options)
        out = layer._modules[norm](out.flatten(0, 2), z.flatten(0, 2))
    projected: Tensor = layer._modules[out_proj](out.reshape(*hidden.shape[:2], layer.value_dim))
    return projected


def _project(layer: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """qkv, z, a and b, from projections that are joined as in Qwen3.5 or Qwen3-Next, or apart as in OLMo-Hybrid."""
    if "in_proj_qkvz" in layer._modules:
        q, k, v, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden))
        return torch.cat([q.flatten(2), k.flatten(2), v.flatten(2)], -1), z, a, b
    if "in_proj_qkv" in layer._modules:
        qkv = layer.in_proj_qkv(hidden)
        z, a, b = layer.in_proj_z(hidden), layer.in_proj_a(hidden), layer.in_proj_b(hidden)
    else:
        qkv = torch.cat([layer.q_proj(hidden), layer.k_proj(hidden), layer.v_proj(hidden)], -1)
        z, a, b = layer.g_proj(hidden), layer.a_proj(hidden), layer.b_proj(hidden)
    return qkv, z.unflatten(-1, (-1, layer.head_v_dim)), a, b


def _mixer_serves(layer: Any, norm: str, qkv: Tensor) -> bool:
    return (
        qkv.dtype != torch.float16  # The mixer's prefill has no tensor cores in f16, and the rule alone has.
        and layer.activation in _SILU
        and layer.conv_kernel_size <= _MAX_TAPS
        and layer.conv1d.bias is None
        and submodules.obstacle(layer, [norm], qkv.device) is None
        and getattr(layer._modules[norm], "activation", "silu") in _SILU
    )


def _is_plain(layer: Any, cache: Any) -> bool:
    """Whether the cache only keeps the latest states, so that they may be updated where they lie."""
    is_theirs = type(cache.layers[layer.layer_idx]).__module__ == "transformers.cache_utils"
    return is_theirs and hasattr(cache, "increase_count") and not cache.is_recording_past(layer.layer_idx)


def _mix(layer: Any, norm: Any, inputs: list[Tensor], state: Tensor | None, cache: Any, **options: Any) -> Tensor:
    """The mixer's output for qkv, z, a and b. The cache gets the new states."""
    qkv, z, a, b = inputs
    weights = layer.conv1d.weight[:, 0], layer.A_log, layer.dt_bias, norm.weight
    options |= {"key_heads": layer.num_k_heads, "eps": norm.variance_epsilon}
    if cache is None:
        return gated_delta_mixer(qkv, z, a, b, *weights, **options)

    index = layer.layer_idx
    batch, tokens, channels = qkv.shape
    # The cache keeps one more row of qkv than the convolution ever reads.
    history = cache.get_conv_state(index)[..., 1:] if state is not None else None
    if history is not None and tokens == 1:
        cache.increase_count(index, 0)
        return gated_delta_mixer(qkv, z, a, b, *weights, conv_state=history, state=state, **options)

    # Only the cache's own updates allocate it and count several tokens, so the mixer works on copies.
    if history is None or state is None:
        history = qkv.new_zeros(batch, channels, layer.conv_kernel_size - 1)
        state = qkv.new_zeros(batch, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, dtype=torch.float32)
    else:
        history, state = history.clone(), state.clone()
    out = gated_delta_mixer(qkv, z, a, b, *weights, conv_state=history, state=state, **options)
    cache.update_conv_state(qkv.mT, index, conv_kernel_size=layer.conv_kernel_size)
    cache.update_recurrent_state(state, index)
    return out
