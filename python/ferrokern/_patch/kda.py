"""The KDA layers of Kimi-Linear and its kin, with our delta rule between their own convolution and gates."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrokern import _versions
from ferrokern._dispatch import Precision
from ferrokern._patch import recurrent, submodules

OLDEST_TRANSFORMERS = _versions.HYBRIDS
LAYERS = ("BailingHybridDeltaAttention", "Glm5NextTextLinearAttention", "KimiLinearDeltaAttention")


def obstacle(layer: Any, /, *arguments: Any, **keywords: Any) -> str | None:
    return recurrent.obstacle(layer, recurrent.read_call(*arguments, **keywords), (), layer.head_dim)


def forward(layer: Any, precision: Precision | None, /, *arguments: Any, **keywords: Any) -> Tensor:
    call = recurrent.read_call(*arguments, **keywords)
    state = recurrent.starting_state(layer, call, needs_bounds=True)
    hidden = recurrent.mask_padding(layer, call, call.hidden_states)

    qkv = torch.cat([layer.q_proj(hidden), layer.k_proj(hidden), layer.v_proj(hidden)], -1)
    q, k, v = recurrent.convolve(layer, call, qkv).unflatten(-1, (3, -1, layer.head_dim)).unbind(2)
    inputs = [q, k, v, layer.forget_gate(hidden), layer.b_proj(hidden).sigmoid()]
    out = recurrent.delta_rule(layer, inputs, state, call.cache, cu_seqlens=call.cu_seq_lens_q, precision=precision)

    gate = layer.g_proj(hidden) if "g_proj" in layer._modules else layer.g_b_proj(layer.g_a_proj(hidden))
    projected: Tensor = layer.o_proj(_gated_norm(layer, out, gate.view(out.shape)).flatten(2))
    return projected


def _gated_norm(layer: Any, out: Tensor, gate: Tensor) -> Any:
    """The layer's own norm takes a dozen passes in f32, which would cost more than the rule. This takes three."""
    norm = layer.o_norm
    if submodules.obstacle(layer, ["o_norm"], out.device):
        return norm(out, gate)
    normed = F.rms_norm(out, out.shape[-1:], norm.weight.to(out.dtype), norm.variance_epsilon)
    return normed * recurrent.activation(layer, norm.activation)(gate)
