"""Holding a GPU's results to the promises in docs/arrays.md."""

import torch

import packmul
from packmul._arrays import as_numpy
from support import weight_sizes

F32, F16, BF16 = FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# Half a last place: what narrowing a result, or a weight for the matrix units, may add.
ROUNDING = {F32: 0, F16: 2**-11, BF16: 2**-8}


def uneven(*shape, dtype=F32):
    """Gaussian, with sizes that vary by row and along it, so that a wrong scale shows."""
    sizes = (1 + torch.arange(shape[-1]) // 16 % 5) * (1 + torch.rand(*shape[:-1], 1))
    return (torch.randn(shape) * sizes / 8).to(dtype)


def misaligned(tensor):
    """A copy that starts one element past where an allocation does."""
    room = tensor.new_empty(tensor.numel() + 1)
    return room[1:].view(tensor.shape).copy_(tensor)


def assert_same(actual, expected):
    """In type, shape and every bit, except that any NaN equals any NaN."""
    actual = actual.cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())


def assert_decoded(actual, expected):
    """Metal's compiler is free to fuse a product and a sum, which can move a last place."""
    if actual.device.type == "cuda":
        assert_same(actual, expected)
    else:
        last_place = float(expected.abs().max()) * torch.finfo(expected.dtype).eps
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=last_place)


def decoded(q):
    """The weights of a tensor on the CPU, and the sizes that errors are proportional to."""
    tensors = {name: as_numpy(tensor, name) for name, tensor in q.to_tensors().items()}
    sizes = weight_sizes(packmul.from_tensors("packmul", tensors))
    return packmul.dequantize(q, F32).double(), torch.from_numpy(sizes)


def assert_product(actual, x, weights, sizes, added=0, weights_rounded_to=F32):
    """`actual` is `x @ weights + added` within the bound of `exact`, element by element."""
    expected = x.double() @ weights + added
    bound = (1e-5 + ROUNDING[weights_rounded_to]) * (x.double().abs() @ sizes)
    bound += (ROUNDING[actual.dtype] + 2**-24) * (expected.abs() + bound)
    bound += 2**-25 if actual.dtype == F16 else 0  # half a subnormal
    assert actual.shape == expected.shape
    error = (actual.cpu().double() - expected).abs()
    assert (error <= bound).all(), f"wrong at {(~(error <= bound)).nonzero()[:8].tolist()}"


def weight_rounding(device, dtype):
    """Only CUDA's matrix units round weights."""
    return dtype if device.type == "cuda" else F32
