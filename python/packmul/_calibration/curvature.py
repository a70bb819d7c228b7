"""How a language model's predictions depend on its layers' outputs.

The logits are given random gradients whose second moments are the curvature of the KL divergence.
So the second moments of any layer's gradients are the curvature there. They are taken on a packed
copy.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from packmul._calibration.batches import Batch
from packmul._calibration.statistics import add_lower_moments
from packmul._files.progress import progress
from packmul._hf.slots import Slot, find_slots, owner_of
from packmul._quality.text import CALIBRATION_SEED
from packmul._recipe import LayerKind
from packmul._torch.experts import Experts

# Every layer's activations are kept for so many tokens.
_TOKENS = 256
# Each row of a weight keeps its curvature with so many others.
_LARGEST_BLOCK = 1024
# A few tokens' gradients would outweigh all the others'. These are multiples of the median.
_LONGEST_GRADIENT = 4
_EMPHASIS = 0.05, 30

# Is given a weight, its inputs, its outputs' gradients, and for experts their counts of rows.
_Observer = Callable[[Slot, Tensor, Tensor, Tensor | None], None]


class Curvature(NamedTuple):
    """A linear layer's, as the product of a factor for its outputs and one for its inputs."""

    blocks: list[Tensor]  # the lower triangles of the first factor's diagonal blocks
    emphasis: Tensor  # how much each token of all the batches counts in the second


def curvatures(model: Any, batches: Sequence[Batch]) -> dict[str, Curvature]:
    blocks: dict[str, list[Tensor]] = {}
    squares = defaultdict(list)

    def observe(slot: Slot, inputs: Tensor, gradients: Tensor, _: Tensor | None) -> None:
        if slot.role is not LayerKind.LINEAR or not len(gradients):
            return
        name, (outputs, width) = slot.names[0], slot.shape
        norms = gradients.norm(dim=1)
        squares[name].append(norms.square().cpu())
        gains = (_LONGEST_GRADIENT * norms.median() / norms).nan_to_num(0).clamp(max=1)
        size = math.ceil(outputs / math.ceil(outputs / min(width, _LARGEST_BLOCK)))
        parts = (gradients * gains[:, None]).split(size, 1)
        if name not in blocks:
            blocks[name] = [p.new_zeros(p.shape[1], p.shape[1]) for p in parts]
        for block, part in zip(blocks[name], parts, strict=True):
            add_lower_moments(block, part)

    _backpropagate(model, batches, observe, "Measuring curvature")
    places = [_pieces(torch.arange(len(row))) for batch in batches for row in batch.args[0]]
    lengths = [len(piece) for window in places for piece in window]
    # A window's first token is in each of its pieces.
    is_new = torch.cat([(p > 0) | (i == 0) for window in places for i, p in enumerate(window)])
    return {
        name: Curvature(own, _emphasis(squares[name], lengths, is_new))
        for name, own in blocks.items()
    }


def _emphasis(squares: list[Tensor], lengths: list[int], is_new: Tensor) -> Tensor:
    """Tokens count alike for a layer that does not see each of them once, as an expert doesn't."""
    if list(map(len, squares)) != lengths:
        return torch.ones(int(is_new.sum()))
    own = torch.cat(squares)[is_new]
    return (own / own.median()).nan_to_num(1).clamp(*_EMPHASIS)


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
    signs = None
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
            if signs is None:
                shape = _TOKENS + 1, logits.shape[1]
                signs = (torch.randint(2, shape, generator=random, dtype=torch.int8) * 2 - 1).to(
                    logits.device
                )
            logits.backward(_probe(logits.detach().float().softmax(-1), signs[: len(logits)]))
            bar.update(len(window))


def _probe(probabilities: Tensor, signs: Tensor) -> Tensor:
    """Its covariance is diag(p) - pp'. So is a sampled label's gradient's, but with more noise."""
    if probabilities.isnan().any():
        raise ValueError("the model's outputs hold NaN, so it can't be measured")
    probe = probabilities.sqrt().mul_(signs)
    return probe.addcmul_(probabilities, probe.sum(1, keepdim=True), value=-1)


def _pieces(window: Tensor) -> list[Tensor]:
    """Each starts with the window's first token, which may be the one that starts every text."""
    return [torch.cat([window[:1], piece]) for piece in window[1:].split(_TOKENS)]
