"""`ferrokern.nn`, and the functions with other libraries' signatures."""

import copy
import enum
import gc
import io
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from plain import Recorder, assert_close, attention_inputs, boltz_weights, linear_inputs, outgoing_update, recurrence

import ferrokern as fk


def test_modules_pass_their_options_on(device):
    inputs = linear_inputs(1, 9)
    wanted = fk.linear_attention(*inputs, rule="delta", scale=2.0)
    assert torch.equal(fk.nn.LinearAttention(rule="delta", scale=3.0)(*inputs, scale=2.0), wanted)
    inputs = attention_inputs(1, 9)
    assert torch.equal(fk.nn.Int8Attention(window=2)(*inputs), fk.int8_attention(*inputs, window=2))


def test_the_triangle_module_follows_its_weights(device, no_grad):
    module, pair = fk.nn.TriangleUpdate(8, 4), torch.randn(2, 5, 5, 8)

    def assert_current(module):
        assert torch.equal(module(pair), fk.TriangleUpdate(module.state_dict())(pair))

    assert len(module.state_dict()) == 16
    assert_current(module)
    module.gate_b.bias += 1
    assert_current(module)
    module.out_proj.weight = torch.nn.Parameter(torch.randn(8, 4))
    assert_current(module)
    assert_current(module.bfloat16())
    assert_current(copy.deepcopy(module))
    assert_current(pickle.loads(pickle.dumps(module)))
    with torch.inference_mode():
        module = fk.nn.TriangleUpdate(8, 4)
        assert_current(module)
        module.load_state_dict(fk.nn.TriangleUpdate(8, 4).state_dict())
        assert_current(module)


def test_the_triangle_modules_biases_are_optional(device, no_grad):
    module = fk.nn.TriangleUpdate(8, 4)
    pair = torch.randn(2, 5, 5, 8)
    module.proj_a = torch.nn.Linear(8, 4, bias=False)
    module.layer_norm_out = torch.nn.LayerNorm(4, bias=False)
    assert torch.equal(module(pair), fk.TriangleUpdate(module.state_dict())(pair))
    torch.nn.utils.parametrize.register_parametrization(module.gate_a, "bias", torch.nn.Tanh())
    with pytest.raises(ValueError, match="gate_a.bias is under an adapter or a parametrization"):
        module(pair)


def test_a_saved_graph_never_takes_another_layers_weights(device):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.update = fk.TriangleUpdate(boltz_weights(), direction="outgoing")

        def forward(self, pair):
            return self.update(pair)

    def reloaded(module):
        file = io.BytesIO()
        torch.export.save(torch.export.export(module, (pair,)), file)
        return torch.export.load(file).module()

    block, module, pair = Block(), fk.nn.TriangleUpdate(8, 4).requires_grad_(False), torch.randn(1, 5, 5, 8)
    assert torch.equal(reloaded(module)(pair), module(pair))
    assert torch.equal(copy.deepcopy(block)(pair), block(pair))
    with pytest.raises(TypeError, match="save the weights"):
        pickle.dumps(block.update)
    graph, block = reloaded(block), Block()
    gc.collect()
    with pytest.raises(ValueError, match="packed weights are gone"):
        graph(pair)


def test_from_module_keeps_the_options_of_our_own(device, no_grad):
    module, pair = fk.nn.TriangleUpdate(8, 4, "outgoing", "normalized", eps=0.1), torch.randn(5, 5, 8)
    assert torch.equal(fk.nn.TriangleUpdate.from_module(module)(pair), module(pair))
    with pytest.raises(ValueError, match="direction is 'out', but must be incoming or outgoing"):
        fk.nn.TriangleUpdate(8, 4, "out")


def test_from_module_reads_joined_weights_without_biases(device, no_grad):
    weights, layer = boltz_weights(), torch.nn.ModuleDict()
    for name, weight in weights.items():
        layer[name.removesuffix(".weight")] = torch.nn.ParameterDict({"weight": weight})
    pair, mask = torch.randn(2, 5, 5, 8), torch.rand(2, 5, 5)
    assert_close(fk.nn.TriangleUpdate.from_module(layer, "outgoing")(pair, mask), outgoing_update(weights, pair, mask))
    with pytest.raises(ValueError, match="direction is missing"):
        fk.nn.TriangleUpdate.from_module(layer)


