"""A PEFT LoRA's files, as the decoder takes them."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul._arrays import to_core
from packmul._files import folder, hub
from packmul._files.patterns import matches_start
from packmul._files.stores.safetensors import SafetensorsStore

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

# Settings that are read here, that the tensors show, or that matter only in training. Any other
# that is set may change what the adapter computes.
_KNOWN = {
    *("peft_type", "r", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"),
    *("target_modules", "target_parameters", "exclude_modules", "modules_to_save", "bias"),
    *("rank_pattern", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("lora_dropout", "eva_config", "velora_config", "megatron_core", "qalora_group_size"),
    *("base_model_name_or_path", "revision", "task_type", "inference_mode", "auto_mapping"),
    *("peft_version", "runtime_config", "ensure_weight_tying"),
}
# The others rewrite the base model's weights as the adapter loads.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_REMEDY = "merge it into the model with PEFT first"


def locate(source: str | os.PathLike[str]) -> Path:
    """`source` is a folder, or a name on the Hub."""
    path = Path(source).expanduser()
    if path.is_file():
        raise ValueError(f"{source} is a file; give the folder that holds {CONFIG}")
    wanted = [CONFIG, WEIGHTS, "tokenizer*.json", "special_tokens_map.json", "chat_template.*"]
    return path if path.is_dir() else hub.download_files(os.fspath(source), wanted)


class Adapter:
    """Its tensors are taken one by one, so that `check_all_taken` can name any with no place."""

    def __init__(self, path: Path, rename: Callable[[str], str]) -> None:
        self.path = path
        self._config = folder.read_json(path / CONFIG)
        self._check_config()
        if not (path / WEIGHTS).is_file():
            raise FileNotFoundError(f"{path} has no {WEIGHTS}; pickled weights are not read")
        self._store = SafetensorsStore([path / WEIGHTS])
        self._left = {
            rename(name.removeprefix("base_model.model.")): name for name in self._store.tensors
        }
        # Beside an embedding that was trained whole, PEFT may save it again, and its original.
        for name in list(self._left):
            plain = re.sub(r"\.(modules_to_save|original_module)\.", ".", name)
            if plain != name and plain in self._left:
                del self._left[name]
        if not self._left:
            raise ValueError(f"{path / WEIGHTS} has no tensors")

    def replacement(self, name: str) -> NDArray[Any] | None:
        """A weight that was trained whole, as under `modules_to_save`."""
        return self._take(name)

    def base_copy(self, name: str) -> NDArray[Any] | None:
        """A weight of a layer that has an adapter, such as an embedding with new tokens."""
        module, _, kind = name.rpartition(".")
        return self._take(f"{module}.base_layer.{kind}")

    def low_rank(self, module: str, shape: tuple[int, ...]) -> dict[str, Any] | None:
        """For a weight of `[outputs, inputs]`, or a stack of them, or an embedding's transpose."""
        # Those of two stacks of experts are nested, and only their shapes tell them apart.
        owner = module.rpartition(".")[0] if len(shape) == 3 else module
        for prefix in (owner, f"{owner}.base_layer"):
            for pattern in ("{}.lora_{}.weight", "{}.lora_embedding_{}"):
                names = [pattern.format(prefix, half) for half in "AB"]
                if self._fits(names, shape):
                    return self._pair(module, names, shape)
        return None

    def check_all_taken(self) -> None:
        if self._left:
            name = min(self._left.values())
            raise ValueError(
                f"{self.path} has {name}, of shape {self._store.tensors[name].shape}, for which "
                "the model has no place; was it trained on another?"
            )

    def _fits(self, names: list[str], shape: tuple[int, ...]) -> bool:
        if not all(name in self._left for name in names):
            return False
        down, up = (self._store.tensors[self._left[name]].shape for name in names)
        ranks = down[0] if down else 0
        whole = ranks > 0 and ranks % math.prod(shape[:-2]) == 0
        return whole and (down, up) == ((ranks, shape[-1]), (shape[-2], ranks))

    def _pair(self, module: str, names: list[str], shape: tuple[int, ...]) -> dict[str, Any]:
        down, up = (self._read(self._left.pop(name)) for name in names)
        if len(shape) == 3:
            down = down.reshape(shape[0], -1, shape[2])
            up = np.ascontiguousarray(up.reshape(shape[1], -1, shape[0]).transpose(2, 0, 1))
        rank = up.shape[-1]
        scale = self._alpha(module) / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        return {"down": to_core(down, names[0]), "up": to_core(up, names[1]), "scale": scale}

    def _alpha(self, module: str) -> float:
        parameters = self._config.get("target_parameters")
        for each in parameters if isinstance(parameters, list) else ():
            if f".{module}.weight".endswith(f".{each}"):  # then patterns are for the parameter
                module += ".weight"
        patterns = self._config.get("alpha_pattern") or {}
        if not isinstance(patterns, dict):
            raise ValueError(f"{self.path / CONFIG}: alpha_pattern must be an object")
        try:
            own = (a for key, a in patterns.items() if matches_start(rf"(.*\.)?({key})$", module))
            alpha = next(own, self._config.get("lora_alpha", 8))
        except ValueError as error:
            cause = str(error).partition(": ")[2]
            raise ValueError(f"{self.path / CONFIG}: in alpha_pattern, {cause}") from None
        if type(alpha) not in (int, float) or not abs(alpha) < 1e38:
            raise ValueError(f"{self.path / CONFIG}: an alpha must be a number, not {alpha!r}")
        return float(alpha)

    def _take(self, name: str) -> NDArray[Any] | None:
        return self._read(self._left.pop(name)) if name in self._left else None

    def _read(self, name: str) -> NDArray[Any]:
        # A copy, since a view of the file would change or vanish with it.
        tensor = np.array(self._store.read(name))
        if not np.isfinite(tensor).all():
            raise ValueError(f"{self.path / WEIGHTS}: {name} is not finite")
        return tensor

    def _check_config(self) -> None:
        config, where = self._config, self.path / CONFIG
        if (kind := config.get("peft_type")) != "LORA":
            raise ValueError(f"{where}: only LORA is applied, not peft_type {kind!r}; {_REMEDY}")
        for name, value in config.items():
            rewrites = name == "init_lora_weights" and value not in _PLAIN_STARTS
            if rewrites or (value and name not in _KNOWN):
                raise ValueError(f"{where}: {name} = {value!r} is not implemented; {_REMEDY}")
