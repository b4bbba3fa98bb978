"""Choosing results and drawing them: the work behind `bbp figure`. Never imports torch."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.core.estimates import Estimate
from bbp.core.files import write_atomically
from bbp.core.interventions import BYPASS
from bbp.core.metrics import METRICS
from bbp.core.profiles import Unsupported
from bbp.jobs.statistics import Analyst, Result
from bbp.report.figures import PLOTS
from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page, pages
from bbp.report.labels import listed
from bbp.store.exchange.opening import is_database, refuse_database

log = logging.getLogger(__name__)


class FigureMaker:
    """Draws an analyst's results, for some runs and domains or for all."""

    def __init__(
        self, analyst: Analyst, only_metric: str | None = None, runs: Sequence[str] = (), domains: Sequence[str] = ()
    ) -> None:
        self.analyst, self._only_metric, self._runs, self._domains = analyst, only_metric, runs, domains
        self.left_out: dict[str, list[str]] = defaultdict(list)  # what and why, and from which figures
        for kind, wanted in (("run", runs), ("domain", domains)):
            known = self._known(kind) if wanted else []
            if unknown := [name for name in wanted if name not in known]:
                raise BbpError(f"No {kind} {unknown[0]!r}. Choose from: {', '.join(known) or 'none is measured'}.")

    def _known(self, kind: str) -> list[str]:
        found = (
            x for name, own in self.analyst.measured.items() for x in (*own.series, *self.result("prune", name).rows)
        )
        return list(dict.fromkeys(filter(None, (getattr(x, kind) for x in found))))

    def result(self, analysis: str, trajectory: str) -> Result:
        if analysis != "prune":
            return self.analyst.result(analysis, trajectory)
        if self.analyst.intervention != BYPASS:
            return Result(analysis, trajectory, str(self.analyst.intervention), [])
        return self.analyst.pruning(trajectory)

    def cases(self, name: str, trajectory: str, left_out: list[str]) -> list[FigureData]:
        plot, measured = PLOTS[name], self.analyst.measured[trajectory]
        result = self.result(plot.analysis, trajectory)
        groups: dict[tuple[str | None, ...], list[Estimate]] = defaultdict(list)
        for row in filter(self._is_chosen, result.rows):
            if name != "replicates" or self._only_metric in (None, row.metric):
                groups[tuple(getattr(row, x) if x in plot.by else None for x in ("run", "domain"))].append(row)
        if not result.is_supported:
            left_out.append(f"{trajectory}: {result.reason}")
            return []
        if not groups and self._runs and all(row.run is None for row in result.rows):
            left_out.append(f"{trajectory}: it covers all runs together, so leave out --run")
        metric = self.analyst.metric
        fields = measured.fields(metric) or measured.fields(METRICS[0])
        cases = []
        for (run, domain), rows in groups.items():
            case = FigureData(
                trajectory, measured.trajectory.note, run, domain, metric, measured.intervention, rows, fields
            )
            if (own := Result(plot.analysis, trajectory, result.intervention, rows)).is_supported:
                cases.append(case)
            else:
                left_out.append(f"{case.title}: {own.reason}")
        return cases

    def _is_chosen(self, row: Estimate) -> bool:
        in_domain = not self._domains or row.domain in (None, *self._domains)
        return in_domain and (not self._runs or row.run in self._runs)

    def pages(self, name: str, trajectory: str | None = None) -> Iterator[Page]:
        """Raises `Unsupported` if there is none."""
        left_out: list[str] = []
        names = [trajectory] if trajectory else self.analyst.measured
        cases = [case for own in names for case in self.cases(name, own, left_out)]
        is_drawn = False
        for page in pages(name, cases, left_out):
            is_drawn = True
            yield page
        # A pruning has no profiles and the others no pruning, which is no news.
        news = [x for x in left_out if name != "prune" and "nothing is measured" not in x]
        if not is_drawn:
            raise Unsupported(_grouped(news or left_out) or "nothing is measured for that selection")
        if news:
            self.left_out[_grouped(news)].append(name)

    def write(self, name: str, folder: Path, kind: str) -> Iterator[Path]:
        metric, intervention = self.analyst.metric, str(self.analyst.intervention)
        is_other_metric = metric != METRICS[0] or (name == "replicates" and self._only_metric is not None)
        parts = (
            name,
            metric * (PLOTS[name].takes_metric and is_other_metric),
            intervention * (intervention != "bypass"),
        )
        stem = "-".join(filter(None, parts)).replace(":", "").replace("+", "-")
        paths = (folder / f"{stem}{f'-page{number}' * (number > 1)}.{kind}" for number in count(1))
        try:
            for page, path in zip(self.pages(name), paths, strict=False):
                write_output(path, page.encode(kind))
                yield path
        except Unsupported:
            if (old := next(paths)).exists():
                log.warning(f"{old} is from an earlier drawing, and does not show the current results.")
            raise
        for stale in takewhile(Path.is_file, paths):  # an earlier, longer figure's pages would pass for this one's
            if not is_database(stale):
                stale.unlink()


def _grouped(reasons: Sequence[str]) -> str:
    """Each is "place: reason"; places with the same reason are said together, and only the first few."""
    places = defaultdict(list)
    for text in reasons:
        place, _, reason = text.partition(": ")
        places[reason].append(place)
    return ". ".join(f"{listed(own)}: {reason}" for reason, own in places.items())


def write_output(path: Path, content: bytes) -> None:
    refuse_database(path)
    write_atomically(path, content)
