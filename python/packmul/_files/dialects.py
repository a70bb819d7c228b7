"""How each tool's checkpoints name their packed tensors and say what format they are."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from packmul import _core
from packmul._files.store import Store

# The formats of MLX's modes other than "affine".
MLX_MODES = {"mxfp4": "mxfp4", "mxfp8": "mxfp8_e4m3", "nvfp4": "nvfp4"}

_NAMES = {"gptq": "GPTQ", "awq": "AWQ"}
_READABLE = "packmul reads its own, MLX, Metal, bitsandbytes 4-bit and gpt-oss MXFP4 checkpoints"


@dataclass(frozen=True)
class Entry:
    """One packed weight: the arguments of `from_tensors`, with stored names for the tensors."""

    name: str
    layout: str
    keys: Mapping[str, str]
    options: Mapping[str, Any] = field(default_factory=dict)


def quantization_of(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """A config's quantization settings, with `quant_method` set to a dialect that we read."""
    text_config = config.get("text_config") or {}
    settings = config.get("quantization") or config.get("quantization_config")
    settings = settings or text_config.get("quantization_config")
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise ValueError(
            f"config.json: the quantization settings must be an object, not {settings!r}"
        )
    method = str(settings.get("quant_method", "mlx" if "bits" in settings else "unnamed")).lower()
    if settings.get("load_in_8bit"):
        method = "LLM.int8"
    elif settings.get("load_in_4bit"):
        method = "bitsandbytes"
    if method not in _FINDERS:
        raise ValueError(f"the model is quantized with {_NAMES.get(method, method)}; {_READABLE}")
    if method == "packmul":
        check_version(settings.get("format_version"))
    return settings | {"quant_method": method}


def check_version(version: object) -> None:
    if not isinstance(version, int) or not 1 <= version <= _core.LAYOUT_VERSION:
        raise ValueError(
            f"config.json has format_version {version!r}, but this packmul reads versions 1 to "
            f"{_core.LAYOUT_VERSION}; a newer one may read it"
        )


def find_entries(store: Store, settings: Mapping[str, Any] | None) -> list[Entry]:
    return list(_FINDERS[settings["quant_method"]](store, settings)) if settings else []


def _stems(store: Store, *suffixes: str) -> list[str]:
    """What comes before any of the suffixes in the tensors' names."""
    stems = (n.removesuffix(s) for n in store.tensors for s in suffixes if n.endswith(s))
    return list(dict.fromkeys(stems))


def _present(store: Store, keys: Mapping[str, str]) -> dict[str, str]:
    """The layout itself says which tensor is missing."""
    return {local: stored for local, stored in keys.items() if stored in store.tensors}


def _self_describing(store: Store, layout: str, *markers: str) -> Iterator[Entry]:
    own: dict[str, dict[str, str]] = {name: {} for name in _stems(store, *markers)}
    for key in store.tensors:
        parts = key.split(".")
        # The longest ending is bitsandbytes', of two parts.
        for name in (".".join(parts[: len(parts) - dropped]) for dropped in range(3)):
            if name in own:
                own[name]["weight" + key.removeprefix(name)] = key
    return (Entry(name, layout, keys) for name, keys in own.items())


def _whole(settings: Mapping[str, Any], key: str, default: int) -> int:
    value = settings.get(key) or default
    if not isinstance(value, int) or not 0 < value < 2**31:
        raise ValueError(f"config.json: {key} must be a positive whole number, not {value!r}")
    return value


def _packmul(store: Store, settings: Mapping[str, Any]) -> Iterator[Entry]:
    return _self_describing(store, "packmul", ".spec", ".scales")


def _bitsandbytes(store: Store, settings: Mapping[str, Any]) -> Iterator[Entry]:
    states = (f".quant_state.bitsandbytes__{name}" for name in ("nf4", "fp4"))
    return _self_describing(store, "bitsandbytes", ".absmax", *states)


def _metal(store: Store, settings: Mapping[str, Any]) -> Iterator[Entry]:
    options = {
        "format": f"affine{_whole(settings, 'bits', 4)}",
        "group_size": _whole(settings, "group_size", 64),
    }
    for module in _stems(store, ".scales", ".qbiases"):
        keys = {part: f"{module}.{part}" for part in ("weight", "scales", "qbiases")}
        yield Entry(f"{module}.weight", "metal", _present(store, keys), options)


def _mlx(store: Store, settings: Mapping[str, Any]) -> Iterator[Entry]:
    for module in _stems(store, ".scales", ".biases"):
        own = settings.get(module, True)
        if own is False:
            raise ValueError(f"config.json says that {module} is float, but it has scales")
        # What a module's own settings leave out takes MLX's default, not the top-level value.
        own = own if isinstance(own, dict) else settings
        mode = str(own.get("mode") or "affine")
        if mode != "affine" and mode not in MLX_MODES:
            raise ValueError(f"config.json: {module} has the MLX mode {mode!r}, which is not read")
        format = MLX_MODES.get(mode, f"affine{_whole(own, 'bits', 4)}")
        group_size = _whole(own, "group_size", _core.find_format(format).default_group_size)
        keys = {part: f"{module}.{part}" for part in ("weight", "scales", "biases", "global_scale")}
        options = {"format": format, "group_size": group_size}
        yield Entry(f"{module}.weight", "mlx", _present(store, keys), options)


def _gpt_oss(store: Store, settings: Mapping[str, Any]) -> Iterator[Entry]:
    for name in _stems(store, "_blocks", "_scales"):
        keys = {part: f"{name}_{part}" for part in ("blocks", "scales")}
        yield Entry(name, "gpt_oss", _present(store, keys))


_FINDERS = {
    "packmul": _packmul,
    "mlx": _mlx,
    "metal": _metal,
    "bitsandbytes": _bitsandbytes,
    "mxfp4": _gpt_oss,
}
