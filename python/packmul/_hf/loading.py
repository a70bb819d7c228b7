import copy
import os
from pathlib import Path
from typing import Any

import transformers

from packmul import _core
from packmul._files import folder, sources, tidying
from packmul._files.config import check_config, refuse_code
from packmul._files.tools import quantization_of, reader_class
from packmul._hf import quantizer as _registered  # noqa: F401
from packmul._hf.config import PackmulConfig
from packmul._hf.handover import handover
from packmul._hf.shares import spread_experts
from packmul._options import precision_named
from packmul._recipe import check_precision

_RECIPE_KEYWORDS = ("group_size", "method", "double_quant", "embedding_format", "skip", "overrides")
_RECORDED = (
    *_RECIPE_KEYWORDS,
    "quant_method",
    "format_version",
    "format",
    "precision",
    "calibrated",
)
FINDING_KEYWORDS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"),
    *("token", "trust_remote_code"),
)


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    format: str | None = None,
    *,
    precision: str | None = None,
    grad_precision: str | None = None,
    dequantize: bool = False,
    expert_parallel: Any = False,
    model_class: Any = None,
    gguf_file: str | None = None,
    **kwargs: Any,
) -> Any:
    """`packmul.from_pretrained`, without calibration."""
    recipe, given = _take_recipe(format, kwargs)
    check_precision(precision)
    kwargs.setdefault("use_safetensors", True)
    kwargs.setdefault("trust_remote_code", False)
    source = _located(name_or_folder, gguf_file, kwargs)
    other_class = "architectures" in kwargs
    config = _load_config(source, kwargs)
    if not Path(source).exists() and _method_of(config) == "gptq":  # whose file may have any name
        source = tidying.for_transformers(sources.resolve(source, kwargs.pop("revision", None)))
    _check_files(source, config, kwargs)
    stored = quantization_of(config.to_dict())

    if stored is not None and recipe and handover().absent is not None:
        raise ValueError(f"calibrate needs float weights, but {name_or_folder} is quantized")
    if stored is None:
        settings = dict(vars(given or PackmulConfig(**recipe)))
    elif given is not None or any(stored.get(key) != value for key, value in recipe.items()):
        raise ValueError(
            f"{name_or_folder} is already quantized ({stored['quant_method']}), so it takes no "
            "format; `packmul convert --requantize` changes one"
        )
    elif stored["quant_method"] == "packmul":
        settings = {key: value for key, value in stored.items() if key in _RECORDED}
    else:
        settings = {"quant_method": "packmul", "format": None, "_foreign": stored}
    settings["precision"] = precision or settings.get("precision")
    if grad_precision is not None:
        settings["grad_precision"] = precision_named(grad_precision, "grad_precision")
    settings["_max_memory"] = kwargs.pop("max_memory", None)
    settings["_checks_sizes"] = not kwargs.get("ignore_mismatched_sizes")
    settings["dequantize"] = dequantize or settings.get("dequantize", False)

    if stored is None:
        kwargs["quantization_config"] = PackmulConfig.from_dict(settings)
    else:
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization", None)
            vars(part).pop("quantization_config", None)
        config.quantization_config = settings
        if rules := reader_class(stored).renamings(config.model_type):
            kwargs["key_mapping"] = (kwargs.get("key_mapping") or {}) | dict(rules)

    saved_as = list(config.architectures or ())
    wants_info = kwargs.pop("output_loading_info", False)
    with spread_experts(expert_parallel):
        model, info = (model_class or saved_class(config)).from_pretrained(
            source, config=config, output_loading_info=True, **kwargs
        )
    if source is not name_or_folder:
        model.name_or_path = model.config.name_or_path = os.fspath(name_or_folder)
    new_head = other_class or (model_class and type(model).__name__ not in saved_as)
    may_be_new = new_head or kwargs.get("ignore_mismatched_sizes")
    missing = sorted(
        key for key in info["missing_keys"] if not (may_be_new and _is_head(model, key))
    )
    if missing and (stored is not None or folder.gguf_parts(Path(source))):
        raise ValueError(f"{name_or_folder} lacks {len(missing)} weights, such as {missing[0]}")
    return (model, info) if wants_info else model


