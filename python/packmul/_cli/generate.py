"""`packmul generate`."""

import argparse
import sys
import time
from typing import Any

import torch
import transformers

from packmul._cli.running import prepare
from packmul._files.folder import resolve
from packmul._hf.loading import from_pretrained
from packmul._quality.models import load_tokenizer
from packmul._recipe import Choice
from packmul._torch.devices import check_present


class _TimedStreamer(transformers.TextStreamer):
    """Notes when the prompt went in and when each token came out."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())
        super().put(value)


def run(arguments: argparse.Namespace) -> None:
    if arguments.format is not None:
        Choice(arguments.format)  # a typo should not wait for a download
    if not arguments.temperature >= 0:
        raise ValueError(f"--temperature must not be negative, but is {arguments.temperature}")
    prepare(arguments.threads)
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)

    device = check_present(arguments.device, "--device")
    folder = resolve(arguments.model)
    model = from_pretrained(
        folder, arguments.format, precision=arguments.precision, device_map={"": device}
    )
    if not model.can_generate():
        raise ValueError(f"{arguments.model} is a {type(model).__name__}, which writes no text")
    tokenizer = load_tokenizer(folder)
    inputs = _encode(tokenizer, arguments).to(device)
    length = inputs["input_ids"].shape[1]
    context = (
        getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    )
    if not 0 < length < context:
        raise ValueError(f"the prompt has {length} tokens, but must have from 1 to {context - 1}")

    sampling = {"temperature": arguments.temperature} if arguments.temperature else {}
    streamer = _TimedStreamer(tokenizer)
    with torch.inference_mode():
        model.generate(
            **inputs,
            **sampling,
            do_sample=bool(sampling),
            max_new_tokens=min(arguments.max_new_tokens, context - length),
            streamer=streamer,
        )
    start, first, *later = streamer.times
    rate = len(later) / (later[-1] - first) if later else 1 / (first - start)
    print(
        f"[{length} prompt tokens in {first - start:.2f} s; "
        f"{1 + len(later)} new tokens at {rate:.1f} tokens/s]"
    )


def _encode(tokenizer: Any, arguments: argparse.Namespace) -> Any:
    if arguments.raw or not tokenizer.chat_template:
        return tokenizer(arguments.prompt, return_tensors="pt", return_token_type_ids=False)
    return tokenizer.apply_chat_template(
        [{"role": "user", "content": arguments.prompt}],
        add_generation_prompt=True,
        return_tensors="pt",
        return_dict=True,
    )
