"""Vision-language models, measured on text, and adapters that were trained on either of their classes."""

from functools import cache

import numpy as np
import peft
import plain
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sweeps import load
from tiny import SIZES, query, save, write_text

pytestmark = pytest.mark.skipif(transformers.__version__ < "5", reason="the tiny configs are those of release 5")

ONE_WINDOW = ["--text", "text.txt", "--text-seeds", 11, "--windows-per-seed", 1, "--length", 24]
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32, "depth": 5}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 28, "patch_size": 14}
# The settings of each one's text model and vision tower.
MODELS = {
    "qwen2_vl": ({"rope_parameters": MROPE}, {"embed_dim": 16, "hidden_size": 32, "num_heads": 2, "depth": 5}),
    "qwen2_5_vl": ({"rope_parameters": MROPE}, {**QWEN_TOWER, "fullatt_block_indexes": [1]}),
    "qwen3_vl": ({"rope_parameters": MROPE}, {**QWEN_TOWER, "deepstack_visual_indexes": [1]}),
    "qwen3_5": (
        {
            "head_dim": 16,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "rope_parameters": {**MROPE, "partial_rotary_factor": 0.5},
        },
        QWEN_TOWER,
    ),
    "llama4": (
        {"intermediate_size_mlp": 48, "num_local_experts": 2},
        {**TOWER, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "mllama": (
        {"cross_attention_layers": [2], "bos_token_id": 1},
        {**TOWER, "attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]},
    ),
    "llava": ({"model_type": "llama"}, TOWER),
    "gemma3": ({}, TOWER),
}


def with_vision(family):
    text, vision = MODELS[family]
    config = transformers.AutoConfig.for_model(
        family, text_config={**SIZES, "num_hidden_layers": 5, **text}, vision_config=vision
    )
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a family's model and its folder, which no test may change."""

    @cache
    def of(family):
        model = with_vision(family)
        return model, save(model, tmp_path_factory.mktemp(family) / "model")

    return of


def block_name(model, number):
    return next(name for name, _ in model.named_modules() if "language" in name and name.endswith(f"layers.{number}"))


def logits(model, ids, skipped=None):
    def skip(_block, args, kwargs, output):
        state = args[0] if args else kwargs["hidden_states"]
        return state if torch.is_tensor(output) else (state, *output[1:])

    hook = skipped and dict(model.named_modules())[block_name(model, skipped)].register_forward_hook(
        skip, with_kwargs=True
    )
    with torch.no_grad():
        result = model(input_ids=torch.tensor(ids)[None].long(), use_cache=False).logits[0].double().numpy()
    if hook:
        hook.remove()
    return result


@pytest.mark.parametrize("family", MODELS)
def test_profile_agrees_with_hooks_on_the_whole_model_in_memory_and_streamed(bbp, saved, family, start_streaming):
    write_text(words=400)
    model, folder = saved(family)
    said = bbp("eval", folder, *ONE_WINDOW, "--per-token").stderr
    assert ("Leaving out blocks 2, which attend to images" in said) == (family == "mllama")
    [tokens] = plain.stored_windows()
    intact = logits(model, tokens[:-1])
    for block in (1, 2, 3):
        expected = plain.metrics(intact, logits(model, tokens[:-1], block), tokens[1:])
        assert (expected["kl"].mean() > 1e-4) != ((family, block) == ("mllama", 2))
        if (family, block) == ("mllama", 2):
            assert query("SELECT DISTINCT block FROM responses") == [(1,), (3,)]
            continue
        stored = plain.stored_tokens("model", "bypass", block, 0)
        for metric in ("disagreement", "kl", "intact_nll"):
            np.testing.assert_allclose(stored[metric], expected[metric], rtol=1e-3, atol=3e-5)
    start_streaming()
    bbp("eval", folder, *ONE_WINDOW, "--per-token", "--db", "streamed.db")
    assert plain.all_rows("streamed.db") == plain.all_rows("bbp.db")


@pytest.mark.parametrize(
    ("family", "trained_as", "saved_as"),
    [
        *((family, "AutoModelForImageTextToText", None) for family in MODELS),
        ("qwen3_5", "AutoModelForCausalLM", None),
        ("qwen2_5_vl", "AutoModelForImageTextToText", {"model.language_model.": "model.", "model.visual.": "visual."}),
        ("gemma3", "AutoModelForImageTextToText", {"model.language_model.": "language_model.model."}),
    ],
)
def test_adapter_on_either_class_or_under_older_names(family, trained_as, saved_as, saved):
    model, base = saved(family)
    targets = ["q_proj", "down_proj", "qkv"]  # of the vision tower too
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=True)
    tuned = peft.get_peft_model(getattr(transformers, trained_as).from_pretrained(base), config).eval()
    for weight in tuned.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    tuned.save_pretrained("adapter")
    tensors = load_file("adapter/adapter_model.safetensors")
    for new, old in (saved_as or {}).items():
        tensors = {name.replace(f"base_model.model.{new}", f"base_model.model.{old}"): x for name, x in tensors.items()}
    save_file(tensors, "adapter/adapter_model.safetensors")
    np.testing.assert_allclose(logits(load("adapter"), range(20)), logits(tuned, range(20)), atol=1e-4)
    assert not np.allclose(logits(model, range(20)), logits(tuned, range(20)), atol=0.01)


@pytest.mark.parametrize("family", ["qwen3_5", "llama4", "mllama", "qwen2_5_vl"])
def test_pruned_export_keeps_the_class_and_the_vision_tower(bbp, saved, family):
    write_text(words=400)
    model, folder = saved(family)
    bbp("prune", folder, *ONE_WINDOW, "--long-length", 24, "--blocks", 1, "--any-pattern", "--export", "pruned")
    pruned = transformers.AutoModelForImageTextToText.from_pretrained("pruned")
    assert pruned.config.architectures == [type(model).__name__]
    outside = {name: x for name, x in model.state_dict().items() if "language" not in name}
    assert len(outside) > 5
    torch.testing.assert_close({name: pruned.state_dict()[name] for name in outside}, outside, rtol=0, atol=0)
    np.testing.assert_allclose(logits(pruned, range(3, 20)), logits(model, range(3, 20), skipped=1), atol=1e-5)
