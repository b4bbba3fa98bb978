"""Finding a tokenizer, and refusing one that would give wrong ids without an error."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from bbp.core.errors import CheckpointError, first_line

VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model", "*.tiktoken")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
)


def has_tokenizer(folder: Path) -> bool:
    """Without these files transformers makes up an empty tokenizer. ByT5's needs no vocabulary."""
    return any(any(folder.glob(pattern)) for pattern in (*VOCABULARY_FILES, "tokenizer_config.json"))


@dataclass(frozen=True)
class Tokenizer:
    source: str
    folder: Path
    trust_remote_code: bool = False

    @classmethod
    def in_memory(cls, loaded: Any) -> "Tokenizer":
        """Around a transformers tokenizer that the caller has loaded. It has no files, so its vocabulary is hashed."""
        tokenizer = cls(getattr(loaded, "name_or_path", "") or "a tokenizer in memory", Path())
        vocabulary = json.dumps(loaded.get_vocab(), sort_keys=True)
        vars(tokenizer).update(loaded=loaded, sha256=hashlib.sha256(vocabulary.encode()).hexdigest())
        return tokenizer

    @cached_property
    def sha256(self) -> str:
        files = sorted({path for pattern in TOKENIZER_FILES for path in self.folder.glob(pattern)})
        return hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in files)).hexdigest()

    @cached_property
    def loaded(self) -> Any:
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            cure = "--trust-remote-code" if "trust_remote_code" in str(error) else "another with --tokenizer"
            raise CheckpointError(
                f"The tokenizer of {self.source} does not load ({first_line(error)[:120]}). Pass {cure}."
            ) from error
        if (
            not set(tokenizer.get_vocab().values())
            - set(tokenizer.all_special_ids)
            - set(tokenizer.added_tokens_decoder)
        ):
            raise CheckpointError(f"The tokenizer of {self.source} is empty. Name a whole one with --tokenizer.")
        return tokenizer

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.loaded(text, add_special_tokens=False, truncation=False, verbose=False)["input_ids"]
        return ids

    @property
    def bos(self) -> int | None:
        """The token that this tokenizer normally puts first, if any."""
        usual, plain = self.loaded("a")["input_ids"], self.encode("a")
        return int(usual[0]) if usual[:1] != plain[:1] and usual[1 : 1 + len(plain)] == plain else None
