"""Accelerate's `cpu_offload` and `disk_offload`. This is imported with its hooks.

They keep a model's state dict, where a packed weight is several tensors, and look each parameter
up there before every call.
"""

import functools
from collections.abc import Mapping
from typing import Any

from accelerate.hooks import AlignDevicesHook

from packmul._tensor import from_tensors
from packmul._torch.parameter import PackedParameter


class _Repacking:
    def __init__(self, stored: Mapping[str, Any], packed: dict[str, PackedParameter]) -> None:
        self._stored = stored
        self._entries = {name: list(weight.portable(name)) for name, weight in packed.items()}
        self._shells = {name: weight.to("meta") for name, weight in packed.items()}

    def __getitem__(self, name: str) -> Any:
        if name not in self._entries or self._stored[name].is_floating_point():
            return self._stored[name]
        tensors = {"weight" + k.removeprefix(name): self._stored[k] for k in self._entries[name]}
        shell: Any = self._shells[name]
        return shell._over(from_tensors("packmul", tensors)._storage)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._entries else self._stored.get(name, default)

    def __contains__(self, name: str) -> bool:
        return name in self._stored


_init_hook = AlignDevicesHook.init_hook


@functools.wraps(_init_hook)
def _init_hook_for_packed(self: Any, module: Any) -> Any:
    if self.offload and self.weights_map is not None:
        parameters = module.named_parameters(recurse=self.place_submodules)
        if packed := {n: p for n, p in parameters if isinstance(p, PackedParameter)}:
            self.weights_map = _Repacking(self.weights_map, packed)
    return _init_hook(self, module)


AlignDevicesHook.init_hook = _init_hook_for_packed
