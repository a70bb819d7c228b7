"""What mlx-lm does to the tensors of each architecture. tests/peers compares this with mlx-lm."""

import re
from dataclasses import dataclass, replace

Renamings = tuple[tuple[str, str], ...]

# The formats of MLX's modes other than "affine".
MODES = {"mxfp4": "mxfp4", "mxfp8": "mxfp8_e4m3", "nvfp4": "nvfp4"}


@dataclass(frozen=True)
class MlxModel:
    """Besides these, mlx-lm stacks experts as `switch_mlp`, and turns convolutions."""

    to_mlx: Renamings = ()
    from_mlx: Renamings = ()
    adds_one: tuple[str, ...] = ()  # the endings of the norms that it stores as 1 + weight
    splits_latent: bool = False  # `kv_b_proj`, into a stack for the keys and one for the values
    splits_dense: bool = False  # `shared_mlp.input_linear`, in a model without experts
    agrees: bool = True  # with Transformers, on what the same tensors compute


def renamed(name: str, renamings: Renamings) -> str:
    for pattern, replacement in renamings:
        name = re.sub(pattern, replacement, name)
    return name


# From the names in a model with other towers, in any release, to its language model's own.
UNWRAPPING: Renamings = (
    (r"^(?:model\.language_model|language_model\.model)\.", "model."),
    (r"^language_model\.", ""),
)

_PLAIN = MlxModel()
_LATENT = MlxModel(splits_latent=True)
_IN_EXPERTS = MlxModel(to_mlx=((r"\.switch_mlp\.", ".experts."),))
_SPARSE_BLOCK = MlxModel(
    to_mlx=((r"\.mlp\.router\.", ".mlp.gate."), (r"\.mlp\.", ".block_sparse_moe."))
)
_GRANITE = MlxModel(to_mlx=((r"\.router\.weight", ".router.layer.weight"),))
_GEMMA4 = MlxModel(
    to_mlx=((r"\.switch_mlp\.", ".experts.switch_glu."),),
    from_mlx=((r"\.experts\.switch_glu\.", ".switch_mlp."),),
)
_DELTA_NET = MlxModel(
    adds_one=(
        *(".input_layernorm.weight", ".post_attention_layernorm.weight", "model.norm.weight"),
        *(".q_norm.weight", ".k_norm.weight"),
    )
)
_EXAONE_NAMES = {
    r"^model\.layers\.": "transformer.h.",
    r"^model\.embed_tokens\.": "transformer.wte.",
    r"^model\.norm\.": "transformer.ln_f.",
    r"\.input_layernorm\.": ".ln_1.",
    r"\.post_attention_layernorm\.": ".ln_2.",
    r"\.self_attn\.": ".attn.attention.",
    r"\.o_proj\.": ".out_proj.",
    r"\.gate_proj\.": ".c_fc_0.",
    r"\.up_proj\.": ".c_fc_1.",
    r"\.down_proj\.": ".c_proj.",
}
_LFM2_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}

# mlx-lm keeps only the language model of these, which has this type if its config names none.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "llama4": "llama4_text",
    "llava": "llama",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
# And these it runs only inside their wrappers.
WRAPPED = {WRAPPERS[wrapper]: wrapper for wrapper in ("llama4", "qwen3_5", "qwen3_5_moe")}

