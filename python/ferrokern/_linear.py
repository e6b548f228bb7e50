"""Gated linear attention."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from ferrokern import _native
from ferrokern._dispatch import Precision, call, declared, define, define_declared, under_autocast


def _fake(
    q: Tensor,
    v: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    return_state: bool,
    state_layout: str,
    **_: Any,
) -> list[Tensor]:
    sequences = v.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    sides = (q.shape[3], v.shape[3]) if state_layout == "kv" else (v.shape[3], q.shape[3])
    dtype = torch.float32 if initial_state is None else initial_state.dtype
    state = v.new_empty((sequences, v.shape[2], *sides), dtype=dtype)
    return [v.new_empty(v.shape), state] if return_state else [v.new_empty(v.shape)]


def _differentiable(arguments: dict[str, Any]) -> list[str]:
    """The inputs that get gradients, in the order in which the backward op returns those."""
    return [name for name in ("q", "k", "v", "gate", "beta", "initial_state") if arguments[name] is not None]


def _fake_gradients(**arguments: Any) -> list[Tensor]:
    return [arguments[name].new_empty(arguments[name].shape) for name in _differentiable(arguments)]


def _find_gradients(arguments: dict[str, Any], grads: Sequence[Tensor | None]) -> dict[str, Tensor]:
    v = arguments["v"]
    grad_out = v.new_zeros(v.shape[3]).expand_as(v) if grads[0] is None else grads[0]
    known = arguments | {"grad_out": grad_out, "grad_state": grads[1] if len(grads) > 1 else None}
    gradients = call(_backward, **{name: known[name] for name in _BACKWARD_PARAMETERS})
    return dict(zip(_differentiable(arguments), gradients, strict=True))


_LAYOUTS = {"q": "[B, S, Hk, K]", "v": "[B, S, H, V]", "cu_seqlens": "[N + 1]"}
_BACKWARD_PARAMETERS = [name for name, _ in _native.parameters("linear_attention_backward")]

_backward = define_declared("linear_attention_backward", _fake_gradients, {})
_plain = define_declared("linear_attention", _fake, _LAYOUTS, _find_gradients)
_pooled = define(
    f"linear_attention_pool({declared('linear_attention', ['initial_state'])}) -> Tensor",
    lambda arguments: _native.run("linear_attention", arguments)[0],
    lambda **arguments: _fake(**arguments)[0],
    layouts=_LAYOUTS,
    written=lambda arguments: [arguments["initial_state"]],
)


class _Options(TypedDict, total=False):
    rule: Literal["additive", "delta"]
    gate_space: Literal["linear", "log"]
    scale: float
    normalize_qk: bool
    initial_state: Tensor | None
    state_layout: Literal["kv", "vk"]
    cu_seqlens: Tensor | None
    state_indices: Tensor | None
    precision: Precision | None
    has_state: Tensor | None
    accepted: Tensor | None


@overload
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor | None = None,
    *,
    return_state: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor | None = None,
    *,
    return_state: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor | None = None,
    *,
    return_state: bool,
    **options: Unpack[_Options],
) -> Tensor | tuple[Tensor, Tensor]: ...
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor | None = None,
    *,
    rule: Literal["additive", "delta"] = "additive",
    gate_space: Literal["linear", "log"] = "linear",
    scale: float = 1.0,
    normalize_qk: bool = False,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    state_layout: Literal["kv", "vk"] = "kv",
    cu_seqlens: Tensor | None = None,
    state_indices: Tensor | None = None,
    precision: Precision | None = None,
    has_state: Tensor | None = None,
    accepted: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Gated linear attention. For each token and head::

        state = gate * state
        state += beta * outer(k, v)                 # rule="additive"
        state += beta * outer(k, v - k @ state)     # rule="delta"
        out = scale * q @ state

    q and k are [B, S, Hk, K], v and out [B, S, H, V], gate and beta [B, S, H], and states [N, H, K, V] in any float
    type. A gate of [B, S, H, K] gives each key channel its own. `cu_seqlens` packs N sequences along S.
    `return_state` returns (out, state), where the state is the pool if there is one.

    `state_indices`, [N], makes `initial_state` a pool, whose named slots are updated in place. Where `has_state`, [N],
    is false, a sequence starts from zero. For speculative decoding `state_indices` is [N, T]: a sequence starts from
    entry `accepted` - 1, and the state after its token t goes to entry t.

    Without a pool, gradients reach q, k, v, gate, beta and `initial_state`, from out and from the returned state.
    """
    has_pool = state_indices is not None and initial_state is not None
    result = call(
        _pooled if has_pool else _plain,
        q=q,
        k=k,
        v=v,
        gate=gate,
        beta=beta,
        initial_state=initial_state,
        state_indices=state_indices,
        cu_seqlens=cu_seqlens,
        rule=rule,
        gate_space=gate_space,
        scale=scale,
        normalize_qk=normalize_qk,
        return_state=False if has_pool else return_state,
        state_layout=state_layout,
        precision=under_autocast(precision, q),
        has_state=has_state,
        accepted=accepted,
    )
    outputs: list[Any] = [result, initial_state] if has_pool else result
    return (outputs[0], outputs[1]) if return_state else outputs[0]
