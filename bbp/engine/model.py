"""A causal language model, opened up so that its blocks can be run one at a time."""

import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from bbp import __version__
from bbp.core.errors import BbpError, first_line
from bbp.engine import heap
from bbp.engine.devices import full_precision, is_out_of_memory
from bbp.engine.kernels import linear, native, replacing
from bbp.engine.loading import find_blocks
from bbp.engine.quiet import quiet_transformers
from bbp.engine.streaming import Stream
from bbp.engine.workers import Workers, workers_for

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Stub = Callable[[int, Tensor, Arguments], Tensor]


class _Stop(Exception):
    """Ends a forward pass that has shown what was needed."""


def residual_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    state: Tensor = args[0] if args else kwargs["hidden_states"]
    return state


def residual_out(output: Any) -> Tensor:
    state: Tensor = output if isinstance(output, Tensor) else output[0]
    return state


def with_residual(output: Any, state: Tensor) -> Any:
    """A block's output, a tensor or a tuple, with another residual in it."""
    return state if isinstance(output, Tensor) else (state, *output[1:])


def _logit_buffer(local: threading.local, columns: int, rows: int) -> Tensor:
    """A fresh allocation for each tile would cost page faults, or fragment the heap."""
    own: dict[str, Tensor] = vars(local)
    if local.buffer_name not in own or len(own[local.buffer_name]) < rows:
        own[local.buffer_name] = torch.empty(rows, columns, dtype=torch.float32)
    return own[local.buffer_name][:rows]


@dataclass(frozen=True)
class Entry:
    """The first residual, [window, position, width], and each block's other arguments."""

    state: Tensor
    arguments: list[Arguments]


class Model:
    """Made by `opened`. Nothing here knows a model family."""

    def __init__(self, module: Any, workers: Workers, stream: Stream | None, own_kernels: bool) -> None:
        self.module = module
        self.blocks = find_blocks(module)
        self.head: nn.Module = module.get_output_embeddings()
        embedding = module.get_input_embeddings().weight
        self.device: torch.device = embedding.device
        self.dtype: torch.dtype = embedding.dtype
        self.vocabulary: int = embedding.shape[0]
        self.workers = workers
        self._own_kernels = own_kernels
        self._stream = stream
        self._head_forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
        self.local = threading.local()
        with self.refusing_failures():
            self._block_output = self._first_block_output()

    @contextmanager
    def refusing_failures(self) -> Iterator[None]:
        """For a model's first passes, where an exception means that its family does not suit."""
        try:
            yield
        except (BbpError, OSError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise self.unsupported(f"running their blocks one by one fails ({first_line(error)})") from error

    def unsupported(self, reason: str) -> BbpError:
        return BbpError(f"bbp cannot measure {self.module.config.model_type} models: {reason}.")

    def logits(self, ids: Tensor) -> Tensor:
        """The model's own forward: [window, position] to [window, position, vocabulary]."""
        # With a cache, a block that is run again would attend to its earlier runs.
        logits: Tensor = self.module(input_ids=ids, use_cache=False, return_dict=True).logits
        return logits

    def resident(self, block: int) -> AbstractContextManager[None]:
        """While this lasts, the block's weights are on the device."""
        return self._stream.resident(block) if self._stream else nullcontext()

    @contextmanager
    def accelerated(self, block: nn.Module) -> Iterator[None]:
        """Only one block's packed copy exists at a time."""
        with ExitStack() as stack:
            if self._own_kernels:
                stack.enter_context(replacing.replaced_forwards(replacing.packed_forwards(block, self.workers)))
                stack.enter_context(replacing.native_attention())
            yield

    def accelerated_head(self) -> AbstractContextManager[None]:
        """Logits then last until the thread's next ones of the same `local.buffer_name`."""
        forwards = self._head_forwards
        if not forwards and self._own_kernels and type(self.head) is nn.Linear:
            buffer = partial(_logit_buffer, self.local, self.head.out_features)
            forwards = replacing.packed_forwards(self.head, self.workers, buffer)
        self._head_forwards = {} if self._stream else forwards  # where memory is short, pack for each batch
        return replacing.replaced_forwards(forwards)

    def stubbed(self) -> AbstractContextManager[None]:
        """While this lasts, `logits_around` may be called, from any thread."""

        def forward(block: int, *args: Any, **kwargs: Any) -> Any:
            state = self.local.stub(block, residual_in(args, kwargs), (args, kwargs))
            return with_residual(self._block_output, state)

        return replacing.replaced_forwards({block: partial(forward, i) for i, block in enumerate(self.blocks)})

    def logits_around(self, stub: Stub, ids: Tensor) -> Tensor:
        """The model's own forward, with `stub` in place of every block."""
        self.local.stub = stub
        try:
            return self.logits(ids)
        finally:
            self.local.stub = None

    def enter(self, ids: Tensor) -> Entry:
        """Everything that the model computes from ids [window, position] before its blocks."""
        states: list[Tensor] = []
        arguments: list[Arguments] = []

        def record(block: int, state: Tensor, call: Arguments) -> Tensor:
            if block != len(arguments) or state.shape[:-1] != ids.shape or (states and state is not states[0]):
                raise self.unsupported("their blocks do not simply hand on one residual")
            states.append(state)
            arguments.append(call)
            if len(arguments) == len(self.blocks):
                raise _Stop
            return state

        with self.stubbed(), suppress(_Stop):
            self.logits_around(record, ids)
        if len(arguments) != len(self.blocks):
            raise self.unsupported("they do not run every block")
        return Entry(states[0], arguments)

    def run_block(self, block: int, state: Tensor, entry: Entry) -> Tensor:
        args, kwargs = entry.arguments[block]
        if args:
            return residual_out(self.blocks[block](state, *args[1:], **kwargs))
        return residual_out(self.blocks[block](**{**kwargs, "hidden_states": state}))

    def _first_block_output(self) -> Any:
        """Stubs must answer in the blocks' form, which may be a tuple."""

        def stop(_block: nn.Module, _args: Any, output: Any) -> None:
            raise _Stop(output)

        try:
            with self.resident(0), self.blocks[0].register_forward_hook(stop):
                self.logits(torch.zeros(1, 2, dtype=torch.long, device=self.device))
        except _Stop as stopped:
            return stopped.args[0]
        raise self.unsupported("they do not run every block")

    def close(self) -> None:
        self._head_forwards = {}

    def environment(self) -> dict[str, Any]:
        return {
            "bbp": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "attention": self.module.config.get_text_config()._attn_implementation,
            "matrix_kernels": "bbp" if self._own_kernels else "torch",
            "metric_kernels": "bbp" if self.device.type == "cpu" and native.library() else "torch",
            "tf32": self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32",
            "streamed": self._stream is not None,
        }


@contextmanager
def opened(module: Any, *, stream: bool = False) -> Iterator[Model]:
    weight = module.get_input_embeddings().weight
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(full_precision())
        stack.enter_context(quiet_transformers())
        workers = stack.enter_context(workers_for(weight.device))
        own_kernels = False
        if weight.is_cpu and weight.dtype == torch.float32:
            [own_kernels] = workers.map(lambda _: linear.are_faster(), [None])  # timed as it will run
        source = stack.enter_context(closing(Stream(find_blocks(module), weight.device))) if stream else None
        heap.return_freed_memory()  # the tokenizer's, and the last checkpoint's
        yield stack.enter_context(closing(Model(module.eval().requires_grad_(False), workers, source, own_kernels)))
