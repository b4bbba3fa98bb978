"""Keeps one block's weights on the device, while a thread reads the next block's."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bbp.engine.hardware import heap
from bbp.engine.loading.weights import Deferred


def can_stream(blocks: Sequence[nn.Module]) -> bool:
    """Say whether bbp loaded these blocks, and so knows how to read their weights again."""
    return any(isinstance(_deferred(weight), Deferred) for block in blocks for weight in block.parameters())


def _deferred(weight: Tensor | None) -> Any:
    return getattr(weight, "deferred", weight)


class Stream:
    """Frees the blocks' weights, and then reads one block's at a time from the disk."""

    def __init__(self, blocks: Sequence[nn.Module], device: torch.device) -> None:
        self._device = device
        self._slots: list[list[tuple[dict[str, Any], str, Any]]] = [
            [
                (module._parameters, name, _deferred(weight))
                for module in block.modules()
                for name, weight in module._parameters.items()
                if isinstance(_deferred(weight), Deferred)
            ]
            for block in blocks
        ]
        for index in range(len(blocks)):
            self._free(index)
        self._resident: set[int] = set()
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[list[Tensor]]] = {}
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def resident(self, index: int) -> Iterator[None]:
        """While this lasts, the block's weights are on the device."""
        if index in self._resident:
            yield
            return
        weights = (self._ahead.pop(index, None) or self._fetch(index)).result()
        following = range(len(self._slots))[index + 1 : index + 2]
        self._ahead = {x: self._ahead.get(x) or self._fetch(x) for x in following}
        self._resident.add(index)
        try:
            for (parameters, name, _), weight in zip(self._slots[index], weights, strict=True):
                if self._side:
                    weight.record_stream(torch.cuda.current_stream(self._device))
                parameters[name] = nn.Parameter(weight, requires_grad=False)
            yield
        finally:
            weights.clear()
            self._resident.remove(index)
            self._free(index)

    def _free(self, index: int) -> None:
        for parameters, name, deferred in self._slots[index]:
            parameters[name] = deferred
        heap.return_freed_memory()

    def _fetch(self, index: int) -> Future[list[Tensor]]:
        earlier_work = torch.cuda.current_stream(self._device).record_event() if self._side else None
        return self._reader.submit(self._read, index, earlier_work)

    def _read(self, index: int, earlier_work: Any) -> list[Tensor]:
        if self._side is None:
            return [deferred.read() for _, _, deferred in self._slots[index]]
        with torch.cuda.device(self._device), torch.cuda.stream(self._side):
            pinned = [(deferred.read_narrow().pin_memory(), deferred.dtype) for _, _, deferred in self._slots[index]]
            earlier_work.synchronize()  # else the host runs ahead and fills the GPU with blocks
            weights = [weight.to(self._device, non_blocking=True).to(dtype) for weight, dtype in pinned]
        self._side.synchronize()  # only this thread waits
        return weights

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._ahead.clear()
