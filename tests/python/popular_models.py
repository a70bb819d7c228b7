"""Tiny random models of the architectures that people use most, and inputs for each."""

import copy

import torch
import transformers

_TOKENS = {"vocab_size": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_BODY = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _TOKENS | _BODY | {"intermediate_size": 96, "max_position_embeddings": 64}
_GROUPED = _TEXT | {"num_key_value_heads": 2, "head_dim": 16}
_IMAGES = _BODY | {"intermediate_size": 96, "image_size": 32, "patch_size": 8}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_HYBRID = _GROUPED | _ROUTED | {
    "layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 32,
    "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}  # fmt: skip
_TWO_STACKS = _TOKENS | {"d_model": 64, "decoder_start_token_id": 1} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 96))
}  # fmt: skip
_QWEN_TOWER = {
    "depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4,
    "out_hidden_size": 64, "num_position_embeddings": 16,
}  # fmt: skip
_IMAGE_TOKEN = 255

MODELS = {
    "CausalLM": {
        **dict.fromkeys(("llama", "mistral", "qwen3", "gemma2", "gemma3_text"), _GROUPED),
        **dict.fromkeys(("phi3", "gpt_neox"), _TEXT),
        **dict.fromkeys(("falcon", "bloom", "gpt2"), _TOKENS | _BODY),
        "qwen2": _GROUPED | {"tie_word_embeddings": True},
        "opt": _TOKENS | _BODY | {"ffn_dim": 96, "word_embed_proj_dim": 64},
        "mixtral": _GROUPED | _LOCAL,
        "granitemoe": _TEXT | _LOCAL,
        "gpt_oss": _GROUPED | _LOCAL | {"max_position_embeddings": 131072},
        "llama4_text": _GROUPED | _LOCAL | {"intermediate_size_mlp": 96},
        "qwen3_moe": _GROUPED | _ROUTED,
        "qwen3_next": _HYBRID,
        "deepseek_v3": _TEXT | {
            "num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2,
            "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
            "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16,
            "v_head_dim": 16,
        },
        "mamba": _TOKENS | _BODY | {"state_size": 8, "time_step_rank": 16},
        "rwkv": _TOKENS | _BODY,
        "lfm2": _TEXT | {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    },
    "MaskedLM": {
        "bert": _TEXT,
        "modernbert": _TEXT | {"cls_token_id": 1, "sep_token_id": 2},
        "deberta-v2": _TEXT | {
            "relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"],
            "legacy": False,
        },
    },
    "Seq2SeqLM": {
        "t5": _TOKENS | {
            "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4,
            "decoder_start_token_id": 0,
        },
        "bart": _TWO_STACKS,
    },
    "SpeechSeq2Seq": {
        "whisper": _TWO_STACKS | {
            "num_mel_bins": 16, "max_source_positions": 16, "begin_suppress_tokens": None,
        },
    },
    "ImageClassification": {"vit": _IMAGES | {"num_labels": 16}},
    "ZeroShotImageClassification": {
        "clip": {"text_config": _TEXT, "vision_config": _IMAGES, "projection_dim": 32},
        "siglip": {"text_config": _TEXT, "vision_config": _IMAGES},
    },
    "ImageTextToText": {
        "llava": {
            "text_config": _GROUPED | {"model_type": "llama"}, "image_token_index": _IMAGE_TOKEN,
            "vision_config": _IMAGES | {"model_type": "clip_vision_model"},
        },
        "gemma3": {
            "text_config": _GROUPED, "vision_config": _IMAGES | {"vision_use_head": False},
            "mm_tokens_per_image": 16, "image_token_index": _IMAGE_TOKEN,
        },
        "qwen3_vl_moe": {
            "text_config": _GROUPED | _ROUTED,
            "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        },
        "qwen3_5_moe": {"text_config": _HYBRID, "vision_config": _QWEN_TOWER},
    },
}  # fmt: skip
TASKS = {model_type: task for task, models in MODELS.items() for model_type in models}


def save(model_type, folder):
    """Gives the model as Transformers then loads it."""
    task = TASKS[model_type]
    auto = getattr(transformers, f"AutoModelFor{task}")
    torch.manual_seed(0)
    settings = copy.deepcopy(MODELS[task][model_type])
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # a lost one must show
            parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return auto.from_pretrained(folder)


def inputs_for(model_type):
    task, ids = TASKS[model_type], torch.randint(3, 200, (2, 20))
    inputs = {}
    if task == "SpeechSeq2Seq":
        inputs["input_features"] = torch.randn(2, 16, 32)
    elif task != "ImageClassification":
        inputs["input_ids"] = ids
    if "Seq2Seq" in task:
        inputs["decoder_input_ids"] = ids[:, :6]
    if "Image" in task and not model_type.startswith("qwen"):
        inputs["pixel_values"] = torch.randn(2, 3, 32, 32)
        if task == "ImageTextToText":
            ids[:, 1:17] = _IMAGE_TOKEN
    return inputs


def outputs(model, inputs):
    result = model(**inputs)
    both = "image_embeds" in result
    return torch.cat([result.image_embeds, result.text_embeds]) if both else result.logits
