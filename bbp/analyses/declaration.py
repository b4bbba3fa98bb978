"""How an analysis is declared. Each file of analyses/questions declares one."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from bbp.analyses.evidence import Evidence
from bbp.analyses.inputs import Group, TrajectoryReader, each_series
from bbp.analyses.tables.formats import Table
from bbp.core.estimates import Estimate, Options


class Input(Enum):
    """What an analysis is computed from, which decides what --metric means for it."""

    CHOSEN_METRIC = auto()
    EVERY_METRIC = auto()  # so that --metric only chooses among its rows
    OWN_METRICS = auto()
    INTACT = auto()  # what is known of the intact model, even at the checkpoints that the others leave out
    RESULTS = auto()  # those of every trajectory, in the chosen metric


class Unit(Enum):
    """How a table writes a statistic."""

    PLAIN = auto()
    METRIC = auto()  # in the unit of the row's metric
    CHANGE = auto()  # a difference in that metric
    SHARE = auto()
    CORRELATION = auto()  # or R²
    VERDICT = auto()  # yes or no
    OUTCOME = auto()  # no number, but a word in the row's `part`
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
    draw: Callable[..., None]  # adds the panels of one `FigureData` to a `Page`, or raises `Unsupported`
    title: str
    reading: str  # how to read it, for the report
    caption: str = ""  # what its marks mean, with {metric} for the metric's name
    by: tuple[str, ...] = ("run", "domain")  # what tells a trajectory's sets of panels apart
    panels: int = 1  # in each set
    rows_of: str | None = None  # the analysis whose rows it shows, if not the one that declares it
    has_typical: bool = True  # the mean of several sets makes sense
    panel_per_metric: bool = False
    is_stacked: bool = False  # a set's panels lie one above the other, on one x axis
    shows_responses: bool = False  # so that --metric applies, though its analysis takes none


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """One question, with how to compute its statistics, judge them, put them into words and draw them.

    `read` gives groups of measurements, and `compute` turns each into rows, given its data and then the options. Over
    all of a trajectory's rows, `find` gives the rows that lead up to the verdict, and `judge` names the verdict, or
    raises `Unsupported` if the data cannot say. `answer` only words those, and so applies no threshold.
    """

    name: str
    question: str
    version: int  # raise it with any change to the rows or the verdict, so that stored ones count as stale
    takes: Input | None = Input.CHOSEN_METRIC  # None: a command of its own stores the rows
    read: Callable[[TrajectoryReader, str, Options], Iterable[Group]] = each_series
    options: Collection[str] = ("draws", "seed")  # those that have an effect on it
    compute: Callable[..., Iterable[Estimate]] | None
    labels: Mapping[str, Label]  # by statistic, and by the name of each row that `find` gives
    find: Callable[[Evidence], Iterable[Estimate]] | None = None
    judge: Callable[[Evidence], str | None] | None = None  # it gives None where there is nothing to judge
    answer: Callable[[Evidence], str]  # it gives "" where there is nothing to say
    table: Callable[[Evidence], Table | None] = lambda _evidence: None  # a small one, to stand under the answer
    rests_on: str = ""  # the analysis whose rows the answer needs, if not this one
    figures: Sequence[Plot] = ()  # the report shows the first
    method: str = ""  # for the report, in a few sentences
    main_place: int | None = None  # among the answers on the report's first screen
    needs_two_checkpoints: bool = True
    covers_tasks: bool = False  # the other answers leave out tasks if there is a text, since the two cannot be pooled
    is_in_terminal: bool = True
    shows_profiles: bool = False  # its numbers in the report begin with the table of blocks by checkpoints
    summarised: Sequence[str] = ()  # the statistics that the summary covers

    @property
    def covers_every_metric(self) -> bool:
        return self.takes is Input.EVERY_METRIC

    @property
    def takes_metric(self) -> bool:
        return self.takes in (Input.CHOSEN_METRIC, Input.RESULTS)

    @property
    def spans_trajectories(self) -> bool:
        return self.takes is Input.RESULTS
