"""Every MLA model that `ferrokern.patch` knows, against the same model unpatched."""

import pytest
import torch
from hybrids import CONFIGS as HYBRIDS
from models import (
    SMALL,
    assert_generates_the_same,
    causal_lm,
    deepseek_v3,
    ops_in,
    patched_copy,
    randomized,
    transformers,
)
from plain import assert_close

import ferrokern as fk
from ferrokern._patch import mla, submodules
from ferrokern._patch.visible_keys import visible_keys

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("error:.*the model's own code")]

TOLERANCE = 2e-4
SIZES = {"num_hidden_layers": 2, "kv_lora_rank": 16, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12}
SIZES |= {"v_head_dim": 4, "max_position_embeddings": 32768}
DENSE = {**SIZES, "first_k_dense_replace": 2}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 4096}
YARN |= {"mscale": 0.7, "mscale_all_dim": 1.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 4096}
LONGROPE |= {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 4.0, 8.0]}
CONFIGS = {
    "axk1": ("AXK1Config", DENSE),
    "bailing_hybrid": HYBRIDS["bailing_hybrid"],
    "deepseek_v2": ("DeepseekV2Config", {**DENSE, "rope_parameters": YARN}),
    "deepseek_v2_lite": ("DeepseekV2Config", {**DENSE, "q_lora_rank": None}),
    "deepseek_v3": ("DeepseekV3Config", {**DENSE, "rope_parameters": YARN}),
    "glm4_moe_lite": ("Glm4MoeLiteConfig", {**SIZES, "mlp_layer_types": ["dense"] * 2, "rope_interleave": False}),
    "kimi_linear": HYBRIDS["kimi_linear"],
    "minicpm3": ("MiniCPM3Config", {**SIZES, "rope_parameters": LONGROPE}),
    "youtu": ("YoutuConfig", SIZES),
}


def build(kind, options):
    if not hasattr(transformers, kind):
        pytest.skip("this release of transformers lacks the model")
    return randomized(transformers.AutoModelForCausalLM.from_config(getattr(transformers, kind)(**SMALL | options)))


def latent_calls(run):
    return ops_in(run).count("ferrokern::mla_attention")


def in_parts(models, tokens, lengths, start=0, mask=None):
    """The logits of the tokens at positions from `start` on, of which each model in turn takes a part."""
    cache, logits, end = transformers.DynamicCache(config=models[0].config), [], 0
    for model, part in zip(models, tokens.split(lengths, 1), strict=True):
        end += part.shape[1]
        options = {"position_ids": start + torch.arange(end - part.shape[1], end)[None], "use_cache": True}
        logits.append(
            model(part, attention_mask=None if mask is None else mask[:, :end], cache=cache, **options).logits
        )
    return torch.cat(logits, 1)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_computes_as_before_near_and_far(device, name):
    model = build(*CONFIGS[name])
    patched = patched_copy(model)
    layers = sum(type(layer).__name__ in mla.LAYERS for layer in model.modules())
    tokens, lengths = torch.randint(1, 64, (2, 80)), [3, 1, 70, 1, 5]
    for start in (0, 20_000):
        wanted = in_parts([model] * 5, tokens, lengths, start)
        assert_close(in_parts([patched] * 5, tokens, lengths, start), wanted, TOLERANCE)
    # Either model can continue from the other's cache.
    assert_close(in_parts([model, patched, patched, model, patched], tokens, lengths, start), wanted, TOLERANCE)
    assert latent_calls(lambda: in_parts([patched] * 5, tokens, lengths)) == 3 * layers > 0


def test_every_layer_has_a_model_here():
    assert {kind.removesuffix("Config") + "Attention" for kind, _ in CONFIGS.values()} == set(mla.LAYERS)


