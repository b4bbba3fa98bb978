"""Stored measurements from Python: their statistics, their arrays and their figures. This never imports torch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from bbp.analyses.diff.choosing import differences
from bbp.analyses.runner import AnalysisRunner, Names, names_in, selections
from bbp.core.declaring import naming_arguments
from bbp.core.errors import BbpError
from bbp.core.estimates import Options
from bbp.core.metrics import METRICS
from bbp.core.profiles import Floats, Unsupported
from bbp.core.settings import database_path
from bbp.store.database import open_database

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["StoredRun", "analyse", "diff", "figure", "read_run"]


@naming_arguments()
def analyse(
    analysis: str | None = None,
    *,
    db: str | os.PathLike[str] | None = None,
    trajectory: Names | None = None,
    domain: Names = (),
    metric: str | None = None,
    intervention: Names = "bypass",
    ends: bool = False,
    exclude: Names = (),
    untrained: bool = False,
    pair: tuple[str | int, str | int] | None = None,
    draws: int | None = None,
    seed: int | None = None,
    splits: int = Options.splits,
    top: int | None = None,
    adequate_r2: float = Options.adequate_r2,
    min_specificity: float = Options.min_specificity,
    min_gain: float = Options.min_gain,
) -> list[dict[str, Any]]:
    """Compute and store one analysis, or all that the data allows, as `bbp stats` does.

    Args:
        analysis: The analysis, such as "persistence". `bbp stats --help` lists them. "verdicts" gives the
            verdicts that `bbp stats` puts into words.
        db: The database. The default is that of BBP_DB, or else bbp.db.
        trajectory: The only trajectory to analyse, or several. By default each one is.
        domain: The only text or task to analyse, or several. Such results are not stored.
        metric: The response to analyse, such as "kl". The default is disagreement.
        intervention: The intervention whose profiles are analysed, or several.
        ends: Whether to include the first and last blocks.
        exclude: Patterns for the names of checkpoints to leave out, such as "step1*".
        untrained: Whether to keep the first checkpoints that predict no better than chance.
        pair: The early and the final checkpoint of strata and the perturbation analyses. The default is the only
            perturbed pair, or else the first and the last checkpoint.
        draws: The number of bootstrap draws, in place of each analysis's own.
        seed: The seed of the draws, in place of each analysis's own.
        splits: How many times the windows are split into halves.
        top: How many blocks count as the top ones. The default is a fifth of them.
        adequate_r2: The held-out R² above which the prediction analysis calls its joint model adequate.
        min_specificity: The least effect that the verdict of the directions analysis needs.
        min_gain: The least gain in R² that the same verdict needs.

    Returns:
        A dict for each statistic, with the columns of the `results` view.

    Raises:
        BbpError: If an argument is wrong, or the data supports no analysis that was asked for.
    """
    if pair is not None and (isinstance(pair, str) or len(pair) != 2):
        raise BbpError("pair takes two checkpoints, as in pair=('step1000', 'step9000').")
    named = None if pair is None else (str(pair[0]), str(pair[1]))
    options = Options(draws, seed, splits, top, named, adequate_r2, min_specificity, min_gain)
    with open_database(database_path(db)) as database:
        chosen = selections(trajectory, metric, intervention, exclude, ends, untrained, domain)
        runners = [AnalysisRunner(database, selection, options) for selection in chosen]
        results = [result for runner in runners for result in runner.run(analysis)]
    return [record for result in results if result.is_supported for record in result.records()]


@dataclass(frozen=True)
class StoredRun:
    """One run on one text. `run["kl"]` is an array [checkpoint, block, window] of means over each window.

    Measurements that were imported without their windows have one, which stands for them all.
    """

    trajectory: str
    run: str
    domain: str
    checkpoints: list[str]
    steps: list[int]
    blocks: list[int]
    metrics: Mapping[str, Floats]

    def __getitem__(self, metric: str) -> Floats:
        if metric not in self.metrics:
            raise KeyError(f"{metric!r} is not stored at every checkpoint. There are: {', '.join(self.metrics)}.")
        return self.metrics[metric]


@naming_arguments()
def read_run(
    db: str | os.PathLike[str] | None = None,
    *,
    trajectory: str | None = None,
    run: str | int | None = None,
    domain: str | None = None,
    intervention: str = "bypass",
    ends: bool = False,
    exclude: Names = (),
) -> StoredRun:
    """Read one run on one text as arrays. It has the checkpoints with a whole profile, in training order.

    Args:
        db: The database. The default is that of BBP_DB, or else bbp.db.
        trajectory: The trajectory's name. This and the next two can be left out where there is only one.
        run: The run's name.
        domain: The text's name.
        intervention: The intervention whose profiles are read.
        ends: Whether to include the first and last blocks.
        exclude: Patterns for the names of checkpoints to leave out.
    """
    [selection] = selections(trajectory, None, intervention, exclude, ends)
    with open_database(database_path(db), read_only=True) as database:
        readers = AnalysisRunner(database, selection).readers
        stored = [(name, x) for name, reader in readers.items() for x in reader.unscreened if METRICS[0] in x.by_metric]
    wanted = None if run is None else str(run)
    chosen = [(name, x) for name, x in stored if wanted in (None, x.run) and domain in (None, x.domain)]
    if len(chosen) != 1:
        choices = [f"trajectory={name!r}, run={x.run!r}, domain={x.domain!r}" for name, x in (chosen or stored)[:8]]
        problem = "Several runs or texts match" if chosen else f"No whole profile of {intervention} matches"
        raise BbpError(f"{problem}. Choose one, such as: {'; '.join(choices)}." if choices else f"{problem}.")
    [(name, profiles)] = chosen
    first = profiles.by_metric[METRICS[0]]
    metrics = {
        metric: series.windows.means if first.windows and series.windows else series.profiles[..., None]
        for metric, series in profiles.by_metric.items()
        if series.checkpoints == first.checkpoints and (series.windows or not first.windows)
    }
    names = [x.name for x in first.checkpoints]
    steps = [x.step for x in first.checkpoints]
    return StoredRun(name, profiles.run, profiles.domain, names, steps, list(first.blocks), metrics)


@naming_arguments()
def diff(
    a: str,
    b: str,
    *,
    db: str | os.PathLike[str] | None = None,
    trajectory: str | None = None,
    domain: Names = (),
    metric: str | None = None,
    intervention: str = "bypass",
    ends: bool = False,
    draws: int | None = None,
    seed: int | None = None,
) -> list[dict[str, Any]]:
    """Compare the profiles of two checkpoints, runs or recipes, and return the rows of `bbp diff A B --json`.

    Args:
        a: A checkpoint, a run, or a trajectory with all its runs, named as for `bbp diff`. A run stands for its last
            whole profile.
        b: The one to compare it with.
        db: The database. The default is that of BBP_DB, or else bbp.db.
        trajectory: The trajectory in which to look for the two.
        domain: The only text to compare on, or several. By default it is every text that both have.
        metric: The response to compare. The default is disagreement.
        intervention: The intervention whose profiles are compared.
        ends: Whether to include the first and last blocks.
        draws: The number of bootstrap draws, in place of the usual one.
        seed: The seed of the draws, in place of the usual one.
    """
    [selection] = selections(trajectory, metric, intervention, (), ends, domains=domain)
    with open_database(database_path(db), read_only=True) as database:
        compared = differences(database, a, b, selection, Options(draws, seed))
    return [record for difference in compared for record in difference.records()]


@naming_arguments()
def figure(
    name: str,
    *compared: str,
    db: str | os.PathLike[str] | None = None,
    trajectory: Names | None = None,
    run: Names | int = (),
    domain: Names = (),
    metric: str | None = None,
    intervention: str = "bypass",
    ends: bool = False,
    exclude: Names = (),
    untrained: bool = False,
    typical: bool = False,
    paper: bool = False,
    width: float | None = None,
    page: int = 1,
) -> "Figure":
    """Draw what `bbp figure NAME` draws, and return it to restyle or save.

    Args:
        name: The figure, such as "profiles". `figure("diff", a, b)` is the figure of `bbp diff`.
        compared: For "diff" only, the two to compare, as for `diff`.
        db: The database. The default is that of BBP_DB, or else bbp.db.
        trajectory: The only trajectory to draw, or several, which then share their axes.
        run: The only run to draw, or several.
        domain: The only text to draw, or several.
        metric: The response to draw. The default is disagreement.
        intervention: The intervention whose profiles are drawn.
        ends: Whether to include the first and last blocks.
        exclude: Patterns for the names of checkpoints to leave out.
        untrained: Whether to keep the first checkpoints that predict no better than chance.
        typical: Whether to draw the mean over runs and texts, in place of each one.
        paper: Whether to leave out the title and the footnotes, and fit a paper's column.
        width: The width in inches. With `paper` the default is 3.25.
        page: Which page to return, counted from 1. A figure with many panels has several.
    """
    from bbp.analyses.diff.overlay import overlay
    from bbp.analyses.figures.choosing import FigureMaker, paper_layout

    if len(compared) != (2 if name == "diff" else 0) or page < 1:
        raise BbpError("Give a figure's name, or 'diff' and the two to compare. Pages are numbered from 1.")
    [selection] = selections(trajectory, metric, intervention, exclude, ends, untrained, domain)
    layout = paper_layout(paper, width)
    with open_database(database_path(db)) as database:
        if compared:
            if selection.exclude or untrained or names_in(run) or typical:
                raise BbpError("exclude, untrained, run and typical do not go with 'diff'. Name the two checkpoints.")
            changes = differences(database, compared[0], compared[1], selection, Options())
            return overlay(changes, selection.intervention, layout).figure
        runner = AnalysisRunner(database, selection)
        maker = FigureMaker(runner, names_in(run), selection.domains, layout=layout, is_typical=typical)
        maker.require_options_apply(name)
        try:
            drawn = next(islice(maker.pages(name), page - 1, None), None)
        except Unsupported as reason:
            raise BbpError(f"Cannot draw {name}. {reason}.") from None
    if drawn is None:
        raise BbpError(f"The figure {name} has fewer than {page} pages.")
    return drawn.figure
