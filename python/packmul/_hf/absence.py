"""Taking parameters out of a model while Transformers loads it, so that they get no room."""

from collections.abc import Iterable
from typing import Any

import torch

from packmul._hf.naming import HIDDEN
from packmul._hf.slots import owner_of

_ANCHOR = "_packmul_anchor"


class Absence:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._ignored = model._keys_to_ignore_on_load_unexpected
        self._ties: dict[str, str] = {}

    def begin(self, names: Iterable[str]) -> None:
        model = self._model
        for name in names:
            module, attribute = owner_of(model, name)
            if (parameter := module._parameters[attribute]) is not None:
                # It stays as a plain attribute, for the code that initializes it.
                vars(module)[attribute], module._parameters[attribute] = parameter.detach(), None
            if name in model.all_tied_weights_keys:
                self._ties[name] = model.all_tied_weights_keys.pop(name)
        model._keys_to_ignore_on_load_unexpected = {*(self._ignored or ()), HIDDEN}
        if not any(True for _ in model.parameters()):  # Transformers will ask one for the device
            model.register_parameter(_ANCHOR, torch.nn.Parameter(torch.empty(0)))
            model._keys_to_ignore_on_load_missing = {
                *(model._keys_to_ignore_on_load_missing or ()),
                _ANCHOR,
            }

    def end(self) -> None:
        """The caller puts the parameters themselves back."""
        self._model._parameters.pop(_ANCHOR, None)
        self._model._keys_to_ignore_on_load_unexpected = self._ignored
        self._model.all_tied_weights_keys |= self._ties
