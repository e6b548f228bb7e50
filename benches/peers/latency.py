"""What a call costs the host, and how long a first call waits for the driver's compiler."""

import os
import subprocess
import sys
from functools import partial
from time import perf_counter
from timeit import repeat

import torch

import ferrokern as fk

from . import linear, triangle
from .harness import BF16, Call, Harness

_library = torch.library.Library("ferrokern_bench", "DEF")
_library.define("empty(Tensor x) -> Tensor")
_library.impl("empty", torch.empty_like, "CompositeExplicitAutograd")


def calls(tokens: int) -> dict[str, Call]:
    """One small call of each op, on the Hopper kernels where there are such. No kernel of ours runs in here."""
    codes, scale = torch.ones(1, tokens, 2, 128, dtype=torch.int8), torch.ones(2)
    hidden, weight = torch.randn(1, tokens, 128, dtype=BF16), torch.randn(128, 128, dtype=BF16)
    update = fk.TriangleUpdate(triangle.draw(128, 128, BF16), direction="outgoing")
    return {
        "empty op": partial(torch.ops.ferrokern_bench.empty.default, scale),
        "linear_attention": partial(fk.linear_attention, *linear.draw((1, tokens, 2, 128), BF16), gate_space="log"),
        "TriangleUpdate": partial(update, torch.randn(1, tokens, tokens, 128, dtype=BF16)),
        "int8_attention": partial(fk.int8_attention, codes, codes, codes, scale, scale, scale, out_dtype=BF16),
        "mla_expand": partial(fk.mla_expand, hidden, weight, weight, weight),
    }


def run(harness: Harness) -> None:
    device, tokens, number = ("cpu", 1, 1) if harness.dry_run else ("cuda", 32, 100)
    for name, call in calls(tokens).items():
        # So few launches fit in the queue, so the host never waits for the GPU.
        with torch._C.DisableTorchFunction():  # The default device would slow the empty op, and flatter ours.
            times = repeat(call, setup=getattr(torch, device).synchronize, number=number, repeat=9)
        print(f"host time of {name}: {1e6 * sorted(times)[4] / number:.1f}", flush=True)
    cold = os.environ | {"CUDA_CACHE_DISABLE": "1"}
    subprocess.run([sys.executable, "-m", __name__, device, str(tokens)], env=cold, check=True)


if __name__ == "__main__":
    torch.set_default_device(sys.argv[1])
    for name, call in calls(int(sys.argv[2])).items():
        start = perf_counter()
        call().cpu()
        print(f"first {name} with a cold cache: {perf_counter() - start:.2f} s")
