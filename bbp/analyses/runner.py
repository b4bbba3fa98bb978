"""Computing and storing statistics: the work behind `bbp stats`. Never imports torch."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bbp import __version__
from bbp.analyses import verdicts
from bbp.analyses.declaration import Analysis
from bbp.analyses.evidence import Evidence
from bbp.analyses.inputs import Group, TrajectoryReader
from bbp.analyses.questions import ANALYSES, COMPUTED, VERSIONS
from bbp.analyses.series import require_known
from bbp.core.errors import BbpError
from bbp.core.estimates import LEFT_OUT, VERDICTS, Estimate, Options
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS, Intervention
from bbp.core.metrics import METRICS, RESPONSES
from bbp.core.profiles import Unsupported
from bbp.stats.resampling import left_out
from bbp.store import catalog, results
from bbp.store.database import Database
from bbp.store.results import AnalysisKey
from bbp.store.screening import copied_from

log = logging.getLogger(__name__)

Names = str | Iterable[str]

DEMO_NOTE = "DEMO"  # users begin a trajectory's note so, to keep it out of a summary of real ones
_RUNNABLE = {**COMPUTED, VERDICTS: verdicts.ANALYSIS}
_VIEW_COLUMNS = (  # of `results`, in its order
    *("analysis", "trajectory", "run", "domain", "metric", "name", "estimate", "low", "high", "block", "checkpoint"),
    *("versus", "lag", "scale", "stratum", "part", "dropped", "method", "note", "intervention", "stale"),
    *("resampled", "resampled_count", "role", "given_name"),
)


@dataclass(frozen=True)
class Selection:
    """What a command analyses."""

    trajectories: tuple[str, ...] = ()  # none stands for all, here and in `domains`
    metric: str | None = None
    intervention: Intervention = BYPASS
    exclude: tuple[str, ...] = ()  # patterns for checkpoints' names
    untrained: bool = False  # keep the leading checkpoints that predict no better than chance
    domains: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.metric not in (None, *RESPONSES):
            raise BbpError(f"Unknown metric {self.metric!r}. Use one of {', '.join(RESPONSES)}.")


def selections(
    trajectories: Names | None,
    metric: str | None,
    interventions: Names,
    exclude: Names,
    ends: bool = False,
    untrained: bool = False,
    domains: Names = (),
) -> list[Selection]:
    """Make a selection for each of the interventions. `ends` adds the first and last blocks to all of them."""
    parsed = [*map(Intervention.parse, names_in(interventions))] or [BYPASS]
    usual = Selection(names_in(trajectories), metric, BYPASS, names_in(exclude), untrained, names_in(domains))
    return list(dict.fromkeys(replace(usual, intervention=replace(x, ends=x.ends or ends)) for x in parsed))


def names_in(given: Names | int | None) -> tuple[str, ...]:
    """Give the distinct names in an argument that may be one name, several or None."""
    names = () if given is None else [given] if isinstance(given, str | int) else given
    return tuple(dict.fromkeys(map(str, names)))


@dataclass(frozen=True)
class Result:
    """The current rows of one analysis of one trajectory, or of all if `trajectory` is None."""

    analysis: Analysis
    trajectory: str | None
    intervention: str
    rows: Sequence[Estimate]

    @property
    def is_supported(self) -> bool:
        return any(row.name != LEFT_OUT for row in self.rows)

    @property
    def reason(self) -> str:
        """Why the data does not support the analysis."""
        reasons = dict.fromkeys(row.note or "" for row in self.rows)
        flag = f" --intervention {self.intervention}".replace("+ends", " --ends").replace(" --intervention bypass", "")
        return "; ".join(reasons) or f"nothing is measured for {self.intervention} in this metric (bbp eval{flag})"

    def in_metric(self, metric: str | None) -> "Result":
        if not metric or not self.analysis.covers_every_metric or not self.is_supported:
            return self
        rows = [row for row in self.rows if row.metric in (None, metric)]
        return replace(self, rows=rows if any(row.metric for row in rows) else [])

    def records(self) -> Iterator[dict[str, Any]]:
        """Give the rows as dicts with the columns of the `results` view, in its order."""
        about = {"analysis": self.analysis.name, "trajectory": self.trajectory, "intervention": self.intervention}
        empty = dict.fromkeys(_VIEW_COLUMNS) | about | {"stale": 0}
        return (empty | vars(row) for row in self.rows)


class AnalysisRunner:
    """Gives current results: the stored ones where they still hold, else new ones, which it stores.

    With `options` None, each analysis keeps the options that it was last computed with. With `stores` false, the
    database is only read. Nor are results stored that cover only some domains, or some trajectories together.
    """

    def __init__(
        self, db: Database, selection: Selection, options: Options | None = None, *, stores: bool = True
    ) -> None:
        self.db = db
        self.selection = selection
        self._options = options
        self._stores = stores and not selection.domains
        self.metric = selection.metric or METRICS[0]
        self.intervention = selection.intervention
        self._results: dict[tuple[str, str | None, bool], Result] = {}
        self._used_options: dict[tuple[str, str | None], Options] = {}
        self.readers = {
            x.name: TrajectoryReader(
                db, x, self.intervention, selection.exclude, selection.domains, keep_untrained=selection.untrained
            )
            for x in catalog.chosen_trajectories(db, selection.trajectories)
        }
        if selection.domains:
            self._keep_those_with(selection.domains)
        for pattern in selection.exclude:
            if not any(pattern in reader.exclusions for reader in self.readers.values()):
                raise BbpError(f"--exclude {pattern} matches no checkpoint. bbp status lists their names.")
        if "+ends" in str(self.intervention) and all(
            self.intervention not in x.interventions for x in self.readers.values()
        ):
            raise BbpError(
                f"The first and last blocks are not measured for {self.intervention.name}. Run bbp eval --ends."
            )
        if stores:
            results.mark_outdated(db, {**VERSIONS, VERDICTS: verdicts.ANALYSIS.version})

    def _keep_those_with(self, domains: Sequence[str]) -> None:
        """Leave out the trajectories that have none of these domains, and refuse a domain that none has."""
        held: dict[str, list[Any]] = {
            name: [*x.on_every_domain, *self.result("prune", name).rows] for name, x in self.readers.items()
        }
        require_known([x for parts in held.values() for x in parts], "domain", domains)
        for name in [name for name, parts in held.items() if not any(x.domain in domains for x in parts)]:
            log.info(f"Leaving out {name}, which is not measured on {' or '.join(domains)}.")
            del self.readers[name]

    def run(self, name: str | None) -> list[Result]:
        """Give the results of one analysis or of all, for every chosen trajectory."""
        self._refuse_what_would_be_ignored(name)
        chosen = [_RUNNABLE[name]] if name else list(_RUNNABLE.values())
        computed = [
            self.result(x.name, trajectory) for trajectory in self.readers for x in chosen if not x.spans_trajectories
        ]
        if name or (len(self.selection.trajectories) != 1 and self._count_combinations(computed) > 1):
            computed += [self.result(x.name, None) for x in chosen if x.spans_trajectories]
        computed = [result.in_metric(self.selection.metric) for result in computed]
        wanted = computed
        if not name:  # health alone, and the verdict on it, are not what was asked for
            wanted = [x for x in computed if x.analysis.name not in ("health", VERDICTS)]
            wanted += [self.result("prune", trajectory) for trajectory in self.readers]
        if not any(result.is_supported for result in wanted):
            reasons = dict.fromkeys(f"{x.trajectory}: {x.reason}" for x in (computed if name else computed[:1]))
            raise BbpError(f"Cannot compute {name or 'any analysis'}. {'. '.join(reasons)}.")
        return computed

    def _refuse_what_would_be_ignored(self, name: str | None) -> None:
        if name not in (None, *_RUNNABLE):
            raise BbpError(f"Unknown analysis {name!r}. Use one of {', '.join(_RUNNABLE)}.")
        analysis = _RUNNABLE[name or VERDICTS]  # the verdicts take the options that go with all analyses at once
        if analysis.spans_trajectories and len(self.selection.trajectories) == 1:
            raise BbpError(f"The {name} is over several trajectories. Leave out --trajectory, or name more.")
        require_metric_applies(analysis, self.selection.metric)
        options = self._options or Options()
        for option, value in vars(options).items():
            if value != getattr(Options, option) and option not in analysis.options:
                users = ", ".join(x.name for x in COMPUTED.values() if option in x.options)
                raise BbpError(f"--{option.replace('_', '-')} goes with {users}. Name one of them, or leave it out.")
        for trajectory, reader in self.readers.items():
            blocks = len(self.intervention.blocks(reader.trajectory.blocks, reader.trajectory.image_blocks))
            if (options.top or 0) > blocks > 0:
                raise BbpError(f"--top is more than the {blocks} blocks in a profile of {trajectory}. Choose fewer.")

    @staticmethod
    def _count_combinations(computed: Sequence[Result]) -> int:
        """Count the combinations of trajectory and domain that have a change to summarise."""
        changing = (x for x in computed if x.analysis.needs_two_checkpoints)
        return len(
            {
                (result.trajectory, row.domain)
                for result in changing
                for row in result.rows
                if row.name in result.analysis.summarised[:1] and row.estimate is not None
            }
        )

    def result(self, name: str, trajectory: str | None) -> Result:
        key = name, trajectory, trajectory is not None and self.readers[trajectory].has_grown
        if key not in self._results:
            analysis = verdicts.ANALYSIS if name == VERDICTS else ANALYSES[name]
            rows = self._current_rows(analysis, trajectory) if analysis.compute else self._stored(analysis, trajectory)
            self._results[key] = Result(analysis, trajectory, str(self.intervention), rows)
        return self._results[key]

    def evidence(self, trajectory: str | None) -> Evidence:
        """Give what a trajectory's answers are made from. Its results fit its profiles, even while the run grows."""
        reader = self.readers[trajectory] if trajectory else None
        return Evidence(
            trajectory=trajectory or "",
            note=reader.trajectory.note if reader else None,
            series=reader.series(self.metric) if reader else [],
            metric=self.metric,
            intervention=self.intervention,
            rows=lambda analysis: self.result(analysis, trajectory).rows,
            has_unused_ends=bool(reader and reader.has_unused_ends),
        )

    def _stored(self, analysis: Analysis, trajectory: str | None) -> list[Estimate]:
        """Read the rows that a command of their own has stored, and that only that command can renew."""
        if trajectory is None or self.intervention != BYPASS:
            return []
        stored = results.load(
            self.db, AnalysisKey(analysis.name, self.readers[trajectory].trajectory.id, "", str(BYPASS))
        )
        if stored and stored.rows and stored.version == analysis.version:
            return stored.rows
        return [left_out(f"bbp {analysis.name} has not finished on it")]

    def _current_rows(self, analysis: Analysis, trajectory: str | None) -> list[Estimate]:
        """Give the stored rows if they still hold, or else compute and store new ones."""
        readers = [self.readers[trajectory]] if trajectory else list(self.readers.values())
        trajectory_id = readers[0].trajectory.id if trajectory else None
        metric = self.metric if analysis.takes_metric else ""
        key = AnalysisKey(analysis.name, trajectory_id, metric, str(self.intervention))
        stored = results.load(self.db, key)
        read_at = sum(reader.trajectory.revision for reader in readers)
        options = self._options or (_options_of(stored.options) if stored else Options())
        self._used_options[analysis.name, trajectory] = options
        described = json.loads(json.dumps({**vars(options), "bbp": __version__}))
        if patterns := sorted({pattern for reader in readers for pattern in reader.exclusions}):
            described["exclude"] = patterns
        described |= {name: value for name in ("untrained", "domains") if (value := getattr(self.selection, name))}

        def holds(earlier: results.StoredAnalysis) -> bool:
            return (earlier.revision, earlier.version, earlier.options) == (read_at, analysis.version, described)

        is_derived = analysis.spans_trajectories or analysis.name == VERDICTS  # so always made again from its parts
        if stored and holds(stored) and not is_derived:
            return stored.rows
        notes = [note for reader in readers for note in reader.exclusion_notes]
        try:
            groups = self._groups(analysis, trajectory, options)
            rows = [row for group in groups for row in _rows(analysis, group, options, notes)]
        except Unsupported as reason:
            rows = [left_out(str(reason))]
        stored = results.load(self.db, key) if is_derived else stored  # new parts may have outdated it
        if is_supported := any(row.name != LEFT_OUT for row in rows):
            is_due = not (stored and holds(stored) and stored.rows == rows)
        else:  # a result that other options gave may stay, but not a stale one
            is_due = stored is not None and not (stored.rows and stored.version == analysis.version)
        if is_due and self._stores and (trajectory or not self.selection.trajectories):
            with results.unless_read_only("The database is read-only, so new results are not stored."):
                results.save(self.db, key, described, read_at, rows if is_supported else [], analysis.version)
        return rows or list(map(left_out, notes))

    def _groups(self, analysis: Analysis, trajectory: str | None, options: Options) -> Iterable[Group]:
        if not trajectory:
            return [self._summarised()]
        if analysis.name == VERDICTS:
            excluded = "; ".join(f"without {note}" for note in self.readers[trajectory].exclusion_notes)
            return [Group([self.evidence(trajectory)], {"metric": self.metric, "note": excluded or None})]
        return analysis.read(self.readers[trajectory], self.metric, options)

    def _summarised(self) -> Group:
        """Gather for the summary the rows of each trajectory that is neither a demo nor a copy."""
        real = [name for name, x in self.readers.items() if not (x.trajectory.note or "").startswith(DEMO_NOTE)]
        omitted = {name: "a demo" for name in self.readers if real and name not in real}
        for name, reader in self.readers.items():
            if originals := [x for x in copied_from(self.db, reader.trajectory) if x not in omitted]:
                omitted[name] = f"which has the weights of {originals[0]}"
        parts = [x for x in COMPUTED.values() if x.summarised]
        covered = [x for x in self.readers if x not in omitted]
        rows = {
            member: [row for x in parts for row in self.result(x.name, member).rows if row.name in x.summarised]
            for member in covered
        }
        if any(len({self._used_options[part.name, member].top for member in covered}) > 1 for part in parts):
            raise Unsupported("the trajectories were analysed with different --top; run bbp stats on all of them")
        return Group([rows], {"metric": self.metric}, [f"{x}, {why}" for x, why in omitted.items()])


