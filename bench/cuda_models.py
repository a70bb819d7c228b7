"""What the host adds on a GPU: the cost of a call, and a whole model's tokens a second."""

import copy
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import packmul
from cuda_layers import Rows
from cuda_timing import noise
from report import ratio
from shapes import SHAPES

TOKENS = 48


def _medians(*calls: Callable[[], object], rounds: int) -> list[float]:
    """In seconds. The calls take turns, after one round to warm up."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, own in zip(calls, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            call()
            torch.cuda.synchronize()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


@torch.no_grad()
def calls() -> Rows:
    """The layer is so small that the GPU keeps up."""
    theirs = torch.nn.Linear(512, 512, bias=False, device="cuda", dtype=torch.bfloat16)
    ours, x = packmul.quantize_model(copy.deepcopy(theirs)), noise(1, 1, 512)

    def thousand(layer: torch.nn.Module) -> None:
        for _ in range(1000):
            layer(x)

    own, their = _medians(lambda: thousand(ours), lambda: thousand(theirs), rounds=9)
    yield ["The host's time", "µs", "Against `nn.Linear`"]
    yield ["A call of a packed layer", f"{own * 1e3:.1f}", ratio(their / own, 1)]


def _llama() -> Any:
    import transformers

    shape = SHAPES["Llama-3.2-1B"]
    config = transformers.LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.inner,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=True,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _generate(**options: Any) -> tuple[float, float]:
    theirs = _llama()
    ours = packmul.quantize_model(copy.deepcopy(theirs))
    prompt = torch.arange(100, 132, device="cuda")[None]
    options |= {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "pad_token_id": 0}
    runs = (functools.partial(model.generate, prompt, **options) for model in (ours, theirs))
    own, their = _medians(*runs, rounds=3)
    return TOKENS / own, their / own


def eager() -> Rows:
    yield ["`generate` at the 1b shape", "Tokens a second", "Against bfloat16"]
    speed, gain = _generate()
    yield ["Eager", f"{speed:.0f}", ratio(gain, 1)]


def graphs() -> Rows:
    yield ["`generate` at the 1b shape", "Tokens a second", "Against bfloat16"]
    speed, gain = _generate(cache_implementation="static")
    yield ["A static cache, compiled to CUDA graphs", f"{speed:.0f}", ratio(gain)]
