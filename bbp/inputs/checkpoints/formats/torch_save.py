"""Where each tensor lies in a file from `torch.save`, found without torch and without running pickled code.

Such a file is a zip archive that holds one pickle and, uncompressed, the storages that the pickle refers to.
Before torch 1.6 it was five pickles, followed by the storages.
"""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from bbp.core.errors import CheckpointError
from bbp.core.weights import DTYPES, Piece, StoredTensor
from bbp.inputs.checkpoints.formats.parts import damaged

_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "DoubleStorage": "F64",
    "FloatStorage": "F32",
    "HalfStorage": "F16",
    "BFloat16Storage": "BF16",
    "LongStorage": "I64",
    "IntStorage": "I32",
    "ByteStorage": "U8",
    "BoolStorage": "BOOL",
    "CharStorage": "I8",
    "ShortStorage": "I16",
}
_WIDTHS = {"I8": 1, "I16": 2, **{dtype: width for dtype, (_, width) in DTYPES.items()}}


class Foreign(dict[Any, Any]):
    """Stands in for every class and function that a pickle names and bbp does not know. It does nothing.

    Lightning and others save their settings beside the weights, as objects of their own.
    """

    origin = ""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    __setstate__ = append = extend = add = _ignore

    def __call__(self, *_: Any, **__: Any) -> "Foreign":
        return self

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


@dataclass(frozen=True)
class _Storage:
    dtype: str
    offset: int
    size: int  # in bytes


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path, locate: Callable[[str, int], int]) -> None:
        """`locate` gives the offset of the storage with some key and size."""
        super().__init__(file)
        self._path, self._locate = path, locate

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name in _STORAGES:
            return _STORAGES[name]
        # Lambdas, so that the pickle gets hold of nothing whose attributes it could set for good.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, start, shape, strides, *_: self._tensor(storage, start, shape, strides)
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
        return type("Foreign", (Foreign,), {"origin": f"{module}.{name}"})

    def persistent_load(self, saved: Any) -> _Storage | None:
        if saved[0] != "storage":
            return None
        dtype, key, _, count = saved[1:5]
        if not isinstance(dtype, str):
            dtype = "U8"  # an untyped storage
        size = count * _WIDTHS[dtype]
        return _Storage(dtype, self._locate(key, size), size)

    def _tensor(self, storage: _Storage, start: int, shape: Sequence[int], strides: Sequence[int]) -> StoredTensor:
        width, shape = _WIDTHS[storage.dtype], tuple(shape)
        in_order = all(size <= 1 or strides[i] == math.prod(shape[i + 1 :]) for i, size in enumerate(shape))
        piece = Piece(self._path, storage.offset + start * width, shape, strides=None if in_order else tuple(strides))
        if min(start, *shape, *strides, 0) < 0 or (piece.extent and (start + piece.extent) * width > storage.size):
            raise ValueError("a tensor lies outside its storage")
        return StoredTensor(storage.dtype, shape, (piece,))


class _Slice(io.RawIOBase):
    """A stretch of a file, as if it were a whole one."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self._file, self._start, self._length = file, start, length
        file.seek(start)

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell() - self._start

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self.tell(), self._length)[whence]
        if position < 0:
            raise OSError("before the start")
        return self._file.seek(self._start + position) - self._start

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._length - self.tell())
        return self._file.read(left if size < 0 else min(size, left))


def load(path: Path, start: int = 0, length: int | None = None) -> Any:
    """What was saved, with a `StoredTensor` for each tensor. It may be just one stretch of the file."""
    with path.open("rb") as file:
        file.seek(start)
        try:
            if file.read(4) == b"PK\x03\x04":
                return _load_archive(file, path, start, length or path.stat().st_size)
            return _load_old(file, path, start)
        except CheckpointError:
            raise
        except Exception:  # a damaged pickle raises every kind
            raise damaged(path) from None


def _load_archive(file: IO[bytes], path: Path, start: int, length: int) -> Any:
    with zipfile.ZipFile(_Slice(file, start, length)) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def offset_of(name: str, size: int) -> int:
        entry = entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise CheckpointError(f"{path} was compressed after it was saved. Load it with torch and save it again.")
        if entry.file_size < size:
            raise ValueError("a storage is cut short")
        file.seek(start + entry.header_offset + 26)  # the lengths of the two fields that end its header
        return start + entry.header_offset + 30 + int(sum(struct.unpack("<HH", file.read(4))))

    def read(name: str) -> bytes:
        """zipfile would check a CRC, which torch can be told to leave out."""
        file.seek(offset_of(name, 0))
        return file.read(entries[name].file_size)

    if "byteorder" in entries and read("byteorder") != b"little":
        raise CheckpointError(f"{path} was saved on a big-endian machine. Load it with torch and save it again.")
    return _Unpickler(io.BytesIO(read("data.pkl")), path, lambda key, size: offset_of(f"data/{key}", size)).load()


def _load_old(file: IO[bytes], path: Path, start: int) -> Any:
    """The storages' places are known only after the pickle has been read, so it is read twice."""
    sizes: dict[str, int] = {}

    def note_size(key: str, size: int) -> int:
        sizes[key] = size
        return 0

    def next_pickle() -> Any:
        return _Unpickler(file, path, note_size).load()

    file.seek(start)
    if next_pickle() != _OLD_MAGIC:
        raise CheckpointError(f"{path} was not written by torch.save, and bbp runs no pickled code.")
    next_pickle()  # the version
    next_pickle()  # the system
    content = file.tell()
    next_pickle()
    keys, offsets = next_pickle(), {}
    end = file.tell()
    for key in keys:
        offsets[key] = end + 8  # after its count
        end = offsets[key] + sizes[key]
    if end > path.stat().st_size:
        raise damaged(path)
    file.seek(content)
    return _Unpickler(file, path, lambda key, _: offsets[key]).load()
