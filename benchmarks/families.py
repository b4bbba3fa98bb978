"""bbp prune --export on a tiny random model of every causal family of transformers."""

import copy
import dataclasses
import os
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"  # some families would look for kernels on the hub

import click
import numpy as np
import torch
import transformers
from click.testing import CliRunner
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as FAMILIES

from bbp import cli

BLOCKS, VOCABULARY, MOST_PARAMETERS = 8, 256, 4_000_000
IDS = np.random.default_rng(0).integers(8, VOCABULARY - 8, 4096)  # the rest are left to special tokens
PRUNE = "prune m --text ids.npy --bos none --length 32 --long-length 64 --text-seeds 1 --windows-per-seed 2"
EXPORT = "--any-pattern --export small --db bbp.db"
OUTCOMES = ("exported", "refused", "wrong", "crashed", "not built")
SAVED_WHOLE = ("emu3", "mllama")  # AutoModelForCausalLM knows only the multimodal configuration

# Each value replaces the numeric defaults of the settings that it lists.
NAMES_BY_SIZE = {
    0.1: "initializer_range init_std embed_init_std",
    1: "n_group topk_group num_expert_group n_groups mamba_n_groups",
    2: """num_key_value_heads swa_num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts
        linear_num_key_heads index_n_heads index_num_heads indexer_n_heads encoder_layers num_encoder_layers
        zero_expert_num o_groups""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads linear_num_heads
        linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts""",
    8: """sliding_window sliding_window_size window_size attention_window_size attention_chunk_size qk_nope_head_dim
        qk_rope_head_dim rotary_dim mamba_d_state ssm_state_size state_size adapter_rank laurel_rank mamba_n_heads
        mamba_num_heads index_num_local_tokens local_attention_window_len""",
    16: """head_dim global_head_dim swa_head_dim d_head dim_head kv_channels attention_head_size v_head_dim
        linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim indexer_head_dim kv_lora_rank
        q_lora_rank o_lora_rank query_pre_attn_scalar hidden_size_per_layer_input mamba_chunk_size chunk_size
        index_topk indexer_budget router_hidden_size hc_lowrank mamba_head_dim""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size
        shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size prompt_mid_dim""",
    64: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size output_embedding_size
        hidden_size_global ple_embed_dim pronunciation_embed_dim shape_embed_dim""",
    96: """intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff
        feed_forward_size""",
    160: """max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length
        original_max_position_embeddings""",
}
SIZES = {name: size for size, names in NAMES_BY_SIZE.items() for name in names.split()}
SIZES |= dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], BLOCKS)
SIZES |= dict.fromkeys(["decoder_layers", "num_decoder_layers"], BLOCKS)
SIZES |= dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], VOCABULARY)
SIZES |= dict.fromkeys(["decoder_vocab_size", "unpadded_vocab_size"], VOCABULARY)

# What else a configuration needs, by its model type. A dictionary for a nested configuration adds to its settings.
FULL, SLIDING, LINEAR, INDEXED = "full_attention", "sliding_attention", "linear_attention", "indexed_attention"
ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
WINDOWED = {"layer_types": [SLIDING, SLIDING, SLIDING, FULL] * 2}
CONVOLVED = {"layer_types": ["conv", "conv", FULL, "conv"] * 2}
SHARED_KV = WINDOWED | {"num_kv_shared_layers": 2}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
ONE_BLOCK = {"num_hidden_layers": 1}
OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [2, 5]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "encoder_config": ONE_BLOCK, "patcher_config": ONE_BLOCK},
    "cohere2_moe": {"first_k_dense_replace": 1, "prefix_dense_intermediate_size": 96},
    "cohere_compass_text": WINDOWED | {"rope_parameters": {SLIDING: ROPE | {"mrope_section": [2, 2, 4]}, FULL: None}},
    "dbrx": {"attn_config": {"rope_theta": 10_000.0, "clip_qkv": 8.0}},
    "deepseek_v2": EXPERTS,
    "dory": {"n_input_layers": 3, "n_output_layers": 2},
    "dots1": EXPERTS,
    "dots3_note": {
        "vision_config": ONE_BLOCK | {"pyramid_num_routed": [4], "adapter_in_dim": 64, "adapter_out_dim": 64},
        "audio_config": ONE_BLOCK | {"downsample_hidden_size": 8, "adapter_input_size": 64, "adapter_out_dim": 64},
    },
    "dots3_note_text": {
        "sliding_window": 8,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 16,
        "swa_kv_lora_rank": 32,
        "swa_qk_nope_head_dim": 16,
        "swa_head_dim": 24,
        "swa_v_head_dim": 16,
    },
    "emu3": {"vocabulary_map": {"<image>": 255, "<|extra_200|>": 254}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "codebook_size": 16},
    "gemma3n_text": SHARED_KV,
    "gemma4_text": SHARED_KV | {"global_head_dim": 32},
    "gemma4_unified": {"vision_config": {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64}},
    "gemma4_unified_text": {"global_head_dim": 32},
    "got_ocr2": {"vision_config": ONE_BLOCK | {"mlp_dim": 96, "image_size": 64}},
    "gpt_neo": {"attention_types": [[["global", "local"], 4]]},
    "granitemoehybrid": {"layer_types": [LINEAR, LINEAR, FULL, LINEAR] * 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 4},
    "inkling2_loop_text": {"loop_layer_index_start": 4, "loop_layer_index_end": 6, "n_layers_per_attn_res_block": 2},
    "kolibri1_1": {"layer_types": [SLIDING, SLIDING, INDEXED, SLIDING] * 2},
    "laguna": {"layer_types": [FULL, SLIDING, SLIDING, SLIDING] * 2, "num_attention_heads_per_layer": [4, 6, 6, 6] * 2},
    "lfm2": CONVOLVED,
    "lfm2_moe": CONVOLVED,
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mellum": WINDOWED,
    "minimax_m3_vl_text": {
        "layer_types": [FULL] * 3 + [INDEXED] * 5,
        "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 5,
        "index_block_size": 8,
        "index_topk_blocks": 2,
    },
    "ministral": {"head_dim": 16},
    "mllama_text_model": {"cross_attention_layers": [3, 6]},
    "mllama_vision_model": {"num_global_layers": 1, "image_size": 28, "vision_output_dim": 64},
    "modernbert-decoder": {"local_attention": 16},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": [LINEAR, "moe", LINEAR, FULL, "mlp", LINEAR, FULL, "moe"]},
    "phi4_multimodal_audio": {
        "num_blocks": 1,
        "ext_pw_out_channel": 64,
        "depthwise_separable_out_channel": 64,
        "nemo_conv_channels": 64,
    },
    "qwen4_exp_text": INDEXER | {"indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [10, 16], "hash_seed": 0},
    "xlstm": {"hidden_size": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": [LINEAR, LINEAR, "hybrid", LINEAR] * 2},
}


def tiny_settings(kind: Any) -> dict[str, Any]:
    """The arguments that make a configuration class tiny. Those that it derives from others are left to it."""
    settings: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        name, default = field.name, field.default
        if name in SIZES and type(default) in (int, float) and default > 0:
            settings[name] = min(default, SIZES[name]) if SIZES[name] in (1, 2) else SIZES[name]
        elif name.endswith(("_token_id", "_token_index")) and default not in (None, dataclasses.MISSING):
            if np.max(default) >= VOCABULARY:
                settings[name] = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}.get(name, VOCABULARY - 1)
        elif name == "is_decoder":
            settings[name] = True
    if "kv_lora_rank" in settings and "num_key_value_heads" in settings:  # latent attention has no groups
        settings["num_key_value_heads"] = SIZES["num_attention_heads"]
    overrides = copy.deepcopy(OVERRIDES.get(kind.model_type, {}))
    for name, nested in kind.sub_configs.items():
        if nested is transformers.AutoConfig or nested is transformers.PreTrainedConfig:
            nested = type(getattr(kind(), name))
        if nested is not type(None):
            settings[name] = tiny_settings(nested) | overrides.pop(name, {})
    return settings | overrides


def logits_of(model: Any) -> torch.Tensor:
    with torch.no_grad():
        return model(input_ids=torch.from_numpy(IDS[None, :64]), use_cache=False).logits


def tiny_model(family: str) -> Any:
    """A seeded random model of the family, with its usual kinds of block, whose forward pass works."""
    kind = transformers.CONFIG_MAPPING[family]
    config = kind(**tiny_settings(kind))
    auto = transformers.AutoModelForImageTextToText if family in SAVED_WHOLE else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        size = auto.from_config(copy.deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it would have {size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    if not logits_of(copy.deepcopy(model)).isfinite().all():  # a pass rescales RWKV's weights
        raise ValueError("its logits are not finite")
    return model


def last_line(error: BaseException) -> str:
    line = str(error).strip().rpartition("\n")[2].strip()
    return f"{type(error).__name__}: {line}"


def skip(_block: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """A forward hook that hands on a block's input in place of its output."""
    state = args[0] if args else kwargs["hidden_states"]
    return state if torch.is_tensor(output) else (state, *output[1:])


def load(folder: Path) -> Any:
    """The model as plain transformers loads it. No weight may be missing, though a vision tower may be left over."""
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, local_files_only=True, output_loading_info=True
    )
    if missing := loading["missing_keys"]:
        raise ValueError(f"it loads without {len(missing)} weights, such as {min(missing)}")
    return model


