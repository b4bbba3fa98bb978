"""Tables for the terminal, Markdown and LaTeX."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from bbp.core.errors import printable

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
    label: str = ""  # the words of its LaTeX label, if not the title's


def from_columns(columns: Mapping[str, Iterable[str]], title: str, footnotes: Sequence[str] = ()) -> Table:
    """Make a table from each column's cells, by its heading."""
    rows = list(map(list, zip(*columns.values(), strict=True)))
    return Table(list(columns), rows, footnotes=footnotes, title=title)


def render(tables: Sequence[Table], layout: str = "text") -> Iterator[str]:
    """Write each table with its title and footnotes, and a blank line between two."""
    write = {"text": _as_text, "markdown": _as_markdown, "latex": _as_latex}[layout]
    for index, table in enumerate(tables):
        if index:
            yield "\n\\clearpage\n" if layout == "latex" and index % MOST_FLOATS == 0 else ""
        yield write(table)


def _as_text(table: Table) -> str:
    body = [text_table(table.header, table.rows, left=table.left)] if table.rows else []
    return "\n".join([table.title, *body, *(f"  {' '.join(text.split())}" for text in table.footnotes)])


def _as_markdown(table: Table) -> str:
    body = [markdown_table(table.header, table.rows, left=table.left)] if table.rows else []
    return "\n\n".join([f"### {markdown_text(table.title)}", *body, *map(markdown_text, table.footnotes)])


def _as_latex(table: Table) -> str:
    """Write a table environment that needs no package."""
    caption = _latex_text(table.title)
    label = "-".join(re.findall(r"[a-z0-9]+", (table.label or table.title).lower()))
    lines = [r"\begin{table}[htbp]", r"\centering\small", rf"\caption{{{caption}}}", rf"\label{{tab:{label}}}"]
    if table.rows:
        lines.append(_unpadded(_tabulate([table.header, *table.rows], table.left, "latex_raw", _latex_text)))
    if table.footnotes:
        lines.append(rf"\par\smallskip{{\footnotesize {_latex_text(' '.join(table.footnotes))}\par}}")
    return "\n".join([*lines, r"\end{table}"])


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, left: int = 0) -> str:
    """Align the first `left` columns to the left, and the rest to the right."""
    return _tabulate([header, *rows], left, "plain", printable)


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, left: int = 0) -> str:
    table = _unpadded(_tabulate([header, *rows], left, "pipe", markdown_text))
    return re.sub(r"(?<=\|)(:?)-+(:?)(?=\|)", r" \1--\2 ", table)  # the rule under the header is padded with dashes


def _unpadded(table: str) -> str:
    """Remove the spaces that align a table's source, with which one long name would widen every line."""
    return re.sub(r"(?m)^ +| +(?= )", "", table)


def _tabulate(rows: Sequence[Sequence[str]], left: int, style: str, escape: Callable[[str], str]) -> str:
    """Lay out a header and its rows. tabulate escapes too little, and would take a name such as 007 for a number."""
    from tabulate import tabulate

    table: str = tabulate(
        [list(map(escape, row)) for row in rows],
        headers=() if style == "plain" else "firstrow",  # it would widen a terminal's columns by two spaces
        tablefmt=style,
        disable_numparse=True,
        colalign=["left" if index < left else "right" for index in range(len(rows[0]))],
    )
    return table


def markdown_text(text: str) -> str:
    text = printable(" ".join(text.split()))  # what follows a line break could begin a heading or a list
    return re.sub(r"([\\`*|<>&$~]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\()", r"\\\1", text)


def _latex_text(text: str) -> str:
    text = re.sub(r"(?<![^ \[])-(?=[0-9])", "$-$", "".join(map(_latex_character, text)))
    return re.sub(r"^(?= *[\[*])", "{}", text)  # at the start of a row, [ or * would belong to the \\ before it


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
