"""One model's profile in memory, as `bbp.profile` returns it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bbp.analyses.phrases import QUANTITIES, Quantity, counted
from bbp.analyses.questions.idle import idle_blocks
from bbp.analyses.tables.formats import from_columns, render
from bbp.core.errors import BbpError
from bbp.core.estimates import Options
from bbp.core.interventions import Intervention
from bbp.core.metrics import ALL_MEANS, COLLAPSED_FROM, DEFINITIONS, ENDS, ITEM_COLUMNS, METRICS
from bbp.core.profiles import Floats
from bbp.core.windows import Windows
from bbp.stats.resampling import draw_windows

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class WindowMeans:
    """One intervention's blocks, and each metric's mean over each window."""

    blocks: list[int]
    by_metric: Mapping[str, Floats]  # each [block, window]


class Profile:
    """How a model's predictions change when each of its blocks is skipped.

    `profile["kl"]` has one value for each of `profile.blocks`. `profile.of("mlp")` is the same for another
    intervention. `method` is "sweep" or "hooks", `step` is set by a monitor, and so is `error` if it could not measure.
    """

    def __init__(
        self,
        means: Mapping[Intervention, WindowMeans],
        domain: str,
        sizes: Floats,
        windows: Windows | None,
        method: str | None,
        seconds: float,
    ) -> None:
        """`sizes` has the number of predictions in each of the `windows`."""
        self._means = means
        self._domain = domain
        self._sizes = sizes
        self._kind = windows.kind if windows else "text"
        self._shown = next(iter(means))
        self._dependence = windows.dependence if windows else ""
        self._is_repetitive = bool(windows and windows.is_repetitive)
        self.method = method
        self.seconds = seconds
        self.step: int | None = None
        self.error: str | None = None
        self.correlations: dict[str, float] = {}

    @classmethod
    def failed(cls, error: str) -> "Profile":
        """Make the profile of a failed record. It has no blocks, so that a training loop can use it like any other."""
        nothing = dict.fromkeys((*DEFINITIONS, *ALL_MEANS), np.empty((0, 1)))
        profile = cls({Intervention(): WindowMeans([], nothing)}, "", np.ones(1), None, None, 0)
        profile.error = error
        return profile

    @property
    def blocks(self) -> list[int]:
        """The block numbers, counted from 0. An intervention that covers several blocks is numbered by the first."""
        return list(self._means[self._shown].blocks)

    @property
    def interventions(self) -> list[str]:
        """The names of the interventions that were measured."""
        return [_name(intervention) for intervention in self._means]

    def of(self, intervention: str) -> "Profile":
        """Give the profile of another of the measured `interventions`, such as "mlp"."""
        wanted = Intervention.parse(intervention)
        matches = [x for x in self._means if _name(x) == _name(wanted) and x.ends >= wanted.ends]
        if not matches and not self.error:
            raise BbpError(f"{intervention} was not measured. Add it to interventions=.")
        return self._showing(min(matches, key=lambda x: x.ends, default=self._shown))

    def _showing(self, intervention: Intervention) -> "Profile":
        other = copy.copy(self)
        other._shown = intervention
        return other

    def __getitem__(self, metric: str) -> Floats:
        """Give a metric's mean over all positions, as [block]. An accuracy, first_kl or last_kl is one over items."""
        return np.asarray(np.average(self.per_window(metric), axis=1, weights=self._weights(metric)))

    def _weights(self, metric: str) -> Floats:
        return np.ones_like(self._sizes) if metric in (*ITEM_COLUMNS, "accuracy_loss") else self._sizes / self._sizes[0]

    def per_window(self, metric: str) -> Floats:
        """Give a metric's mean over each window, as [block, window]."""
        by_metric = self._means[self._shown].by_metric
        if metric == "accuracy_loss" and "accuracy" in by_metric:
            return by_metric["intact_accuracy"] - by_metric["accuracy"]
        if metric not in by_metric:
            raise KeyError(f"No metric {metric!r}. There are: {', '.join(by_metric)}.")
        return by_metric[metric].copy()

    def interval(self, metric: str) -> tuple[Floats, Floats]:
        """Give the low and high ends of a metric's 95% interval, each [block].

        It comes from resampling the windows, or is Student's t interval if there are fewer than ten. It is NaN for
        one window, and for windows that overlap.
        """
        means = self.per_window(metric)
        draws = draw_windows("windows", means.shape[1], self._domain, Options(), self._dependence)
        weights = draws.weights * self._weights(metric)
        drawn = weights @ means.T / weights.sum(1, keepdims=True)
        rows = [draws.columns(value, x, is_mean=True) for value, x in zip(self[metric], drawn.T, strict=True)]
        low, high = (np.array([row.get(end, np.nan) for row in rows]) for end in ("low", "high"))
        return low, high

    def records(self) -> list[dict[str, Any]]:
        """Give a dict for each intervention and block, as `pandas.DataFrame` takes them."""
        records = []
        for profile in map(self._showing, self._means):
            columns = {name: profile[name] for name in profile._means[profile._shown].by_metric}
            for name in METRICS:
                columns[f"{name}_low"], columns[f"{name}_high"] = profile.interval(name)
            head = {"intervention": _name(profile._shown)} | ({} if self.step is None else {"step": self.step})
            for index, block in enumerate(profile.blocks):
                records.append({**head, "block": block, **{name: float(x[index]) for name, x in columns.items()}})
        return records

    def scalars(self, metrics: Sequence[str] = ("disagreement", "kl")) -> dict[str, float]:
        """Give a flat dict of floats for any tracker, with each block's value of these `metrics`, and any accuracy."""
        scalars = {"bbp/seconds": self.seconds, "bbp/failed": float(self.error is not None)}
        if self.error:
            return scalars
        scalars |= {f"bbp/{name}": rho for name, rho in self.correlations.items()}
        scalars["bbp/intact_nll"] = float(self["intact_nll"][0])
        metrics = [metrics] if isinstance(metrics, str) else list(metrics)
        if self._kind == "task":
            scalars["bbp/intact_accuracy"] = float(self["intact_accuracy"][0])
            metrics = [*metrics, "accuracy"]
        for profile in map(self._showing, self._means):
            prefix = "" if profile._shown.name == "bypass" else _name(profile._shown).replace(":", "") + "_"
            for metric in metrics:
                scalars |= _by_block(f"bbp/{prefix}{metric}", profile.blocks, profile[metric])
        bypass = self.of("bypass")
        blocks, updates = bypass._with_ends("r_nat")
        scalars |= _by_block("bbp/update_size", blocks, updates)
        scalars |= _by_block("bbp/residual_rms", *bypass._with_ends("residual_rms"))
        if self._kind == "text":
            share = float(bypass["top_token_share"][0])
            has_collapsed = share >= COLLAPSED_FROM and not self._is_repetitive
            scalars |= {"bbp/top_token_share": share, "bbp/collapsed": float(has_collapsed)}
        idle = idle_blocks(updates)
        count = idle[np.isin(blocks, bypass.blocks)].sum()
        return scalars | {"bbp/idle_blocks": float(count)} | _by_block("bbp/idle", blocks, idle)

    def _with_ends(self, metric: str) -> tuple[list[int], Floats]:
        """Give all the model's blocks, with their r_nat or residual_rms."""
        if self._shown.ends:
            return self.blocks, self[metric]
        first, last = (self[f"{end}_block_{metric}"][:1] for end in ENDS)
        return [0, *self.blocks, self.blocks[-1] + 1], np.concatenate([first, self[metric], last])

    def plot(self, metric: str = "disagreement") -> "Figure":
        """Draw a metric with a line for each intervention, and its 95% intervals as a band."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        from bbp.analyses.figures.style import COLOURS, MARKERS, styled

        quantity = QUANTITIES.get(metric, Quantity(metric))
        with styled():
            figure = Figure(figsize=(3.6, 2.5), dpi=200, layout="constrained")
            axes = figure.add_subplot()
            for index, profile in enumerate(map(self._showing, self._means)):
                colour = COLOURS[index % len(COLOURS)]
                marker = MARKERS[(index + index // len(MARKERS)) % len(MARKERS)]
                means, low, high = (quantity.factor * x for x in (profile[metric], *profile.interval(metric)))
                axes.plot(profile.blocks, means, color=colour, marker=marker, label=_name(profile._shown))
                axes.fill_between(profile.blocks, low, high, color=colour, alpha=0.2, linewidth=0)
            axes.set(xlabel="Block", ylabel=quantity.label)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
            if len(self._means) > 1:
                axes.legend()
        return figure

    def __repr__(self) -> str:
        if self.error:
            return f"Nothing was measured. {self.error}"
        windows = self.per_window("kl").shape[1]
        over = {
            "text": f"{counted(windows, 'window')} of {self._sizes[0]:,.0f} tokens",
            "answers": f"{self._sizes.sum():,.0f} answer tokens in {counted(windows, 'record')}",
            "task": counted(windows, "item"),
        }
        title = f"How the predictions change when bbp {self._shown.summary}, over {over[self._kind]}."
        columns = {"block": list(map(str, self.blocks))}
        if self._kind == "task":
            title += f" The intact model gets {self['intact_accuracy'][0]:.1%} right."
            columns["accuracy"] = [f"{x:.1%}" for x in self["accuracy"]]
        intervals = zip(*self.interval("disagreement"), strict=True)
        columns |= {
            "predictions changed": [f"{x:.1%}" for x in self["disagreement"]],
            "95% interval": [f"{low:.1%} to {high:.1%}" if np.isfinite(low) else "" for low, high in intervals],
            "KL": [f"{x:.4f}" for x in self["kl"]],
            "NLL increase": [f"{x:.4f}" for x in self["nll_change"]],
        }
        notes = [f"There are no intervals, because {self._dependence}."] if self._dependence else []
        return "".join(render([from_columns(columns, title, notes)]))


def interior_disagreement(profile: Profile) -> Floats:
    """Give the bypass's disagreement without the first and last block, as the paper's statistics take it."""
    bypass = profile.of("bypass")
    return bypass["disagreement"][1:-1] if bypass._shown.ends else bypass["disagreement"]


def _name(intervention: Intervention) -> str:
    return str(Intervention(intervention.name, intervention.setting))


def _by_block(prefix: str, blocks: Sequence[int], values: Any) -> dict[str, float]:
    return {f"{prefix}/block_{block:02}": float(value) for block, value in zip(blocks, values, strict=True)}
