"""Public corpora, fetched once from a pinned address and checked by sha256."""

import hashlib
import http.client
import os
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from bbp.core.errors import BbpError, first_line
from bbp.core.files import cache_folder, write_atomically
from bbp.inputs.data import demo_text

HOST = "https://raw.githubusercontent.com"


@dataclass(frozen=True)
class Corpus:
    file: str
    path: str | None = None  # repository/commit/path
    sha256: str | None = None


CORPORA = {
    "wikitext-2": Corpus(
        "wikitext-2-valid.txt",
        "pytorch/examples/77f55b912142e11fcfdf5b530231fb9c52f181e8/word_language_model/data/wikitext-2/valid.txt",
        "f0737ed31fc1329026e95cb8b98e19c2a182c39c240ab909dc31abf2f8af58e8",
    ),
    "gsm8k": Corpus(
        "gsm8k-test.jsonl",
        "openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data/test.jsonl",
        "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
    ),
    "humaneval": Corpus(
        "HumanEval.jsonl.gz",
        "openai/human-eval/6d43fb980f9fee3c892a914eda09951f772ad10d/data/HumanEval.jsonl.gz",
        "b796127e635a67f93fb35c04f4cb03cf06f38c8072ee7cee8833d7bee06979ef",
    ),
    "hellaswag": Corpus("hellaswag_val.jsonl"),  # its home repository was taken down
}
ALIASES = {"general": "wikitext-2", "math": "gsm8k", "code": "humaneval"}


def is_corpus(name: str) -> bool:
    return name in CORPORA or name in ALIASES or name in demo_text.NAMES


def fetch(name: str) -> Path:
    corpus = CORPORA[ALIASES.get(name, name)]
    path = cache_folder() / "corpora" / corpus.file
    if path.exists():
        if corpus.sha256 not in (None, hashlib.sha256(path.read_bytes()).hexdigest()):
            raise BbpError(f"{path} is not the pinned {name} file: its sha256 differs. Delete it and run again.")
        return path
    if corpus.path is None:
        raise BbpError(
            f"bbp does not download HellaSwag. Pass your copy of its validation file as --text hella=FILE,"
            f" or put it at {path}."
        )
    address = f"{HOST}/{corpus.path}"
    try:
        if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "true", "yes"):
            raise OSError("HF_HUB_OFFLINE is set")
        with urllib.request.urlopen(address, timeout=30) as response:
            content = response.read()
        if hashlib.sha256(content).hexdigest() != corpus.sha256:
            raise OSError("what arrived has the wrong sha256")
    except (OSError, http.client.HTTPException) as error:
        raise BbpError(
            f"Cannot fetch {name} ({first_line(error)}). Download {address} elsewhere and put it at {path}."
        ) from None
    write_atomically(path, content)
    return path
