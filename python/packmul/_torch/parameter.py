"""A packed weight as a tensor: it has the shape and type of the floats that it stands for."""

from __future__ import annotations

import contextlib
import contextvars
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

from packmul._arrays import as_tensor
from packmul._shapes import parse_spec
from packmul._tensor import QuantizedTensor, check_quantized, portable_tensors
from packmul._torch import packed_ops

aten = torch.ops.aten

# These need a weight's shape, type and device, and none of its values.
_SHAPE_ONLY = (
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like),
    *(aten.randn_like, aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones),
    *(aten.new_full, aten.is_same_size),
)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_DATA: Any = vars(torch._C.TensorBase)["data"]
_UNMAPPED = 1 << 52  # above every address that a process is given
_INSTEAD = "assign floats to its `data`, or call the layer's `to_float()`"

_NO_FLOATS = (
    "a packed weight has no floats in memory, to be saved or to be another tensor's `data`; "
    "use its `dequantize()`, or its module's `state_dict()`"
)

_must_stay = contextvars.ContextVar("must_stay", default="")


@contextlib.contextmanager
def staying_packed(who: str) -> Iterator[None]:
    """Within this, no weight can be given floats. `who` is named in the error."""
    token = _must_stay.set(who)
    try:
        yield
    finally:
        _must_stay.reset(token)


