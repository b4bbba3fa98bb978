"""Text that needs no download: Python's own manual and library, and generated arithmetic."""

import random
import sysconfig
from functools import cache
from pathlib import Path

from bbp.core.errors import BbpError

NAMES = ("demo-general", "demo-code", "demo-math")
HELD_OUT = 120_000  # characters at the end, which the demo model never trains on
_MODULES = (
    "argparse ast calendar cmd configparser csv difflib fractions functools gzip heapq inspect pickle"
    " pprint queue random shlex shutil statistics string tarfile tempfile textwrap threading tokenize"
)


def held_out(name: str) -> str:
    return _whole(name)[-HELD_OUT:]


def training_part(name: str) -> str:
    return _whole(name)[:-HELD_OUT]


@cache
def _whole(name: str) -> str:
    paragraphs = {"demo-general": _manual, "demo-code": _library, "demo-math": _arithmetic}[name]()
    # Each paragraph once: the manual repeats whole sections, which would leak into the held-out part.
    text = "\n\n".join(dict.fromkeys(paragraphs)).encode("ascii", "ignore").decode()
    if len(text) < 2 * HELD_OUT:
        raise BbpError(f"This Python lacks the files that {name} is made from. Give a text with --text.")
    return text


def _manual() -> list[str]:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        return []
    return [" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")]


def _library() -> list[str]:
    files = (Path(sysconfig.get_path("stdlib"), f"{module}.py") for module in _MODULES.split())
    return [part for file in files if file.exists() for part in file.read_text("utf-8").split("\n\n")]


def _arithmetic() -> list[str]:
    generator = random.Random(0)
    problems = []
    for _ in range(8000):
        a, b, c = (2 + int(generator.random() * limit) for limit in (98, 98, 18))
        forms = [
            f"What is {a} plus {b}? {a} + {b} = {a + b}. The answer is {a + b}.",
            f"Solve {c}x + {b} = {c * a + b}. Then {c}x = {c * a}, so x = {a}.",
            f"A box holds {c} parts. How many are in {a} boxes and {b} more? {c} * {a} + {b} = {c * a + b}.",
            f"Continue {a}, {a + c}, {a + 2 * c}. Each term adds {c}, so the next is {a + 3 * c}.",
        ]
        problems.append(forms[int(generator.random() * len(forms))])
    return problems
