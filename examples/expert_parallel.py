"""Train LoRA adapters on a mixture-of-experts model whose experts are spread over processes.

    torchrun --nproc-per-node 2 examples/expert_parallel.py MODEL

Each process loads only its own experts, in 4 bits, and learns to repeat its own random tokens.
"""

import sys

import peft
import torch
import torch.distributed as dist

import packmul


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    base = packmul.from_pretrained(sys.argv[1], expert_parallel=True)
    adapter = peft.LoraConfig(
        target_modules=["q_proj", "v_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = packmul.nn.data_parallel(peft.get_peft_model(base, adapter).train())
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)

    ids = torch.randint(base.config.vocab_size, (2, 32))
    for step in range(20):
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
