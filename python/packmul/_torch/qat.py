"""The modules and hooks that fake-quantize a layer's weight and input."""

from typing import Any

import torch
from torch import Tensor, nn

from packmul._functions import fake_quantize


class FakeQuantize(nn.Module):
    """`fake_quantize` with fixed arguments."""

    def __init__(self, role: str, **options: Any) -> None:
        super().__init__()
        self.role, self.options = role, options
        self(torch.zeros((1,) * 5))  # bad options fail before the model is changed

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = fake_quantize(x, **self.options, role=self.role)
        return result

    def extra_repr(self) -> str:
        return ", ".join(
            f"{key}={value}" for key, value in self.options.items() if value is not None
        )


def quantize_input(layer: nn.Module, quantizer: FakeQuantize) -> None:
    layer.input_quantizer = quantizer
    layer.register_forward_pre_hook(_before_forward, with_kwargs=True)


def _before_forward(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args:
        return (layer.input_quantizer(args[0]), *args[1:]), kwargs
    name = "input" if "input" in kwargs else "x"
    return args, kwargs | {name: layer.input_quantizer(kwargs[name])}
