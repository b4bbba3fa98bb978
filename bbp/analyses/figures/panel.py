"""One set of axes, and the marks that result rows make on it."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm, CenteredNorm, Colormap, ListedColormap, LogNorm, Normalize
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullLocator
from numpy.typing import NDArray

from bbp.analyses.evidence import column
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.style import COLOURS, GREY, MARKERS, SIZE, shorten, width, wrap
from bbp.analyses.phrases import MINUS, Quantity, capitalized
from bbp.core.estimates import LEFT_OUT, Estimate
from bbp.core.profiles import Floats

SEQUENTIAL = colormaps["viridis"].with_extremes(bad="#BBBBBB")
DIVERGING = colormaps["RdBu"].with_extremes(bad="#BBBBBB")
LUMINANCE = np.array([0.3, 0.59, 0.11, 0])  # of red, green, blue and alpha
LINE = 1.3 * SIZE / 72  # the height of a line of text, in inches
MOST_VECTOR_CELLS = 5_000  # more make a PDF slow to open
WIDE = 10  # a largest value that is so many times the others flattens them on a linear scale
Places = Sequence[float] | NDArray[np.floating[Any]]


class Panel:
    """One set of axes, with the notes that its marks need in the caption."""

    def __init__(self, axes: Axes, size: tuple[float, float], title: str, data: FigureData, scale: str | None) -> None:
        self.axes = axes
        self.title = axes.set_title(title)
        self.size = size  # of the axes in inches, which decides how many labels fit
        self.data = data
        self.scale = scale  # panels with the same one get the same y axis, or their maps the same colours
        self.logarithmic = ""  # the kind of such a y axis, if it may have one
        self.mesh: ScalarMappable | None = None  # its map
        self._mapped: Quantity | None = None  # what the map's key is to show, once its scale is settled
        # What its points and intervals mean.
        self.methods = [f"Shown is the {data.combined_by} of {data.mean_of}."] if data.mean_of else []
        self.remarks = [f"Left out: {row.note}." for row in data.find(LEFT_OUT)]  # and what is undefined

    def room_for_labels(self) -> Floats:
        """Measure the width and the height that the text around the axes takes, in inches."""
        outer = self.axes.get_tightbbox(for_layout_only=True) or self.axes.bbox
        return np.subtract(outer.size, self.axes.bbox.size) / self.axes.figure.dpi

    def cite(self, rows: Sequence[Estimate], subject: str = "") -> None:
        """Note the rows' methods for the caption. `subject` names them, where a panel mixes several methods."""
        if self.data.mean_of and any(row.low is not None for row in rows):
            self.methods.append("Dotted lines show the lowest and the highest of them.")
        for method, is_defined, note in dict.fromkeys((x.method, x.estimate is not None, x.note) for x in rows):
            if method:
                self.methods.append(capitalized(f"{subject}: {method}." if subject else f"{method}."))
            if not is_defined:
                self.remarks.append(f"{subject or 'Some values'}: undefined, because {note}.")
            elif note:
                self.remarks.append(f"Note: {note}.")

    def measure(self, side: str, quantity: Quantity, limits: tuple[float, float] | None = None) -> None:
        """Label the numeric axis on this `side`, which is x or y."""
        self._numbers(getattr(self.axes, f"{side}axis"), quantity, side)
        if limits:
            self.axes.set(**{f"{side}lim": limits})

    def allow_logarithmic(self, *, from_zero: bool = False) -> None:
        """Let `share_scale` make its axis or colours logarithmic. `from_zero` is for values that may reach zero."""
        self.logarithmic = "symlog" if from_zero else "log"

    def _numbers(self, axis: Axis, quantity: Quantity, side: str) -> None:
        def text(value: float, _position: int) -> str:
            return f"{round(value * quantity.factor, 14):z,.7g}".replace("-", MINUS)

        axis.set_major_locator(MaxNLocator(int(self.size[0] / 0.5) if side == "x" else 6, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(text))
        self._label(axis, quantity.label, side)

    def _label(self, axis: Axis, label: str, side: str) -> None:
        room = self.size[side == "y"] + 0.1
        name, bracket, unit = label.partition(" (")
        parts = [label] if width(label) <= room or not bracket else [name, f"({unit}"]
        axis.set_label_text("\n".join(wrap(part, room) for part in parts))

    def whole_numbers(self, label: str, numbers: Sequence[int]) -> None:
        """Label an x axis of blocks, lags or counts."""
        most = int(self.size[0] / max(0.22, width(str(numbers[-1])) + 0.06))
        self.axes.xaxis.set_major_locator(MaxNLocator(most, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        self.axes.set_xlim(numbers[0] - 0.6, numbers[-1] + 0.6)
        self._label(self.axes.xaxis, label, "x")

    def steps(self, label: str, steps: Sequence[float], edges: Floats) -> None:
        """Label an x axis of training steps. It is logarithmic if most of them lie in its first tenth."""
        is_crowded = len(steps) > 4 and np.median(steps) - steps[0] < (steps[-1] - steps[0]) / 10
        self.axes.xaxis.set_major_locator(MaxNLocator(int(self.size[0] / 0.5), steps=[1, 2, 5, 10], integer=True))
        if is_crowded:
            self.axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(steps[1])), linscale=0.5)
        self.axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        self.axes.set(xlim=edges[[0, -1]], xlabel=label)

    def categories(self, side: str, label: str, names: Sequence[str], *, ordered: bool = False) -> None:
        """Put names at 0, 1, 2 and so on. `ordered` ones are users' names, of which some may go unlabelled."""
        self._names(getattr(self.axes, f"{side}axis"), side, label, names, ordered=ordered)
        self.axes.set(**{f"{side}lim": (-0.5, len(names) - 0.5)})

    def _names(self, axis: Axis, side: str, label: str, names: Sequence[str], *, ordered: bool) -> None:
        names = shorten(names) if ordered else names
        pitch = self.size[side == "y"] / len(names)
        longest = max(map(width, names)) + 0.04
        is_turned = side == "x" and longest > pitch and not (ordered and longest < 0.45 and len(names) > 10)
        step = ceil((longest if side == "x" and not is_turned else LINE) / pitch)
        last = len(names) - 1
        shown = sorted({0, *range(0, last - step + 1, step), last})
        axis.set_ticks(shown, [names[index] for index in shown], rotation=90 if is_turned else 0)
        self._label(axis, label, side)

    def points(
        self, x: Places, rows: Sequence[Estimate], label: str = "", series: int = 0, *, join: bool = False
    ) -> None:
        colour = COLOURS[series % len(COLOURS)]
        self.axes.plot(
            x,
            column(rows),
            color=colour,
            label=label,
            marker=MARKERS[series % len(MARKERS)],
            markersize=1.8 if len(rows) > 25 else None,
            linestyle="-" if join else "",
        )
        self._intervals(x, rows, colour, "")

    def bars(self, groups: Sequence[tuple[str, Sequence[Estimate]]], quantity: Quantity, subject: str = "") -> None:
        """Draw labelled series of shares side by side, at 0, 1, 2 and so on."""
        self.measure("y", quantity, (0, 1.1))
        each = 0.7 / len(groups)
        for series, (label, rows) in enumerate(groups):
            x = np.arange(len(rows)) + each * (series - (len(groups) - 1) / 2)
            self.axes.bar(
                x,
                column(rows),
                0.92 * each,
                color=COLOURS[series],
                label=label,
                hatch=("", "////", "....")[series],
                edgecolor="white",
                linewidth=0,
            )
            for place, row in zip(x, rows, strict=True):
                if row.estimate is not None:  # or a share of 0 would look like none
                    box = {"facecolor": "white", "linewidth": 0, "pad": 0.8}  # at the foot, away from any whisker's end
                    self.axes.text(place, 0.025, f"{100 * row.estimate:.0f}", ha="center", size=SIZE - 1, bbox=box)
            self._intervals(x, rows, "black", label.capitalize() or subject)

    def band(self, x: Places, rows: Sequence[Estimate], colour: Any) -> None:
        """Shade the rows' intervals."""
        edges = x if len(x) > 1 else [x[0] - 0.05, x[0] + 0.05]  # or a single block's band would have no width
        low, high = (np.broadcast_to(column(rows, end), len(edges)) for end in ("low", "high"))
        self.axes.fill_between(edges, low, high, color=colour, alpha=0.2, linewidth=0)

    def _intervals(self, x: Places, rows: Sequence[Estimate], colour: str, subject: str) -> None:
        # Not errorbar: a percentile interval need not contain its estimate.
        if any(row.low is not None for row in rows):
            style: Any = "-" if any(row.method for row in rows) else ":"  # a range over runs or texts has no method
            self.axes.vlines(x, column(rows, "low"), column(rows, "high"), color=colour, linewidth=0.9, linestyle=style)
        if missing := [place for place, row in zip(x, rows, strict=True) if row.estimate is None]:
            where = self.axes.get_xaxis_transform()  # marked, so that nobody reads a gap as zero
            self.axes.plot(
                missing, [0] * len(missing), "x", c=GREY, ms=5, transform=where, clip_on=False, label="undefined"
            )
        self.cite(rows, subject)

    def level(self, row: Estimate, label: str) -> None:
        if row.estimate is not None:
            self.axes.axhline(row.estimate, color=GREY, linestyle="--", linewidth=0.9, label=label)

    def from_zero(self, quantity: Quantity, limits: tuple[float, float] | None = None) -> None:
        """Label the y axis, and draw a line at zero, which the axis then includes."""
        self.axes.axhline(0, color="#999999", linewidth=0.6, zorder=0)
        self.measure("y", quantity, limits)

    def heat(
        self, x: Places, cells: Floats, quantity: Quantity, limits: tuple[float, float], *, numbered: bool = True
    ) -> None:
        """Draw a map of cells [y, x]. Limits on both sides of zero get colours that part there."""
        low, high = limits if limits[0] < limits[1] else (limits[0], limits[0] + 0.01)
        is_signed = low < 0 < high
        colours = DIVERGING if is_signed else SEQUENTIAL
        norm = CenteredNorm(halfrange=max(-low, high)) if is_signed else Normalize(low, high)
        spread = np.full((len(cells), int(x[-1] - x[0]) + 1), np.nan)  # blocks that were not measured keep columns
        spread[:, np.subtract(x, x[0])] = cells
        self._map(x[0], spread, colours, norm, quantity if numbered else None)
        self._mapped = quantity

    def banded_heat(self, cells: Floats, quantity: Quantity, bands: Sequence[float]) -> None:
        """Draw a map with one colour for each band of values, however wide the band is."""
        key = self._map(0, cells, SEQUENTIAL, BoundaryNorm(bands, SEQUENTIAL.N, clip=True), quantity)
        key.set_ticks(bands, [f"{band:g}".replace("-", MINUS) for band in bands])
        self._label(key, quantity.label, "y")

    def _map(self, first: float, cells: Floats, colours: Colormap, norm: Normalize, quantity: Quantity | None) -> Axis:
        """Draw cells [y, x] whose first column lies at `first`, and return the axis of their key.

        With a `quantity`, the cells show their values, if those fit.
        """
        mesh = self._mesh(np.arange(cells.shape[1] + 1) + first - 0.5, -0.5, cells, colours, norm)
        if quantity and self.size[0] / cells.shape[1] > 0.28:
            is_dark = mesh.to_rgba(cells) @ LUMINANCE < 0.5
            for y, x in np.argwhere(np.isfinite(cells)):
                self.axes.text(
                    first + x,
                    y,
                    quantity.number(round(cells[y, x], 2)),
                    ha="center",
                    va="center",
                    color="white" if is_dark[y, x] else "black",
                    size=SIZE - 1,
                    in_layout=False,
                )
        return self._key(mesh)

    def _mesh(self, edges: Places, bottom: float, cells: Floats, colours: Colormap, norm: Normalize) -> ScalarMappable:
        if np.isnan(cells).any():
            self.remarks.append("Grey cells have no value.")
        self.mesh = self.axes.pcolormesh(
            edges,
            np.arange(len(cells) + 1) + bottom,
            cells,
            cmap=colours,
            norm=norm,
            edgecolors="face",  # or PDF viewers show seams
            linewidth=0.1,
            rasterized=cells.size > MOST_VECTOR_CELLS,
        )
        return self.mesh

    def depth_map(self, edges: Places, first: int, cells: Floats, quantity: Quantity) -> None:
        """Draw cells [block, x] from this `first` block up. `edges` bound the columns."""
        self._key(self._mesh(edges, first - 0.5, cells, SEQUENTIAL, Normalize(min(0, np.nanmin(cells)))))
        self._mapped = quantity
        self.axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
        self.axes.set_ylabel("Block")

    def colour_key(self, label: str, names: Sequence[str]) -> list[Any]:
        """Give a colour for each of a series of checkpoints, and draw a key that holds any number of them."""
        colours = _series_colours(len(names))
        axis = self._key(ScalarMappable(Normalize(-0.5, len(names) - 0.5), ListedColormap(colours)))
        self._names(axis, "y", label, names, ordered=True)
        return colours

    def line_key(self, label: str, names: Sequence[str]) -> list[Any]:
        """Do as `colour_key` does, but with a legend, which suits a few checkpoints."""
        colours = _series_colours(len(names))
        lines = [Line2D([], [], color=colour, linewidth=1.6) for colour in colours]
        self.side_legend(lines[::-1], names[::-1], capitalized(label.partition("(")[2].removesuffix(")")))
        return colours

    def side_legend(self, lines: Sequence[Line2D], names: Sequence[str], title: str = "") -> None:
        """Name these lines beside the panel. Other labelled marks still go into the page's legend."""
        spacing: dict[str, Any] = {"handlelength": 1.1, "handletextpad": 0.5, "borderpad": 0, "borderaxespad": 0}
        place: dict[str, Any] = {
            "loc": "upper left",
            "bbox_to_anchor": (1 + 0.06 / self.size[0], 1),
            "alignment": "left",
        }
        self.axes.add_artist(Legend(self.axes, lines, shorten(names), title=title, **place, **spacing)).set_clip_on(
            False
        )

    def number_key(self) -> None:
        """Put the numbers and the label on the key of its map."""
        if self.mesh and self.mesh.colorbar and self._mapped:
            key = self.mesh.colorbar.ax.yaxis
            self._numbers(key, self._mapped, "y")
            if isinstance(self.mesh.norm, LogNorm):
                _powers_of_ten(key, np.divide(*self.mesh.get_clim()[::-1]))

    def _key(self, colours: ScalarMappable) -> Axis:
        key = self.axes.inset_axes((1 + 0.06 / self.size[0], 0, 0.07 / self.size[0], 1))
        self.axes.figure.colorbar(colours, cax=key)
        key.minorticks_off()
        key.spines["outline"].set_visible(False)
        return key.yaxis


def _series_colours(count: int) -> list[Any]:
    return list(SEQUENTIAL(np.linspace(0.8, 0, count)))  # its yellow end is faint on white


def _powers_of_ten(axis: Axis, span: float) -> None:
    """Put the ticks of a logarithmic axis whose ends are this many times apart."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 100 else (1,), numticks=7))
    axis.set_minor_locator(NullLocator())


def share_scale(panels: Sequence[Panel]) -> None:
    """Give the panels' maps the same colours, or else the panels one y axis. Either may become logarithmic."""
    if meshes := [x.mesh for x in panels if x.mesh]:
        limits = np.array([mesh.get_clim() for mesh in meshes])
        values = _flattened(panels[0].logarithmic, [mesh.get_array() for mesh in meshes])
        for panel, mesh in zip(panels, meshes, strict=True):
            mesh.set_clim(limits.min(), limits.max())
            if values.size and limits.min() >= 0:
                mesh.set_norm(LogNorm(max(values.min(), values.max() / 1e6), values.max(), clip=True))
            panel.number_key()
        return
    lines = (line for x in panels for line in x.axes.lines if line.get_transform() == x.axes.transData)
    if (values := _flattened(panels[0].logarithmic, [line.get_ydata() for line in lines])).size:
        for panel in panels:
            _make_logarithmic(panel, values)
    limits = np.array([x.axes.get_ylim() for x in panels])
    for panel in panels:
        panel.axes.set_ylim(limits.min(), limits.max())


def _flattened(kind: str, arrays: Sequence[Any]) -> Floats:
    """Give the positive values if the largest would flatten the others on a linear scale, and otherwise none."""
    values: Floats = np.concatenate([[], *(np.asarray(x, np.float64).ravel() for x in arrays)])
    values = values[np.isfinite(values) & (values > 0)]
    is_wide = kind and values.size and values.max() > WIDE * (values.min() if kind == "log" else np.median(values))
    return values if is_wide else values[:0]


def _make_logarithmic(panel: Panel, values: Floats) -> None:
    formatter = panel.axes.yaxis.get_major_formatter()
    if panel.logarithmic == "log":
        panel.axes.set_yscale("log")
        _powers_of_ten(panel.axes.yaxis, values.max() / values.min())
    else:  # which is linear near zero
        panel.axes.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(np.quantile(values, 0.25))), linscale=0.5)
        panel.axes.autoscale(axis="y")
    panel.axes.yaxis.set_major_formatter(formatter)
