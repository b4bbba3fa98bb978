"""Whether a search that ranks with narrow repairs chooses as well as one that ranks with whole ones.

    python benchmarks/ranking.py MODEL TEXT [--drop N] [OPTIONS OF bbp prune]

Both searches' blocks get the same whole repair in the end, and are measured on the same windows.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from click.testing import CliRunner

from bbp import cli
from bbp.analyses.tables.formats import markdown_table
from bbp.prune import fitting


def search(arguments: list[str], fewest_columns: int) -> list[str]:
    """The blocks, the KL divergence and the perplexity ratio, where a narrow fit has at least so many columns."""
    with tempfile.TemporaryDirectory() as folder, patch.object(fitting, "FEWEST_COLUMNS", fewest_columns):
        command = ["prune", *arguments, "--repair", "--json", "--db", str(Path(folder, "bbp.db"))]
        result = CliRunner().invoke(cli.main, command, env={"BBP_CACHE": folder})
    if result.exit_code:
        sys.exit(result.output)
    pruning = json.loads(result.stdout)
    costs = [x for x in pruning["costs"] if x["method"] == "greedy"][-1]
    cells = ("{estimate:.3f} ({low:.3f} to {high:.3f})".format(**costs[x]) for x in ("kl", "perplexity_ratio"))
    return [", ".join(map(str, pruning["dropped"])), *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text")
    parser.add_argument("--drop", default="3")
    given, options = parser.parse_known_args()
    arguments = [given.model, "--text", given.text, "--drop", given.drop, *options]
    sizes = {"narrow": fitting.FEWEST_COLUMNS, "whole": sys.maxsize}
    rows = [[name, *search(arguments, size)] for name, size in sizes.items()]
    print(markdown_table(["Ranked with", "Blocks", "KL", "Perplexity ratio"], rows))


if __name__ == "__main__":
    main()
