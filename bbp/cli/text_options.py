"""The options that say how a text is read and cut into windows."""

import click

from bbp.cli.options import listed, numbers, size, together
from bbp.core.settings import Evaluation

texts_option = click.option(
    "--text",
    "texts",
    multiple=True,
    metavar="[DOMAIN=]TEXT",
    help="A file or folder of text, records or token ids, - for standard input, or wikitext-2, gsm8k or humaneval."
    " Repeatable.  [default: the trajectory's stored texts, or else prose from Python's manual]",
)

window_options = together(
    click.option("--tokenizer", metavar="SOURCE", help="The tokenizer, if not the checkpoint's or its folder's."),
    click.option("--windows-per-seed", default=Evaluation.windows_per_seed, help="Windows for each text seed."),
    click.option("--length", default=Evaluation.length, help="Predictions in a window."),
    click.option(
        "--text-seeds",
        default=listed(Evaluation.text_seeds),
        callback=numbers(int),
        metavar="N,...",
        help="Seeds that place the windows.",
    ),
    click.option(
        "--text-field",
        multiple=True,
        metavar="NAME",
        help="The field or column with the text. Repeat to join several.",
    ),
    click.option(
        "--max-text",
        default="8MB",
        callback=size,
        metavar="SIZE",
        help="Sample a longer text evenly down to this.",
    ),
    click.option(
        "--token-dtype",
        type=click.Choice(["uint16", "uint32"]),
        help="How a file of token ids with no header stores them.  [default: worked out from its values]",
    ),
)
