"""`ferrokern.patch` on small random models, against the same models unpatched."""

import copy
import pickle
from functools import partial

import pytest
import torch
from models import (
    causal_lm,
    deepseek_v3,
    deepseek_v3_other_options,
    esmfold_triangle,
    ops_in,
    patched_copy,
    qwen3_next,
    randomized,
    transformers,
)
from plain import assert_close

import ferrokern as fk

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("make", [qwen3_next, deepseek_v3, deepseek_v3_other_options])
def test_a_language_model_generates_as_before(device, make):
    config, layers = make()
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    patched = copy.deepcopy(model)
    assert fk.patch(patched) == layers
    assert patched.state_dict().keys() == model.state_dict().keys()

    tokens, mask = torch.randint(1, 64, (2, 70)), torch.ones(2, 70, dtype=torch.long)
    mask[1, :9] = 0
    assert_close(patched(tokens, use_cache=False).logits, model(tokens, use_cache=False).logits, 1e-4)

    def generate(model):
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        return model.generate(tokens, attention_mask=mask, max_new_tokens=4, **options)

    got, wanted = generate(patched), generate(model)
    assert torch.equal(got.sequences, wanted.sequences)
    assert_close(torch.stack(got.logits), torch.stack(wanted.logits), 1e-4)
    assert len(ops_in(lambda: generate(patched))) >= 4 * len(layers)
    assert not ops_in(lambda: generate(model))


@pytest.mark.parametrize("make", [qwen3_next, deepseek_v3])
def test_a_patched_model_compiles_with_our_ops(make):
    torch.compiler.reset()
    config, layers = make()
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    fk.patch(model)
    compiled, tokens = torch.compile(model, backend="eager", dynamic=True), torch.randint(1, 64, (2, 9))
    with torch.no_grad():
        assert_close(compiled(tokens, use_cache=False).logits, model(tokens, use_cache=False).logits)
        assert len(ops_in(lambda: compiled(tokens, use_cache=False))) == len(layers)


@pytest.mark.parametrize("make", [qwen3_next, deepseek_v3])
def test_a_patched_model_follows_its_weights_and_pickles(device, make):
    with torch.inference_mode():  # Where PyTorch counts no versions.
        model, patched = (transformers.AutoModelForCausalLM.from_config(make()[0]).eval() for _ in range(2))
        tokens = torch.randint(1, 64, (2, 9))
        fk.patch(patched)
        patched(tokens)
        patched.load_state_dict(model.state_dict())
        assert_close(patched(tokens).logits, model(tokens).logits, 1e-4)
        for parameter in [*model.parameters(), *patched.parameters()]:
            parameter *= 0.9
        assert_close(patched(tokens).logits, model(tokens).logits, 1e-4)
        with pytest.raises(ValueError, match="precision is ''"):
            fk.patch(patched, precision="")
        assert ops_in(lambda: pickle.loads(pickle.dumps(patched))(tokens))


def test_esmfold_folds_as_before(device):
    structure = {"sequence_dim": 16, "pairwise_dim": 8, "num_blocks": 1, "num_heads_ipa": 2, "resnet_dim": 8}
    trunk = {"num_blocks": 2, "sequence_state_dim": 16, "pairwise_state_dim": 8, "structure_module": structure}
    trunk |= {"sequence_head_width": 8, "pairwise_head_width": 4, "max_recycles": 1}
    sizes = {"vocab_size": 33, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 1}
    folding = {"is_folding_model": True, "esmfold_config": {"trunk": trunk, "fp16_esm": False}}
    model = randomized(
        transformers.EsmForProteinFolding(transformers.EsmConfig(intermediate_size=16, **sizes, **folding))
    )
    patched = copy.deepcopy(model)
    assert fk.patch(patched) == [f"trunk.blocks.{block}.tri_mul_{way}" for block in (0, 1) for way in ("out", "in")]

    tokens, mask = torch.randint(0, 20, (2, 11)), torch.ones(2, 11, dtype=torch.long)
    mask[1, 8:] = 0
    with torch.no_grad():
        got, wanted = patched(tokens, mask), model(tokens, mask)
        assert_close(got.s_z, wanted.s_z, 1e-4)
        assert_close(got.positions, wanted.positions, 1e-3)

        pair, layer = torch.randn(1, 6, 6, 8), "trunk.blocks.0.tri_mul_in"
        mask = torch.rand(1, 6, 1)
        assert_close(patched.get_submodule(layer)(pair, mask), model.get_submodule(layer)(pair, mask))
        wanted = pair + model.get_submodule(layer)(pair)
        assert patched.get_submodule(layer)(pair, inplace_safe=True, _add_with_inplace=True) is pair
        assert_close(pair, wanted)


