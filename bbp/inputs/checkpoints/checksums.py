"""Checksums of what a checkpoint is, as against how it happens to be saved."""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from bbp.core.weights import HEADS, Fingerprint, StoredTensor
from bbp.inputs.checkpoints.formats import lora
from bbp.inputs.checkpoints.formats.files import FileGroup, read_json, tensors_in
from bbp.inputs.checkpoints.snapshots import Snapshot

# A path's signature and checksum.
ChecksumCache = MutableMapping[str, tuple[str, str]]

MOST_THREADS = 8  # more would only queue at the disk
_BOOKKEEPING = {"transformers_version", "_name_or_path", "use_cache", "dtype", "torch_dtype"}


class Hasher:
    """Hashes the files of which `cache` knows nothing, and enters them there."""

    def __init__(self, cache: ChecksumCache) -> None:
        self._cache = cache
        self._cancelled = threading.Event()

    def cancel(self) -> None:
        self._cancelled.set()

    def fingerprint(self, snapshot: Snapshot) -> Fingerprint:
        """Compute the checksums of a checkpoint's weights and config."""
        groups = snapshot.groups
        config = config_checksum(snapshot.config)
        files = {group.names[0]: self._cached([group], group.label, partial(self._sum_of, group)) for group in groups}
        if snapshot.base and (adapter := snapshot.adapter):
            both = (
                f"{self.fingerprint(snapshot.base).weights} {add_checksums(files.values())} {lora.arithmetic(adapter)}"
            )
            # This model is another than the one in which the adapter changes both of two tied weights.
            is_tied = read_json(snapshot.config).get("tie_word_embeddings", True)
            both += " untied" if is_tied and lora.changes_an_embedding(adapter.tensors) else ""
            weights = hashlib.sha256(both.encode()).hexdigest()
        else:
            correction = self._cached(
                groups, f"{groups[0].label} head correction", partial(self._head_correction, groups)
            )
            weights = add_checksums([*files.values(), correction])
        return Fingerprint(weights, config, files, snapshot.companions.to_json())

    def _cached(self, groups: Sequence[FileGroup], label: str, compute: Callable[[], str]) -> str:
        key = f"{groups[0].path.resolve()} {label.strip()}".strip()
        signature = ", ".join(x for group in groups for x in group.signatures.values())
        entry = self._cache.get(key)
        if entry is None or entry[0] != signature:
            entry = self._cache[key] = signature, compute()
        return entry[1]

    def _sum_of(self, group: FileGroup) -> str:
        largest_first = sorted(group.tensors.items(), key=lambda item: -item[1].size)
        with ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1)) as pool:
            return add_checksums(pool.map(lambda item: self._checksum(*item), largest_first))

    def _checksum(self, name: str, tensor: StoredTensor) -> str:
        if self._cancelled.is_set():
            raise CancelledError
        digest = hashlib.sha256(json.dumps([name, tensor.dtype, tensor.shape]).encode())
        for chunk in tensor.chunks():
            digest.update(chunk.data)
        return digest.hexdigest()

    def _head_correction(self, groups: Sequence[FileGroup]) -> str:
        """Find what to add to the files' sum, so that the output head counts as save_pretrained would save it."""
        tensors = tensors_in(groups)
        for name in sorted(tensors.keys() & HEADS):
            head = tensors[name]
            if any(other != name and head.equals(tensor) for other, tensor in tensors.items()):
                return _as_checksum(-int(self._checksum(name, head), 16))  # it is tied, and so left out
            if name == "lm_head.weight" and "gpt_neox.embed_in.weight" in tensors:
                saved = self._checksum("embed_out.weight", head)
                in_memory = self._checksum(name, head)
                return _as_checksum(int(saved, 16) - int(in_memory, 16))
        return _as_checksum(0)


def add_checksums(checksums: Iterable[str]) -> str:
    """Add checksums up. The sum is the same however the tensors are ordered or divided among files."""
    return _as_checksum(sum(int(checksum, 16) for checksum in checksums))


def _as_checksum(number: int) -> str:
    return f"{number % 2**256:064x}"


def config_checksum(path: Path) -> str:
    """Hash a config.json, without the keys that do not change what the model computes."""
    config = {key: value for key, value in read_json(path).items() if key not in _BOOKKEEPING}
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()
