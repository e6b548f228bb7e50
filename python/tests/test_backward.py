"""Training on linear attention: its gradients against autograd's, under PyTorch's machinery, and in patched models."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from hybrids import CONFIGS, hybrid
from models import ops_in, patched_copy, transformers
from plain import assert_close, recurrence
from torch.utils.checkpoint import checkpoint

import ferrokern as fk

TOLERANCES = {torch.float32: 4e-5, torch.bfloat16: 2e-2, torch.float16: 4e-3}


def draw(tokens=70, dtype=torch.float32, batch=2, gate_channels=()):
    """q, k, v, the gate's logarithm, beta and a state, with 2 key heads for 4 heads."""
    q, k, v = (torch.randn(batch, tokens, heads, size).to(dtype) for heads, size in [(2, 16), (2, 16), (4, 24)])
    others = -0.3 * torch.rand(batch, tokens, 4, *gate_channels), torch.rand(batch, tokens, 4)
    return [x.requires_grad_() for x in (q, k, v, *others, torch.randn(batch, 4, 16, 24))]


def ours(q, k, v, gate, beta, state, **options):
    options = {"rule": "delta", "gate_space": "log", "scale": 0.25, "normalize_qk": True} | options
    return fk.linear_attention(q, k, v, gate, beta, initial_state=state, return_state=True, **options)


def plain(q, k, v, gate, beta, state, delta=True):
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q.double(), k.double()))
    return recurrence(q.repeat_interleave(2, 2) / 4, k.repeat_interleave(2, 2), v, gate.exp(), beta, state, delta)


def gradients(outputs, inputs):
    """Of a loss whose weights follow from the outputs' shapes, and are exact in every type."""
    loss = sum((x * (torch.arange(x.numel()).view(x.shape) % 7 - 3)).sum() for x in outputs)
    return torch.autograd.grad(loss, inputs, allow_unused=True, materialize_grads=True)


def assert_all_close(got, wanted, tolerance=4e-5):
    for own, theirs in zip(got, wanted, strict=True):
        assert own.dtype == theirs.dtype
        assert_close(own, theirs.double(), tolerance)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("rule", ["additive", "delta"])
@pytest.mark.parametrize("gate_channels", [(), (16,)])
def test_gradients_are_those_of_the_recurrence(device, dtype, rule, gate_channels):
    inputs = draw(dtype=dtype, gate_channels=gate_channels)
    got, wanted = gradients(ours(*inputs, rule=rule), inputs), gradients(plain(*inputs, rule == "delta"), inputs)
    assert_all_close(got, wanted, TOLERANCES[dtype])


@pytest.mark.parametrize("used", [0, 1])
def test_either_output_may_go_unused(device, used):
    inputs = draw(9)
    assert_all_close(*[gradients([function(*inputs)[used]], inputs) for function in (ours, plain)])


def test_packed_sequences_with_linear_gates_and_transposed_states(device):
    *tokens, _ = inputs = draw(20, batch=1)
    inputs[5] = states = torch.randn(3, 4, 24, 16, requires_grad=True)
    options = {"cu_seqlens": torch.tensor([0, 7, 7, 18]), "gate_space": "linear", "state_layout": "vk"}
    got = ours(*tokens[:3], tokens[3].exp(), tokens[4], states, **options)
    first, last = (
        plain(*[x[:, span] for x in tokens], states[n, None].mT) for n, span in [(0, slice(7)), (2, slice(7, 18))]
    )
    wanted = (
        F.pad(torch.cat([first[0], last[0]], 1), (0, 0, 0, 0, 0, 2)),
        torch.cat([first[1].mT, states[1:2], last[1].mT]),
    )
    assert_all_close(gradients(got, inputs), gradients(wanted, inputs))


