"""Drawing the figures of bbp.db, and finding text that overlaps or leaves the page."""

from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

import pytest
from matplotlib.text import Text

from bbp.analyses.figures.choosing import FigureMaker
from bbp.analyses.figures.style import styled
from bbp.analyses.runner import AnalysisRunner, Selection
from bbp.store.database import open_database


@contextmanager
def maker(metric=None, **settings):
    with open_database(Path("bbp.db")) as db:
        yield FigureMaker(AnalysisRunner(db, Selection(metric=metric)), **settings)


def first_page(name, metric=None, **settings):
    with maker(metric, **settings) as figures:
        return next(figures.pages(name))


def drawn_texts(page):
    """The text and box of all that is drawn. Axes also hold labels for ticks beyond their limits."""
    found, original = {}, Text.draw

    def record(text, renderer):
        if text.get_visible() and text.get_text():
            found[id(text)] = text.get_text(), text.get_window_extent(renderer)
        original(text, renderer)

    with pytest.MonkeyPatch.context() as patch, styled():
        patch.setattr(Text, "draw", record)
        page.figure.draw_without_rendering()
    return list(found.values())


def faults(page):
    texts, edge = drawn_texts(page), page.figure.bbox
    outside = [text for text, box in texts if not (edge.contains(*box.min) and edge.contains(*box.max))]
    return outside + [(a, b) for (a, one), (b, other) in combinations(texts, 2) if one.fully_overlaps(other)]
