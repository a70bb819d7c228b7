"""Writing a model as llama.cpp's converter and quantizer would."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul._blueprints.blueprint import Blueprint
from packmul._dtypes import FLOAT_NAMES
from packmul._files import folder
from packmul._files.architecture import Architecture, count_in
from packmul._files.file_destination import FileDestination
from packmul._files.stores import Tensors, Writer
from packmul._files.target import Target
from packmul._files.tools.gguf import config, mixes
from packmul._files.tools.gguf.file import FileWriter
from packmul._files.tools.gguf.models import MODELS, rows_in_pairs
from packmul._files.tools.gguf.reading import is_held
from packmul._recipe import Choice, LayerKind
from packmul._tensor import QuantizedTensor

# From the names in files to those in Transformers' models, in order.
_RENAMINGS = (
    (r"^(model\.language_model|language_model\.model)\.", "model."),
    (r"^language_model\.", ""),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"^(embed_tokens|layers|norm)\.", r"model.\1."),
    (r"^(wte|wpe|h|ln_f)\.", r"transformer.\1."),
)
_TOWERS = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
# llama.cpp takes these only in float32, as it does every vector.
_FLOAT32 = re.compile(r".*\.bias|position_embd\..*|.*\.ffn_gate_inp\..*")


def _refused(reason: str) -> ValueError:
    return ValueError(f"{reason}; use --layout packmul")


class GgufTarget(Target):
    layout = "gguf"
    destination = FileDestination
    needs_stacks = True
    default_format = "q4_k_m"

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self._kind = {"gemma3": "gemma3_text"}.get(architecture.model_type, architecture.model_type)
        if self._kind not in MODELS:
            raise _refused(f"GGUF is written for {', '.join(MODELS)}, not {self._kind}")
        self._model, self._blueprint = MODELS[self._kind], Blueprint(architecture.config)
        self._metadata: dict[str, Any] = {}
        self._ropes: Tensors = {}
        self._blocks: dict[str, str] = {}
        self._head = "output.weight"
        self._rounded: set[str] = set()  # here, and not packed already

    @classmethod
    def format_named(cls, name: str) -> str:
        return mixes.MIXES.get(name.lower()) or super().format_named(name)

    @staticmethod
    def embedding_choice(linear: Choice) -> Choice | None:
        return linear

    def ladder(self) -> list[Choice]:
        large = ("q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k")
        return [Choice(format) for format in (*large, "q4_1", "q5_0", "q8_0")]

    def begin(self, names: Collection[str], source: Path) -> None:
        super().begin(names, source)
        stored = [each for name in names for each in self._stored_names(name)]
        size = count_in(self.architecture.text_config, "vocab_size") or 262_208  # Gemma 3's
        shapes = dict.fromkeys(stored, (size,))
        if "token_embd.weight" not in shapes:
            raise _refused("llama.cpp needs the token embedding under its own name")
        if self._head not in shapes:
            self._head = "token_embd.weight"
            if self._kind == "gpt_oss":
                raise _refused("llama.cpp can't run gpt_oss with its head tied to its embedding")
        self._metadata, self._ropes = config.metadata_of(self._kind, self._blueprint, shapes)
        as_read = {k: np.array(v) if isinstance(v, list) else v for k, v in self._metadata.items()}
        again = Blueprint(config.config_of(as_read, shapes, self._ropes))
        if difference := config.first_difference(self._blueprint, again):
            raise _refused(f"llama.cpp would compute another model: its {difference}")
        window = max(layer["window"] for layer in self._blueprint.layers)
        if 0 < window < self._blueprint.context and self._model.architecture in ("llama", "phi3"):
            self.notes.append(f"llama.cpp ignores this model's sliding window of {window} tokens")
        self._metadata |= self._vocabulary(source, size)

    def omission(self, name: str) -> str | None:
        if _TOWERS.match(name):
            return "a GGUF file has only the language model"
        return "a buffer that the model rebuilds" if name.endswith(".inv_freq") else None

    def refusal(self, name: str, role: LayerKind | None) -> str | None:
        in_float = _FLOAT32.fullmatch(self._stored_names(name)[0])
        return "llama.cpp needs it in float" if in_float else None

    def adjusted(
        self, name: str, shape: tuple[int, ...], choice: Choice, overridden: bool
    ) -> Choice | str:
        format, stored = choice.format, self._stored_names(name)[0]
        if not is_held(format):
            return choice  # for `export` to refuse
        self._rounded.update(self._stored_names(name))
        if not overridden:
            format = self._mix().format_of(stored, format, is_head=stored == self._head)
        if not (fitting := mixes.fitting(format, shape[-1])):
            return f"rows of {shape[-1]} are not whole blocks of any of ggml's types"
        if fitting == choice.format:
            return choice
        return Choice(fitting, method="search" if choice.method == "search" else None)

    def takes_slabs(self, name: str) -> bool:
        return not re.search(r"\.[qk]_proj\.", name) or not self._model.pairs_rows

    def packed(self, name: str, q: QuantizedTensor, first: int) -> Tensors:
        tensors = self._shares(name, self.export(q)["weight"])
        self._blocks |= dict.fromkeys(tensors, q.format.upper())
        return tensors

    def floats(self, name: str, array: NDArray[Any]) -> Tensors:
        stored = self._stored_names(name)[0]
        if array.ndim == 1 or _FLOAT32.fullmatch(stored) or array.dtype.name not in FLOAT_NAMES:
            array = array.astype(np.float32)
        if self._model.adds_one and stored.endswith("norm.weight"):
            array = array + 1
        return self._shares(name, array.mT if self.architecture.is_transposed(name) else array)

    def writer(self, folder: Path) -> Writer:
        writer = FileWriter(folder, self._blocks, self._finished_metadata)
        writer.add(self._ropes)
        return writer

    def config(self, recorded: Mapping[str, Any], float_linears: list[str]) -> dict[str, Any]:
        return {}

    def _mix(self) -> mixes.Mix:
        model, layers = self._blueprint.model, len(self._blueprint.layers)
        shared = model["heads"] // model["kv_heads"]
        architecture = self._model.architecture
        is_70b = layers == 80 and (
            architecture == "qwen2" or (architecture == "llama" and shared > 1)
        )
        return mixes.Mix(self.mix or "", layers, shared, self.architecture.experts, is_70b)

    def _finished_metadata(self) -> dict[str, Any]:
        import gguf

        usual = Counter(self._blocks.values()).most_common(1)[0][0]
        mix = self.mix if 2 * len(self._rounded) > len(self._blocks) else None
        names = (f"MOSTLY_{name}".upper() for name in (mix, usual, f"{usual}_M", f"{usual}_MOE"))
        label = next(gguf.LlamaFileType[n] for n in names if n in gguf.LlamaFileType.__members__)
        version = {"general.quantization_version": gguf.GGML_QUANT_VERSION}
        return self._metadata | version | {"general.type": "model", "general.file_type": int(label)}

    def _vocabulary(self, source: Path, size: int) -> dict[str, Any]:
        from packmul._files.text import tokenizer
        from packmul._files.tools.gguf import vocabulary

        if not (source / tokenizer.FILE).is_file():
            if folder.has_tokenizer(source):
                raise ValueError(
                    f"GGUF's vocabulary is made from a {tokenizer.FILE}, which {source} lacks"
                )
            self.notes.append("the model has no tokenizer, so llama.cpp can give it only token ids")
            return {"tokenizer.ggml.model": "none"}
        ends = folder.end_tokens(source, self._blueprint.config.get("eos_token_id"))
        own = tokenizer.Tokenizer(source, self.architecture.model_type)
        if vocabulary.normalizes_to_nfc(own):
            self.notes.append("llama.cpp does not normalize text to NFC, as this tokenizer does")
        return vocabulary.metadata_of(own, size, ends)

    def _stored_names(self, name: str) -> list[str]:
        """Two for a stack of gate and up."""
        own = name
        for pattern, replacement in _RENAMINGS:
            own = re.sub(pattern, replacement, own)
        names = [own]
        if found := re.fullmatch(r"(.*\.experts)\.(\w+)_proj(_bias)?", own):
            kind = "bias" if found[3] else "weight"
            names = [f"{found[1]}.{part}_proj.{kind}" for part in found[2].split("_")]
        stored = [known for each in names if (known := self._model.stored_name(each))]
        if len(stored) != len(names):
            raise _refused(f"llama.cpp's {self._model.architecture} has no place for {name}")
        return stored

    def _shares(self, name: str, array: NDArray[Any]) -> Tensors:
        """`array` has a weight's floats or blocks, as [..., out, in], or a bias."""
        first, *second = self._stored_names(name)
        if second:
            alternate = self.architecture.is_gpt_oss
            halves = (array[:, 0::2], array[:, 1::2]) if alternate else np.split(array, 2, 1)
            return dict(zip((first, *second), halves, strict=True))
        head_size = self._blueprint.model["head_size"]
        pairs = rows_in_pairs(first, len(array), head_size) if self._model.pairs_rows else None
        return {first: array if pairs is None else array[pairs]}
