"""Result rows laid out as a table for people: a statistic a line, a domain a column."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from bbp.analyses.declaration import Analysis, Label, Unit
from bbp.analyses.phrases import QUANTITIES, decimals_for, defined, has_few_runs, listed
from bbp.analyses.tables.formats import Table
from bbp.core.estimates import LEFT_OUT, Estimate, Rows
from bbp.core.groups import grouped
from bbp.core.metrics import DEFINITIONS

QUALIFIERS = {
    "checkpoint": "{}",
    "versus": "against {}",
    "part": "{}",
    "block": "block {}",
    "lag": "{} apart",
    "scale": "scale {:g}",
    "stratum": "group {}",
    "dropped": "dropping {}",
}


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.4g}"


def format_value(value: float, unit: Unit, metric: str | None, interval: Sequence[float] = ()) -> str:
    """Write a value in its unit. Shares are in per cent, and their differences in percentage points.

    With an `interval`, it has the decimals that give half of that interval's width two digits.
    """
    in_shares = metric is not None and DEFINITIONS[metric].is_share
    suffix = "%" if unit is Unit.SHARE or (unit is Unit.METRIC and in_shares) else ""
    plus = "+" if unit is Unit.CHANGE and in_shares else ""
    factor = 100 if suffix or plus else 1
    if any(interval):
        reach = max((max(interval) - min(interval)) / 2, max(map(abs, interval)) / 100)  # or four digits of its ends
        return f"{factor * value:{plus}z,.{decimals_for(factor * reach, 2)}f}{suffix}"
    if suffix:
        return f"{value:z.1%}" if value == 0 or abs(value) >= 0.001 else f"{100 * value:.2g}%"
    if unit is Unit.CORRELATION:
        return f"{value:z.3f}"
    return f"{100 * value:+z.2f}" if plus else format_number(value)


def format_estimate(row: Estimate, unit: Unit = Unit.PLAIN, *, few_runs: bool = False) -> str:
    if unit is Unit.VERDICT_OVER_RUNS and few_runs:
        return "too few runs to say"
    if unit is Unit.OUTCOME:
        return (row.part or "undefined").replace("_", " ")
    if row.estimate is None:
        return "undefined"
    if unit in (Unit.VERDICT, Unit.VERDICT_OVER_RUNS):
        return "yes" if row.estimate else "no"
    if row.low is None or row.high is None:
        return format_value(row.estimate, unit, row.metric)
    interval = row.low, row.high
    return "{} [{}, {}]".format(*(format_value(x, unit, row.metric, interval) for x in (row.estimate, *interval)))


def table_by_place(title: str, rows: Rows, cell: Unit | Callable[[Estimate], str]) -> Table | None:
    """Lay out one statistic by run and text, to stand under an answer. With only one row, the answer gives it."""
    if len(rows) < 2:
        return None
    write = partial(format_estimate, unit=cell) if isinstance(cell, Unit) else cell
    places = [(x.domain or "", f"run {x.run}" if x.run else "all runs") for x in rows]
    cells = {frozenset(place): write(row) for place, row in zip(places, rows, strict=True)}
    across, down = sorted((list(dict.fromkeys(names)) for names in zip(*places, strict=True)), key=len)
    body = [[line, *(cells.get(frozenset((line, name)), "") for name in across)] for line in down]
    brackets = ", with 95% intervals" if any("[" in text for text in cells.values()) else ""
    return Table(["", *across], body, 1, title=f"{title}{brackets}:")


def result_table(analysis: Analysis, rows: Rows, title: str = "", *, details: bool = False) -> Table:
    """Lay out an analysis's rows. A line that is undefined throughout is only named, in a footnote."""
    labels = {name: analysis.labels.get(name) or Label(name) for name in dict.fromkeys(row.name for row in rows)}
    shown = [row for row in rows if row.name != LEFT_OUT and (details or not _is_detail(row, labels[row.name]))]
    varied = [name for name in ("run", "metric") if len({getattr(row, name) for row in shown}) > 1]
    domains = list(dict.fromkeys(row.domain for row in shown))
    few_runs = {domain: has_few_runs([row for row in rows if row.domain == domain]) for domain in domains}

    # By statistic first, so that a line which only a later domain has stays with its kind.
    lines: dict[tuple[str, ...], dict[str, dict[str | None, Estimate]]] = defaultdict(lambda: defaultdict(dict))
    for row in shown:
        place = {"run": row.run or "", "metric": QUANTITIES[row.metric].name if row.metric else ""}
        lines[*(place[name] for name in varied), row.name][_line(row, labels[row.name])][row.domain] = row
    body = []
    for (*places, name), of_statistic in lines.items():
        for line, by_domain in of_statistic.items():
            if labels[name].unit is Unit.OUTCOME or defined(list(by_domain.values())):
                cells = {
                    x: format_estimate(row, labels[name].unit, few_runs=few_runs[x]) for x, row in by_domain.items()
                }
                body.append([*places, line, *(cells.get(domain, "") for domain in domains)])
    header = [*map(str.capitalize, varied), "Statistic", *(domain or "Value" for domain in domains)]
    units = "; ".join(dict.fromkeys(_units(shown, labels)))
    footnotes = [*([f"Units: {units}."] if units else []), *_remarks(shown, labels), *_left_out(rows)]
    return Table(header, body, len(varied) + 1, footnotes, title)


