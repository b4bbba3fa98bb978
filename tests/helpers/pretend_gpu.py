"""A pretend GPU for a CPU build of torch on Linux. Tensors say cuda:0, and their values live on the CPU.

    pytest -p pretend_gpu -m cuda
    python tests/helpers/pretend_gpu.py -m bbp check
    python tests/helpers/pretend_gpu.py benchmarks/gpu.py --shape tiny

Like CUDA, it refuses mixed devices, .numpy() and CPU generators, runs out of memory, and reports waits under
set_sync_debug_mode("error"). It says nothing of CUDA's rounding, choice of kernels, races between streams or speed.
It has no backward pass. It cannot be undone, so it needs a process of its own.
"""

import ctypes
import os
import runpy
import sys
import threading
import weakref
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch

aten = torch.ops.aten
GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
NAME = "pretend GPU"

COPIES = {aten.copy_, aten._to_copy}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # these take indices on the CPU
WAITS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select}
FACTORIES = ["empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "linspace", "eye"]


class Memory:
    """Counts each storage once, for as long as it lives."""

    def __init__(self, total):
        self.total = self.limit = total
        self.used = self.peak = 0
        self._storages, self._lock = set(), threading.RLock()

    def charge(self, storage):
        key, size = storage._cdata, storage.nbytes()
        with self._lock:
            if key in self._storages:
                return
            if self.used + size > self.limit:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes on the {NAME}.")
            self._storages.add(key)
            self.used += size
            self.peak = max(self.peak, self.used)
        weakref.finalize(storage, self._release, key, size)

    def _release(self, key, size):
        with self._lock:
            self._storages.remove(key)
            self.used -= size


memory = Memory(total=80 * 10**9)
_state = SimpleNamespace(waits_are_errors=False, factories=None)


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, value):
        memory.charge(value.untyped_storage())
        layout = {"strides": value.stride(), "storage_offset": value.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, value.shape, dtype=value.dtype, device=GPU, **layout)
        tensor.value = value
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, _types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})

    def __repr__(self):
        return f"OnGpu({self.value})"

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, _stream):
        pass


def _run(operator, args, kwargs):
    family = operator.overloadpacket
    if family is aten.to:
        return operator.decompose(*args, **kwargs)
    _require_one_device(family, args, kwargs)
    to_host = kwargs.get("device") is not None and kwargs["device"].type != "cuda"
    if _state.waits_are_errors and _waits(family, args, to_host):
        raise RuntimeError(f"called a synchronizing CUDA operation ({operator})")
    host_args, host_kwargs = _map(_on_host, args), {key: _map(_on_host, x) for key, x in kwargs.items()}
    if family is aten.histc:  # only CUDA's takes integers
        result = operator(host_args[0].float(), *host_args[1:], **host_kwargs).to(args[0].dtype)
    elif family in (aten.log_softmax, aten._log_softmax):  # CUDA adds in a tree, and the CPU in one long chain
        half_to_float = family is aten._log_softmax and args[2]  # which only CUDA can do
        dtype = torch.float32 if half_to_float else operator(*host_args, **host_kwargs).dtype
        result = host_args[0].double().log_softmax(args[1]).to(dtype)
    else:
        result = operator(*host_args, **host_kwargs)
    if to_host or (family is aten.copy_ and not isinstance(args[0], OnGpu)):
        return result
    inputs = [x for x in _leaves(args, kwargs) if isinstance(x, OnGpu)]
    return _map(lambda x: _on_gpu(x, inputs, in_place=operator._schema.is_mutable), result)


def _leaves(args, kwargs):
    for argument in (*args, *kwargs.values()):
        yield from argument if isinstance(argument, list | tuple) else [argument]


def _map(function, x):
    """torch's tree_map would take longer than the tiny operators that it serves."""
    return type(x)([_map(function, item) for item in x]) if type(x) in (list, tuple) else function(x)


def _require_one_device(family, args, kwargs):
    if family in INDEXING and isinstance(args[0], OnGpu):
        args = args[2:]
    for x in _leaves(args, kwargs):
        if isinstance(x, torch.Generator):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if torch.is_tensor(x) and not isinstance(x, OnGpu) and x.dim() > 0 and family not in COPIES:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({family})")


