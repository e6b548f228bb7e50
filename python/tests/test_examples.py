import os
import subprocess
import sys
from pathlib import Path
from runpy import run_path

import pytest
import torch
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
