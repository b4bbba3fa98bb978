"""`bbp merge`"""

from pathlib import Path

import click

from bbp.analyses.tables.formats import text_table
from bbp.cli.options import db_option
from bbp.cli.output import echo
from bbp.core.errors import BbpError


@click.command("merge", short_help="Add the measurements of other databases.")
@click.argument(
    "others", metavar="OTHER.db...", nargs=-1, required=True, type=click.Path(dir_okay=False, path_type=Path)
)
@db_option
def command(db: Path, others: tuple[Path, ...]) -> None:
    """Add the measurements of other databases, such as shards, to this one.

    All of them are merged, or on a conflict none. The others are only read. Pruning results are
    copied, but statistics are not: run `bbp stats` afterwards.
    """
    from bbp.store.merge import merge

    # A pattern such as *.db takes in the target too.
    sources = [other for other in others if not (db.exists() and other.exists() and other.samefile(db))]
    if not sources:
        raise BbpError(f"{db} cannot be merged into itself. Name the database to merge into with --db.")
    tallies = zip(sources, merge(db, sources), strict=True)
    rows = [[str(source), f"{added:,}", f"{shared:,}"] for source, (added, shared) in tallies]
    echo(text_table(["database", "rows added", "already there"], rows, left=1))
