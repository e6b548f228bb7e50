"""Small random language models, for the tests of `ferrokern.hf`."""

import inspect

import pytest
import torch

transformers = pytest.importorskip("transformers")

# transformers has renamed this argument.
CACHE = "cache" if "cache" in inspect.signature(transformers.MistralModel.forward).parameters else "past_key_values"
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}


def small(attention="ferrokern_int8", kind="Mistral", **options):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**SIZES | options, pad_token_id=0, eos_token_id=None)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def logits_in_chunks(model, tokens, mask, chunks, cache):
    """Feeds the tokens to a cache in chunks of these sizes."""
    logits, end = [], 0
    for chunk in tokens.split(chunks, 1):
        end += chunk.shape[1]
        logits.append(model(chunk, attention_mask=None if mask is None else mask[:, :end], **{CACHE: cache}).logits)
    return torch.cat(logits, 1)
