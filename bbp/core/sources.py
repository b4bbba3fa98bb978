"""Where a text or a task comes from."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class DataSource:
    """A text or a task that the user has named, and what that name turned out to be.

    `form` is a named "corpus", a task of lm-evaluation-"harness", "files" on the disk, or a "pipe" that can be read
    only once. `address` is the name, the full path, or - for standard input. `bbp.inputs.data.sources` makes these.
    """

    domain: str
    is_task: bool
    form: Literal["corpus", "harness", "files", "pipe", "self"]
    address: str
    is_prompts: bool = False  # the model's replies to it are measured. Of the form "self", it writes the prompts too.
