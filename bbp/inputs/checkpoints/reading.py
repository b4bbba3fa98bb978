"""Hashing a checkpoint while it loads, with one reading of the disk for both where memory allows."""

import threading
from collections.abc import Iterable

from bbp.core.threads import in_background
from bbp.core.weights import Bytes, StoredTensor, Weights, aligned_bytes
from bbp.inputs.checkpoints.checksums import ChecksumCache, Hasher
from bbp.inputs.checkpoints.contents import Contents


class Held:
    """Reads each tensor once, for whichever thread asks first. With `keeps` false, it reads every time."""

    def __init__(self, *, keeps: bool) -> None:
        self.keeps = keeps
        self._data: dict[StoredTensor, Bytes] = {}
        self._locks: dict[StoredTensor, threading.Lock] = {}

    def read(self, tensor: StoredTensor) -> Bytes:
        data = self._data
        if not self.keeps:
            return tensor.read()
        with self._locks.setdefault(tensor, threading.Lock()):
            if tensor not in data:
                data[tensor] = tensor.read()
            return data[tensor]

    def chunks(self, tensor: StoredTensor) -> Iterable[Bytes]:
        return [self.read(tensor)] if self.keeps else tensor.chunks()

    def release(self) -> None:
        self.keeps, self._data = False, {}


class Reading:
    """Starts hashing at once. `own` holds the checkpoint's tensors, and `base` those of an adapter's base model."""

    def __init__(
        self, contents: Contents, cache: ChecksumCache, own: Held | None = None, base: Held | None = None
    ) -> None:
        self.contents = contents
        self._own, self._base = own or Held(keeps=False), base or Held(keeps=False)
        self._base_files = set(contents.base.signatures if contents.base else ())
        self._hasher = Hasher(cache, lambda tensor: self._holder(tensor).chunks(tensor))
        self.fingerprint = in_background(lambda: self._hasher.fingerprint(contents), "bbp-hash")

    def weights(self) -> Weights:
        return self.contents.weights(self._read)

    def release(self) -> None:
        """Stop hashing, and let go of the checkpoint's own tensors. They can still be read from the disk."""
        self._hasher.cancel()
        self._own.release()

    def _holder(self, tensor: StoredTensor) -> Held:
        return self._base if tensor.pieces[0].path in self._base_files else self._own

    def _read(self, tensor: StoredTensor) -> Bytes:
        holder = self._holder(tensor)
        data = holder.read(tensor)
        if holder is self._own or not holder.keeps:
            return data
        copy = aligned_bytes(len(data))  # the model may change its weights, and the next adapter needs them too
        copy[:] = data
        return copy