def test_swapping_nothing_warns():
    with pytest.warns(UserWarning, match="swapped nothing: Linear"):
        assert fk.patch(torch.nn.Linear(2, 2)) == []


def test_an_old_transformers_is_refused(monkeypatch):
    model = causal_lm(deepseek_v3)
    monkeypatch.setattr("transformers.__version__", "5.9.0")
    with pytest.raises(ImportError, match="needs transformers 5.15 or later, but this is 5.9.0"):
        fk.patch(model)
    assert fk.unpatch(model) == []


@pytest.mark.parametrize("hooked", ["never", "before", "after"])
@pytest.mark.parametrize("make", [qwen3_next, deepseek_v3])
def test_unpatch_undoes_it_under_accelerates_hooks_too(make, hooked):
    hooks = pytest.importorskip("accelerate.hooks")
    model = causal_lm(make)
    tokens = torch.randint(1, 64, (2, 9))
    wanted = model(tokens).logits
    if hooked == "before":
        hooks.attach_execution_device_hook(model, "cpu")
    fk.patch(model)
    layers = fk.patch(model, precision="exact")
    if hooked == "after":
        hooks.attach_execution_device_hook(model, "cpu")
    assert len(ops_in(lambda: model(tokens, use_cache=False))) == len(layers)

    assert fk.unpatch(model) == layers
    assert fk.unpatch(model) == []
    assert torch.equal(model(tokens).logits, wanted)
    assert b"ferrokern" not in pickle.dumps(hooks.remove_hook_from_module(model, recurse=True))


def test_packed_sequences_stay_apart_or_are_refused(device):
    model = causal_lm(qwen3_next)
    patched = patched_copy(model)
    lengths = [5, 2, 7]
    tokens = torch.randint(1, 64, (1, 14))
    wanted = torch.cat([model(part).logits for part in tokens.split(lengths, 1)], 1)

    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    bounds = torch.tensor([0, 5, 7, 14], dtype=torch.int32)
    seq_idx = (positions == 0).cumsum(1).int() - 1
    run = partial(patched, tokens, position_ids=positions, use_cache=False)
    assert_close(run(cu_seq_lens_q=bounds, seq_idx=seq_idx).logits, wanted, 1e-4)
    with pytest.raises(ValueError, match="seq_idx is missing"):
        run(cu_seq_lens_q=bounds)
    with pytest.raises(ValueError, match="cu_seq_lens_q is missing"):
        run(seq_idx=seq_idx)


@pytest.mark.skipif(not hasattr(transformers.Cache, "get_recurrent_states_to_keep"), reason="needs a cache that undoes")
def test_speculated_tokens_are_undone(device):
    model = causal_lm(qwen3_next)
    patched = patched_copy(model)
    tokens = torch.randint(1, 8, (1, 30))
    options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None}
    options |= {"prompt_lookup_num_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    got, wanted = patched.generate(tokens, **options), model.generate(tokens, **options)
    assert torch.equal(got.sequences, wanted.sequences)
    assert_close(torch.stack(got.logits), torch.stack(wanted.logits), 1e-4)


def test_a_patched_layer_exports_with_our_op():
    layer = esmfold_triangle()
    pair = torch.randn(1, 5, 5, 8)
    exported = torch.export.export(patched_copy(layer), (pair,))
    assert "ferrokern.triangle_update" in str(exported.graph)
    assert_close(exported.module()(pair), layer(pair))
