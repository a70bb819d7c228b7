"""Fine-tune a 4-bit model with LoRA on the CPU, and compare its held-out loss before and after.

    python examples/finetune.py [MODEL] [--text FILE] [--out FOLDER]

The default text is the Python language reference, which comes with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import transformers

import packmul

LENGTH = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--out", default="build/adapter")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    transformers.set_seed(0)

    # The reference repeats sections under several topics, so only its distinct paragraphs are kept.
    reference = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else reference
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    pieces = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    examples = [{"input_ids": ids, "labels": ids} for ids in pieces[torch.randperm(len(pieces))]]
    held_out = min(16, len(examples) // 4)

    base = packmul.from_pretrained(arguments.model, "nf4", dtype=torch.float32)
    adapter = peft.LoraConfig(
        r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(base, adapter)
    settings = transformers.TrainingArguments(
        arguments.out,
        max_steps=arguments.steps,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        logging_steps=10,
        save_strategy="no",
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        model, settings, train_dataset=examples[held_out:], eval_dataset=examples[:held_out]
    )

    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    model.save_pretrained(arguments.out)
    print(
        f"Held-out loss: {before:.3f} before, {after:.3f} after. The adapter is in {arguments.out}."
    )


if __name__ == "__main__":
    main()
