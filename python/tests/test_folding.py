"""`ferrokern.patch` on the folding models' triangle updates, and the update's gradients."""

import copy

import pytest
import torch
from folding_layers import Boltz, FusedOpenFold, OpenFold, OpenFold3, Protenix, SquareProtenix, stand_in
from models import ops_in, patched_copy, randomized, transformers
from plain import assert_close, boltz_weights, outgoing_update

import ferrokern as fk

ADDS = {"inplace_safe": True, "_add_with_inplace": True}
# Each package's layer, and the keywords that its callers pass.
CALLS = [
    (Boltz, {"use_kernels": True}),
    (OpenFold, ADDS),
    (OpenFold, {"inplace_safe": True}),
    (OpenFold, {"_add_with_inplace": True, "use_cuequivariance_multiplicative_update": True}),
    (FusedOpenFold, ADDS),
    (FusedOpenFold, {"inplace_safe": True}),
    (OpenFold3, {**ADDS, "use_triton_triangle_kernels": True}),
    (OpenFold3, {**ADDS, "use_cueq_triangle_kernels": True}),
    (Protenix, {**ADDS, "triangle_multiplicative": "torch"}),
    (Protenix, {**ADDS, "triangle_multiplicative": "cuequivariance"}),
    (SquareProtenix, {**ADDS, "triangle_multiplicative": "cuequivariance"}),
]


def assert_calls_the_same(layer, patched, *arguments, **options):
    """The results agree, and so does what is left in the pair."""
    pairs, mask = torch.randn(2, 5, 5, 8).repeat(2, 1, 1, 1, 1), torch.rand(2, 5, 5)
    results = []
    assert ops_in(lambda: results.append(patched(pairs[0], mask, *arguments, **options)))
    assert_close(results[0], layer(pairs[1], mask, *arguments, **options))
    assert_close(*pairs)


@pytest.mark.parametrize("outgoing", [True, False])
@pytest.mark.parametrize(("base", "keywords"), CALLS)
def test_a_packages_layer_takes_its_callers_keywords(device, no_grad, base, keywords, outgoing):
    layer = randomized(stand_in(base, outgoing))
    assert_calls_the_same(layer, patched_copy(layer), **keywords)


@pytest.mark.parametrize("base", [OpenFold, Protenix])
def test_arguments_by_position_follow_the_packages_order(no_grad, base):
    layer = randomized(stand_in(base, True))
    assert_calls_the_same(layer, patched_copy(layer), True, True)


def test_a_patched_layer_compiles_whole(no_grad):
    torch.compiler.reset()
    layer = randomized(stand_in(Protenix, False))
    assert_calls_the_same(layer, torch.compile(patched_copy(layer), fullgraph=True, backend="aot_eager"), **ADDS)


def test_a_copy_that_computes_something_else_is_left_alone():
    class Doubled(Boltz):
        def forward(self, x, mask):
            return 2 * super().forward(x, mask)

    class Dropping(Boltz):
        def forward(self, x, mask):
            return torch.dropout(super().forward(x, mask), 0.25, self.training)

    class NeverInPlace(OpenFold):
        def update(self, z, mask, in_place, adds):
            return super().update(z, mask, False, False)

    swapped = stand_in(OpenFold, True)
    type(swapped).update = lambda layer, z, *others: OpenFold.update(layer, z, *others).transpose(-2, -3)
    layers = torch.nn.ModuleList([swapped, *[stand_in(base, True) for base in (Doubled, Dropping, NeverInPlace)]])
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="swapped nothing"):
        assert fk.patch(layers) == []
    assert torch.equal(torch.get_rng_state(), state)
    assert fk.patch(layers.append(stand_in(Boltz, True))) == ["4"]


@pytest.mark.parametrize(("name", "value"), [("factor", 3), ("masks", False)])
def test_a_keyword_that_we_lack_runs_the_layers_own_code(no_grad, name, value):
    class Scaled(Boltz):
        def forward(self, x, mask, factor=None, masks=True):
            return super().forward(x, mask if masks else None) * (factor or 1)

    layer = randomized(stand_in(Scaled, True))
    patched, inputs = patched_copy(layer), (torch.randn(1, 4, 4, 8), torch.rand(1, 4, 4))
    assert_calls_the_same(layer, patched, None, True)
    with pytest.warns(UserWarning, match=f"own code.*{name} is set"):
        assert torch.equal(patched(*inputs, **{name: value}), layer(*inputs, **{name: value}))


