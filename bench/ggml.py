"""llama.cpp's matrix kernels, called in the libraries that llama-cpp-python builds."""

import ctypes
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

_FLOAT32 = 0
# The types that ggml has row-interleaved kernels for on AVX2, which llama.cpp uses by default.
_INTERLEAVED = ("q4_0", "q4_k", "iq4_nl", "mxfp4")
_SILENCE = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *_: None)


class _ContextSettings(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("lazy", ctypes.c_bool))


class _Library:
    """ggml's functions, with every integer and pointer passed as a machine word."""

    def __init__(self) -> None:
        package = importlib.util.find_spec("llama_cpp")
        if package is None or package.origin is None:
            raise ImportError("llama-cpp-python is not installed")
        folder = Path(package.origin).parent / "lib"
        ctypes.CDLL(str(next(folder.glob("libggml-base.*"))), ctypes.RTLD_GLOBAL)
        self.cpu = ctypes.CDLL(str(next(folder.glob("libggml-cpu.*"))))
        if not (self.cpu.ggml_cpu_has_avx2() or self.cpu.ggml_cpu_has_neon()):
            raise ImportError("this ggml has no vector kernels, so it would be no fair peer")
        self.cpu.ggml_log_set(_SILENCE, None)

    def __call__(self, name: str, *arguments: Any) -> int:
        function = self.cpu[name]
        function.restype = ctypes.c_size_t
        return int(function(*(ctypes.c_size_t(a) if isinstance(a, int) else a for a in arguments)))


class Weights:
    """Some quantized copies of `w`."""

    def __init__(self, type_name: str, w: NDArray[Any], copies: int, threads: int) -> None:
        ggml = self._ggml = _Library()
        kind, (self._outputs, inputs) = int(gguf.GGMLQuantizationType[type_name.upper()]), w.shape
        if inputs % ggml("ggml_blck_size", kind):
            raise ImportError(f"{type_name} can't hold rows of {inputs}")
        blocks = np.empty((len(w), ggml("ggml_row_size", kind, inputs)), np.uint8)
        ggml("ggml_quantize_chunk", kind, w.ctypes.data, blocks.ctypes.data, 0, len(w), inputs, 0)
        self.nbytes = blocks.nbytes

        self._backend = ggml("ggml_backend_cpu_init")
        ggml("ggml_backend_cpu_set_n_threads", self._backend, threads)
        memory = "ggml_backend_cpu_buffer_type"
        if type_name in _INTERLEAVED and ggml.cpu.ggml_cpu_has_avx2():
            memory = "_Z35ggml_backend_cpu_repack_buffer_typev"
        context = self._context()
        self._copies = [
            ggml("ggml_new_tensor_2d", context, kind, inputs, len(w)) for _ in range(copies)
        ]
        ggml("ggml_backend_alloc_ctx_tensors_from_buft", context, ggml(memory))
        for copy in self._copies:
            ggml("ggml_backend_tensor_set", copy, blocks.ctypes.data, 0, blocks.nbytes)

    def bind(self, x: NDArray[Any], copies: int) -> Callable[[], NDArray[Any]]:
        """One graph that multiplies `x` by that many of the copies."""
        ggml, context = self._ggml, self._context()
        graph = ggml("ggml_new_graph", context)
        activations = ggml("ggml_new_tensor_2d", context, _FLOAT32, x.shape[1], len(x))
        products = [ggml("ggml_mul_mat", context, w, activations) for w in self._copies[:copies]]
        for product in products:
            ggml("ggml_build_forward_expand", graph, product)
        ggml("ggml_backend_alloc_ctx_tensors", context, self._backend)
        ggml("ggml_backend_tensor_set", activations, x.ctypes.data, 0, x.nbytes)
        out = np.empty((len(x), self._outputs), np.float32)

        def run() -> NDArray[Any]:
            ggml("ggml_backend_graph_compute", self._backend, graph)
            ggml("ggml_backend_tensor_get", products[-1], out.ctypes.data, 0, out.nbytes)
            return out

        return run

    def _context(self) -> int:
        return self._ggml("ggml_init", _ContextSettings(1 << 24, None, True))