@pytest.mark.parametrize("kind", ["Mistral4", "LongcatFlash"])
def test_models_that_scale_their_queries_or_latents_are_left_alone(kind):
    if not hasattr(transformers, f"{kind}Model"):
        pytest.skip("this release of transformers lacks the model")
    with torch.device("meta"), pytest.warns(UserWarning, match="swapped nothing"):
        config = getattr(transformers, f"{kind}Config")(num_hidden_layers=2, num_layers=1)
        assert fk.patch(getattr(transformers, f"{kind}Model")(config)) == []


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("hidden", [slice(0, 4), slice(2, 6)], ids=["left", "between"])
def test_padding_decodes_on_the_latent(device, implementation, hidden):
    model = causal_lm(deepseek_v3)
    model.set_attn_implementation(implementation)
    patched = patched_copy(model)
    tokens, mask, lengths = torch.randint(1, 64, (2, 12)), torch.ones(2, 12, dtype=torch.long), [8, 1, 3]
    mask[1, hidden] = 0
    got, wanted = (in_parts([x] * 3, tokens, lengths, mask=mask) for x in (patched, model))
    assert_close(got, wanted, TOLERANCE)  # A loss reads the logits of the last pad token too.
    assert latent_calls(lambda: in_parts([model, patched, patched], tokens, lengths, mask=mask)) == 4

    options = {"attention_mask": mask, "max_new_tokens": 3, "disable_compile": True}
    assert_generates_the_same(model, patched, tokens, cache_implementation="static", **options)


def test_a_compiled_step_on_a_static_cache_decodes_on_the_latent(device):
    torch.compiler.reset()
    model = causal_lm(deepseek_v3)
    compiled = torch.compile(patched_copy(model), fullgraph=True, backend="aot_eager")
    tokens, mask = torch.randint(1, 64, (2, 8)), torch.ones(2, 8, dtype=torch.long)
    mask[1, 2:4] = 0

    def last_step(stepping):
        cache = transformers.StaticCache(model.config, max_cache_len=11)
        model(tokens[:, :7], attention_mask=mask[:, :7], cache=cache)
        return stepping(tokens[:, 7:], attention_mask=mask, cache=cache).logits

    assert_close(last_step(compiled), last_step(model), TOLERANCE)
    assert latent_calls(lambda: last_step(compiled)) == 2


def test_what_the_op_lacks_expands_the_cache():
    model = causal_lm(deepseek_v3)
    model.set_attn_implementation("eager")
    patched = patched_copy(model)
    tokens = torch.randint(1, 64, (2, 7))

    def assert_steps_the_same(calls, queries=1, **options):
        def step(stepping):
            cache = transformers.DynamicCache()
            model(tokens[:, :-queries], cache=cache)
            return stepping(tokens[:, -queries:], cache=cache, **options)

        got, wanted = step(patched), step(model)
        assert_close(got.logits, wanted.logits, TOLERANCE)
        assert latent_calls(lambda: step(patched)) == calls
        return got, wanted

    mask = torch.zeros(2, 1, 1, 7)
    assert_steps_the_same(2, attention_mask=mask)
    mask[..., 3] = -1.5  # A bias, in the very tensor that has been read before.
    assert_steps_the_same(0, attention_mask=mask)
    assert_steps_the_same(0, attention_mask=mask == 0)  # To eager attention, that is a bias too.
    assert_steps_the_same(0, queries=2, attention_mask=torch.zeros(2, 1, 2, 7))
    got, wanted = assert_steps_the_same(0, output_attentions=True)
    assert_close(torch.stack(got.attentions), torch.stack(wanted.attentions), TOLERANCE)


def test_only_flash_attentions_mask_is_one_of_padding():
    layer, mask = causal_lm(deepseek_v3).model.layers[0].self_attn, torch.tensor([[0, 1, 1, 0], [1, 1, 1, 1]])
    assert visible_keys(layer, mask.float(), batch=2, queries=1, keys=4) is None
    layer.config._attn_implementation = "flash_attention_2"
    visible = visible_keys(layer, mask, batch=2, queries=1, keys=4)
    assert (visible.kv_starts.tolist(), visible.kv_lens.tolist()) == ([1, 0], [3, 4])


def causal_bias(tokens):
    return torch.full((1, 1, tokens, tokens), torch.finfo(torch.float32).min).triu(1)


