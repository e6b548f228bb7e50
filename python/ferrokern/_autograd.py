"""The ops' derivatives. Asking for one that we lack raises, so that it is never wrong or missing in silence.

This lives in the dispatcher, as an exported or traced graph calls the ops without our Python functions.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

# From an op's arguments by name, and the gradients of its outputs, to those of the arguments that have one.
Backward = Callable[[dict[str, Any], Sequence[Tensor | None]], dict[str, Tensor]]

_NO_BACKWARD = "this op of ferrokern has no backward pass: only linear_attention has one, once and without a pool"
_BACKENDS = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)


def tracked(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among `values` that a backward pass could reach."""
    if not torch.is_grad_enabled():
        return []
    return [x for x in values if isinstance(x, Tensor) and x.requires_grad]


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, as they do in `torch.func.jvp`. `no_grad` does not stop those."""
    return forward_ad._current_level >= 0


def tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    """The tensors among an op's arguments, with those in its lists."""
    tensors = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            tensors.append(argument)
        elif isinstance(argument, list):
            tensors += tensors_in(argument)
    return tensors


def refuse_backward(grad: Tensor, shape: Sequence[int]) -> Tensor:
    """The kernel of the op `backward`. As it is an op, torch.compile can trace it, and only running it raises."""
    raise NotImplementedError(_NO_BACKWARD)


def with_backward(run: Callable[[], list[Tensor]], backward: Backward, arguments: dict[str, Any]) -> list[Tensor]:
    """Makes what `run` returns depend on the op's `arguments`, and saves only those."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    options = arguments | dict.fromkeys(tensors)
    return list(_WithBackward.apply((run, backward, options, list(tensors)), *tensors.values()))


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Any:
        run, *ctx.call = call
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        backward, options, names = ctx.call
        gradients = backward(options | dict(zip(names, ctx.saved_tensors, strict=True)), grads)
        return None, *map(gradients.get, names)


class _NoBackward(torch.autograd.Function):
    """Makes what `run` returns depend on `sources`."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], *sources: Tensor) -> Any:
        ctx.sources = [(source.shape, source.dtype) for source in sources]
        ctx.set_materialize_grads(False)
        outputs = run()
        return tuple(outputs) if isinstance(outputs, list) else outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *_refusals(ctx, grads)


class _Overwritten(torch.autograd.Function):
    """Makes a tensor that an op has updated in place depend on `sources`."""

    @staticmethod
    def forward(ctx: Any, written: Tensor, *sources: Tensor) -> Tensor:
        ctx.sources = [(source.shape, source.dtype) for source in (written, *sources)]
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(written)
        return written

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return tuple(_refusals(ctx, grads))


def _refusals(ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """A gradient for each source, which raises when it is computed."""
    # Each must follow from a real gradient, or torch.compile may move it into the forward pass.
    grad = next((grad for grad in grads if grad is not None), None)
    if grad is None:
        return [None] * len(ctx.sources)
    return [torch.ops.ferrokern.backward(grad, shape).to(dtype) for shape, dtype in ctx.sources]


def kernel_for(
    op: Any, kernel: Callable[..., Any], written: Callable[..., list[Tensor]] | None, backward: Backward | None
) -> Callable[..., Any]:
    """The Autograd kernel of `op`. `written` picks the arguments that it updates in place."""
    names = [argument.name for argument in op._schema.arguments]
    returns_list = any(isinstance(result.type, torch.ListType) for result in op._schema.returns)

    def run(keys: Any, arguments: Sequence[Any]) -> Any:
        below = keys & torch._C._after_autograd_keyset
        if below.highestPriorityTypeId() in _BACKENDS:  # This saves a compiled graph a second trip into Python.
            return kernel(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(below, *arguments)

    def autograd_kernel(keys: Any, *arguments: Any) -> Any:
        if in_forward_mode() and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors_in(arguments)):
            raise NotImplementedError("ferrokern's ops have no forward-mode derivative")
        sources = tracked(tensors_in(arguments)) if torch.is_grad_enabled() else []
        if not sources:
            return run(keys, arguments)
        if torch._C._are_functorch_transforms_active():  # These cannot take an autograd.Function in a kernel.
            raise NotImplementedError("ferrokern's ops have no backward pass under torch.func")
        if backward is not None:
            return with_backward(lambda: run(keys, arguments), backward, dict(zip_longest(names, arguments)))

        outputs = _NoBackward.apply(lambda: run(keys, arguments), *sources)
        for tensor in written(*arguments) if written else ():
            if tensor.is_floating_point():
                _Overwritten.apply(tensor, *[source for source in sources if source is not tensor])
        return list(outputs) if returns_list else outputs

    return autograd_kernel
