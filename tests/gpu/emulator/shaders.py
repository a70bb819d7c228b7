"""A stand-in for `torch.mps.compile_shader`, which enforces the rules that the real one has."""

import ctypes
import os
from pathlib import Path

import numpy as np
import torch

from emulator import build

MOST_THREADS = 256  # a pipeline that takes many registers gets fewer than Metal's 1024
MOST_BYTES = 4096  # for an argument that is not a tensor
MOST_SHARED_BYTES = 32768


def compile_shader(source):
    name = source.partition("kernel void ")[2].partition("(")[0]
    file = Path(os.environ["EMULATOR_SOURCES"], f"{name}.metal")
    limit = f'static_assert(sizeof(packmul::Shared) <= {MOST_SHARED_BYTES}, "too much memory");\n'
    file.write_text(source + limit, encoding="ascii")
    return type("Library", (), {name: Kernel(ctypes.CDLL(build.kernel(file)))})


class Kernel:
    def __init__(self, library):
        self._library = library
        self._run = ctypes.CDLL(build.runtime()).emulator_run
        self._run.restype = ctypes.c_char_p
        sizes = ctypes.cast(library.emulated_sizes, ctypes.POINTER(ctypes.c_ulong))
        self._sizes = sizes[: next(i for i in range(32) if sizes[i] == 0)]

    def __call__(self, *arguments, threads, group_size):
        assert len(arguments) == len(self._sizes), "argument i binds to buffer i"
        assert 0 < group_size <= MOST_THREADS
        assert 0 < threads < 2**32
        assert threads % group_size == 0, (
            "`threads` counts threads, and a partial group would result"
        )
        bound = [
            _bind(argument, size) for argument, size in zip(arguments, self._sizes, strict=True)
        ]
        addresses = (ctypes.c_void_p * len(bound))(*(address for address, _ in bound))
        error = self._run(
            threads // group_size, group_size, self._library.emulated_entry, addresses
        )
        if error:
            raise RuntimeError(error.decode())


def _bind(argument, size):
    """An address, and what keeps it valid. A tensor's strides and type are not looked at."""
    if isinstance(argument, torch.Tensor):
        assert argument.device.type == "mps", "a tensor that is not on the GPU"
        assert argument.numel() > 0, "an empty tensor has no buffer"
        return argument.data_ptr(), argument
    assert isinstance(argument, list), "None and other objects are refused"
    assert all(type(number) is int for number in argument)
    numbers = np.array(argument, np.int64)
    assert numbers.nbytes == size <= MOST_BYTES
    return numbers.ctypes.data, numbers
