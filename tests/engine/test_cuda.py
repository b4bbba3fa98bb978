"""On a real GPU (make test-gpu), or on the pretend one (make test)."""

import gc
import json
import runpy
import sys
from collections import Counter
from functools import wraps
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import plain
import pytest
import torch
import transformers
from families import FAMILIES
from task_items import choice_items, write_jsonl
from tiny import SMALL, query, save, save_run, tiny_model, write_text
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import bbp as package
from bbp.engine.hardware import devices, distributed
from bbp.engine.hardware.kernels import scores, triton_probe
from bbp.engine.passes import metrics, sweep

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

ONE_WINDOW = ["--text-seeds", 11, "--windows-per-seed", 1, "--length", 12]


def evaluate(bbp, device, db, *options, windows=SMALL, fails=False):
    return bbp("eval", "run", "--text", write_text(), *windows, "--device", device, "--db", db, *options, fails=fails)


def stored(key, db="gpu.db"):
    return {x for (x,) in query("SELECT json_extract(environment, '$.' || ?) FROM executions", key, db=db)}


def assert_same_profiles(found="gpu.db", expected="cpu.db"):
    assert query("SELECT DISTINCT substr(device, 1, 4) FROM executions", db=found) == [("cuda",)]
    assert stored("method", found) == {"sweep"}
    ours, theirs = plain.all_rows(found), plain.all_rows(expected)
    assert [x[:6] for x in ours] == [x[:6] for x in theirs]
    np.testing.assert_allclose([x[6] for x in ours], [x[6] for x in theirs], atol=1)
    np.testing.assert_allclose([x[7:-1] for x in ours], [x[7:-1] for x in theirs], rtol=1e-3, atol=1e-4)


def test_rounding_to_fewer_bits_gives_the_cpus_profile(bbp):
    save_run("run", (10,))
    for device, db in (("cpu", "cpu.db"), ("cuda", "gpu.db")):
        evaluate(bbp, device, db, "--intervention", "quantize:4", windows=ONE_WINDOW)
    assert_same_profiles()


@pytest.mark.parametrize("name", ["GPT-NeoX (Pythia)", "OLMo-3", "Gemma-2", "GPT-2", "Mixtral"])
def test_eval_agrees_with_the_cpu(bbp, name):
    save_run("run", (1,), family=FAMILIES[name].model_type, **FAMILIES[name].settings)
    evaluate(bbp, "cpu", "cpu.db")
    evaluate(bbp, "auto", "gpu.db")
    assert_same_profiles()
    assert stored("tf32") == stored("reduced_precision_reductions") == {False}


def test_interventions_and_perturbations_agree_with_the_cpu(bbp):
    save_run("run", (1, 2), blocks=4)
    interventions = [x for name in ("attention", "mlp", "repeat", "swap") for x in ("--intervention", name)]
    for device, db in (("cpu", "cpu.db"), ("cuda", "gpu.db")):
        evaluate(bbp, device, db, *interventions)
        for experiment in ("matched", "directions"):
            bbp("perturb", experiment, "--device", device, "--db", db)
    assert_same_profiles()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_streaming_changes_nothing(bbp, start_streaming, dtype):
    save_run("run", (1,))
    evaluate(bbp, "cuda", "whole.db", "--dtype", dtype)
    start_streaming()
    evaluate(bbp, "cuda", "gpu.db", "--dtype", dtype)
    assert (stored("streamed", "whole.db"), stored("streamed")) == ({False}, {True})
    assert plain.all_rows("gpu.db") == plain.all_rows("whole.db")


def test_model_that_masks_tokens_is_measured(bbp, monkeypatch):
    save_run("run", (1,))
    forward = transformers.LlamaForCausalLM.forward

    @wraps(forward)
    def masking(self, *arguments, **options):
        output = forward(self, *arguments, **options)
        output.logits[..., 256:] = -torch.inf  # the text has only bytes
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", masking)
    evaluate(bbp, "cpu", "cpu.db")
    evaluate(bbp, "cuda", "gpu.db")
    assert_same_profiles()


