"""Each architecture that the decoder runs, as the ways in which it differs from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# The decoder's name for each part, and the modules that Transformers has for it.
_MODEL = {"embedding": "model.embed_tokens", "final_norm": "model.norm", "layers": "model.layers"}
_ATTENTION = {
    "attention_norm": "input_layernorm",
    "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
}
_MLP = {"up": "mlp.gate_proj mlp.up_proj", "down": "mlp.down_proj"}
_EXPERTS = {"router": "mlp.gate", "up": "mlp.experts.gate_up_proj", "down": "mlp.experts.down_proj"}
_HEAD_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
_OUTPUT_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_ATTENTION_BIAS = {"qkv": "attention_bias", "output": "attention_bias"}


@dataclass(frozen=True)
class Architecture:
    class_name: str
    # Transformers' values for what a config.json leaves out.
    defaults: Mapping[str, Any]
    model: Mapping[str, str] = field(default_factory=lambda: _MODEL)
    attention: Mapping[str, str] = field(default_factory=lambda: _ATTENTION)
    mlp: Mapping[str, str] = field(default_factory=lambda: _MLP)
    experts: Mapping[str, str] = field(default_factory=dict)
    # The parts that have a bias: always, or if a flag of the config is set.
    biases: Mapping[str, str | bool] = field(default_factory=dict)
    # The parts whose float weights are [..., in, out].
    transposed: tuple[str, ...] = ()
    # Which layers have a sliding window: "none", "all", or unless `layer_types` says,
    # "upper" (from `max_window_layers`) or "periodic" (all but the last of each period).
    windows: str = "none"
    # "plain", "partial" (it may turn part of a head), "by_layer_type", or "none".
    rope: str = "plain"
    scales_embedding: bool = False
    # Fields of the decoder's `Model`: fixed ones, and those that a setting of the config gives.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, str] = field(default_factory=dict)
    # Other names that its config has for Llama's settings.
    aliases: Mapping[str, str] = field(default_factory=dict)


def _defaults(layers: int, heads: int, kv_heads: int | None, context: int, **more: Any) -> Any:
    return {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        "hidden_size": 4096,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000,
    } | more


_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {
    "hidden_size": 2304,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "eos_token_id": 1,
}

ARCHITECTURES = {
    "llama": Architecture(
        "LlamaForCausalLM",
        _defaults(32, 32, None, 2048, eos_token_id=2),
        biases=_ATTENTION_BIAS | {"up": "mlp_bias", "down": "mlp_bias"},
    ),
    "mistral": Architecture(
        "MistralForCausalLM",
        _defaults(32, 32, 8, 131072, sliding_window=4096, eos_token_id=2),
        windows="all",
    ),
    "mixtral": Architecture(
        "MixtralForCausalLM",
        _defaults(32, 32, 8, 131072, rms_norm_eps=1e-5, rope_theta=1e6, eos_token_id=2)
        | {"num_experts_per_tok": 2},
        experts=_EXPERTS,
        windows="all",
    ),
    "qwen2": Architecture(
        "Qwen2ForCausalLM",
        _defaults(32, 32, 32, 32768, **_QWEN),
        biases={"qkv": True},
        windows="upper",
    ),
    "qwen3": Architecture(
        "Qwen3ForCausalLM",
        _defaults(32, 32, 32, 32768, head_dim=128, **_QWEN),
        attention=_ATTENTION | _HEAD_NORMS,
        biases=_ATTENTION_BIAS,
        windows="upper",
    ),
    "qwen3_moe": Architecture(
        "Qwen3MoeForCausalLM",
        _defaults(24, 32, 4, 32768, hidden_size=2048, num_experts_per_tok=8, **_QWEN)
        | {"norm_topk_prob": False, "decoder_sparse_step": 1},
        attention=_ATTENTION | _HEAD_NORMS,
        experts=_EXPERTS,
        biases=_ATTENTION_BIAS,
        windows="all",
    ),
    "gemma2": Architecture(
        "Gemma2ForCausalLM",
        _defaults(26, 8, 4, 8192, **_GEMMA)
        | {"final_logit_softcapping": 30, "attn_logit_softcapping": 50},
        attention=_ATTENTION | _OUTPUT_NORMS,
        biases=_ATTENTION_BIAS,
        windows="periodic",
        scales_embedding=True,
        fixed={"norm": "rms_plus_one"},
        settings={
            "attention_cap": "attn_logit_softcapping",
            "logit_cap": "final_logit_softcapping",
        },
        aliases={"hidden_act": "hidden_activation"},
    ),
    "gemma3_text": Architecture(
        "Gemma3ForCausalLM",
        _defaults(26, 8, 4, 131072, rope_theta=1e6, rope_local_base_freq=10_000, **_GEMMA)
        | {"sliding_window_pattern": 6},
        attention=_ATTENTION | _HEAD_NORMS | _OUTPUT_NORMS,
        biases=_ATTENTION_BIAS,
        windows="periodic",
        rope="by_layer_type",
        scales_embedding=True,
        fixed={"norm": "rms_plus_one"},
        settings={"logit_cap": "final_logit_softcapping"},
        aliases={"hidden_act": "hidden_activation"},
    ),
    "phi3": Architecture(
        "Phi3ForCausalLM",
        _defaults(32, 32, None, 4096, hidden_size=3072, rms_norm_eps=1e-5, eos_token_id=32000)
        | {"original_max_position_embeddings": 4096},
        attention=_ATTENTION | {"qkv": "self_attn.qkv_proj"},
        mlp=_MLP | {"up": "mlp.gate_up_proj"},
        windows="all",
        rope="partial",
    ),
    "gpt_oss": Architecture(
        "GptOssForCausalLM",
        _defaults(36, 64, 8, 131072, hidden_size=2880, head_dim=64, rms_norm_eps=1e-5)
        | {"sliding_window": 128, "num_experts_per_tok": 4, "attention_bias": True}
        | {"swiglu_alpha": 1.702, "swiglu_limit": 7, "rope_theta": 150_000}
        | {
            "default_rope": {
                "rope_type": "yarn",
                "factor": 32,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            }
        },
        attention=_ATTENTION | {"sinks": "self_attn.sinks"},
        experts=_EXPERTS | {"router": "mlp.router"},
        biases=_ATTENTION_BIAS | dict.fromkeys(("router", "up", "down"), True),
        transposed=("up", "down"),
        windows="periodic",
        fixed={"gating": "alternating", "activation": "silu", "up_offset": 1.0},
        settings={"silu_sharpness": "swiglu_alpha", "gate_limit": "swiglu_limit"},
    ),
    "gpt2": Architecture(
        "GPT2LMHeadModel",
        {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 1024, "eos_token_id": 50256}
        | {"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5}
        | {"tie_word_embeddings": True, "scale_attn_weights": True},
        model={
            "embedding": "transformer.wte",
            "positions": "transformer.wpe",
            "final_norm": "transformer.ln_f",
            "layers": "transformer.h",
        },
        attention={
            "attention_norm": "ln_1",
            "qkv": "attn.c_attn",
            "output": "attn.c_proj",
            "mlp_norm": "ln_2",
        },
        mlp={"up": "mlp.c_fc", "down": "mlp.c_proj"},
        biases=dict.fromkeys((*_ATTENTION, *_MLP, "final_norm"), True),
        transposed=("qkv", "output", "up", "down"),
        rope="none",
        fixed={"norm": "layer", "gating": "none"},
        aliases={
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "hidden_size": "n_embd",
            "max_position_embeddings": "n_positions",
            "hidden_act": "activation_function",
            "rms_norm_eps": "layer_norm_epsilon",
        },
    ),
}