def require_metric_applies(analysis: Analysis, metric: str | None) -> None:
    if metric and not (analysis.takes_metric or analysis.covers_every_metric):
        raise BbpError(f"--metric has no effect on {analysis.name}, which has metrics of its own. Leave it out.")


def current_results(db: Database) -> Iterator[dict[str, Any]]:
    """Yield the rows of every analysis that is stored, as they are for all the measurements now. Nothing is written."""
    for (trajectory, metric, intervention), names in grouped(results.stored_analyses(db)).items():
        try:
            selection = Selection(names_in(trajectory), metric or None, Intervention.parse(intervention))
            runner = AnalysisRunner(db, selection, stores=False)
        except BbpError:  # its measurements have been forgotten since
            continue
        for result in (runner.result(name, trajectory) for name in names):
            if result.is_supported:
                yield from result.records()
            else:
                log.info(f"Leaving out {result.analysis.name} of {trajectory or 'all trajectories'}: {result.reason}.")


def _rows(analysis: Analysis, group: Group, options: Options, exclusions: Sequence[str]) -> Iterator[Estimate]:
    """Compute a group's rows, and give them its labels wherever they have none of their own."""
    rows = list(map(left_out, [*exclusions, *group.left_out]))
    try:
        if group.data and analysis.compute:
            rows += list(analysis.compute(*group.data, options))
    except Unsupported as reason:
        rows.append(left_out(str(reason)))
    for row in rows:
        labels: dict[str, Any] = {key: value for key, value in group.labels.items() if getattr(row, key) is None}
        yield Estimate(**vars(row) | labels)


def _options_of(described: dict[str, Any]) -> Options:
    known = {name: value for name, value in described.items() if name in Options.__annotations__}
    return Options(**{**known, "pair": known.get("pair") and tuple(known["pair"])})