def esmfold2_layer():
    theirs = pytest.importorskip("transformers.models.esmfold2.modeling_esmfold2")
    config = transformers.EsmFold2Config()
    config.pairwise_hidden_size, config.pair_transition_intermediate_size = 8, 16
    return randomized(theirs.EsmFold2PairUpdateLayer(config))


def test_esmfold2s_pair_layer(device, no_grad):
    layer = esmfold2_layer()
    patched = copy.deepcopy(layer)
    assert fk.patch(patched) == ["tri_mul_out", "tri_mul_in"]
    pair, mask = torch.randn(2, 7, 7, 8), torch.rand(2, 7, 7) < 0.8
    assert_close(patched(pair, mask), layer(pair, mask))
    assert len(ops_in(lambda: patched(pair))) == 2

    wanted = layer.tri_mul_in(pair, mask)
    assert_close(fk.TriangleUpdate(layer.state_dict(), prefix="tri_mul_in.", direction="incoming")(pair, mask), wanted)
    assert_close(fk.nn.TriangleUpdate.from_module(layer.tri_mul_in, "incoming")(pair, mask), wanted)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-2), (torch.float16, 4e-3)])
@pytest.mark.parametrize("options", [("incoming", "raw"), ("outgoing", "normalized")])
def test_the_module_computes_the_same_with_gradients(device, options, dtype, tolerance):
    module = randomized(fk.nn.TriangleUpdate(8, 6, *options))
    pair, mask = torch.randn(2, 5, 5, 8, dtype=dtype), 300 * torch.rand(2, 5, 5)  # m leaves f16's range.
    out = module(pair, mask, residual=True)
    with torch.no_grad():
        assert_close(out, module(pair, mask, residual=True).double(), tolerance)
    assert out.dtype == dtype
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(out.sum(), list(module.parameters())))


@pytest.mark.parametrize("compiled", [False, True])
def test_cuequivariances_function_has_the_right_gradients(device, compiled):
    torch.compiler.reset()
    weights = {name: weight.requires_grad_() for name, weight in boltz_weights().items()}
    pair, mask = torch.randn(2, 5, 5, 8, requires_grad=True), torch.rand(2, 5, 5, requires_grad=True)
    update = torch.compile(
        fk.compat.triangle_multiplicative_update, fullgraph=True, backend="aot_eager", disable=not compiled
    )
    outs = (
        update(pair, mask=mask, **{name.replace(".", "_"): x for name, x in weights.items()}),
        outgoing_update(weights, pair, mask),
    )
    gradients = [torch.autograd.grad(out.square().sum(), [pair, mask, *weights.values()]) for out in outs]
    for got, wanted in zip(*gradients, strict=True):
        assert_close(got, wanted, 1e-4)


def test_forward_mode_agrees_with_the_backward_pass():
    module, (pair, direction) = fk.nn.TriangleUpdate(8, 4).requires_grad_(False), torch.randn(2, 5, 5, 8)

    def loss(pair):
        return module(pair).square().sum()

    assert_close(torch.func.jvp(loss, (pair,), (direction,))[1], (torch.func.grad(loss)(pair) * direction).sum(), 1e-4)


def test_bad_input_is_named_with_gradients_too():
    module = fk.nn.TriangleUpdate(8, 4)
    with pytest.raises(ValueError, match="pair has shape"):
        module(torch.randn(5, 4, 8))
    with pytest.raises(ValueError, match="mask has shape"):
        module(torch.randn(5, 5, 8), torch.rand(5))
    module.gate_b = torch.nn.Linear(8, 5)
    with pytest.raises(ValueError, match=r"gate_b.weight has shape \[5, 8\], but must be \[4, 8\]"):
        module(torch.randn(5, 5, 8))
