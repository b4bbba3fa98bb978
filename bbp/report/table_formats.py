"""Tables for the terminal, Markdown and LaTeX."""

import re
from collections.abc import Sequence


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, left: int = 0) -> str:
    """Aligned columns: the first `left` to the left, the rest to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in (header, *rows)
    )


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, left: int = 0) -> str:
    rule = [":--" if index < left else "--:" for index in range(len(header))]
    lines = [map(markdown_text, header), rule, *(map(markdown_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*|<>&$~]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\()", r"\\\1", text)


def latex_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, left: int = 0) -> str:
    """A plain tabular, which needs no package. The braces keep a leading [ from being an argument."""
    head, *body = (
        "{}" * row[0].startswith(("[", "*")) + " & ".join(map(latex_text, row)) + r" \\" for row in (header, *rows)
    )
    columns = "l" * left + "r" * (len(header) - left)
    return "\n".join(
        [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    )


def latex_text(text: str) -> str:
    words = {
        "\\": "textbackslash",
        "~": "textasciitilde",
        "^": "textasciicircum",
        "<": "textless",
        ">": "textgreater",
        "|": "textbar",
    }
    escapes = {**{x: rf"\{word}{{}}" for x, word in words.items()}, **{x: rf"\{x}" for x in "&%$#_{}"}, "²": "$^2$"}
    return re.sub(r"(?<![^ \[])-(?=[0-9])", "$-$", "".join(escapes.get(character, character) for character in text))
