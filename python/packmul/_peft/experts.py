"""LoRA on packed experts, which are named in `target_parameters`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from peft.tuners.lora import layer as lora
from peft.tuners.lora.model import LoraModel
from torch import Tensor

from packmul._grouped import counted_gmm
from packmul._torch.experts import Adapter, Experts
from packmul._torch.layers import Linear


class ParamWrapper(lora.ParamWrapper):
    """PEFT knows this kind of layer by its class's name.

    Adapters have PEFT's shapes, so they also load on the float model. Instead of being added to
    the weight at each step, they run beside it as two thin grouped products.
    """

    @contextlib.contextmanager
    def _activate_lora(self, active_adapters: list[str]) -> Iterator[None]:
        experts = self.get_base_layer()
        if not isinstance(experts, Experts):  # the model has since been dequantized
            with super()._activate_lora(active_adapters):
                yield
            return
        own: list[Adapter] = [
            functools.partial(self._low_rank, n) for n in active_adapters if n in self.lora_A
        ]
        others = experts.adapters
        experts.adapters = {**others, self.parameter_name: own}
        try:
            yield
        finally:
            experts.adapters = dict(others)

    def _low_rank(self, adapter: str, rows: Tensor, sizes: Tensor) -> Tensor:
        down = self.lora_A[adapter].weight.unflatten(0, (self.num_experts, -1))
        up = self.lora_B[adapter].weight.unflatten(1, (-1, self.num_experts)).permute(2, 1, 0)
        thin = counted_gmm(rows, down, sizes, transpose_rhs=True, out_dtype=down.dtype)
        change: Tensor = counted_gmm(thin * self.scaling[adapter], up, sizes)
        return change


_create = LoraModel._create_and_replace


@functools.wraps(_create)
def _create_for_experts(
    self: Any, config: Any, name: str, target: Any, *args: Any, **kwargs: Any
) -> Any:
    """PEFT takes custom layers from a config, but a saved adapter's config does not keep them."""
    base = target.get_base_layer() if hasattr(target, "base_layer") else target
    if kwargs.get("parameter_name") and isinstance(base, Linear) and base._was_conv1d():
        raise ValueError("name a packed Conv1D in target_modules, not in target_parameters")
    if not isinstance(base, Experts):
        return _create(self, config, name, target, *args, **kwargs)
    if not kwargs.get("parameter_name"):
        raise ValueError("name packed experts in target_parameters, not in target_modules")
    theirs = config._custom_modules
    config._custom_modules = {Experts: ParamWrapper} | (theirs or {})
    try:
        return _create(self, config, name, target, *args, **kwargs)
    finally:
        config._custom_modules = theirs


LoraModel._create_and_replace = _create_for_experts
