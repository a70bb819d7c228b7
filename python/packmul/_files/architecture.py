"""What a tensor is, judged by its name and the config, since files are rewritten without a model.

A wrong guess never gives a wrong result: the loader checks each packed weight against the real
model, decodes any that it can't run packed, and fails if one has no place there.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from packmul._dtypes import FLOAT_NAMES, named
from packmul._files import rearranged
from packmul._recipe import LayerKind

_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out|(lm_head|predictions)\.decoder)|output")
_EMBEDDING = re.compile(r"(.*\.)?([^.]*embed[^.]*|wte|wpe|shared|relative_attention_bias)")
_TOKEN_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|tok_embeddings|shared)")
_EXPERTS = re.compile(r".*\.experts\.(gate_up|up|down)_proj")
# Transformers' Conv1D is a linear layer that stores [in, out].
_CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)")
# These hold their experts as [experts, in, out].
_TRANSPOSED_EXPERTS = {
    "aria",
    "aria_text",
    "gpt_oss",
    "llama4",
    "llama4_text",
    "openai_privacy_filter",
}
# The ending of a vector that divides its module's output, as AWQ gives some activations.
DIVISORS = ".divisors"
# These have no bias in a projection unless a setting says so, or it is one of Qwen2's q, k and v.
_RARELY_BIASED = {
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "phi3"),
    *("gemma", "gemma2", "gemma3_text"),
}
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def parts_of(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """A config, and those of its towers."""
    yield config
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            yield from parts_of(value)


def count_in(config: Mapping[str, Any], *keys: str) -> int:
    """The first of these settings that is a number, or 0."""
    return next((config[key] for key in keys if type(config.get(key)) is int), 0)


class Architecture:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.model_type = str(config.get("model_type"))
        self.is_gpt_oss = self.model_type == "gpt_oss"
        self.config = config
        self.text_config: Mapping[str, Any] = config.get("text_config") or config
        self.layers = count_in(self.text_config, *LAYER_COUNTS)
        self.experts = count_in(self.text_config, *_EXPERT_COUNTS)
        self.model_types = {str(part.get("model_type")) for part in parts_of(config)}
        self.transposes_experts = bool(self.model_types & _TRANSPOSED_EXPERTS)
        self._rearranged = rearranged.pattern_for(self.model_types)

    @property
    def class_name(self) -> str:
        names = self.config.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    @property
    def dtype_name(self) -> str | None:
        declared = self.config.get("dtype") or self.config.get("torch_dtype")
        return str(declared) if declared in FLOAT_NAMES else None

    @property
    def dtype(self) -> np.dtype[Any] | None:
        return named(self.dtype_name) if self.dtype_name else None

    def role(self, name: str, shape: tuple[int, ...]) -> LayerKind | None:
        module = module_of(name)
        if len(shape) == 3 and self.is_experts(name):
            return LayerKind.EXPERTS
        if len(shape) != 2 or not name.endswith(".weight"):
            return None
        if _HEAD.fullmatch(module):
            return LayerKind.HEAD
        return LayerKind.EMBEDDING if _EMBEDDING.fullmatch(module) else LayerKind.LINEAR

    def lacks_bias(self, module: str) -> bool:
        """Whether a linear layer is known to have none."""
        kind = str(self.text_config.get("model_type"))
        if ".experts." in module:
            return not self.is_gpt_oss
        if kind not in _RARELY_BIASED or not re.match(r"(model\.|language_model\.)+layers", module):
            return module == "lm_head" and kind in _RARELY_BIASED
        if kind.startswith("qwen2") and module.endswith(("q_proj", "k_proj", "v_proj")):
            return False
        return not self.text_config.get("attention_bias" if "attn" in module else "mlp_bias")

    def is_experts(self, name: str) -> bool:
        return bool(_EXPERTS.fullmatch(name))

    def is_rearranged(self, name: str) -> bool:
        return bool(self._rearranged.fullmatch(name))

    def is_transposed(self, name: str) -> bool:
        """Whether the float form is [..., in, out]. Packed weights are always [..., out, in]."""
        if self.model_type in _CONV1D_MODELS:
            return name.endswith(".weight") and bool(_CONV1D.fullmatch(module_of(name)))
        return self.transposes_experts and self.is_experts(name)

    def module_names(self, name: str) -> list[str]:
        """The names that a pattern may know a tensor's module by."""
        module = module_of(name)
        if self.model_type in _CONV1D_MODELS and not module.startswith(("transformer.", "lm_head")):
            return [f"transformer.{module}", module]  # GPT-2's files leave the prefix out
        if _EXPERTS.fullmatch(name):
            names = [module, name]
        else:
            names = [module, "lm_head"] if module == "embed_out" else [module]
        return names + [n.replace(".block_sparse_moe.", ".mlp.") for n in names if "_moe." in n]

    def is_token_embedding(self, name: str) -> bool:
        return name.endswith(".weight") and bool(_TOKEN_EMBEDDING.fullmatch(module_of(name)))

    def is_stale_mask(self, name: str) -> bool:
        """Old GPT-2 files hold causal masks, a tenth of their size, that no loader reads."""
        return self.model_type == "gpt2" and name.endswith((".attn.bias", ".attn.masked_bias"))

    @property
    def says_tied(self) -> bool:
        return self.config.get("tie_word_embeddings") is True
