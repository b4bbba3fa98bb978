"""Panels in rows, under a title and a legend and above a caption. matplotlib's constrained layout places them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import chain, zip_longest
from typing import TYPE_CHECKING

import numpy as np

from bbp.analyses.declaration import Plot
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.style import GREY, SIZE, TITLE_SIZE, styled, width, wrap
from bbp.analyses.phrases import QUANTITIES, listed
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS
from bbp.core.profiles import Unsupported

if TYPE_CHECKING:
    from matplotlib.artist import Artist

    from bbp.analyses.figures.panel import Panel

MOST_ROWS = 6
MOST_REMARKS = 10
# Sizes are in inches.
SMALL = (1.9, 1.4)  # a panel's axes
LARGE = (3.0, 2.0)
STACKED = (5.0, 1.15)
PAD = 0.09  # around each panel, the legend and the caption
LEAST_WIDTH = 4.0
NARROWEST_COLUMN = 3.0  # this and the next are for a figure of a given width
ROOM_FOR_LABELS = 1.35


@dataclass(frozen=True)
class Layout:
    """How wide a figure is, and whether it has a title and a caption."""

    is_bare: bool = False  # without the title and the caption, which the document around it gives
    width: float | None = None  # in inches, exactly; None: what the panels need


class Page:
    """One matplotlib figure. A plot adds panels to it, and `finish` arranges them."""

    def __init__(
        self,
        title: str,
        columns: int,
        size: tuple[float, float],
        layout: Layout,
        combinations: int,
        caption: str = "",
        *,
        is_stacked: bool = False,
    ) -> None:
        """`size` is that of a panel's axes. `combinations` counts the runs and texts on all the figure's pages.

        If it `is_stacked`, each of those has a column of panels, and not a row.
        """
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure, SubplotParams

        if layout.width:
            columns = max(1, min(columns, int(layout.width / NARROWEST_COLUMN)))
            across = layout.width / columns - ROOM_FOR_LABELS
            size = across, size[1] if is_stacked else float(np.clip(0.72 * across, SMALL[1], 2.4))
        # For now each panel fills the figure, so that its labels are measured at its own size.
        self.figure = FigureCanvasAgg(Figure(figsize=size, subplotpars=SubplotParams(0, 0, 1, 1))).figure
        self.panels: dict[FigureData, list[Panel]] = {}
        self.omissions: dict[str, str] = {}  # what could not be drawn, and why
        self._title = title
        self._caption = caption
        self._columns = columns
        self._size = size
        self._layout = layout
        self._is_stacked = is_stacked
        self._names_its_data = not layout.is_bare or combinations > 1

    def panel(self, data: FigureData, subtitle: str = "", *, scale: str | None = None) -> "Panel":
        """Add a panel. Those with the same `scale` share their y axis, if their data's `scale_group` is the same."""
        from bbp.analyses.figures.panel import Panel

        lines = [
            data.title if self._names_its_data and not (self._is_stacked and data in self.panels) else "",
            *subtitle.split("\n"),
        ]
        title = "\n".join(wrap(line, self._size[0] + PAD / 2) for line in lines if line)
        panel = Panel(self.figure.add_subplot(), self._size, title, data, scale)
        self.panels.setdefault(data, []).append(panel)
        return panel

    def rows(self) -> list[list["Panel"]]:
        """Set the panels in rows. Those of one run and text stay together, or else begin a row."""
        if self._is_stacked:
            return [list(filter(None, row)) for row in zip_longest(*self.panels.values())]
        rows: list[list[Panel]] = []
        for panels in self.panels.values():
            if rows and len(rows[-1]) + len(panels) <= self._columns:
                rows[-1] += panels
            else:
                rows += [panels[start : start + self._columns] for start in range(0, len(panels), self._columns)]
        return rows

    def has_room(self) -> bool:
        """Say whether the panels of another run or text would fit."""
        if self._is_stacked:
            return len(self.panels) < self._columns
        rows = self.rows()
        return len(rows) < MOST_ROWS or len(rows[-1]) + max(map(len, self.panels.values())) <= self._columns

    def _gathered(self, kind: str) -> Iterator[str]:
        """Gather one kind of the panels' notes. A note that holds for only some trajectories names them."""
        panels = chain.from_iterable(self.panels.values())
        owners = grouped((text, panel.data.trajectory) for panel in panels for text in getattr(panel, kind))
        everyone = {data.trajectory for data in self.panels}
        for text, names in owners.items():
            yield text if set(names) == everyone else f"{text[:-1]} ({', '.join(dict.fromkeys(names))})."

    def notes(self) -> list[str]:
        """Say what the intervals mean, and then what is not drawn, left out or undefined."""
        not_drawn = [f"Not drawn: {describe_omissions(self.omissions)}."] if self.omissions else []
        remarks = [*not_drawn, *self._gathered("remarks")]
        if len(remarks) > MOST_REMARKS:
            remarks[MOST_REMARKS:] = [f"bbp stats gives {len(remarks) - MOST_REMARKS} more notes."]
        return [*self._gathered("methods"), *remarks]

    def _footnotes(self) -> list[str]:
        is_shared = len({data.note for data in self.panels}) == 1
        sources = dict.fromkeys(x.note if is_shared else f"{x.trajectory}: {x.note}" for x in self.panels if x.note)
        return [text for text in (" ".join([self._caption, *self.notes()]).strip(), *sources) if text]

    def finish(self) -> "Page":
        """Make the figure large enough for its panels and its text, and lay it out."""
        from matplotlib.layout_engine import ConstrainedLayoutEngine

        self._share_scales()
        rows = self.rows()
        grid = self.figure.add_gridspec(len(rows), max(map(len, rows)))
        needed = np.zeros((grid.nrows, grid.ncols, 2))  # each panel's width and height
        for index, row in enumerate(rows):
            for place, panel in enumerate(row):
                column = list(self.panels).index(panel.data) if self._is_stacked else place
                needed[index, column] = self._size + panel.room_for_labels() + 2 * PAD
                panel.axes.set_subplotspec(grid[index, column])
        inches = self._layout.width or max(needed[..., 0].max(0).sum(), LEAST_WIDTH)
        self.figure.set_size_inches(inches, needed[..., 1].max(1).sum() + self._add_text(inches))
        # Run once, since an engine that stays attached would run again for every file.
        ConstrainedLayoutEngine(w_pad=PAD, h_pad=PAD, wspace=0, hspace=0).execute(self.figure)
        for panel in (row[-1] for row in rows):  # the layout ignores how wide a title is
            overhang = panel.title.get_window_extent().x1 - (inches - PAD / 2) * self.figure.dpi
            panel.title.set_x(-max(0, overhang) / panel.axes.bbox.width)
        return self

    def _share_scales(self) -> None:
        from bbp.analyses.figures.panel import share_scale

        panels = list(chain.from_iterable(self.panels.values()))
        kinds = (((x.data.scale_group, x.scale or id(x), x.mesh and x.mesh.cmap.name), x) for x in panels)
        for group in grouped(kinds).values():
            share_scale(group)
        labels = {data: own[-1].axes.get_xlabel() for data, own in self.panels.items()}
        for group in grouped(((x.data.scale_group, labels[x.data]), x) for x in panels if self._is_stacked).values():
            limits = np.array([panel.axes.get_xlim() for panel in group])
            for panel in group:
                panel.axes.set_xlim(limits.min(), limits.max())

    def _add_text(self, inches: float) -> float:
        """Add the title, the legend and the caption to a figure of this width, and return the height that they take."""
        entries: dict[str, Artist] = {}
        for axes in (x for x in self.figure.axes if not x.get_legend()):
            handles, labels = axes.get_legend_handles_labels()
            entries.update(zip(labels, handles, strict=True))
        room = inches - 2 * PAD
        # The title is the legend's, because the layout would put a figure's own title on top of the legend.
        title = None if self._layout.is_bare else wrap(self._title, room / 1.15, TITLE_SIZE)  # bold is wider
        texts: list[Artist] = []
        if title or entries:
            columns = max(1, int(room / (max(map(width, entries), default=0) + 0.42)))
            texts.append(
                self.figure.legend(
                    entries.values(),
                    entries,
                    loc="outside upper left",
                    ncols=columns,
                    title=title,
                    title_fontproperties={"size": TITLE_SIZE, "weight": "bold"},
                    alignment="left",
                    borderpad=0,
                    borderaxespad=PAD * 72 / SIZE,
                    columnspacing=1.5,
                )
            )
        if not self._layout.is_bare:
            caption = "\n".join(wrap(text, room) for text in self._footnotes())
            texts.append(self.figure.supxlabel(caption, x=PAD / inches, ha="left", size=SIZE, color=GREY))
        return sum(text.get_window_extent().height / self.figure.dpi + 2 * PAD for text in texts)

    def encode(self, kind: str, dpi: int = 200) -> bytes:
        """Give the figure's file, with no date in it, so that the same results give the same bytes."""
        buffer = BytesIO()
        dates = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
        with styled():
            self.figure.savefig(buffer, format=kind, dpi=dpi, metadata=dates.get(kind))
        return buffer.getvalue()


