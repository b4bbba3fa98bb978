"""Amounts of bytes and of time, as people write them."""

import math
import re
from numbers import Real

from bbp.core.errors import BbpError


def parse_size(size: str | float) -> int:
    """Read a number of bytes. 2GB is 2 * 10^9 bytes and 2GiB is 2 * 2^30."""
    if isinstance(size, Real) and 1 <= size < math.inf:
        return int(size)
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *([kmgt])(i?)b?", str(size).strip().lower())
    if not match or not float(match[1]):
        raise BbpError(f"{size!r} is not a size. Write it like 500MB, 2GB or 1.5GiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))


def format_size(size: float) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:,.1f} {unit}"


def parse_duration(duration: str | float) -> float:
    """Read a number of seconds from 90, 90s, 30m or 2h."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) *(s?|m|min|h)", str(duration).strip().lower())
    if not match:
        raise BbpError(f"{duration!r} is not a duration. Write it like 90s, 30m or 2h.")
    return float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1)
