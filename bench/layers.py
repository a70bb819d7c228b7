"""One linear layer as packmul and its peers run it. A layer's name is FAMILY:VARIANT.

Up to 16 rows, a step multiplies by many separate copies of the weight in turn, so that they come
from memory and not from a cache.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml import Weights
from harness import Step

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Problem:
    outputs: int
    inputs: int
    threads: int

    @property
    def copies(self) -> int:
        """As many weights as 24 of 4096 x 4096: over 200 MB at 4 bits."""
        return -(-24 * 4096**2 // (self.outputs * self.inputs))


@dataclass(frozen=True)
class Layer:
    # Given activations and a number of copies, makes what multiplies by them and gives a product.
    bind: Callable[[Floats, int], Callable[[], Any]]
    nbytes: int  # of one copy


def build(name: str, problem: Problem, row_counts: Sequence[int]) -> list[Step]:
    random = np.random.default_rng(0)
    w = random.standard_normal((problem.outputs, problem.inputs), np.float32) * np.float32(0.02)
    family, variant = name.split(":")
    layer = _FAMILIES[family](variant, w, problem)
    steps = []
    for rows in row_counts:
        x = random.standard_normal((rows, problem.inputs), np.float32)
        copies = problem.copies if rows <= 16 else 1
        run = layer.bind(x, copies)
        if family != "read":
            _check(name, np.asarray(run())[0], w @ x[0])
        steps.append(Step(run, copies, {"bytes": layer.nbytes}))
    return steps


def _check(name: str, actual: Floats, expected: Floats) -> None:
    """Even one bit leaves a product that points the right way, if the work is really done."""
    if not np.corrcoef(actual, expected)[0, 1] > 0.25:
        raise RuntimeError(f"{name} gives a wrong product")


def _in_turn(
    product: Callable[[Any, Any], Any], weights: Sequence[Any], x: Any, copies: int
) -> Callable[[], Any]:
    return lambda: [product(x, weight) for weight in weights[:copies]][-1]


def _packmul(variant: str, w: Floats, problem: Problem) -> Layer:
    """FORMAT/PRECISION, at the format's default group size, with 16-bit affine scales.

    After that, `/nested` asks for double quantization, `/gptq` for GPTQ's groups of 128 and
    `/ordered` for those in act-order, and `/ISA` for an instruction set.
    """
    import packmul

    format, precision, *extras = variant.split("/")
    packmul.set_isa(next((extra for extra in extras if extra in packmul.available_isas()), None))
    packmul.set_num_threads(problem.threads)
    q = packmul.quantize(w.astype(np.float16), format, double_quant="nested" in extras)
    if {"gptq", "ordered"} & set(extras):
        q = _as_gptq(w, format, "ordered" in extras)
    tensors = q.to_tensors()
    weights = [packmul.from_tensors("packmul", tensors) for _ in range(problem.copies)]
    product = functools.partial(packmul.linear, precision=precision)
    return Layer(functools.partial(_in_turn, product, weights), weights[0].nbytes)


def _as_gptq(w: Floats, format: str, ordered: bool) -> Any:
    import packmul

    order = np.random.default_rng(0).permutation(w.shape[1]) if ordered else np.arange(w.shape[1])
    held = packmul.quantize(w[:, order], format, 128, scale_dtype="float16")
    place = np.argsort(order)
    codes = held.codes()[:, place]
    tensors = {"weight": codes, "weight_scale": held.scales(), "weight_g_idx": place // 128}
    return packmul.from_tensors("compressed-tensors", tensors, format)


def _ggml(variant: str, w: Floats, problem: Problem) -> Layer:
    """A ggml type, such as q4_0."""
    weights = Weights(variant, w, problem.copies, problem.threads)
    return Layer(weights.bind, weights.nbytes)


def _onnxruntime(variant: str, w: Floats, problem: Problem) -> Layer:
    """MatMulNBits at 4 bits in groups of 64, with int8 or float32 activations."""
    import onnx
    import onnxruntime

    groups = w.reshape(problem.outputs, -1, 64)
    scales = np.abs(groups).max(-1, keepdims=True) / 7.5
    codes = np.clip(np.rint(groups / scales) + 8, 0, 15).astype(np.uint8)
    packed = codes[..., ::2] + 16 * codes[..., 1::2]
    settings: dict[str, Any] = {
        "domain": "com.microsoft",
        "N": problem.outputs,
        "K": problem.inputs,
        "bits": 4,
        "block_size": 64,
        "accuracy_level": {"int8": 4, "float32": 0}[variant],
    }

    def port(name: str) -> Any:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)

    @functools.cache
    def session(copies: int) -> Any:
        graph = onnx.helper.make_graph([], "layers", [port("x")], [])
        for i in range(copies):
            # Equal copies would be merged into one, so each has its rows rotated.
            for name, array in ((f"codes{i}", packed), (f"scales{i}", scales[..., 0])):
                graph.initializer.append(onnx.numpy_helper.from_array(np.roll(array, i, 0), name))
            inputs = ["x", f"codes{i}", f"scales{i}"]
            graph.node.append(onnx.helper.make_node("MatMulNBits", inputs, [f"y{i}"], **settings))
            graph.output.append(port(f"y{i}"))
        opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = problem.threads
        # Its threads spin only while it runs, or they would take time from the next contender.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return onnxruntime.InferenceSession(model.SerializeToString(), options)

    def bind(x: Floats, copies: int) -> Callable[[], Any]:
        return lambda: session(copies).run(None, {"x": x})[0]

    return Layer(bind, packed.nbytes + scales.nbytes)


def _torch(variant: str, w: Floats, problem: Problem) -> Layer:
    """Dense float32 or bfloat16."""
    import torch

    torch.set_num_threads(problem.threads)
    dtype = getattr(torch, variant)
    weights = [torch.tensor(w, dtype=dtype) for _ in range(problem.copies)]

    def bind(x: Floats, copies: int) -> Callable[[], Any]:
        run = _in_turn(torch.nn.functional.linear, weights, torch.tensor(x, dtype=dtype), copies)
        return lambda: run().float()

    return Layer(bind, weights[0].nbytes)


def _read(variant: str, w: Floats, problem: Problem) -> Layer:
    """No product: each thread only reads its share of as many bytes as 4-bit weights have."""
    memory = np.ones((problem.threads, problem.copies * w.size // 2 // problem.threads), np.uint8)
    pool = ThreadPoolExecutor(problem.threads)
    return Layer(lambda x, copies: lambda: list(pool.map(np.max, memory)), w.size // 2)


_FAMILIES = {
    "packmul": _packmul,
    "ggml": _ggml,
    "ort": _onnxruntime,
    "torch": _torch,
    "read": _read,
}
