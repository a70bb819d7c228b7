"""Methods of Transformers' models that must know of packed weights. This is imported with them."""

import functools
from typing import Any

from transformers.modeling_utils import PreTrainedModel

from packmul._torch.module import showing_bytes, uncopied

_footprint = PreTrainedModel.get_memory_footprint
_load_adapter = PreTrainedModel.load_adapter


@functools.wraps(_footprint)
def _footprint_of_bytes(self: Any, *args: Any, **kwargs: Any) -> Any:
    with showing_bytes(self):
        return _footprint(self, *args, **kwargs)


@functools.wraps(_load_adapter)
def _load_adapter_over_packed(self: Any, *args: Any, **kwargs: Any) -> Any:
    """It casts what it loads, which may include the head, to the type in the state dict."""
    with uncopied():
        return _load_adapter(self, *args, **kwargs)


PreTrainedModel.get_memory_footprint = _footprint_of_bytes
PreTrainedModel.load_adapter = _load_adapter_over_packed