@pytest.fixture
def allow_memory():
    """Torch's allocator then really refuses more, while the GPU still reports its memory as free."""

    def allow(size):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])

    yield allow
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(
    ("sizes", "allowed", "notice"),
    [
        ({"blocks": 3, "intermediate_size": 100_000}, 250e6, "Going on with batches of"),
        ({"blocks": 8, "intermediate_size": 80_000}, 200e6, "Going on with the weights streamed"),
    ],
)
def test_running_out_of_memory_is_recovered_from(bbp, allow_memory, sizes, allowed, notice):
    save_run("run", (1,), initializer_range=0.02, **sizes)
    windows = ONE_WINDOW if "streamed" in notice else SMALL
    evaluate(bbp, "cuda", "whole.db", windows=windows)
    allow_memory(allowed)
    assert notice in evaluate(bbp, "cuda", "gpu.db", windows=windows).stderr
    assert_same_profiles(expected="whole.db")


def test_streaming_stays_within_a_budget_that_has_room_for_one_pass_only(bbp):
    """Gemma-2 makes the whole matrix of attention scores, which here outweighs all else."""
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 8, "head_dim": 32}
    save_run("run", (1,), family="gemma2", blocks=10, max_position_embeddings=2048, initializer_range=0.02, **sizes)
    windows = [*ONE_WINDOW[:-1], 1100]
    evaluate(bbp, "cuda", "first.db", windows=ONE_WINDOW)  # libraries take their own memory on first use
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    evaluate(bbp, "cuda", "gpu.db", "--max-memory", "180MB", windows=windows)
    assert stored("streamed") == {True}
    assert torch.cuda.max_memory_allocated() - before < 180e6


def test_too_little_memory_for_anything_gets_one_message(bbp, allow_memory):
    save_run("run", (1,), blocks=3, intermediate_size=100_000)
    allow_memory(1e6)
    assert "Out of memory on cuda:0, even for one window" in evaluate(bbp, "cuda", "gpu.db", fails=True).stderr


