"""The oldest releases of other packages that work. pyproject.toml and docs/pytorch.md give the same."""

import re
import sys
from functools import cache

from ferrokern import _tracing

TORCH = (2, 4)
TRANSFORMERS = (5, 15)
HYBRIDS = (5, 27)  # transformers, for the recurrent and MLA models other than Qwen3-Next and DeepSeek-V3.


@cache
def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


@_tracing.constant
def require(package: str, oldest: tuple[int, int], user: str) -> None:
    """Raises if `package`, which has been imported, is too old for `user`."""
    found = sys.modules[package].__version__
    if _release(found) < oldest:
        raise ImportError(f"{user} needs {package} {oldest[0]}.{oldest[1]} or later, but this is {found}")