class PackedParameter(Tensor):
    """A frozen parameter over the resident bytes of a quantized tensor, or a view of one.

    Its strides and offset are into the decoded tensor, so a view decodes nothing, and a write
    through one can be refused like any other.
    """

    packed: Tensor
    spec: str
    is_plain: bool  # whether it is the whole quantized tensor, in that one's own order
    # For products that don't go through a packed layer's `forward`.
    precision: str = "exact"
    grad_precision: str = "exact"
    _is_param: bool  # which is what makes it an instance of torch.nn.Parameter
    _owner: PackedParameter | None = None  # the parameter whose `data` it is
    _warned: list[bool]  # shared with its views and copies
    _is_hf_initialized = True  # so that Transformers never fills it with random numbers

    def __new__(
        cls,
        q: QuantizedTensor | PackedParameter,
        requires_grad: bool = False,
        *,
        dtype: torch.dtype | None = None,
        transposed: bool = False,
    ) -> PackedParameter:
        """`transposed` is for a module whose float weight is `[..., in, out]`."""
        if isinstance(q, PackedParameter):
            self = q._over(q.packed)
        else:
            check_quantized(q, "a packed module")
            like = torch.empty(q.shape, device="meta")
            like = like.mT if transposed else like
            dtype = dtype or getattr(torch, parse_spec(q._spec).dtype)
            self = _wrap(as_tensor(q._storage), q._spec, dtype, _geometry(like))
        self._is_param = True
        return self.requires_grad_(requires_grad)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def quantized(self) -> QuantizedTensor:
        """All of the weight, as `[..., out, in]`."""
        return QuantizedTensor(self.spec, self.packed)

    def portable(self, key: str) -> dict[str, Tensor]:
        """Its entries in a state dict. They are copies, so they are kept off the GPU."""
        return portable_tensors(key, self.quantized().to("cpu").to_tensors())

    def dequantize(self) -> Tensor:
        """Its values, without the warning that other reads give."""
        return packed_ops.decode(self)

    def to_float(self, requires_grad: bool = True) -> torch.nn.Parameter:
        return torch.nn.Parameter(self.dequantize().contiguous(), requires_grad)

    def assign(self, q: QuantizedTensor, dtype: torch.dtype | None = None) -> None:
        """Take new content of the same shape in place, so that ties hold."""
        packed = as_tensor(q._storage)
        packed = packed if self.is_meta else packed.to(self.device)
        self._take(_wrap(packed, q._spec, dtype or self.dtype, _geometry(self)))

    def convert(self, function: Callable[[Tensor], Tensor]) -> None:
        """For `Module.to` and its like, in place. A cast changes no bytes."""
        like = function(self.packed.new_empty(0, dtype=self.dtype))
        casts_integers = function(self.packed.new_empty(0)).dtype != self.packed.dtype
        if not like.is_floating_point():
            raise TypeError(f"a packed weight can't become {like.dtype}")
        packed = self.packed.to(like.device) if casts_integers else function(self.packed)
        if packed is not self.packed or like.dtype != self.dtype:
            self._take(self._over(packed, like.dtype))

    def _over(
        self, packed: Tensor, dtype: torch.dtype | None = None, like: Tensor | None = None
    ) -> PackedParameter:
        other = _wrap(
            packed, self.spec, dtype or self.dtype, _geometry(self if like is None else like)
        )
        other.precision, other.grad_precision = self.precision, self.grad_precision
        other._warned = self._warned
        return other

    # Writes

    @property
    def data(self) -> Tensor:
        alias: Any = self.detach()
        alias._owner = self if isinstance(self, torch.nn.Parameter) else self._owner
        return alias  # type: ignore[no-any-return]

    @data.setter
    def data(self, new: Tensor) -> None:
        if not isinstance(new, PackedParameter):
            self._become_float(new)
            return
        if not packed_ops.is_whole(new) or new.is_plain != self.is_plain:
            self._become_float(new.dequantize().contiguous())  # no file could record such a view
            return
        self._take(new)

    def _take(self, new: PackedParameter) -> None:
        new = new.detach()  # type: ignore[assignment]
        state = vars(self) | {key: vars(new)[key] for key in ("packed", "spec", "is_plain")}
        if self.is_meta == new.is_meta:
            _DATA.__set__(self, new)
        else:
            self._swap(new)
        self.__dict__ = state

    def _become_float(self, values: Tensor) -> None:
        if _must_stay.get() or not isinstance(self, torch.nn.Parameter):
            raise _refusal("assigning to `data`")
        self._swap(torch.nn.Parameter(values.detach(), requires_grad=False))
        warnings.warn("a packed weight has been given new values, and is now float", stacklevel=3)

    def _swap(self, new: Tensor) -> None:
        try:
            torch.utils.swap_tensors(self, new)
        except RuntimeError:
            raise ValueError(
                "a packed weight can't be replaced in place while a view of it, or a compiled "
                "graph, holds it; give the layer a new `weight` instead"
            ) from None

    def mul_(self, other: Any) -> Any:
        return self._scale(other, torch.mul, "mul_")

    def div_(self, other: Any, *, rounding_mode: str | None = None) -> Any:
        return self._scale(None if rounding_mode else other, torch.div, "div_")

    def _scale(self, by: object, function: Callable[..., Tensor], name: str) -> Any:
        """RWKV does this to its own weights whenever its mode changes."""
        if not (isinstance(by, int | float) and isinstance(self, torch.nn.Parameter)):
            raise _refusal(name)
        if by != 1:
            self._become_float(function(self.dequantize(), by))
        return self

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and (who := _must_stay.get()):
            raise ValueError(f"{who} trains base weights, but a packed weight gets no gradient")
        if wanted:
            warnings.warn(
                "a packed weight gets no gradient, so it stays frozen despite requires_grad=True; "
                "train an adapter, or call the layer's `to_float()`",
                stacklevel=2,
            )

    def requires_grad_(self, mode: bool = True, requires_grad: bool = True) -> PackedParameter:
        self.requires_grad = mode and requires_grad
        return self

    # What PyTorch would look for in the memory of an ordinary tensor

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes really held."""
        return self.packed.nbytes

    def data_ptr(self) -> int:
        """Equal for tied weights. A foreign kernel that reads floats there faults at once."""
        return (
            0 if self.is_meta else self.packed.data_ptr() + _UNMAPPED + int(self.storage_offset())
        )

    def share_memory_(self) -> PackedParameter:
        self.packed.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self.packed.is_shared())

    def numpy(self, *, force: bool = False) -> Any:
        values = self._read("numpy").numpy(force=force)
        values.flags.writeable = False
        return values

    def tolist(self) -> Any:
        return self._read("tolist").tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self._read("DLPack").__dlpack__(**options)

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedParameter:
        other = self._over(self.packed.clone())
        other.__dict__ = vars(self) | {"packed": other.packed, "_warned": [], "_owner": None}
        return other

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        is_parameter = isinstance(self, torch.nn.Parameter)
        state = {
            "precision": self.precision,
            "grad_precision": self.grad_precision,
            "_is_param": is_parameter,
        }
        return _unpickle, (self.quantized(), self.dtype, _geometry(self), state)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override, unused-ignore]
        q = self.quantized()
        return (
            f"PackedParameter({q.format}, shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"group_size={q.group_size}, device={self.device})"
        )

    # PyTorch's hooks

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        precisions = self.precision, self.grad_precision
        return ["packed"], (self.spec, self.dtype, self.storage_offset(), precisions)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: Any, shape: Any, strides: Any
    ) -> PackedParameter:
        spec, dtype, offset, precisions = context
        self = _wrap(inner["packed"], spec, dtype, (shape, strides, offset))
        self.precision, self.grad_precision = precisions
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having one keeps PyTorch's encoder layer from its fused kernel, which needs floats."""
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            return func._op_dk(_COMPOSITE, *args, **kwargs)  # they get here in inference mode
        if func._schema.is_mutable and any(
            isinstance(t, cls) for t in _written(func, args, kwargs)
        ):
            return _write(func, *args)
        first = args[0] if args else None
        if isinstance(first, cls):
            if func is aten.view.dtype and args[1] != first.dtype:
                raise TypeError(f"a packed weight has no floats to view as {args[1]}")
            if func is aten._neg_view.default:
                return -first._read("neg")
            if func.is_view:
                return first._view(func, args[1:], kwargs)
            if func is aten._to_copy.default and first._can_copy(**kwargs):
                packed = first.packed.to(kwargs.get("device") or first.device, copy=True)
                return first._over(packed, kwargs.get("dtype"))
            if func is aten.clone.default and first._is_example():
                return first._over(first.packed)
            if func.overloadpacket in _SHAPE_ONLY:
                like = first.packed.new_empty((), dtype=first.dtype).expand(first.shape)
                return func(like, *args[1:], **kwargs)
        result = packed_ops.run(func, args, kwargs)
        if result is not None:
            return result
        name = func.overloadpacket.__name__
        args, kwargs = tree_map_only(cls, lambda weight: weight._read(name), (args, kwargs))
        return func(*args, **kwargs)

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        with no_dispatch():
            whole = torch.empty(math.prod(parse_spec(self.spec).shape), device="meta")
            views = func(whole.as_strided(*_geometry(self)), *args, **kwargs)
        # A view is an inference tensor only if its base is.
        with torch.inference_mode(self.is_inference()):
            return tree_map_only(Tensor, lambda view: self._over(self.packed, like=view), views)

    def _can_copy(self, dtype: Any = None, memory_format: Any = None, **_: Any) -> bool:
        return (
            dtype in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)
            and memory_format in (None, torch.preserve_format)
            and packed_ops.is_whole(self)
        )

    def _is_example(self) -> bool:
        """A strict export keeps a clone of each real parameter, which nothing writes to."""
        return torch.compiler.is_exporting() and type(self.packed) is Tensor

    def _read(self, reader: str) -> Tensor:
        if not self._warned:
            self._warned.append(True)
            warnings.warn(
                f"packmul decodes a packed weight each time that it is read, as by `{reader}`; "
                "only products and embedding lookups run packed",
                stacklevel=1,
            )
        return self.dequantize()


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _wrap(packed: Tensor, spec: str, dtype: Any, geometry: tuple[Any, ...]) -> PackedParameter:
    shape, strides, offset = geometry
    self: PackedParameter = Tensor._make_wrapper_subclass(
        PackedParameter, shape, strides, offset, dtype=dtype, device=packed.device
    )
    # `float_parameter.data = self` takes this empty storage, past every hook, and would read it.
    torch._C._set_storage_data_ptr_access_error_msg(self.untyped_storage()._cdata, _NO_FLOATS)
    self.packed, self.spec, self._warned = packed, spec, []
    self.is_plain = tuple(shape) == tuple(parse_spec(spec).shape) and self.is_contiguous()
    return self


