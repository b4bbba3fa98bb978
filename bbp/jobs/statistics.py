"""Computing and storing statistics: the work behind `bbp stats`. Never imports torch."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bbp import __version__
from bbp.core.errors import BbpError
from bbp.core.estimates import Estimate
from bbp.core.interventions import BYPASS, Intervention
from bbp.core.metrics import METRICS, RESPONSES
from bbp.core.profiles import Unsupported
from bbp.jobs.analyses import ANALYSES, PAIRED, Group, Measured
from bbp.stats.options import Options
from bbp.stats.resampling import left_out
from bbp.stats.summary import SUMMARISED
from bbp.store import catalog, results
from bbp.store.database import Database
from bbp.store.results import AnalysisKey

log = logging.getLogger(__name__)

DEMO_NOTE = "DEMO"  # a trajectory whose note begins so stays out of a summary of real ones


@dataclass(frozen=True)
class Result:
    """One analysis of one trajectory, or with `trajectory` None of all. It is current."""

    analysis: str
    trajectory: str | None
    intervention: str
    rows: Sequence[Estimate]

    @property
    def is_supported(self) -> bool:
        return any(row.name != "left_out" for row in self.rows)

    @property
    def reason(self) -> str:
        """Why it is not supported."""
        reasons = dict.fromkeys(row.note or "" for row in self.rows)
        flag = "" if self.intervention == "bypass" else f" --intervention {self.intervention}"
        return "; ".join(reasons) or f"nothing is measured for {self.intervention} in this metric (bbp eval{flag})"

    def records(self) -> Iterator[dict[str, Any]]:
        head = {"analysis": self.analysis, "trajectory": self.trajectory}
        for row in self.rows:
            labels = {"run": row.run, "domain": row.domain, "metric": row.metric}
            values = dict(vars(row))
            last = {name: values.pop(name) for name in ("resampled", "resampled_count")}  # as in the view
            yield {**head, **labels, **values, "intervention": self.intervention, "stale": 0, **last}


class Analyst:
    """Gives current results: the stored ones where they still hold, else new ones, which it stores.

    With `options` None, each analysis keeps the options that it was last computed with.
    """

    def __init__(
        self,
        db: Database,
        trajectory: str | None,
        metric: str | None,
        intervention: Intervention,
        options: Options | None,
    ) -> None:
        if metric not in (None, *RESPONSES):
            raise BbpError(f"Unknown metric {metric!r}. Use one of {', '.join(RESPONSES)}.")
        self.db, self.intervention, self._options = db, intervention, options
        self.metric, self._only_metric, self._only_trajectory = metric or METRICS[0], metric, trajectory
        self.measured = {x.name: Measured(db, x, intervention) for x in catalog.require_trajectories(db, trajectory)}
        self._results: dict[tuple[str, str | None], Result] = {}
        self._used_options: dict[tuple[str, str | None], Options] = {}
        self._can_store = True

    def run(self, analysis: str | None) -> list[Result]:
        """One analysis or all, of every chosen trajectory."""
        if analysis not in (None, *ANALYSES):
            raise BbpError(f"Unknown analysis {analysis!r}. Use one of {', '.join(ANALYSES)}.")
        names = [analysis] if analysis else list(ANALYSES)
        if self._options and self._options.pair and analysis not in PAIRED:
            raise BbpError(f"--pair goes with {', '.join(PAIRED)}. The others use the first and last checkpoint.")
        for name, measured in self.measured.items():
            blocks = len(self.intervention.blocks(measured.trajectory.blocks))
            if self._options and (self._options.top or 0) > blocks > 0:
                raise BbpError(f"--top is more than the {blocks} blocks in a profile of {name}. Choose fewer.")
        found = [self.result(name, x) for x in self.measured for name in names if name != "summary"]
        if analysis == "summary" and self._only_trajectory:
            raise BbpError("The summary is over every trajectory. Leave out --trajectory.")
        if analysis == "summary" or (not analysis and not self._only_trajectory and self._combinations() > 1):
            found.append(self.result("summary", None))
        if self._only_metric:
            found = [self._in_metric(result) for result in found]
        if not any(result.is_supported for result in found):
            reasons = dict.fromkeys(f"{x.trajectory}: {x.reason}" for x in (found if analysis else found[:1]))
            raise BbpError(f"Cannot compute {analysis or 'any analysis'}. {'. '.join(reasons)}.")
        return found

    def _combinations(self) -> int:
        return len(
            {
                (name, x.domain)
                for name in self.measured
                for x in self.result("regions", name).rows
                if x.estimate is not None
            }
        )

    def _in_metric(self, result: Result) -> Result:
        """Replicates and strata cover every metric at once; the perturbations have theirs fixed."""
        if result.analysis not in ("replicates", "strata") or not result.is_supported:
            return result
        rows = [row for row in result.rows if row.metric in (None, self._only_metric)]
        return Result(
            result.analysis, result.trajectory, result.intervention, rows if any(x.metric for x in rows) else []
        )

    def result(self, analysis: str, trajectory: str | None) -> Result:
        if (analysis, trajectory) not in self._results:
            rows = self._current_rows(analysis, trajectory)
            self._results[analysis, trajectory] = Result(analysis, trajectory, str(self.intervention), rows)
        return self._results[analysis, trajectory]

    def pruning(self, trajectory: str) -> Result:
        """What `bbp prune` stored, which only that command can renew."""
        stored = results.load(self.db, AnalysisKey("prune", self.measured[trajectory].trajectory.id, "", str(BYPASS)))
        rows = stored.rows if stored and stored.is_current else [left_out("bbp prune has not finished on it")]
        return Result("prune", trajectory, str(BYPASS), rows)

    def _current_rows(self, name: str, trajectory: str | None) -> list[Estimate]:
        own = self.measured[trajectory].trajectory if trajectory else None
        key = AnalysisKey(
            name, own.id if own else None, self.metric * ANALYSES[name].takes_metric, str(self.intervention)
        )
        stored = results.load(self.db, key)
        options = self._options or (_options_of(stored.options) if stored else Options())
        self._used_options[name, trajectory] = options
        described = json.loads(json.dumps({**vars(options), "bbp": __version__}))
        if stored and stored.is_current and stored.options == described and own:  # a summary follows its parts
            return stored.rows
        try:
            rows = [
                row for group in self._groups(name, trajectory, options) for row in ANALYSES[name].rows(group, options)
            ]
        except Unsupported as reason:
            rows = [left_out(str(reason))]
        stored = stored if own else results.load(self.db, key)  # new parts may have outdated a summary
        supported = Result(name, trajectory, "", rows).is_supported
        if not (stored and stored.is_current and (stored.rows == rows or not supported)) and (supported or stored):
            read_at = sum(x.trajectory.revision for x in self.measured.values() if own in (None, x.trajectory))
            self._store(key, described, read_at, rows if supported else [])
        return rows

    def _groups(self, name: str, trajectory: str | None, options: Options) -> Iterator[Group]:
        if (grouping := ANALYSES[name].groups) and trajectory:
            yield from grouping(self.measured[trajectory], self.metric, options)
            return
        real = [name for name, x in self.measured.items() if not (x.trajectory.note or "").startswith(DEMO_NOTE)]
        summarised = real or list(self.measured)
        parts = {
            own: [
                x for part, names in SUMMARISED.items() for x in self.result(part, own).rows if x.name in names.split()
            ]
            for own in summarised
        }
        if any(len({self._used_options[part, own].top for own in parts}) > 1 for part in SUMMARISED):
            raise Unsupported("the trajectories were analysed with different --top; run bbp stats on all of them")
        yield Group(parts, {"metric": self.metric}, [f"{x}, a demo" for x in self.measured if x not in summarised])

    def _store(self, key: AnalysisKey, options: dict[str, Any], read_at: int, rows: Sequence[Estimate]) -> None:
        if self._can_store and not results.save_if_writable(self.db, key, options, read_at, rows):
            self._can_store = False
            log.info("The database is read-only, so new results are not stored.")


def _options_of(described: dict[str, Any]) -> Options:
    known = {name: value for name, value in described.items() if name in Options.__annotations__}
    return Options(**{**known, "pair": known.get("pair") and tuple(known["pair"])})
