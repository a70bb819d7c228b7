"""FSDP2 on packed models with LoRA: processes on the loopback interface against one."""

import os
import warnings

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import packmul
from packmul._torch.module import packed_parameters
from support import CHECKPOINTS
from test_distributed import LOOPBACK
from test_lora import EXPERTS, trainable
from tiny_models import load_exact, logits, save_model

IDS = torch.randint(96, (6, 12), generator=torch.Generator().manual_seed(0))
LINEAR = {"target_modules": "all-linear"}


def adapted(folder, targets, seed=0):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, init_lora_weights=False, **targets)
    return peft.get_peft_model(load_exact(folder), config).eval()


def shard(model, **options):
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, **options)
    return fully_shard(model, **options)


def optimizer_of(model):
    return torch.optim.AdamW(trainable(model).values(), 1e-2)


def steps(model, optimizer, count, together=True):
    """The losses over the whole batch."""
    ids = IDS.chunk(dist.get_world_size())[dist.get_rank()] if together else IDS
    losses = torch.zeros(count)
    for step in range(count):
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.detach() / (dist.get_world_size() if together else 1)
    if together:
        dist.all_reduce(losses)
    return losses


def frozen_bytes(model):
    shares = [p.to_local() for p in model.parameters() if p.dtype == torch.int8]
    return sum(share.untyped_storage().nbytes() for share in shares)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))


def check_training(scratch, cases):
    for name, (folder, targets) in cases.items():
        alone, model = adapted(folder, targets), adapted(folder, targets)
        whole = sum(each.nbytes for each in packed_parameters(alone))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*decodes a packed weight")
            optimizer = optimizer_of(shard(model))
            losses = steps(model, optimizer, 2)
        assert not packed_parameters(model)
        assert 0.49 * whole < frozen_bytes(model) < 0.51 * whole
        expected = steps(alone, optimizer_of(alone), 4, together=False)
        torch.testing.assert_close(losses, expected[:2], rtol=1e-4, atol=0)
        dcp.save(state_of(model, optimizer), checkpoint_id=scratch / name)
        torch.save(expected, scratch / f"{name}.{dist.get_rank()}")

        options = states.StateDictOptions(full_state_dict=True)
        full = states.get_model_state_dict(model, options=options)
        base = {k: v for k, v in alone.state_dict().items() if "lora_" not in k}
        assert all(torch.equal(full[key], value) for key, value in base.items())
        assert full.keys() == alone.state_dict().keys()
        check_loading_whole_tensors(model, full)


def check_loading_whole_tensors(model, full):
    expected = logits(model)
    for broadcast in (False, True):
        model.reshard()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
        assert not torch.equal(logits(model), expected)  # which leaves the root gathered
        options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        given = {} if broadcast and dist.get_rank() else dict(full)
        states.set_model_state_dict(model, given, options=options)
        assert torch.equal(logits(model), expected)
    model.load_state_dict(model.state_dict())
    assert torch.equal(logits(model), expected)


def check_mixed_precision_and_refusals(folder):
    model = shard(load_exact(folder), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    expected = packmul.from_pretrained(folder, dtype=torch.bfloat16, precision="exact")
    torch.testing.assert_close(logits(model), logits(expected), rtol=0.02, atol=0.02)
    assert "FSDP" in packmul.explain(model).reason
    with pytest.raises(ValueError, match="only a share"):
        model.save_pretrained(folder.parent / "never")
    with pytest.raises(ValueError, match="expert_parallel"):
        shard(load_exact(CHECKPOINTS / "qwen3moe-float", expert_parallel=True))


def check_a_new_head(folder):
    """Under cpu_ram_efficient_loading, Transformers initializes it on the first process alone."""
    model = load_exact(folder, model_class=transformers.AutoModelForSequenceClassification)
    torch.nn.init.constant_(model.score.weight, 1 + dist.get_rank())
    plugin = accelerate.FullyShardedDataParallelPlugin(2, cpu_ram_efficient_loading=True)
    model = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin).prepare(model)
    assert (model.score.weight.full_tensor() == 1).all()


