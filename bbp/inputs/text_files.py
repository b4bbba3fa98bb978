"""Opening text as people have it: compressed or not, UTF-8 or UTF-16, with any line ends."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from bbp.core.errors import BbpError, first_line

STANDARD_INPUT = Path("standard input")  # this very object, and no file of that name

# What files begin with. Their names would not do, because a pipe has none.
GZIP = b"\x1f\x8b\x08"
ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd begins with the second
PARQUET = b"PAR1"
ARROW_STREAM = b"\xff\xff\xff\xff"
COLUMNAR = (PARQUET, ARROW_STREAM, b"ARROW1")
_ENCODINGS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Office file",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"%PDF-": "a PDF file",
    b"SQLite format": "a database",
    b"\x93NUMPY": "a NumPy array, which serves as a text only if it is an uncompressed file",
    **dict.fromkeys(
        COLUMNAR, "an Arrow or Parquet file, which serves as a text or a task only uncompressed, and not by a pipe"
    ),
}
_UTF32 = dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "UTF-32 text")  # token ids may begin so too
FORMATS = (GZIP, *ZSTD, *_NOT_TEXT)


class BinaryFile(BbpError):
    """A refusal that --token-dtype may cure."""


def head_of(path: Path) -> bytes:
    """Read a file's first bytes. A pipe gives none, since it can be read only once."""
    if path is STANDARD_INPUT or not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(4096)


def is_binary(head: bytes) -> bool:
    """Say whether a file's first bytes are those of no text that bbp reads, compressed or not."""
    return not head.startswith((GZIP, *ZSTD, *_ENCODINGS)) and (b"\0" in head or head.startswith(FORMATS))


def without_compression(name: str) -> str:
    return re.sub(r"\.(gz|zst|zstd)$", "", name)


def import_pyarrow(reason: str) -> Any:
    try:
        import pyarrow
    except ImportError:
        raise BbpError(f"{reason}, which bbp reads with pyarrow. Install it: pip install pyarrow") from None
    return pyarrow


@contextmanager
def open_text(path: Path, name: str, *, offset: int = 0, newline: str | None = None) -> Iterator[IO[str]]:
    """Open text from about byte `offset` on. Faults while it is read get a message that calls it `name`."""
    source: Any = io.BufferedReader(sys.stdin.buffer) if path is STANDARD_INPUT else path.open("rb")
    try:
        with source:
            if source.peek(4).startswith(GZIP):
                source = gzip.open(source)  # noqa: SIM115
            elif source.peek(4).startswith(ZSTD):
                pyarrow = import_pyarrow(f"{name} is compressed with zstd")
                source = io.BufferedReader(pyarrow.CompressedInputStream(source, "zstd"), 2**16)
            encoding = _read_encoding(source, name)
            if offset:
                _seek_character(source, offset, encoding)
            yield io.TextIOWrapper(source, encoding, newline=newline)
    except UnicodeError as error:
        raise BbpError(
            f"{name} is not UTF-8, or UTF-16 with a BOM ({getattr(error, 'reason', error)})."
            " If it is Latin-1 or another encoding, convert it: iconv -f ENCODING -t UTF-8."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise BbpError(
            f"{name} is cut short or damaged ({first_line(error)}). Copy it again, or decompress it first."
        ) from None


def _read_encoding(source: Any, name: str) -> str:
    """Read past any byte order mark, and give the encoding."""
    head = source.peek(4096)[:4096]
    for magic, kind in (_NOT_TEXT | _UTF32).items():
        if head.startswith(magic):
            raise BbpError(f"{name} is {kind}. bbp reads UTF-8 or UTF-16 text, plain or in gzip or zstd.")
    if is_binary(head):
        raise BinaryFile(
            f"{name} is a binary file, or UTF-16 without a BOM. bbp reads UTF-8 text. If it holds token ids, give"
            " it to --text as an uncompressed file, and say how wide they are with --token-dtype."
        )
    mark = next(filter(head.startswith, _ENCODINGS), b"")
    return _ENCODINGS.get(source.read(len(mark)), "utf-8")


def _seek_character(source: Any, offset: int, encoding: str) -> None:
    """Move to the first character that starts at about `offset`."""
    unit = 1 if encoding == "utf-8" else 2
    source.seek(offset - offset % unit)
    continuations = range(0x80, 0xC0) if unit == 1 else range(0xDC00, 0xE000)
    while int.from_bytes(code := source.read(unit), "little" if encoding.endswith("le") else "big") in continuations:
        continue
    source.seek(-len(code), io.SEEK_CUR)


def read_small_text(path: Path) -> str:
    with open_text(path, str(path)) as text:
        return text.read()
