"""Measurements that come from a file, on their way into the database."""

from typing import Any

from bbp.core.metrics import ALL_MEANS

COUNT_COLUMNS = ("positions", "disagreements", "ambiguous", "clear_disagreements")
VALUE_COLUMNS = (*COUNT_COLUMNS, *ALL_MEANS)

# The columns of `window_counts`, with None where the file has no value, and the row's `line`.
# A row without a `window` is pooled over all windows.
ImportedRow = dict[str, Any]