@pytest.mark.parametrize(("mode", "hooked"), [(torch.no_grad, ""), (torch.inference_mode, "self_attn")])
def test_a_hook_may_change_the_mask_in_place(mode, hooked):
    def knock_out(module, arguments, options):
        options["attention_mask"][..., 3:, 2] = torch.finfo(torch.float32).min

    model, tokens = causal_lm(deepseek_v3), torch.randint(1, 64, (2, 7))
    model.model.layers[1].get_submodule(hooked).register_forward_pre_hook(knock_out, with_kwargs=True)
    models = patched_copy(model), model
    with mode():
        assert_close(*[x(tokens, attention_mask=causal_bias(7)).logits for x in models], TOLERANCE)


def test_a_gradient_reaches_the_mask():
    model, tokens = causal_lm(deepseek_v3).requires_grad_(False), torch.randint(1, 64, (2, 7))
    mask = causal_bias(7).requires_grad_()
    with torch.enable_grad(), pytest.warns(UserWarning, match="gradients are needed"):
        losses = [x(tokens, attention_mask=mask).logits.square().sum() for x in (patched_copy(model), model)]
        assert_close(*[torch.autograd.grad(loss, mask)[0] for loss in losses], TOLERANCE)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask):
        return self.model(tokens, attention_mask=mask).logits


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_traced_graph_takes_other_lengths_and_masks():
    model = causal_lm(deepseek_v3)
    patched, model = Logits(patched_copy(model)), Logits(model)
    inputs = torch.randint(1, 64, (2, 9)), torch.ones(2, 9, dtype=torch.long)
    inputs[1][1, :3] = 0

    length = torch.export.Dim("length", min=2, max=512)
    exported = torch.export.export(patched, inputs, dynamic_shapes=[{1: length}] * 2).module()
    longer = [x.repeat(1, 10) for x in inputs]
    assert_close(exported(*longer), model(*longer), TOLERANCE)
    rolled = [x.roll(3, 1) for x in inputs]
    assert_close(torch.jit.trace(patched, inputs, check_trace=False)(*rolled), model(*rolled), TOLERANCE)


@pytest.mark.parametrize("name", ["deepseek_v2", "deepseek_v3", "kimi_linear"])
def test_under_autocast_either_model_continues_the_others_cache(device, name):
    model = build(*CONFIGS[name])
    patched, tokens, lengths = patched_copy(model), torch.randint(1, 64, (2, 80)), [7, 1, 1, 70, 1]
    with torch.autocast(device, torch.bfloat16):
        wanted = in_parts([model] * 5, tokens, lengths)
        for models in ([model, patched, model, patched, patched], [patched, model, patched, patched, model]):
            assert_close(in_parts(models, tokens, lengths), wanted, 5e-2)


def test_under_autocast_a_static_cache_has_the_models_own_type(device):
    model, tokens = causal_lm(deepseek_v3), torch.randint(1, 64, (2, 8))
    patched = patched_copy(model)

    def last_step(first, second):
        cache = transformers.StaticCache(model.config, max_cache_len=9)
        first(tokens[:, :7], cache=cache)
        return second(tokens[:, 7:], cache=cache).logits

    with torch.autocast(device, torch.bfloat16):
        for models in [(model, patched), (patched, model)]:
            assert_close(last_step(*models), last_step(model, model), 5e-2)


def test_an_fp8_weight_is_absorbed_block_by_block():
    linear = torch.nn.Linear(200, 300)
    codes, scale = torch.randn(300, 200).to(torch.float8_e4m3fn), 0.5 + torch.rand(3, 2)
    linear.weight, linear.weight_scale_inv = (torch.nn.Parameter(x, requires_grad=False) for x in (codes, scale))
    wanted = codes.float() * torch.kron(scale, torch.ones(128, 128))[:300, :200]
    assert torch.equal(submodules.float_weight(linear, torch.bfloat16), wanted.bfloat16())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_off_hopper_cublas_keeps_the_prefill(monkeypatch):
    monkeypatch.setattr(fk._native, "is_hopper", lambda gpu: False)
    with torch.device("cuda"):
        patched, tokens = patched_copy(causal_lm(deepseek_v3)), torch.randint(1, 64, (2, 71))
        assert not ops_in(lambda: patched(tokens))
        assert latent_calls(lambda: in_parts([patched] * 2, tokens, [70, 1])) == 2
