"""The `bbp` command. Each subcommand is a thin module that imports what is heavy when it runs."""

import atexit
import errno
import gc
import logging
import os
import signal
import sys
import threading
from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

import click

from bbp import __version__
from bbp.cli.output import echo
from bbp.core.errors import BbpError, printable
from bbp.engine.hardware import heap

# Each module of bbp.cli.commands defines `command`. The trailing _ of import_ only avoids a keyword.
COMMANDS = {x.name.rstrip("_"): x.name for x in iter_modules([str(Path(__file__).with_name("commands"))])}


class _StandardError(logging.Handler):
    """Writes notices and warnings without tearing a progress bar, and each only once: runs and arrivals repeat them."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        if record.getMessage() in self._said:
            return
        self._said.add(record.getMessage())
        prefix = "WARNING: " if record.levelno >= logging.WARNING else ""
        with tqdm.external_write_mode():
            echo(prefix + record.getMessage(), err=True)


def _import_sqlite_utils_alone() -> None:
    """It imports pandas where that is installed, which bbp never needs and which doubles the start-up time."""
    if "pandas" not in sys.modules:
        sys.modules["pandas"] = None  # type: ignore[assignment]
        try:
            import_module("sqlite_utils")
        finally:
            del sys.modules["pandas"]


@cache
def _set_up_process() -> None:
    """Make the settings that hold for a whole process. bbp's Python functions leave them to their caller."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages make reading and packing weights cheaper
    heap.keep_freed_memory()
    # torch and transformers make millions of lasting objects. Searching those slows both the start and the exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # which is how Slurm ends a job


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"bbp.cli.commands.{COMMANDS[cmd_name]}").command
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        """Refuse an option that takes one value and is given twice, of which click would keep only the last."""
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            given = command.make_parser(click.Context(command, ctx, name)).parse_args(list(rest))[2]
            for option in (x for x in given if isinstance(x, click.Option) and not (x.multiple or x.is_flag)):
                if given.count(option) > 1:
                    raise click.UsageError(f"{option.opts[0]} is given twice, and bbp {name} takes only one.")
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        log = logging.getLogger("bbp")
        handler = _StandardError()
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        try:
            _import_sqlite_utils_alone()
            _set_up_process()
            return super().invoke(ctx)
        except BbpError as error:
            raise click.ClickException(printable(str(error))) from error
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            raise click.UsageError(printable(" ".join(error.format_message().split()))) from error  # one line
        except OSError as error:
            if error.errno in (None, errno.EPIPE):
                raise
            where = f": {error.filename}" if error.filename else ""
            raise click.ClickException(printable(f"{error.strerror}{where}.")) from error
        except UnicodeEncodeError as error:  # an argument or a file's name, in which Python has kept the stray bytes
            shown = ascii(error.object[max(0, error.start - 60) : error.end + 60])
            raise click.ClickException(f"{shown} is not valid {error.encoding.upper()}. Change it.") from error
        except KeyboardInterrupt:
            echo("\nInterrupted. Finished work is kept; run the same command to go on.", err=True)
            ctx.exit(130)
        finally:
            log.removeHandler(handler)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 100},
)
@click.version_option(__version__)
def main() -> None:
    """Bypass one transformer block at a time, across a model's training checkpoints."""
