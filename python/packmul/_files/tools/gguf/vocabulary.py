"""From a GGUF file's vocabulary to a tokenizer that gives llama.cpp's tokens, and back."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, processors

from packmul._blueprints.settings import UnsupportedError
from packmul._files.stores.gguf import MOST_STRINGS
from packmul._files.text.tokenizer import Tokenizer
from packmul._files.tools.gguf import splitting
from packmul._files.tools.gguf.metadata import Metadata

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}  # the file's, and ours
_PHI3_TOKENS = ("<unk>", "<s>", "<|endoftext|>", "</s>")  # llama.cpp needs them all
_MOST_MERGED = 64_000_000  # characters in all the merges
_LONGEST_MERGED = 256  # characters; finding a token's merges takes the square of its length
# llama.cpp ends a turn at these, whatever the file says.
_TURN_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "</s>"),
}


class Vocabulary:
    """Making one raises UnsupportedError if it is of a kind that is not read."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._own = own = Metadata(metadata, "tokenizer.ggml")
        self._template = Metadata(metadata, "tokenizer").text("chat_template", "")
        self._name = Metadata(metadata, "general").text("name", "")
        self._kind = own.text("model")
        if self._kind not in ("llama", "gpt2"):
            raise UnsupportedError(f"its tokenizer is of the kind {self._kind}")
        self._tokens = own.texts("tokens")
        self._types = own.numbers("token_type", len(self._tokens), _NORMAL)
        self._ids = {token: id for id, token in enumerate(self._tokens)}
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self._kind == "llama" else {}
        roles = {role: own.get(f"{role}_token_id") for role in (*_ROLES, "eot", "eom")}
        given = usual | {role: id for role, id in roles.items() if id is not None}
        self.roles = {
            r: id for r, id in given.items() if type(id) is int and 0 <= id < len(self._tokens)
        }

    def end_tokens(self) -> list[int]:
        named = {
            text
            for text in _TURN_ENDS & self._ids.keys()
            if self._types[self._ids[text]] != _NORMAL
        }
        if {"<|return|>", "<|call|>"} <= named:  # gpt-oss goes on to its answer after this one
            named.discard("<|end|>")
        declared = (self.roles[role] for role in ("eos", "eot", "eom") if role in self.roles)
        return list(dict.fromkeys([*declared, *sorted(self._ids[text] for text in named)]))

    def files(self) -> dict[str, str]:
        try:
            tokenizer = self._pieces() if self._kind == "llama" else self._byte_pairs()
            tokenizer.add_tokens(self._added())
        except ValueError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"its vocabulary is not valid: {error}") from None
        config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
        for role, id in self.roles.items():
            if role in _ROLES and self._types[id] != _NORMAL:
                config[f"{_ROLES[role]}_token"] = self._tokens[id]
        if self._template:
            config["chat_template"] = self._template
        return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(config)}

    def _byte_pairs(self) -> Any:
        name = self._own.text("pre", "default")
        if not (rule := splitting.named(name)):
            raise UnsupportedError(f"its tokenizer splits text by the rule {name}")
        pairs = ((m[: (at := m.find(" ", 1))], m[at + 1 :]) for m in self._own.texts("merges"))
        ids = self._ids
        merges = [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]
        tokenizer = tokenizers.Tokenizer(
            models.BPE(ids, merges, ignore_merges=rule.takes_whole_words)
        )
        tokenizer.pre_tokenizer = rule.pre_tokenizer()
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.post_processor = self._marks(rule.adds_bos)
        return tokenizer

    def _pieces(self) -> Any:
        """SentencePiece joins the neighbours whose union scores best, which is a list of merges."""
        ids, scores = self._ids, self._own.numbers("scores", len(self._tokens), 0)
        found, characters = [], 0
        for token, id in ids.items():
            for at in range(1, len(token) if len(token) <= _LONGEST_MERGED else 0):
                if token[:at] in ids and token[at:] in ids:
                    found.append((-scores[id], -at, token[:at], token[at:]))
                    characters += len(token)
            if characters > _MOST_MERGED or len(found) > MOST_STRINGS:
                raise ValueError("its vocabulary's tokens can be merged in too many ways")
        unknown = self._tokens[self.roles["unknown"]] if "unknown" in self.roles else None
        merges = [merge[2:] for merge in sorted(found)]
        tokenizer = tokenizers.Tokenizer(
            models.BPE(ids, merges, unk_token=unknown, byte_fallback=True)
        )
        spaced = self._own.flag("add_space_prefix", True)
        first = [normalizers.Prepend(_SPACE)] if spaced else []
        tokenizer.normalizer = normalizers.Sequence([*first, normalizers.Replace(" ", _SPACE)])
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(spaced))])
        tokenizer.post_processor = self._marks(adds_bos=True)
        return tokenizer

    def _added(self) -> list[Any]:
        """These are found in a text before it is split. After Phi-3's, spaces are dropped."""
        is_phi3 = bool(re.search("phi-?3", self._name.lower()))
        ends = set(self.end_tokens())
        return [
            AddedToken(
                token,
                special=kind != _USER_DEFINED or id in ends,
                normalized=False,
                rstrip=is_phi3 and token not in _PHI3_TOKENS[:3],
            )
            for id, (token, kind) in enumerate(zip(self._tokens, self._types, strict=True))
            if token and kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]

    def _marks(self, adds_bos: bool) -> Any:
        wanted = {"bos": adds_bos, "eos": False}
        marks = [
            r for r in wanted if self._own.flag(f"add_{r}_token", wanted[r]) and r in self.roles
        ]
        return processors.TemplateProcessing(
            single=[part for part in ("bos", "$A", "eos") if part in (*marks, "$A")],
            special_tokens=[
                {"id": role, "ids": [self.roles[role]], "tokens": [self._tokens[self.roles[role]]]}
                for role in marks
            ],
        )


