"""What a tensor is, judged by its name and the config, since files are rewritten without a model.

A wrong guess never gives a wrong result: the loader checks each packed weight against the real
model, decodes any that it can't run packed, and fails if one has no place there.
"""

import re
from collections.abc import Mapping
from typing import Any

from packmul._recipe import Role

_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out|(lm_head|predictions)\.decoder)|output")
_EMBEDDING = re.compile(r"(.*\.)?([^.]*embed[^.]*|wte|wpe|shared|relative_attention_bias)")
_TOKEN_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|tok_embeddings|shared)")
_EXPERTS = re.compile(r".*\.experts\.(gate_up|up|down)_proj")
# Transformers' Conv1D is a linear layer that stores [in, out].
_CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)")


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


class Architecture:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.model_type = str(config.get("model_type"))
        self.is_gpt_oss = self.model_type == "gpt_oss"
        self._config = config

    def role(self, name: str, shape: tuple[int, ...], packed: bool) -> Role | None:
        module = module_of(name)
        if len(shape) == 3 and _EXPERTS.fullmatch(name):
            return Role.EXPERTS if packed or self._knows_experts(name, shape) else None
        if len(shape) != 2 or not name.endswith(".weight"):
            return None
        if _HEAD.fullmatch(module):
            return Role.HEAD
        return Role.EMBEDDING if _EMBEDDING.fullmatch(module) else Role.LINEAR

    def is_transposed(self, name: str) -> bool:
        """Whether the float form is [..., in, out]. Packed weights are always [..., out, in]."""
        if self.model_type in _CONV1D_MODELS:
            return name.endswith(".weight") and bool(_CONV1D.fullmatch(module_of(name)))
        return self.is_gpt_oss and bool(_EXPERTS.fullmatch(name))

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
        return self._config.get("tie_word_embeddings") is True

    def _knows_experts(self, name: str, shape: tuple[int, ...]) -> bool:
        """Some files hold fused experts transposed, so the hidden size must be where expected."""
        if self.is_gpt_oss:
            return True
        hidden_axis = 1 if name.endswith(".down_proj") else 2
        return "text_config" not in self._config and (
            not self.model_type.startswith("llama4")
            and shape[hidden_axis] == self._config.get("hidden_size")
        )
