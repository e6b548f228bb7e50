"""Every op under PyTorch's own machinery: opcheck, torch.compile, CUDA graphs, autocast and autograd."""

import re
import subprocess
import sys

import pytest
import torch
from plain import (
    Recorder,
    attention_inputs,
    boltz_weights,
    deepseek_weights,
    float_attention_inputs,
    linear_inputs,
    mixer_inputs,
)
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

import ferrokern as fk


# Each of these gives a function, and a maker of its inputs for a number of tokens.
def linear():
    def run(*inputs):
        return fk.linear_attention(*inputs[:5], cu_seqlens=inputs[5], rule="delta", return_state=True)

    return run, lambda n: (*linear_inputs(1, n, torch.bfloat16), torch.tensor([0, int(torch.randint(n, ())), n]))


def pool():
    def run(q, k, v, gate, beta, states, slots):
        return fk.linear_attention(q, k, v, gate, beta, initial_state=states, state_indices=slots), states + 0

    return run, lambda n: (*linear_inputs(2, n), torch.randn(3, 2, 64, 64), torch.randperm(3)[:2])


def channel_gates():
    def run(q, k, v, gates, state, has_state):
        return fk.linear_attention(q, k, v, gates, initial_state=state, has_state=has_state, return_state=True)

    def make(n):
        return *linear_inputs(2, n)[:3], torch.rand(2, n, 2, 64), torch.randn(2, 2, 64, 64).half(), torch.rand(2) < 0.5

    return run, make


def mixer():
    def run(*inputs):
        *inputs, history, state = inputs
        continued = fk.gated_delta_mixer(*inputs, key_heads=2, conv_state=history[..., 1:], state=state)
        return fk.gated_delta_mixer(*inputs, key_heads=2), continued, history + 0, state + 0

    return run, lambda n: (*mixer_inputs(2, n), torch.randn(2, 80, 4), torch.randn(2, 4, 8, 12))


def attention():
    def run(*inputs):
        return fk.int8_attention(*inputs[:6], kv_lens=inputs[6], out_dtype=torch.float16, return_lse=True)

    return run, lambda n: (*attention_inputs(2, n), torch.randint(1, n, (2,)))


def float_attention():
    def run(q, k, v, starts, sinks):
        return fk.attention(q, k, v, causal=True, kv_starts=starts, softcap=2.0, sinks=sinks, return_lse=True)

    return run, lambda n: (*float_attention_inputs(2, n, torch.bfloat16), torch.randint(n, (2,)), torch.randn(4))


def softcap_and_sinks():
    def run(*inputs):
        return fk.int8_attention(*inputs[:6], softcap=2.0, sinks=inputs[6])

    return run, lambda n: (*attention_inputs(2, n), torch.randn(4))


def paged():
    def run(q, k, v, q_scale, k_scale, v_scale, table, lengths):
        return fk.int8_attention(q[:2, :1], k, v, q_scale[:2, :1], k_scale, v_scale, block_table=table, kv_lens=lengths)

    return run, lambda n: (*attention_inputs(8, n), torch.randperm(8).view(2, 4), torch.randint(4 * n, (2,)))


def quantize():
    return lambda x: (fk.quantize_int8(x), fk.quantize_int8(x, "token")), lambda n: (torch.randn(2, n, 3, 16),)


def append():
    def run(new, k, v, k_scale, v_scale, slots):
        fk.append_kv_int8(new, -new, k, v, k_scale, v_scale, slots)
        return k + 0, v + 0, k_scale + 0, v_scale + 0

    def make(n):
        _, k, v, _, k_scale, v_scale = attention_inputs(2, n)
        return torch.randn(1, 3, 2, 32), k, v, k_scale, v_scale, torch.randperm(2 * n)[None, :3]

    return run, make


def mla():
    return fk.nn.MlaExpand(kv_heads=2), lambda n: (torch.randn(2, n, 24), torch.randn(24, 8), *torch.randn(2, 8, 12))


def projection():
    layer = fk.MlaProjection(deepseek_weights(), kv_heads=2, v_dim=4)

    def run(*inputs):
        return layer(*inputs), layer.expand(layer.compress(*inputs))

    return run, lambda n: (torch.randn(2, n, 24), torch.randn(n, 4), torch.randn(n, 4))


def latent():
    def run(q, pages, table, lengths):
        indices = {"block_table": table, "kv_lens": lengths}
        return fk.mla_attention(q, *pages.split([16, 8], -1), rank=16, softmax_scale=0.2, return_lse=True, **indices)

    def make(n):
        q, pages = torch.randn(2, 1, 3, 24).bfloat16(), torch.randn(8, n, 24).bfloat16()
        return q, pages, torch.randperm(8).view(2, 4), torch.randint(1, 4 * n, (2,))

    return run, make


def pairs(n):
    return torch.randn(2, n, n, 8), torch.rand(2, n, n)


def triangle():
    return fk.TriangleUpdate(boltz_weights(), direction="incoming"), pairs