def check_trainer(scratch, folder):
    """Accelerate picks FSDP only beside an accelerator, so here it is told to."""
    start = accelerate.state.AcceleratorState.__init__

    def start_as_fsdp(self, *arguments, fsdp_plugin=None, **options):
        start(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.fsdp_plugin = fsdp_plugin
            for state in (self, accelerate.PartialState()):
                state.distributed_type = accelerate.DistributedType.FSDP

    def train(resume):
        model = adapted(folder, LINEAR)
        settings = transformers.TrainingArguments(
            scratch / "trainer",
            use_cpu=True,
            fsdp=True,
            fsdp_config={"version": 2, "cpu_ram_efficient_loading": True},
            per_device_train_batch_size=3,
            gradient_checkpointing=True,
            max_steps=3,
            save_steps=2,
            logging_steps=1,
            learning_rate=1e-2,
            disable_tqdm=True,
        )
        examples = [{"input_ids": ids, "labels": ids} for ids in IDS]
        trainer = transformers.Trainer(model, settings, train_dataset=examples)
        trainer.train(resume)
        assert frozen_bytes(model) > 0
        trainer.save_model(scratch / "adapter")
        dist.barrier()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], model

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accelerate.state.AcceleratorState, "__init__", start_as_fsdp)
        losses, _ = train(None)
        resumed, model = train(scratch / "trainer/checkpoint-2")
        check_a_new_head(folder)
    kept = torch.load(scratch / "trainer/checkpoint-2/pytorch_model_fsdp.bin")
    assert all("lora_" in key for key in kept)
    first = adapted(folder, LINEAR)(IDS, labels=IDS).loss.item()
    assert losses[0] == pytest.approx(first, rel=1e-4)
    assert losses[2] < losses[0]
    assert resumed == pytest.approx(losses, rel=1e-5)
    saved = peft.PeftModel.from_pretrained(load_exact(folder), scratch / "adapter")
    torch.testing.assert_close(logits(saved), logits(model.eval()))


def check_resuming(scratch, cases):
    for name, (folder, targets) in cases.items():
        model = shard(adapted(folder, targets, seed=1))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
        optimizer = optimizer_of(model)
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=scratch / name)
        states.set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        expected = torch.load(scratch / f"{name}.0")[2:]
        torch.testing.assert_close(steps(model, optimizer, 2), expected, rtol=1e-3, atol=0)


def worker(rank, size, scratch, cases):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ |= {name: str(value) for name, value in ranks.items()}
    os.environ |= {
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{scratch}/group-{size}", world_size=size, rank=rank)
    if size == 2:
        check_training(scratch, cases)
        check_mixed_precision_and_refusals(cases["tied"][0])
        check_trainer(scratch, cases["nested"][0])
    else:
        check_resuming(scratch, cases)
    dist.destroy_process_group()


def test_two_ranks_train_as_one_does_and_three_resume(tmp_path, cli):
    cli("quantize", save_model("tied", tmp_path / "float"), tmp_path / "packed")
    cases = {
        "tied": (tmp_path / "packed", LINEAR),
        "nested": (CHECKPOINTS / "llama-bnb-nf4-nested", LINEAR),
        "conv1d": (save_model("gpt2", tmp_path / "gpt2"), LINEAR),
        "experts": (CHECKPOINTS / "gptoss-mxfp4", EXPERTS),
    }
    for size in (2, 3):
        torch.multiprocessing.spawn(worker, (size, tmp_path, cases), nprocs=size)

    alone = adapted(*cases["nested"])
    before = {key: value.clone() for key, value in alone.state_dict().items() if "lora_" not in key}
    state = {"model": states.get_model_state_dict(alone)}
    for tensor in state["model"].values():
        tensor.zero_()
    dcp.load(state, checkpoint_id=tmp_path / "nested", no_dist=True)
    states.set_model_state_dict(alone, state["model"])
    assert all(torch.equal(alone.state_dict()[key], value) for key, value in before.items())
    loss = alone(IDS, labels=IDS).loss.item()
    assert loss == pytest.approx(torch.load(tmp_path / "nested.0")[2].item(), rel=1e-4)
