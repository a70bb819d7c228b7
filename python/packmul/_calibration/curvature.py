"""How a language model's predictions depend on its layers' outputs.

With tokens drawn from the model's own predictions as labels, the second moments of the loss's
gradients are the curvature of the KL divergence. They are taken on a packed copy.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from packmul._calibration.batches import Batch
from packmul._calibration.statistics import add_lower_moments
from packmul._files.progress import progress
from packmul._hf.slots import Slot, find_slots, owner_of
from packmul._quality.text import CALIBRATION_SEED, draw
from packmul._recipe import LayerKind
from packmul._torch.experts import Experts

# Every layer's activations are kept for so many tokens.
_TOKENS = 256
# Each row of a weight keeps its curvature with so many others.
_LARGEST_BLOCK = 1024

# Is given a weight, its inputs, its outputs' gradients, and for experts their counts of rows.
_Observer = Callable[[Slot, Tensor, Tensor, Tensor | None], None]


def curvature_blocks(model: Any, batches: Sequence[Batch]) -> dict[str, list[Tensor]]:
    """For each linear layer, the lower triangles of the diagonal blocks of its curvature."""
    found: dict[str, list[Tensor]] = {}

    def observe(slot: Slot, inputs: Tensor, gradients: Tensor, _: Tensor | None) -> None:
        if slot.role is LayerKind.LINEAR:
            outputs, width = slot.shape
            size = math.ceil(outputs / math.ceil(outputs / min(width, _LARGEST_BLOCK)))
            parts = gradients.split(size, 1)
            if slot.names[0] not in found:
                found[slot.names[0]] = [p.new_zeros(p.shape[1], p.shape[1]) for p in parts]
            for block, part in zip(found[slot.names[0]], parts, strict=True):
                add_lower_moments(block, part)

    _backpropagate(model, batches, observe, "Measuring curvature")
    return found


def sensitivities(
    model: Any, batches: Sequence[Batch]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """What noise of unit variance in each row of each weight costs: as it multiplies, and as it is
    looked up."""
    multiplied: dict[str, Tensor] = {}
    looked_up: dict[str, Tensor] = {}

    def observe(slot: Slot, inputs: Tensor, gradients: Tensor, sizes: Tensor | None) -> None:
        squares = gradients.square()
        found = multiplied if inputs.is_floating_point() else looked_up
        sums = found.setdefault(slot.names[0], squares.new_zeros(slot.shape[:-1]))
        if found is looked_up:
            sums.index_add_(0, inputs.flatten().long(), squares.sum(1))
            return
        energies = inputs.reshape(len(squares), -1).float().square().sum(1)
        if sizes is None:
            sums += energies @ squares
        else:
            sums.index_add_(0, torch.repeat_interleave(sizes), squares.mul_(energies[:, None]))

    _backpropagate(model, batches, observe, "Measuring sensitivity")
    return multiplied, looked_up


def _backpropagate(model: Any, batches: Sequence[Batch], observe: _Observer, title: str) -> None:
    def watched(slot: Slot, inputs: Tensor, output: Tensor, sizes: Tensor | None = None) -> Tensor:
        held = inputs.detach()
        if not output.requires_grad:
            output = output.detach().requires_grad_()
        output.register_hook(
            lambda gradient: observe(slot, held, gradient.flatten(0, -2).float(), sizes)
        )
        return output.clone()  # which the model may write to

    def after(slot: Slot, module: nn.Module, args: Any, output: Any) -> Any:
        if not (args and isinstance(args[0], Tensor) and isinstance(output, Tensor)):
            return output
        # Some tables work out their own indices.
        rows = args[0].shape if isinstance(module, nn.Embedding) else args[0].shape[:-1]
        is_own = isinstance(module, nn.Embedding) and type(module).__name__.endswith(
            "PositionalEmbedding"
        )
        return (
            watched(slot, args[0], output) if rows == output.shape[:-1] and not is_own else output
        )

    def beside(slot: Slot, rows: Tensor, sizes: Tensor) -> Tensor:
        return watched(slot, rows, rows.new_zeros(len(rows), slot.shape[1]), sizes)

    model.requires_grad_(False)
    windows = [w for batch in batches for row in batch.args[0] for w in _pieces(row)]
    random = torch.Generator().manual_seed(CALIBRATION_SEED)
    with contextlib.ExitStack() as stack:
        for name, slot in find_slots(model).items():
            module, attribute = owner_of(model, name)
            if isinstance(module, Experts) and slot.role is LayerKind.EXPERTS:
                stack.callback(setattr, module, "adapters", module.adapters)
                module.adapters = {**module.adapters, attribute: [functools.partial(beside, slot)]}
            elif slot.role not in (None, LayerKind.EXPERTS):
                stack.enter_context(module.register_forward_hook(functools.partial(after, slot)))
        bar = stack.enter_context(progress(sum(map(len, windows)), "token", title))
        for window in windows:
            with torch.enable_grad():
                logits = model(window[None].to(model.device), use_cache=False).logits[0]
            gradient = logits.detach().float().softmax(-1)
            labels = draw(gradient, random)
            logits.backward(gradient.scatter_add_(1, labels, -gradient.new_ones(labels.shape)))
            bar.update(len(window))


def _pieces(window: Tensor) -> list[Tensor]:
    """Each starts with the window's first token, which may be the one that starts every text."""
    return [torch.cat([window[:1], piece]) for piece in window[1:].split(_TOKENS)]