def triangle_module():
    return fk.nn.TriangleUpdate(8, 4).requires_grad_(False), pairs


def triangle_function():
    weights = {name.replace(".", "_"): weight for name, weight in boltz_weights().items()}

    def run(x, mask):
        for factor in (1, 2):  # A compiled graph puts both sets of weights in the same buffers.
            scaled = {name: factor * weight + 1 for name, weight in weights.items()}
            x = fk.compat.triangle_multiplicative_update(x, "outgoing", mask, **scaled)
        return x

    return run, pairs


CAPTURED = [linear, pool, channel_gates, mixer, attention, float_attention, softcap_and_sinks, paged, quantize, append]
CAPTURED += [mla, projection, latent, triangle, triangle_module]
every_op = pytest.mark.parametrize("case", [*CAPTURED, triangle_function])


def copies(tensors):
    return [tensor.clone() for tensor in tensors]


def assert_equal(got, wanted):
    for a, b in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
        assert a.dtype == b.dtype and torch.equal(a, b)


@every_op
def test_opcheck(device, case):
    run, make = case()
    with torch.no_grad(), Recorder() as recorder:
        run(*make(5))
    assert recorder.calls
    for op, arguments in recorder.calls:
        torch.library.opcheck(op, tree_map_only(torch.Tensor, torch.detach, arguments))


class FunctionRecorder(torch.overrides.TorchFunctionMode):
    seen = ""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.seen += str(function)
        return function(*arguments, **keywords or {})


def test_whatever_watches_ops_sees_a_plain_call(device):
    run, make = mla()
    inputs = make(5)
    with FunctionRecorder() as mode:
        wanted = run(*inputs)
    assert "ferrokern.mla_expand" in mode.seen
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(*inputs)
    assert "ferrokern::mla_expand" in {event.name for event in profile.events()}
    assert "ferrokern::mla_expand" in str(torch.jit.trace(run, inputs).graph)
    assert_equal(torch.func.functionalize(run)(*inputs), wanted)
    assert run(*[x.to("meta") for x in inputs]).shape == wanted.shape


@every_op
def test_the_dispatcher_changes_no_result(device, case):
    run, make = case()
    inputs = make(5)
    with torch.no_grad():
        direct = run(*copies(inputs))
        with Recorder():
            assert_equal(run(*copies(inputs)), direct)


@every_op
def test_compile_traces_it_whole(device, case):
    torch.compiler.reset()
    run, make = case()
    compiled = torch.compile(run, fullgraph=True)
    for tokens in (5, 9):  # The second size makes the graph dynamic.
        inputs = make(tokens)
        with torch.no_grad():
            assert_equal(compiled(*copies(inputs)), run(*copies(inputs)))


