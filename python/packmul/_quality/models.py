"""Opening language models and their tokenizers, as they are stored."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from packmul._files.config import refuse_code
from packmul._files.folder import gguf_parts, has_tokenizer, is_named, read_json
from packmul._files.tidying import for_transformers
from packmul._files.tools import quantization_of
from packmul._hf.loading import from_pretrained, saved_class


@contextlib.contextmanager
def blaming(what: str, unless: Path | None = None) -> Iterator[None]:
    """On odd files, Transformers and the tokenizers raise all sorts, and rarely name the file.

    An error that names the folder `unless` is clear as it is.
    """
    try:
        yield
    except (MemoryError, BrokenPipeError):
        raise
    except Exception as error:
        if unless and is_named(unless, str(error)):
            raise
        terse = isinstance(error, LookupError) or not str(error)
        raise ValueError(f"{what}: {repr(error) if terse else error}") from error


def load_config(folder: Path) -> Any:
    with blaming(str(folder / "config.json")):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


@contextlib.contextmanager
def building(given: Path) -> Iterator[Path]:
    """The folder to load a model from. Its settings are read first, so that a fault is named."""
    folder = for_transformers(given)
    if (file := folder / "generation_config.json").is_file():
        settings = read_json(file)
        with blaming(str(file)):
            transformers.GenerationConfig.from_dict(settings)
    refuse_code(read_json(folder / "config.json"), folder / "config.json")
    load_config(folder)
    with blaming(f"can't load {folder} as its config.json describes it", unless=folder):
        yield folder


def load_model(folder: Path, dtype: str, precision: str = "exact") -> Any:
    """A model that predicts the next token. Unlike `from_pretrained`, this leaves floats alone."""
    with building(folder) as plain:
        if quantization_of(read_json(folder / "config.json")):
            return check_causal(from_pretrained(plain, dtype=dtype, precision=precision), folder)
        if gguf_parts(folder):  # which Transformers can't read by itself
            return from_pretrained(plain, skip=["*"], dequantize=True, dtype=dtype)
        model, info = saved_class(load_config(folder)).from_pretrained(
            plain, dtype=dtype, output_loading_info=True, use_safetensors=True
        )
    if missing := sorted(info["missing_keys"]):
        raise ValueError(f"{folder} lacks {len(missing)} weights, such as {missing[0]}")
    return check_causal(model, folder)


def check_causal(model: Any, folder: Path) -> Any:
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"{folder} is a {type(model).__name__}, not a causal language model")
    return model


def load_tokenizer(folder: Path) -> Any:
    # Without its files, Transformers may make an empty tokenizer instead of failing.
    if not has_tokenizer(folder):
        raise FileNotFoundError(f"{folder} has no tokenizer files")
    try:
        with blaming(f"{folder}/tokenizer_config.json, or a file that it needs, is not valid"):
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except ValueError:
        _check_tokenizer_files(folder)
        raise


def _check_tokenizer_files(folder: Path) -> None:
    for name in ("tokenizer_config", "special_tokens_map", "added_tokens", "vocab"):
        if (file := folder / f"{name}.json").exists():
            read_json(file)
    for file in (*folder.glob("*.jinja"), *folder.glob("merges.txt"), *folder.glob("vocab.txt")):
        with blaming(str(file)):
            file.read_text(encoding="utf-8")
    if (file := folder / "tokenizer.json").exists():
        with blaming(f"{file} is not a valid tokenizer"):
            tokenizers.Tokenizer.from_file(str(file))
    elif not any(any(folder.glob(name)) for name in ("vocab.*", "*.model", "*.spm", "tekken.json")):
        raise FileNotFoundError(f"{folder} has no tokenizer.json") from None