def _unpickle(
    q: QuantizedTensor, dtype: torch.dtype, geometry: tuple[Any, ...], state: dict[str, Any]
) -> PackedParameter:
    self = _wrap(as_tensor(q._storage), q._spec, dtype, geometry)
    vars(self).update(state)
    return self


def _written(func: Any, args: Any, kwargs: Any) -> list[Any]:
    arguments = func._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    return tree_leaves(
        [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
    )


def _write(func: Any, target: Any = None, source: Any = None, *_: Any) -> Any:
    """A copy from a weight that is packed alike is the only write that rounds nothing."""
    if func is aten.record_stream.default:
        return target.packed.record_stream(source)
    if not (
        func is aten.copy_.default
        and isinstance(source, PackedParameter)
        and (isinstance(target, torch.nn.Parameter) or target._owner is not None)
        and (source.spec, _geometry(source)) == (target.spec, _geometry(target))
    ):
        raise _refusal(func.overloadpacket.__name__)
    # Its old bytes may be another layer's too.
    packed = source.packed.to(target.device, copy=True)
    for each in filter(lambda each: each is not None, (target, target._owner)):
        each.packed = packed
    return target


def _refusal(writer: str) -> ValueError:
    if who := _must_stay.get():
        return ValueError(f"{who} rewrites the base weights, but these are packed")
    return ValueError(f"a packed weight can't be changed in place, as by {writer}; {_INSTEAD}")
