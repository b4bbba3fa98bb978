"""Choosing results and drawing them: the work behind `bbp figure`. Never imports torch."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from pathlib import Path

from bbp.analyses.declaration import Input
from bbp.analyses.figures.data import FigureData, typical
from bbp.analyses.figures.page import Layout, Page, describe_omissions, pages
from bbp.analyses.questions import PLOTS, PLOTTED
from bbp.analyses.runner import AnalysisRunner, require_metric_applies
from bbp.analyses.series import require_known
from bbp.core.errors import BbpError
from bbp.core.estimates import Estimate
from bbp.core.files import write_atomically
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS
from bbp.core.metrics import METRICS
from bbp.core.profiles import Unsupported
from bbp.store.database import is_database, refuse_database

log = logging.getLogger(__name__)

COLUMN_WIDTH = 3.25  # inches, in the usual two-column conference styles


def paper_layout(paper: bool, width: float | None) -> Layout:
    if width is not None and not 3 <= width <= 20:
        raise BbpError("--width is in inches, from 3 to 20.")
    return Layout(is_bare=paper, width=width or (COLUMN_WIDTH if paper else None))


class FigureMaker:
    """Draws a runner's results, for some runs and domains or for all."""

    def __init__(
        self,
        runner: AnalysisRunner,
        runs: Sequence[str] = (),
        domains: Sequence[str] = (),
        *,
        layout: Layout | None = None,
        is_typical: bool = False,
    ) -> None:
        self.runner = runner
        self._runs = runs
        self._domains = domains
        self._layout = layout or Layout()
        self._is_typical = is_typical
        stored: list[object] = [x for reader in runner.readers.values() for x in reader.profiles]
        stored += [row for trajectory in runner.readers for row in runner.result("prune", trajectory).rows]
        require_known(stored, "run", runs)

    def combinations(
        self, name: str, trajectory: str, omissions: dict[str, str], metric: str | None
    ) -> list[FigureData]:
        """Gather a figure's data for each run and text, and add to `omissions` those that have none, with the reason.

        With `metric`, a figure with a panel for every metric keeps only that one.
        """
        plot = PLOTS[name]
        reader = self.runner.readers[trajectory]
        read = partial(reader.series, screened=PLOTTED[name].takes is not Input.INTACT)
        series = read(self.runner.metric) or read(METRICS[0])  # first, in case the run is growing
        result = self.runner.result(PLOTTED[name].name, trajectory)
        if not result.is_supported:
            omissions[trajectory] = result.reason
            return []
        chosen = filter(self._is_chosen, result.in_metric(metric if plot.panel_per_metric else None).rows)
        groups = grouped(
            ((x.run if "run" in plot.by else None, x.domain if "domain" in plot.by else None), x) for x in chosen
        )
        if not groups and self._runs and all(row.run is None for row in result.rows):
            omissions[trajectory] = "it covers all runs together, so leave out --run"
        drawable = []
        # Unless the user has chosen them, only trajectories of one depth and on the same texts share their axes.
        kin = (
            ""
            if self.runner.selection.trajectories
            else f"{reader.trajectory.blocks} {sorted({x.domain for x in series})}"
        )
        whole = FigureData(
            trajectory, reader.trajectory.note, None, None, self.runner.metric, reader.intervention, [], series
        )
        for (run, domain), rows in groups.items():
            data = replace(whole, run=run, domain=domain, rows=rows, reader=reader, scale_group=kin)
            if (part := replace(result, rows=rows)).is_supported:
                drawable.append(data)
            else:
                omissions[data.title] = part.reason
        return drawable

    def _is_chosen(self, row: Estimate) -> bool:
        in_domain = not self._domains or row.domain in (None, *self._domains)
        return in_domain and (not self._runs or row.run in self._runs)

    def require_options_apply(self, name: str) -> None:
        """Refuse what would be ignored where only this one figure is drawn."""
        if name not in PLOTS:
            raise BbpError(f"Unknown figure {name!r}. Use one of {', '.join(PLOTS)}.")
        if not PLOTS[name].shows_responses:
            require_metric_applies(PLOTTED[name], self.runner.selection.metric)
        if self._is_typical and not PLOTS[name].has_typical and PLOTS[name].by:
            raise BbpError(f"The figure {name} has no mean over runs and texts. Leave out --typical.")

    def pages(self, name: str) -> Iterator[Page]:
        """Draw the pages of the named figure, or raise `Unsupported` if there is none."""
        plot = PLOTS[name]
        omissions: dict[str, str] = {}
        combinations = []
        for trajectory in self.runner.readers:
            each = self.combinations(name, trajectory, omissions, self.runner.selection.metric)
            is_averaged = self._is_typical and plot.has_typical and len(each) > 1
            combinations += [typical(each, plot.by)] if is_averaged else each
        page = None
        for page in pages(plot, combinations, omissions, self._layout):
            yield page
        # That a pruning has no profiles, and the other trajectories no pruning, is no news.
        empty = [trajectory for trajectory, reader in self.runner.readers.items() if not reader.profiles]
        news = {place: why for place, why in omissions.items() if PLOTTED[name].compute and place not in empty}
        if page is None:
            raise Unsupported(describe_omissions(news or omissions) or "nothing is measured for that selection")
        if news:
            log.info(f"The figure {name} leaves out {describe_omissions(news)}.")

    def _stem(self, name: str) -> str:
        parts = [name]
        metric = self.runner.selection.metric
        is_other_metric = metric != METRICS[0] or PLOTS[name].panel_per_metric
        has_metric = PLOTS[name].shows_responses or PLOTTED[name].takes_metric or PLOTTED[name].covers_every_metric
        if metric and is_other_metric and has_metric:
            parts.append(metric)
        if self.runner.intervention != BYPASS:
            parts.append(str(self.runner.intervention).replace(":", "").replace("+", "-"))
        return "-".join(parts)

    def write(self, name: str, folder: Path, kind: str) -> Iterator[Path]:
        """Write the named figure's pages as files of this kind, and yield their paths."""
        stem = self._stem(name)
        paths = (folder / (f"{stem}-page{number}.{kind}" if number > 1 else f"{stem}.{kind}") for number in count(1))
        try:
            for page, path in zip(self.pages(name), paths, strict=False):
                write_output(path, page.encode(kind, 300 if self._layout.is_bare else 200))
                yield path
        except Unsupported:
            for old in takewhile(Path.is_file, paths):  # it would pass for a figure of the current results
                renamed = old.replace(old.with_stem(f"{old.stem}-old"))
                log.info(f"{old} is from an earlier drawing, so it is now called {renamed.name}.")
            raise
        for stale in takewhile(Path.is_file, paths):  # an earlier, longer figure's pages would pass for this one's
            if not is_database(stale):
                stale.unlink()


def write_output(path: Path, content: bytes) -> None:
    """Write a figure or a report whole or not at all, and never over a database."""
    refuse_database(path)
    write_atomically(path, content)
