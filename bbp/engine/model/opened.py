"""A causal language model, opened up so that its blocks can be run one at a time."""

import inspect
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bbp.core.errors import BbpError
from bbp.core.interventions import Call
from bbp.engine.hardware import distributed, heap
from bbp.engine.hardware.kernels import linear
from bbp.engine.hardware.kernels.packing import Packer
from bbp.engine.hardware.memory import tile_rows
from bbp.engine.hardware.workers import Workers, workers_for
from bbp.engine.loading.streaming import Stream, can_stream
from bbp.engine.model.blocks import blocks_of, limits_of, transformers_model, unwrapped
from bbp.engine.model.borrowing import borrowed, replaced_forwards
from bbp.engine.model.residual import Arguments, Residual

log = logging.getLogger(__name__)

Forward = Callable[[Tensor], Any]
Stub = Callable[[int, Tensor, Arguments], Tensor]


class Stop(Exception):
    """Ends a forward pass that has shown what was needed."""


@dataclass(frozen=True)
class Entry:
    """The first residual, [window, position, width], and each block's arguments."""

    state: Tensor
    arguments: list[Arguments]


@dataclass
class Findings:
    """What bbp has found out about a borrowed model. A monitor keeps it from one record to the next."""

    autocast: torch.dtype | None = None  # without which the forward pass fails
    is_as_assumed: bool = False  # `behaviour.check_behaviour` has nothing more to learn
    takes_batches: bool = True
    most_pass_rows: int | None = None  # since memory ran out
    written: dict[str, bool] = field(default_factory=dict)  # by weight, whether the forward pass writes to it
    said: set[str] = field(default_factory=set)

    def warn(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            log.warning(message)


class Model:
    """A causal language model whose blocks can be run one at a time. Get one from `opened`.

    Nothing here knows a model family. The model's own forward pass, with stubs in place of its blocks, shows what each
    block is called with, and turns a last residual into logits. `known` is the transformers model, if it is one.
    """

    def __init__(
        self,
        module: Any,
        blocks: Sequence[nn.Module],
        forward: Forward | None,
        workers: Workers,
        own_kernels: bool,
        ranks: distributed.Ranks,
        findings: Findings,
    ) -> None:
        self.module = module
        self.blocks = blocks
        self.workers = workers
        self.ranks = ranks
        self.findings = findings
        self.known = transformers_model(module)
        self.has_standard_forward = self.known is not None and forward is None
        self.name = self.known.config.model_type if self.known is not None else type(unwrapped(module)).__name__
        self.head: Any = self.known.get_output_embeddings() if self.known is not None else None
        weight = _typical_weight(module)
        self.device = distributed.computing_device(module, weight)
        self.dtype: torch.dtype = findings.autocast or weight.dtype
        self.vocabulary: int = 0  # known from the first forward pass, unless transformers says it
        self.context: int | None = None
        self.short_context: int | None = None  # beyond which LongRoPE encodes all of a tensor's positions otherwise
        if self.known is not None:
            self.vocabulary, self.context = limits_of(self.known)
            rope = getattr(self.known.config.get_text_config(), "rope_parameters", None) or {}
            if rope.get("rope_type") == "longrope":
                self.short_context = rope.get("original_max_position_embeddings")
        self.most_tile_rows: int | None = None  # fewer than usual, where memory is short
        self.pass_rows = 1  # the windows, counted once for each branch, that share a hooked forward pass
        self.mean_updates: dict[int, Tensor] = {}  # each block's [width], on the windows that are being measured
        self.rounded: dict[Call, dict[int, Tensor]] = {}  # the copies that a call uses, by the id of the weight
        self.residual = Residual(blocks[0])
        self.has_plain_residual = True  # laid out as [window, position, width]. `probe` finds that out.
        self.is_sharded = distributed.is_sharded(module)
        self.local = threading.local()
        self._forward = forward or self._own_forward()
        self._stream: Stream | None = None
        self.packer = Packer(workers, self.local, is_used=own_kernels)
        self.block_output: Any = None  # the first block's, whose form the stubs answer in

    def _own_forward(self) -> Forward:
        # With a cache, a block that is run again would attend to its earlier runs.
        if self.known is None:
            takes_cache = "use_cache" in inspect.signature(unwrapped(self.module).forward).parameters
            return partial(self.module, use_cache=False) if takes_cache else self.module
        parameters = inspect.signature(type(self.known).forward).parameters
        takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
        options = {
            name: x for name, x in {"use_cache": False, "return_dict": True}.items() if takes_any or name in parameters
        }
        return lambda ids: self.module(input_ids=ids, **options)

    def unsupported(self, reason: str) -> BbpError:
        return BbpError(f"bbp cannot measure {self.name} models: {reason}.")

    @property
    def tile_rows(self) -> int:
        """The number of positions whose logits exist at one time, for each branch."""
        usual = tile_rows(self.vocabulary, on_gpu=self.device.type == "cuda")
        return min(usual, self.most_tile_rows or usual)

    def logits(self, ids: Tensor, positions: int | None = None) -> Tensor:
        """Run the model's own forward pass, from ids [window, position] to logits [window, position, vocabulary].

        `positions` is how many to expect, where a hook keeps only some.
        """
        self.ranks.before_pass()
        dtype = self.findings.autocast
        # Autocast's cache would hold a second copy of every weight.
        with torch.autocast(self.device.type, dtype, cache_enabled=False) if dtype else nullcontext():
            candidates = _tensors_in(self._forward(ids))
        shape = (len(ids), positions or ids.shape[1])
        fitting = [x for x in candidates if x.shape[:-1] in (shape, (shape[0] * shape[1],))]
        if len(fitting) > 1:  # hidden states, say, or a second head's logits
            fitting = [x for x in fitting if x.shape[-1] == self.vocabulary]
        if len(fitting) != 1:
            returned = " and ".join(f"a tensor of shape {list(x.shape)}" for x in candidates) or "no logits"
            raise BbpError(
                f"For token ids of shape {list(ids.shape)} the model returns {returned}, and bbp needs one tensor with"
                " the logits of every position. Pass a function that returns it as [window, position, vocabulary],"
                " as forward=lambda ids: model(ids, ids)[0] does for nanoGPT."
            )
        return fitting[0].reshape(*shape, -1).to(self.device)

    @property
    def is_streamed(self) -> bool:
        return self._stream is not None

    def start_streaming(self) -> bool:
        """Let go of the blocks' weights, and read each block's from the disk when it is needed. Say if that can be."""
        if not can_stream(self.blocks):
            return False
        self._stream = Stream(self.blocks, self.device)
        self.packer.release_head()
        return True

    def resident(self, block: int) -> AbstractContextManager[None]:
        """While this lasts, the block's weights are on the device."""
        return self._stream.resident(block) if self._stream else nullcontext()

    @contextmanager
    def weights_on_demand(self) -> Iterator[None]:
        """While this lasts, a streamed block gets its weights whenever it is called."""

        def forward(block: int, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self.resident(block):
                return usual(*args, **kwargs)

        streamed = enumerate(self.blocks if self._stream else ())
        with replaced_forwards({block: partial(forward, index, block.forward) for index, block in streamed}):
            yield

    def accelerated(self, block: nn.Module) -> AbstractContextManager[None]:
        """While this lasts, the block's linear layers run on bbp's kernels, if those are in use."""
        return replaced_forwards(self.packer.block_forwards(block))

    def learn_block_output(self, ids: Tensor) -> None:
        """Run the model up to its second block, to learn the form in which stubs must answer, such as a tuple."""

        def stop(_block: nn.Module, _args: Any, output: Any) -> None:
            self.block_output = output
            self.residual.learn_from(output)
            raise Stop

        with self.resident(0), self.blocks[0].register_forward_hook(stop), suppress(Stop):
            self.logits(ids)
            raise BbpError("The model never runs the first of these blocks. Pass the right ones as blocks=.")

    def stubbed(self) -> AbstractContextManager[None]:
        """While this lasts, `logits_around` may be called, from any thread."""
        if self.block_output is None:
            self.learn_block_output(torch.zeros(1, 2, dtype=torch.long, device=self.device))

        def forward(block: int, *args: Any, **kwargs: Any) -> Any:
            state = self.local.stub(block, self.residual.read((args, kwargs)), (args, kwargs))
            return self.residual.replace(self.block_output, state)

        return replaced_forwards({block: partial(forward, i) for i, block in enumerate(self.blocks)})

    def logits_around(self, stub: Stub, ids: Tensor) -> Tensor:
        """Run the model's own forward pass, with `stub` in place of every block."""
        self.local.stub = stub
        return self.logits(ids)

    def enter(self, ids: Tensor) -> Entry:
        """Compute everything that the model computes from ids [window, position] before its blocks."""
        arguments: list[Arguments] = []

        def record(_block: int, state: Tensor, call: Arguments) -> Tensor:
            arguments.append(call)
            if len(arguments) == len(self.blocks):
                raise Stop
            return state

        with self.stubbed(), suppress(Stop):
            self.logits_around(record, ids)
        return Entry(self.residual.read(arguments[0]), arguments)

    def run_block(self, block: int, state: Tensor, entry: Entry) -> Tensor:
        """Run a block on `state`, with its other arguments from `entry`. The block may be on another device."""
        arguments = entry.arguments[block]
        args, kwargs = self.residual.write(arguments, state.to(self.residual.read(arguments).device))
        return self.residual.of(self.blocks[block](*args, **kwargs)).to(state.device)

    def close(self) -> None:
        self.packer.release_head()
        vars(self.local).clear()
        if self._stream:
            self._stream.close()


def _tensors_in(output: Any) -> list[Tensor]:
    """List the tensors in a model's output that could be the logits, which a loss cannot."""
    if isinstance(output, Mapping):
        output = output.get("logits")
    output = getattr(output, "logits", output)
    candidates = output if isinstance(output, tuple | list) else [output]
    return [x for x in candidates if isinstance(x, Tensor) and x.ndim >= 2]


def _typical_weight(module: nn.Module) -> Tensor:
    """Find the token embedding, or else the largest weight. Its device and dtype count as the model's."""
    if (known := transformers_model(module)) is not None:
        embedding: Tensor = known.get_input_embeddings().weight
        return embedding
    return max((weight for weight in module.parameters() if weight.is_floating_point()), key=torch.numel)


@contextmanager
def opened(
    module: Any,
    *,
    blocks: Any = None,
    forward: Forward | None = None,
    stream: bool = False,
    findings: Findings | None = None,
) -> Iterator[Model]:
    """Open a module for measuring, and leave it as it was. `stream` is for one whose blocks' weights are still on disk.

    Give `findings` for a borrowed model, which is someone else's, in their process. Its behaviour is then checked, no
    weight is copied, and the heap is left alone.
    """
    blocks = blocks_of(module, blocks)
    weight = _typical_weight(module)
    if weight.device.type not in ("cpu", "cuda"):
        raise BbpError(f"The model's weights are on {weight.device}. bbp runs on a CPU or a CUDA GPU.")
    device = distributed.computing_device(module, weight)
    is_sharded = distributed.is_sharded(module)
    is_borrowed = findings is not None
    with ExitStack() as stack:
        in_step = distributed.ranks_in_step(module, blocks, device) if is_sharded else nullcontext(distributed.Ranks())
        ranks = stack.enter_context(in_step)
        stack.enter_context(borrowed(module, device, findings.written if findings and not is_sharded else None))
        if transformers_model(module) is not None:
            from bbp.engine.loading.pretrained import quiet_transformers

            stack.enter_context(quiet_transformers())
        workers = stack.enter_context(workers_for(device, is_borrowed=is_borrowed, in_turn=is_sharded))
        own_kernels = False
        if not is_borrowed:
            heap.return_freed_memory()  # the tokenizer's, and the last checkpoint's
            if weight.is_cpu and weight.dtype == torch.float32:
                [own_kernels] = workers.map(lambda _: linear.are_faster(), [None])  # timed as it will run
        findings = findings or Findings(is_as_assumed=True)
        model = stack.enter_context(closing(Model(module, blocks, forward, workers, own_kernels, ranks, findings)))
        if stream:
            model.start_streaming()
        yield model
