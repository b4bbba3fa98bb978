"""Pieces of the report's sentences. Each says the same for one combination or for hundreds, at one length."""

from collections.abc import Sequence

from bbp.core.estimates import Estimate
from bbp.report.labels import Quantity, listed

Rows = Sequence[Estimate]


def defined(rows: Rows) -> list[Estimate]:
    return [row for row in rows if row.estimate is not None]


def amount(rows: Rows, quantity: Quantity) -> str:
    """One row's value and interval, or the range of several rows' values."""
    known, is_share = defined(rows), quantity.unit.startswith("%")
    unit = "%" if is_share else f" {quantity.unit}" * (quantity.unit in ("nats", "logits", "percentage points"))
    if not known:
        return "undefined"
    numbers = sorted(row.estimate or 0 for row in known)
    ends = dict.fromkeys(map(quantity.number, (numbers[0], numbers[-1])))
    text = quantity.estimate(known[0], unit) if len(known) == 1 else " to ".join(ends) + unit
    return text + f" (undefined in {len(rows) - len(known)} of {len(rows)})" * (len(known) < len(rows))


def among(count: int, rows: Sequence[object], unit: str = "combination") -> str:
    """With a leading space; nothing where there is only one."""
    if len(rows) == 1:
        return ""
    if count == len(rows):
        return f" in both {unit}s" if count == 2 else f" in all {count} {unit}s"
    return f" in {count} of {len(rows)} {unit}s"


def sign(row: Estimate) -> int | None:
    """What the interval supports: 1, -1, or 0 where it includes zero. None without one."""
    if row.low is None or row.high is None:
        return None
    return 1 if row.low > 0 else -1 if row.high < 0 else 0


def caveat(rows: Rows) -> str:
    """To end a claim that rests on these rows' intervals."""
    return " (tentative, with fewer than five runs)" * any("too narrow" in (row.method or "") for row in rows)


def signs(rows: Rows, above: str, below: str, unit: str = "combination") -> str:
    """A predicate, such as "rises in 3 of 9 combinations and cannot be told from zero in 6 of 9 combinations"."""
    words = {1: above, -1: below, 0: "cannot be told from zero", None: "has no interval"}
    found = list(map(sign, rows))
    if set(found) == {None}:
        return "has no interval, so its sign is not established"
    claims = (text + among(found.count(key), rows, unit) for key, text in words.items() if key in found)
    return listed(claims) + caveat(rows)