def _waits(family, args, to_host):
    if family is aten.copy_:
        non_blocking = any(args[2:])
        return isinstance(args[0], OnGpu) != isinstance(args[1], OnGpu) and not non_blocking
    return family in WAITS or (family is aten._to_copy and to_host)


def _on_host(x):
    if isinstance(x, torch.device) and x.type == "cuda":
        return CPU
    return x.value if isinstance(x, OnGpu) else x


def _on_gpu(result, inputs, *, in_place):
    if not torch.is_tensor(result):
        return result
    for tensor in inputs:
        if in_place and tensor.value is result:
            return tensor
    if inputs and inputs[0].value.untyped_storage()._cdata == result.untyped_storage()._cdata:
        with torch.inference_mode(inputs[0].is_inference()):  # a view must be of its base's kind
            return OnGpu(result)
    return OnGpu(result)


class _Stream:
    """Also its own event. Work is done by the time its call returns."""

    def __init__(self, *_, **__):
        pass

    def record_event(self):
        return self

    def synchronize(self):
        pass


class _Context(nullcontext):
    pass


def _pretend_in_python():
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": NAME,
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(
            name=NAME, major=9, minor=0, total_memory=memory.total, memory_clock_rate=2619000, memory_bus_width=5120
        ),
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        **dict.fromkeys(["_lazy_init", "empty_cache", "synchronize", "manual_seed_all"]),
    }
    cuda = torch.cuda
    for name, answer in answers.items():
        setattr(cuda, name, lambda *_, answer=answer, **__: answer)
    cuda.get_rng_state = lambda *_: torch.get_rng_state()
    cuda.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    cuda.Stream = cuda.current_stream = _Stream
    cuda.device = cuda.stream = _Context
    cuda.mem_get_info = lambda *_: (memory.total - memory.used, memory.total)
    cuda.memory_allocated = cuda.memory_reserved = lambda *_: memory.used
    cuda.max_memory_allocated = lambda *_: memory.peak
    cuda.reset_peak_memory_stats = lambda *_: setattr(memory, "peak", memory.used)
    cuda.set_per_process_memory_fraction = lambda share, *_: setattr(memory, "limit", share * memory.total)
    cuda.set_sync_debug_mode = lambda mode: setattr(_state, "waits_are_errors", mode == "error")
    torch.Tensor.pin_memory = torch.Tensor.clone
    # Module.to cannot turn a parameter into an OnGpu in place.
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    to = torch.Tensor.to
    torch.Tensor.cuda = lambda self, *_, **__: to(self, GPU)
    torch.Tensor.to = lambda self, *args, **kwargs: to(
        self, *map(_numbered, args), **{key: _numbered(x) for key, x in kwargs.items()}
    )


def _numbered(x):
    """torch asks the device guard which GPU a bare "cuda" means, and the borrowed guard would answer with the CPU."""
    return GPU if isinstance(x, str | torch.device) and str(x) == "cuda" else x


def _pretend_in_the_dispatcher():
    # Indexing needs a device guard, and a CPU build has none for CUDA. The CPU's does nothing, so it will do.
    c10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[0]
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device="cuda") then copies from the CPU
    # Registered kernels hold in every thread, as a dispatch mode would not, while their library lives.
    _state.factories = torch.library.Library("aten", "IMPL")
    for name in FACTORIES:
        family, _, overload = name.partition(".")
        operator = getattr(getattr(aten, family), overload or "default")
        _state.factories.impl(name, lambda *args, _operator=operator, **kwargs: _run(_operator, args, kwargs), "CUDA")


def _hand_values_to_tritons_interpreter():
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run
    InterpretedFunction.run = lambda self, *args, **kwargs: run(self, *map(_on_host, args), **kwargs)


def install():
    import transformers.modeling_utils  # noqa: F401 (afterwards, it would look for CUDA's libraries)

    _pretend_in_python()
    _pretend_in_the_dispatcher()
    if os.environ.get("TRITON_INTERPRET") == "1":
        _hand_values_to_tritons_interpreter()


def pytest_configure():
    """Elsewhere, the tests use a real GPU or skip."""
    if sys.platform == "linux" and not torch.backends.cuda.is_built():
        install()


if __name__ == "__main__":
    install()
    if sys.argv[1] == "-m":
        sys.argv = sys.argv[2:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = sys.argv[1:]
        sys.path.insert(0, str(Path(sys.argv[0]).parent))
        runpy.run_path(sys.argv[0], run_name="__main__")