def test_it_passes_opcheck(device):
    q, k, v, gate, beta, state = draw(9)
    options = "delta", "log", 0.25, True, True, "kv"
    torch.library.opcheck(
        torch.ops.ferrokern.linear_attention.default, (q, k, v, gate, beta, state, None, None, *options)
    )
    arguments = [x.detach() for x in (q, k, v, gate, v, state, beta, state)]
    torch.library.opcheck(torch.ops.ferrokern.linear_attention_backward.default, (*arguments, None, *options[:4], "kv"))


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda f: torch.compile(f, fullgraph=True, dynamic=True), id="compile"),
        pytest.param(lambda f: lambda *inputs: checkpoint(f, *inputs, use_reentrant=False), id="checkpoint"),
    ],
)
def test_machinery_changes_no_bit(device, wrap):
    torch.compiler.reset()
    wrapped = wrap(ours)
    for inputs in (draw(9), draw(70)):
        assert_all_close(gradients(wrapped(*inputs), inputs), gradients(ours(*inputs), inputs), 0)


def test_the_backward_pass_keeps_autocasts_precision(device):
    inputs = draw()
    with torch.autocast(device):
        outputs = ours(*inputs)
    assert_all_close(gradients(outputs, inputs), gradients(ours(*inputs, precision="fast"), inputs), 0)


def test_it_saves_only_its_inputs():
    inputs, saved = draw(9), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ours(*inputs)
    assert [x.data_ptr() for x in saved] == [x.data_ptr() for x in inputs]


def test_a_second_derivative_raises(device):
    inputs = draw(9)
    [first] = torch.autograd.grad(ours(*inputs)[0].sum(), inputs[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="only linear_attention has one, once"):
        first.sum().backward()


@pytest.mark.parametrize(("function", "gate_channels"), [("chunk_gated_delta_rule", ()), ("chunk_kda", (16,))])
def test_gradients_reach_flas_in_kernel_gates(device, function, gate_channels):
    q, k, v, g, beta, state = inputs = draw(9, gate_channels=gate_channels)
    a_log, dt_bias = (torch.randn(shape, requires_grad=True) for shape in [(4,), (4, *gate_channels)])
    options = dict.fromkeys(["use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "use_qk_l2norm_in_kernel"], True)
    options |= {"A_log": a_log, "dt_bias": dt_bias.flatten(), "initial_state": state, "output_final_state": True}
    got = getattr(fk.compat, function)(q, k, v, g, beta, **options)
    gate = -a_log.exp().view(4, *[1] * len(gate_channels)) * F.softplus(g + dt_bias)
    inputs += [a_log, dt_bias]
    assert_all_close(gradients(got, inputs), gradients(plain(q, k, v, gate, beta.sigmoid(), state), inputs))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "olmo_hybrid", "kimi_linear", "nemotron_h"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_patched_model_trains_on_our_rule(device, name, use_cache):
    if not hasattr(transformers, CONFIGS[name][0]):
        pytest.skip("this release of transformers lacks the model")
    model = hybrid(name).train()
    patched = patched_copy(model)
    tokens = torch.randint(1, 64, (2, 20))

    def step(model):
        model(tokens, labels=tokens, use_cache=use_cache).loss.backward()

    step(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*the model's own code")
        warnings.filterwarnings("ignore", "KimiLinearAttention runs")  # Its MLA layers have no backward pass of ours.
        assert ops_in(lambda: step(patched)).count("ferrokern::linear_attention_backward") == 2
    for got, wanted in zip(patched.parameters(), model.parameters(), strict=True):
        assert got.grad is wanted.grad is None or torch.allclose(got.grad, wanted.grad, rtol=1e-3, atol=1e-4)


def test_gradients_reach_earlier_tokens_through_the_cache():
    model = hybrid("qwen3_5").requires_grad_(False)
    layer = patched_copy(model).model.layers[0].linear_attn
    hidden = torch.randn(1, 12, 32, requires_grad=True)
    cache = transformers.DynamicCache(config=model.config)
    in_parts = torch.cat([layer(part, cache=cache) for part in hidden.split(6, 1)], 1)
    assert_all_close(
        gradients([in_parts], [hidden]), gradients([model.model.layers[0].linear_attn(hidden)], [hidden]), 2e-4
    )
