"""llama.cpp's matrix kernels, called in the libraries that llama-cpp-python builds."""

import ctypes
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FLOAT32 = 0
_TYPE_IDS = {
    "q4_0": 2,
    "q5_1": 7,
    "q8_0": 8,
    "q2_k": 10,
    "q3_k": 11,
    "q4_k": 12,
    "q6_k": 14,
    "iq4_nl": 20,
    "mxfp4": 39,
}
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


class Graph:
    """`x` times each of `copies` quantized copies of `w`."""

    def __init__(
        self, type_name: str, w: NDArray[Any], x: NDArray[Any], copies: int, threads: int
    ) -> None:
        ggml = self._ggml = _Library()
        kind, (outputs, inputs) = _TYPE_IDS[type_name], w.shape
        if inputs % ggml("ggml_blck_size", kind):
            raise ImportError(f"{type_name} can't hold rows of {inputs}")
        blocks = np.empty((outputs, ggml("ggml_row_size", kind, inputs)), np.uint8)
        ggml("ggml_quantize_chunk", kind, w.ctypes.data, blocks.ctypes.data, 0, outputs, inputs, 0)
        self.weight_bytes = blocks.nbytes

        weights, others = (ggml("ggml_init", _ContextSettings(1 << 24, None, True)) for _ in "ab")
        self._graph = ggml("ggml_new_graph", others)
        activations = ggml("ggml_new_tensor_2d", others, _FLOAT32, inputs, len(x))
        contents = {activations: x}
        for _ in range(copies):
            weight = ggml("ggml_new_tensor_2d", weights, kind, inputs, outputs)
            contents[weight] = blocks
            self._product = ggml("ggml_mul_mat", others, weight, activations)
            ggml("ggml_build_forward_expand", self._graph, self._product)

        self._backend = ggml("ggml_backend_cpu_init")
        ggml("ggml_backend_cpu_set_n_threads", self._backend, threads)
        memory = "ggml_backend_cpu_buffer_type"
        if type_name in _INTERLEAVED and ggml.cpu.ggml_cpu_has_avx2():
            memory = "_Z35ggml_backend_cpu_repack_buffer_typev"
        ggml("ggml_backend_alloc_ctx_tensors_from_buft", weights, ggml(memory))
        ggml("ggml_backend_alloc_ctx_tensors", others, self._backend)
        for tensor, array in contents.items():
            ggml("ggml_backend_tensor_set", tensor, array.ctypes.data, 0, array.nbytes)
        self._out = np.empty((len(x), outputs), np.float32)

    def run(self) -> NDArray[Any]:
        out = self._out
        self._ggml("ggml_backend_graph_compute", self._backend, self._graph)
        self._ggml("ggml_backend_tensor_get", self._product, out.ctypes.data, 0, out.nbytes)
        return out