def describe_omissions(omissions: dict[str, str]) -> str:
    """Say what was left out and why. Places with the same reason are named together."""
    places = grouped((reason, place) for place, reason in omissions.items())
    return ". ".join(f"{listed(names)}: {reason}" for reason, names in places.items())


def pages(plot: Plot, combinations: Sequence[FigureData], omissions: dict[str, str], layout: Layout) -> Iterator[Page]:
    """Draw pages one at a time, to bound memory, and add to `omissions` the combinations that cannot be drawn."""
    waiting = list(combinations)
    columns = 3 if plot.panels != 2 else 2 if len(combinations) <= 3 else 4
    panels = len(combinations) * plot.panels
    size = LARGE if panels <= 2 else SMALL
    if plot.is_stacked:
        size = STACKED if panels == 1 else (LARGE[0], STACKED[1])
    while waiting:
        title = plot.title if waiting[0].intervention == BYPASS else f"{plot.title} ({waiting[0].intervention})"
        caption = plot.caption.format(metric=QUANTITIES[waiting[0].metric].name)
        with styled():
            page = Page(
                title, min(columns, panels), size, layout, len(combinations), caption, is_stacked=plot.is_stacked
            )
            while waiting and page.has_room():
                data = waiting.pop(0)
                try:
                    plot.draw(data, page)  # it refuses before it adds a panel
                except Unsupported as reason:
                    page.omissions[data.title] = str(reason)
            omissions.update(page.omissions)
            if not page.panels:
                return
            page.finish()
        yield page
