"""Everything that imports PyTorch but not Transformers."""

import ctypes

import torch

from packmul import _core


def _share_threads() -> None:
    """Run our loops on PyTorch's OpenMP threads, which would otherwise spin while ours work.

    The runtime is looked up through PyTorch's own library rather than linked, because a second
    copy means a second pool at best and an abort on macOS. Without one, our own pool serves.
    """
    library = ctypes.CDLL(torch._C.__file__)
    entries = [getattr(library, name, None) for name in ("GOMP_parallel", "omp_get_max_threads")]
    addresses = [entry and ctypes.cast(entry, ctypes.c_void_p).value for entry in entries]
    if addresses[0] and addresses[1]:
        _core.share_threads(addresses[0], addresses[1])


_share_threads()