def normalizes_to_nfc(tokenizer: Tokenizer) -> bool:
    """GGUF has no normalizer. It is an error if one does more than that, and mark spaces."""
    normalizer = tokenizer.library.normalizer
    if normalizer is None:
        return False
    probe = "Ab  \u00e9\uff21\t\u200bz "
    if normalizer.normalize_str(probe).replace(_SPACE, " ").removeprefix(" ") != probe:
        raise ValueError(f"GGUF has no place for its tokenizer's normalizer, {normalizer}")
    return "\u00e9" in normalizer.normalize_str("e\u0301")


def metadata_of(tokenizer: Tokenizer, size: int, ends: Sequence[int]) -> dict[str, Any]:
    """For a model with `size` rows in its embedding, whose text ends at the tokens `ends`."""
    library = tokenizer.library
    model = json.loads(library.to_str())["model"]
    if model["type"] != "BPE":
        raise ValueError(
            f"only BPE and SentencePiece's BPE are written to GGUF, not {model['type']}"
        )
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    is_pieces = bool(model.get("byte_fallback"))
    tokens, types = [f"[PAD{id}]" for id in range(size)], [_UNUSED] * size
    added = library.get_added_tokens_decoder()
    for token, id in library.get_vocab().items():
        if id < size:
            tokens[id], types[id] = token, _type_of(token, added.get(id), model, is_pieces)
    own: dict[str, Any] = {"tokens": tokens, "token_type": types}
    if is_pieces:
        ranks = {a + b: rank for rank, (a, b) in reversed(list(enumerate(merges)))}
        own |= {"model": "llama", "scores": [-float(ranks.get(t, len(merges))) for t in tokens]}
        own["add_space_prefix"] = (
            library.encode("a", add_special_tokens=False).tokens[0][0] == _SPACE
        )
    else:
        rule = library.pre_tokenizer and splitting.like(
            library.pre_tokenizer, bool(model.get("ignore_merges"))
        )
        if not rule:
            raise ValueError(
                "its tokenizer splits text by no rule that packmul can name for llama.cpp"
            )
        own |= {
            "model": "gpt2",
            "pre": rule.names.split()[0],
            "merges": list(map(" ".join, merges)),
        }
    metadata = {f"tokenizer.ggml.{k}": v for k, v in (own | _roles(tokenizer, size, ends)).items()}
    # llama.cpp goes by this name to drop the spaces after special tokens.
    strips = any(token.rstrip for token in added.values())
    if strips and all(library.token_to_id(token) is not None for token in _PHI3_TOKENS):
        metadata["general.name"] = "Phi-3"
    template = tokenizer.template_source
    return metadata | ({"tokenizer.chat_template": template} if template else {})


def _type_of(token: str, added: Any, model: Mapping[str, Any], is_pieces: bool) -> int:
    if is_pieces and token == model.get("unk_token"):
        return _UNKNOWN
    if added:
        return _CONTROL if added.special else _USER_DEFINED
    return _BYTE if is_pieces and re.fullmatch("<0x[0-9A-F]{2}>", token) else _NORMAL


def _roles(tokenizer: Tokenizer, size: int, ends: Sequence[int]) -> dict[str, Any]:
    named = {role: tokenizer.special_tokens.get(f"{ours}_token") for role, ours in _ROLES.items()}
    ids = {role: tokenizer.library.token_to_id(text) for role, text in named.items() if text}
    all_ends = dict.fromkeys(id for id in (ids.get("eos"), *ends) if id is not None)
    ids |= dict(zip(("eos", "eot", "eom"), all_ends, strict=False))
    marked = tokenizer.library.encode("a")
    mask = marked.special_tokens_mask or [0]
    adds_bos, adds_eos = bool(mask[0]), bool(mask[-1])
    if adds_bos:
        ids["bos"] = marked.ids[0]
    own = {f"{role}_token_id": id for role, id in ids.items() if id is not None and id < size}
    return own | {"add_bos_token": adds_bos, "add_eos_token": adds_eos}
