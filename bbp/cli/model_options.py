"""The options that say how a checkpoint becomes a model."""

import click

from bbp.cli.options import together
from bbp.core.settings import Evaluation
from bbp.core.shapes import DTYPE_BYTES

model_options = together(
    click.option(
        "--dtype", type=click.Choice(list(DTYPE_BYTES)), default=Evaluation.dtype, help="The model's precision."
    ),
    click.option(
        "--base",
        metavar="FOLDER|ID",
        help="The model that LoRA adapters apply to.  [default: the one that the adapter names]",
    ),
    click.option(
        "--config",
        metavar="FILE|FOLDER|ID",
        help="The config.json for weights saved without one.  [default: from their folder, or the one above]",
    ),
)
