"""QuantizedTensor, and its way in and out of other tools' layouts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul import _core, _extras
from packmul._arrays import Array, as_numpy, as_tensor, to_core
from packmul._dtypes import float_name, from_core
from packmul._fronts import NUMPY, front_of
from packmul._options import text, whole_number
from packmul._shapes import parse_spec


class QuantizedTensor:
    """An immutable tensor of codes and scales. `quantize` and `from_tensors` make one.

    Its methods return the kind of array, NumPy or PyTorch, that it was made from, on its device.
    One that JAX holds returns NumPy's.
    """

    __slots__ = ("_spec", "_storage")

    def __init__(self, _spec: str, _storage: Array) -> None:
        # A string and a plain array, because those are what `torch.compile` can trace.
        self._spec = _spec
        self._storage = _storage

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(parse_spec(self._spec).shape)

    @property
    def dtype(self) -> Any:
        """The float type that it came from, and that it dequantizes to by default."""
        return front_of(self._storage).dtype_named(parse_spec(self._spec).dtype)

    @property
    def format(self) -> str:
        return parse_spec(self._spec).format

    @property
    def group_size(self) -> int:
        return parse_spec(self._spec).group_size

    @property
    def axis(self) -> int | None:
        """The axis that groups run along, from 0, or None for the flattened tensor."""
        return parse_spec(self._spec).axis

    @property
    def double_quant(self) -> bool:
        return parse_spec(self._spec).double_quant

    @property
    def nbytes(self) -> int:
        """The bytes really held."""
        return int(self._storage.nbytes)

    @property
    def device(self) -> Any:
        """A `torch.device`, or "cpu" if it was made from a NumPy array."""
        return self._storage.device

    def to(self, device: object) -> QuantizedTensor:
        """This tensor on "cpu", "cuda" or "mps". On a GPU it is PyTorch's, and stays so."""
        storage, front = self._storage, front_of(self._storage)
        if front is NUMPY and not front.owns(storage):  # JAX's, on any of its devices
            return QuantizedTensor(self._spec, np.asarray(storage)).to(device)
        if front.is_on_host(storage) and str(device).partition(":")[0] == "cpu":
            return self
        if front is NUMPY:
            _extras.load("torch", needs="torch", purpose="a GPU")
            storage = as_tensor(storage)
        return QuantizedTensor(self._spec, front_of(storage).moved(storage, device))

    def codes(self) -> Array:
        """One code per element: int8 for signed integer formats, otherwise uint8."""
        return self._result(_core.codes(*self.to("cpu")._handle()))

    def scales(self) -> Array:
        """What multiplies each group's table entries. Coded scales come decoded, as float32."""
        return self._result(_core.scales(*self.to("cpu")._handle()))

    def offsets(self) -> Array | None:
        """Like `scales`, for the affine formats; None for the others."""
        offsets = _core.offsets(*self.to("cpu")._handle())
        return None if offsets is None else self._result(offsets)

    def to_tensors(
        self, layout: str = "packmul", *, swizzled_scales: bool = False
    ) -> dict[str, Array]:
        """Copy the codes and scales, unchanged, into a tool's own names and packing."""
        text(layout, "to_tensors: layout")
        tensors = _core.to_tensors(*self.to("cpu")._handle(), layout, bool(swizzled_scales))
        return {name: self._result(tensor) for name, tensor in tensors.items()}

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor({self.format}, shape={self.shape}, dtype={self.dtype}, "
            f"group_size={self.group_size}, axis={self.axis})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # The resident order may change between releases, so pickles hold the portable one.
        return from_tensors, ("packmul", self.to_tensors())

    def _handle(self) -> tuple[_core.Spec, NDArray[Any]]:
        return parse_spec(self._spec), as_numpy(self._storage, "the packed weight")

    def _result(self, array: NDArray[Any]) -> Array:
        return _like(self._storage, array)


def from_tensors(
    layout: str,
    tensors: Mapping[str, Array],
    format: str | None = None,
    group_size: int | None = None,
    shape: Sequence[int] | None = None,
    dtype: object = None,
    *,
    swizzled_scales: bool = False,
    group_rows: int | None = None,
) -> QuantizedTensor:
    """Read a quantized tensor from a tool's own names and packing: the reverse of `to_tensors`.

    Args:
        format, group_size: For layouts that don't record them.
        shape: Needed where the last group is short.
        dtype: What to dequantize to. By default the recorded type, or the scales', or float32.
        group_rows: How many rows share a scale, where the layout has scales for blocks.
    """
    spec, storage = _core.from_tensors(
        text(layout, "from_tensors: layout"),
        {name: _stored(tensor, f"from_tensors: '{name}'") for name, tensor in tensors.items()},
        text(format or "", "from_tensors: format"),
        None if group_size is None else whole_number(group_size, "from_tensors: group_size"),
        None if shape is None else [whole_number(n, "from_tensors: a length") for n in shape],
        None if dtype is None else float_name(dtype, "from_tensors: dtype"),
        bool(swizzled_scales),
        None if group_rows is None else whole_number(group_rows, "from_tensors: group_rows"),
    )
    # A GPU wins over the CPU, and any other front over NumPy's.
    kept = max(
        tensors.values(),
        key=lambda each: (not front_of(each).is_on_host(each), front_of(each) is not NUMPY),
    )
    return QuantizedTensor(spec, _like(kept, storage))


def _like(other: Array, result: NDArray[Any]) -> Array:
    """A result from C++, as the kind of array that `other` is, on its device."""
    front = front_of(other)
    array = front.from_numpy(from_core(result))
    return array if front.is_on_host(other) else front.moved(array, other.device)


def _stored(tensor: Array, what: str) -> NDArray[Any]:
    front = front_of(tensor)
    values = front.to_numpy(
        tensor if front.is_on_host(tensor) else front.moved(tensor, "cpu"), what
    )
    return to_core(
        values.view(np.uint8) if "float8" in values.dtype.type.__name__ else values, what
    )


def portable_tensors(key: str, tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Tensors of our layout, under their names for the parameter `key`."""
    return {key + name.removeprefix("weight"): tensor for name, tensor in tensors.items()}


def check_quantized(q: object, op: str) -> None:
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"{op}: the weight must be a QuantizedTensor, not {type(q).__name__}")
