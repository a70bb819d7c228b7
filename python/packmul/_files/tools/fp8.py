"""Fine-grained FP8, as in DeepSeek's and Qwen's checkpoints."""

from collections.abc import Iterator
from typing import Any

from packmul._files.architecture import module_of
from packmul._files.reader import (
    Contents,
    Entry,
    Reader,
    Settings,
    Slicing,
    without_activation_scales,
)
from packmul._files.stores import Store, Tensors
from packmul._tensor import QuantizedTensor, from_tensors

_SCALES = "weight_scale_inv"


class Fp8Reader(Reader):
    method = layout = "fp8"
    title = "FP8"

    @classmethod
    def recognizes(cls, settings: Settings) -> bool:
        if not super().recognizes(settings):
            return False
        for key, usual in (("expert_dtype", "fp8"), ("fmt", "e4m3")):
            if (settings.get(key) or usual) != usual:
                raise ValueError(
                    f"the model is FP8 with {key} = {settings[key]!r}, which is not read"
                )
        return True

    def entries(self, store: Store) -> Iterator[Entry]:
        for name, stored in store.tensors.items():
            scales = [
                key for end in ("_scale_inv", "_scale") if (key := name + end) in store.tensors
            ]
            if scales and len(stored.shape) > 1:
                if stored.dtype.name != "float8_e4m3fn":
                    raise ValueError(f"{stored.path}: {name} has scales, but is {stored.dtype}")
                keys = {"weight": name, _SCALES: scales[0]}
                yield Entry(name, keys, {"turned": _is_turned(store, name)})

    def read(self, entry: Entry, tensors: Tensors, length: int | None) -> QuantizedTensor:
        block = self._block()
        if entry.options["turned"]:
            tensors = {name: t.mT if t.ndim == 3 else t for name, t in tensors.items()}
            block = block and block[::-1]
        rows, columns = block or (None, -1)
        dtype = self.architecture.dtype_name
        return from_tensors(self.layout, tensors, None, columns, None, dtype, group_rows=rows)

    def slicing(self, store: Store, entry: Entry) -> Slicing | None:
        count, rows, columns = store.tensors[entry.name].shape  # only a stack is cut
        shape = (count, columns, rows) if entry.options["turned"] else (count, rows, columns)
        return Slicing(shape, dict.fromkeys(entry.keys, 1))

    def restored(self, contents: Contents, has_model: bool) -> Contents:
        return without_activation_scales(contents)

    def _block(self) -> Any:
        block = self.settings.get("weight_block_size")
        is_pair = isinstance(block, list | tuple) and len(block) == 2
        if block is not None and not (is_pair and all(type(n) is int and n > 0 for n in block)):
            raise ValueError(f"config.json: weight_block_size must be two sizes, not {block!r}")
        return block


def _is_turned(store: Store, name: str) -> bool:
    """Whether a stack of experts is [experts, in, out], which only a block's two can show."""
    up, down = (store.tensors.get(f"{module_of(name)}.{n}_proj") for n in ("gate_up", "down"))
    if not (up and down and len(up.shape) == len(down.shape) == 3):
        return False
    return up.shape[1:] == (down.shape[2], 2 * down.shape[1])
