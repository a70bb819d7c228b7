"""Moving a checkpoint's packed weights into another tool's layout, file to file."""

from typing import Any

from numpy.typing import NDArray

from packmul._files import slabs
from packmul._files.destination import Destination
from packmul._files.rewrite import SMALL_KINDS, Report, Rewrite, Work
from packmul._files.slabs import Slab
from packmul._files.stores import Tensors
from packmul._files.weight import Weight
from packmul._functions import dequantize
from packmul._recipe import Choice


def convert(rewrite: Rewrite, out: Destination, fallback: Choice | None) -> Report:
    """`fallback` is for requantizing the weights that the target can't hold as they are."""
    settings = rewrite.checkpoint.settings or {}
    unwraps = rewrite.checkpoint.store.tool and rewrite.target.layout == "float"  # a float GGUF
    if not settings and not unwraps:
        raise ValueError(f"{rewrite.source} is not quantized; `packmul quantize` does that")
    if fallback:
        rewrite.check_holds(fallback)
    elif rewrite.target.layout != "float":
        rewrite.checkpoint.refuse_decoding()
    recorded = settings if rewrite.checkpoint.tool == "packmul" else {"format": None}
    with out.filling() as new:
        return rewrite.write(new, lambda weight: converted(rewrite, weight, fallback), recorded)


def converted(rewrite: Rewrite, weight: Weight, fallback: Choice | None) -> Work:
    if weight.decoded_from and fallback:
        return _rounded_again(rewrite, weight, fallback)
    if not weight.packed:
        return rewrite.copied(weight, None)
    shape = weight.sliced_shape()
    splits = shape and rewrite.planner.slices_alike(weight, shape)
    splits = splits and rewrite.target.takes_slabs(weight.name)
    splits = splits and (fallback is None or slabs.can_quantize(fallback, shape))
    pieces = slabs.cut(shape) if splits else [None]
    return pieces, lambda slab: _repacked(rewrite, weight, slab, fallback)


def _repacked(rewrite: Rewrite, weight: Weight, slab: Slab, fallback: Choice | None) -> Tensors:
    q = weight.load(slab)
    role = rewrite.architecture.role(weight.name, q.shape)
    reason = rewrite.target.refusal(weight.name, role)
    if reason is None:
        try:
            return rewrite.as_packed(weight, q, slab)
        except ValueError as error:
            reason = str(error)
        if fallback is None and role not in SMALL_KINDS:
            raise ValueError(
                f"{weight.name}: {reason}; --requantize rounds it again, in `packmul convert`"
            )
    values = dequantize(q)
    allowed = fallback and role not in SMALL_KINDS
    return _as_best_held(rewrite, weight, slab, values, fallback if allowed else None, reason)


def _rounded_again(rewrite: Rewrite, weight: Weight, fallback: Choice) -> Work:
    splits = rewrite.target.takes_slabs(weight.name) and slabs.can_quantize(fallback, weight.shape)
    splits = splits and rewrite.planner.slices_alike(weight, weight.shape)
    reason = f"packmul can't hold the type {weight.decoded_from}"

    def make(slab: Slab) -> Tensors:
        values = rewrite.planner.oriented(weight, weight.load(slab))
        return _as_best_held(rewrite, weight, slab, values, fallback, reason)

    return slabs.cut(weight.shape) if splits else [None], make


def _as_best_held(
    rewrite: Rewrite,
    weight: Weight,
    slab: Slab,
    values: NDArray[Any],
    fallback: Choice | None,
    reason: str,
) -> Tensors:
    """`values` are [..., out, in], and `reason` is why they could not stay as they were."""
    role = rewrite.architecture.role(weight.name, values.shape)
    if fallback and not rewrite.target.refusal(weight.name, role):
        choice = rewrite.target.adjusted(weight.name, values.shape, fallback, False)
        try:
            if isinstance(choice, str):
                raise ValueError(choice)
            again = choice.apply(slabs.label(weight.name, slab), values)
            tensors = rewrite.as_packed(weight, again, slab)
            rewrite.report.requantized[weight.name] = reason
            return tensors
        except ValueError as error:
            reason = str(error)
    return rewrite.as_float(weight, rewrite.planner.oriented(weight, values), reason, slab)