def result_title(analysis: Analysis, rows: Rows, subject: str) -> str:
    """Write a table's title from the question, the trajectory, and any run and metric that all the rows share."""
    runs = {row.run and f"run {row.run}" for row in rows}
    metrics = {row.metric and QUANTITIES[row.metric].name for row in rows if row.name != LEFT_OUT}
    shared = [names.pop() for names in (runs, metrics) if len(names) == 1]
    return f"{analysis.question} ({analysis.name}: {', '.join([subject, *filter(None, shared)])})"


def _is_detail(row: Estimate, label: Label) -> bool:
    return label.is_detail(row) if callable(label.is_detail) else label.is_detail


def _line(row: Estimate, label: Label) -> str:
    if label.unit is Unit.OUTCOME:
        row = replace(row, part=None)
    elif row.part and label.part == Label.part:  # one of bbp's own names, such as final_norm
        row = replace(row, part=QUANTITIES[row.part].name if row.part in QUANTITIES else row.part.replace("_", " "))
    forms = {**QUALIFIERS, "part": label.part}
    words = [form.format(value) for name, form in forms.items() if (value := getattr(row, name)) is not None]
    return f"{label.text} ({', '.join(words)})" if words else label.text


def _units(shown: Rows, labels: dict[str, Label]) -> Iterator[str]:
    """Name the units that the cells do not show."""
    for metric, unit in dict.fromkeys((row.metric, labels[row.name].unit) for row in defined(shown)):
        if metric and (unit is Unit.CHANGE or (unit is Unit.METRIC and not QUANTITIES[metric].is_share)):
            quantity = QUANTITIES[metric].difference("differences in {}" if QUANTITIES[metric].is_share else "{}")
            yield f"{quantity.name} in {quantity.unit}"


def _remarks(shown: Rows, labels: dict[str, Label]) -> Iterator[str]:
    """Give each method and note once, with the statistics and the places that it applies to."""
    methods = [(row.method, row) for row in shown if row.method]
    notes = [
        (f"undefined, because {x.note}" if format_estimate(x, labels[x.name].unit) == "undefined" else x.note, x)
        for x in shown
        if x.note
    ]
    every_place = set(map(_place, shown))
    for remark, rows in grouped([*methods, *notes]).items():
        places = dict.fromkeys(map(_place, rows))
        where = "" if places.keys() == every_place else f" ({'; '.join(places)})"
        yield f"{listed((f'“{labels[row.name].text}”' for row in rows), 3)}{where}: {remark}."


def _left_out(rows: Sequence[Estimate]) -> list[str]:
    places = grouped((row.note, _place(row)) for row in rows if row.name == LEFT_OUT)
    return [f"Left out ({'; '.join(dict.fromkeys(names))}): {note}." for note, names in places.items()]


def _place(row: Estimate) -> str:
    return ", ".join(filter(None, (row.run and f"run {row.run}", row.domain))) or "all"