def test_cuequivariances_function(device):
    weights, pair, mask = boltz_weights(), torch.randn(2, 5, 5, 8), torch.rand(2, 5, 5)
    named = {name.replace(".", "_"): weight for name, weight in weights.items()}
    assert_close(
        fk.compat.triangle_multiplicative_update(pair, mask=mask, **named), outgoing_update(weights, pair, mask)
    )
    with pytest.raises(ValueError, match="norm_in_weight is missing"):
        fk.compat.triangle_multiplicative_update(pair)


def boltz_arguments():
    return {name.replace(".", "_"): weight for name, weight in boltz_weights().items()}


@pytest.mark.parametrize("shape", [(5, 5), (1, 5, 5), (2, 5, 1)])
def test_cuequivariances_mask_is_broadcast(device, shape):
    update = partial(fk.compat.triangle_multiplicative_update, torch.randn(2, 5, 5, 8), **boltz_arguments())
    mask = torch.rand(shape)
    assert torch.equal(update(mask=mask), update(mask=mask.expand(2, 5, 5).contiguous()))
    with pytest.raises(ValueError, match="mask has shape"):
        update(mask=torch.rand(4, 5))


def precision_for(theirs):
    with Recorder() as recorder:
        fk.compat.triangle_multiplicative_update(torch.randn(5, 5, 8), precision=theirs, **boltz_arguments())
    [(_, arguments)] = recorder.calls
    return arguments[3]


def test_cuequivariances_precisions():
    meanings = {"NONE": None, "DEFAULT": None, "IEEE": "exact", "TF32x3": "exact", "TF32": "fast", "BFLOAT16": "fast"}
    for member in enum.Enum("TriMulPrecision", list(meanings)):
        for theirs in (member, member.name, member.name.lower()):
            assert precision_for(theirs) == meanings[member.name]
    with pytest.raises(ValueError, match="precision is 'half'"):
        precision_for("half")


