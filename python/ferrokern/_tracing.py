"""What code must know of being traced, by torch.compile or otherwise."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def constant(function: Function) -> Function:
    """Has torch.compile run a function of plain values while it traces, and keep the result.

    This is `torch.compiler.assume_constant_result`, without the second that it takes to import the compiler.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def may_read(tensor: torch.Tensor) -> bool:
    """Whether the host may wait for a tensor's values, and act on them. A graph would keep those of this one call."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return not (is_traced or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))
