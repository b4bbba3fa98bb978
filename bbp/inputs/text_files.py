"""Opening text as people have it: compressed or not, UTF-8 or UTF-16, with any line ends."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from bbp.core.errors import BbpError, first_line

GZIP = b"\x1f\x8b\x08"
ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd begins with the second
PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_BOMS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_OTHER_FORMATS = {
    codecs.BOM_UTF32_LE: "UTF-32 text",
    codecs.BOM_UTF32_BE: "UTF-32 text",
    b"PK\x03\x04": "a zip archive or an Office file",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"%PDF-": "a PDF file",
    b"SQLite format": "a database",
}
_NEED_A_FILE = {
    PARQUET: "a Parquet file",
    ARROW_FILE: "an Arrow file",
    ARROW_STREAM: "an Arrow file",
    b"\x93NUMPY": "a NumPy array",
}


class BinaryFile(BbpError):
    """A refusal that --token-dtype may cure."""


def is_compressed(head: bytes) -> bool:
    return head.startswith((GZIP, *ZSTD))


def is_other_format(head: bytes) -> bool:
    """Say whether a file's first bytes name a format. UTF-32's are left out, since token ids may look the same."""
    magics = [magic for magic in (*_OTHER_FORMATS, *_NEED_A_FILE) if b"\0" not in magic]
    return is_compressed(head) or head.startswith(tuple(magics))


def is_binary(head: bytes) -> bool:
    """Say whether a file's first bytes are those of no text that bbp reads, compressed or not."""
    return not is_compressed(head) and not head.startswith(tuple(_BOMS)) and (b"\0" in head or is_other_format(head))


def without_compression(name: str) -> str:
    return re.sub(r"\.(gz|zst|zstd)$", "", name)


def import_pyarrow(reason: str) -> Any:
    try:
        import pyarrow
    except ImportError:
        raise BbpError(f"{reason}, which bbp reads with pyarrow. Install it: pip install pyarrow") from None
    return pyarrow


class _Zstd(io.RawIOBase):
    """pyarrow's stream, with its faults told apart from the disk's."""

    def __init__(self, source: IO[bytes], name: str) -> None:
        self._name = name
        self._stream = import_pyarrow(f"{name} is compressed with zstd").CompressedInputStream(source, "zstd")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._stream.readinto(buffer))
        except OSError as error:
            if error.errno:
                raise
            raise BbpError(
                f"{self._name} is a zstd file that is cut short or damaged ({first_line(error)})."
                " If it was made with --long, decompress it first."
            ) from None


@contextmanager
def open_text(raw: IO[bytes], name: str, *, offset: int = 0) -> Iterator[IO[str]]:
    """Open text with \\n line ends, from about byte `offset` on. Faults while reading get a clear message."""
    try:
        source: Any = raw
        if not hasattr(source, "peek"):
            source = io.BufferedReader(source)
        if source.peek(4).startswith(GZIP):
            source = gzip.GzipFile(fileobj=source)
        elif source.peek(4).startswith(ZSTD):
            source = io.BufferedReader(_Zstd(source, name), 2**16)
        encoding = _read_encoding(source, name)
        if offset:
            _seek_character(source, offset, encoding)
        text = io.TextIOWrapper(source, encoding)
        try:
            yield text
        finally:
            text.detach()
    except UnicodeError as error:
        raise BbpError(
            f"{name} is not UTF-8, or UTF-16 with a BOM ({getattr(error, 'reason', error)})."
            " If it is Latin-1 or another encoding, convert it: iconv -f ENCODING -t UTF-8."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise BbpError(f"{name} is a gzip file that is cut short or damaged.") from None


def _read_encoding(source: Any, name: str) -> str:
    head = source.peek(4096)[:4096]
    for magic, kind in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise BbpError(f"{name} is {kind}. bbp reads UTF-8 or UTF-16 text, plain or in gzip or zstd.")
    for magic, kind in _NEED_A_FILE.items():
        if head.startswith(magic):
            raise BbpError(f"{name} is {kind}. bbp reads those only with --text, uncompressed and not from a pipe.")
    for bom, encoding in _BOMS.items():
        if head.startswith(bom):
            source.read(len(bom))
            return encoding
    if b"\0" in head:
        raise BinaryFile(
            f"{name} is a binary file, or UTF-16 without a BOM. bbp reads UTF-8 text. If it holds token ids, give"
            " it to --text as an uncompressed file, and say how wide they are with --token-dtype."
        )
    return "utf-8"


def _seek_character(source: Any, offset: int, encoding: str) -> None:
    """Move to the first character that starts at about `offset`."""
    unit = 1 if encoding == "utf-8" else 2
    source.seek(offset - offset % unit)
    while code := source.read(unit):
        value = int.from_bytes(code, "little" if encoding.endswith("le") else "big")
        if value not in (range(0x80, 0xC0) if unit == 1 else range(0xDC00, 0xE000)):
            source.seek(-len(code), io.SEEK_CUR)
            return


def read_small_text(path: Path) -> str:
    with path.open("rb") as raw, open_text(raw, str(path)) as text:
        return text.read()
