"""Single cells of a CSV file: names that a spreadsheet must leave alone, and numbers as it writes them."""

import math
import re
from collections.abc import Callable
from decimal import Decimal

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_NOT_TEXT = re.compile(
    r"|[-=+@#'\s\uff1d\uff0b\uff0d\uff20].*|.*\s|true|false"  # formulas, and what trimming would change
    rf"|(?=.*\d)(?:[-+\d\s.,:/%$€£()e]|{_MONTH}|[ap]m|(?<=\d)t(?=\d))+",  # numbers, dates and times
    re.IGNORECASE | re.DOTALL,
)
_PLAIN_INTEGER = re.compile("0|[1-9][0-9]{0,10}")  # a spreadsheet gives these back as they were

_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-"}
_SPACING = re.compile(r"(?<=[0-9])[ _'\u2019\u00a0\u2009\u202f](?=[0-9]{3}(?![0-9]))")
# By decimal mark. The other mark may separate thousands.
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?:[1-9][0-9]{{0,2}}(?:[{other}][0-9]{{3}})+(?:[{mark}][0-9]*)?"
        rf"|(?:[0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+)(?:[eE][-+]?[0-9]{{1,3}})?)"
    )
    for mark, other in (".,", ",.")
}


def protect(name: str) -> str:
    """Put an apostrophe in front of a name that a spreadsheet would run or convert."""
    return f"'{name}" if _NOT_TEXT.fullmatch(name) and not _PLAIN_INTEGER.fullmatch(name) else name


def unprotect(cell: str) -> str | None:
    """Undo `protect`. An empty cell gives None."""
    cell = cell.lstrip()
    return cell[1:] if cell.startswith("'") and _NOT_TEXT.fullmatch(cell[1:]) else cell.rstrip() or None


def _tidy(cell: str) -> str:
    return _SPACING.sub("", cell.strip().lstrip("'").replace("\u2212", "-"))


def possible_marks(cell: str) -> list[str]:
    """List the decimal marks under which the cell is a number: both for 12 and 1,234, one for 0,5."""
    text = _tidy(cell)
    return [mark for mark, pattern in _NUMBERS.items() if len(text) < 100 and pattern.fullmatch(text)]


class Numbers:
    """Reads one file's numbers. A fault is a ValueError, whose text follows the cell's in a message.

    `find_marks` gives the decimal marks that the file is known to use; it is called only in doubt.
    """

    def __init__(self, find_marks: Callable[[], set[str]], *, comma_separated: bool) -> None:
        self._find_marks = find_marks
        self._comma_separated = comma_separated

    def whole(self, cell: str) -> int | None:
        if (value := self._exact(cell, whole=True)) is None:
            return None
        _, digits, exponent = value.as_tuple()
        if value != value.to_integral_value() or not 0 <= value < 10**15:
            raise ValueError("is not a whole number of 0 or more, up to 15 digits")
        if int(exponent) > 0 and len(digits) > 1:
            raise ValueError("may have been rounded by a spreadsheet. Write out all its digits")
        return int(value)

    def real(self, cell: str) -> float | None:
        if not cell:
            return None
        # The usual case, quickly: a mark that is not before the last three digits separates no thousands.
        if cell[-4:-3] not in (".", ",") and cell[-1].isdigit() and cell.isascii() and "_" not in cell:
            try:
                if math.isfinite(number := float(cell.replace(",", "."))):
                    return number
            except ValueError:
                pass
        value = self._exact(cell, whole=False)
        if value is not None and not math.isfinite(value):
            raise ValueError("is too large")
        return None if value is None else float(value)

    def require_share(self, cell: str, count: int, total: int) -> None:
        """Refuse a cell unless it is empty, or `count / total` to as many digits as it shows."""
        text = cell.strip()
        if text == repr(count / total) or (value := self._exact(text.removesuffix("%"), whole=False)) is None:
            return
        value = value.scaleb(-2) if text.endswith("%") else value
        last_digit = 10.0 ** min(0, int(value.as_tuple().exponent))
        if abs(float(value) - count / total) > last_digit / 2 + 1e-7:  # it may have been a float32
            raise ValueError(f"is not {count} / {total}. Correct the count, or remove the column")

    def _exact(self, cell: str, *, whole: bool) -> Decimal | None:
        text = _tidy(cell)
        if text.lower() in _MISSING:
            return None
        marks = possible_marks(text)
        if not marks:
            raise ValueError("is not a number" + ("" if whole else ". Correct it, or leave it empty"))
        if len(marks) > 1 and ("." in text or "," in text):
            marks = [self._settle(text, whole=whole)]
        return Decimal(text.replace(".", "").replace(",", ".") if marks[0] == "," else text.replace(",", ""))

    def _settle(self, text: str, *, whole: bool) -> str:
        """Decide on the decimal mark of a number such as 1,234 or 14.000."""
        mark = text[-4]
        known = self._find_marks()
        if not known and self._comma_separated and not (whole and mark == "."):
            known = {"."}
        # No mean is in the thousands, so one that seems to be was pasted from another locale.
        if len(known) == 1 and (whole or mark in known):
            return next(iter(known))
        raise ValueError(
            f"could be {text.replace(mark, '')} or {Decimal(text.replace(',', '.')).normalize():f}. Use one decimal"
            " mark and no thousands separators, and if need be name the mark with --decimal"
        )
