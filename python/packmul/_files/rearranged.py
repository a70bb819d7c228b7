"""The matrices that Transformers splits, merges or permutes as it loads them.

It does that to floats only, so they are not packed in a file. `conversion_mapping.py` is its list.
"""

import re
from collections.abc import Iterable

_MODULES = {
    "dinov2": r"mlp\.weights_in",
    "dinov2_with_registers": r"mlp\.weights_in",
    "dots3_note_vision_encoder": r"mlp\.experts\.\d+\.fc\d",
    "ernie4_5_vl_moe": r"mlp\.experts\.\d+\.\w+|mlp\.gate",
    "gradium_phonon_tts": r"self_attn\.in_proj",
    "gte": r"attention\.qkv_proj|mlp\.up_gate_proj",
    "hrm_text": r"mlp\.gate_up_proj|attn\.gqkv_proj",
    **dict.fromkeys(
        ("inkling2", "inkling2_loop", "inkling2_loop_text", "inkling2_text"), "lm_head"
    ),
    "inkling_mm_model": r"mlp\.w13_dn",
    "jina_embeddings_v3": r"mixer\.Wqkv",
    "kimi_k25": r"wqkv",
    "lara_mini": r"linear_attn\.in_proj",
    "minimax_m3_vl": r"(mlp|shared_experts)\.(gate|up)_proj",
    "mistral_large4": r"vision.*attention\.w[qk]",
    "molmo2": r"att_proj|ff_proj",
    "molmo3": r"att_proj|ff_proj",
    "nemo_speechlm": r"attn\.w_qkv",
    "nomic_bert": r"attn\.Wqkv",
    "ovis2_5": r"vte",
    "param2moe": r"query_key_value",
    "qianfan_ocr": r"attn\.qkv",
    "qwen4_exp_text": r"ngram_embedding\.shard_\d+",
    "qwen4_moe_text": r"ngram_embedding\.shard_\d+",
    "radio": r"attn\.qkv",
    "sapiens2": r"ffn\.w12",
    "sarvam_moe": r"query_key_value",
    "tipsv2_vision_model": r"mlp\.w12|attn\.qkv",
    "unlimited_ocr": r"qkv_proj",
}


def pattern_for(model_types: Iterable[str]) -> re.Pattern[str]:
    """Matches the whole names of those weights, in a model with parts of these types."""
    modules = [_MODULES[kind] for kind in sorted(model_types) if kind in _MODULES]
    return re.compile(rf"(.*\.)?({'|'.join(modules) or '(?!)'})\.weight")
