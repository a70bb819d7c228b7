"""A small model of each architecture that the decoder runs, with its unusual settings on."""

import tokenizers
import torch
import transformers

VOCABULARY = 300

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "initializer_range": 0.1,
}


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


_STRETCHED = {"factor": 16.0, "original_max_position_embeddings": 64}
_GEMMA = {"head_dim": 24, "sliding_window": 20, "query_pre_attn_scalar": 10}
_GPT2 = {"n_embd": 64, "n_layer": 3, "n_head": 4, "n_positions": 1024}

KINDS = {
    "llama": ("llama", {}),
    "smollm": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama-ragged": ("llama", {"hidden_size": 100, "intermediate_size": 75, "head_dim": 10}),
    "llama-linear": ("llama", _rope("linear", factor=3.0) | {"hidden_act": "relu"}),
    "llama3": ("llama", _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_STRETCHED)),
    "mistral": ("mistral", {"sliding_window": 270, "head_dim": 80}),
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": 9}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen2-yarn": ("qwen2", _rope("yarn", mscale=0.7, mscale_all_dim=1.2, **_STRETCHED)),
    "qwen3": ("qwen3", {"head_dim": 128} | _rope("yarn", beta_fast=8.0, **_STRETCHED)),
    "qwen3-moe": (
        "qwen3_moe",
        {"num_experts": 20, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
        | {"mlp_only_layers": [1]},
    ),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi3": ("phi3", {"sliding_window": 33, "partial_rotary_factor": 0.5}),
    "phi3-longrope": (
        "phi3",
        {"original_max_position_embeddings": 24, "partial_rotary_factor": 0.75}
        | _rope("longrope", short_factor=[1, 1, 1.1, 1.2, 1.5, 2], long_factor=[1, 2, 3, 5, 8, 13]),
    ),
    "gpt-oss": (
        "gpt_oss",
        {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 12}
        | _rope("yarn", truncate=False, **_STRETCHED),
    ),
    "gpt2": ("gpt2", _GPT2),
    "gpt2-scaled": ("gpt2", _GPT2 | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 48}),
}


def save(kind, folder, dtype=torch.float32, **changes):
    """Norms, biases and sinks are random too, so that leaving one out would show."""
    model_type, settings = KINDS[kind]
    sizes = {key: _SIZES[key] for key in _SIZES if "token" in key or key[0] == "v"}
    sizes = sizes | {"initializer_range": 0.1} if model_type == "gpt2" else _SIZES
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith("bias"):
                spread = 4 if "gate_up" in name else 0.2  # so that gpt-oss's clamps bite
                parameter.add_(torch.randn_like(parameter), alpha=spread)
    model.save_pretrained(folder)
    return folder


def add_byte_tokenizer(folder, template=None):
    """Three special tokens, and then one for each byte, so most characters take several."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    words = ["<pad>", "<s>", "</s>", *sorted(byte_level.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, []))
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template,
        **dict(zip(("pad_token", "bos_token", "eos_token"), words, strict=False)),
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def random_ids(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (count,), generator=generator).tolist()


def save_scripted(folder, template, scripts, special=()):
    """A model that follows the byte that keys a script with that script's pieces, and then ends.

    Its layers do nothing, so each token picks the next. No piece may occur twice.
    """
    tokenizer = add_byte_tokenizer(folder, template)
    for piece in (piece for script in scripts.values() for piece in script):
        tokenizer.add_tokens([piece], special_tokens=piece in special)
    tokenizer.save_pretrained(folder)
    save("llama", folder, hidden_size=320, num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.fill_("norm" in name)
    model.model.embed_tokens.weight.copy_(torch.eye(VOCABULARY, 320))
    for start, script in scripts.items():
        ids = tokenizer.convert_tokens_to_ids([start, *script, "</s>"])
        model.lm_head.weight[ids[1:], ids[:-1]] = 4
    model.save_pretrained(folder)
    return folder
