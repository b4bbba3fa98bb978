"""`bbp import`"""

from pathlib import Path

import click

from bbp.analyses.tables.formats import text_table
from bbp.cli.options import db_option
from bbp.cli.output import echo

EXAMPLE = Path(__file__).parents[2] / "studies" / "published-pythia-160m.csv"
CREDIT = "Measurements published by Tao, Cheng and Xie (arXiv:2610.01165)."
MARKS = {"point": ".", "comma": ","}


@click.command("import", short_help="Add measurements from a CSV file.")
@click.argument("file", metavar="[FILE.csv]", required=False, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--trajectory", metavar="NAME", help="The trajectory's name, in place of the file's.")
@click.option("--note", metavar="TEXT", help="Shown with the trajectory's results: a credit, say.")
@click.option("--decimal", type=click.Choice(list(MARKS)), help="The decimal mark, where the file leaves it in doubt.")
@click.option("--example", is_flag=True, help="Import the Pythia-160M figures of Tao, Cheng and Xie.")
@db_option
def command(
    db: Path, file: Path | None, trajectory: str | None, note: str | None, decimal: str | None, example: bool
) -> None:
    """Add pooled or per-window measurements, so that they can be analysed with no model.

    The file needs the columns trajectory, domain, step, block, positions and disagreements, and may
    have any other that `bbp export window_counts` writes. All of it is imported, or nothing.
    """
    from bbp.inputs.csv.measurements import read_measurements
    from bbp.store.importing import import_rows

    if example == (file is not None):
        raise click.UsageError("Give either a CSV file or --example.")
    if trajectory is not None and not trajectory.strip():
        raise click.UsageError("--trajectory is empty. Give a name.")
    if example:
        note = f"{CREDIT} {note}" if note else CREDIT
    path = file or EXAMPLE
    measurements = read_measurements(path, trajectory, MARKS.get(decimal or ""))
    tallies = import_rows(db, measurements, str(path), note)
    rows = [[name, f"{x['added']:,}", f"{x['completed']:,}", f"{x['unchanged']:,}"] for name, x in tallies.items()]
    echo(text_table(["trajectory", "rows added", "completed", "already there"], rows, left=1))
