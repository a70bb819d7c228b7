"""The array interface. Each function checks its options, and leaves the rest to a front."""

from packmul._arrays import Array, as_integers, as_own
from packmul._dtypes import float_name
from packmul._fronts import front_of
from packmul._options import FakeOptions, make_options, precision_named, text
from packmul._tensor import QuantizedTensor, check_quantized


def quantize(
    w: Array,
    format: str,
    group_size: int | None = None,
    axis: int | None = -1,
    method: str | None = None,
    double_quant: bool = False,
    *,
    scale_rule: str | None = None,
    rounding: str | None = None,
    tensor_scale: float | None = None,
    scale_dtype: object = None,
    zero_point: bool = False,
) -> QuantizedTensor:
    """Round a float32, float16 or bfloat16 array into `format`.

    Args:
        group_size: Elements that share a scale: None for the format's default, -1 for a whole row.
        axis: The axis that groups run along, or None for the flattened array.
        method: Whose rounding rule to follow; None for the format's default.
        double_quant: Store the scales of nf4, fp4 or dynamic8 in 8 bits.
        scale_rule: How a power-of-two scale is rounded: "floor", "ceil", "even" or "rceil",
            or under method "brevitas" "floor", "ceil" or "round".
        rounding: How method "bitsandbytes" picks 8-bit codes: "nearest" or "grid".
        tensor_scale: nvfp4's scale for the whole array; 1 for none. By default it is computed.
        scale_dtype: The float type of an affine, integer or fp8 format's scales.
        zero_point: Store an affine format's offsets as integer zero points, as GPTQ and AWQ do.
    """
    text(format, "quantize: format")
    options = make_options(
        group_size,
        axis,
        method,
        double_quant,
        scale_rule,
        rounding,
        tensor_scale,
        scale_dtype,
        zero_point,
    )
    front = front_of(w)
    return QuantizedTensor(*front.quantize(as_own(front, w, "quantize: w"), format, options))


def dequantize(q: QuantizedTensor, dtype: object = None) -> Array:
    """Decode all of `q`, by default to the type that it came from."""
    check_quantized(q, "dequantize")
    name = None if dtype is None else float_name(dtype, "dequantize: dtype")
    return front_of(q._storage).dequantize(q._storage, q._spec, name)


def linear(
    x: Array,
    q: QuantizedTensor,
    bias: Array | None = None,
    precision: str = "exact",
    *,
    grad_precision: str = "exact",
) -> Array:
    """`x @ W.T + bias`, in the type of `x`.

    `precision="fast"` may round the activations to 8 bits; "exact" keeps them in float.
    `grad_precision` is the same choice for the product that gives the gradient of `x`.
    """
    check_quantized(q, "linear")
    text(precision, "linear: precision")
    precision_named(grad_precision, "linear: grad_precision")
    front = front_of(x)
    x, storage = as_own(front, x, "linear: x"), as_own(front, q._storage, "linear: the weight")
    bias = None if bias is None else as_own(front, bias, "linear: bias")
    return front.linear(x, storage, q._spec, bias, precision, grad_precision)


def matmul(x: Array, q: QuantizedTensor, precision: str = "exact") -> Array:
    """`x @ W`, in the type of `x`. This is also the gradient of `linear`."""
    check_quantized(q, "matmul")
    text(precision, "matmul: precision")
    front = front_of(x)
    x, storage = as_own(front, x, "matmul: x"), as_own(front, q._storage, "matmul: the weight")
    return front.matmul(x, storage, q._spec, precision)


def embedding(ids: Array, q: QuantizedTensor, dtype: object = None) -> Array:
    """`W[ids]`, decoding only those rows, by default to the type that `q` came from."""
    check_quantized(q, "embedding")
    name = None if dtype is None else float_name(dtype, "embedding: dtype")
    if isinstance(ids, (list, tuple, int)):
        ids = q._result(as_integers(ids, "embedding: ids"))
    front = front_of(ids)
    storage = as_own(front, q._storage, "embedding: the table")
    return front.embedding(as_own(front, ids, "embedding: ids"), storage, q._spec, name)


def fake_quantize(
    x: Array,
    format: str,
    group_size: int | None = None,
    axis: int | None = -1,
    method: str | None = None,
    *,
    scale_rule: str | None = None,
    tensor_scale: float | None = None,
    role: str = "weight",
) -> Array:
    """Round `x` to the values that `format` can hold, keeping its type. See `quantize`.

    Under PyTorch the gradient passes straight through, except that method "brevitas" has that
    tool's own. There a clipped integer gets none if `role` is "activation" instead of "weight".
    """
    if role not in ("weight", "activation"):
        raise ValueError(f"fake_quantize: role must be 'weight' or 'activation', not {role!r}")
    text(format, "fake_quantize: format")
    options = FakeOptions(format, group_size, axis, method, scale_rule, tensor_scale, role)
    front = front_of(x)
    return front.fake_quantize(as_own(front, x, "fake_quantize: x"), options)
