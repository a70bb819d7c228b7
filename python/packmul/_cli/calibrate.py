"""What `packmul quantize` runs the model for: `--calibrate` and `--bits`."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import packmul
from packmul._arrays import as_tensor
from packmul._calibration import copies, texts
from packmul._calibration.batches import Batch, emphasized
from packmul._calibration.costs import measure_costs
from packmul._calibration.curvature import curvatures, sensitivities
from packmul._calibration.rounding import round_layers
from packmul._calibration.streaming import Subject
from packmul._cli.running import prepare
from packmul._files.budget import Costs, Options
from packmul._files.folder import CONFIG, gguf_parts, read_json, weight_files
from packmul._files.journal import Journal
from packmul._files.planning import Layer
from packmul._files.quantizing import Rounded
from packmul._files.text.corpus import Corpus
from packmul._files.tools import quantization_of
from packmul._fronts.torch.devices import check_present
from packmul._hf.loading import from_pretrained
from packmul._hf.naming import parameter_names
from packmul._hf.slots import Slot
from packmul._quality.models import building, check_causal
from packmul._quality.text import Windows

_SURVEYED_TOKENS = 4096  # ranking layers takes less text than rounding them


@dataclass
class Settings:
    text: Corpus | None
    tokens: int | None
    calibrating: bool
    effort: str
    device: str
    threads: int | None

    def __post_init__(self) -> None:
        check_present(self.device, "--device")


class Measurer:
    def __init__(self, source: Path, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self._device = torch.device(settings.device)
        self._batches: list[Batch] = []
        self._description = ""

    def costs(self, options: Options, journal: Journal) -> Costs:
        batches = self._prepared(journal)
        batches = batches[: max(2, _SURVEYED_TOKENS // batches[0].size)]
        calibrating = self._settings.calibrating
        journal.depends_on(
            [[(e.name, e.choice) for e in own] for own in options.values()], calibrating
        )

        def measure() -> dict[str, Any]:
            found = sensitivities(self._copy, batches)
            subject = self._subject()
            located = _located(subject, (own[0] for own in options.values()))
            names = {slot: layer.name for slot, layer in located}
            return measure_costs(subject, batches, options, names, found, calibrating)

        costs = journal.remember("costs", measure)
        vars(self).pop("_copy", None)
        return costs

    def round(self, layers: Sequence[Layer], journal: Journal) -> Rounded:
        batches, effort = self._prepared(journal), self._settings.effort
        journal.depends_on([(layer.name, layer.choice) for layer in layers], effort)
        if effort == "high":
            found = journal.remember("emphasis", lambda: self._measure_curvature(batches, journal))
            batches = emphasized(batches, {name: as_tensor(own) for name, own in found.items()})

        def blocks_of(name: str) -> list[Tensor]:
            own = journal.find(f"curvature {name}") or {}
            return [as_tensor(own[key]).to(self._device) for key in sorted(own, key=int)]

        subject = self._subject()
        located = list(_located(subject, layers))
        by_slot = dict(located)
        rounded = round_layers(subject, batches, by_slot, journal, blocks_of)
        for name in {layer.name for layer in layers} - {layer.name for _, layer in located}:
            rounded.uncalibrated[name] = "not a layer that the model runs as stored"
        for slot, layer in located:  # files may hold a tie twice
            tied = by_slot[slot]
            if layer.choice != tied.choice:
                rounded.uncalibrated[layer.name] = f"tied to {tied.name}, but in another format"
            elif tied.name in rounded.weights:
                rounded.weights[layer.name] = rounded.weights[tied.name]
        print(f"Calibrated on {self._description}")
        if journal.layers_found:
            print(f"Took {journal.layers_found} of {len(by_slot)} layers from an earlier run")
        return rounded

    def _measure_curvature(self, batches: list[Batch], journal: Journal) -> dict[str, Any]:
        """Each layer's blocks wait in the journal for its turn."""
        found = curvatures(self._copy, batches)
        for name, (blocks, _) in found.items():
            arrays = {str(i): block.cpu().numpy() for i, block in enumerate(blocks)}
            journal.add(f"curvature {name}", arrays)
        return {name: own.emphasis.numpy() for name, own in found.items()}

    def _prepared(self, journal: Journal) -> list[Batch]:
        if self._batches:
            return self._batches
        settings = self._settings
        prepare(settings.threads)
        maker = Windows(self._source)
        usual = texts.usual_tokens(settings.text) if settings.calibrating else _SURVEYED_TOKENS
        tokens = settings.tokens or usual
        text = maker.spread(settings.text, tokens) if settings.text else None
        files = gguf_parts(self._source) or weight_files(self._source)
        journal.depends_on(
            packmul.__version__,
            read_json(self._source / CONFIG),
            [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files],
            None if text is None else text.tolist(),
            tokens,
        )

        def sample() -> dict[str, Any]:
            return {"ids": texts.sampled(maker, self._copy, tokens).numpy()}

        samples = as_tensor(journal.remember("samples", sample)["ids"])
        self._description = f"{samples.numel():,} tokens of sampled text"
        if text is not None:
            self._description = f"{text.numel():,} tokens of the text, and {self._description}"
        self._batches = texts.mixed(text, samples)
        return self._batches

    @functools.cached_property
    def _copy(self) -> Any:
        return copies.packed(self._load, self._device)

    def _subject(self) -> Subject:
        vars(self).pop("_copy", None)
        return copies.streamed(self._load, self._device)

    def _load(self, recipe: dict[str, Any], **others: Any) -> Any:
        source = self._source
        with building(source) as plain:
            is_float = not quantization_of(read_json(source / CONFIG))
            model, info = from_pretrained(
                plain,
                output_loading_info=True,
                **(recipe if is_float else {}),
                **others,
            )
        if missing := sorted(info["missing_keys"]):
            raise ValueError(f"{source} lacks {len(missing)} weights, such as {missing[0]}")
        return check_causal(model, source)


def _located(subject: Subject, layers: Iterable[Layer]) -> Iterator[tuple[Slot, Layer]]:
    """The layers whose values the model has. Transformers rearranges some as it loads them."""
    rename = parameter_names(subject.model, subject.slots)
    for layer in layers:
        slot = subject.slots.get(rename(layer.name))
        if slot is None or slot.role is None or slot.shape != layer.shape:
            continue
        if not any(name in subject.absent for name in slot.names):
            held = subject.stored(slot)
            stored = as_tensor(layer.load()).to(held.dtype)
            if not (held.eq(stored) | stored.isnan()).all():
                continue
        yield slot, layer
