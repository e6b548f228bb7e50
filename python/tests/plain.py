"""The ops in plain PyTorch, inputs for them, and how results are compared."""

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode


def assert_close(got, wanted, tolerance=2e-5):
    assert got.shape == wanted.shape
    assert (got.double() - wanted).norm() <= tolerance * wanted.norm()


class Recorder(TorchDispatchMode):
    def __enter__(self):
        self.calls = []
        return super().__enter__()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "ferrokern":
            self.calls.append((op, arguments))
        return op(*arguments, **keywords or {})


def recurrence(q, k, v, gate, beta, state, delta=True):
    outs, state = [], state.double()
    for q_t, k_t, v_t, gate_t, beta_t in zip(*(x.double().unbind(1) for x in (q, k, v, gate, beta)), strict=True):
        state = gate_t.view(*beta_t.shape, -1, 1) * state
        written = beta_t[..., None] * (v_t - delta * torch.einsum("bhk,bhkv->bhv", k_t, state))
        state = state + torch.einsum("bhk,bhv->bhkv", k_t, written)
        outs.append(torch.einsum("bhk,bhkv->bhv", q_t, state))
    return torch.stack(outs, 1), state


def mixer(qkv, z, a, b, taps, a_log, dt_bias, norm, history, state):
    """For 2 key heads of 8 channels. It returns the output and both new states."""
    rows = torch.cat([history, qkv.mT], 2).double()
    q, k, v = F.silu(F.conv1d(rows, taps[:, None].double(), groups=len(taps))).mT.split([16, 16, len(taps) - 32], -1)
    q, k = (x.unflatten(-1, (2, 8)).repeat_interleave(z.shape[2] // 2, 2) for x in (q, k))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    gate = (-a_log.exp() * F.softplus(a.double() + dt_bias)).exp()
    out, state = recurrence(q / 8**0.5, k, v.unflatten(-1, z.shape[2:]), gate, b.double().sigmoid(), state)
    return F.rms_norm(out, z.shape[3:], norm.double(), 1e-6) * F.silu(z.double()), rows[..., -history.shape[2] :], state


def mixer_inputs(batch, tokens, dtype=torch.float32):
    """For that function, with 4 heads of 12 channels and 4 taps, and without the states."""
    activations = [torch.randn(batch, tokens, *size).to(dtype) for size in ([80], [4, 12], [4], [4])]
    return *activations, torch.randn(80, 4), torch.randn(4) - 2, torch.randn(4), torch.rand(12) + 0.5


def linear_inputs(batch, tokens, dtype=torch.float32):
    q, k, v = F.normalize(torch.randn(batch, tokens, 3, 2, 64), dim=-1).to(dtype).unbind(2)
    gate, beta = torch.rand(batch, tokens, 2, 2).unbind(-1)  # Their last stride is 2.
    return q, k, v, gate**0.1, beta


def attention_inputs(batch, tokens):
    codes = [torch.randint(-128, 128, (batch, tokens, heads, 32), dtype=torch.int8) for heads in (4, 2, 2)]
    return *codes, *(0.02 * torch.rand(x.shape[:3]) for x in codes)


def float_attention_inputs(batch, tokens, dtype=torch.float32):
    return [torch.randn(batch, tokens, heads, 32).to(dtype) for heads in (4, 2, 2)]


def softmax_attention(q, k, v, causal=False, softcap=None, sinks=None):
    """For as many queries as keys. It returns the output and lse."""
    k, v = (x.double().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q.double(), k) / q.shape[3] ** 0.5
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(torch.ones_like(scores).triu(1) * causal > 0, -torch.inf)
    lse = scores.logsumexp(-1) if sinks is None else scores.logsumexp(-1).logaddexp(sinks.double()[:, None])
    return torch.einsum("bhij,bjhd->bihd", (scores - lse[..., None]).exp(), v), lse


def boltz_weights(channels=8, hidden=4):
    joined = (2 * hidden, channels)
    shapes = {"norm_in": (channels,), "p_in": joined, "g_in": joined, "norm_out": (hidden,)}
    shapes |= {"p_out": (channels, hidden), "g_out": (channels, channels)}
    return {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}


def outgoing_update(weights, pair, mask):
    w = {name.removesuffix(".weight"): weight.double() for name, weight in weights.items()}
    x = F.layer_norm(pair.double(), w["norm_in"].shape, w["norm_in"])
    a, b = (x @ w["p_in"].T * (x @ w["g_in"].T).sigmoid() * mask[..., None]).chunk(2, -1)
    m = F.layer_norm(torch.einsum("...ikh,...jkh->...ijh", a, b), w["norm_out"].shape, w["norm_out"])
    return (x @ w["g_out"].T).sigmoid() * (m @ w["p_out"].T)


def deepseek_weights():
    """M = 24, R = 16, P = 8, and 2 heads with Dn = 12 and v_dim = 4."""
    shapes = {"kv_a_proj_with_mqa": (24, 24), "kv_a_layernorm": (16,), "kv_b_proj": (32, 16)}
    return {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
