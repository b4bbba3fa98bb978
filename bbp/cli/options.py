"""Options that several commands share."""

from collections.abc import Callable, Iterable
from functools import reduce
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from bbp.core.errors import BbpError
from bbp.core.settings import TOKEN_DTYPES, USUAL_ITEMS, Evaluation, Resources
from bbp.core.shapes import DTYPE_BYTES
from bbp.core.sizes import parse_size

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


device_option = click.option("--device", default=Resources.device, metavar="NAME", help="auto, cpu, cuda or cuda:N.")
resource_options = together(
    device_option,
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


def take_resources(options: dict[str, Any]) -> Resources:
    """Remove the resource options from a command's, and return them."""
    return Resources(**{name: options.pop(name) for name in Resources.__annotations__})


def given_options() -> frozenset[str]:
    """Name the running command's parameters that the user typed."""
    context = click.get_current_context()
    return frozenset(x for x in context.params if context.get_parameter_source(x) is ParameterSource.COMMANDLINE)


def refuse_options(names: Iterable[str], where: str) -> None:
    """Refuse any of these parameters that the user typed, because it has no effect `where`."""
    unused = given_options().intersection(names)
    for parameter in click.get_current_context().command.params:
        if parameter.name in unused:
            raise click.UsageError(f"{parameter.opts[0]} has no effect {where}. Leave it out.")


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
    click.option(
        "--weights-key",
        metavar="KEY",
        help="The state dict to take, where a file holds several.  [default: state_dict, model or the like]",
    ),
    click.option(
        "--beside-adapter",
        type=click.Choice(["base", "merged"]),
        help="What whole weights in an adapter's folder are.  [default: as the base that it names shows]",
    ),
)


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


texts_option = click.option(
    "--text",
    "texts",
    multiple=True,
    metavar="[DOMAIN=]TEXT",
    help="A file or folder of text, records or token ids, - for standard input, or wikitext-2, gsm8k or humaneval."
    " Repeatable.  [default: the trajectory's stored texts, or else prose from Python's manual]",
)

TASK_HELP = "A file of items with choices or a target, or a task of lm-evaluation-harness."
tasks_option = click.option("--task", "tasks", multiple=True, metavar="[DOMAIN=]TASK", help=f"{TASK_HELP} Repeatable.")
items_option = click.option(
    "--items", type=int, metavar="N", help=f"How many items or records to draw.  [default: {USUAL_ITEMS} of a task]"
)
answers_option = click.option(
    "--answers-only", is_flag=True, help="Score only the assistant's turns, completions or labelled tokens of a text."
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
        type=click.Choice(TOKEN_DTYPES),
        help="Read a binary file of any name as token ids of this type.  [default: from the values in a .bin]",
    ),
    click.option(
        "--bos", metavar="ID|none", help="The token to put before each window of a text.  [default: the tokenizer's]"
    ),
)
