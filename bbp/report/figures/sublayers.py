"""Attention and MLP beside the whole block."""

from bbp.report.figures import interventions
from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page


def draw(data: FigureData, page: Page) -> None:
    interventions.draw(data, page, {"bypass": "whole block", "attention": "attention", "mlp": "MLP"})
