"""Panels of a fixed size, set in rows under a title and a legend, above a caption."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import import_module
from io import BytesIO
from itertools import accumulate
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from bbp.core.profiles import Unsupported
from bbp.report.figures import PLOTS
from bbp.report.figures.data import FigureData
from bbp.report.figures.panel import Panel
from bbp.report.figures.style import GREY, LINE, SIZE, TITLE_SIZE, styled, width, wrap

MOST_ROWS, MOST_REMARKS = 6, 12
SMALL, LARGE = (1.9, 1.4), (3.0, 2.0)  # a panel's axes, in inches
GAP, LEAST_WIDTH = 0.12, 4.0


class Page:
    def __init__(self, title: str, columns: int, size: tuple[float, float]) -> None:
        self.figure, self.title, self._columns, self._size = Figure(figsize=(1, 1)), title, columns, size
        self._canvas = FigureCanvasAgg(self.figure)
        self.panels: dict[int, list[Panel]] = {}  # by place in `cases`
        self.cases: list[FigureData] = []
        self.explanation = ""  # a figure says here what its marks mean
        self.left_out: list[str] = []

    def panel(self, case: FigureData, subtitle: str = "", *, scale: str | None = None) -> Panel:
        """A trajectory's panels with the same `scale` share their y limits."""
        if not self.cases or self.cases[-1] is not case:
            self.cases.append(case)
        panel = Panel(self.figure.add_axes((0, 0, *self._size)), self._size)  # the figure is an inch square for now
        panel.axes.set_title("\n".join(wrap(x, self._size[0] + 0.1) for x in (case.title, *subtitle.split("\n")) if x))
        panel.shared_scale = scale and (case.trajectory, scale)
        panel.remarks += [f"Left out: {row.note}." for row in case.find("left_out")]
        self.panels.setdefault(len(self.cases) - 1, []).append(panel)
        return panel

    def _arranged(self) -> list[list[Panel]]:
        rows: list[list[Panel]] = []
        for own in self.panels.values():
            if rows and len(rows[-1]) + len(own) <= self._columns:
                rows[-1] += own
            else:
                rows += [own[start : start + self._columns] for start in range(0, len(own), self._columns)]
        return rows

    def has_room(self, waiting: Sequence[FigureData]) -> bool:
        """For the next case; on a page that is half full, for all of a new trajectory's."""
        if not self.cases:
            return True
        rows, each = self._arranged(), len(self.panels[len(self.cases) - 1])
        is_new = waiting[0].trajectory != self.cases[-1].trajectory and 2 * len(rows) > MOST_ROWS
        wanted = sum(case.trajectory == waiting[0].trajectory for case in waiting) if is_new else 1
        return wanted * each <= (MOST_ROWS - len(rows) + 1) * self._columns - len(rows[-1])

    def _caption(self) -> list[str]:
        names = dict.fromkeys(case.trajectory for case in self.cases)
        owners: dict[str, dict[str, None]] = defaultdict(dict)
        for index, own in self.panels.items():
            for remark in (remark for panel in own for remark in panel.remarks):
                owners[remark][self.cases[index].trajectory] = None
        remarks = [text if own == names else f"{text[:-1]} ({', '.join(own)})." for text, own in owners.items()]
        remarks += [f"Not drawn: {reason}." for reason in self.left_out]
        remarks.sort(key=lambda text: "resampled" not in text)  # these are never cut
        most = max(MOST_REMARKS, sum("resampled" in text for text in remarks))
        remarks[most:] = [f"bbp stats gives {len(remarks) - most} more notes."] * (len(remarks) > most)
        notes = dict.fromkeys(f"{case.trajectory}: " * (len(names) > 1) + case.note for case in self.cases if case.note)
        return [text for text in (" ".join([self.explanation, *remarks]).strip(), *notes) if text]

    def _share_scales(self) -> None:
        groups = defaultdict(list)
        for panel in (panel for own in self.panels.values() for panel in own if panel.shared_scale):
            groups[panel.shared_scale].append(panel.axes)
        for group in groups.values():
            limits = np.array([axes.get_ylim() for axes in group])
            for axes in group:
                axes.set_ylim(limits.min(), limits.max())

    def _margins(self, panel: Panel) -> list[float]:
        """How far its text reaches beyond the axes: left, below, right, above."""
        outer = panel.axes.get_tightbbox(self._canvas.get_renderer()) or panel.axes.bbox  # type: ignore[no-untyped-call]
        return list(np.subtract(outer.extents, panel.axes.bbox.extents) * [-1, -1, 1, 1] / self.figure.dpi)

    def finish(self) -> "Page":
        """Measures each panel once and makes room for it, in less time than matplotlib's layout engines take."""
        self._share_scales()
        rows, (across, up) = self._arranged(), self._size
        margins = np.zeros((len(rows), max(map(len, rows)), 4))
        for index, row in enumerate(rows):
            margins[index, : len(row)] = list(map(self._margins, row))
        (left, _, right, _), (_, below, _, above) = margins.max(0).T, margins.max(1).T
        xs = list(accumulate(left + across + right + 2 * GAP, initial=GAP))
        xs[-1] -= GAP
        ys = list(accumulate(above + up + below + GAP, initial=0))  # downwards
        wide = max(xs[-1], LEAST_WIDTH)

        entries = {}
        for axes in self.figure.axes:
            entries.update({label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)})
        fitting = max(1, int((wide - 2 * GAP) / (max(map(width, entries), default=0) + 0.42)))
        title = wrap(self.title, (wide - 2 * GAP) / 1.15, TITLE_SIZE)  # bold is wider
        caption = "\n".join(wrap(text, wide - 2 * GAP) for text in self._caption())
        title_end = GAP + (title.count("\n") + 1) * TITLE_SIZE * LINE
        head = title_end + -(-len(entries) // fitting) * SIZE * LINE * 1.25 + GAP
        high = head + ys[-1] + (caption.count("\n") + 1) * SIZE * LINE + GAP

        self.figure.set_size_inches(wide, high)
        for index, row in enumerate(rows):
            for column, panel in enumerate(row):
                x, y = xs[column] + left[column] + (wide - xs[-1]) / 2, high - head - ys[index] - above[index] - up
                panel.axes.set_position((x / wide, y / high, across / wide, up / high))
        self.figure.text(GAP / wide, 1 - GAP / high, title, size=TITLE_SIZE, weight="bold", va="top")
        self.figure.text(GAP / wide, 1 - (head + ys[-1]) / high, caption, color=GREY, va="top", linespacing=1.2)
        if entries:
            corner = (GAP / wide, 1 - (title_end + 0.03) / high)
            look: dict[str, Any] = {"loc": "upper left", "borderaxespad": 0, "borderpad": 0, "columnspacing": 1.5}
            self.figure.legend(entries.values(), entries, bbox_to_anchor=corner, ncols=fitting, **look)
        return self

    def encode(self, kind: str, dpi: int = 200) -> bytes:
        """With no date in it, so that the same results give the same file."""
        buffer, dates = BytesIO(), {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
        with styled():
            self.figure.savefig(buffer, format=kind, dpi=dpi, metadata=dates.get(kind))
        return buffer.getvalue()


def pages(name: str, cases: Sequence[FigureData], left_out: list[str]) -> Iterator[Page]:
    """One at a time, to bound memory. Adds to `left_out` the cases that cannot be drawn, and why."""
    plot, draw = PLOTS[name], import_module(f"bbp.report.figures.{name}").draw
    waiting, columns = list(cases), 3 if plot.panels != 2 else 2 if len(cases) <= 3 else 4
    while waiting:
        intervention = str(cases[0].intervention)
        title = plot.title + f" ({intervention})" * (intervention != "bypass")
        with styled():
            page = Page(title, columns, LARGE if len(cases) * plot.panels <= 2 else SMALL)
            while waiting and page.has_room(waiting):
                case = waiting.pop(0)
                try:
                    draw(case, page)  # it refuses before it adds a panel
                except Unsupported as reason:
                    page.left_out.append(f"{case.title}: {reason}")
            left_out += page.left_out
            if not page.cases:
                return
            page.finish()
        yield page
