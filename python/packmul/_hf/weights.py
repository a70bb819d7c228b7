"""Getting packed weights into a model during one call of Transformers' `from_pretrained`.

They come by two routes. Float weights are read by Transformers and quantized as they pass.
Weights that it could not read, or would read too much of, are hidden from it and read by us.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from packmul._arrays import as_tensor
from packmul._files import experts, slabs
from packmul._files.architecture import module_of
from packmul._files.checkpoint import Checkpoint
from packmul._files.folder import gguf_parts
from packmul._files.slabs import Slab
from packmul._files.sources import open_store
from packmul._files.weight import Weight
from packmul._hf.absence import Absence
from packmul._hf.config import PackmulConfig
from packmul._hf.divisors import add_divisors
from packmul._hf.handover import handover
from packmul._hf.naming import hiding, parameter_names
from packmul._hf.shares import expert_shares, is_spreading
from packmul._hf.slots import (
    Slot,
    choose,
    describe_obstacles,
    find_slots,
    install,
    owner_of,
    with_planned_types,
)
from packmul._recipe import Choice, LayerKind, is_router
from packmul._tensor import QuantizedTensor
from packmul._torch.parameter import PackedParameter


class WeightLoader:
    def __init__(
        self,
        model: Any,
        config: PackmulConfig,
        pre_quantized: bool,
        files: Sequence[str] | None,
        dtype: torch.dtype,
    ) -> None:
        self._model, self._config, self._pre_quantized = model, config, pre_quantized
        self._checkpoint = self._open([Path(file) for file in files or ()])
        if self._checkpoint:
            add_divisors(model, self._checkpoint.weights)
        slots = find_slots(model, model.all_tied_weights_keys)
        self._slots = with_planned_types(slots, model._get_dtype_plan(dtype))
        self._shares = expert_shares(model, self._slots, config.dequantize)
        self.choices: dict[str, Choice] = {}
        self._unpackable: dict[str, str] = {}
        if not pre_quantized:
            self.choices, self._unpackable = choose(self._slots, config._recipe())
        self._handover = handover()
        self._left_out: set[str] = set()
        self._quantized: dict[str, QuantizedTensor] = {}
        self._error: Exception | None = None

        self._absence = Absence(model)
        self._hidden: dict[str, Weight] = {}
        self._files: dict[str, Path] = {}

    def claim(self, conversions: list[Any]) -> list[Any]:
        """Takes Transformers' rules for renaming, and adds one that hides what we will read."""
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is None:
            return conversions
        return [hiding(self._hide(checkpoint, conversions)), *conversions]

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, Any]:
        """Transformers' hook on loaded tensors. It gets back stand-ins that take no memory."""
        for name in [name for name in tensors if name in self.choices]:
            tensor = tensors[name][0] if isinstance(tensors[name], list) else tensors[name]
            tensors[name] = tensor.new_zeros(()).expand(self._slots[name].float_shape)
            if self._error is None:
                try:
                    self._quantized[name] = self._quantize(name, tensor)
                except (ValueError, TypeError) as error:
                    self._error = error  # Transformers would bury it in a report
        return tensors

    def finish(self) -> None:
        if self._error is not None:
            raise self._error
        self._absence.end()
        for slot in dict.fromkeys(self._slots[name] for name in (*self._quantized, *self._hidden)):
            found = {
                name: self._take(name)
                for name in slot.names
                if name in self._quantized or name in self._hidden
            }
            first = next(iter(found.values()))
            # As in Transformers, a tie holds unless the files contradict it.
            apart = [name for name, weight in found.items() if not _same(weight, first)]
            for name in apart:
                self._model.all_tied_weights_keys.pop(name, None)
                self._place(slot.only([name]), found[name])
            self._place(slot.only([name for name in slot.names if name not in apart]), first)
        if self._unpackable and not self._config.dequantize:
            warnings.warn(describe_obstacles(self._unpackable), stacklevel=2)

    def _open(self, files: list[Path]) -> Checkpoint | None:
        config, model = self._config, self._model
        settings = (config._foreign or {"quant_method": "packmul"}) if self._pre_quantized else None
        parts = gguf_parts(files[0].parent) if files else []
        needed = settings or parts or is_spreading()
        if not files or any(file.suffix != ".safetensors" for file in files):
            if needed:
                raise ValueError("packmul reads packed weights and experts only from safetensors")
            return None
        fuses = not any(".experts.0." in name for name, _ in model.named_parameters())
        try:
            checkpoint = Checkpoint(
                model.config.to_dict(), open_store(parts or files), settings, fuses=fuses
            )
        except ValueError:
            if needed:
                raise
            return None  # Transformers knows more kinds of float checkpoint, and judges this one
        if not config.dequantize:
            checkpoint.refuse_decoding()
        checkpoint.warn_of_activation_scales()
        return checkpoint

    def _reads_itself(self, name: str, weight: Weight) -> bool:
        if weight.packed or name in self._shares:
            return True
        if self._pre_quantized or not weight.rearranged:
            return weight.rearranged
        # Transformers would fuse all of a layer's experts in float.
        return name in self.choices and self._fuses_alike(name, weight)

    def _fuses_alike(self, name: str, weight: Weight) -> bool:
        """Whether experts that we have put together are as their module has them."""
        module, slot = owner_of(self._model, name)[0], self._slots[name]
        plain = not slot.transposed and getattr(module, "is_concatenated", True)
        return plain and weight.shape == slot.shape

    def _hide(self, checkpoint: Checkpoint, conversions: list[Any]) -> set[str]:
        """Takes the weights that we will read out of the model, and gives their stored keys."""
        model = self._model
        rename = parameter_names(model, self._slots, conversions)
        stored = {rename(weight.name): weight for weight in checkpoint.weights}
        self._files = {name: checkpoint.where(weight) for name, weight in stored.items()}
        spare = {*checkpoint.left_out, *self._spare_keys(stored)}
        stored = {name: weight for name, weight in stored.items() if name in self._slots}
        only_ours = checkpoint.store.tool is not None
        if self._handover.absent is not None:
            self._left_out = self._plain_layers(checkpoint, stored)
        self._hidden = {
            name: weight
            for name, weight in stored.items()
            if only_ours or name in self._left_out or self._reads_itself(name, weight)
        }
        for name, weight in stored.items():
            slot = self._slots[name]
            if self._is_ours(name):
                self._hidden[name] = weight  # which may be the float half of a tie
            elif self._config._checks_sizes and math.prod(weight.shape) != math.prod(slot.shape):
                # Transformers may rearrange it, but would first make room for the config's size.
                self._refuse_shape(slot, weight.shape, slot.float_shape)
        keys = {key for weight in self._hidden.values() for key in weight.keys} | spare
        if not self._config._checks_sizes:
            self._drop_misfits()
        if missing := self._shares.keys() - self._hidden.keys():
            raise ValueError(f"expert_parallel: {min(missing)} is not in the checkpoint")
        self._absence.begin(filter(self._is_ours, self._slots))
        return keys

    def _plain_layers(self, checkpoint: Checkpoint, stored: dict[str, Weight]) -> set[str]:
        """The float layers that are in the files just as their modules have them."""
        misfits = experts.misfits(checkpoint.weights, checkpoint.architecture)

        def is_plain(name: str) -> bool:
            weight, slot = stored[name], self._slots[name]
            if weight.packed or slot.role is None or weight.shape != slot.float_shape:
                return False
            if weight.rearranged and slot.role is LayerKind.EXPERTS:
                return self._fuses_alike(name, weight)
            return not (
                weight.name in misfits or checkpoint.architecture.is_rearranged(weight.name)
            )

        plain = set(filter(is_plain, stored))
        # Whether a tie that is stored twice holds depends on its values.
        return {n for n in plain if sum(alias in stored for alias in self._slots[n].names) == 1}

    def _spare_keys(self, stored: dict[str, Weight]) -> Iterator[str]:
        """A tensor beside a packed weight may change its meaning, unless it is a bias of zeros."""
        packed = {
            module_of(n) for n, weight in stored.items() if weight.packed and n in self._slots
        }
        buffers = {name for name, _ in self._model.named_buffers(remove_duplicate=False)}
        for name, weight in stored.items():
            if module_of(name) in packed and name not in self._slots and name not in buffers:
                if not name.endswith(".bias") or weight.packed or weight.load().any():
                    raise ValueError(
                        f"{self._files[name]} has {name}, for which the model has no place"
                    )
                yield from weight.keys

    def _drop_misfits(self) -> None:
        """Under `ignore_mismatched_sizes`, Transformers then makes them anew, as missing ones."""
        for name, weight in list(self._hidden.items()):
            if (
                weight.packed
                and (weight.sliced_shape() or weight.load().shape) != self._slots[name].shape
            ):
                del self._hidden[name]

    def _is_ours(self, name: str) -> bool:
        return name in self._slots and any(
            alias in self._hidden for alias in self._slots[name].names
        )

    def _take(self, name: str) -> QuantizedTensor | torch.Tensor:
        if name in self._quantized:
            return self._quantized[name]
        share = self._shares.get(name.removesuffix("_bias"))
        weight, slot = self._hidden[name], self._slots[name]

        def floats(slab: Slab) -> torch.Tensor:
            values: torch.Tensor = as_tensor(weight.load(slab)).to(slot.dtype)
            return values

        if name in self._left_out and self._handover.absent is not None:
            self._handover.absent[name] = weight.load
            return torch.empty(weight.shape, dtype=slot.dtype, device="meta")
        if name in self._handover.rounded:
            return self._handover.rounded[name]
        if weight.packed:
            pieces = [share.own] if share else slabs.cut(weight.sliced_shape())
            loaded = map(weight.load, pieces)
            return next(loaded) if share else slabs.concatenate(loaded, pieces)
        if name not in self.choices:
            return floats(share.own if share else None)
        if share or slot.transposed:
            return self._quantize(name, floats(share.own if share else None))
        choice, pieces = slabs.prepared(self.choices[name], weight.shape, floats)
        quantized = (choice.apply(slabs.label(name, slab), floats(slab)) for slab in pieces)
        return slabs.concatenate(quantized, pieces)

    def _quantize(self, name: str, values: torch.Tensor) -> QuantizedTensor:
        if name in self._handover.rounded:
            return self._handover.rounded[name]
        return self.choices[name].apply(name, values.mT if self._slots[name].transposed else values)

    def _refuse_shape(self, slot: Slot, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
        name = next((name for name in slot.names if name in self._files), slot.names[0])
        where = f"{self._files[name]}: " if name in self._files else ""
        raise ValueError(f"{where}{name} has shape {shape}, but the config makes it {expected}")

    def _place(self, slot: Slot, weight: QuantizedTensor | torch.Tensor) -> None:
        share = self._shares.get(slot.names[0].removesuffix("_bias"))
        expected = slot.shape if isinstance(weight, QuantizedTensor) else slot.float_shape
        if share:
            expected = (share.own.stop - share.own.start, *expected[1:])
        if tuple(weight.shape) != expected:
            self._refuse_shape(slot, tuple(weight.shape), expected)

        if isinstance(weight, QuantizedTensor) and (slot.role is None or self._config.dequantize):
            weight = PackedParameter(
                weight, dtype=slot.dtype, transposed=slot.transposed
            ).dequantize()
            # A router that another tool has packed runs on the values that tool would see.
            if slot.role is None and not is_router(slot.modules):
                self._unpackable[slot.names[0]] = slot.obstacle
        install(
            self._model, slot, weight, self._config.precision, self._config.grad_precision, share
        )


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor) and a is not b:
        return a._spec == b._spec and torch.equal(as_tensor(a._storage), as_tensor(b._storage))
    return a is b
