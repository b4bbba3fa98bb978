"""Refusing a name that could mean two things: a file or folder of the user's, and something that bbp knows."""

from collections.abc import Sequence
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.inputs.data.corpora import ALIASES, is_corpus
from bbp.inputs.data.harness import has_task
from bbp.inputs.data.reading import name_texts


def require_one_meaning(texts: Sequence[str], tasks: Sequence[str], folder: Path = Path()) -> None:
    """Check `[DOMAIN=]SOURCE` arguments, whose relative paths start from `folder`."""
    other_names = ALIASES | {name: alias for alias, name in ALIASES.items()}
    for source in name_texts(texts, ()).values():
        if is_corpus(source) and (folder / source).exists():
            cure = f"write {other_names[source]}" if source in other_names else "rename yours"
            raise BbpError(
                f"{source} could be bbp's corpus of that name, or your own {(folder / source).absolute()}."
                f" For yours, write ./{source}. For the corpus, {cure}."
            )
    for source in name_texts(tasks, ()).values():
        if Path(source).stem == source and (folder / source).exists() and has_task(source):
            raise BbpError(
                f"{source} could be the task of lm-evaluation-harness, or your own {(folder / source).absolute()}."
                f" For yours, write ./{source}. For the task, rename yours."
            )