def check_export(source: Path, export: Path, blocks: list[int]) -> None:
    """Raise an error unless the export loads whole and computes what the source does with the blocks skipped."""
    model, small = load(source), load(export)
    lists = {name: module for name, module in small.named_modules() if isinstance(module, torch.nn.ModuleList)}
    shortened = [
        module
        for name, module in model.named_modules()
        if name in lists and len(module) == len(lists[name]) + len(blocks)
    ]
    if not shortened:
        raise ValueError(f"no list of modules is shorter by {len(blocks)}")
    stack = max(shortened, key=lambda module: sum(weight.numel() for weight in module.parameters()))
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(stack[block].register_forward_hook(skip, with_kwargs=True))
        expected = logits_of(model)
    difference = float((logits_of(small) - expected).abs().max() / expected.abs().max())
    if not difference < 1e-4:
        raise ValueError(f"its logits differ by {difference:.1e} of the largest")


def outcome(family: str, folder: Path) -> tuple[str, str]:
    """One of OUTCOMES, and its detail: the blocks, and any message. The folder must be empty."""
    try:
        tiny_model(family).save_pretrained(folder / "m")
        logits_of(load(folder / "m"))  # a fault of the source is not bbp's
    except Exception as error:
        return "not built", last_line(error)
    refusals = []
    with chdir(folder):
        np.save("ids.npy", IDS)
        for blocks in ("1", "2", "1,2"):
            arguments = [*PRUNE.split(), "--blocks", blocks, *EXPORT.split()]
            result = CliRunner().invoke(cli.main, arguments, env={"BBP_CACHE": str(Path("cache").resolve())})
            if result.exception is None:
                try:
                    check_export(Path("m"), Path("small"), [int(block) for block in blocks.split(",")])
                except Exception as error:
                    return "wrong", f"--blocks {blocks}: {last_line(error)}"
                return "exported", f"--blocks {blocks}"
            _, refused, message = result.output.partition("Error: ")
            if not (refused and isinstance(result.exception, SystemExit)):
                return "crashed", f"--blocks {blocks}: {last_line(result.exception)}"
            if message.startswith("No such option"):  # or else every family would pass, as refused
                raise click.ClickException(f"bbp prune: {message.strip()}")
            refusals.append(" ".join(message.split()))
    return "refused", refusals[0]


@click.command(help=__doc__)
@click.argument("families", nargs=-1, type=click.Choice(list(FAMILIES)), metavar="[FAMILY]...")
def main(families: tuple[str, ...]) -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    tally: Counter[str] = Counter()
    for family in families or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            name, detail = outcome(family, Path(folder))
        tally[name] += 1
        click.echo(f"{family:<26}{name:<11}{detail}")
    click.echo(", ".join(f"{tally[name]} {name}" for name in OUTCOMES))
    sys.exit(1 if tally["wrong"] or tally["crashed"] else 0)


if __name__ == "__main__":
    main()
