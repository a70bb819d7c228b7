"""`torch.distributed.checkpoint`'s `set_model_state_dict`. This is imported when that is.

It goes by a model's parameters, of which a packed weight is one, with several entries.
"""

import functools
from typing import Any

from torch.distributed.checkpoint import state_dict as theirs
from torch.distributed.fsdp import FSDPModule

from packmul._tensor import portable_tensors
from packmul._torch.module import PackedModule, entries_of

_load: Any = getattr(theirs, "_load_model_state_dict", None)


@functools.wraps(_load)
def _load_with_all_entries(model: Any, state_dict: dict[str, Any], info: Any) -> Any:
    state_dict = dict(state_dict)
    if any(isinstance(module, PackedModule) and module._sharded for module in model.modules()):
        # A forward pass leaves FSDP's root gathered, and it would be taken for an unsharded one.
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
    for path, module in model.named_modules(remove_duplicate=False):
        for name in module._packed_names() if isinstance(module, PackedModule) else ():
            own = f"{path}.{name}".removeprefix(".")
            (key,) = theirs._get_fqns(model, own)
            if key not in state_dict:
                continue
            entries = entries_of(key, state_dict)
            if info.full_state_dict and name in module._sharded:
                # It cuts whole tensors as their parameters are cut.
                state_dict[key] = module._sharded[name].whole_bytes(entries)
                continue
            (wrapped,) = theirs._get_fqns(
                model, own, skip_ddp_prefix=False, skip_compiler_prefix=False
            )
            state_dict[key] = entries.pop("weight")
            state_dict |= portable_tensors(wrapped, entries)
    return _load(model, state_dict, info)


if _load is not None:
    theirs._load_model_state_dict = _load_with_all_entries
