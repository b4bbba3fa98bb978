"""The model families that are tested, which docs/models.md lists.

Each has its transformers model type, the settings of a tiny model, and whether its attention and MLP
can be bypassed alone. Sliding windows are shorter than the test windows.
"""

from typing import NamedTuple


class Family(NamedTuple):
    model_type: str
    settings: dict
    sublayers: bool = True


MIXED = ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"]
SLIDING = {"sliding_window": 8, "layer_types": MIXED}
GEMMA3_TEXT = {
    **SLIDING,
    "vocab_size": 261,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
GEMMA3_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 5, "num_attention_heads": 2}

FAMILIES = {
    "GPT-NeoX (Pythia)": Family("gpt_neox", {}),
    "OLMo-2": Family("olmo2", {}),
    "OLMo-3": Family("olmo3", SLIDING),
    "Llama (SmolLM2)": Family("llama", {}),
    "Qwen2": Family("qwen2", {**SLIDING, "use_sliding_window": True}),
    "Qwen3": Family("qwen3", {}),
    "Qwen3-MoE": Family("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "Mistral": Family("mistral", {"sliding_window": 8}),
    "Mixtral": Family("mixtral", {"num_local_experts": 4}),
    "Gemma-2": Family("gemma2", {**SLIDING, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 0.2}),
    "Gemma-3": Family("gemma3_text", SLIDING),
    "Gemma-3, multimodal": Family("gemma3", {"text_config": GEMMA3_TEXT, "vision_config": GEMMA3_VISION}),
    "Phi-3": Family("phi3", {"sliding_window": 8}),
    "GPT-2": Family("gpt2", {}),
    "GPT-Neo": Family(
        "gpt_neo", {"attention_types": [[["global", "local"], 2], [["global"], 1]], "window_size": 8, "num_layers": 5}
    ),
    "OPT": Family("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.15}),
    "OPT-350m (post-norm)": Family(
        "opt",
        {"ffn_dim": 48, "word_embed_proj_dim": 16, "do_layer_norm_before": False, "init_std": 0.15},
        sublayers=False,
    ),
    "Bloom": Family("bloom", {"hidden_size": 32}, sublayers=False),
    "Falcon": Family("falcon", {"ffn_hidden_size": 48}),
    "Granite": Family("granite", {"logits_scaling": 4.0, "residual_multiplier": 0.5, "embedding_multiplier": 3.0}),
    "Cohere": Family("cohere", {"logit_scale": 0.5}),
    "Mamba": Family("mamba", {"state_size": 4}, sublayers=False),
}

# These pass state between blocks outside the residual, so each block needs a forward pass of its own.
HOOKED = {
    "Gemma-3n": Family(
        "gemma3n_text",
        {
            **SLIDING,
            "vocab_size_per_layer_input": 261,
            "hidden_size_per_layer_input": 8,
            "num_kv_shared_layers": 0,
            "laurel_rank": 4,
            "activation_sparsity_pattern": [0.0] * 5,
        },
    ),
    "RWKV": Family("rwkv", {"attention_hidden_size": 32, "rescale_every": 2}),
}
