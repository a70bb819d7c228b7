"""Putting a loaded model where its `device_map` says.

Loading and quantizing happen on the CPU, so a GPU only ever holds packed bytes, and an automatic
map is made from the sizes that the layers really have.
"""

import logging
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from packmul._fronts.torch.devices import check_present
from packmul._torch.module import showing_bytes, uncopied
from packmul._torch.parameter import PackedParameter

DeviceMap = str | Mapping[str, Any] | None


def check_device_map(device_map: DeviceMap) -> None:
    if isinstance(device_map, Mapping):
        for device in device_map.values():
            check_present(device, "device_map")


def postpone_kernels(model: Any) -> Callable[[], None]:
    """Hold back the call in which `from_pretrained` chooses Transformers' own kernels, since it
    would choose them for the CPU. The result makes that call, with the arguments that it had."""
    calls = []
    model.set_use_kernels = lambda *args, **kwargs: calls.append((args, kwargs))

    def choose() -> None:
        del model.set_use_kernels
        # It chooses once for the whole model, and a GPU's kernels can't run a CPU's layers.
        if len({parameter.device.type for parameter in model.parameters()}) == 1:
            for args, kwargs in calls:
                model.set_use_kernels(*args, **kwargs)

    return choose


def place(
    model: Any,
    device_map: DeviceMap,
    max_memory: Mapping[Any, Any] | None,
    once_moved: Callable[[], None],
) -> None:
    """`once_moved` is called before Accelerate wraps any `forward`, so it may replace them."""
    if isinstance(device_map, str):
        device_map = _automatic(model, device_map, max_memory)
    devices = {name: check_present(to, "device_map") for name, to in (device_map or {}).items()}
    if len(set(devices.values())) > 1:
        _spread(model, devices)
        once_moved()
        _dispatch(model, devices)
        return
    if devices:
        model.to(next(iter(devices.values())))
    once_moved()


def _automatic(model: Any, way: str, max_memory: Mapping[Any, Any] | None) -> Mapping[str, Any]:
    if torch.mps.is_available():
        return {"": "mps"}
    if not torch.cuda.is_available() or torch.version.hip:
        return {}
    from accelerate.utils import get_balanced_memory, infer_auto_device_map

    options = {"no_split_module_classes": list(model._no_split_modules or ())}
    with showing_bytes(model):
        if way != "sequential":
            max_memory = get_balanced_memory(
                model, max_memory, low_zero=way == "balanced_low_0", **options
            )
        found = infer_auto_device_map(model, max_memory, **options)
    # It is all in memory already, so what the GPUs have no room for stays there.
    return {name: "cpu" if device == "disk" else device for name, device in found.items()}


def _spread(model: Any, devices: Mapping[str, torch.device]) -> None:
    homes: dict[int, tuple[str, torch.device]] = {}
    tensors = [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]
    for name, tensor in tensors:
        owners = [key for key in devices if f"{name}.".startswith(f"{key}.") or not key]
        if not owners:
            raise ValueError(f"device_map gives no device for {name}")
        device = devices[max(owners, key=len)]
        other, home = homes.setdefault(id(tensor), (name, device))
        if home != device:
            raise ValueError(f"device_map puts {name} and {other} apart, but they are tied")
    for _, tensor in tensors:
        home = homes[id(tensor)][1]
        if isinstance(tensor, PackedParameter):
            tensor.convert(operator.methodcaller("to", home))
        else:
            tensor.data = tensor.data.to(home)


def _dispatch(model: Any, devices: Mapping[str, torch.device]) -> None:
    from accelerate import dispatch_model

    # With the CPU as its main device, Accelerate runs the layers that are there instead of
    # copying them to a GPU for each step. Its hooks then move only activations.
    names = {name: str(device) for name, device in _without_nesting(model, devices).items()}
    main = "cpu" if "cpu" in names.values() else next(iter(names.values()))
    logger = logging.getLogger("accelerate.big_modeling")
    logger.addFilter(_is_true_here)
    try:
        with uncopied():
            dispatch_model(model, names, main, skip_keys=model._skip_keys_device_placement)
    finally:
        logger.removeFilter(_is_true_here)


def _is_true_here(record: logging.LogRecord) -> bool:
    return "on the meta device" not in record.getMessage()


def _without_nesting(model: Any, devices: Mapping[str, torch.device]) -> dict[str, torch.device]:
    """Accelerate would move all that is under a name, even what has a name of its own."""
    flat = dict(devices)
    for name, module in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        if name in flat and any(key != name and key.startswith(prefix) for key in flat):
            device = flat.pop(name)
            for member in (*module._modules, *module._parameters, *module._buffers):
                if getattr(module, member) is not None:
                    flat.setdefault(prefix + member, device)
    return flat
