"""Small Transformers models with random weights, and ways to compare them."""

import json
import shutil

import tokenizers
import torch
import transformers
from safetensors.numpy import load_file, save_file

import packmul

IDS = torch.randint(96, (2, 12), generator=torch.Generator().manual_seed(0))

_SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
_CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_SIZES, tie_word_embeddings=False),
    "tied": lambda: transformers.LlamaConfig(**_SIZES, tie_word_embeddings=True),
    "ragged": lambda: transformers.Qwen2Config(**_SIZES | {"intermediate_size": 100}),
    "gemma": lambda: transformers.Gemma3TextConfig(**_SIZES, head_dim=16),
    "mixtral": lambda: transformers.MixtralConfig(**_SIZES, num_local_experts=4),
    "gptoss": lambda: transformers.GptOssConfig(
        **_SIZES, head_dim=16, num_local_experts=3, num_experts_per_tok=2
    ),
    "llama4": lambda: transformers.Llama4TextConfig(
        **_SIZES, head_dim=16, num_local_experts=4, intermediate_size_mlp=128
    ),
    "olmo": lambda: transformers.OlmoConfig(**_SIZES),
    "neox": lambda: transformers.GPTNeoXConfig(**_SIZES),
    "mamba": lambda: transformers.MambaConfig(
        vocab_size=96, hidden_size=64, num_hidden_layers=1, time_step_rank=16
    ),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=96, n_embd=64, n_layer=2, n_head=4, n_positions=32, initializer_range=0.1,
        bos_token_id=1, eos_token_id=2,
    ),
}  # fmt: skip


def save_model(kind, folder, dtype=torch.float32, seed=0, **options):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(_CONFIGS[kind](), dtype=dtype)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.1)
    model.save_pretrained(folder, **options)
    return folder


def add_tokenizer(folder, template=None):
    words = {f"w{i}": i for i in range(96)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return folder


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(ids).logits


def load_exact(folder, *arguments, **options):
    return packmul.from_pretrained(
        folder, *arguments, dtype=torch.float32, precision="exact", **options
    )


def assert_expected_logits(model, folder):
    expected = load_file(folder / "expected.safetensors")
    actual = logits(model, torch.tensor(expected["input_ids"]))
    torch.testing.assert_close(actual, torch.tensor(expected["logits"]), rtol=0, atol=1e-4)


def formats_of(model):
    layers = (packmul.nn.Linear, packmul.nn.Embedding)
    return {name: m.quantized.format for name, m in model.named_modules() if isinstance(m, layers)}


def float_matrices(model):
    weights = model.named_parameters()
    return [name for name, each in weights if each.ndim > 1 and type(each) is torch.nn.Parameter]


def tensors_of(folder):
    return {k: v for file in folder.glob("model*.safetensors") for k, v in load_file(file).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edited(source, folder, tensors=None, config=None):
    """A copy of a checkpoint, after functions have changed its tensors or config in place."""
    shutil.copytree(source, folder)
    if tensors:
        content = tensors_of(folder)
        tensors(content)
        save_file(content, folder / "model.safetensors", {"format": "pt"})
    if config:
        content = config_of(folder)
        config(content)
        (folder / "config.json").write_text(json.dumps(content))
    return folder
