"""Records in Parquet and Arrow files, read through pyarrow a few rows at a time."""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError, first_line
from bbp.inputs.data.records import Record, RecordFile, Row
from bbp.inputs.text_files import ARROW_STREAM, PARQUET, import_pyarrow

BATCH_BYTES = 2_000_000
MOST_ROWS = 256  # in a batch. Parquet's sizes are of encoded values, which may be far smaller than the text.


@contextmanager
def open_columnar(path: Path, head: bytes) -> Iterator[RecordFile]:
    """Open a file that begins with the bytes `head`."""
    pyarrow = import_pyarrow(f"{path} is in the Parquet or Arrow format")

    def rows(columns: Sequence[str]) -> Iterator[Row]:
        records = (
            _parquet_records(reader, columns) if head.startswith(PARQUET) else _arrow_records(reader, columns, mapped)
        )
        return (Row(f"{path}, row {number}", number, record) for number, record in enumerate(records, 1))

    try:
        with path.open("rb") as file:
            if head.startswith(PARQUET):
                from pyarrow import parquet

                # With a buffer, pages are read as they are needed. Without, a whole row group is.
                reader = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                schema = reader.schema_arrow
            else:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                open_reader = pyarrow.ipc.open_stream if head.startswith(ARROW_STREAM) else pyarrow.ipc.open_file
                reader = open_reader(pyarrow.py_buffer(mapped))
                schema = reader.schema
            yield RecordFile("columnar", {x.name: _python_type(x.type) for x in schema}, rows)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise BbpError(f"{path} is cut short or damaged ({first_line(error)[:120]}). Write it again.") from None


def _python_type(kind: Any) -> type:
    from pyarrow import types

    kind = kind.value_type if types.is_dictionary(kind) else kind
    if types.is_nested(kind):
        return dict if types.is_struct(kind) or types.is_map(kind) else list
    return str if str(kind) in ("string", "large_string", "string_view") else object


def _rows_in_batch(rows: int, size: int) -> int:
    return max(1, min(MOST_ROWS, BATCH_BYTES * rows // max(size, 1)))


def _parquet_records(reader: Any, columns: Sequence[str]) -> Iterator[Record]:
    for index in range(reader.num_row_groups):
        group = reader.metadata.row_group(index)
        size = _rows_in_batch(group.num_rows, group.total_byte_size)
        for batch in reader.iter_batches(size, [index], columns, use_threads=False):
            yield from _records(batch)


def _arrow_records(reader: Any, columns: Sequence[str], mapped: mmap.mmap) -> Iterator[Record]:
    is_stream = not hasattr(reader, "get_batch")
    for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
        batch = batch.select(columns)
        size = _rows_in_batch(batch.num_rows, batch.nbytes)
        for start in range(0, batch.num_rows, size):
            yield from _records(batch.slice(start, size))
            if hasattr(mmap, "MADV_DONTNEED"):  # else the pages that were read count as this process's memory
                mapped.madvise(mmap.MADV_DONTNEED)
        del batch  # before the next is decompressed


def _records(batch: Any) -> Iterator[Record]:
    return ({field: _without_nulls(value) for field, value in record.items()} for record in batch.to_pylist())


def _without_nulls(value: Any) -> Any:
    """Remove the null keys of nested objects. These formats give each object every key that any has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
