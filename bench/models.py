"""Whole models under Transformers."""

import functools
import gc
import math
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import packmul
from harness import THREADS, Step, bfloat16_is_quick, race
from report import ratio, table, versions

LLAMA_1B: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
REAL_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")


def _resident() -> int:
    """Bytes of memory that this process has written to, where Linux says."""
    gc.collect()
    status = Path("/proc/self/status")
    found = re.search(r"RssAnon:\s*(\d+)", status.read_text() if status.exists() else "")
    return int(found[1]) << 10 if found else 0


def _write_random_model(folder: str) -> None:
    import torch
    import transformers

    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_1B)).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(1 << 22).mul(0.02).bfloat16()
    for weight in model.parameters():
        weight.data = noise.repeat(weight.numel() // len(noise) + 1)[: weight.numel()].view_as(
            weight
        )
    model.save_pretrained(folder)


def _contender(name: str, folder: str) -> list[Step]:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(THREADS)
    load = transformers.LlamaForCausalLM.from_pretrained
    facts = {}
    model: Any
    if name == "affine4":
        ours = packmul.from_pretrained
        before = _resident()
        model = ours(folder, name)
        facts = {"held": _resident() - before, "packed": sum(p.nbytes for p in model.parameters())}
    elif name == "bitsandbytes":
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
        model = load(folder, quantization_config=config)
    else:
        model = load(folder, dtype=name)

    def generate(prompt: int, tokens: int) -> Any:
        ids = torch.arange(prompt)[None]
        return model.generate(ids, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)

    tokens = 2 if name == "bitsandbytes" else 16
    steps = [Step(functools.partial(generate, 1, tokens), tokens, facts)]
    if name != "bitsandbytes" and (name != "bfloat16" or bfloat16_is_quick()):
        steps.append(Step(functools.partial(generate, 512, 1), 512))
    return steps


def generate() -> str:
    with tempfile.TemporaryDirectory() as folder:
        _write_random_model(folder)
        names = ("affine4", "bfloat16", "float32", "bitsandbytes")
        times = race(
            {name: functools.partial(_contender, name, folder) for name in names}, rounds=3
        )
    labels = {"affine4": "packmul `affine4`", "bitsandbytes": "bitsandbytes NF4"}
    lines = [
        [labels.get(name, f"Transformers, {name}"), *(f"{1 / t.seconds:.3g}" for t in each), ""][:3]
        for name, each in times.items()
    ]
    ours = times["affine4"]
    prompt = min(t.seconds for name in ("bfloat16", "float32") for t in times[name][1:])
    gains = (
        ratio(times["bfloat16"][0].seconds / ours[0].seconds, 3),
        ratio(prompt / ours[1].seconds, 1.8),
    )
    lines.append(["Speed-up over bfloat16, and over the faster float type", *gains])
    held, packed = ours[0].facts["held"], ours[0].facts["packed"]
    used = versions("transformers", "torch", "bitsandbytes")
    return (
        f"{table(['Tokens a second', 'Generating', 'Reading a 512-token prompt'], lines)}\n\n"
        f"Loading added {held / 1e6:.0f} MB of memory, for {packed / 1e6:.0f} MB of weights: "
        f"{held / packed - 1:+.1%} (+10%). {used}"
    )


def perplexity() -> str:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    text = " ".join(" ".join(topics[key] for key in ("objects", "naming", "exceptions")).split())
    lines = []
    for name in REAL_MODELS:
        ids = transformers.AutoTokenizer.from_pretrained(name)(
            text, return_tensors="pt", verbose=False
        ).input_ids
        windows = ids[0, :2048].view(4, 1, 512)
        load = functools.partial(packmul.from_pretrained, name, dtype=torch.float32)
        values = []
        for model in (
            transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
            load(dequantize=True),
            load(precision="exact"),
            load(precision="fast"),
        ):
            with torch.no_grad():
                values.append(
                    math.exp(sum(model(w, labels=w).loss for w in windows) / len(windows))
                )
        with tempfile.TemporaryDirectory() as folder:
            load().save_pretrained(folder)
            decoder = packmul.LanguageModel(folder)
        losses = [
            torch.nn.functional.cross_entropy(torch.from_numpy(decoder.logits(w))[:-1], w[1:])
            for (w,) in windows
        ]
        values.append(math.exp(sum(losses) / len(losses)))
        print(f"{name}: fast is {values[3] / values[2] - 1:+.2%} on exact (1%),", end=" ")
        print(f"and the decoder {values[4] / values[3] - 1:+.2%} on fast (0.5%)")
        lines.append([name, *(f"{value:.3f}" for value in values)])
    return table(["Model", "Float", "Dequantized", "`exact`", "`fast`", "Decoder, `fast`"], lines)
