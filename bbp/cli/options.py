"""Options that several commands share."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from bbp.core.errors import BbpError
from bbp.core.settings import Resources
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


def take_resources(options: dict[str, Any]) -> Resources:
    """Removes the resource options from a command's."""
    return Resources(**{name: options.pop(name) for name in Resources.__annotations__})


def given_options() -> frozenset[str]:
    """The running command's parameters that the user typed."""
    context = click.get_current_context()
    return frozenset(x for x in context.params if context.get_parameter_source(x) is ParameterSource.COMMANDLINE)
