"""The triangle updates of ESMFold, ESMFold2, Boltz, OpenFold and Protenix. It imports none of their packages."""

import copy
import inspect
import warnings
from typing import Any

import torch
from torch import Tensor

from ferrokern import _fallback, _layers, _tracing, _triangle, _triangle_layer
from ferrokern._dispatch import Precision
from ferrokern._patch import gradients, submodules

OLDEST_TRANSFORMERS = (4, 24)  # The first with ESMFold.
LAYERS = (
    "EsmFoldTriangleMultiplicativeUpdate",
    "EsmFold2TriangleMultiplicativeUpdate",
    *[
        f"{fused}Triangle{kind}"
        for fused in ("", "Fused")
        for kind in ("MultiplicativeUpdate", "MultiplicationOutgoing", "MultiplicationIncoming")
    ],
)

# The packages whose layers are known to compute our update. A copy anywhere else has to show that it does.
_PACKAGES = ("boltz", "openfold", "openfold3", "protenix")
# Each naming's submodules, the norms first.
_OPENFOLD = ("layer_norm_in", "layer_norm_out", "linear_z", "linear_g")
_NAMINGS = (
    (*_OPENFOLD, "linear_a_p", "linear_a_g", "linear_b_p", "linear_b_g"),
    (*_OPENFOLD, "linear_ab_p", "linear_ab_g"),
    ("norm_in", "norm_out", "p_in", "g_in", "p_out", "g_out"),
    ("norm_start", "norm_mix", "proj_bundle", "proj_emit", "proj_gate"),
)
_IN_PLACE = ("inplace_safe", "_add_with_inplace")
# These choose among the packages' own kernels.
_HINTS = (
    "_inplace_chunk_size",
    "triangle_multiplicative",
    "use_cueq_triangle_kernels",
    "use_cuequivariance_multiplicative_update",
    "use_kernels",
    "use_triton_triangle_kernels",
)
_MAX_CHANNELS = 1024


def knows(layer: Any) -> bool:
    """Whether a layer of one of these classes, from outside transformers, computes our update."""
    return bool(_naming(layer)) and (submodules.package_of(layer) in _PACKAGES or _agrees_on_a_sample(layer))


def _naming(layer: Any) -> tuple[str, ...]:
    for naming in _NAMINGS:
        if all([name in layer._modules for name in naming]):
            return naming
    return ()


def _is_incoming(layer: Any) -> bool:
    if hasattr(layer, "_outgoing"):
        return not layer._outgoing
    return getattr(layer, "flow", None) == "incoming" or type(layer).__name__.endswith("Incoming")


@torch.no_grad()
def _agrees_on_a_sample(layer: Any) -> bool:
    """Runs a copy on the CPU. It gets random weights, as those of a new layer make its output zero."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 0.5

    try:
        with torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            twin = copy.deepcopy(layer).to("cpu", torch.float32)
            for parameter in twin.parameters():
                parameter.copy_(draw(*parameter.shape))
            pair, mask = draw(1, 3, 3, len(twin._modules[_naming(twin)[0]].weight)), draw(1, 3, 3) + 1
            known = [name for name in _IN_PLACE if name in _parameters(type(twin))]
            calls = [dict.fromkeys(known[:count], True) for count in range(len(known) + 1)]
            return all(_agrees(twin.train(mode), pair, mask, call) for mode in (False, True) for call in calls)
    except Exception:  # Whatever it is, it is not a layer that we know.
        return False


def _agrees(layer: Any, pair: Tensor, mask: Tensor, keywords: dict[str, Any]) -> bool:
    """Whether a call returns what ours would, and leaves the same in the pair."""
    naming = _naming(layer)
    weights, eps = submodules.weights(layer, naming), layer._modules[naming[0]].eps
    adds, overwrites = _effects(layer, keywords)
    out = _triangle_layer.update(weights, pair, mask, incoming=_is_incoming(layer), eps=eps) + adds * pair
    wanted = torch.stack([out, out if overwrites else pair])
    pair = pair.clone()
    got = torch.stack([type(layer).forward(layer, pair, mask, **keywords), pair])
    return bool((got - wanted).norm() < 1e-3 * out.norm())


def _effects(layer: Any, keywords: dict[str, Any]) -> tuple[bool, bool]:
    """Whether a call adds the pair to its result, and whether it overwrites the pair with that."""
    # OpenFold3 ignores both of these keywords when it is asked for cuEquivariance's kernels.
    in_place = bool(keywords.get("inplace_safe")) and not keywords.get("use_cueq_triangle_kernels")
    adds = in_place and bool(keywords.get("_add_with_inplace"))
    naming = _naming(layer)
    if keywords.get("triangle_multiplicative") == "cuequivariance":
        norm_in, norm_out = [layer._modules[name] for name in naming[:2]]
        if norm_in.weight.shape == norm_out.weight.shape:  # Protenix then calls those kernels, which keep the pair.
            return adds, False
    # With joined weights, OpenFold overwrites the pair only to add to it.
    return adds, adds or (in_place and "linear_ab_p" not in naming)


@_tracing.constant
def _parameters(kind: type[torch.nn.Module]) -> tuple[str, ...]:
    """The names of a forward's arguments. Each package has its own order after the pair and the mask."""
    code = inspect.unwrap(kind.forward).__code__
    return tuple(code.co_varnames[1 : code.co_argcount])


@_tracing.constant
def _default_flag(kind: type[torch.nn.Module], name: str) -> bool | None:
    """The default of a forward's argument, if that is a flag."""
    parameter = inspect.signature(kind.forward).parameters.get(name)
    return parameter.default if parameter and isinstance(parameter.default, bool) else None


def _bind(layer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """A call's pair, its mask, and its other arguments by name."""
    names = _parameters(type(layer))
    named = {**dict(zip(names, arguments, strict=False)), **options}
    return named.pop(names[0], None), named.pop(names[1], None), named


def obstacle(layer: Any, /, *arguments: Any, **options: Any) -> str | None:
    pair, mask, others = _bind(layer, arguments, options)
    for name, value in others.items():
        if name not in _IN_PLACE and name not in _HINTS and value is not _default_flag(type(layer), name):
            return f"{name} is set"
    naming = _naming(layer)
    called = (*naming, "sigmoid") if "sigmoid" in layer._modules else naming
    if reason := (
        _fallback.input_obstacle("the pair", pair)
        or submodules.obstacle(layer, called, pair.device)
        or gradients.obstacle(layer, [pair, mask])
    ):
        return reason
    norm_in, norm_out = [layer._modules[name] for name in naming[:2]]
    if max(pair.shape[-1], len(norm_out.weight)) > _MAX_CHANNELS:
        return f"it has more than {_MAX_CHANNELS} channels"
    return None if norm_in.eps == norm_out.eps else "its two norms differ in eps"


def forward(layer: Any, precision: Precision | None, /, *arguments: Any, **options: Any) -> Tensor:
    pair: Tensor
    pair, mask, others = _bind(layer, arguments, options)
    naming = _naming(layer)
    update = _layers.live(
        submodules.weights(layer, naming),
        direction="incoming" if _is_incoming(layer) else "outgoing",
        gate_input=None,
        eps=layer._modules[naming[0]].eps,
        precision=precision,
    )
    adds, overwrites = _effects(layer, others)
    out = _triangle.update(update, pair, _triangle.broadcast_mask(mask, pair), adds, precision)
    return pair.copy_(out) if overwrites else out