def _take_recipe(
    format: str | None, kwargs: dict[str, Any]
) -> tuple[dict[str, Any], PackmulConfig | None]:
    recipe = {key: kwargs.pop(key) for key in _RECIPE_KEYWORDS if key in kwargs}
    if format is not None:
        recipe["format"] = _core.find_format(format).name
    given = kwargs.pop("quantization_config", None)
    if given is not None and (recipe or not isinstance(given, PackmulConfig)):
        raise ValueError(
            "quantization_config must be a PackmulConfig, and come without its keywords"
        )
    return recipe, given


def take_config(format: str | None, kwargs: dict[str, Any]) -> PackmulConfig:
    """A new one, from the keywords that say how to quantize, which leave `kwargs`."""
    recipe, given = _take_recipe(format, kwargs)
    return copy.deepcopy(given) or PackmulConfig(**recipe)


def _is_head(model: Any, key: str) -> bool:
    """A pooler is inside the base model, but only some heads have one."""
    if "pooler" in key.split("."):
        return True
    return model.base_model is not model and not key.startswith(f"{model.base_model_prefix}.")


def _method_of(config: Any) -> str | None:
    return (quantization_of(config.to_dict()) or {}).get("quant_method")


def _located(
    name_or_folder: str | os.PathLike[str], file: str | None, kwargs: dict[str, Any]
) -> Any:
    """What to give Transformers."""
    path = Path(name_or_folder)
    named = name_or_folder
    if file:
        file = str(Path(kwargs.pop("subfolder", None) or "", file))
        named = path / file if path.is_dir() else f"{name_or_folder}:{file}"
    means_others = kwargs.get("subfolder") or kwargs.get("use_safetensors") is False
    if not (means_others and Path(named).is_dir()) and (
        found := sources.gguf_file(named, kwargs.get("revision"))
    ):
        kwargs.pop("revision", None)
        return sources.resolve(found)
    if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
        raise ValueError(
            f"{path} holds an adapter; load its base model, then use PeftModel.from_pretrained"
        )
    tidy = tidying.for_transformers(path) if path.is_dir() else path
    return name_or_folder if tidy is path else tidy


def _check_files(source: Any, config: Any, kwargs: dict[str, Any]) -> None:
    """Transformers would follow an index out of the folder, and its errors name no file."""
    path = Path(source, kwargs.get("subfolder") or "")
    named_otherwise = kwargs.get("variant") or getattr(config, "transformers_weights", None)
    if path.is_dir() and kwargs["use_safetensors"] and not named_otherwise:
        sources.open_store(folder.weight_files(path))


def _load_config(name_or_folder: str | os.PathLike[str], kwargs: dict[str, Any]) -> Any:
    """Takes the keywords that override the config's attributes out of `kwargs`."""
    finding = {key: kwargs[key] for key in FINDING_KEYWORDS if key in kwargs}
    config = kwargs.pop("config", name_or_folder)
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        config = _read_config(config, finding)
    for key in list(kwargs):
        if key not in ("dtype", "torch_dtype") and hasattr(config, key):
            value, present = kwargs.pop(key), getattr(config, key)
            if isinstance(present, transformers.PreTrainedConfig) and isinstance(value, dict):
                value = type(present)(**present.to_dict() | value)
            setattr(config, key, value)
    return config


def _read_config(source: Any, finding: dict[str, Any]) -> Any:
    where = f"{source}/config.json"
    fields, _ = transformers.PreTrainedConfig.get_config_dict(source, **finding)
    check_config(fields, where)
    if not finding["trust_remote_code"]:
        refuse_code(fields, where)
    try:
        if own := reader_class(quantization_of(fields)).own_config(fields):
            return transformers.AutoConfig.for_model(**own)
        return transformers.AutoConfig.from_pretrained(source, **finding)
    except (ValueError, OSError):
        raise
    except Exception as error:  # its checks of the fields raise all sorts
        raise ValueError(f"{where}: {error}") from error


def saved_class(config: Any) -> Any:
    """The class that the checkpoint was saved from."""
    names = config.architectures or ()
    is_builtin = type(config).__module__.startswith("transformers.")
    found = getattr(transformers, names[0], None) if names and is_builtin else None
    return found or transformers.AutoModelForCausalLM