def test_fault_of_the_gpu_is_not_blamed_on_the_model(bbp, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    save_run("run", (1,))
    monkeypatch.setattr(torch.nn.functional, "linear", fail)
    message = evaluate(bbp, "cuda", "gpu.db", fails=True).stderr
    assert "The GPU failed (CUDA error: no kernel image" in message
    assert "cannot measure" not in message


@pytest.mark.parametrize("cause", ["CUDA-capable device(s) is/are busy or unavailable", "out of memory"])
def test_gpu_that_another_program_holds_gets_one_message(bbp, monkeypatch, cause):
    def fail(*_):
        raise RuntimeError(f"CUDA error: {cause}")

    save_run("run", (1,))
    monkeypatch.setattr(torch.cuda, "mem_get_info", fail)
    assert f"cannot use cuda:0 (CUDA error: {cause})" in evaluate(bbp, "cuda", "gpu.db", fails=True).stderr


def test_no_branch_makes_the_host_wait(bbp, monkeypatch):
    def strict(function):
        def run(*arguments):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return function(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return run

    for name in ("_advance", "_keep_sizes", "_score_tile"):
        monkeypatch.setattr(sweep, name, strict(getattr(sweep, name)))
    save_run("run", (1,))
    evaluate(bbp, "cuda", "gpu.db")
    assert stored("method") == {"sweep"}  # an error in the sweep would have led to hooks


def test_without_triton_there_is_one_notice(bbp, monkeypatch, request):
    monkeypatch.setitem(sys.modules, "triton", None)
    triton_probe.working_kernel.cache_clear()
    request.addfinalizer(triton_probe.working_kernel.cache_clear)
    save_run("run", (1,), blocks=3)
    assert evaluate(bbp, "cuda", "gpu.db").stderr.count("Triton is not installed") == 1
    assert stored("metric_kernels") == {"torch"}


@pytest.mark.triton
def test_eval_runs_the_triton_kernel(bbp, monkeypatch):
    pytest.importorskip("triton")
    assert metrics.kernel_name(torch.device("cuda", 0)) == "triton"
    monkeypatch.delattr(metrics.scores, "reduce_with_torch")
    save_run("run", (1,), blocks=3)
    evaluate(bbp, "cpu", "cpu.db", windows=ONE_WINDOW)
    evaluate(bbp, "cuda", "gpu.db", windows=ONE_WINDOW)
    assert_same_profiles()
    assert stored("metric_kernels") == {"triton"}


class Passes(TorchDispatchMode):
    """Counts, in tensors of one size, what torch's operators read and write."""

    def __init__(self, size):
        super().__init__()
        self.size, self.counts = size, Counter()

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and operator.overloadpacket.__name__ not in ("gather", "scatter_", "new_empty"):
            for kind, tensors in (("read", args), ("written", result)):
                self.counts[kind] += sum(x.numel() // self.size for x in tree_leaves(tensors) if torch.is_tensor(x))
        return result


def test_torch_path_passes_over_a_branch_35_times(monkeypatch):
    monkeypatch.setattr(triton_probe, "working_kernel", lambda _: None)
    intact, changed = torch.randn(2, 4, 1000, generator=torch.Generator().manual_seed(0)).half().to("cuda")
    scorer = metrics.Scorer(intact, torch.zeros(4, dtype=torch.long).to("cuda"))
    scorer(changed)
    with Passes(changed.numel()) as passes:
        scorer(changed)
    assert passes.counts == {"read": 23, "written": 12}


def test_check_passes(bbp):
    found = json.loads(bbp("check", "--json").stdout)
    assert found["device"].startswith("cuda")
    assert found["kernels"] == {"matrix": "torch", "metric": metrics.kernel_name(torch.device("cuda", 0))}


def test_benchmark_writes_its_figures(monkeypatch):
    script = Path(__file__).parents[2] / "benchmarks/gpu.py"
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--shape", "tiny", "--windows", "2", "--length", "16"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    cases = json.loads(Path("gpu-benchmark.json").read_text())["cases"]
    assert {name: case["passed"] for name, case in cases.items()} == {"tiny float16": True, "tiny float32": True}


def test_explain_agrees_with_the_cpu(bbp):
    command = ["explain", save(tiny_model(), "model"), "--prompt", "the rain in the hills"]
    assert bbp(*command, "--device", "cuda").stdout == bbp(*command, "--device", "cpu").stdout


TOKENS = torch.randint(256, (3, 25), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("own_forward", [False, True])
def test_profile_of_a_model_on_the_gpu_agrees_with_the_cpu(own_forward):
    def profile(device):
        model = tiny_model().to(device)
        forward = (lambda ids: 2 * model(ids, use_cache=False).logits) if own_forward else None
        return package.profile(model, TOKENS.to(device), forward=forward)

    np.testing.assert_allclose(profile("cuda")["kl"], profile("cpu")["kl"], rtol=1e-3)


def test_monitor_records_a_training_run_and_leaves_it_as_it_was(request):
    """The steps are random, because the pretend GPU has no backward pass."""
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.backends.cuda.matmul.allow_tf32 = True

    def train(monitor):
        model = tiny_model(blocks=4, attention_dropout=0.2, attn_implementation="eager").to("cuda").train()
        ids, losses, profiles = TOKENS.to("cuda"), [], []
        for step in range(3):
            if monitor:
                profiles.append(monitor.record(model, step))
            losses.append(model(ids, labels=ids).loss.item())
            with torch.no_grad():
                for weight in model.parameters():
                    weight += 0.05 * torch.randn_like(weight)
        return losses, profiles

    (watched, profiles), (alone, _) = train(package.Monitor(TOKENS, db="gpu.db")), train(None)
    assert watched == pytest.approx(alone, rel=1e-4)
    assert torch.backends.cuda.matmul.allow_tf32
    np.testing.assert_allclose(profiles[0]["kl"], package.profile(tiny_model(blocks=4), TOKENS)["kl"], rtol=1e-3)
    assert query("SELECT DISTINCT step FROM profiles ORDER BY 1", db="gpu.db") == [(0,), (1,), (2,)]
    assert stored("tf32") == {False}


@pytest.mark.parametrize("first_device", ["cpu", "cuda"])
def test_model_that_is_split_over_two_devices_agrees_with_the_cpu(first_device):
    """Each module moves its arguments inside its forward, as under accelerate's device_map."""
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    model, second_device = tiny_model(), "cuda" if first_device == "cpu" else "cpu"
    body = model.model
    parts = [body.embed_tokens, body.rotary_emb, *body.layers, body.norm, model.lm_head]
    for index, part in enumerate(parts):
        device = torch.device("cuda:0" if (first_device if index < 4 else second_device) == "cuda" else "cpu")
        add_hook_to_module(part.to(device), AlignDevicesHook(device))
    options = {"interventions": ["mlp", "swap", "repeat"], "ends": True}
    split, whole = package.profile(model, TOKENS, **options), package.profile(tiny_model(), TOKENS, **options)
    assert split.method == "hooks"
    for name in whole.interventions:
        for metric in ("kl", "r_nat"):
            np.testing.assert_allclose(split.of(name)[metric], whole.of(name)[metric], rtol=1e-3)


def test_weights_offloaded_by_fsdp_count_as_on_the_gpu_under_nccl(monkeypatch):
    monkeypatch.setattr(distributed, "is_sharded", lambda _: True)
    for backend, device in (("nccl", "cuda"), ("cuda:nccl,cpu:gloo", "cuda"), ("gloo", "cpu")):
        monkeypatch.setattr(torch.distributed, "get_backend", lambda backend=backend: backend)
        assert distributed.computing_device(torch.nn.Identity(), torch.zeros(1)).type == device


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("streams", [False, True])
def test_half_precision_weights_are_sent_as_they_are_stored(bbp, monkeypatch, start_streaming, family, streams):
    save(tiny_model(family).bfloat16(), "run/step1")
    evaluate(bbp, "cpu", "cpu.db")
    sent, to = set(), torch.Tensor.to

    def noting(self, *arguments, **options):
        moved = to(self, *arguments, **options)
        if self.is_cpu and moved.is_cuda and self.is_floating_point() and self.numel() > 500:
            sent.add(self.dtype)
        return moved

    if streams:
        start_streaming()
    triton_probe.working_kernel(torch.device("cuda", 0))
    monkeypatch.setattr(torch.Tensor, "to", noting)
    evaluate(bbp, "cuda", "gpu.db")
    assert sent == {torch.bfloat16}
    assert_same_profiles()


def test_tf32_is_stored_as_on_where_fla_has_the_kernels(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "fla", sys)
    for name, tf32 in (("plain", False), ("delta", True)):
        model = tiny_model().to("cuda")
        if tf32:  # as in the source of Qwen3-Next
            monkeypatch.setattr(sys.modules[type(model).__module__], "torch_chunk_gated_delta_rule", 1, raising=False)
        package.Monitor(TOKENS, db=f"{name}.db").record(model, 0)
        assert (stored("tf32", f"{name}.db"), "fla package" in caplog.text) == ({tf32}, tf32)


def test_task_agrees_with_the_cpu(bbp):
    save_run("run", (1,))
    for device, db in (("cpu", "cpu.db"), ("cuda", "gpu.db")):
        task = ["--task", write_jsonl(choice_items())]
        bbp("eval", "run", *task, "--intervention", "mlp", "--device", device, "--db", db)
    assert_same_profiles()


def test_gpu_that_shares_main_memory_does_not_count_the_page_cache_as_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (1000, 10**11))
    for is_integrated in (False, True):
        properties = SimpleNamespace(is_integrated=is_integrated)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _, properties=properties: properties)
        assert (devices.available_memory(torch.device("cuda", 0)) > 10**6) == is_integrated


def test_sums_over_a_large_vocabulary_keep_their_digits():
    generator = torch.Generator().manual_seed(0)
    values, weights = torch.rand(2, 4, 2, 246_000, generator=generator)
    found = scores._weighted_sums(values.cuda(), weights.cuda()).cpu()
    torch.testing.assert_close(found.double(), values.double() @ weights.double().mT, rtol=5e-7, atol=0)
