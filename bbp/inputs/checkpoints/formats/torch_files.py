"""Loading files from `torch.save` with `torch.load`, without running pickled code or reading the weights.

Such a file is a zip archive that holds one pickle and, uncompressed, the storages that the pickle's tensors view.
torch maps it into memory, and bbp only notes where each tensor lies. The mapped pages are never touched: they would
count against the memory budget, and would crash the process if a trainer overwrote the file.
"""

import io
import pickle
import re
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from bbp.core.errors import CheckpointError, first_line
from bbp.core.weights import DTYPES, StoredTensor, TensorPiece
from bbp.inputs.checkpoints.formats.files import damaged

_DTYPE_NAMES = {getattr(torch, torch_name): name for name, (torch_name, _) in DTYPES.items()}
_ZIP = b"PK\x03\x04"  # how an archive begins
_DEEPEST = 5  # how far dictionaries are followed, since one may contain itself
# How torch says that it lacks a class, or that a stand-in must be a list or a dictionary.
_NEEDS_STAND_IN = re.compile(r"GLOBAL (\S+) was not an allowed|Can only (\w+) .* but got <class '(\S+)'>")
_CONTAINERS = {"append": list, "extend": list, "SETITEM": OrderedDict, "SETITEMS": OrderedDict}
_safe_globals_lock = threading.Lock()  # torch keeps one set of them for the whole process


def load(path: Path) -> Any:
    """Load what was saved, with a `StoredTensor` for each tensor. A foreign object's has its class as dtype."""
    with path.open("rb") as file:
        if file.read(4) != _ZIP:
            return _load_old_format(path)
        records = _storage_records(file, path)

    def load_mapped() -> tuple[Any, dict[int, int]]:
        sizes: dict[int, int] = {}  # of the storages, by their address in memory

        def note(storage: Any, _device: str) -> Any:
            sizes[storage.data_ptr()] = storage.nbytes()
            return storage

        saved = torch.load(path, note, weights_only=True, mmap=True)
        return saved, {address: sizes[address] for address in sorted(sizes) if sizes[address]}

    try:
        with _safe_globals_lock:
            saved, sizes = _with_stand_ins(load_mapped, get_unsafe_globals_in_checkpoint(path))
    except Exception as error:  # a damaged pickle raises every kind
        raise _refused(path, error) from None
    # The whole file is mapped at once, so the storages lie in memory in the same order as in the file.
    if list(sizes.values()) != list(records.values()):
        raise damaged(path)
    offsets = dict(zip(sizes, records, strict=True))
    return _described(saved, lambda x: _stored(x, path, offsets.get(x.untyped_storage().data_ptr(), 0)))


def load_piece(path: Path, start: int, length: int) -> StoredTensor:
    """Describe the one tensor that was saved into a stretch of a file, as in a distributed checkpoint."""
    with path.open("rb") as file:
        stretch: Any = _Stretch(file, start, length)
        if not _ZIP.startswith(stretch.read(4)):
            raise CheckpointError(
                f"{path} is damaged, or was saved with compression or serialization_format=SAFETENSORS."
                " Save it again with torch's defaults."
            )
        records = _storage_records(stretch, path)
        stretch.seek(0)
        try:
            tensor = torch.load(stretch, "meta", weights_only=True)  # torch can map only a whole file
        except Exception as error:
            raise _refused(path, error) from None
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        raise CheckpointError(f"{path} holds quantized weights. bbp reads unquantized ones.")
    if tensor.untyped_storage().nbytes() != sum(records.values()):
        raise damaged(path)
    return _stored(tensor, path, start + min(records, default=0))


def _load_old_format(path: Path) -> Any:
    """Load a file in the format from before torch 1.6. That cannot be mapped, so its tensors stay in memory."""
    try:
        with _safe_globals_lock:
            saved = _with_stand_ins(lambda: torch.load(path, "cpu", weights_only=True), [])
    except Exception as error:
        with path.open("rb") as file:
            is_whole_pickle = file.read(1) == pickle.PROTO and isinstance(error, pickle.UnpicklingError)
        raise (_refused(path, error) if is_whole_pickle else damaged(path)) from None
    return _described(saved, lambda x: _stored(x, path, 0, torch.ByteTensor(x.untyped_storage()).numpy().data))


def _refused(path: Path, error: Exception) -> CheckpointError:
    if "unable to mmap" in str(error):
        return CheckpointError(
            f"torch cannot map {path}, which may be larger than this machine's memory. Save the model without its"
            " optimizer, or as safetensors."
        )
    return CheckpointError(
        f"{path} is damaged, or torch does not load it with weights_only ({first_line(error.__context__ or error)}),"
        " and bbp runs no pickled code. Save the model's state_dict() alone, with torch's default pickle_protocol."
    )


