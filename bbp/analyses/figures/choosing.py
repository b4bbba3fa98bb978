"""Choosing results and drawing them: the work behind `bbp figure`. Never imports torch."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count, takewhile
from pathlib import Path

from bbp.analyses.declaration import Input
from bbp.analyses.figures.data import FigureData, typical
from bbp.analyses.figures.page import Layout, Omission, Page, pages
from bbp.analyses.phrases import listed
from bbp.analyses.questions import ANALYSES, PLOTS, PLOTTED
from bbp.analyses.runner import AnalysisRunner, Result, require_metric_applies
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
        self.runner, self._runs, self._domains = runner, runs, domains
        self._layout, self._is_typical = layout or Layout(), is_typical
        self.left_out: dict[str, list[str]] = defaultdict(list)  # what and why, and from which figures
        for kind, wanted in (("run", runs), ("domain", domains)):
            known = self._known(kind) if wanted else []
            if unknown := [name for name in wanted if name not in known]:
                raise BbpError(f"No {kind} {unknown[0]!r}. Choose from: {', '.join(known) or 'none is measured'}.")

    def _known(self, kind: str) -> list[str]:
        names = []
        for trajectory, reader in self.runner.readers.items():
            stored = [self.runner.result(x.name, trajectory) for x in ANALYSES.values() if not x.compute]
            names += [getattr(x, kind) for x in (*reader.profiles, *(row for result in stored for row in result.rows))]
        return list(dict.fromkeys(filter(None, names)))

    def combinations(
        self, name: str, trajectory: str, omissions: list[Omission], metric: str | None
    ) -> list[FigureData]:
        """Gather a figure's data for each run and text.

        With `metric`, a figure with a panel for every metric keeps only that one.
        """
        plot, reader = PLOTS[name], self.runner.readers[trajectory]
        read = partial(reader.series, screened=PLOTTED[name].takes is not Input.INTACT)
        series = read(self.runner.metric) or read(METRICS[0])  # first, in case the run is growing
        result = self.runner.result(PLOTTED[name].name, trajectory)
        if not result.is_supported:
            omissions.append(Omission(trajectory, result.reason))
            return []
        chosen = filter(self._is_chosen, result.in_metric(metric if plot.panel_per_metric else None).rows)
        groups = grouped(
            ((x.run if "run" in plot.by else None, x.domain if "domain" in plot.by else None), x) for x in chosen
        )
        if not groups and self._runs and all(row.run is None for row in result.rows):
            omissions.append(Omission(trajectory, "it covers all runs together, so leave out --run"))
        drawable, note = [], reader.trajectory.note
        for (run, domain), rows in groups.items():
            data = FigureData(trajectory, note, run, domain, self.runner.metric, reader.intervention, rows, series)
            if (part := Result(result.analysis, trajectory, result.intervention, rows)).is_supported:
                drawable.append(data)
            else:
                omissions.append(Omission(data.title, part.reason))
        return drawable

    def _is_chosen(self, row: Estimate) -> bool:
        in_domain = not self._domains or row.domain in (None, *self._domains)
        return in_domain and (not self._runs or row.run in self._runs)

    def require_options_apply(self, name: str) -> None:
        """Refuse what would be ignored where only this one figure is drawn."""
        if name not in PLOTS:
            raise BbpError(f"Unknown figure {name!r}. Use one of {', '.join(PLOTS)}.")
        require_metric_applies(PLOTTED[name], self.runner.selection.metric)
        if self._is_typical and not PLOTS[name].has_typical:
            raise BbpError(f"The figure {name} has no mean over runs and texts. Leave out --typical.")

    def pages(self, name: str) -> Iterator[Page]:
        """Draw the pages of the named figure, or raise `Unsupported` if there is none."""
        plot, omissions, combinations = PLOTS[name], list[Omission](), []
        for trajectory in self.runner.readers:
            each = self.combinations(name, trajectory, omissions, self.runner.selection.metric)
            combinations += (
                [typical(each, plot.by)] if self._is_typical and plot.has_typical and len(each) > 1 else each
            )
        is_drawn = False
        for page in pages(plot, combinations, omissions, self._layout):
            is_drawn = True
            yield page
        # That a pruning has no profiles, and the other trajectories no pruning, is no news.
        news = [x for x in omissions if PLOTTED[name].compute and not self._has_no_profiles(x.place)]
        if not is_drawn:
            raise Unsupported(_describe_omissions(news or omissions) or "nothing is measured for that selection")
        if news:
            self.left_out[_describe_omissions(news)].append(name)

    def _has_no_profiles(self, place: str) -> bool:
        return place in self.runner.readers and not self.runner.readers[place].profiles

    def _stem(self, name: str) -> str:
        parts, analysis, selection = [name], PLOTTED[name], self.runner.selection
        is_other_metric = selection.metric != METRICS[0] or PLOTS[name].panel_per_metric
        if selection.metric and is_other_metric and (analysis.takes_metric or analysis.covers_every_metric):
            parts.append(selection.metric)
        if selection.intervention != BYPASS:
            parts.append(str(selection.intervention).replace(":", "").replace("+", "-"))
        return "-".join(parts)

    def write(self, name: str, folder: Path, kind: str) -> Iterator[Path]:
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


def _describe_omissions(omissions: Sequence[Omission]) -> str:
    """Say what was left out and why. Places with the same reason are named together."""
    places = grouped((omission.reason, omission.place) for omission in omissions)
    return ". ".join(f"{listed(names)}: {reason}" for reason, names in places.items())


def write_output(path: Path, content: bytes) -> None:
    refuse_database(path)
    write_atomically(path, content)
