"""Keeping transformers quiet."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from logging import CRITICAL

import transformers


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """bbp reports load problems itself, and has its own progress bar."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(CRITICAL)
    with warnings.catch_warnings(action="ignore"):
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            with warnings.catch_warnings(action="ignore"):
                logging.enable_progress_bar()
