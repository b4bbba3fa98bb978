"""Options that several commands share."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

from bbp.errors import BbpError
from bbp.inputs.settings import Evaluation, Resources
from bbp.sizes import parse_size
from bbp.vocabulary import DTYPE_BYTES, RESPONSES

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


def size(_context: click.Context, _parameter: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else parse_size(text)
    except BbpError as error:
        raise click.BadParameter(str(error)) from None


def numbers(kind: type) -> Callable[[click.Context, click.Parameter, str], tuple[Any, ...]]:
    def parse(_context: click.Context, _parameter: click.Parameter, text: str) -> tuple[Any, ...]:
        try:
            return tuple(kind(part) for part in text.split(","))
        except ValueError:
            raise click.BadParameter(f"{text!r} is not numbers with commas between them.") from None

    return parse


def listed(values: tuple[Any, ...]) -> str:
    return ",".join(f"{value:g}" for value in values)


db_option = click.option(
    "--db",
    type=click.Path(dir_okay=False, path_type=Path),
    default="bbp.db",
    envvar="BBP_DB",
    show_envvar=True,
    help="The database.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

window_options = together(
    click.option("--tokenizer", metavar="SOURCE", help="The tokenizer, if not the checkpoint's or its folder's."),
    click.option(
        "--dtype",
        type=click.Choice(list(DTYPE_BYTES)),
        default=Evaluation.dtype,
        help="The model's precision.",
    ),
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
        help="The JSONL field with the text. Repeat to join fields.",
    ),
    click.option(
        "--max-text",
        default="8MB",
        callback=size,
        metavar="SIZE",
        help="Sample a longer text evenly down to this.",
    ),
)

resource_options = together(
    click.option("--device", default=Resources.device, metavar="NAME", help="auto, cpu, cuda or cuda:N."),
    click.option(
        "--max-memory",
        callback=size,
        metavar="SIZE",
        help="Budget on the device, such as 2GB. A larger model is streamed.",
    ),
    click.option("--batch-size", type=int, help="Windows per batch, if not what the memory allows."),
    click.option("--delete-downloads", is_flag=True, help="Delete each checkpoint that bbp downloads, after use."),
    click.option("--trust-remote-code", is_flag=True, help="Run the Python code that comes with a model."),
)

selection_options = together(
    click.option("--trajectory", metavar="NAME", help="Only this trajectory."),
    click.option("--metric", type=click.Choice(RESPONSES), help="The response.  [default: disagreement]"),
    click.option(
        "--intervention",
        default="bypass",
        metavar="NAME",
        help="bypass, attention, mlp or span:N; add +ends for the first and last blocks.",
    ),
)


def take_resources(options: dict[str, Any]) -> Resources:
    """Removes the resource options from a command's."""
    return Resources(**{name: options.pop(name) for name in Resources.__annotations__})
