"""Functions with the signatures of other libraries' own, so that moving over changes one import.

An option that would change the result, and that we do not have, raises.
"""

from ferrokern._cuequivariance import triangle_multiplicative_update
from ferrokern._fla import (
    chunk_gated_delta_rule,
    chunk_gla,
    chunk_kda,
    chunk_simple_gla,
    fused_recurrent_gated_delta_rule,
)
from ferrokern._flash_mla import flash_mla_with_kvcache, get_mla_metadata
from ferrokern._sdpa import sageattn, scaled_dot_product_attention

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gla",
    "chunk_kda",
    "chunk_simple_gla",
    "flash_mla_with_kvcache",
    "fused_recurrent_gated_delta_rule",
    "get_mla_metadata",
    "sageattn",
    "scaled_dot_product_attention",
    "triangle_multiplicative_update",
]
