"""Models in the state in which ferrokern 0.1 pickled them."""

import copy
import pickle
from functools import partial

import pytest
import torch
from models import causal_lm, deepseek_v3, esmfold_triangle, ops_in, qwen3_next
from plain import Recorder, assert_close

import ferrokern as fk

# Each layer's function in `ferrokern._patch`, and its arguments after the layer, as far as they are still read.
FORWARDS = {
    "DeepseekV3Attention": ("_deepseek_forward", [], {torch.float32: "[('eps', 1e-06), ('precision', 'exact')]"}),
    "EsmFoldTriangleMultiplicativeUpdate": ("_esmfold_forward", [], "[('eps', 1e-05)]", "exact"),
    "Qwen3NextGatedDeltaNet": ("_qwen3_next_forward", "exact"),
}


def stored(module, name):
    """What a pickle that names this function gets."""
    return pickle.loads(f"c{module}\n{name}\n.".encode())


def as_patched_then(model):
    model = copy.deepcopy(model)
    for layer in model.modules():
        if type(layer).__name__ in FORWARDS:
            name, *arguments = FORWARDS[type(layer).__name__]
            layer.forward = partial(stored("ferrokern._patch", name), layer, *arguments)
            layer.register_load_state_dict_post_hook(stored("ferrokern._layers", "forget"))
    return model


@pytest.mark.parametrize("make", [deepseek_v3, qwen3_next, esmfold_triangle])
def test_a_patched_model_runs_with_and_without_gradients_and_is_unpatched(monkeypatch, make):
    monkeypatch.setattr("ferrokern._fallback._warned", set())
    is_layer = make is esmfold_triangle
    model = make() if is_layer else causal_lm(make)
    x = torch.randn(1, 5, 5, 8) if is_layer else torch.randint(1, 64, (2, 9))
    old = as_patched_then(model)
    old.load_state_dict(model.state_dict())

    with torch.no_grad(), Recorder() as recorder:
        assert_close(old(x)[0], model(x)[0], 1e-4)
    assert recorder.calls and all("'exact'" in str(arguments) for _, arguments in recorder.calls)
    if make is qwen3_next:  # It trains on our rule.
        assert ops_in(lambda: old(x))
        ours, wanted = (
            torch.autograd.grad(m(x)[0].square().sum(), m.get_input_embeddings().weight) for m in (old, model)
        )
        assert_close(ours[0], wanted[0], 1e-4)
    else:
        with pytest.warns(UserWarning, match="gradients are needed"):
            assert torch.equal(old(x)[0], model(x)[0])
    assert fk.unpatch(old)
    with torch.no_grad():
        assert not ops_in(lambda: old(x))
    assert b"ferrokern" not in pickle.dumps(old)
