"""`linear_attention` under the signatures of flash-linear-attention. `compat` exports them."""

from typing import Any

import torch
from torch import Tensor

from ferrokern._dispatch import Precision, check_layout, refuse_options
from ferrokern._linear import linear_attention
from ferrokern._mixer import log_gate

# These only steer FLA's own kernels.
_HINTS = ("cu_seqlens_cpu", "chunk_indices", "chunk_size", "disable_recompute", "use_graph", "max_num_seqs")


def _as_fla(
    tensors: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    state_v_first: bool,
    others: dict[str, Any],
    out_like: Tensor,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    q, k, v, g, beta = tensors
    check_layout("k", k, "[B, S, Hk, K]")
    check_layout("v", v, "[B, S, H, V]")
    state_v_first = others.pop("transpose_state_layout", False) or state_v_first
    refuse_options(others, _HINTS)
    if not q.dtype == k.dtype == v.dtype:
        # f32 holds every value of the others. The precision is still that of the output's own type.
        q, k, v = q.float(), k.float(), v.float()
        if options["precision"] is None and out_like.dtype != torch.float32:
            options["precision"] = "fast" if out_like.dtype == torch.bfloat16 else "exact"
    result = linear_attention(
        q,
        k,
        v,
        v.new_zeros(v.shape[2]).expand(v.shape[:3]) if g is None else g,
        beta,
        gate_space="log",
        scale=k.shape[-1] ** -0.5 if scale is None else scale,
        initial_state=None if initial_state is None else initial_state.float(),
        return_state=output_final_state,
        state_layout="vk" if state_v_first else "kv",
        **options,
    )
    out, state = result if isinstance(result, tuple) else (result, None)
    return out if out.dtype == out_like.dtype else out.to(out_like.dtype), state


def _log_gate(g: Tensor | None, a_log: Tensor | None, dt_bias: Tensor | None) -> Tensor:
    """The gate that `use_gate_in_kernel` asks for."""
    if g is None or a_log is None:
        raise ValueError(f"{'g' if g is None else 'A_log'} is missing: use_gate_in_kernel needs it")
    return log_gate(g, a_log, dt_bias)


def _beta(beta: Tensor | None, v: Tensor, is_logit: bool, allow_neg_eigval: bool) -> Tensor | None:
    if not is_logit:
        if allow_neg_eigval:
            raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
        return beta
    logit = v.new_ones(v.shape[:3]) if beta is None else beta  # FLA's default of 1 comes before its sigmoid.
    return logit.float().sigmoid() * (2 if allow_neg_eigval else 1)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    precision: Precision | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """As in `fla.ops.gated_delta_rule`. The output has q's type."""
    if kwargs.pop("use_gate_in_kernel", False):
        g = _log_gate(g, kwargs.pop("A_log", None), kwargs.pop("dt_bias", None))
    tensors = q, k, v, g, _beta(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options = {"normalize_qk": use_qk_l2norm_in_kernel, "cu_seqlens": cu_seqlens, "precision": precision}
    return _as_fla(tensors, scale, initial_state, output_final_state, state_v_first, kwargs, q, rule="delta", **options)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    precision: Precision | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """As in `fla.ops.gated_delta_rule`, without the gates of the value channels, `gv`. The output has v's type."""
    if use_gate_in_kernel:
        g = _log_gate(g, A_log, dt_bias)
    if gk is not None:
        check_layout("gk", gk, "[B, S, H, K]")
        g = gk if g is None else gk.float() + g[..., None]
    tensors = q, k, v, g, _beta(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    others = {"gv": gv, **kwargs}
    options = {"normalize_qk": use_qk_l2norm_in_kernel, "cu_seqlens": cu_seqlens, "precision": precision}
    return _as_fla(tensors, scale, initial_state, output_final_state, state_v_first, others, v, rule="delta", **options)


def _channel_log_gate(g: Tensor, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> Tensor:
    """The gates that KDA's `use_gate_in_kernel` asks for."""
    a_log = None if a_log is None else a_log.view(-1, 1)
    dt_bias = None if dt_bias is None else dt_bias.view(g.shape[2:])
    if lower_bound is None:
        return log_gate(g, a_log, dt_bias)
    logits = g.float() if dt_bias is None else g.float() + dt_bias
    return lower_bound * torch.sigmoid(logits if a_log is None else a_log.float().exp() * logits)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    precision: Precision | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """As in `fla.ops.kda`. Gates may be of any steepness, so `safe_gate` changes nothing. The output has q's type."""
    check_layout("g", g, "[B, S, H, K]")
    a_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    if use_gate_in_kernel:
        if safe_gate and lower_bound is None:
            raise ValueError("lower_bound is missing: safe_gate needs it beside use_gate_in_kernel")
        g = _channel_log_gate(g, a_log, dt_bias, lower_bound)
    tensors = q, k, v, g, _beta(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    others = {"return_intermediate_states": return_intermediate_states, **kwargs}
    options = {"normalize_qk": use_qk_l2norm_in_kernel, "cu_seqlens": cu_seqlens, "precision": precision}
    return _as_fla(tensors, scale, initial_state, output_final_state, state_v_first, others, q, rule="delta", **options)


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
    *,
    precision: Precision | None = None,
) -> tuple[Tensor, Tensor | None]:
    """As in `fla.ops.gla`. The output has q's type."""
    check_layout("g", g, "[B, S, H, K]")
    others = {"return_intermediate_states": return_intermediate_states}
    options = {"cu_seqlens": cu_seqlens, "precision": precision}
    return _as_fla((q, k, v, g, None), scale, initial_state, output_final_state, state_v_first, others, q, **options)


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    precision: Precision | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """As in `fla.ops.simple_gla`. The output has q's type."""
    if g_gamma is not None:
        check_layout("v", v, "[B, S, H, V]")
        g = g_gamma.expand(v.shape[:3]) if g is None else g.float() + g_gamma
    options = {"cu_seqlens": cu_seqlens, "precision": precision}
    return _as_fla((q, k, v, g, None), scale, initial_state, output_final_state, state_v_first, kwargs, q, **options)
