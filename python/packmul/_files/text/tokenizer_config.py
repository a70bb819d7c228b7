"""What Transformers makes of a tokenizer_config.json, on top of the tokenizer.json beside it."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from packmul._blueprints.settings import unsupported

_END = "<|endoftext|>"
_CLASS_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "pad_token", "unk_token"), _END),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"},
}
_USUAL_CLASSES = {"gpt2": "GPT2Tokenizer", "qwen": "Qwen2Tokenizer", "gemma": "GemmaTokenizer"}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def configure(tokenizer: Tokenizer, config: Mapping[str, Any], model_type: str) -> dict[str, str]:
    """Returns the special tokens that have names, such as `eos_token`."""
    usual = next((c for start, c in _USUAL_CLASSES.items() if model_type.startswith(start)), "")
    kind = str(config.get("tokenizer_class") or usual).removesuffix("Fast")
    prefix_space = config.get("add_prefix_space")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))
    if kind == "LlamaTokenizer" and model_type == "llama":
        if getattr(tokenizer.model, "byte_fallback", False):
            _place_spaces(tokenizer, prefix_space is not False, bool(config.get("legacy")))
    elif kind == "GPT2Tokenizer" and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        tokenizer.pre_tokenizer.add_prefix_space = bool(prefix_space)
    elif kind in ("GPT2Tokenizer", "Qwen2Tokenizer") and prefix_space:
        raise unsupported("add_prefix_space", prefix_space)

    named = {
        key: text
        for key, value in {**_CLASS_TOKENS.get(kind, {}), **config}.items()
        if key.endswith("_token") and isinstance(text := _content(value), str)
    }
    listed = config.get("added_tokens_decoder") or {}
    tokens = [
        AddedToken(entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry})
        for _, entry in sorted(listed.items(), key=lambda item: int(item[0]))
    ]
    present = tokenizer.get_added_tokens_decoder().values()
    known = {token.content for token in (*tokens, *present)}
    more = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    special = [*named.values(), *map(_content, more.values() if type(more) is dict else more)]
    tokens += [AddedToken(text, special=True) for text in special if text not in known]
    unchanged = set(map(repr, present))
    tokenizer.add_tokens([token for token in tokens if repr(token) not in unchanged])
    return named


def _content(token: Any) -> Any:
    return token.get("content") if type(token) is dict else token


def _place_spaces(tokenizer: Any, at_start: bool, after_special_tokens: bool) -> None:
    """Llama 2's file puts a space after every special token, whatever its config says."""
    scheme = "never" if not at_start else "always" if after_special_tokens else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(at_start))])
