"""`attn_implementation="ferrokern_int8"` for Hugging Face transformers, and the int8 cache that goes with it."""

from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

from ferrokern.hf import _attend, _dynamic, _mask
from ferrokern.hf._cache import Int8Cache, use_int8_cache

__all__ = ["Int8Cache", "use_int8_cache"]

_Int8Layer = _dynamic.DynamicInt8Layer  # Pickles of ferrokern 0.1 name it so.

AttentionInterface.register(_mask.NAME, _attend.attend)
AttentionMaskInterface.register(_mask.NAME, _mask.make_mask)
