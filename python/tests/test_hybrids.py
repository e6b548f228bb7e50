"""Every hybrid model that `ferrokern.patch` knows, against the same model unpatched."""

import copy
import warnings

import pytest
import torch
from hybrids import CONFIGS, hybrid
from models import assert_generates_the_same, ops_in, transformers
from plain import assert_close

import ferrokern as fk
from ferrokern._patch import gated_delta, kda, mamba2

pytestmark = pytest.mark.usefixtures("no_grad")

TOLERANCE = 2e-4
WITH_MLA = ["kimi_linear", "bailing_hybrid"]
ONE_OF_EACH_FAMILY = ["qwen3_5", "kimi_linear", "nemotron_h"]


def plain_and_patched(name):
    if not hasattr(transformers, CONFIGS[name][0]):
        pytest.skip("this release of transformers lacks the model")
    model = hybrid(name)
    patched = copy.deepcopy(model)
    assert len(fk.patch(patched)) == 2 + (name in WITH_MLA)
    return model, patched


@pytest.mark.parametrize("name", CONFIGS)
def test_a_hybrid_model_computes_as_before(device, name):
    model, patched = plain_and_patched(name)
    tokens = torch.randint(1, 64, (2, 70))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*the model's own code")
        assert_close(patched(tokens, use_cache=False).logits, model(tokens, use_cache=False).logits, TOLERANCE)
        assert len(ops_in(lambda: patched(tokens, use_cache=False))) == 2 + (name in WITH_MLA)

        mask = torch.ones_like(tokens)
        mask[1, :9] = 0
        assert_generates_the_same(model, patched, tokens, attention_mask=mask, max_new_tokens=4)

        # A prefill, a decode step and more tokens. Either model can continue from the other's cache.
        def in_parts(*models):
            cache = transformers.DynamicCache(config=model.config)
            parts = zip(models, tokens[:, :30].split([2, 1, 20, 1, 6], 1), strict=True)
            return torch.cat([x(part, cache=cache, use_cache=True).logits for x, part in parts], 1)

        wanted = in_parts(*[model] * 5)
        assert_close(in_parts(*[patched] * 5), wanted, TOLERANCE)
        assert_close(in_parts(model, patched, model, patched, model), wanted, TOLERANCE)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_layer_keeps_packed_sequences_apart(device, name):
    # The layer runs alone, since the attention layers of some of these models cannot take packed input.
    model, patched = plain_and_patched(name)
    first = fk.patch(patched)[0]
    lengths = [5, 2, 7]
    hidden = torch.randn(1, 14, 32)
    wanted = torch.cat([model.get_submodule(first)(part) for part in hidden.split(lengths, 1)], 1)
    seq_idx = torch.arange(3).repeat_interleave(torch.tensor(lengths))[None].int()
    bounds = torch.tensor([0, 5, 7, 14], dtype=torch.int32)
    for cache in (None, transformers.DynamicCache(config=model.config)):
        got = patched.get_submodule(first)(hidden, cache=cache, cu_seq_lens_q=bounds, seq_idx=seq_idx)
        assert_close(got, wanted, TOLERANCE)
    # One sequence has nothing to mix with, and so needs no seq_idx.
    assert_close(patched.get_submodule(first)(hidden[:, :5], cu_seq_lens_q=bounds[:2]), wanted[:, :5], TOLERANCE)


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_beams_and_speculated_tokens(device, name):
    model, patched = plain_and_patched(name)
    tokens = torch.randint(1, 8, (1, 30))
    assert_generates_the_same(model, patched, tokens, max_new_tokens=4, num_beams=2)
    assert_generates_the_same(model, patched, tokens, max_new_tokens=12, prompt_lookup_num_tokens=3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_a_layer_runs_in_16_bits(device, name, dtype):
    model, patched = plain_and_patched(name)
    first = fk.patch(patched)[0]
    hidden = torch.randn(2, 41, 32)
    layer = patched.get_submodule(first).to(dtype)
    cache = transformers.DynamicCache(config=model.config)
    got = torch.cat([layer(part, cache=cache) for part in hidden.to(dtype).split(40, 1)], 1)
    assert got.dtype == dtype
    assert_close(got, model.get_submodule(first)(hidden), 8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_a_layer_compiles_whole_with_its_cache(name):
    torch.compiler.reset()
    model, patched = plain_and_patched(name)
    first = fk.patch(patched)[0]
    hidden = torch.randn(2, 11, 32)
    layer = torch.compile(patched.get_submodule(first), fullgraph=True, backend="aot_eager")
    cache = transformers.DynamicCache(config=model.config)
    got = torch.cat([layer(part, cache=cache) for part in hidden.split([9, 1, 1], 1)], 1)
    assert_close(got, model.get_submodule(first)(hidden), TOLERANCE)


def test_a_hooked_norm_runs_after_our_rule():
    model, patched = plain_and_patched("qwen3_5")
    tokens = torch.randint(1, 64, (1, 9))
    assert set(ops_in(lambda: patched(tokens))) == {"ferrokern::gated_delta_mixer_states"}
    for x in (model, patched):
        x.model.layers[0].linear_attn.norm.register_forward_hook(lambda module, inputs, out: -out)
    assert_close(patched(tokens).logits, model(tokens).logits, TOLERANCE)
    assert "ferrokern::linear_attention" in ops_in(lambda: patched(tokens))


def test_a_head_past_our_limit_runs_the_models_code():
    config = transformers.Mamba2Config(
        num_hidden_layers=1, hidden_size=8, num_heads=2, head_dim=8, n_groups=1, state_size=260, vocab_size=8
    )
    model = transformers.Mamba2Model(config).eval()
    fk.patch(model)
    with pytest.warns(UserWarning, match="own code.*260 channels"):
        assert not ops_in(lambda: model(torch.randint(8, (1, 3))))


def test_these_models_have_every_layer_that_patch_knows():
    names = [name for name, (kind, _) in CONFIGS.items() if hasattr(transformers, kind)]
    if len(names) < len(CONFIGS):
        pytest.skip("this release of transformers lacks some")
    found = {type(layer).__name__ for name in names for layer in hybrid(name).modules()}
    assert found >= {*gated_delta.LAYERS, *kda.LAYERS, *mamba2.LAYERS}
