"""Flax's `serialization` writes packed tensors in the portable layout."""

from flax import serialization

from packmul._jax.trees import from_portable, to_portable
from packmul._tensor import QuantizedTensor

serialization.register_serialization_state(
    QuantizedTensor, to_portable, lambda _, state: from_portable(state)
)
