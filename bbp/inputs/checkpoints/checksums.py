"""Checksums of what a checkpoint is, as against how it happens to be saved."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from pathlib import Path

from bbp.core.errors import CheckpointError
from bbp.core.weights import Fingerprint, plain_name, safetensors_layout

# A tensor's name, dtype, shape and bytes.
PickleReader = Callable[[Path], Iterable[tuple[str, str, tuple[int, ...], memoryview]]]
# A path's signature and checksum.
ChecksumCache = MutableMapping[str, tuple[str, str]]

_BOOKKEEPING = {"transformers_version", "_name_or_path", "use_cache", "dtype", "torch_dtype"}


def fingerprint(folder: Path, files: Sequence[Path], cache: ChecksumCache, read_pickle: PickleReader) -> Fingerprint:
    by_file = {path.name: _file_checksum(path, cache, read_pickle) for path in files}
    return Fingerprint(_combine(by_file.values()), _config_checksum(folder / "config.json"), by_file)


def _combine(checksums: Iterable[str]) -> str:
    """A sum, which is the same however the tensors are ordered or divided among files."""
    return f"{sum(int(checksum, 16) for checksum in checksums) % 2**256:064x}"


def file_signature(path: Path) -> str:
    """Differs once the file has been written to or replaced."""
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _file_checksum(path: Path, cache: ChecksumCache, read_pickle: PickleReader) -> str:
    signature, key = file_signature(path), str(path.resolve())
    if key not in cache or cache[key][0] != signature:
        if path.suffix == ".safetensors":
            checksums: Iterable[str] = _stored_checksums(path)
        else:
            checksums = (_tensor_checksum(*entry[:3], [entry[3]]) for entry in read_pickle(path))
        cache[key] = signature, _combine(checksums)
    return cache[key][1]


def _stored_checksums(path: Path) -> Iterator[str]:
    step = 2**22
    with path.open("rb") as file:
        for name, tensor in safetensors_layout(path).items():
            file.seek(tensor.offset)
            pieces = (file.read(min(step, tensor.size - start)) for start in range(0, tensor.size, step))
            yield _tensor_checksum(name, tensor.dtype, tensor.shape, pieces)


def _tensor_checksum(name: str, dtype: str, shape: tuple[int, ...], pieces: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256(json.dumps([plain_name(name), dtype, shape]).encode())
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def _config_checksum(path: Path) -> str:
    try:
        config = {key: x for key, x in json.loads(path.read_bytes()).items() if key not in _BOOKKEEPING}
    except (ValueError, AttributeError):
        raise CheckpointError(f"{path} is not valid JSON. Is it still being written?") from None
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()
