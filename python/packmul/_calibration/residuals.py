"""Finding, for any architecture, what each layer's output is added to."""

import contextlib
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_ADDITIONS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__)


def find_residuals(
    model: nn.Module, layers: Collection[nn.Module], run: Callable[[], None]
) -> dict[nn.Module, nn.Module]:
    """For each layer whose output is added to an earlier module's first input, that module."""
    watcher = _Watcher()
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(watcher.entered))
        for module in layers:
            hooks.enter_context(module.register_forward_hook(watcher.left))
        with watcher:
            run()
    return watcher.found


class _Watcher(TorchFunctionMode):
    """It keeps no tensor alive."""

    def __init__(self) -> None:
        self.found: dict[nn.Module, nn.Module] = {}
        self._inputs: weakref.WeakValueDictionary[nn.Module, Tensor] = weakref.WeakValueDictionary()
        self._outputs = WeakIdKeyDictionary()  # by their storage, which views share

    def entered(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and type(args[0]) is Tensor:
            self._inputs[module] = args[0]

    def left(self, layer: nn.Module, _: Any, output: Any) -> None:
        if type(output) is Tensor:
            earlier = [
                (module, weakref.ref(tensor), tensor._version)
                for module, tensor in self._inputs.items()
                if tensor.shape == output.shape
            ]
            self._outputs[output.untyped_storage()] = layer, output._version, earlier

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ADDITIONS and not kwargs and all(type(each) is Tensor for each in args):
            self._added(*args)
            self._added(*reversed(args))
        return func(*args, **(kwargs or {}))

    def _added(self, output: Tensor, other: Tensor) -> None:
        if output.layout != torch.strided or output.shape != other.shape:
            return
        layer, version, earlier = self._outputs.get(output.untyped_storage(), (None, None, ()))
        if output._version == version and output.is_contiguous():
            for module, tensor, as_then in earlier:
                if tensor() is other and other._version == as_then:
                    self.found[layer] = module
