"""GPU kernels in Rust for PyTorch: linear attention, the triangle update, int8 attention and MLA."""

from ferrokern import _native, _on_import, compat, nn
from ferrokern._attention import append_kv_int8, attention, int8_attention, quantize_int8
from ferrokern._dispatch import explain, preload
from ferrokern._linear import linear_attention
from ferrokern._mixer import gated_delta_mixer
from ferrokern._mla import MlaProjection, mla_attention, mla_expand
from ferrokern._patch import patch, unpatch
from ferrokern._triangle import TriangleUpdate

__version__ = _native.VERSION

__all__ = [
    "MlaProjection",
    "TriangleUpdate",
    "append_kv_int8",
    "attention",
    "compat",
    "explain",
    "gated_delta_mixer",
    "int8_attention",
    "linear_attention",
    "mla_attention",
    "mla_expand",
    "nn",
    "patch",
    "preload",
    "quantize_int8",
    "unpatch",
]

_on_import.follow("transformers.modeling_utils", "ferrokern.hf")
