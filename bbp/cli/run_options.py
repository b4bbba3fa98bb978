"""The options that say which checkpoints make a run, and what it is called."""

import click

from bbp.cli.options import together
from bbp.core.settings import Evaluation

run_options = together(
    click.option("--trajectory", metavar="NAME", help="The name to store under.  [default: the first source's]"),
    click.option("--run", default=Evaluation.run, metavar="NAME", help="Which training run of the trajectory this is."),
    click.option("--match", metavar="PATTERN", help="Only branches or checkpoint folders like this, as in 'stage1-*'."),
    click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave out checkpoints like this. Repeatable."),
    click.option("--count", type=int, help="Only this many of them, spread over training."),
    click.option(
        "--order",
        type=click.Choice(["names", "given"]),
        default=Evaluation.order,
        help="Read the training order from the checkpoints' names, or take the SOURCEs as given.",
    ),
)
