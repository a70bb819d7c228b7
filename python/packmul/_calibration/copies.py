"""The two forms that a checkpoint is calibrated in. Neither holds all of its float layers."""

import warnings
from typing import Any, Protocol

import torch

from packmul._calibration.streaming import Subject
from packmul._hf.handover import Handover, handing_over


class Loader(Protocol):
    """Calls `from_pretrained`. The `recipe` is for a checkpoint that is in float."""

    def __call__(self, recipe: dict[str, Any], **others: Any) -> Any: ...


def streamed(load: Loader, device: torch.device) -> Subject:
    """Its layers stay in their files."""
    absent: dict[str, Any] = {}
    with handing_over(Handover(absent)):
        model = load({"skip": ["*"], "dequantize": True})
    return Subject(model, absent, device)


def packed(load: Loader, device: torch.device) -> Any:
    """About the size of the result, for what needs the whole model at once."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "packmul keeps")  # of this copy, not of the result
        recipe = {"format": "affine4", "group_size": 32}
        return load(recipe, dtype="float32", grad_precision="fast").to(device)
