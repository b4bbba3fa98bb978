"""The report as HTML. Every piece of text is escaped here, and nothing is fetched from elsewhere."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from importlib import resources

from bbp import __version__
from bbp.analyses.answers import Answer
from bbp.analyses.questions import IN_READING_ORDER
from bbp.core.estimates import FEW_RUNS
from bbp.report.declaration import Analysis
from bbp.report.phrases import listed
from bbp.report.table_formats import Table

MOST_WARNINGS, MOST_OPEN = 4, 3  # warnings and trajectories that show before anything is unfolded
PIXELS_PER_INCH = 128
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


@dataclass(frozen=True)
class Picture:
    pngs: Sequence[bytes]  # its panels, which flow to the page's width
    inches: float  # the width of each
    description: str  # for a reader who cannot see it
    legend: Sequence[str]  # what its bands and bars mean
    remarks: Sequence[str]


@dataclass(frozen=True)
class Finding:
    """One trajectory's answer to one question."""

    answer: Answer
    picture: Picture | None = None
    each_run: Picture | None = None
    tables: Sequence[Table] = ()


@dataclass(frozen=True)
class Subject:
    """One trajectory under one intervention."""

    name: str
    scope: str
    note: str | None
    findings: Mapping[str, Finding]  # by analysis
    unanswered: Sequence[str] = ()  # questions, with the reasons


def document(
    source: str,
    introduction: Sequence[str],
    warnings: Sequence[str],
    subjects: Sequence[Subject],
    origin: Sequence[Table],
) -> str:
    asked = [x for x in IN_READING_ORDER if any(x.name in subject.findings for subject in subjects)]
    style = resources.files("bbp.report").joinpath("report.css").read_text(encoding="utf-8")
    links = "".join(f"<li><a href=#{x.name}>{escape(x.question)}</a></li>" for x in asked)
    terms = _items(f"{term}: {meaning}" for term, meaning in TERMS.items())
    unanswered = "".join(_element("h3", x.name) + _items(x.unanswered) for x in subjects if x.unanswered)
    lines = [
        "<!doctype html><html lang=en><head><meta charset=utf-8>",
        '<meta name=viewport content="width=device-width, initial-scale=1">',
        f'<meta http-equiv=Content-Security-Policy content="{POLICY}">',
        f"{_element('title', f'Block bypass: {source}')}<style>{style}</style></head><body>",
        "<header><h1>How much does each block matter?</h1>",
        *(_element("p", text) for text in introduction),
        _folded("What the words mean: run, window, profile and others", terms),
        _warnings(warnings),
        *_overviews([subject for subject in subjects if subject.scope]),
        f"</header><nav>{_folded('All the questions', f'<ol>{links}</ol>')}</nav>",
        *(_section(analysis, subjects) for analysis in asked),
        "<section id=provenance><h2>Where the numbers come from</h2>",
        _folded("Questions that these measurements cannot answer", unanswered) if unanswered else "",
        *(_folded(table.title, _table(table)) for table in origin),
        _element("p", f"Made from {source} by bbp {__version__}. Blocks are numbered from 0.", "small"),
        "<p class=small>The method follows Tao, Cheng and Xie, arXiv:2610.01165.</p></section></body></html>\n",
    ]
    return "\n".join(filter(None, lines))


def _overviews(subjects: Sequence[Subject]) -> Iterator[str]:
    """The first screen: the main figure beside the main answers."""
    found: list[str] = []
    for subject in subjects:
        main = [x for x in subject.findings.values() if x.answer.analysis.main_place]
        entries = "\n".join(
            f"<dt><a href=#{x.analysis.name}>{escape(x.analysis.question)}</a></dt>{_element('dd', x.verdict)}"
            for x in (finding.answer for finding in main)
        )
        heading = _element("h2", subject.name) + _element(
            "p", f"{subject.scope}. {subject.note or ''}".strip(), "small"
        )
        figure = ""
        if main and (picture := main[0].picture):
            reading = [] if found else [main[0].answer.analysis.figures[0].reading]
            caption = _element("figcaption", " ".join([*reading, *picture.legend]), "small")
            figure = f"<figure>{_images(picture, 1)}{caption}</figure>"
        found.append(f"<article>{heading}<div class=overview>{figure}<dl>{entries}</dl></div></article>")
    yield from found[:MOST_OPEN]
    if rest := found[MOST_OPEN:]:
        yield _folded(f"The same for {len(rest)} more", "\n".join(rest))


