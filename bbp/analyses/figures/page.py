"""Panels of a fixed size, set in rows under a title and a legend, above a caption."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import accumulate, chain, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from bbp.analyses.declaration import Plot
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.style import GREY, LINE, SIZE, TITLE_SIZE, styled, width, wrap
from bbp.core.estimates import LEFT_OUT
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS
from bbp.core.profiles import Unsupported

if TYPE_CHECKING:
    from bbp.analyses.figures.panel import Panel

MOST_ROWS, MOST_REMARKS = 6, 12
SMALL, LARGE = (1.9, 1.4), (3.0, 2.0)  # a panel's axes, in inches
GAP, LEAST_WIDTH = 0.12, 4.0
NARROWEST_COLUMN, ROOM_FOR_LABELS = 3.0, 1.35  # in a figure of a given width


@dataclass(frozen=True)
class Layout:
    """How wide a figure is, and whether it has a title and a caption."""

    is_bare: bool = False  # without the title and the caption, which the document around it gives
    width: float | None = None  # in inches, exactly; None: what the panels need


@dataclass(frozen=True)
class Omission:
    """What a figure could not show, and why."""

    place: str
    reason: str


class Page:
    """One matplotlib figure. A plot adds panels to it, and `finish` arranges them."""

    def __init__(self, title: str, columns: int, size: tuple[float, float], layout: Layout) -> None:
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure

        if layout.width:
            columns = max(1, min(columns, int(layout.width / NARROWEST_COLUMN)))
            across = layout.width / columns - ROOM_FOR_LABELS
            size = across, float(np.clip(0.72 * across, SMALL[1], 2.4))
        self.figure, self.title, self._columns, self._size = Figure(figsize=(1, 1)), title, columns, size
        self._canvas, self._layout = FigureCanvasAgg(self.figure), layout
        self.panels: dict[int, list[Panel]] = {}  # by place in `drawn`
        self.drawn: list[FigureData] = []
        self.explanation = ""  # a figure says here what its marks mean
        self.omissions: list[Omission] = []
        self.names_its_data = True  # in each panel's title
        self._row_tops: list[float] = []  # inches from the top

    def panel(self, data: FigureData, subtitle: str = "", *, scale: str | None = None) -> "Panel":
        """Add a panel. A trajectory's panels with the same `scale` share their y limits."""
        from bbp.analyses.figures.panel import Panel

        if not self.drawn or self.drawn[-1] is not data:
            self.drawn.append(data)
        panel = Panel(self.figure.add_axes((0, 0, *self._size)), self._size)  # the figure is an inch square for now
        lines = [data.title if self.names_its_data else "", *subtitle.split("\n")]
        panel.axes.set_title("\n".join(wrap(line, self._size[0] + 0.1) for line in lines if line))
        panel.shared_scale = scale and (data.trajectory, scale)
        panel.remarks += [f"Left out: {row.note}." for row in data.find(LEFT_OUT)]
        self.panels.setdefault(len(self.drawn) - 1, []).append(panel)
        return panel

    def _arranged(self) -> list[list["Panel"]]:
        rows: list[list[Panel]] = []
        for panels in self.panels.values():
            if rows and len(rows[-1]) + len(panels) <= self._columns:
                rows[-1] += panels
            else:
                rows += [panels[start : start + self._columns] for start in range(0, len(panels), self._columns)]
        return rows

    def has_room(self, waiting: Sequence[FigureData]) -> bool:
        """Say whether the next combination fits, or on a page that is half full, all of a new trajectory's."""
        if not self.drawn:
            return True
        rows, each = self._arranged(), len(self.panels[len(self.drawn) - 1])
        is_new = waiting[0].trajectory != self.drawn[-1].trajectory and 2 * len(rows) > MOST_ROWS
        wanted = sum(data.trajectory == waiting[0].trajectory for data in waiting) if is_new else 1
        return wanted * each <= (MOST_ROWS - len(rows) + 1) * self._columns - len(rows[-1])

    def captions(self, kind: str) -> list[str]:
        """Gather the panels' `legend`, `methods` or `remarks`. One that holds for only some trajectories names them."""
        names = dict.fromkeys(data.trajectory for data in self.drawn)
        owners: dict[str, dict[str, None]] = defaultdict(dict)
        for index, panels in self.panels.items():
            for text in (text for panel in panels for text in getattr(panel, kind)):
                owners[text][self.drawn[index].trajectory] = None
        return [text if some == names else f"{text[:-1]} ({', '.join(some)})." for text, some in owners.items()]

    def _caption(self) -> list[str]:
        methods = self.captions("methods")  # these are never cut
        remarks = self.captions("remarks") + [f"Not drawn: {x.place}: {x.reason}." for x in self.omissions]
        if len(remarks) > (room := max(0, MOST_REMARKS - len(methods))):
            remarks[room:] = [f"bbp stats gives {len(remarks) - room} more notes."]
        noted = {data.trajectory: data.note for data in self.drawn}
        is_shared = len(set(noted.values())) == 1
        notes = dict.fromkeys(note if is_shared else f"{name}: {note}" for name, note in noted.items() if note)
        return [text for text in (" ".join([self.explanation, *methods, *remarks]).strip(), *notes) if text]

    def _explain_means(self) -> None:
        for index, panels in self.panels.items():
            if (data := self.drawn[index]).mean_of:
                shown = f"Shown is the {data.combined_by} of {data.mean_of}."
                if any(panel.has_ranges for panel in panels):
                    shown += " Dotted lines span their range, which is no confidence interval."
                panels[0].legend.insert(0, shown)
                panels[0].methods.insert(0, shown)

    def _share_scales(self) -> None:
        panels = chain.from_iterable(self.panels.values())
        groups = grouped((panel.shared_scale, panel.axes) for panel in panels if panel.shared_scale)
        for group in groups.values():
            limits = np.array([axes.get_ylim() for axes in group])
            for axes in group:
                axes.set_ylim(limits.min(), limits.max())

    def _margins(self, panel: "Panel") -> list[float]:
        """Measure how far a panel's text reaches beyond its axes: left, below, right and above."""
        outer = panel.axes.get_tightbbox(self._canvas.get_renderer()) or panel.axes.bbox  # type: ignore[no-untyped-call]
        return list(np.subtract(outer.extents, panel.axes.bbox.extents) * [-1, -1, 1, 1] / self.figure.dpi)

    def finish(self) -> "Page":
        """Measure each panel once and make room for it, in less time than matplotlib's layout engines take."""
        self._explain_means()
        self._share_scales()
        rows, (across, up) = self._arranged(), self._size
        margins = np.zeros((len(rows), max(map(len, rows)), 4))
        for index, row in enumerate(rows):
            margins[index, : len(row)] = list(map(self._margins, row))
        (left, _, right, _), (_, below, _, above) = margins.max(0).T, margins.max(1).T
        if self._layout.width:
            across = (self._layout.width - (left + right).sum() - GAP * (2 * len(left) - 1)) / len(left)
        edge = GAP / 2 if self._layout.width else GAP
        xs = list(accumulate(left + across + right + 2 * GAP, initial=edge))
        xs[-1] -= 2 * GAP - edge
        ys = list(accumulate(above + up + below + GAP, initial=0))  # downwards
        wide = self._layout.width or max(xs[-1], LEAST_WIDTH)

        entries = {}
        for axes in (x for x in self.figure.axes if not x.get_legend()):
            entries.update({label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)})
        fitting = max(1, int((wide - 2 * GAP) / (max(map(width, entries), default=0) + 0.42)))
        title, caption, title_end, caption_height = "", "", 0.0, 0.0
        if not self._layout.is_bare:
            title = wrap(self.title, (wide - 2 * GAP) / 1.15, TITLE_SIZE)  # bold is wider
            caption = "\n".join(wrap(text, wide - 2 * GAP) for text in self._caption())
            title_end = GAP + (title.count("\n") + 1) * TITLE_SIZE * LINE
            caption_height = (caption.count("\n") + 1) * SIZE * LINE + GAP
        head = title_end + -(-len(entries) // fitting) * SIZE * LINE * 1.25 + GAP
        high = head + ys[-1] + caption_height
        self._row_tops = [0, *(head + y - GAP / 2 for y in ys[1:-1]), high]

        self.figure.set_size_inches(wide, high)
        for index, row in enumerate(rows):
            for column, panel in enumerate(row):
                x, y = xs[column] + left[column] + (wide - xs[-1]) / 2, high - head - ys[index] - above[index] - up
                panel.axes.set_position((x / wide, y / high, across / wide, up / high))
        if not self._layout.is_bare:
            self.figure.text(GAP / wide, 1 - GAP / high, title, size=TITLE_SIZE, weight="bold", va="top")
            self.figure.text(GAP / wide, 1 - (head + ys[-1]) / high, caption, color=GREY, va="top", linespacing=1.2)
        if entries:
            corner = (GAP / wide, 1 - (title_end + 0.03) / high)
            look: dict[str, Any] = {"loc": "upper left", "borderaxespad": 0, "borderpad": 0, "columnspacing": 1.5}
            self.figure.legend(entries.values(), entries, bbox_to_anchor=corner, ncols=fitting, **look)
        return self

    def encode(self, kind: str, dpi: int = 200) -> bytes:
        """Give the figure's file, with no date in it, so that the same results give the same bytes."""
        buffer, dates = BytesIO(), {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
        with styled():
            self.figure.savefig(buffer, format=kind, dpi=dpi, metadata=dates.get(kind))
        return buffer.getvalue()

    def compact_pngs(self, dpi: int, *, row_by_row: bool) -> list[bytes]:
        """Give PNGs with a palette, which take a third of the bytes. Single rows can flow to a web page's width."""
        from PIL import Image

        self.figure.set_dpi(dpi)
        with styled():
            self._canvas.draw()  # type: ignore[no-untyped-call]
        image = Image.fromarray(np.asarray(self._canvas.buffer_rgba())).convert("RGB")  # type: ignore[no-untyped-call]
        tops, pngs = self._row_tops if row_by_row else [0, self._row_tops[-1]], []
        for top, bottom in pairwise(tops):
            piece, buffer = (
                image.crop((0, round(top * dpi), image.width, min(image.height, round(bottom * dpi)))),
                BytesIO(),
            )
            piece.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(buffer, "png")
            pngs.append(buffer.getvalue())
        return pngs


def pages(plot: Plot, combinations: Sequence[FigureData], omissions: list[Omission], layout: Layout) -> Iterator[Page]:
    """Draw pages one at a time, to bound memory, and add to `omissions` the combinations that cannot be drawn."""
    waiting = list(combinations)
    columns = 3 if plot.panels != 2 else 2 if len(combinations) <= 3 else 4
    panels = len(combinations) * plot.panels
    while waiting:
        intervention = combinations[0].intervention
        title = plot.title if intervention == BYPASS else f"{plot.title} ({intervention})"
        with styled():
            page = Page(title, min(columns, panels), LARGE if panels <= 2 else SMALL, layout)
            page.names_its_data = not layout.is_bare or len(combinations) > 1
            while waiting and page.has_room(waiting):
                data = waiting.pop(0)
                try:
                    plot.draw(data, page)  # it refuses before it adds a panel
                except Unsupported as reason:
                    page.omissions.append(Omission(data.title, str(reason)))
            omissions += page.omissions
            if not page.drawn:
                return
            page.finish()
        yield page
