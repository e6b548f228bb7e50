"""Small random transformers models that `ferrokern.patch` knows, and ways to compare them."""

import copy

import pytest
import torch
from plain import assert_close

import ferrokern as fk

transformers = pytest.importorskip("transformers")

GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3, "pad_token_id": 0}


def qwen3_next():
    linear = {"linear_key_head_dim": 16, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "shared_expert_intermediate_size": 16}
    layers = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    config = transformers.Qwen3NextConfig(head_dim=16, linear_num_value_heads=4, **SMALL, **linear, **experts, **layers)
    return config, ["model.layers.0.linear_attn", "model.layers.2.linear_attn"]


def deepseek_v3(**options):
    sizes = {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 4, "q_lora_rank": 8}
    config = transformers.DeepseekV3Config(num_hidden_layers=2, first_k_dense_replace=2, **SMALL, **sizes | options)
    return config, ["model.layers.0.self_attn", "model.layers.1.self_attn"]


def deepseek_v3_other_options():
    return deepseek_v3(q_lora_rank=None, rope_interleave=False, attention_bias=True)


def randomized(model):
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def ops_in(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return [event.name for event in profile.events() if event.name.startswith("ferrokern::")]


def causal_lm(make):
    return randomized(transformers.AutoModelForCausalLM.from_config(make()[0]))


def esmfold_triangle():
    config = transformers.models.esm.configuration_esm.TrunkConfig(pairwise_state_dim=8, pairwise_head_width=4)
    return randomized(transformers.models.esm.modeling_esmfold.EsmFoldTriangleMultiplicativeUpdate(config))


def patched_copy(model):
    patched = copy.deepcopy(model)
    assert fk.patch(patched)
    return patched


def assert_generates_the_same(model, patched, tokens, **options):
    got, wanted = (x.generate(tokens, **GREEDY, **options) for x in (patched, model))
    assert torch.equal(got.sequences, wanted.sequences)
    assert_close(torch.stack(got.logits), torch.stack(wanted.logits), 2e-4)
