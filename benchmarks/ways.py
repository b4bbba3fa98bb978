"""One way of measuring a profile, in a process of its own, so that each can have its own libraries.

peers.py starts this with a way's name, and sends a request on each line: window ids, or "rate".
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

Forward = Callable[[Tensor, int | None], Tensor]  # ids and the bypassed block, to logits


def clock(device: str) -> float:
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


def load(folder: str, device: str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)


def copied(model: Any) -> Any:
    """With its weights in memory, as bbp loads them, and not mapped from the file."""
    for weight in model.parameters():
        weight.data = weight.data.clone()
    return model


def hook(folder: str, device: str) -> Forward:
    model = load(folder, device)

    def forward(ids: Tensor, block: int | None) -> Tensor:
        with ExitStack() as hooks:
            if block is not None:
                hooks.enter_context(model.base_model.layers[block].register_forward_hook(lambda _, args, __: args[0]))
            return model(ids, use_cache=False).logits

    return forward


def nnsight(folder: str, device: str) -> Forward:
    from nnsight import NNsight

    plain = load(folder, device)
    model = NNsight(plain)
    blocks = getattr(model, plain.base_model_prefix).layers

    def forward(ids: Tensor, block: int | None) -> Tensor:
        with model.trace(ids, use_cache=False):
            if block is not None:
                blocks[block].skip(blocks[block].input)
            logits = model.output.logits.save()
        return logits  # noqa: RET504 (a trace cannot return)

    return forward


def transformer_lens(folder: str, device: str) -> Forward:
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(folder, device=device, dtype=torch.float32)

    def forward(ids: Tensor, block: int | None) -> Tensor:
        kept = []
        hooks = [
            (f"blocks.{block}.hook_in", lambda state, hook: kept.append(state)),
            (f"blocks.{block}.hook_out", lambda state, hook: kept.pop()),
        ]
        return model.run_with_hooks(ids, fwd_hooks=[] if block is None else hooks, use_cache=False)

    return forward


def peer_profile(forward: Forward, device: str, tokens: Tensor, blocks: int) -> dict[str, Any]:
    """All five metrics on whole logits, with whatever depends on the intact pass alone computed once."""
    ids, targets = tokens[:, :-1].to(device), tokens[:, 1:, None].to(device)
    forward_seconds, start = 0.0, clock(device)

    def timed(block: int | None) -> Tensor:
        nonlocal forward_seconds
        before = clock(device)
        logits = forward(ids, block)
        forward_seconds += clock(device) - before
        return logits

    z = timed(None)
    log_p, best = z.log_softmax(-1), z.argmax(-1, keepdim=True)
    p, top_two = log_p.exp(), torch.cat([best, z.scatter(-1, best, -torch.inf).argmax(-1, keepdim=True)], -1)
    own_p, margin = (p * log_p).sum(-1), -z.gather(-1, top_two).diff()
    counts, means = [], []
    for block in range(1, blocks - 1):
        changed = timed(block)
        log_q = changed.log_softmax(-1)
        q = log_q.exp()
        m = (p + q).mul_(0.5)
        kl = own_p - torch.linalg.vecdot(p, log_q)
        js = (own_p + torch.linalg.vecdot(q, log_q)) / 2 - torch.linalg.vecdot(m, m.clamp(min=1e-30).log_())
        nll_change = log_p.gather(-1, targets) - log_q.gather(-1, targets)
        margin_loss = margin + changed.gather(-1, top_two).diff()
        counts.append((changed.argmax(-1, keepdim=True) != best).sum((1, 2)).tolist())
        means.append([x[0].mean().item() for x in (kl, js, nll_change, margin_loss)])
    return {"seconds": clock(device) - start, "forward_seconds": forward_seconds, "counts": counts, "means": means}


def bbp_profile(model: Any, device: str, tokens: Tensor, blocks: int) -> dict[str, Any]:
    from bbp.core.interventions import BYPASS
    from bbp.core.metrics import METRICS
    from bbp.core.windows import Windows
    from bbp.engine.passes.checks import check_batch
    from bbp.engine.passes.sweep import measure

    batch = Windows((0,), (0,) * len(tokens), tokens.numpy(), ()).batch(range(len(tokens)))
    start = clock(device)
    measured = measure(model, batch, BYPASS.conditions(blocks)).values()
    if not all(check.passed for check in check_batch(batch, measured)):
        raise RuntimeError("a numerical check failed")
    seconds = clock(device) - start
    counts = [batch.by_window(values["disagreement"]).sum(1).tolist() for values in measured]
    # Of the first window only, because that is the one that every peer measures.
    means = [[float(batch.by_window(values[name])[0].mean()) for name in METRICS[1:]] for values in measured]
    return {"seconds": seconds, "counts": counts, "means": means}


def matrix_rate(model: Any, device: str) -> float:
    """The best float32 operations a second that any kernel, shape and way of threading keeps up."""
    from bbp.engine.hardware.kernels.linear import PackedLinear, are_faster

    rates = []
    for rows, inner, columns in [(256, 768, 1024), (1024, 768, 3072)] if device == "cpu" else [(8192, 4096, 4096)]:
        x, weight = torch.randn(rows, inner, device=device), torch.randn(columns, inner, device=device)
        kernels = [partial(torch.nn.functional.linear, weight=weight)]
        if device == "cpu" and are_faster():
            kernels.append(partial(PackedLinear(weight, None), depth=192))
        if device == "cpu" and torch.backends.mkldnn.is_available():
            onednn, packed = torch.ops.mkldnn._linear_pointwise, torch.ops.mkldnn._reorder_linear_weight(weight, rows)
            kernels.append(lambda x, onednn=onednn, packed=packed: onednn(x, packed, None, "none", [], ""))
        count = 2 * max(8, round(5e10 / (2 * rows * inner * columns)))
        for kernel in kernels:
            for each in (model.workers.map, map):
                start = clock(device)
                list(each(lambda _, kernel=kernel, x=x: kernel(x).shape, range(count)))
                rates.append(count * 2 * rows * inner * columns / (clock(device) - start))
    return max(rates)


def main(way: str, folder: str, device: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # libraries print
    with ExitStack() as stack, torch.no_grad():
        if way == "bbp":
            from bbp.engine.model.opened import opened

            model = stack.enter_context(opened(copied(load(folder, device))))
            profile = partial(bbp_profile, model, device)
        else:
            ways = {"hook": hook, "nnsight": nnsight, "transformer-lens": transformer_lens}
            profile = partial(peer_profile, ways[way](folder, device), device)
        for request in map(json.loads, sys.stdin):
            answer = matrix_rate(model, device) if request == "rate" else profile(torch.tensor(request[0]), request[1])
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
