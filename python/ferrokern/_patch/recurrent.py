"""What the hybrid models' recurrent layers share: the convolution, the cache, and packed sequences."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrokern import _fallback
from ferrokern._linear import linear_attention

_MAX_HEAD_DIM = 256


class Call(NamedTuple):
    """The arguments of such a layer's forward."""

    hidden_states: Tensor
    cache: Any
    attention_mask: Tensor | None
    cu_seq_lens_q: Tensor | None
    seq_idx: Tensor | None
    others: dict[str, Any]


def read_call(
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    cache_params: Any = None,  # The cache's older name.
    cu_seq_lens_q: Tensor | None = None,
    seq_idx: Tensor | None = None,
    **others: Any,
) -> Call:
    return Call(hidden_states, cache_params if cache is None else cache, attention_mask, cu_seq_lens_q, seq_idx, others)


def activation(layer: Any, name: str) -> Any:
    return _fallback.modeling(layer).ACT2FN[name]


def obstacle(layer: Any, call: Call, weights: Iterable[str], head_dim: int) -> str | None:
    """Why our ops cannot serve a layer whose convolution and `weights` they read, and whose widest head is given."""
    if head_dim > _MAX_HEAD_DIM:
        return f"a head has {head_dim} channels, above our limit of {_MAX_HEAD_DIM}"
    if reason := _fallback.input_obstacle("hidden_states", call.hidden_states):
        return reason
    for name, weight in [("conv1d.weight", layer.conv1d.weight), *[(name, getattr(layer, name)) for name in weights]]:
        if reason := _fallback.tensor_obstacle(name, weight, call.hidden_states.device):
            return reason
    return _fallback.derivative_obstacle([])  # Our rule has a backward pass, but no other derivative.


def starting_state(layer: Any, call: Call, *, needs_bounds: bool) -> Tensor | None:
    """The state after the earlier tokens, if any. Ask before the convolution, which marks the cache as filled.

    It also checks packed input. The convolution finds the sequences in `seq_idx`, and a rule that `needs_bounds` in
    `cu_seq_lens_q`.
    """
    state: Tensor | None = _cached_state(layer, call.cache)
    if call.seq_idx is None:
        if call.cu_seq_lens_q is not None and call.cu_seq_lens_q.shape[0] > 2:
            raise ValueError("seq_idx is missing: with cu_seq_lens_q alone, the convolution would mix packed sequences")
    elif needs_bounds and call.cu_seq_lens_q is None:
        raise ValueError("cu_seq_lens_q is missing: with seq_idx alone, the delta rule would mix packed sequences")
    elif state is not None:
        raise ValueError("cache holds earlier tokens, which packed sequences cannot continue")
    return state


def _cached_state(layer: Any, cache: Any) -> Any:
    if cache is None:
        return None
    if hasattr(cache, "get_recurrent_state"):
        return cache.get_recurrent_state(layer.layer_idx)
    return cache.layers[layer.layer_idx].recurrent_states[0] if cache.has_previous_state(layer.layer_idx) else None


def undoable_tokens(layer: Any, cache: Any) -> int:
    """For speculative decoding, a cache asks for the state before each of so many of the last tokens too."""
    return cache.get_recurrent_states_to_keep(layer.layer_idx) if hasattr(cache, "get_recurrent_states_to_keep") else 0


def mask_padding(layer: Any, call: Call, tokens: Tensor) -> Tensor:
    masked: Tensor = _fallback.modeling(layer).apply_mask_to_padding_states(tokens, call.attention_mask)
    return masked


def convolve(layer: Any, call: Call, channels: Tensor) -> Tensor:
    """The layer's causal convolution of [B, S, C], which continues from the cache and updates it."""
    if call.seq_idx is None:
        convolved: Tensor = _convolve_as_the_model(layer, channels.mT, call.cache, call.others)
    else:
        convolved = _convolve_packed(layer, channels.mT, call.cache, call.seq_idx)
    # The convolution may leave the tokens contiguous, and our ops read rows of channels.
    return convolved.mT.contiguous()


def _convolve_as_the_model(layer: Any, channels: Tensor, cache: Any, kwargs: dict[str, Any]) -> Any:
    theirs = _fallback.modeling(layer)
    conv = layer.conv1d
    if hasattr(theirs, "causal_conv1d_forward"):
        return theirs.causal_conv1d_forward(conv, channels, cache, layer.layer_idx, layer.activation, **kwargs)
    tokens = channels.shape[-1]
    if cache is not None:
        channels = cache.update_conv_state(channels, layer.layer_idx, conv_kernel_size=layer.conv_kernel_size)
    return theirs.causal_conv1d_fn(channels, conv.weight[:, 0], conv.bias, activation=layer.activation)[..., -tokens:]


def _convolve_packed(layer: Any, channels: Tensor, cache: Any, seq_idx: Tensor) -> Any:
    """The same within each sequence. Without the causal_conv1d package, the model's own leaks or refuses."""
    if cache is not None:
        cache.update_conv_state(channels, layer.layer_idx, conv_kernel_size=layer.conv_kernel_size)
    conv = layer.conv1d
    total = 0.0 if conv.bias is None else conv.bias[:, None]
    for lag in range(layer.conv_kernel_size):
        same_sequence = delayed(seq_idx, lag) == seq_idx
        earlier = torch.where(same_sequence[:, None], delayed(channels, lag), 0)
        total = total + conv.weight[..., -1 - lag].float() * earlier
    return activation(layer, layer.activation)(total).to(channels.dtype)


def delayed(tensor: Tensor, lag: int) -> Tensor:
    """The tensor, moved `lag` places along its last dimension, after zeros."""
    return F.pad(tensor, (lag, 0))[..., : tensor.shape[-1]]


def recur(layer: Any, inputs: list[Tensor], state: Tensor | None, cache: Any, **options: Any) -> Tensor:
    """The output for q, k, v, the gate's logarithm and beta. The cache gets the new state."""
    q, k, v, gate, beta = inputs
    options |= {"gate_space": "log", "initial_state": state}
    if cache is None:
        out: Tensor = linear_attention(q, k, v, gate, beta, **options)
        return out

    if state is not None and torch.is_grad_enabled():  # The backward pass needs it, and the cache overwrites its own.
        options["initial_state"] = state.clone()
    tokens = q.shape[1]
    steps = min(undoable_tokens(layer, cache), tokens - 1)
    outs = []
    states = []
    runs = zip(*[x.split([tokens - steps] + [1] * steps, 1) for x in inputs], strict=True) if steps else [inputs]
    for q, k, v, gate, beta in runs:
        out, options["initial_state"] = linear_attention(q, k, v, gate, beta, return_state=True, **options)
        outs.append(out)
        states.append(options["initial_state"])
    cache.update_recurrent_state(states if steps else states[0], layer.layer_idx)
    return torch.cat(outs, 1) if steps else out


def delta_rule(layer: Any, inputs: list[Tensor], state: Tensor | None, cache: Any, **options: Any) -> Tensor:
    """`recur` as the gated delta nets and KDA have it."""
    scale = inputs[0].shape[-1] ** -0.5
    return recur(layer, inputs, state, cache, rule="delta", normalize_qk=True, scale=scale, **options)
