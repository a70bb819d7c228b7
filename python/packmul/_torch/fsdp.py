"""`fully_shard` on packed modules. This is imported when FSDP is.

FSDP's hooks for tensor subclasses want shards that are rows of the weight. Scales that span rows,
and panels of sixteen, have no such shards, so it is handed bytes before it looks.
"""

import functools
from typing import Any

from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from packmul._torch.module import PackedModule
from packmul._torch.parameter import PackedParameter
from packmul._torch.shards import Sharded

_start = FSDPParam.__init__


@functools.wraps(_start)
def _start_with_bytes(self: Any, param: Any, module_info: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(param, PackedParameter):
        owners = (module_info.module, *module_info.shared_modules)
        names = (module_info.param_name, *module_info.shared_param_names)
        for owner, name in zip(owners, names, strict=True):
            if not isinstance(owner, PackedModule):
                raise ValueError(
                    f"fully_shard: {type(owner).__name__}.{name} is packed, but its module is not "
                    "one of packmul's"
                )
            if getattr(owner, "share", None) is not None:
                raise ValueError(
                    "fully_shard: experts that expert_parallel has spread can't be cut"
                )
        asked = (getattr(each, "param_dtype", None) for each in (*args, *kwargs.values()))
        sharded = Sharded(param, next(filter(None, asked), None))
        for owner, name in zip(owners, names, strict=True):
            owner._sharded = {**owner._sharded, name: sharded}
        param = sharded.as_bytes(param)
    _start(self, param, module_info, *args, **kwargs)


FSDPParam.__init__ = _start_with_bytes  # type: ignore[method-assign]
