"""Store model weights in 1 to 8 bits and multiply by them without unpacking."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from packmul import _extras
from packmul._functions import dequantize, embedding, fake_quantize, linear, matmul, quantize
from packmul._grouped import gmm, tgmm
from packmul._runtime import (
    Plan,
    available_isas,
    formats,
    get_num_threads,
    plan,
    set_isa,
    set_num_threads,
)
from packmul._tensor import QuantizedTensor, from_tensors

if TYPE_CHECKING:
    from packmul import jax as jax
    from packmul import nn as nn
    from packmul._hf.config import PackmulConfig as PackmulConfig
    from packmul._hf.generation import explain as explain
    from packmul._lm.generation import Completion, Token
    from packmul._lm.model import LanguageModel
    from packmul._model import quantize_model as quantize_model
    from packmul._peft import merge_and_requantize as merge_and_requantize
    from packmul._pretrained import from_pretrained as from_pretrained

# The names that need PyTorch are left out, so that `import *` works without it.
__all__ = [
    "Completion",
    "LanguageModel",
    "Plan",
    "QuantizedTensor",
    "Token",
    "available_isas",
    "dequantize",
    "embedding",
    "fake_quantize",
    "formats",
    "from_tensors",
    "get_num_threads",
    "gmm",
    "linear",
    "matmul",
    "plan",
    "quantize",
    "set_isa",
    "set_num_threads",
    "tgmm",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return _import_module("importlib.metadata").version("packmul")
    if name in ("LanguageModel", "Completion", "Token"):
        return getattr(_import_module("packmul._lm.model"), name)
    if name == "explain":
        _extras.load("transformers.generation.utils", needs="transformers", purpose="explain")
        return _import_module("packmul._hf.generation").explain
    if name == "nn":
        return _extras.load("packmul.nn", needs="torch", purpose="packmul.nn")
    if name == "jax":
        return _import_module("packmul.jax")
    if name == "quantize_model":
        return _extras.load(
            "packmul._model", needs="torch", purpose=f"packmul.{name}"
        ).quantize_model
    if name in ("PackmulConfig", "from_pretrained"):
        module = _extras.load(
            "packmul._pretrained", needs="transformers", purpose=f"packmul.{name}"
        )
        return getattr(module, name)
    if name == "merge_and_requantize":
        return getattr(_extras.load("packmul._peft", needs="peft", purpose=f"packmul.{name}"), name)
    raise AttributeError(f"module 'packmul' has no attribute {name!r}")


_extras.import_after("transformers.quantizers.auto", "packmul._hf.quantizer")
_extras.import_after("transformers.generation.utils", "packmul._hf.generation")
_extras.import_after("transformers.modeling_utils", "packmul._hf.methods")
_extras.import_after("accelerate.hooks", "packmul._torch.offloading")
_extras.import_after("accelerate.accelerator", "packmul._torch.accelerate_fsdp")
_extras.import_after("torch.distributed.fsdp._fully_shard._fsdp_param", "packmul._torch.fsdp")
_extras.import_after("torch.distributed.checkpoint.state_dict", "packmul._torch.state_dicts")
_extras.import_after("peft", "packmul._peft")