def test_compile_takes_symbolic_numbers_with_gradients_on(device):
    torch.compiler.reset()
    weights = {name.replace(".", "_"): weight for name, weight in boltz_weights().items()}
    (append_to, make), (pair, _) = append(), pairs(5)
    inputs, new, *cache = linear_inputs(1, 5), *make(5)

    def run(number, *cache):
        update = fk.compat.triangle_multiplicative_update(pair, eps=number, **weights)
        return update, fk.linear_attention(*inputs, scale=number), append_to(new, *cache)

    new.requires_grad_()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for number in (0.5, 0.25):
        assert_equal(run(number, *copies(cache)), compiled(number, *copies(cache)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("case", CAPTURED)
def test_a_graph_replays_on_new_inputs_lengths_and_tables(case):
    with torch.device("cuda"), torch.no_grad():
        run, make = case()
        inputs, later, graph = copies(make(200)), make(200), torch.cuda.CUDAGraph()
        wanted = run(*copies(later))
        with torch.cuda.graph(graph):
            outputs = run(*inputs)
        for tensor, values in zip(inputs, later, strict=True):
            tensor.copy_(values)
        graph.replay()
    assert_equal(outputs, wanted)


@pytest.mark.parametrize("case", [linear, attention, mla, triangle, triangle_module])
def test_autocast_makes_fast_the_default(device, case):
    run, make = case()
    inputs = make(5)
    with Recorder() as recorder:
        run(*inputs)
        with torch.autocast(device):
            run(*inputs)
    assert [any(a == "fast" for a in call if isinstance(a, str)) for _, call in recorder.calls] == [False, True]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("case", [mla, projection, triangle])
def test_a_backward_pass_raises(device, case, compiled):
    torch.compiler.reset()
    run, make = case()
    inputs = make(5)
    inputs[0].requires_grad_()
    out = tree_leaves(torch.compile(run, fullgraph=True, backend="aot_eager", disable=not compiled)(*inputs))[0]
    out += 1
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


def of_one_float(case):
    """The case as a function from its first float input to the sum of its last float output, and that input."""
    run, make = case()
    inputs = make(5)
    # A pool's last output is the pool itself, which depends on k, and not on q.
    position = 1 if case is pool else next(i for i, x in enumerate(inputs) if x.is_floating_point())

    class Function(torch.nn.Module):
        def forward(self, x):
            outputs = run(*copies(inputs[:position]), x, *copies(inputs[position + 1 :]))
            return [out for out in tree_leaves(outputs) if out.is_floating_point()][-1].sum()

    return Function(), inputs[position]


def dual_call(function, x):
    with torch.no_grad(), forward_ad.dual_level():
        return function(forward_ad.make_dual(x.contiguous(), torch.ones(x.shape, dtype=x.dtype)))


# The triangle module and cuEquivariance's function turn to PyTorch's ops for derivatives: see test_folding.py.
every_op_without_a_fallback = pytest.mark.parametrize(
    "case", [case for case in CAPTURED if case is not triangle_module]
)


@every_op_without_a_fallback
@pytest.mark.parametrize(
    "differentiate",
    [
        pytest.param(dual_call, id="dual"),
        pytest.param(lambda f, x: torch.func.jvp(f, (x,), (torch.ones_like(x),)), id="jvp"),
        pytest.param(lambda f, x: torch.func.jacfwd(f)(x), id="jacfwd"),
        pytest.param(lambda f, x: torch.func.grad(f)(x), id="grad"),
        pytest.param(lambda f, x: torch.func.vjp(f, x), id="vjp"),
    ],
)
def test_every_kind_of_derivative_raises(device, case, differentiate):
    with pytest.raises(NotImplementedError, match="ferrokern's ops have no"):
        differentiate(*of_one_float(case))


@every_op_without_a_fallback
@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(lambda f, x: f, id="eager"),
        pytest.param(lambda f, x: torch.export.export(f, (x,)).module(), id="export"),
        pytest.param(lambda f, x: torch.jit.trace(f, x), id="jit"),
        pytest.param(lambda f, x: torch.compile(f, fullgraph=True, backend="aot_eager"), id="compile"),
    ],
)
def test_a_backward_pass_through_any_graph_is_right_or_raises(case, trace):
    torch.compiler.reset()
    function, x = of_one_float(case)
    leaf = x.clone().requires_grad_()
    out = trace(function, x)(leaf)
    assert torch.equal(out, function(x))
    if case in (linear, channel_gates):
        assert torch.equal(*[torch.autograd.grad(y, leaf)[0] for y in (out, function(leaf))])
        return
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.backward()


def test_an_op_that_is_called_directly_has_no_derivatives(device):
    hidden, *weights = mla()[1](5)

    def run(hidden):
        return torch.ops.ferrokern.mla_expand(hidden, *weights, 2, None)[0]

    with pytest.raises(NotImplementedError, match="no forward-mode"):
        dual_call(run, hidden)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        run(hidden.requires_grad_()).sum().backward()


def test_derivatives_that_avoid_our_ops_work(device):
    module, _ = triangle()
    pair = torch.randn(5, 5, 8)
    factor = torch.tensor(2.0)

    def scaled(factor):
        return factor * module(pair).sum()

    assert torch.equal(torch.func.grad(scaled)(factor), module(pair).sum())
    assert torch.equal(torch.func.jvp(scaled, (factor,), (factor,))[1], scaled(factor))


@pytest.mark.parametrize(
    ("case", "position", "name"),
    [
        (linear, 0, "q"),
        (linear, 1, "k"),
        (linear, 2, "v"),
        (linear, 5, "cu_seqlens"),
        (pool, 2, "v"),
        (attention, 0, "q"),
        (attention, 2, "v"),
        (float_attention, 0, "q"),
        (quantize, 0, "x"),
        (mla, 0, "hidden"),
        (mla, 2, "w_up_k"),
        (projection, 0, "hidden"),
    ],
)
def test_a_missing_dimension_is_named_under_compile_too(case, position, name):
    torch.compiler.reset()
    run, make = case()
    inputs = list(make(5))
    inputs[position] = inputs[position][0]
    with pytest.raises(ValueError, match=f"^{name} has shape") as eager:
        run(*inputs)
    message = re.escape(str(eager.value))
    with pytest.raises(ValueError, match=message):
        torch.compile(run, backend="aot_eager")(*inputs)
    torch.compiler.reset()
    with pytest.raises(Exception, match=f"{name} has shape"):  # With fullgraph, PyTorch picks the type.
        torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)(*inputs)


def test_an_update_in_place_is_seen_by_autograd(device):
    run, make = pool()
    inputs, weight = make(1), torch.ones(1, requires_grad=True)
    product = (inputs[5] * weight).sum()
    run(*inputs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_an_old_pytorch_is_refused():
    program = "import torch; torch.__version__ = '2.3.1+cu121'; import ferrokern"
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "ImportError: ferrokern needs torch 2.4 or later, but this is 2.3.1+cu121" in errors


def test_importing_leaves_transformers_alone():
    program = "import sys, ferrokern; ferrokern.preload('cpu'); assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
