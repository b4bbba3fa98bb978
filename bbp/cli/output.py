"""Printing for people."""

import click

from bbp.core.errors import printable


def echo(text: object = "", *, err: bool = False) -> None:
    """Print a line. Names from users' files may be in it, so control characters are shown and not obeyed."""
    click.echo(printable(str(text)), err=err)  # noqa: TID251
