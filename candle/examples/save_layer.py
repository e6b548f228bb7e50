"""Saves a Qwen3.5 linear-attention layer with random weights, some tokens, and what transformers makes of them."""

import argparse

import torch
from safetensors.torch import save_file
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

SMALL = {"hidden_size": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
SMALL |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", help="the safetensors file to write")
parser.add_argument("--tokens", type=int, default=2048)
parser.add_argument("--small", action="store_true", help="a tiny layer, in place of the real sizes")
options = parser.parse_args()

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = Qwen3_5TextConfig.from_dict(SMALL if options.small else {})
layer = Qwen3_5GatedDeltaNet(config, 0)  # type: ignore[arg-type]
layer.A_log.uniform_(-5, 0)  # Some heads then remember for long.
layer.norm.weight.uniform_(0.5, 1.5)
hidden = torch.randn(1, options.tokens, config.hidden_size)
save_file({**layer.state_dict(), "hidden": hidden, "wanted": layer(hidden)}, options.file)
