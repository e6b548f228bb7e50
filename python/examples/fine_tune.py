"""Trains a small Qwen3.5 on ferrokern's delta rule and its backward pass: `python fine_tune.py`.

The model has random weights, and learns to repeat the token that it saw a few places earlier. With a real model,
`patch` is the only change to your training script.
"""

from typing import Any

import torch
import transformers
from tqdm import trange

import ferrokern

VOCABULARY = 16
PERIOD = 3


def small_qwen() -> Any:
    sizes: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    }
    return transformers.AutoModelForCausalLM.from_config(transformers.Qwen3_5TextConfig(**sizes))


def train(model: Any, steps: int) -> list[float]:
    """Returns each step's loss. The batches are the same for every model."""
    generator = torch.Generator(model.device).manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    model.train()
    for _ in (progress := trange(steps)):
        tokens = torch.randint(VOCABULARY, (8, PERIOD), generator=generator, device=model.device).repeat(1, 24)
        loss = model(tokens, labels=tokens, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}")
    return losses


def main() -> None:
    model = small_qwen().to("cuda" if torch.cuda.is_available() else "cpu")
    # Without this precision, or autocast, an f32 model stays off the tensor cores.
    print("patched", *ferrokern.patch(model, precision="fast"))
    losses = train(model, steps=100)
    print(f"on {model.device}, the loss fell from {losses[0]:.2f} to {losses[-1]:.2f}")


if __name__ == "__main__":
    main()
