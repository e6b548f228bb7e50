"""Whole transformers models, patched and not: their real layer sizes, with random weights and few layers."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import ferrokern as fk

from .harness import BF16, Call, Harness

TINY = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
# Two runs in bf16, of which one may also round its attention's inputs to int8.
TOLERANCE = 0.05


def compare(
    harness: Harness, name: str, model: Any, change: Callable[[Any], object], call: Callable[[Any], Any]
) -> None:
    patched = copy.deepcopy(model.eval())
    change(patched)
    calls: dict[str, Call] = {"ferrokern": partial(call, patched), "unpatched": partial(call, model)}
    harness.row_with_peaks(name, call(model), TOLERANCE, calls)


def prefill(harness: Harness, transformers: Any, config: Any, change: Callable[[Any], object]) -> None:
    model = transformers.AutoModel.from_config(config, dtype=BF16)
    tokens = torch.randint(config.vocab_size, (1, 9 if harness.dry_run else 8192))
    name = f"{config.model_type}, {config.num_hidden_layers} layers, prefill of {tokens.shape[1]}"

    def first_mixer(model: Any) -> Any:
        """Runs every layer. Errors come from the first one's attention, as any rounding makes experts trade places."""
        outputs: list[Any] = []
        mixer = next(module for name, module in model.layers[0].named_children() if name.endswith("attn"))
        with mixer.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
            model(tokens, use_cache=False)
        return outputs[0][0]

    compare(harness, name, model, change, first_mixer)


def folding(harness: Harness, transformers: Any) -> None:
    """ESMFold's trunk in f32 under autocast, without its language model."""
    config = transformers.models.esm.configuration_esm.TrunkConfig(num_blocks=1)
    block = transformers.models.esm.modeling_esmfold.EsmFoldTriangularSelfAttentionBlock(config)
    for parameter in block.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    n = 5 if harness.dry_run else 512
    inputs = (
        torch.randn(1, n, config.sequence_state_dim),
        torch.randn(1, n, n, config.pairwise_state_dim),
        torch.ones(1, n),
    )
    autocast = torch.autocast(inputs[0].device.type, BF16)
    compare(harness, f"ESMFold, one block, N{n}", block, fk.patch, autocast(lambda block: block(*inputs)))


def pair_layer(harness: Harness, transformers: Any) -> None:
    """One of ESMFold2's, in bf16 with its norms in f32, as the model is loaded."""
    config = transformers.EsmFold2Config()
    layer = transformers.models.esmfold2.modeling_esmfold2.EsmFold2PairUpdateLayer(config)
    for module in layer.modules():
        if isinstance(module, torch.nn.Linear):
            module.to(BF16)
    n = 5 if harness.dry_run else 768
    inputs = torch.randn(1, n, n, config.pairwise_hidden_size, dtype=BF16), torch.ones(1, n, n)
    compare(harness, f"ESMFold2, one pair layer, N{n}", layer, fk.patch, lambda layer: layer(*inputs))


def run(harness: Harness) -> None:
    import transformers  # Imported late, as the ops' suites run without it.

    sizes: dict[str, Any] = TINY if harness.dry_run else {}
    experts: dict[str, Any] = {"num_experts": 2, "num_experts_per_tok": 1} if harness.dry_run else {}
    prefill(harness, transformers, transformers.Qwen3NextConfig(num_hidden_layers=4, **sizes, **experts), fk.patch)
    prefill(harness, transformers, transformers.DeepseekV3Config(num_hidden_layers=2, **sizes), fk.patch)
    folding(harness, transformers)
    pair_layer(harness, transformers)
