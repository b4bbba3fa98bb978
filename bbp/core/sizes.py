"""Amounts of bytes, as people write them."""

import math
import re
from numbers import Real

from bbp.core.errors import BbpError


def parse_size(size: str | float) -> int:
    """2GB is 2 * 10^9 bytes and 2GiB is 2 * 2^30."""
    if isinstance(size, Real) and 1 <= size < math.inf:
        return int(size)
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *([kmgt])(i?)b?", str(size).strip().lower())
    if not found or not float(found[1]):
        raise BbpError(f"{size!r} is not a size. Write it like 500MB, 2GB or 1.5GiB.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2]) + 1))


def format_size(size: float) -> str:
    unit, scale = next(pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 0)) if size >= pair[1])
    return f"{size / (scale or 1e3):,.1f} {unit}"
