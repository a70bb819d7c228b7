"""One linear layer as packmul and its peers run it.

A layer's name is FAMILY:VARIANT. Its step multiplies by `copies` separate copies of the weight, so
that with enough of them the weights come from memory and not from a cache.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml import Graph
from harness import Step

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Problem:
    rows: int
    outputs: int
    inputs: int
    threads: int

    @property
    def copies(self) -> int:
        """A few rows are timed from memory: 24 times a 4096 x 4096 weight, or as many as fit."""
        return min(24 * 4096**2 // (self.outputs * self.inputs), 256) if self.rows <= 16 else 1


def build(name: str, problem: Problem) -> Step:
    random = np.random.default_rng(0)
    w = random.standard_normal((problem.outputs, problem.inputs), np.float32) * np.float32(0.02)
    x = random.standard_normal((problem.rows, problem.inputs), np.float32)
    family, variant = name.split(":")
    step = _FAMILIES[family](variant, w, x, problem)
    # The error against the float product shows that the work is really done.
    expected = x[:8] @ w.T
    error = np.linalg.norm(np.asarray(step.run())[:8] - expected) / np.linalg.norm(expected)
    step.facts["error"] = float(error)
    return step


def _packmul(variant: str, w: Floats, x: Floats, problem: Problem) -> Step:
    """FORMAT/PRECISION, at the format's default group size, with 16-bit affine scales."""
    import packmul

    format, precision = variant.split("/")
    packmul.set_num_threads(problem.threads)
    halves = w.astype(np.float16)
    weights = [packmul.quantize(halves, format) for _ in range(problem.copies)]
    return Step(
        lambda: [packmul.linear(x, q, precision=precision) for q in weights][-1],
        problem.copies,
        {"bytes": weights[0].nbytes},
    )


def _ggml(variant: str, w: Floats, x: Floats, problem: Problem) -> Step:
    """A ggml type, such as q4_0."""
    graph = Graph(variant, w, x, problem.copies, problem.threads)
    return Step(graph.run, problem.copies, {"bytes": graph.weight_bytes})


def _onnxruntime(variant: str, w: Floats, x: Floats, problem: Problem) -> Step:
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

    graph = onnx.helper.make_graph([], "layers", [port("x")], [])
    for i in range(problem.copies):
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
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    facts = {"bytes": float(packed.nbytes + scales.nbytes)}
    return Step(lambda: session.run(None, {"x": x})[0], problem.copies, facts)


def _torch(variant: str, w: Floats, x: Floats, problem: Problem) -> Step:
    """Dense float32 or bfloat16."""
    import torch

    torch.set_num_threads(problem.threads)
    dtype = getattr(torch, variant)
    weights = [torch.tensor(w, dtype=dtype) for _ in range(problem.copies)]
    inputs = torch.tensor(x, dtype=dtype)
    return Step(
        lambda: [torch.nn.functional.linear(inputs, weight) for weight in weights][-1].float(),
        problem.copies,
        {"bytes": weights[0].nbytes},
    )


_FAMILIES = {"packmul": _packmul, "ggml": _ggml, "ort": _onnxruntime, "torch": _torch}
