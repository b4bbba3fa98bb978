"""Parquet and Arrow files, read through pyarrow a few rows at a time."""

import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError, first_line
from bbp.inputs.data.records import Part, RecipeChooser, Record
from bbp.inputs.text_files import ARROW_FILE, ARROW_STREAM, PARQUET, import_pyarrow

BATCH_BYTES = 2_000_000
MOST_ROWS = 256  # in a batch. Parquet's sizes are of encoded values, which may be far smaller than the text.


def is_columnar(head: bytes) -> bool:
    return head.startswith((PARQUET, ARROW_FILE, ARROW_STREAM))


def read_columnar(path: Path, head: bytes, chooser: RecipeChooser, warn: Callable[[str], None]) -> Iterator[Part]:
    kind = "Parquet" if head.startswith(PARQUET) else "Arrow"
    pyarrow = import_pyarrow(f"{path} is in the {kind} format")
    try:
        table = _Parquet(path) if kind == "Parquet" else _Arrow(path, is_stream=head.startswith(ARROW_STREAM))
        recipe = chooser.choose({x.name: _example(x.type) for x in table.schema}, str(path))
        columns = [field for field in dict.fromkeys(recipe.fields) if field in table.schema.names]
        nulls = 0
        for number, row in enumerate(table.rows(columns), 1):
            if row[columns[0]] is None and recipe.leaves_out_nulls:
                nulls += 1
            elif (part := recipe.apply(row, str(path), "row", number)) is not None:
                yield part
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise BbpError(f"{path} is cut short or damaged ({first_line(error)[:120]}). Write it again.") from None
    if nulls:
        warn(f"Left out the rows of {path} whose {columns[0]} is null: {nulls:,} of {number:,}.")


def _example(kind: Any) -> Any:
    """Give a value of a column's type, so that the field is chosen as it is for JSON."""
    from pyarrow import types

    kind = kind.value_type if types.is_dictionary(kind) else kind
    if types.is_string(kind) or types.is_large_string(kind) or str(kind) == "string_view":
        return ""
    if types.is_nested(kind):
        return {} if types.is_struct(kind) or types.is_map(kind) else []
    return 0


def _rows_in_batch(rows: int, size: int) -> int:
    return max(1, min(MOST_ROWS, BATCH_BYTES * rows // max(size, 1)))


class _Parquet:
    def __init__(self, path: Path) -> None:
        from pyarrow import parquet

        # With a buffer, pages are read as they are needed. Without, a whole row group is, which may be the file.
        self._file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        self.schema = self._file.schema_arrow

    def rows(self, columns: list[str]) -> Iterator[Record]:
        with self._file as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                size = _rows_in_batch(group.num_rows, group.total_byte_size)
                for batch in file.iter_batches(size, [index], columns, use_threads=False):
                    yield from batch.to_pylist()


class _Arrow:
    def __init__(self, path: Path, *, is_stream: bool) -> None:
        from pyarrow import ipc, py_buffer

        with path.open("rb") as file:
            self._mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if is_stream:
            self._batches = reader = ipc.open_stream(py_buffer(self._mapped))
        else:
            reader = ipc.open_file(py_buffer(self._mapped))
            self._batches = map(reader.get_batch, range(reader.num_record_batches))
        self.schema = reader.schema

    def rows(self, columns: list[str]) -> Iterator[Record]:
        for whole in self._batches:
            batch = whole.select(columns)
            size = _rows_in_batch(batch.num_rows, batch.nbytes)
            for start in range(0, batch.num_rows, size):
                yield from batch.slice(start, size).to_pylist()
                if hasattr(mmap, "MADV_DONTNEED"):  # else the pages that were read count as this process's memory
                    self._mapped.madvise(mmap.MADV_DONTNEED)
            del whole, batch  # before the next is decompressed
