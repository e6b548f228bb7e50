"""All that lies between the projections of a Gated DeltaNet layer."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from ferrokern import _native
from ferrokern._dispatch import Precision, call, declared, define, define_declared, under_autocast

_LAYOUTS = {"qkv": "[B, S, C]", "z": "[B, S, H, V]"}

_plain = define_declared("gated_delta_mixer", lambda z, **_: [z.new_empty(z.shape)], _LAYOUTS)
_stateful = define(
    f"gated_delta_mixer_states({declared('gated_delta_mixer', ['conv_state', 'state'])}) -> Tensor",
    lambda arguments: _native.run("gated_delta_mixer", arguments)[0],
    lambda z, **_: z.new_empty(z.shape),
    layouts=_LAYOUTS,
    written=lambda arguments: [arguments["conv_state"], arguments["state"]],
)


def gated_delta_mixer(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    *,
    key_heads: int,
    beta_scale: float = 1.0,
    eps: float = 1e-6,
    conv_state: Tensor | None = None,
    state: Tensor | None = None,
    state_layout: Literal["kv", "vk"] = "kv",
    cu_seqlens: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_state: Tensor | None = None,
    precision: Precision | None = None,
) -> Tensor:
    """All that lies between the projections of a Gated DeltaNet layer::

        q, k, v = silu(causal convolution of each channel of qkv)
        gate = exp(-exp(a_log) * softplus(a + dt_bias))
        beta = beta_scale * sigmoid(b)
        o = the delta rule, with q and k of unit length and a scale of K ** -0.5
        out = rms_norm(o, norm_weight, eps) * silu(z)

    qkv is [B, S, C], with q, k and v in that order. z and out are [B, S, H, V], a and b [B, S, H], and conv_weight
    [C, W]. `conv_state`, [N, C, W - 1], and `state` are given together, and are updated in place. `cu_seqlens`,
    `state_indices` and `has_state` are as in `linear_attention`, and apply to both.
    """
    has_states = conv_state is not None and state is not None
    result = call(
        _stateful if has_states else _plain,
        qkv=qkv,
        z=z,
        a=a,
        b=b,
        conv_weight=conv_weight,
        a_log=a_log,
        dt_bias=dt_bias,
        norm_weight=norm_weight,
        key_heads=key_heads,
        beta_scale=beta_scale,
        eps=eps,
        conv_state=conv_state,
        state=state,
        state_layout=state_layout,
        cu_seqlens=cu_seqlens,
        state_indices=state_indices,
        has_state=has_state,
        precision=under_autocast(precision, qkv),
    )
    out: Tensor = result if has_states else result[0]
    return out


def log_gate(a: Tensor, a_log: Tensor | None, dt_bias: Tensor | None) -> Tensor:
    """The logarithm of the mixer's gate, in PyTorch's ops. A missing `a_log` or `dt_bias` counts as 0."""
    steps = F.softplus(a.float() if dt_bias is None else a.float() + dt_bias)
    return -steps if a_log is None else -a_log.float().exp() * steps
