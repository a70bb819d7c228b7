"""Activations whose outputs are divided by a stored vector, as AWQ leaves some."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from packmul._files.architecture import DIVISORS, module_of
from packmul._files.weight import Weight


def add_divisors(model: Any, weights: Iterable[Weight]) -> None:
    """Gives the model a place for each that is stored."""
    for weight in weights:
        name = weight.name
        if not name.endswith(DIVISORS):
            continue
        try:
            activation = model.get_submodule(module_of(name))
        except AttributeError:
            raise ValueError(f"the model has no activation for {name}") from None
        activation.register_parameter(DIVISORS[1:], nn.Parameter(torch.ones(weight.shape)))
        activation.register_forward_hook(_divide)


def _divide(activation: Any, inputs: Any, output: Tensor) -> Tensor:
    divided: Tensor = output / activation.divisors.to(output.dtype)
    return divided
