"""One style, and text that is measured to fit."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from os.path import commonprefix

SIZE = 7  # points
TITLE_SIZE = 9
# Okabe and Ito's colours. Each has its own marker too, for print in grey.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
GREY = "#555555"
SETTINGS = {
    "text.parse_math": False,  # a user's $ is a dollar sign
    "text.hinting": "no_hinting",  # so that text is as wide at every resolution
    "font.size": SIZE,
    "axes.titlesize": SIZE,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.titlepad": 6,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.2,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals refuse Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "bbp",
    **{f"{axis}tick.major.{key}": value for axis in "xy" for key, value in (("size", 2.5), ("width", 0.6), ("pad", 3))},
}


@contextmanager
def styled() -> Iterator[None]:
    """Use bbp's style, whatever the user's matplotlibrc says. Ticks are made late, so saving needs it too."""
    import matplotlib.style

    with matplotlib.style.context(["default", SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


@cache
def _advance(character: str) -> float:
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path

    if ord(character) > 0x2E7F:  # the font lacks most of these, and a viewer's substitute is square
        return 1.2 / 72
    font = FontProperties(size=1)
    with_it, without = (text_to_path.get_text_width_height_descent(x, font, False)[0] for x in (f"|{character}|", "||"))
    return (with_it - without) / 72


def width(text: str, size: float = SIZE) -> float:
    """Measure the width of a text, in inches."""
    return size * max(sum(map(_advance, line)) for line in text.split("\n"))


def plain(text: str) -> str:
    """Put a text on one line, without the control characters that SVG forbids."""
    return " ".join("".join(x if x.isprintable() else " " for x in text).split())


def wrap(text: str, inches: float, size: float = SIZE) -> str:
    """Break lines between words, and within a word that is longer than a line."""
    lines = [""]
    for word in plain(text).split():
        if lines[-1] and width(f"{lines[-1]} {word}", size) > inches:
            lines.append("")
        for character in f" {word}" if lines[-1] else word:
            if len(word) > 12 and width(lines[-1] + character, size) > inches:
                lines.append("")
            lines[-1] += character
    return "\n".join(lines)


def shorten(names: Sequence[str], most: int = 16) -> list[str]:
    """Shorten names into tick labels that still tell them apart."""
    names = list(map(plain, names))
    if max(map(len, names)) <= most:
        return names
    shared = len(commonprefix(names))  # noqa: RUF071 (these are not paths)
    if 3 < shared < min(map(len, names)):
        names = [
            f"…{name[min(shared, max(0, len(name) - most + 1)) :]}" if len(name) > most else name for name in names
        ]
    short = [x if len(x) <= most else f"{x[: most // 2]}…{x[1 - most // 2 :]}" for x in names]
    return short if len(set(short)) == len(short) else [f"({index}) {x}" for index, x in enumerate(short, 1)]
