"""Two processes on the loopback interface against one."""

import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist

import packmul
from packmul._files.stores.safetensors import SafetensorsStore
from support import CHECKPOINTS
from test_lora import EXPERTS, trainable
from tiny_models import IDS, load_exact, logits

QWEN, GPT_OSS = CHECKPOINTS / "qwen3moe-float", CHECKPOINTS / "gptoss-mxfp4"
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def own_part(name, whole, rank):
    """A rank's half of a tensor of the whole model. PEFT interleaves experts in lora_B."""
    if "experts" not in name:
        return whole
    if "lora_B" in name:
        return whole.unflatten(1, (-1, 4)).chunk(2, 2)[rank].flatten(1)
    return whole.chunk(2)[rank]


def load_counting(folder, **options):
    """The model, and how many bytes of experts were read for it."""
    read, sizes = SafetensorsStore.read, []

    def counting(store, name, part=None):
        tensor = read(store, name, part)
        sizes.append(tensor.nbytes * (".experts." in name or ".switch_mlp." in name))
        return tensor

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SafetensorsStore, "read", counting)
        return load_exact(folder, **options), sum(sizes)


def check_expert_parallel(rank, folder):
    torch.manual_seed(0)
    whole = peft.get_peft_model(
        load_exact(folder), peft.LoraConfig(**EXPERTS, init_lora_weights=False)
    )
    base, read = load_counting(folder, expert_parallel=True)
    stored = SafetensorsStore(Path(folder).glob("model*.safetensors")).tensors
    assert (
        0
        < read
        < 0.52 * sum(t.nbytes for n, t in stored.items() if "experts." in n or "switch" in n)
    )
    with pytest.raises(ValueError, match="only some of the experts"):
        base.save_pretrained(Path(os.environ["SCRATCH"]) / "partial")

    shared = peft.get_peft_model(base, peft.LoraConfig(**EXPERTS))
    for name, parameter in trainable(shared).items():
        parameter.data.copy_(own_part(name, trainable(whole)[name].data, rank))
    ids = IDS[rank : rank + 1]
    torch.testing.assert_close(
        logits(shared, ids), logits(whole)[rank : rank + 1], rtol=0, atol=1e-4
    )
    adapter, state = Path(os.environ["SCRATCH"]) / "adapter", packmul.nn.gather_adapters(shared)
    shared.save_pretrained(adapter / str(rank), state_dict=state)
    alone = peft.PeftModel.from_pretrained(load_exact(folder), adapter / str(rank))
    assert torch.equal(logits(alone), logits(whole))

    whole(IDS, labels=IDS).loss.backward()
    wrapped = packmul.nn.data_parallel(shared)
    wrapped(ids, labels=ids).loss.backward()
    for name, parameter in trainable(shared).items():
        expected = own_part(name, trainable(whole)[name].grad, rank)
        torch.testing.assert_close(parameter.grad, expected, rtol=1e-3, atol=1e-5)


def check_plain_ddp(rank):
    torch.manual_seed(0)
    config = peft.LoraConfig(**EXPERTS, init_lora_weights=False)
    model = peft.get_peft_model(load_exact(QWEN), config)
    expected = torch.autograd.grad(model(IDS, labels=IDS).loss, list(trainable(model).values()))
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    assert (
        sum(buffer.nbytes for buffer in ddp.modules_buffers) < 1000
    )  # those are sent at each step
    ids = IDS[rank : rank + 1]
    ddp(ids, labels=ids).loss.backward()
    actual = tuple(parameter.grad for parameter in trainable(model).values())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)

    # On experts that are spread out, its first broadcast would replace rank 1's by rank 0's.
    spread = peft.get_peft_model(load_exact(QWEN, expert_parallel=True), config)
    ddp = torch.nn.parallel.DistributedDataParallel(spread)
    if rank == 1:
        with pytest.raises(RuntimeError, match="data_parallel instead"):
            spread(ids)


def worker(rank, scratch, folders):
    os.environ |= {"GLOO_SOCKET_IFNAME": LOOPBACK, "SCRATCH": str(scratch)}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{scratch}/rendezvous", world_size=2, rank=rank)
    for folder in folders:
        check_expert_parallel(rank, folder)
    check_plain_ddp(rank)
    dist.destroy_process_group()


def test_two_ranks_give_the_outputs_and_gradients_of_one(tmp_path, cli):
    cli("quantize", QWEN, tmp_path / "ours", "--format", "affine3")
    cli("quantize", QWEN, tmp_path / "mlx", "--layout", "mlx", "--group-size", 32)
    folders = [QWEN, GPT_OSS, tmp_path / "ours", tmp_path / "mlx"]
    torch.multiprocessing.spawn(worker, (tmp_path, folders), nprocs=2)


def test_the_example():
    example = Path(__file__).parents[2] / "examples/expert_parallel.py"
    launch = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, example, QWEN],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    losses = [
        float(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("step")
    ]
    assert losses[-1] < 0.8 * losses[0]
