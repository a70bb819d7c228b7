"""LoRA on a real model, against the same model in float32."""

import functools
from pydoc_data.topics import topics
from typing import Any

import packmul
from harness import THREADS, Step, race
from models import REAL_MODELS
from report import ratio, table, versions

BATCH, LENGTH, STEPS = 4, 128, 12
# A format, the precision of the forward pass and of the gradients, and the speed-up wanted.
RUNS: dict[str, tuple[str, str, str, float | None]] = {
    "`affine4`": ("affine4", "exact", "exact", None),
    "`affine4`, fast forward": ("affine4", "fast", "exact", None),
    "`affine4`, fast both ways": ("affine4", "fast", "fast", 1.3),
    "`nf4`, fast both ways": ("nf4", "fast", "fast", 1.3),
}


def _steps(run: str) -> list[Step]:
    """One step of training. Its facts are the losses of the run that warms it up."""
    import peft
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    name = REAL_MODELS[0]
    base: Any
    if run in RUNS:
        format, precision, gradients, _ = RUNS[run]
        base = packmul.from_pretrained(
            name, format, precision=precision, grad_precision=gradients, dtype=torch.float32
        )
    else:
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(0)
    adapter = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(base, adapter).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
    text = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    batches = torch.tensor(tokens[: STEPS * BATCH * LENGTH]).view(STEPS, BATCH, LENGTH)

    def step(ids: Any) -> float:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    losses = [step(ids) for ids in batches]
    quarter = STEPS // 4
    facts = {str(i): sum(losses[i : i + quarter]) / quarter for i in range(0, STEPS, quarter)}
    return [Step(lambda: step(batches[0]), facts=facts)]


def lora() -> str:
    times = race({run: functools.partial(_steps, run) for run in ("float32", *RUNS)}, 5)
    lines = [
        [
            run,
            f"{timing.seconds:.2f}",
            ratio(times["float32"][0].seconds / timing.seconds, RUNS[run][3])
            if run in RUNS
            else "",
            " ".join(f"{loss:.3f}" for loss in timing.facts.values()),
        ]
        for run, (timing,) in times.items()
    ]
    header = [f"{BATCH} x {LENGTH} tokens", "Seconds a step", "Speed-up", "Loss in each quarter"]
    return f"{table(header, lines)}\n\n{versions('torch', 'peft')}"
