"""A video transformer of diffusers on ferrokern's attention: `python diffusers_transformer.py`.

The model is Wan's, small and with random weights. With a real pipeline, put the same `with` around its call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from ferrokern.compat import scaled_dot_product_attention


class Int8Attention(TorchFunctionMode):
    """Within it, calls of PyTorch's attention run ours. Those with a mask or dropout, or wide heads, stay PyTorch's."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and suits_ferrokern(*args, **kwargs):
            function = scaled_dot_product_attention
        return function(*args, **kwargs)


def suits_ferrokern(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    *_: Any,
    **__: Any,
) -> bool:
    """A pipeline's text encoder may pass a mask, and its VAE may have heads of more than 256 channels."""
    return attn_mask is None and dropout_p == 0 and max(query.shape[-1], value.shape[-1]) <= 256


def small_transformer() -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """The model, and the inputs of one denoising step: 2 videos of 3 frames, each with 7 tokens of text."""
    wan: Any = diffusers.WanTransformer3DModel
    model = wan(num_attention_heads=2, attention_head_dim=64, text_dim=32, freq_dim=32, ffn_dim=64, num_layers=2)
    inputs = {
        "hidden_states": torch.randn(2, 16, 3, 16, 16),
        "timestep": torch.tensor([500, 20]),
        "encoder_hidden_states": torch.randn(2, 7, 32),
    }
    return model.eval(), inputs


def main() -> None:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.no_grad():
        model, inputs = small_transformer()
        wanted = model(**inputs).sample
        with Int8Attention():
            got = model(**inputs).sample
    print(f"on {got.device}, the output is off by {(got - wanted).norm() / wanted.norm():.1e}")


if __name__ == "__main__":
    main()
