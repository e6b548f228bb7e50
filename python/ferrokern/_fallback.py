"""When a transformers model must run its own code in place of our ops, and the one warning that says so."""

import sys
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from ferrokern import _autograd, _tracing

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# torch.export traces with the last two in place of plain tensors.
_PLAIN = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)

_warned: set[str] = set()


@_tracing.constant
def warn_once(key: str, what: str, reason: str) -> None:
    """Says that `what` runs the model's own code, unless that has been said under this `key`."""
    if key not in _warned:
        _warned.add(key)
        message = f"{what} runs the model's own code in place of ferrokern's ops, because {reason}."
        warnings.warn(f"{message} Later calls may do so too, without a warning.", stacklevel=2)


def derivative_obstacle(sources: Iterable[Any]) -> str | None:
    """Why our ops cannot serve a call whose result follows from `sources`, if derivatives are the reason."""
    if _autograd.in_forward_mode():
        return "forward-mode gradients are needed"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    if _autograd.tracked(sources):
        return "gradients are needed (for inference, use torch.no_grad())"
    return None


def tensor_obstacle(name: str, tensor: Tensor, device: torch.device, dtypes: tuple[Any, ...] = FLOATS) -> str | None:
    """Why an op on `device` cannot read a tensor, if it cannot."""
    if type(tensor) not in _PLAIN:
        return f"{name} is a {type(tensor).__name__}"
    if tensor.device != device:
        return f"{name} is offloaded, or on another device"
    if tensor.dtype not in dtypes:
        return f"{name} is {tensor.dtype}"
    return None


def input_obstacle(name: str, tensor: Tensor) -> str | None:
    """Why no op can run on a call's first tensor, if none can."""
    if not (tensor.is_cuda or tensor.is_cpu):
        return f"{name} is on {tensor.device.type}"
    return tensor_obstacle(name, tensor, tensor.device)


def modeling(layer: Any) -> Any:
    """The module of transformers that defines the layer."""
    return sys.modules[type(layer).__module__]
