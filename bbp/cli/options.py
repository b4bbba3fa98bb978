"""Making the commands' options from the declarations of their settings."""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from bbp.core.declaring import FLAG, NUMBER, SIZE, WHOLE, Setting, declared

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


db_option = click.option(
    "--db",
    type=click.Path(dir_okay=False, path_type=Path),
    default="bbp.db",
    envvar="BBP_DB",
    show_envvar=True,
    help="The database.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def options_for(name: str, *groups: type, **helps: str) -> Decorator:
    """Give the command of this name an option for each setting of these dataclasses that it takes.

    `helps` replace the help of settings that have another meaning in this command.
    """
    options = [
        _option(key, setting, getattr(group, key), helps.get(key))
        for group in groups
        for key, setting in declared(group).items()
        if setting.commands is None or name in setting.commands
    ]
    return together(*options)


def _option(name: str, setting: Setting, default: Any, other_help: str | None) -> Decorator:
    kind: Any = {WHOLE: int, NUMBER: float}.get(setting.type, str)
    form: dict[str, Any] = {"type": click.Choice(list(setting.choices)) if setting.choices else kind}
    help_text, marker, usual = setting.help.partition("  [default")
    if setting.type is FLAG:
        form = {"is_flag": True}
    elif setting.several == "repeated":
        form["multiple"] = True
        help_text += " Repeatable."
    elif setting.several == "commas":
        form = {"callback": partial(_numbers, kind), "default": default and ",".join(f"{x:g}" for x in default)}
    elif default is not None:
        form["default"] = setting.type.show(default) if setting.type is SIZE else default
    help_text = other_help or help_text + marker + usual
    return click.option(setting.flag(name), *setting.other_flags, name, metavar=setting.metavar, help=help_text, **form)


def _numbers(kind: type, _context: click.Context, _parameter: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else tuple(kind(part) for part in text.split(","))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not numbers with commas between them.") from None


def given_options() -> dict[str, Any]:
    """Give the values of the running command's parameters that the user typed."""
    context = click.get_current_context()
    return {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }


def refuse_options(names: Iterable[str], where: str) -> None:
    """Refuse any of these parameters that the user typed, because it has no effect `where`."""
    unused = given_options().keys() & set(names)
    for parameter in click.get_current_context().command.params:
        if parameter.name in unused:
            raise click.UsageError(f"{parameter.opts[0]} has no effect {where}. Leave it out.")