def _storage_records(file: IO[bytes], path: Path) -> dict[int, int]:
    """Give the size of each storage in the archive that is not empty, by its offset and in that order.

    This also checks the entries' headers and compression, which torch does not do when it maps a file.
    """
    records = {}
    try:
        archive = zipfile.ZipFile(file)
        for entry in sorted(archive.infolist(), key=lambda entry: entry.header_offset):
            archive.open(entry).close()  # which leaves `file` at the entry's data
            name = entry.filename.partition("/")[2]
            if entry.compress_type != zipfile.ZIP_STORED or (name == "byteorder" and file.read(6) != b"little"):
                raise CheckpointError(f"{path} is compressed or big-endian. Load it with torch and save it again.")
            if name.startswith("data/") and entry.file_size:
                records[file.tell()] = entry.file_size
    except (zipfile.BadZipFile, OSError, ValueError, RuntimeError):
        raise damaged(path) from None
    return records


class _StandIn(Tensor):
    """Takes the place of a class or function that torch's safe loader does not allow, and does nothing.

    It is a tensor so that it can also stand in for a subclass of Tensor, such as a quantized optimizer's state.
    """

    __torch_dispatch__ = __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, *_: Any) -> Any:
        return Tensor.__new__(cls)

    def __init__(self, *_: Any) -> None:
        pass

    __setstate__ = __setitem__ = __init__  # older releases of torch set items on anything


def _with_stand_ins(attempt: Callable[[], Any], names: Iterable[str]) -> Any:
    """Call `attempt`, which calls `torch.load`, with a stand-in for each foreign class or function in the file.

    Lightning and others save their settings beside the weights, as objects of their own. torch adds items only to
    plain lists and dictionaries, and nothing but its error says which stand-ins must become one.
    """
    containers: dict[str, type | None] = dict.fromkeys(names)
    while True:
        stand_ins = [(_stand_in(name, container), name) for name, container in containers.items()]
        try:
            with safe_globals(stand_ins):  # type: ignore[arg-type]
                return attempt()
        except pickle.UnpicklingError as error:
            if not (match := _NEEDS_STAND_IN.search(str(error))):
                raise
            name = match[1] or match[3]
            container = _CONTAINERS.get(match[2])
            name = name if "." in name else f"builtins.{name}"
            if containers.get(name) or (name in containers and not container):
                raise
            containers[name] = container


def _stand_in(name: str, container: type | None) -> Callable[..., Any]:
    if name == "builtins.getattr":  # which is how a pickle names a nested class or a class method
        return lambda owner, *_: owner
    if container:
        return type(name, (), {"__new__": lambda *_: container()})
    return type(name, (_StandIn,), {"__module__": "builtins"})  # so that torch's errors show just `name`


def _described(saved: Any, describe: Callable[[Tensor], StoredTensor], depth: int = 0) -> Any:
    """Copy nested dictionaries, with descriptions in place of their tensors and stand-ins."""
    if isinstance(saved, dict) and depth < _DEEPEST:
        return {key: _described(value, describe, depth + 1) for key, value in saved.items()}
    if type(saved) in (Tensor, torch.nn.Parameter) and saved.layout == torch.strided and saved.is_cpu:
        return describe(saved)
    return StoredTensor(type(saved).__name__, (), ()) if isinstance(saved, Tensor) else None


def _stored(tensor: Tensor, path: Path, storage_offset: int, content: memoryview | None = None) -> StoredTensor:
    """Describe a tensor whose storage begins `storage_offset` bytes into the file, or into `content`."""
    shape = tuple(tensor.shape)
    offset = storage_offset + int(tensor.storage_offset()) * tensor.element_size()
    piece = TensorPiece(
        path, offset, shape, strides=None if tensor.is_contiguous() else tensor.stride(), content=content
    )
    return StoredTensor(_DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype)), shape, (piece,))


class _Stretch(io.RawIOBase):
    """A stretch of a file, as if it were a whole one."""

    def __init__(self, file: Any, start: int, length: int) -> None:
        self._file = file
        self._start = start
        self._length = length
        file.seek(start)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (self._start, self._file.tell(), self._start + self._length)[whence]
        return int(self._file.seek(origin + offset)) - self._start

    def readinto(self, buffer: Any) -> int:
        return int(self._file.readinto(memoryview(buffer)[: max(0, self._length - self.tell())]))
