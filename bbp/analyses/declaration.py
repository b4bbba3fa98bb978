"""How an analysis is declared. Each file of analyses/questions declares one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from bbp.analyses.evidence import Evidence
from bbp.core.estimates import Estimate, Options


class Input(Enum):
    """What one call of `compute` gets. analyses/inputs.py reads each kind from the database."""

    SERIES = auto()  # one run on one domain: a ProfileSeries
    SERIES_AND_PROXIES = auto()  # that, and each proxy's series by name
    INTACT = auto()  # what one run's bypass on one domain says of the intact model: an IntactProfiles
    UPDATE_SIZES = auto()  # that series in r_nat, whatever metric is chosen
    TASK = auto()  # one run on one task, beside its texts: a TaskProfiles
    SUBLAYERS = auto()  # that series by intervention: the bypass, attention and mlp
    GENTLER = auto()  # the same for the bypass, keep-first and mean
    OTHER_INTERVENTIONS = auto()  # the same for the bypass and all the rest
    DOMAINS = auto()  # one run's series on every domain
    RUNS = auto()  # every run's series on one domain, for each metric in turn
    TOKENS = auto()  # every run's Pair of per-token values, on one domain
    MATCHED = auto()  # the same for the matched perturbations
    MATCHED_AND_NATURAL = auto()  # those, and by metric each run's bypass at the same two checkpoints
    DIRECTIONS = auto()  # the same for the direction controls
    RESULTS = auto()  # the names of the summarised statistics, and their rows by trajectory


PAIRED_INPUTS = (Input.TOKENS, Input.MATCHED, Input.MATCHED_AND_NATURAL, Input.DIRECTIONS)


class Unit(Enum):
    """How a table writes a statistic."""

    PLAIN = auto()
    METRIC = auto()  # in the unit of the row's metric
    CHANGE = auto()  # a difference in that metric
    SHARE = auto()
    CORRELATION = auto()  # or R²
    VERDICT = auto()
    VERDICT_OVER_RUNS = auto()  # withheld where there are few runs


@dataclass(frozen=True)
class Label:
    """A statistic's name in words."""

    text: str
    unit: Unit = Unit.PLAIN
    is_detail: bool | Callable[[Estimate], bool] = False  # shown only with --details
    part: str = "{}"  # how to write the row's `part`


@dataclass(frozen=True)
class Plot:
    """One of an analysis's figures."""

    name: str
    draw: Callable[..., None]
    title: str
    reading: str  # how to read it
    by: tuple[str, ...] = ("run", "domain")  # what tells a trajectory's sets of panels apart
    panels: int = 1  # in each set
    rows_of: str | None = None  # the analysis whose rows it shows, if not the one that declares it
    has_typical: bool = True  # the mean of several sets makes sense
    panel_per_metric: bool = False


@dataclass(frozen=True)
class Analysis:
    """One question, with how to compute its statistics, label them, answer it and draw it."""

    name: str
    question: str
    version: int  # raise it with any change to the rows, so that stored ones count as stale
    takes: Input | None  # None: a command of its own stores the rows
    compute: Callable[[Any, Options], Iterable[Estimate]] | None
    labels: Mapping[str, Label]  # by statistic
    answer: Callable[[Evidence], Iterable[str]]  # the answer, then any further sentences; none without evidence
    figures: Sequence[Plot] = ()  # the report shows the first
    method: str = ""  # for the report, in a few sentences
    main_place: int | None = None  # among the answers on the report's first screen
    needs_two_checkpoints: bool = True
    is_in_terminal: bool = True
    shows_profiles: bool = False  # its numbers in the report begin with the table of blocks by checkpoints
    summarised: Sequence[str] = ()  # the statistics that the summary covers

    @property
    def takes_pair(self) -> bool:
        return self.takes in PAIRED_INPUTS

    @property
    def covers_every_metric(self) -> bool:
        """Whether it is computed for all metrics at once, so that --metric only chooses among its rows."""
        return self.takes in (Input.RUNS, Input.TOKENS)

    @property
    def takes_metric(self) -> bool:
        return self.takes not in (None, Input.RUNS, Input.INTACT, Input.UPDATE_SIZES, Input.TASK, *PAIRED_INPUTS)

    @property
    def spans_trajectories(self) -> bool:
        return self.takes is Input.RESULTS
