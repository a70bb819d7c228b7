"""Opening language models and their tokenizers, as they are stored."""

from pathlib import Path
from typing import Any

import transformers

from packmul._files.config import refuse_code
from packmul._files.dialects import quantization_of
from packmul._files.folder import has_tokenizer, read_json
from packmul._hf.loading import from_pretrained, saved_class


def load_model(folder: Path, dtype: str, precision: str = "exact") -> Any:
    """A model that predicts the next token. Unlike `from_pretrained`, this leaves floats alone."""
    fields = read_json(folder / "config.json")
    if quantization_of(fields):
        model = from_pretrained(folder, dtype=dtype, precision=precision)
    else:
        refuse_code(fields, folder / "config.json")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model, info = saved_class(config).from_pretrained(
            folder, dtype=dtype, output_loading_info=True, use_safetensors=True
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
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
