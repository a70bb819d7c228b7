"""Methods of Transformers' models that must know of packed weights. This is imported with them."""

import functools
from typing import Any

from transformers.modeling_utils import PreTrainedModel

from packmul._torch.module import packed_parameters, showing_bytes, uncopied

_footprint = PreTrainedModel.get_memory_footprint
_load_adapter = PreTrainedModel.load_adapter
_save = PreTrainedModel.save_pretrained


@functools.wraps(_footprint)
def _footprint_of_bytes(self: Any, *args: Any, **kwargs: Any) -> Any:
    with showing_bytes(self):
        return _footprint(self, *args, **kwargs)


@functools.wraps(_load_adapter)
def _load_adapter_over_packed(self: Any, *args: Any, **kwargs: Any) -> Any:
    """It casts what it loads, which may include the head, to the type in the state dict."""
    with uncopied():
        return _load_adapter(self, *args, **kwargs)


@functools.wraps(_save)
def _save_with_packed_parts(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Parts of it may have been packed by themselves."""
    if not packed_parameters(self):
        return _save(self, *args, **kwargs)
    from packmul._hf.quantizer import adopt

    if getattr(self, "hf_quantizer", None) is None:
        adopt(self)
    # It would drop the codes of a weight that it can compute again, and keep their scales.
    ignored, self._keys_to_ignore_on_save = self._keys_to_ignore_on_save, None
    try:
        return _save(self, *args, **kwargs)
    finally:
        self._keys_to_ignore_on_save = ignored


PreTrainedModel.save_pretrained = _save_with_packed_parts
PreTrainedModel.get_memory_footprint = _footprint_of_bytes
PreTrainedModel.load_adapter = _load_adapter_over_packed
