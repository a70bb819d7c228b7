"""One call of a model."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from packmul._calibration.streaming import Subject


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    weight: float = 1  # of each of its rows, against other batches'
    # What multiplies that for each row, at some layers, by their weight's name.
    emphasis: Mapping[str, Tensor] = field(default_factory=dict)

    def named_for(self, model: Any) -> "Batch":
        """With keywords for all its arguments but the first, so that a mask is known as one."""
        parameters = list(inspect.signature(model.forward).parameters.values())
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][: len(self.args)]
        if names != [p.name for p in parameters[: len(names)]] or len(names) < len(self.args):
            return self
        keywords = dict(zip(names[1:], self.args[1:], strict=True))
        return replace(self, args=self.args[:1], kwargs={**keywords, **self.kwargs})

    @property
    def size(self) -> int:
        leaves = tree_leaves((self.args, self.kwargs))
        return sum(leaf.numel() for leaf in leaves if isinstance(leaf, Tensor))

    def run(self, subject: Subject) -> None:
        """Its tensors are copies, since a model may write to them."""
        model = subject.model
        device = subject.device_of(next(model.parameters()))
        args, kwargs = tree_map_only(
            Tensor, lambda t: subject.placed(t).to(device, copy=True), (self.args, self.kwargs)
        )
        if _takes_use_cache(model):
            kwargs = {**kwargs, "use_cache": False}
        try:
            model(*args, **kwargs)
        except (MemoryError, torch.OutOfMemoryError, OSError):
            raise
        except Exception as error:
            name = type(model).__name__
            raise ValueError(f"{name} can't run the calibration's inputs: {error}") from error

    def weights_of(self, inputs: Tensor) -> Tensor:
        """For each row of a layer's `inputs`, [..., in]. Padding has none."""
        weights = inputs.new_full((inputs.shape[:-1].numel(),), self.weight, dtype=torch.float32)
        for name in ("attention_mask", "decoder_attention_mask"):
            mask = self.kwargs.get(name)
            if isinstance(mask, Tensor) and inputs.shape[:-1] in (mask.shape, (mask.numel(),)):
                weights *= mask.ne(0).flatten().to(weights)
        return weights


def emphasized(batches: Sequence[Batch], emphasis: Mapping[str, Tensor]) -> list[Batch]:
    """Each of `emphasis` is for the tokens of all the `batches`, in order."""
    parts = {name: own.split([batch.size for batch in batches]) for name, own in emphasis.items()}
    return [
        replace(batch, emphasis={name: own[i] for name, own in parts.items()})
        for i, batch in enumerate(batches)
    ]


def _takes_use_cache(model: Any) -> bool:
    """A cache would keep every layer's keys and values, for every batch."""
    parameters = inspect.signature(model.forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    text = getattr(getattr(model, "config", None), "get_text_config", None)
    return "use_cache" in parameters or bool(takes_any and text and hasattr(text(), "use_cache"))
