"""Where bbp keeps what it can fetch or build again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("BBP_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bbp"
