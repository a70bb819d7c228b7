"""packmul's array functions on `jax.Array`, for use under `jit`, `grad`, `vmap` and `shard_map`.

Importing this makes `QuantizedTensor` a pytree.
"""

from packmul import _extras, _functions, _grouped

_extras.load("jax", needs="jax", purpose="packmul.jax")

from packmul._jax.tracing import traced as _traced  # noqa: E402
from packmul._jax.trees import from_portable, split, to_portable  # noqa: E402

__all__ = [
    "dequantize",
    "embedding",
    "fake_quantize",
    "from_portable",
    "gmm",
    "linear",
    "matmul",
    "quantize",
    "split",
    "tgmm",
    "to_portable",
]

quantize = _traced(_functions.quantize)
dequantize = _traced(_functions.dequantize)
linear = _traced(_functions.linear)
matmul = _traced(_functions.matmul)
embedding = _traced(_functions.embedding)
fake_quantize = _traced(_functions.fake_quantize)
gmm = _traced(_grouped.gmm)
tgmm = _traced(_grouped.tgmm)

_extras.import_after("flax.serialization", "packmul._jax.flax")
