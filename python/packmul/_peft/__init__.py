"""PEFT's methods on packed layers, through its ordinary calls. This is imported when PEFT is.

They all read a packed weight as they would a float one. What they need help with is merging,
which writes it, and the places where PEFT has no way to register a kind of layer.
"""

from peft.tuners import lora

from packmul._peft import experts, files, preparing  # noqa: F401
from packmul._peft.merging import merge_and_requantize

__all__ = ["merge_and_requantize"]

# The names in the first release's pickles.
LinearLora, EmbeddingLora, ParamWrapper = lora.Linear, lora.Embedding, experts.ParamWrapper
