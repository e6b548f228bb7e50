"""What every op needs of PyTorch: a place in the dispatcher, autocast's default, and a backward pass that raises."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.utils._device import DeviceContext

from ferrokern import _native

Precision = Literal["exact", "fast"]
Op = Callable[..., Any]

_library = torch.library.Library("ferrokern", "DEF")
_kernels: dict[Op, Op] = {}
# The dispatcher has nothing to do for arguments of exactly these types.
_PLAIN = {Tensor, torch.nn.Parameter, torch.dtype, type(None), bool, int, float, str, list}


def define(schema: str, kernel: Op, fake: Op) -> Op:
    """Registers an op. `fake` takes the same arguments as `kernel`, and gives empty outputs for tracing."""

    def checked_fake(*arguments: Any) -> Any:
        # One tensor on the meta device, such as an offloaded weight, would bring a real call here.
        flat = [x for argument in arguments for x in (argument if isinstance(argument, list) else [argument])]
        if len(devices := {str(x.device) for x in flat if isinstance(x, Tensor)}) > 1:
            raise ValueError(f"the tensors of {name} are on {' and '.join(sorted(devices))}, but must share a device")
        return fake(*arguments)

    name = _library.define(schema, tags=[torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag])
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ferrokern::{name}", checked_fake, lib=_library)
    op: Op = getattr(torch.ops.ferrokern, name).default
    _kernels[op] = kernel
    return op


def _refuse(grad: Tensor, shape: Sequence[int]) -> Tensor:
    raise NotImplementedError("ferrokern's ops are for inference, and have no backward pass")


# An op, so that torch.compile can trace the backward pass, and only running it raises.
_backward = define("backward(Tensor grad, SymInt[] shape) -> Tensor", _refuse, lambda x, shape: x.new_empty(shape))


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, arguments: tuple[Any, ...], *tracked: Tensor) -> Any:
        ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in tracked]
        outputs = op(*arguments)
        return tuple(outputs) if isinstance(outputs, list) else outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, *[_backward(grads[0], shape).to(dtype) for shape, dtype in ctx.inputs]


def _tracked(arguments: Sequence[Any], weights: Sequence[Tensor]) -> list[Tensor]:
    """Those that autograd follows. It stays out of the dispatcher, where Python would slow every call."""
    if not torch.is_grad_enabled():
        return []
    return [x for x in (*arguments, *weights) if isinstance(x, Tensor) and x.requires_grad]


def _is_watched() -> bool:
    """Whether a mode, a transform, a tracer or the profiler expects to see each op. A default device does not."""
    modes = torch.overrides._get_current_function_mode_stack() if torch._C._len_torch_function_stack() else ()
    return bool(
        torch._C._len_torch_dispatch_stack()
        or (modes and set(map(type, modes)) != {DeviceContext})
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def call(op: Op, *arguments: Any, weights: Sequence[Tensor] = ()) -> Any:
    """Calls an op, which takes a tensor first. A plain call skips the dispatcher, which costs more than a launch."""
    if not torch.compiler.is_compiling() and _PLAIN.issuperset(map(type, (*arguments, *weights))) and not _is_watched():
        try:
            with torch._C.DisableTorchFunction():
                if not (arguments[0].is_meta or _tracked(arguments, weights)):
                    return _kernels[op](*arguments)
        except (AttributeError, TypeError):
            pass  # Nothing has run yet. The dispatcher converts the argument, or names it.
    try:
        tracked = _tracked(arguments, weights)
        return _NoBackward.apply(op, arguments, *tracked) if tracked else op(*arguments)
    except RuntimeError as error:
        if "Expected a value of type" not in str(error):
            raise
        raise TypeError(str(error).splitlines()[0]) from None


def under_autocast(precision: Precision | None, tensor: Tensor) -> Precision | None:
    """The precision that was asked for, or else `fast` where autocast is on."""
    if precision is None and torch._C._is_any_autocast_enabled():
        return "fast" if torch.is_autocast_enabled("cuda" if getattr(tensor, "is_cuda", False) else "cpu") else None
    return precision


def check_choice(name: str, value: object, choices: Any) -> None:
    """For an option that the library sees only at a later call. `choices` is a `Literal`."""
    if value not in get_args(choices):
        raise ValueError(f"{name} is {value!r}, but must be {' or '.join(get_args(choices))}")


def preload(device: torch.device | str | int | None = None) -> None:
    """Loads every kernel onto a GPU, by default the current one, so that no later call has to. The CPU needs none."""
    if device is None and not torch.cuda.is_available():
        return
    device = torch.device("cuda" if device is None else device)
    if device.type == "cuda":
        _native.preload(torch.cuda.current_device() if device.index is None else device.index)
