"""PyTorch modules with packed weights, and quantization-aware training."""

from packmul._qat import add_fake_quantization, pack_fake_quantized
from packmul._torch.distributed import data_parallel, gather_adapters
from packmul._torch.layers import Embedding, Linear

__all__ = [
    "Embedding",
    "Linear",
    "add_fake_quantization",
    "data_parallel",
    "gather_adapters",
    "pack_fake_quantized",
]
