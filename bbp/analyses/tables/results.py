"""Result rows laid out as a table for people: a statistic a line, a domain a column."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from bbp.analyses.declaration import Analysis, Label, Unit
from bbp.analyses.phrases import QUANTITIES, has_few_runs, listed
from bbp.analyses.tables.formats import Table
from bbp.core.estimates import LEFT_OUT, Estimate, Rows
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS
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
PLAIN = Label("")


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.4g}"


def format_value(value: float, unit: Unit, metric: str | None) -> str:
    """Write a value in its unit. Shares are in per cent, and their differences in percentage points."""
    in_shares = metric is not None and DEFINITIONS[metric].is_share
    if unit is Unit.SHARE or (unit is Unit.METRIC and in_shares):
        return f"{value:z.1%}" if value == 0 or abs(value) >= 0.001 else f"{100 * value:.2g}%"
    if unit is Unit.CORRELATION:
        return f"{value:z.3f}"
    return f"{100 * value:+z.2f}" if unit is Unit.CHANGE and in_shares else format_number(value)


def format_estimate(row: Estimate, unit: Unit = Unit.PLAIN, *, few_runs: bool = False) -> str:
    if unit is Unit.VERDICT_OVER_RUNS and few_runs:
        return "too few runs to say"
    if row.estimate is None:
        return "undefined"
    if unit in (Unit.VERDICT, Unit.VERDICT_OVER_RUNS):
        return "yes" if row.estimate else "no"
    text = format_value(row.estimate, unit, row.metric)
    if row.low is None or row.high is None:
        return text
    return f"{text} [{format_value(row.low, unit, row.metric)}, {format_value(row.high, unit, row.metric)}]"


def result_table(analysis: Analysis, rows: Rows, title: str = "", *, details: bool = False) -> Table:
    """Lay out an analysis's rows. A line that is undefined throughout is only named, in a footnote."""
    labels = analysis.labels
    labels = {name: labels.get(name) or Label(name) for name in dict.fromkeys(row.name for row in rows)}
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
            if any(row.estimate is not None for row in by_domain.values()):
                cells = {
                    x: format_estimate(row, labels[name].unit, few_runs=few_runs[x]) for x, row in by_domain.items()
                }
                body.append([*places, line, *(cells.get(domain, "") for domain in domains)])
    header = [*map(str.capitalize, varied), "Statistic", *(domain or "Value" for domain in domains)]
    footnotes = [*_units(shown, labels), *_remarks(shown, labels), *_left_out(rows)]
    return Table(header, body, len(varied) + 1, footnotes, title)


def result_title(analysis: Analysis, rows: Rows, trajectory: str | None, intervention: str) -> str:
    """Write a table's title from the question, and from what all the rows have in common."""
    shared = [trajectory or "all trajectories"]
    runs = {row.run for row in rows}
    metrics = {row.metric for row in rows if row.name != LEFT_OUT}
    if len(runs) == 1 and (run := runs.pop()):
        shared.append(f"run {run}")
    if len(metrics) == 1 and (metric := metrics.pop()):
        shared.append(QUANTITIES[metric].name)
    if intervention != str(BYPASS):
        shared.append(intervention)
    return f"{analysis.question} ({analysis.name}: {', '.join(shared)})"


def _is_detail(row: Estimate, label: Label) -> bool:
    return label.is_detail(row) if callable(label.is_detail) else label.is_detail


def _line(row: Estimate, label: Label) -> str:
    if row.part and label.part == PLAIN.part:  # one of bbp's own names, such as final_norm
        row = replace(row, part=QUANTITIES[row.part].name if row.part in QUANTITIES else row.part.replace("_", " "))
    forms = {**QUALIFIERS, "part": label.part}
    words = [form.format(value) for name, form in forms.items() if (value := getattr(row, name)) is not None]
    return f"{label.text} ({', '.join(words)})" if words else label.text


def _units(shown: Rows, labels: dict[str, Label]) -> list[str]:
    phrases: dict[str, None] = {}
    for metric, unit in dict.fromkeys((x.metric, labels[x.name].unit) for x in shown if x.estimate is not None):
        if metric and unit in (Unit.METRIC, Unit.CHANGE):
            quantity = QUANTITIES[metric]
            if not quantity.is_share:
                phrases[f"{quantity.name} in {quantity.unit}"] = None
            elif unit is Unit.CHANGE:
                phrases[f"differences in {quantity.name} in percentage points"] = None
    return [f"Units: {'; '.join(phrases)}."] if phrases else []


def _remarks(shown: Rows, labels: dict[str, Label]) -> list[str]:
    every_name = {row.name for row in shown}
    every_place = {_place(row) for row in shown}
    with_intervals = {row.name for row in shown if row.low is not None}
    remarks: dict[str, list[Estimate]] = defaultdict(list)
    for row in shown:
        note = f"undefined, because {row.note}" if row.estimate is None else row.note
        for remark in filter(None, (row.method, note)):
            remarks[remark].append(row)
    footnotes = []
    for remark, rows in remarks.items():
        names = dict.fromkeys(row.name for row in rows)
        places = dict.fromkeys(map(_place, rows))
        where = "" if places.keys() == every_place else f" ({'; '.join(places)})"
        if names.keys() == with_intervals and all(row.low is not None and row.method == remark for row in rows):
            footnotes.append(f"Brackets{where}: {remark}.")
        elif names.keys() == every_name and len(names) > 1:
            footnotes.append(f"All{where}: {remark}.")
        else:
            footnotes.append(f"{listed((f'“{labels[name].text}”' for name in names), 3)}{where}: {remark}.")
    return footnotes


def _left_out(rows: Sequence[Estimate]) -> list[str]:
    places = grouped((row.note, _place(row)) for row in rows if row.name == LEFT_OUT)
    return [f"Left out ({'; '.join(dict.fromkeys(names))}): {note}." for note, names in places.items()]


def _place(row: Estimate) -> str:
    return ", ".join(filter(None, (row.run and f"run {row.run}", row.domain))) or "all"
