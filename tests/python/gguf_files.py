"""Small models that GGUF can hold, and reading and rewriting their files with the gguf package."""

import json

import gguf
import numpy as np
import tokenizers
import transformers

import decoder_models

_GEMMA = {"query_pre_attn_scalar": 64, "head_dim": 64}
_YARN = decoder_models.KINDS["qwen3"][1]["rope_parameters"] | {"beta_fast": 32.0}
# For each of `decoder_models.KINDS`, what has to change for llama.cpp to run it.
KINDS = {
    **{kind: {} for kind in ("llama", "smollm", "llama3", "mistral", "mixtral", "gpt2")},
    "llama-biases": {"hidden_act": "silu"},
    "llama-linear": {"hidden_act": "silu"},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"rope_parameters": _YARN},
    "qwen3-moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "phi3": {},
    "phi3-longrope": {},
    "gpt-oss": {},
}
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
TEXTS = (
    *(
        "",
        " ",
        "the cat",
        "  two  spaces ",
        "a\n\n\tb \r\n",
        "12345 3.14",
        "\U0001f600 \u4e2d\u6587",
    ),
    *("<s>the</s> cat<s>", "it's THE cat's (mat)..."),
)


def save(kind, folder, **changes):
    return decoder_models.save(kind, folder, **KINDS[kind] | changes)


def add_tokenizer(folder, pieces):
    """Byte-level BPE, or SentencePiece's with bytes to fall back on."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    special = ["<unk>", "<s>", "</s>"]
    if pieces:
        steps = [
            tokenizers.normalizers.Prepend("\u2581"),
            tokenizers.normalizers.Replace(" ", "\u2581"),
        ]
        backend.normalizer = tokenizers.normalizers.Sequence(steps)
        alphabet = []
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=40 if pieces else 290,
        special_tokens=special,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator(["the cat", "sat on", "the mat", "123", "  at"] * 3, trainer)
    if pieces:
        model = json.loads(backend.to_str())["model"]
        names = [*model["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
        vocabulary, merges = (
            {name: i for i, name in enumerate(names)},
            list(map(tuple, model["merges"])),
        )
        backend.model = tokenizers.models.BPE(
            vocabulary, merges, unk_token="<unk>", byte_fallback=True
        )
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    roles = dict(zip(("unk_token", "bos_token", "eos_token"), special, strict=True))
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, **roles
    )
    fast.save_pretrained(folder)
    return backend


def tensors_of(file):
    """Each one's type and bytes."""
    return {t.name: (t.tensor_type.name, np.array(t.data)) for t in gguf.GGUFReader(file).tensors}


def rewritten(source, file, metadata=None, tensors=None, **options):
    """A copy, with some keys and tensors replaced, or if given None, left out."""
    fields = {
        k: f.contents() for k, f in gguf.GGUFReader(source).fields.items() if k[:5] != "GGUF."
    }
    fields |= metadata or {}
    writer = gguf.GGUFWriter(file, fields.pop("general.architecture"), **options)
    for key, value in fields.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors_of(source) | (tensors or {})).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[1], raw_dtype=gguf.GGMLQuantizationType[tensor[0]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file
