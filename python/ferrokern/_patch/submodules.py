"""The submodules that an op replaces: whether reading their weights gives what calling them would, and the weights."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from ferrokern._fallback import FLOATS, tensor_obstacle

# Any other class, even a subclass of these, may compute something else.
_KNOWN_CLASSES = (
    "torch.nn.modules.activation.Sigmoid",
    "torch.nn.modules.linear.Linear",
    "torch.nn.modules.normalization.LayerNorm",
    "transformers.integrations.finegrained_fp8.FP8Linear",
)
# The models' own copies of the plain layers. A class of such a name counts only if it is from the layer's package.
_OWN_CLASSES = (
    *("EsmFoldLinear", "Linear", "OpenfoldLinear"),
    *("EsmFold2LayerNorm", "FusedLayerNorm", "LayerNorm", "OpenFoldLayerNorm"),
)
_FP8_BLOCK = 128
_FP8_SCALES = (*FLOATS, getattr(torch, "float8_e8m0fnu", None))  # PyTorch has this type from 2.7.


def package_of(module: Any) -> str:
    return type(module).__module__.partition(".")[0]


def is_class_forward(forward: Any, module: Any) -> bool:
    """Whether a forward is just that of the module's class, as one that a library has put back is."""
    return getattr(forward, "__func__", None) is type(module).forward


def obstacle(layer: Any, names: Iterable[str], device: torch.device, *, takes_fp8: bool = False) -> str | None:
    """Why an op on `device` cannot stand in for these submodules of a layer, if it cannot."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "there is a global module hook"
    for name in names:
        module = layer._modules[name]
        if reason := _call_obstacle(name, module, layer) or _weights_obstacle(name, module, device, takes_fp8):
            return reason
    return None


def weights(layer: Any, names: Iterable[str]) -> dict[str, Tensor]:
    """The weights of submodules that have no obstacle, named as in a `state_dict`."""
    found = {}
    for name in names:
        parameters = layer._modules[name]._parameters  # Attributes would be ten times slower.
        found[f"{name}.weight"] = parameters["weight"]
        if parameters.get("bias") is not None:
            found[f"{name}.bias"] = parameters["bias"]
        if parameters["weight"].dtype == torch.float8_e4m3fn:
            found[f"{name}.weight_scale_inv"] = parameters["weight_scale_inv"]
    return found


def float_weight(module: Any, dtype: torch.dtype) -> Tensor:
    """The weight of a linear layer that has no obstacle, in `dtype`. One in fp8 is multiplied out."""
    weight: Tensor = module._parameters["weight"]
    if weight.dtype != torch.float8_e4m3fn:
        return weight.to(dtype)
    scale: Tensor = module._parameters["weight_scale_inv"].float()
    if scale.numel() == 1:
        return (weight.float() * scale.reshape(())).to(dtype)
    scaled = weight.to(dtype)
    row_scales = scale.repeat_interleave(_FP8_BLOCK, 0)[: len(weight)]
    for block in range(scale.shape[1]):  # In place, which spares a copy in f32.
        scaled[:, block * _FP8_BLOCK : (block + 1) * _FP8_BLOCK] *= row_scales[:, block, None]
    return scaled


def _call_obstacle(name: str, module: Any, layer: Any) -> str | None:
    kind = type(module)
    # Each gated delta net has its own copy of one gated norm, and each MLA model of the plain one.
    own_norm = type(layer).__name__.removesuffix("Attention") + "RMSNorm"
    is_own = kind.__name__.endswith("RMSNormGated") or kind.__name__ in (*_OWN_CLASSES, own_norm)
    if (
        not (is_own and package_of(module) == package_of(layer))
        and f"{kind.__module__}.{kind.__name__}" not in _KNOWN_CLASSES
    ):
        return f"{name} is a {kind.__module__}.{kind.__name__} (merge any adapter or parametrization)"
    if module._forward_hooks or module._forward_pre_hooks:
        return f"{name} has a hook"
    if "forward" in module.__dict__ and not _is_harmlessly_wrapped(module):
        return f"{name} has a wrapped forward, as for offloading or tensor parallelism"
    return None


def _is_harmlessly_wrapped(module: Any) -> bool:
    hook = getattr(module, "_hf_hook", None)
    if hook is None:
        return is_class_forward(module.forward, module)
    # A device_map hooks every module. Unless it offloads, that only moves inputs to the weights' device.
    only_moves = type(hook).__name__ == "AlignDevicesHook" and not hook.offload
    return only_moves and is_class_forward(module._old_forward, module)


def _weights_obstacle(name: str, module: Any, device: torch.device, takes_fp8: bool) -> str | None:
    if isinstance(module, torch.nn.Sigmoid):
        return None
    weight = module._parameters.get("weight")
    bias = module._parameters.get("bias")
    if weight is None or module.__dict__.get("bias") is not None:
        return f"the weights of {name} are not its parameters"
    if bias is not None and (reason := tensor_obstacle(f"{name}.bias", bias, device)):
        return reason
    if takes_fp8 and weight.dtype == torch.float8_e4m3fn:
        return tensor_obstacle(f"{name}.weight", weight, device, (weight.dtype,)) or _scale_obstacle(name, module)
    return tensor_obstacle(f"{name}.weight", weight, device)


def _scale_obstacle(name: str, module: Any) -> str | None:
    """An fp8 weight needs one scale, or one for each block of 128 x 128."""
    scale = module._parameters.get("weight_scale_inv")
    if scale is None:
        return f"{name} is in fp8, and has no weight_scale_inv"
    blocks = tuple([(size + _FP8_BLOCK - 1) // _FP8_BLOCK for size in module.weight.shape])
    block_size = tuple(getattr(module, "block_size", None) or ())
    if scale.numel() != 1 and (block_size != (_FP8_BLOCK, _FP8_BLOCK) or scale.shape != blocks):
        return f"{name} is in fp8, with neither one scale nor one for each block of {_FP8_BLOCK} x {_FP8_BLOCK}"
    return tensor_obstacle(f"{name}.weight_scale_inv", scale, module.weight.device, _FP8_SCALES)
