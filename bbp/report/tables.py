"""Result rows laid out as a table for people: a statistic a line, a domain a column."""

from collections.abc import Sequence
from dataclasses import dataclass

from bbp.core.estimates import Estimate

# Statistics with a row for every block, checkpoint or run.
DETAILS = {
    *("affine_residual", "checkpoint_split_half_rho", "lag_rho", "rho", "rho_to_last", "change", "response"),
    *("picked", "checkpoint_proxy_rho", "run_change", "run_rho", "run_response", "leave_one_out_change"),
    *("leave_one_out_log_odds", "natural_level", "matched_level", "size"),
}
QUALIFIERS = ("checkpoint", "versus", "part", "block", "lag", "scale", "stratum", "dropped")


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    left: int  # columns of labels
    footnotes: list[str]


def is_verdict(name: str) -> bool:
    return name.startswith("meets_") or name in ("adequate", "targeted_compensation")


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value + 0.0:.4g}"


def format_estimate(row: Estimate) -> str:
    if row.estimate is None:
        return "undefined"
    if is_verdict(row.name):
        return "yes" if row.estimate else "no"
    spread = "" if row.low is None or row.high is None else f" [{format_number(row.low)}, {format_number(row.high)}]"
    return format_number(row.estimate) + spread


def _is_detail(row: Estimate) -> bool:
    by_cell = row.name in ("specificity_before_norm", "norm_effect") and (row.block is not None or not row.checkpoint)
    return row.name in DETAILS or by_cell


def _label(row: Estimate) -> str:
    qualifiers = ((name, getattr(row, name)) for name in QUALIFIERS)
    words = [x if name in ("checkpoint", "part") else f"{name} {x}" for name, x in qualifiers if x is not None]
    return f"{row.name} ({', '.join(words)})" if words else row.name


def tabulate(rows: Sequence[Estimate], *, details: bool = False) -> Table:
    shown = [row for row in rows if row.name != "left_out" and (details or not _is_detail(row))]
    labels = [name for name in ("run", "metric") if len({getattr(row, name) for row in shown}) > 1]
    domains = list(dict.fromkeys(row.domain for row in shown))
    lines: dict[tuple[str, ...], dict[str | None, str]] = {}
    for row in shown:
        line = (*(getattr(row, name) or "" for name in labels), _label(row))
        lines.setdefault(line, {})[row.domain] = format_estimate(row)
    # A line that only a later domain has stays with its statistic.
    groups = list(dict.fromkeys((*line[:-1], line[-1].split(" (")[0]) for line in lines))
    order = sorted(lines, key=lambda line: groups.index((*line[:-1], line[-1].split(" (")[0])))
    body = [[*line, *(lines[line].get(domain, "") for domain in domains)] for line in order]
    header = [*labels, "statistic", *(domain or "estimate" for domain in domains)]
    return Table(header, body, len(labels) + 1, _footnotes(rows, shown))


def _footnotes(rows: Sequence[Estimate], shown: Sequence[Estimate]) -> list[str]:
    every_name, every_place = {row.name for row in shown}, {_place(row) for row in shown}
    remarks: dict[str, list[Estimate]] = {}
    for row in shown:
        note = f"undefined, because {row.note}" if row.estimate is None else row.note
        for remark in filter(None, (row.method, note)):
            remarks.setdefault(remark, []).append(row)
    footnotes = []
    for remark, own in remarks.items():
        names, places = dict.fromkeys(row.name for row in own), dict.fromkeys(map(_place, own))
        subject = "All" if names.keys() == every_name and len(names) > 1 else ", ".join(names)
        where = "" if places.keys() == every_place else f" ({'; '.join(places)})"
        footnotes.append(f"{subject}{where}: {remark}.")
    left_out = (f"Left out ({_place(row)}): {row.note}." for row in rows if row.name == "left_out")
    return [*footnotes, *dict.fromkeys(left_out)]


def _place(row: Estimate) -> str:
    return ", ".join(filter(None, (row.run and f"run {row.run}", row.domain))) or "all"
