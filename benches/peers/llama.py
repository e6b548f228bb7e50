"""A Llama's prefill and decode step with `ferrokern_int8` and its cache, beside `sdpa`.

It has 4 of Llama-3-8B's layers, with random weights. A row is named as `decode-compiled-B16-S16384` is, and `--rows`
takes any such names. Compiled rows run whole graphs, replayed as CUDA graphs.
"""

import copy
import re
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from .harness import BF16, Call, Harness, peer
from .models import TINY, TOLERANCE

LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_3_8B |= {"num_hidden_layers": 4, "vocab_size": 1024}
SHAPES = {
    "prefill": ["B1-S512", "B1-S8192"],
    "decode": ["B1-S128", "B1-S4096", "B16-S1024", "B16-S16384"],
}
MODES = ("eager", "compiled")
# A decode's call takes this many steps, and then crops them off.
STEPS = 16


def wall_micros(harness: Harness, calls: list[Call]) -> dict[Call, float]:
    """Each call's time by the clock, since the host bounds an eager one. They take turns, as its speed drifts."""
    if harness.dry_run:
        return {call: harness.micros(call) for call in calls}
    times: dict[Call, list[float]] = {call: [] for call in calls}
    for call in calls * 3:  # torch.compile records its CUDA graph in the first few calls.
        call()
    while any(sum(own) < 0.7 or len(own) < 5 for own in times.values()):
        for call in calls:
            torch.cuda.synchronize()
            start = perf_counter()
            call()
            torch.cuda.synchronize()
            times[call].append(perf_counter() - start)
    return {call: 1e6 * median(own) for call, own in times.items()}


def prefill(forward: Callable[..., Tensor], tokens: Tensor, cache: Any) -> Tensor:
    cache.reset()
    return forward(tokens, cache)


def decode(forward: Callable[..., Tensor], tokens: Tensor, cache: Any) -> Tensor:
    for _ in range(STEPS):
        hidden = forward(tokens, cache)
    cache.crop(-STEPS)
    return hidden


def fill(cache: Any, config: Any, batch: int, context: int) -> None:
    """Gives every cache the same random context, which takes far less time than a prefill."""
    torch.manual_seed(0)
    for layer in range(config.num_hidden_layers):
        shape = (batch, config.num_key_value_heads, context + 1, config.head_dim)
        cache.update(torch.randn(shape, dtype=BF16), torch.randn(shape, dtype=BF16), layer)
    cache.crop(-1)  # The int8 cache has stored what it was given by now.


def mebibytes(cache: Any) -> float:
    held = [getattr(layer, "buffers", None) or (layer.keys, layer.values) for layer in cache.layers]
    return float(sum(tensor.nbytes for tensors in held for tensor in tensors) / 2**20)


def caches(ours: Any, theirs: Any, phase: str, mode: str, capacity: int) -> dict[str, Any]:
    """Only static caches can be decoded from in a CUDA graph."""
    int8 = partial(peer("ferrokern.hf.Int8Cache"), ours.config)
    every_cache = {
        "ferrokern, dynamic": int8(),
        "ferrokern, static": int8(capacity),
        "sdpa, dynamic": peer("transformers.DynamicCache")(config=theirs.config),
        "sdpa, static": peer("transformers.StaticCache")(theirs.config, capacity),
    }
    needs_static = (phase, mode) == ("decode", "compiled")
    return {label: cache for label, cache in every_cache.items() if label.endswith("static") or not needs_static}


def last_hidden_state(model: Any, tokens: Tensor, cache: Any) -> Any:
    return model(tokens, cache=cache).last_hidden_state


def row(harness: Harness, name: str, ours: Any, theirs: Any) -> None:
    if not (parts := re.fullmatch(r"(prefill|decode)-(eager|compiled)-B(\d+)-S(\d+)", name)):
        raise SystemExit(f"the row {name} must be named as decode-compiled-B16-S16384 is")
    phase, mode, batch, context = parts[1], parts[2], int(parts[3]), int(parts[4])
    run, steps = (prefill, 1) if phase == "prefill" else (decode, STEPS)
    tokens = torch.randint(ours.config.vocab_size, (batch, context if phase == "prefill" else 1))
    forward: Callable[..., Any] = last_hidden_state
    if mode == "compiled":
        torch.compiler.reset()
        options: dict[str, Any] = {"backend": "eager"} if harness.dry_run else {"mode": "reduce-overhead"}
        forward = torch.compile(forward, fullgraph=True, dynamic=False, **options)

    calls, sizes = {}, []
    for label, cache in caches(ours, theirs, phase, mode, context + STEPS).items():
        model = ours if label.startswith("ferrokern") else theirs
        if phase == "decode":
            fill(cache, model.config, batch, context)
        wanted = run(partial(last_hidden_state, model), tokens, cache)  # sdpa's comes last.
        calls[label] = partial(run, partial(forward, model), tokens, cache)
        sizes.append(mebibytes(cache))
    title = f"llama {name}, cache {sizes[0]:.1f} MiB against {sizes[len(sizes) // 2]:.1f}"
    # A default device is a mode that sees every call of PyTorch, which would add to the host's time.
    torch.set_default_device(None)
    micros = wall_micros(harness, [call for label, call in calls.items() if label.startswith(harness.only)])
    harness.row(title, None, wanted, TOLERANCE, calls, timer=lambda call: micros[call] / steps)
    torch.set_default_device(tokens.device)


def run(harness: Harness) -> None:
    import transformers  # Only the suites of whole models need it.

    sizes: dict[str, Any] = TINY | {"num_hidden_layers": 1} if harness.dry_run else LLAMA_3_8B
    theirs = transformers.AutoModel.from_config(transformers.LlamaConfig(**sizes), dtype=BF16).eval()
    ours = copy.deepcopy(theirs)
    ours.set_attn_implementation("ferrokern_int8")
    every_row = [
        f"{phase}-{mode}-{shape}"
        for phase, shapes in SHAPES.items()
        for mode in MODES
        for shape in harness.sizes(shapes, "B2-S20")
    ]
    for name in harness.rows or every_row:
        row(harness, name, ours, theirs)