def _section(analysis: Analysis, subjects: Sequence[Subject]) -> str:
    findings = {x.name: x.findings[analysis.name] for x in subjects if analysis.name in x.findings}
    is_named = sum(bool(subject.scope) for subject in subjects) > 1 and not analysis.spans_trajectories
    owners = defaultdict(list)
    for name, finding in findings.items():
        for caveat in finding.answer.caveats:
            owners[caveat].append(name)
    said: set[str] = set()
    cards, panels, tables = [], "", ""
    for name, finding in findings.items():
        heading, answer = _element("h3", name) if is_named else "", finding.answer
        text = _element("p", answer.verdict, "answer")
        if answer.details:
            text += _element("p", " ".join(answer.details))
        text += "".join(_element("p", caveat, "caveat") for caveat in answer.caveats if len(owners[caveat]) == 1)
        figure = ""
        if picture := finding.picture:
            legend = [line for line in picture.legend if line not in said]
            said.update(legend)
            caption = _element("figcaption", " ".join(legend), "small") if legend else ""
            figure = f"<figure>{_images(picture)}{caption}</figure>"
        cards.append(f"<div class=card>{heading}{text}{figure}</div>")
        if each := finding.each_run:
            notes = _element("p", " ".join([*each.legend, *each.remarks]), "small")
            panels += f"{heading}<div class=wide>{_images(each)}</div>{notes}"
        if finding.tables:
            tables += heading + "".join(map(_table, finding.tables))
    pictures = [finding.picture for finding in findings.values() if finding.picture]
    has_room = all(len(picture.pngs) == 1 for picture in pictures)
    parts = [_element("h2", analysis.question), f"<div class={'cards' if has_room else 'stack'}>", *cards, "</div>"]
    parts += [_element("p", f"{listed(own)}: {text}", "caveat") for text, own in owners.items() if len(own) > 1]
    if pictures:
        parts.append(f"<p class=reading><b>How to read the figure.</b> {escape(analysis.figures[0].reading)}</p>")
    commands = [f"bbp stats {analysis.name}"] if analysis.compute else []
    commands += [f"bbp figure {plot.name}" for plot in analysis.figures]
    method = _element("p", analysis.method) + "".join(_element("p", text, "small") for text in _remarks(findings))
    method += f"<p>For more, run {' or '.join(_element('code', command) for command in commands)}.</p>"
    folds = {"Each run and text": panels, "The numbers": tables, "The method": method}
    parts += [_folded(title, content) for title, content in folds.items() if content]
    return "\n".join([f"<section id={analysis.name}>", *parts, "</section>"])


def _remarks(findings: Mapping[str, Finding]) -> list[str]:
    """One that holds for only some of the figures names their trajectories."""
    pictures = {name: finding.picture for name, finding in findings.items() if finding.picture}
    owners = defaultdict(list)
    for name, picture in pictures.items():
        for remark in dict.fromkeys(picture.remarks):
            owners[remark].append(name)
    return [text if len(own) == len(pictures) else f"{listed(own)}: {text}" for text, own in owners.items()]


def _element(tag: str, text: str, kind: str = "") -> str:
    return f"<{tag} class={kind}>{escape(text)}</{tag}>" if kind else f"<{tag}>{escape(text)}</{tag}>"


def _items(texts: Iterable[str]) -> str:
    return f"<ul>{''.join(_element('li', text) for text in texts)}</ul>"


def _folded(title: str, content: str) -> str:
    return f"<details>{_element('summary', title)}{content}</details>"


def _images(picture: Picture, most: int | None = None) -> str:
    images, count = [], len(picture.pngs)
    for number, png in enumerate(picture.pngs[:most], 1):
        description = f"Panel {number} of {count}. {picture.description}" if count > 1 else picture.description
        images.append(
            f'<img alt="{escape(description)}" width={round(PIXELS_PER_INCH * picture.inches)}'
            f' src="data:image/png;base64,{b64encode(png).decode()}">'
        )
    return f"<div class=panels>{''.join(images)}</div>"


def _table(table: Table) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(_element(tag, x, '' if i < table.left else 'n') for i, x in enumerate(cells))}</tr>\n"

    body = line("th", table.header) + "".join(line("td", row) for row in table.rows)
    notes = "".join(_element("p", text, "small") for text in table.footnotes)
    return f"<div class=wide><table>{body}</table></div>{notes}" if table.rows else notes


def _warnings(warnings: Sequence[str]) -> str:
    if not warnings:
        return ""
    rest = warnings[MOST_WARNINGS:]
    more = _folded(f"{len(rest)} more", _items(rest)) if rest else ""
    return f"<aside role=alert><h2>Read this first</h2>{_items(warnings[:MOST_WARNINGS])}{more}</aside>"


TERMS = {
    "Trajectory, run": "A trajectory is one model's checkpoints in training order. It may have several runs, which are"
    " trainings with different seeds.",
    "Text, window": "A text, also called a domain, is what the model is tested on. The model reads short passages of"
    " it, called windows, and predicts the next token at each position.",
    "Window counts": "The results for each single window, from which a run's intervals are drawn. Imported"
    " measurements may have only their total.",
    "Profile, order": "A profile is every block's response at one checkpoint. The order, or ranking, sorts the blocks"
    " by it. The mean profile is the average over runs.",
    "Change": "A block's response at the last checkpoint minus that at the first. “Early” and “final” mean the two"
    " checkpoints that are compared.",
    "Update": "What a block adds to the residual stream. Its relative size (missing-update size, r_nat) is its root"
    " mean square (RMS) over that of the stream after the block.",
    "Perturbation": "A change that bbp makes to the stream after a block. Except in the controls, it removes part or"
    " all of the block's update, so that the size is the same at both checkpoints.",
    "Other metrics": "The KL and Jensen-Shannon (JS) divergences say how far the predicted distribution moves. The NLL"
    " increase is the rise in the loss, and the margin loss is how much of its lead the top token loses.",
    "Rises, falls, tentative": "An answer says “rises by” or “falls by” only if the 95% interval excludes zero. It"
    f" adds “probably” or “tentative” if that interval rests on fewer than {FEW_RUNS} runs.",
}
