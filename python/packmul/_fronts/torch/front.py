"""The names that `Front` asks for."""

from operator import index

from packmul._fronts.torch.arrays import (
    dtype_named,
    from_integers,
    from_numpy,
    is_on_host,
    moved,
    owns,
    to_numpy,
)
from packmul._fronts.torch.fake_quantization import fake_quantize
from packmul._fronts.torch.grouped import gmm, tgmm
from packmul._fronts.torch.ops import dequantize, embedding, linear, matmul, plan, quantize

__all__ = [
    "dequantize",
    "dtype_named",
    "embedding",
    "fake_quantize",
    "from_integers",
    "from_numpy",
    "gmm",
    "index",
    "is_on_host",
    "linear",
    "matmul",
    "moved",
    "owns",
    "plan",
    "quantize",
    "tgmm",
    "to_numpy",
]
