"""Tables for the terminal, Markdown and LaTeX."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

LAYOUTS = ("text", "markdown", "latex")
MOST_FLOATS = 16  # LaTeX stops if too many tables wait for a page
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "²": "$^2$",
    "π": r"$\pi$",
    "“": "``",
    "”": "''",
    "\N{MINUS SIGN}": "$-$",
}
_ACCENTS = {"\u0300": "`", "\u0301": "'", "\u0302": "^", "\u0303": "~", "\u0308": '"', "\u0327": "c"}


@dataclass(frozen=True)
class Table:
    """A table of text cells, which can be written in any of the `LAYOUTS`."""

    header: list[str]
    rows: list[list[str]]
    left: int = 0  # columns of labels
    footnotes: Sequence[str] = ()
    title: str = ""
    caption: str = ""  # for print, if not the title
    label: str = ""  # the words of its LaTeX label, if not the title's


def render(tables: Sequence[Table], layout: str = "text") -> Iterator[str]:
    """Write each table with its title and footnotes, and a blank line between two."""
    write = {"text": _as_text, "markdown": _as_markdown, "latex": _as_latex}[layout]
    for index, table in enumerate(tables):
        if index:
            yield "\n\\clearpage\n" if layout == "latex" and index % MOST_FLOATS == 0 else ""
        yield write(table, [" ".join(text.split()) for text in table.footnotes])


def _as_text(table: Table, footnotes: Sequence[str]) -> str:
    body = [text_table(table.header, table.rows, left=table.left)] if table.rows else []
    return "\n".join([table.title, *body, *(f"  {text}" for text in footnotes)])


def _as_markdown(table: Table, footnotes: Sequence[str]) -> str:
    body = [markdown_table(table.header, table.rows, left=table.left)] if table.rows else []
    return "\n\n".join([f"### {markdown_text(table.title)}", *body, *map(markdown_text, footnotes)])


def _as_latex(table: Table, footnotes: Sequence[str]) -> str:
    caption = latex_text(table.caption or table.title)
    label = "-".join(re.findall(r"[a-z0-9]+", (table.label or table.title).lower()))
    lines = [r"\begin{table}[htbp]", r"\centering\small", rf"\caption{{{caption}}}", rf"\label{{tab:{label}}}"]
    if table.rows:
        lines.append(latex_table(table.header, table.rows, left=table.left))
    if footnotes:
        lines.append(rf"\par\smallskip{{\footnotesize {latex_text(' '.join(footnotes))}\par}}")
    return "\n".join([*lines, r"\end{table}"])


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, left: int = 0) -> str:
    """Align the first `left` columns to the left, and the rest to the right."""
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
    text = re.sub(r"[\r\n]+", " ", text)  # or what follows could begin a heading or a list
    return re.sub(r"([\\`*|<>&$~]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\()", r"\\\1", text)


def latex_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, left: int = 0) -> str:
    """Write a plain tabular, which needs no package. The braces keep a leading [ from being an argument."""
    head, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in (header, *rows))
    body = [f"{{}}{line}" if line.lstrip().startswith(("[", "*")) else line for line in body]
    columns = "l" * left + "r" * (len(header) - left)
    return "\n".join(
        [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    )


def latex_text(text: str) -> str:
    return re.sub(r"(?<![^ \[])-(?=[0-9])", "$-$", "".join(map(_latex_character, text)))


def _latex_character(character: str) -> str:
    """Escape a character. pdfLaTeX stops at one that its fonts lack, so such a one is written as its code."""
    if character in _LATEX:
        return _LATEX[character]
    if character.isascii():
        return character if character.isprintable() else " "
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return rf"\{_ACCENTS[marks[0]]}{{{letter}}}"
    return f"(U+{ord(character):04X})"
