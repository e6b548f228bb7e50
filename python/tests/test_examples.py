import os
import subprocess
import sys
from pathlib import Path
from runpy import run_path

import pytest
import torch
from models import patched_copy
from plain import Recorder, assert_close

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_heads_shard_across_two_gloo_processes():
    example = EXAMPLES / "shard_heads.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([*torchrun, "--nproc-per-node", "2", example], env=environment, text=True)
    assert "2 ranks on cpu agree with one" in output


def test_a_diffusers_transformer_runs_on_our_attention(device, no_grad):
    pytest.importorskip("diffusers")
    example = run_path(str(EXAMPLES / "diffusers_transformer.py"))
    model, inputs = example["small_transformer"]()
    wanted = model(**inputs).sample
    with Recorder() as recorder, example["Int8Attention"]():
        got = model(**inputs).sample
    # Each of the two blocks attends to the video, and then to the text.
    assert [op for op, _ in recorder.calls] == [torch.ops.ferrokern.attention.default] * 4
    assert_close(got, wanted, 3e-2 if device == "cuda" else 2e-5)


def test_a_patched_model_learns_as_the_plain_one_does(device):
    pytest.importorskip("transformers", minversion="5.27")
    example = run_path(str(EXAMPLES / "fine_tune.py"))
    model = example["small_qwen"]()
    got, wanted = (torch.tensor(example["train"](each, steps=30)) for each in (patched_copy(model), model))
    assert wanted[-5:].mean() < 0.9 * wanted[0]
    assert (got - wanted).abs().max() < 1e-2
