"""One rank of test_fallback.py's DeepSeek under tensor parallelism. Its argument is the model's folder."""

import os
import sys

import pytest
import torch
from plain import assert_close
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import ferrokern as fk

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
tokens = torch.randint(1, 64, (2, 9))
whole = AutoModelForCausalLM.from_pretrained(sys.argv[1])
plan = {f"model.layers.*.self_attn.{name}": "colwise" for name in ("q_b_proj", "kv_b_proj")}
plan |= {"model.layers.*.self_attn.o_proj": "rowwise"}  # Older releases have no plan for this attention.
sharded = AutoModelForCausalLM.from_pretrained(
    sys.argv[1], distributed_config=DistributedConfig(tp_size=2, tp_plan=plan)
)

assert fk.patch(sharded)
with torch.no_grad(), pytest.warns(UserWarning, match="the model's own code"):
    assert_close(sharded(tokens).logits, whole(tokens).logits, 1e-4)
print("this rank agrees", flush=True)
torch.distributed.barrier()
os._exit(0)  # The model's mesh keeps gloo's threads alive, and they can abort an interpreter that is shutting down.
