"""A tiny random model of nearly any type, made by shrinking its default config."""

import copy
import inspect

import torch
import transformers

_SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "word_embed_proj_dim", "lru_width"), 64),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "ffn_dim", "d_ff"), 128),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("shared_intermediate_size", "moe_shared_expert_intermediate_size"), 64),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "num_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "num_dense_layers"), 1),
    **dict.fromkeys(("n_shared_experts", "depth", "bos_token_id"), 1),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok", "eos_token_id"), 2),
    **dict.fromkeys(("linear_num_key_heads", "full_attention_interval"), 2),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "v_head_dim"), 32),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "time_step_rank"), 32),
    **dict.fromkeys(("head_dim", "qk_rope_head_dim", "rotary_dim"), 16),
    "linear_num_value_heads": 4,
    "vocab_size": 96,
    "pad_token_id": 0,
    "initializer_range": 0.1,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 5e4,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 5e4,
    "short_factor": [1.0] * 8,
    "long_factor": [1.0] * 8,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
_CONVOLVING = {"layer_types": ["conv", "full_attention"]}
_LATENT = {"num_key_value_heads": 4, "head_dim": None}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 32, "mamba_chunk_size": 8}
_GRANITE = _MAMBA | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
_GEMMA4 = _SLIDING | {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 32}
# A name may add to a model type, after a colon.
_SETTINGS = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"), _HYBRID),
    **dict.fromkeys(("gemma3_text", "cohere2", "olmo3", "exaone4", "afmoe"), _SLIDING),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), _LATENT),
    **dict.fromkeys(
        ("deepseek_v32", "glm_moe_dsa"), _LATENT | {"index_head_dim": 32, "index_n_heads": 2}
    ),
    "deepseek_v2": _LATENT | {"rope_parameters": _YARN},
    "minicpm3": _LATENT
    | {"rope_parameters": _LONG_ROPE, "v_head_dim": 16, "tie_word_embeddings": False},
    "exaone_moe": _SLIDING | {"sliding_window_pattern": 2},
    "gpt_neox": {"intermediate_size": 256, "hidden_act": "gelu_new"},
    "gpt_oss": _SLIDING | {"rope_parameters": _YARN},
    "gpt_bigcode": {"activation_function": "gelu"},
    "llama:scaled": {"rope_parameters": _YARN},
    "llama4_text": {"num_experts_per_tok": 1, "num_hidden_layers": 4},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "starcoder2": {"hidden_act": "gelu"},
    "gemma4_text": _GEMMA4 | {"enable_moe_block": True, "top_k_experts": 2},
    "granitemoehybrid": _GRANITE,
    "granitemoehybrid:dense": _GRANITE
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 64},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 32},
    "lfm2": _CONVOLVING | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": _CONVOLVING,
    "mamba2": {"head_dim": 32, "n_groups": 1, "state_size": 32, "chunk_size": 8},
    "nemotron_h": {
        "layers_block_type": ["mamba", "moe", "attention", "mlp"],
        "num_hidden_layers": None,
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 32,
        "n_groups": 1,
        "chunk_size": 8,
    },
    "recurrent_gemma": {"num_hidden_layers": 3, "intermediate_size": 128, "num_key_value_heads": 1},
}


def config_for(name, **changes):
    kind = name.partition(":")[0]
    made = transformers.CONFIG_MAPPING[kind]
    known = inspect.signature(made.__init__).parameters
    settings = {key: value for key, value in _SIZES.items() if key in known}
    for key in made.sub_configs:
        if (part := getattr(made(), key, None)) is not None:
            settings[key] = config_for(part.model_type, **changes.pop(key, {}))
    settings |= copy.deepcopy(_SETTINGS.get(name, {})) | changes
    return made(**{key: value for key, value in settings.items() if value is not None})


def save_shrunk(name, folder, **changes):
    """No norm or bias keeps its initial value, which would hide a lost or shifted one."""
    torch.manual_seed(0)
    config = config_for(name, **changes)
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for each in [rope] if "rope_theta" in rope else filter(None, rope.values()):
        each["rope_theta"] /= 50  # so that no tool's default serves
    auto = transformers.AutoModelForCausalLM
    if getattr(config, "vision_config", None):
        auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(config).eval()
    for tensor_name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (tensor.ndim == 1 or tensor_name.endswith("bias")):
            tensor.add_(0.1 * torch.randn_like(tensor))
    model.save_pretrained(folder)
    return model
