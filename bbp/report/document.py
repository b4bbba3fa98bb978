"""The report as HTML. Every piece of text is escaped here, and nothing is fetched from elsewhere."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from importlib import resources

from bbp import __version__
from bbp.report import experiments, findings
from bbp.report.tables import Table

TOPICS = {
    "Measured": findings.scope,
    "Most and least": findings.extremes,
    "Order": findings.order,
    "Change": findings.change,
    "Where": findings.location,
    "Size or sensitivity": experiments.mechanism,
    "Direction": experiments.directions,
    "Pruning": experiments.pruning,
    "How sure": findings.certainty,
}
MOST_WARNINGS = 8
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


@dataclass(frozen=True)
class Picture:
    title: str
    png: bytes
    inches: float  # wide
    caption: str


@dataclass(frozen=True)
class Section:
    """One trajectory."""

    name: str
    note: str | None
    evidence: findings.Evidence
    pictures: Sequence[Picture]
    not_drawn: Sequence[str]
    tables: dict[str, Table]


def _element(tag: str, text: str, kind: str = "") -> str:
    return f"<{tag}{f' class={kind}' * bool(kind)}>{escape(text)}</{tag}>"


def _items(texts: Iterable[str]) -> str:
    return f"<ul>{''.join(_element('li', text) for text in texts)}</ul>"


def _folded(title: str, content: str) -> str:
    return f"<details>{_element('summary', title)}{content}</details>"


def _table(title: str, table: Table) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(_element(tag, x, "n" * (i >= table.left)) for i, x in enumerate(cells)) + "</tr>\n"

    body = line("th", table.header) + "".join(line("td", row) for row in table.rows)
    notes = "".join(_element("p", text, "small") for text in table.footnotes)
    return _folded(title, f"<div class=wide><table>{body}</table></div>{notes}")


def _warnings(warnings: Sequence[str]) -> str:
    if not warnings:
        return ""
    rest = warnings[MOST_WARNINGS:]
    more = _folded(f"{len(rest)} more", _items(rest)) if rest else ""
    return f"<aside role=alert><h2>Read this first</h2>{_items(warnings[:MOST_WARNINGS])}{more}</aside>"


def _findings(section: Section) -> str:
    texts = {topic: " ".join(filter(None, say(section.evidence))) for topic, say in TOPICS.items()}
    entries = "\n".join(_element("dt", topic) + _element("dd", text) for topic, text in texts.items() if text)
    note = _element("p", section.note, "note") if section.note else ""
    body = f"<dl>{entries}</dl>" if entries else "<p>Nothing is measured in full for this selection.</p>"
    return _element("h3", section.name) + note + body


def _figures(section: Section) -> str:
    figures = (
        f'<figure><img alt="{escape(x.title)}" width={round(120 * x.inches)}'
        f' src="data:image/png;base64,{b64encode(x.png).decode()}">'
        f"{_element('figcaption', x.caption, 'small') * bool(x.caption)}</figure>"
        for x in section.pictures
    )
    return "\n".join([_element("h3", section.name), *figures, *(_element("p", x, "small") for x in section.not_drawn)])


def document(
    source: str, warnings: Sequence[str], sections: Sequence[Section], summary: Table | None, origin: dict[str, Table]
) -> str:
    tables = [_element("p", "Values are as in the results view: disagreement and shares run from 0 to 1.", "small")]
    tables += [_table("All trajectories: summary", summary)] if summary else []
    for section in (x for x in sections if x.tables):
        tables += [_element("h3", section.name), *(_table(*item) for item in section.tables.items())]
    parts = {
        "Findings": map(_findings, sections),
        "Figures": map(_figures, sections),
        "Tables": tables,
        "Provenance": (_table(*item) for item in origin.items()),
    }
    style = resources.files("bbp.report").joinpath("report.css").read_text(encoding="utf-8")
    lines = [
        "<!doctype html><html lang=en><head><meta charset=utf-8>",
        '<meta name=viewport content="width=device-width, initial-scale=1">',
        f'<meta http-equiv=Content-Security-Policy content="{POLICY}">',
        f"{_element('title', f'Block bypass: {source}')}<style>{style}</style></head><body>",
        "<h1>Block-bypass report</h1>",
        _element("p", f"From {source}, by bbp {__version__}. Blocks are numbered from 0.", "small"),
        f"<nav>{' '.join(f'<a href=#{name.lower()}>{name}</a>' for name in parts)}</nav>",
        _warnings(warnings),
    ]
    for name, content in parts.items():
        lines += [f"<section id={name.lower()}><h2>{name}</h2>", *content, "</section>"]
    lines.append("<p class=small>The method follows Tao, Cheng and Xie, arXiv:2610.01165.</p></body></html>\n")
    return "\n".join(lines)