MODELS: dict[str, MlxModel] = {
    **dict.fromkeys(
        (
            *("apertus", "cohere", "cohere2", "deepseek_v2", "ernie4_5", "exaone4"),
            *("exaone_moe", "falcon_mamba", "gemma", "gemma2", "gemma3_text", "glm4", "glm4_moe"),
            *("gpt_bigcode", "granite", "helium", "hunyuan_v1_dense", "internlm3", "iquestcoder"),
            *("lfm2", "llama", "mamba", "mamba2", "mellum", "minicpm3", "ministral3", "mistral"),
            *("nemotron", "olmo2", "olmo3", "olmoe", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3"),
            *("qwen3_moe", "seed_oss", "smollm3", "solar_open", "stablelm", "starcoder2"),
        ),
        _PLAIN,
    ),
    **dict.fromkeys(("glm", "jamba", "recurrent_gemma"), MlxModel(agrees=False)),
    # These bring their own code for Transformers, and mlx-lm loads their tensors as they are.
    **dict.fromkeys(
        (
            *("internlm2", "iquestloopcoder", "mimo", "minicpm", "nanbeige", "nemotron-nas"),
            *("openelm", "phi3small", "plamo", "plamo3", "qwen", "telechat3", "xverse"),
            "youtu_llm",
        ),
        _PLAIN,
    ),
    **dict.fromkeys(("afmoe", "dots1", "gpt_oss"), _IN_EXPERTS),
    **dict.fromkeys(
        ("deepseek_v3", "glm4_moe_lite", "kimi_k2", "deepseek_v32", "glm_moe_dsa"), _LATENT
    ),
    **dict.fromkeys(("minimax_m2", "mixtral", "phimoe"), _SPARSE_BLOCK),
    "exaone": MlxModel(tuple(_EXAONE_NAMES.items())),
    "gemma4_text": _GEMMA4,
    "gpt2": MlxModel(((r"^(transformer\.)?", "model."),), ((r"^model\.", "transformer."),)),
    "gpt_neox": MlxModel(
        (
            (r"^gpt_neox\.layers\.", "model.h."),
            (r"^gpt_neox\.", "model."),
            (r"^(embed_out|lm_head)\.", "model.embed_out."),
        ),
        (
            (r"^model\.h\.", "gpt_neox.layers."),
            (r"^model\.embed_out\.", "embed_out."),
            (r"^model\.", "gpt_neox."),
        ),
    ),
    "gptj": MlxModel(((r"^transformer\.", "model."),), ((r"^model\.", "transformer."),)),
    "granitemoe": _GRANITE,
    "granitemoehybrid": replace(_GRANITE, splits_dense=True),
    "lfm2_moe": MlxModel(
        tuple((rf"\.feed_forward\.{a}\.", f".feed_forward.{b}.") for a, b in _LFM2_NAMES.items()),
        tuple((rf"\.feed_forward\.{b}\.", f".feed_forward.{a}.") for a, b in _LFM2_NAMES.items()),
    ),
    "llama4_text": _IN_EXPERTS,
    "nemotron_h": MlxModel(
        (
            (r"^model\.", "backbone."),
            (r"\.switch_mlp\.up_proj\.", ".switch_mlp.fc1."),
            (r"\.switch_mlp\.down_proj\.", ".switch_mlp.fc2."),
        ),
        (
            (r"\.switch_mlp\.fc1\.", ".switch_mlp.up_proj."),
            (r"\.switch_mlp\.fc2\.", ".switch_mlp.down_proj."),
        ),
    ),
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET,
    "qwen3_next": _DELTA_NET,
}

# mlx-lm runs these only with a head of their own, and these only with a tied one.
NEVER_TIED = (
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4", "glm4_moe", "glm4_moe_lite"),
    *("glm_moe_dsa", "gpt_neox", "gpt_oss", "gptj", "helium", "kimi_k2", "llama4_text", "minicpm"),
    *("minicpm3", "phi", "phimoe", "plamo", "qwen", "qwen2_moe", "seed_oss", "solar_open"),
    "stablelm",
)
ALWAYS_TIED = ("cohere", "cohere2", "gemma", "gemma2", "gpt2", "lfm2", "lfm2_moe", "phi3small")

# mlx-lm changes these in ways that are not undone here. Some keep their names and shapes, so not
# even the model would notice.
ALTERED = (
    *("baichuan_m1", "bailing_hybrid", "bailing_moe", "dbrx", "deepseek_v41", "ernie4_5_moe"),
    *("falcon_h1", "gemma3n", "kimi_k25", "kimi_linear", "laguna", "minimax_m3_vl"),
    *("muse_glimmer", "muse_spark", "nanochat", "qwen2_5_vl", "qwen2_vl", "qwen3_vl"),
    *("olmo_hybrid", "qwen3_vl_moe", "step3p5"),
)
