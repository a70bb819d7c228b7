"""The checkpoints of compressed-tensors, which LLM Compressor writes and vLLM reads."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from packmul import _core
from packmul._dtypes import named
from packmul._files import experts
from packmul._files.architecture import Architecture
from packmul._files.by_layer import ByLayerTarget
from packmul._files.patterns import matches_start
from packmul._files.reader import (
    Contents,
    Entry,
    Reader,
    Settings,
    present,
    stems,
    without_activation_scales,
)
from packmul._files.stores import Store, Tensors
from packmul._recipe import LayerKind
from packmul._shapes import parse_spec
from packmul._tensor import QuantizedTensor

_PARTS = (
    *("weight", "weight_packed", "weight_scale", "weight_zero_point", "weight_shape"),
    *("weight_g_idx", "weight_global_scale"),
)
_FOUR_BIT_FLOATS = {"nvfp4-pack-quantized": "nvfp4", "mxfp4-pack-quantized": "mxfp4"}
_BYTES = ("int-quantized", "float-quantized", "naive-quantized")


class CompressedTensorsReader(Reader):
    method = layout = title = "compressed-tensors"

    @classmethod
    def recognizes(cls, settings: Settings) -> bool:
        if not super().recognizes(settings):
            return False
        transforms = settings.get("transform_config")
        if transforms and (not isinstance(transforms, dict) or any(transforms.values())):
            raise ValueError("the model has rotations, in transform_config, which are not read")
        for key in ("sparsity_config", "moe_sparsity_config"):
            sparsity = settings.get(key)
            if sparsity and (not isinstance(sparsity, dict) or sparsity.get("format") != "dense"):
                raise ValueError(f"the model is stored sparse, by {key}, which is not read")
        return True

    def entries(self, store: Store) -> Iterator[Entry]:
        try:
            groups = _by_target(self.settings["config_groups"])
            for module in stems(store, ".weight_scale", ".weight_packed"):
                keys = present(store, {part: f"{module}.{part}" for part in _PARTS})
                options = self._options(module, self._group_of(module, groups))
                yield Entry(f"{module}.weight", keys, options, ordered="weight_g_idx" in keys)
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"config.json: config_groups is not valid: {error!r}") from None

    def restored(self, contents: Contents, has_model: bool) -> Contents:
        for weight in contents.weights:
            if weight.name.endswith((".compressed", ".bitmask", ".weight_meta")):
                raise ValueError(f"{weight.name} is part of a sparse weight, which is not read")
        return without_activation_scales(contents)

    def _group_of(self, module: str, groups: Mapping[str, Settings]) -> Settings:
        """A layer that has scales is quantized, so `ignore` has nothing to add."""
        is_table = self.architecture.role(f"{module}.weight", (0, 0)) is LayerKind.EMBEDDING
        patterns = (t for t in sorted(groups) if t[:3] == "re:" and matches_start(t[3:], module))
        for target in (module, next(patterns, ""), "Embedding" if is_table else "Linear"):
            if target in groups:
                return groups[target]
        # Targets name a model's modules, which its files may call otherwise.
        first, *others = groups.values()
        if any(other != first for other in others):
            raise ValueError(f"config.json: no target of config_groups matches {module}")
        return first

    def _options(self, module: str, group: Settings) -> dict[str, Any]:
        packing, weights = str(group.get("format") or self.settings.get("format")), group["weights"]
        bits = self.whole_number("num_bits", 8, weights)
        is_integer = str(weights.get("type") or "int").lower() == "int"
        symmetric = weights.get("symmetric") is not False
        if packing in _FOUR_BIT_FLOATS:
            format = _FOUR_BIT_FLOATS[packing]
        elif packing not in ("pack-quantized", *_BYTES):
            raise ValueError(f"{module} is in compressed-tensors' {packing}, which is not read")
        elif is_integer and 2 <= bits <= 8:
            format = f"{'int' if symmetric else 'affine'}{bits}"
        elif bits == 8 and symmetric and packing in _BYTES:
            format = "fp8_e4m3"
        else:
            raise ValueError(
                f"{module} is {bits}-bit {weights.get('type')} in {packing}, which is not read"
            )
        return {"format": format} | self._grouping(module, weights)

    def _grouping(self, module: str, weights: Settings) -> dict[str, Any]:
        size = weights.get("group_size")
        strategy = weights.get("strategy") or ("group" if size and size > 0 else "channel")
        if strategy in ("group", "tensor_group"):
            return {"group_size": size}
        if strategy == "block":
            block = weights["block_structure"]
            rows, columns = map(int, block.split("x")) if isinstance(block, str) else block
            return {"group_size": columns, "group_rows": rows}
        if strategy not in ("tensor", "channel"):
            raise ValueError(f"{module} has scales by the strategy {strategy}, which is not read")
        return {"group_size": -1}


def _by_target(groups: Mapping[str, Settings]) -> dict[str, Settings]:
    return {
        target: {key: group.get(key) for key in ("format", "weights")}
        for group in groups.values()
        if group.get("weights")
        for target in group["targets"]
    }


class CompressedTensorsTarget(ByLayerTarget):
    layout = "compressed-tensors"

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self._groups: dict[str, list[str]] = defaultdict(list)  # the modules of each, by its JSON

    @staticmethod
    def defaults(format: str) -> dict[str, Any]:
        return {"zero_point": True} if format.startswith("affine") else {}

    def required(self, format: str) -> dict[str, Any]:
        """Its readers cast the scales to the model's type, so they are chosen in that."""
        has_floats = format.startswith(("int", "affine", "fp8"))
        dtype = {"scale_dtype": self.architecture.dtype_name} if has_floats else {}
        return self.defaults(format) | dtype

    def refusal(self, name: str, role: LayerKind | None) -> str | None:
        if role is LayerKind.LINEAR and self.architecture.is_transposed(name):
            return "the compressed-tensors layout does not pack Conv1D layers"
        return super().refusal(name, role)

    def export(self, q: QuantizedTensor) -> Tensors:
        tensors = super().export(q)
        if q.group_size < q.shape[-1] and q.shape[-1] % q.group_size and q.format != "fp8_e4m3":
            raise ValueError(f"rows of {q.shape[-1]} are not whole groups of {q.group_size}")
        for name, held in (("weight", "fp8_e4m3"), ("weight_scale", "nvfp4")):
            if q.format == held:
                tensors[name] = tensors[name].view(named("float8_e4m3fn"))
        return tensors

    def layer(self, module: str, q: QuantizedTensor) -> Tensors:
        tensors, group = self.export(q), _group_for(q)
        size, scales = q.group_size, tensors["weight_scale"]
        by_block = (
            np.array_equal(scales[::size].repeat(min(size, len(scales)), 0)[: len(scales)], scales)
            if q.format == "fp8_e4m3"
            else False
        )
        if by_block and group["weights"]["strategy"] == "group":
            group["weights"] |= {
                "strategy": "block",
                "block_structure": [size, size],
                "group_size": None,
            }
            tensors["weight_scale"] = scales[::size]
        self._groups[json.dumps(group)].append(module)
        return self._by_module(module, q, tensors)

    def config(self, recorded: Mapping[str, Any], float_linears: list[str]) -> dict[str, Any]:
        by_size = sorted(self._groups, key=lambda group: -len(self._groups[group]))
        groups = [
            json.loads(group) | {"targets": self._groups[group] if i else ["Linear"]}
            for i, group in enumerate(by_size)
        ]
        of_experts = [g for g in by_size if any(".experts." in name for name in self._groups[g])]
        if of_experts and (of_experts != by_size[:1] or not groups[0]["weights"]["symmetric"]):
            self.notes.append(
                "Transformers' own loader misreads experts that have zero points, or any scheme "
                "but the model's commonest"
            )
        packings = {group["format"] for group in groups}
        stored = [experts.stored_name(name, self.architecture) for name in float_linears]
        settings = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": packings.pop() if len(packings) == 1 else "mixed-precision",
            "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
            "ignore": list(dict.fromkeys(stored + float_linears)),
        }
        return {"quantization_config": settings}


def _group_for(q: QuantizedTensor) -> dict[str, Any]:
    spec = parse_spec(q._spec)
    is_integer = q.format.startswith(("int", "affine"))
    grouped = q.group_size < q.shape[1] or (
        q.group_size == q.shape[1] and q.format != "fp8_e4m3" and q.group_size <= 128
    )
    weights = {
        "num_bits": _core.find_format(q.format).bits,
        "type": "int" if is_integer else "float",
        "symmetric": not spec.zero_point,
        "strategy": "tensor_group" if q.format == "nvfp4" else "group" if grouped else "channel",
        "group_size": q.group_size if grouped else None,
        "dynamic": False,
    }
    if spec.ordered:
        weights["actorder"] = "group"
    packing = "pack-quantized" if is_integer else "float-quantized"
    if q.format in _FOUR_BIT_FLOATS.values():
        packing = f"{q.format}-pack-quantized"
        weights["scale_dtype"] = "torch.float8_e4m3fn" if q.format == "nvfp4" else "torch.uint8"
    return {"format": packing, "weights": weights, "input_activations": None}
