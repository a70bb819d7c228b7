"""`packmul.from_pretrained`."""

import functools
import os
from typing import Any

import torch

from packmul._calibration import copies
from packmul._calibration.given import Inputs, is_asked
from packmul._calibration.parameters import calibrated, searching
from packmul._hf import loading
from packmul._hf.config import PackmulConfig
from packmul._hf.handover import Handover, handing_over
from packmul._hf.slots import choose
from packmul._tensor import QuantizedTensor

__all__ = ["PackmulConfig", "from_pretrained"]

# Which say where the packed model goes, or what is returned.
_PLACING = ("device_map", "max_memory", "output_loading_info")


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    format: str | None = None,
    *,
    calibrate: Any = None,
    precision: str | None = None,
    grad_precision: str | None = None,
    dequantize: bool = False,
    expert_parallel: Any = False,
    model_class: Any = None,
    gguf_file: str | None = None,
    **kwargs: Any,
) -> Any:
    """Load a Transformers model with packed weights.

    A float checkpoint is quantized while it loads, by default to affine4. One that is quantized
    already, by packmul or by another tool that it reads, is opened as it is. So is a GGUF file.

    Args:
        calibrate: Texts, or batches of the model's inputs, to round each layer to suit. True has a
            language model write its own.
        precision: "exact" or "fast". By default, exact in training mode and fast in eval mode.
        grad_precision: The same, for gradients through packed weights. It is not saved.
        dequantize: Give an ordinary float model that holds the quantized values.
        expert_parallel: True, or a process group, to load only this process's share of each
            layer's experts. All the processes must then run the model together.
        model_class: Such as `AutoModelForSequenceClassification`, to give the model another head.
            By default, the class that the checkpoint was saved from.
        gguf_file: A file's name, in the folder or on the Hub.
        kwargs: Those of `PackmulConfig` go there, and the others to Transformers.
    """
    kwargs |= {"model_class": model_class, "gguf_file": gguf_file}
    running: dict[str, Any] = {
        "precision": precision,
        "grad_precision": grad_precision,
        "dequantize": dequantize,
    }
    if not is_asked(calibrate):
        return loading.from_pretrained(
            name_or_folder, format, expert_parallel=expert_parallel, **running, **kwargs
        )
    if expert_parallel:
        raise ValueError("calibrate needs every expert: calibrate and save the model first")
    PackmulConfig(precision=precision, grad_precision=grad_precision or "exact")  # to fail early
    config = loading.take_config(format, kwargs)
    rounded = _rounded(name_or_folder, config, Inputs(calibrate), kwargs)
    config.__dict__ |= {"method": "search", "calibrated": True}
    with handing_over(Handover(rounded=rounded)):
        return loading.from_pretrained(
            name_or_folder, quantization_config=config, **running, **kwargs
        )


def _rounded(
    source: str | os.PathLike[str], config: PackmulConfig, inputs: Inputs, kwargs: dict[str, Any]
) -> dict[str, QuantizedTensor]:
    """By parameter. The float layers stay in their files meanwhile."""
    recipe = searching(config._recipe())
    own = {key: value for key, value in kwargs.items() if key not in _PLACING}
    device = _device_in(kwargs.get("device_map"))

    def load(recipe: dict[str, Any], **others: Any) -> Any:
        return loading.from_pretrained(source, **recipe, **(own | others))

    subject, writer = copies.streamed(load, device), functools.partial(copies.packed, load, device)
    choices = {subject.slots[name]: c for name, c in choose(subject.slots, recipe)[0].items()}
    finding = {key: kwargs[key] for key in loading.FINDING_KEYWORDS if key in kwargs}
    name = os.fspath(source)
    if file := kwargs["gguf_file"]:
        name = os.path.join(name, file) if os.path.isdir(name) else f"{name}:{file}"  # noqa: PTH112, PTH118
    done = calibrated(subject, inputs.batches(subject.model, writer, name, finding), choices)
    return {name: q for slot, q in done.items() for name in slot.names}


def _device_in(device_map: Any) -> torch.device:
    """The one device that a map names, or else the CPU."""
    if isinstance(device_map, dict) and len(set(device_map.values())) == 1:
        device_map = next(iter(device_map.values()))
    spreads = device_map in ("auto", "balanced", "balanced_low_0", "sequential", "disk")
    is_one = isinstance(device_map, str | int | torch.device) and not spreads
    return torch.device(device_map if is_one else "cpu")
