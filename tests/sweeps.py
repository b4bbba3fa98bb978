"""What the tests of `bbp eval` share."""

import subprocess
import sys
from pathlib import Path

from tiny import SMALL, query

TEXT = ["--text", "text.txt", *SMALL]


def rows(db="bbp.db"):
    return query("SELECT * FROM window_counts ORDER BY trajectory, run, domain, stage, step, block, window", db=db)


def measured(db="bbp.db"):
    """The checkpoints that have whole profiles, in training order."""
    return [name for (name,) in query("SELECT checkpoint FROM profiles GROUP BY run, stage, step", db=db)]


def refusal(result):
    """The message of a command that failed with one line, and printed nothing else."""
    assert result.stdout == ""
    (line,) = result.stderr.strip().splitlines()
    assert line.startswith("Error: ")
    return line


def stored_files():
    return sorted(path.name for path in Path().glob("*.db*"))


def watch_loads(monkeypatch):
    """A list that gains a checkpoint folder's name whenever its weights are loaded."""
    from bbp.engine import loading

    loads, load = [], loading.load_weights

    def watched(outline, files, *arguments, **options):
        loads.append(files[0].parent.name)
        return load(outline, files, *arguments, **options)

    monkeypatch.setattr(loading, "load_weights", watched)
    return loads


def in_new_process(prelude, *arguments):
    """Run some Python and then bbp."""
    program = f"{prelude}\nfrom bbp.cli import main\nmain()"
    return subprocess.run([sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True)


WITHOUT_TORCH = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None"