@pytest.mark.parametrize("setting", ["allow_tf32 = True", "fp32_precision = 'tf32'"])
def test_pytorchs_tf32_settings_mean_fast_in_a_compiled_graph_too(setting):
    if not hasattr(torch.backends.cuda.matmul, setting.split()[0]):
        pytest.skip("this PyTorch has no such setting")
    # In a process of its own, as PyTorch refuses a mix of the two.
    program = f"""
import torch, ferrokern, test_modules
def backend(graph, _):
    print("'fast'" in graph.code)
    return graph
update = torch.compile(ferrokern.compat.triangle_multiplicative_update, fullgraph=True, backend=backend)
update(torch.randn(5, 5, 8), **test_modules.boltz_arguments())
torch.backends.cuda.matmul.{setting}
update(torch.randn(5, 5, 8), **test_modules.boltz_arguments())
print(test_modules.precision_for(None))
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parent, text=True)
    assert output.split() == ["False", "True", "fast"]


def test_flas_recurrent_delta_rule(device):
    q, k, v, gate, beta = linear_inputs(2, 3)
    state = torch.randn(2, 2, 64, 64)
    ones = torch.ones_like(gate)
    rule = fk.compat.fused_recurrent_gated_delta_rule
    got = rule(q, k, v, gate.log(), None, None, beta, 1.0, state, True)
    for ours, wanted in zip(got, recurrence(q, k, v, gate, beta, state), strict=True):
        assert_close(ours, wanted)
    assert_close(rule(q, k, v)[0], recurrence(q, k, v, ones, ones, 0 * state)[0] / 8)

    rate = torch.randn(2)
    decay = (-rate.exp() * F.softplus(gate)).exp()
    got = rule(q, k, v, gate, beta=beta, use_gate_in_kernel=True, A_log=rate, use_beta_sigmoid_in_kernel=True)
    assert_close(got[0], recurrence(q, k, v, decay, beta.sigmoid(), 0 * state)[0] / 8)
    gates = torch.rand_like(k)
    wanted = recurrence(q, k, v, gate[..., None] * gates, ones, 0 * state)[0] / 8
    assert_close(rule(q, k, v, gate.log(), gates.log())[0], wanted)
    with pytest.raises(ValueError, match="gv is set"):
        rule(q, k, v, gv=k)


@pytest.mark.parametrize(("keys", "values"), [(torch.float32, torch.bfloat16), (torch.float16, torch.float32)], ids=str)
def test_flas_functions_take_q_and_k_in_another_type_than_v(device, keys, values):
    q, k, v, gate, beta = linear_inputs(2, 9)
    q, k, v = q.to(keys), k.to(keys), v.to(values)
    state = torch.zeros(2, 2, 64, 64)
    delta = recurrence(q, k, v, gate, beta, state)[0] / 8
    additive = recurrence(q, k, v, gate, torch.ones_like(beta), state, delta=False)[0] / 8
    for (out, _), wanted, dtype in [
        (fk.compat.chunk_gated_delta_rule(q, k, v, gate.log(), beta), delta, keys),
        (fk.compat.fused_recurrent_gated_delta_rule(q, k, v, gate.log(), beta=beta), delta, values),
        (fk.compat.chunk_simple_gla(q, k, v, gate.log()), additive, keys),
    ]:
        assert out.dtype == dtype
        assert_close(out, wanted, {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}[dtype])


def test_flas_delta_rule(device):
    (q, k, v, gate, beta), state = linear_inputs(2, 9), torch.randn(2, 2, 64, 64)
    out, final = recurrence(q, k, v, gate, beta, state)
    got = fk.compat.chunk_gated_delta_rule(
        3 * q, 3 * k, v, gate.log(), beta, None, state.mT, True, use_qk_l2norm_in_kernel=True, state_v_first=True
    )
    assert_close(got[0], out / 8)
    assert_close(got[1], final.mT)

    rate, bias = torch.randn(2, 2)
    fused = {"use_gate_in_kernel": True, "A_log": rate, "dt_bias": bias, "use_beta_sigmoid_in_kernel": True}
    got = fk.compat.chunk_gated_delta_rule(q, k, v, gate, beta, scale=1.0, allow_neg_eigval=True, **fused)
    decay = (-rate.exp() * F.softplus(gate + bias)).exp()
    assert got[1] is None
    assert_close(got[0], recurrence(q, k, v, decay, 2 * beta.sigmoid(), 0 * state)[0])
    with pytest.raises(ValueError, match="head_first is set"):
        fk.compat.chunk_gated_delta_rule(q, k, v, gate, beta, head_first=True)


def test_flas_gates_for_each_channel(device):
    q, k, v, _, beta = linear_inputs(2, 9)
    state = torch.randn(2, 2, 64, 64)
    gates = torch.rand_like(k)
    got = fk.compat.chunk_kda(q, k, v, gates.log(), beta, 1.0, state, True)
    for ours, wanted in zip(got, recurrence(q, k, v, gates, beta, state), strict=True):
        assert_close(ours, wanted)
    wanted = recurrence(q, k, v, gates, torch.ones_like(beta), 0 * state, delta=False)[0] / 8
    assert_close(fk.compat.chunk_gla(q, k, v, gates.log())[0], wanted)

    rate, bias = torch.randn(2), torch.randn(128)
    logits = gates + bias.view(2, 64)
    for options, log_gates in [
        ({}, -rate.exp()[:, None] * F.softplus(logits)),
        ({"safe_gate": True, "lower_bound": -5.0}, -5 * (rate.exp()[:, None] * logits).sigmoid()),
    ]:
        got = fk.compat.chunk_kda(q, k, v, gates, beta, use_gate_in_kernel=True, A_log=rate, dt_bias=bias, **options)
        assert_close(got[0], recurrence(q, k, v, log_gates.exp(), beta, 0 * state)[0] / 8)
    with pytest.raises(ValueError, match="return_intermediate_states is set"):
        fk.compat.chunk_kda(q, k, v, gates.log(), beta, return_intermediate_states=True)
    with pytest.raises(ValueError, match=r"g has shape \[2, 9, 2\]"):
        fk.compat.chunk_gla(q, k, v, beta)


def test_flas_simple_gla(device):
    (q, k, v, gate, _), ones, state = linear_inputs(2, 9), torch.ones(2, 9, 2), torch.zeros(2, 2, 64, 64)
    for given, decay in [({"g": gate.log()}, gate), ({"g_gamma": gate[0, 0].log()}, ones * gate[0, 0]), ({}, ones)]:
        wanted = recurrence(q, k, v, decay, ones, state, delta=False)[0] / 8
        assert_close(fk.compat.chunk_simple_gla(q, k, v, **given)[0], wanted)
