"""Swaps our ops into the layers of a transformers model, or of a folding model."""

import uuid
import warnings
from functools import partial
from typing import Any

from torch.nn import Module

from ferrokern import _versions
from ferrokern._dispatch import Precision, check_choice
from ferrokern._patch import folding, old_pickles, swap
from ferrokern._patch.old_pickles import _deepseek_forward, _esmfold_forward, _qwen3_next_forward
from ferrokern._patch.submodules import is_class_forward, package_of

# Pickles name these functions, and look for the older ones in this module.
_FORWARDS = (swap.forward, _deepseek_forward, _esmfold_forward, _qwen3_next_forward)


def patch(model: Module, *, precision: Precision | None = None) -> list[str]:
    """Swaps our ops into a model, in place, and returns the names of the layers that now use them.

    In transformers they are the recurrent layers of the gated delta nets, the KDA models and the Mamba-2 family, and
    the attention of the MLA models. In ESMFold, ESMFold2, Boltz, OpenFold and Protenix they are the triangle updates.
    The parameters and the `state_dict` stay as they are, and other models of the same class are not touched. The
    recurrent layers train on our backward pass. A call that our ops cannot serve, such as one that needs gradients of
    another layer, runs the model's own code. An f32 model needs precision="fast", or autocast, to run on the tensor
    cores.
    """
    _check_model(model)
    if precision is not None:
        check_choice("precision", precision, Precision)
    found = [(name, layer, type(layer).__name__) for name, layer in model.named_modules() if _is_swappable(layer)]
    if not found:
        warnings.warn(
            f"ferrokern.patch swapped nothing: {type(model).__name__} has no layer that it knows", stacklevel=2
        )
    # All are checked before any is swapped, so an error leaves the model as it was.
    for _, layer, kind in found:
        if package_of(layer) == "transformers":
            _versions.require("transformers", swap.oldest_transformers(kind), f"patching {kind}")

    warning_key = uuid.uuid4().hex
    for _, layer, kind in found:
        _restore(layer)
        slot = _slot(layer)
        previous = vars(layer).get(slot)
        if is_class_forward(previous, layer):
            previous = None
        setattr(layer, slot, partial(swap.forward, layer, swap.Swap(kind, precision, warning_key, previous)))
    return [name for name, _, _ in found]


def unpatch(model: Module) -> list[str]:
    """Undoes `patch`, in place, and returns the names of the layers that run their own code again."""
    _check_model(model)
    return [name for name, layer in model.named_modules() if _restore(layer)]


def _check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model is {type(model).__name__}, but must be a torch.nn.Module")


def _is_swappable(layer: Module) -> bool:
    family = swap.MODELS.get(type(layer).__name__)
    return family is not None and (package_of(layer) == "transformers" or (family is folding and folding.knows(layer)))


def _slot(layer: Module) -> str:
    """Where the layer's forward is. Accelerate's hooks wrap it, and keep it under another name."""
    return "_old_forward" if "_old_forward" in vars(layer) else "forward"


def _restore(layer: Any) -> bool:
    """Gives a layer the forward that it had before `patch`, and says whether it had ours."""
    slot = _slot(layer)
    ours = vars(layer).get(slot)
    if not isinstance(ours, partial) or ours.func not in _FORWARDS:
        return False
    old_pickles.remove_hook(layer)
    previous = ours.args[1].previous if ours.func is swap.forward else None
    if previous is None and slot == "forward":
        del layer.forward
    else:
        setattr(layer, slot, previous or type(layer).forward.__get__(layer))
    return True
