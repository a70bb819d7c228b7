"""The state dict that `save_pretrained` writes."""

import contextlib
import tempfile
from typing import IO, Any

import numpy as np
import torch

from packmul._files.stores.safetensors import SHARD_BYTES
from packmul._torch.experts import Experts
from packmul._torch.module import is_sharded, uncopied
from packmul._torch.parameter import PackedParameter
from packmul._torch.qat import FakeQuantize


def portable_state_dict(model: torch.nn.Module) -> dict[str, Any]:
    """Like `model.state_dict()`, with tied packed weights once, and little of it in memory.

    Transformers wants every tensor before it writes any, so beyond a shard's worth the portable
    codes wait in a temporary file.
    """
    if any(isinstance(module, Experts) and module.share for module in model.modules()):
        raise ValueError("this process holds only some of the experts, so it can't save the model")
    if is_sharded(model):
        raise ValueError(
            "this process holds only a share of each weight; give save_pretrained a whole "
            "state_dict, or use torch.distributed.checkpoint"
        )
    if left := [name for name, module in model.named_modules() if isinstance(module, FakeQuantize)]:
        raise ValueError(f"a checkpoint can't record fake quantization, as in {left[0]}")
    with uncopied():
        state = {k: v for k, v in model.state_dict().items() if not isinstance(v, PackedParameter)}
    held = 0
    spilled: dict[str, slice] = {}
    with contextlib.ExitStack() as stack:
        file: IO[bytes] | None = None
        for key, parameter in model.named_parameters():
            if not isinstance(parameter, PackedParameter):
                continue
            state |= parameter.portable(key)
            held += state[key].nbytes
            if held > SHARD_BYTES:
                file = file or stack.enter_context(tempfile.TemporaryFile())
                start = file.tell()
                spilled[key] = slice(start, start + file.write(state[key].numpy()))
                state[key] = None
        if file is not None:
            file.flush()
            mapped = np.memmap(file, np.uint8, mode="c")
            state |= {key: torch.from_numpy(mapped[where]) for key, where in spilled.items()}
    return state
