"""Peak memory and CPU time of sampling one large file of each form, up to the point of tokenizing."""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing import Process
from pathlib import Path
from typing import Any

import click

SAMPLE = """
import sys
from bbp.inputs.data.contents import Conversations, Text
from bbp.inputs.data.reading import read_text
from bbp.inputs.data.sources import source_at
from bbp.inputs.data.token_files import TokenFiles

content = read_text(source_at(sys.argv[1]), limit=8_000_000).content
if isinstance(content, TokenFiles):
    content = content.open(50_304)
    content.require_within(50_304)
content.sha256
if isinstance(content, Text):
    print(f"{len(content.content):,} characters")
elif isinstance(content, Conversations):
    print(f"{len(content.items):,} conversations")
else:
    print(f"{len(content):,} ids")
"""

_GENERATOR = random.Random(0)
_WORDS = ["".join(_GENERATOR.choices("etaoinshrdlué", k=_GENERATOR.randint(2, 9))) for _ in range(5000)]
DOCUMENTS = [" ".join(_GENERATOR.choices(_WORDS, k=300)) + ', "the end".' for _ in range(500)]
IDS = [_GENERATOR.choices(range(50_304), k=1024) for _ in range(250)]
TEXTS = [{"id": number, "text": text} for number, text in enumerate(DOCUMENTS)]
CHATS = [{"messages": [{"role": "user", "content": x[:99]}, {"role": "assistant", "content": x}]} for x in DOCUMENTS]


def lines(records: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def repeat(
    path: Path, size: int, block: bytes, *, head: bytes = b"", tail: bytes = b"", pack: Callable[[bytes], bytes] = bytes
) -> None:
    """`size` counts the bytes before compression. The block is written at least once."""
    packed = pack(block)
    with path.open("wb") as file:
        file.write(head)
        for _ in range(max(1, size // len(block))):
            file.write(packed)
        file.write(tail)


def zstd(block: bytes) -> bytes:
    import pyarrow

    return pyarrow.compress(block, "zstd", asbytes=True)


def table(records: list[dict[str, Any]], size: int) -> Any:
    import pyarrow

    block = pyarrow.Table.from_pylist(records)
    return pyarrow.concat_tables([block] * max(1, size // block.nbytes))


def one_row_group(path: Path, records: list[dict[str, Any]], size: int) -> None:
    """The hardest case for a reader."""
    from pyarrow import parquet

    rows = table(records, size)
    parquet.write_table(rows, path, row_group_size=len(rows), compression="none", use_dictionary=False)


def arrow(path: Path, size: int, *, rows: int | None, compression: str | None = None) -> None:
    from pyarrow import ipc

    whole = table(TEXTS, size).combine_chunks()
    with ipc.new_stream(path, whole.schema, options=ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(whole, rows)


def tokens(path: Path, size: int) -> None:
    import numpy as np

    ids = np.resize(np.array(IDS, np.uint16), size // 2)
    if path.suffix == ".npy":
        np.save(path, ids)
    else:
        ids.tofile(path)


def csv_rows() -> bytes:
    return "".join('{},"{}"\n'.format(x["id"], x["text"].replace('"', '""')) for x in TEXTS).encode()


WRITERS = {
    "plain.txt": lambda path, size: repeat(path, size, "\n".join(DOCUMENTS).encode()),
    "text.jsonl": lambda path, size: repeat(path, size, lines(TEXTS)),
    "text.jsonl.gz": lambda path, size: repeat(path, size, lines(TEXTS), pack=gzip.compress),
    "text.jsonl.zst": lambda path, size: repeat(path, size, lines(TEXTS), pack=zstd),
    "long-records.jsonl.zst": lambda path, size: repeat(path, size, lines([{"text": "word " * 12_000_000}]), pack=zstd),
    "array.json": lambda path, size: repeat(
        path, size, lines(TEXTS).replace(b"\n", b","), head=b"[", tail=b'{"text": ""}]'
    ),
    "text.csv": lambda path, size: repeat(path, size, csv_rows(), head=b"id,text\n"),
    "text.parquet": lambda path, size: one_row_group(path, TEXTS, size),
    "datasets.arrow": lambda path, size: arrow(path, size, rows=1000),
    "one-batch.arrow": lambda path, size: arrow(path, size, rows=None),
    "feather.arrow": lambda path, size: arrow(path, size, rows=65_536, compression="lz4"),  # Feather's defaults
    "chat.jsonl": lambda path, size: repeat(path, size, lines(CHATS)),
    "chat.parquet": lambda path, size: one_row_group(path, CHATS, size),
    "ids.jsonl": lambda path, size: repeat(path, size, lines([{"input_ids": ids} for ids in IDS])),
    "ids.parquet": lambda path, size: one_row_group(path, [{"input_ids": ids} for ids in IDS], size),
    "ids.bin": tokens,
    "ids.npy": tokens,
}


def write(path: Path, size: int) -> None:
    WRITERS[path.name](path, size)


@click.command(help=__doc__)
@click.argument("forms", nargs=-1, type=click.Choice(list(WRITERS)))
@click.option("--megabytes", default=2000, help="The size of each file, before any compression.")
def main(forms: tuple[str, ...], megabytes: int) -> None:
    for form in forms or WRITERS:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, form)
            # In another process, because a child's peak starts from its parent's size.
            writer = Process(target=write, args=(path, megabytes * 10**6))
            writer.start()
            writer.join()
            said = Path(folder, "amount")
            with said.open("w") as file:
                reader = subprocess.Popen([sys.executable, "-c", SAMPLE, path], stdout=file)
            _, status, usage = os.wait4(reader.pid, 0)
            if status or writer.exitcode:
                raise click.ClickException(f"{form} failed.")
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            seconds = usage.ru_utime + usage.ru_stime
            click.echo(f"{form:24} {seconds:6.1f} s of CPU {peak / 1e6:6.0f} MB  {said.read_text().strip()}")


if __name__ == "__main__":
    main()
