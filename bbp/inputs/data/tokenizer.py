"""Finding a tokenizer, and refusing one that would give wrong ids without an error."""

import hashlib
import json
import re
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bbp.core.declaring import option
from bbp.core.errors import BbpError, CheckpointError, first_line

VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model", "*.tiktoken")
CHAT_TEMPLATE = "chat_template.jinja"
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    CHAT_TEMPLATE,
)
TEMPLATE_DATE = datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def has_tokenizer(folder: Path) -> bool:
    """Say whether a folder has a tokenizer's files, without which transformers makes up an empty one.

    ByT5's needs no vocabulary.
    """
    return any(any(folder.glob(pattern)) for pattern in (*VOCABULARY_FILES, "tokenizer_config.json"))


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer's files, which are loaded only when they are needed."""

    source: str
    folder: Path
    trust_remote_code: bool = False
    template: Path | None = None  # a chat template that lies elsewhere, and replaces its own

    @classmethod
    def in_memory(cls, loaded: Any) -> "Tokenizer":
        """Wrap a transformers tokenizer that the caller has loaded. It has no files, so its vocabulary is hashed."""
        tokenizer = cls(getattr(loaded, "name_or_path", "") or "a tokenizer in memory", Path())
        vars(tokenizer).update(loaded=loaded)
        vars(tokenizer).update(sha256=tokenizer.vocabulary_sha256)
        return tokenizer

    @cached_property
    def vocabulary_sha256(self) -> str:
        return hashlib.sha256(json.dumps(self.loaded.get_vocab(), sort_keys=True).encode()).hexdigest()

    @cached_property
    def sha256(self) -> str:
        files = sorted({path for pattern in TOKENIZER_FILES for path in self.folder.glob(pattern)})
        files += [self.template] if self.template else []
        return hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in files)).hexdigest()

    @cached_property
    def loaded(self) -> Any:
        from transformers import AutoTokenizer

        try:
            # mistral-common, where it is installed, would take the place of a tokenizer.json and its chat template.
            has_both = all((self.folder / name).exists() for name in ("tekken.json", "tokenizer.json"))
            options = {"mistral_format": False} if has_both else {}
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code, **options)
            if self.template:
                tokenizer.chat_template = self.template.read_text(encoding="utf-8")
        except Exception as error:  # the tokenizers library raises bare Exceptions
            cure = "--trust-remote-code" if "trust_remote_code" in str(error) else f"another with {option('tokenizer')}"
            raise CheckpointError(
                f"The tokenizer of {self.source} does not load ({first_line(error)[:120]}). Pass {cure}."
            ) from error
        added = () if callable(table := tokenizer.added_tokens_decoder) else table  # mistral-common's has none
        if not set(tokenizer.get_vocab().values()) - {*tokenizer.all_special_ids, *added}:
            raise CheckpointError(
                f"The tokenizer of {self.source} is empty. Name a whole one with {option('tokenizer')}."
            )
        return tokenizer

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.loaded(text, add_special_tokens=False, truncation=False, verbose=False)["input_ids"]
        return ids

    def encode_marked(self, text: str, is_marked: NDArray[np.bool_]) -> tuple[list[int], list[bool]]:
        """Encode a text, and say of each token whether it has any of the marked characters."""
        if not self.loaded.is_fast:  # it gives no offsets, so each border is found by encoding the text up to it
            ids = self.encode(text)
            borders = np.flatnonzero(np.diff(is_marked, prepend=False, append=False))
            counts = [len(commonprefix([self.encode(text[:x]), ids])) for x in borders]  # noqa: RUF071
            return ids, (np.searchsorted(counts, np.arange(len(ids)), "right") % 2 == 1).tolist()
        encoded = self.loaded(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
        before = np.cumsum([0, *is_marked])
        # A tokenizer may trim a token's offsets of white space, even to nothing.
        return encoded["input_ids"], (before[ends] > before[np.minimum(starts, np.maximum(ends - 1, 0))]).tolist()

    @cached_property
    def opening(self) -> tuple[int, ...]:
        """The tokens that this tokenizer puts before every text: a BOS token, several as in GLM-4, or none."""
        usual = self.loaded("a")["input_ids"]
        plain = self.encode("a")
        return next((tuple(usual[:x]) for x in range(len(usual)) if usual[x : x + len(plain)] == plain), ())

    def with_opening(self, ids: list[int]) -> tuple[int, ...]:
        """Put the `opening` before these ids, unless they begin with it."""
        return tuple(ids) if tuple(ids[: len(self.opening)]) == self.opening else (*self.opening, *ids)

    def chat(self, messages: list[Any], /, **options: Any) -> str:
        """Write messages out. The `options` have the `chat_template`, and any `tools`."""
        return str(self.loaded.apply_chat_template(messages, tokenize=False, **options))

    def chat_template(self, tools: Any = None, *, as_trained: bool = False) -> str:
        """Give the chat template. `as_trained` gives the `training_template` in its place."""
        if not self.loaded.chat_template:
            raise BbpError(
                f"The tokenizer of {self.source} has no chat template, which conversations need."
                f" Name one that has with {option('tokenizer')}, such as that of the model's chat version."
            )
        return _with_fixed_date(self.training_template if as_trained else self.loaded.get_chat_template(tools=tools))

    @cached_property
    def training_template(self) -> str | None:
        """TRL's copy of this chat template, in which the answers are marked, if TRL is installed and has one."""
        try:
            from trl.chat_template_utils import get_training_chat_template

            return get_training_chat_template(self.loaded)
        except Exception:  # TRL is absent, or has no such copy and finds fault with the template
            return None


@cache
def _with_fixed_date(template: str) -> str:
    """Fix the date in a template that writes today's into the prompt, which would change the windows every day."""
    return _TODAY.sub(lambda call: json.dumps(TEMPLATE_DATE.strftime(call[2])), template)
