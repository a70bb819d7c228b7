"""One layer on a GPU, with bfloat16 activations. Each suite yields the rows of a table."""

import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import packmul
from cuda_timing import Contender, copies, dense, noise, packed, packed_copies
from packmul._fronts.torch.recordings import force_kernel
from report import ratio

SIDE = 8192
Rows = Iterator[list[str]]


def _race(ours: Contender, theirs: Contender, x: Tensor, target: float | None = None) -> str:
    time = ours.microseconds(x)
    return f"{time:.1f} µs, {ratio(theirs.microseconds(x) / time, target)}"


def by_rows() -> Rows:
    w = noise(SIDE, SIDE)
    ours, theirs = packed(w, "affine4"), dense(w)
    gradient = Contender(packmul.matmul, ours.weights)
    their_gradient = Contender(torch.matmul, theirs.weights)
    yield ["8192 x 8192 `affine4`, rows", "Kernel", "`linear` against dense", "`matmul`"]
    for rows in (1, 8, 16, 17, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096):
        x, target = noise(rows, SIDE), 3 if rows <= 16 else 1.5 if rows <= 64 else 0.8
        kernel = packmul.plan(ours.weights[0], rows, dtype=x.dtype).kernel
        yield [
            str(rows),
            kernel,
            _race(ours, theirs, x, target),
            _race(gradient, their_gradient, x),
        ]


def shapes() -> Rows:
    counts = (1, 16, 64, 512)
    yield ["`affine4` against dense, by rows", *map(str, counts)]
    for outputs, inputs in ((1024, 4096), (4096, 4096), (4096, 14336), (28672, 8192)):
        w = noise(outputs, inputs)
        ours, theirs = packed(w, "affine4"), dense(w)
        yield [f"{outputs} x {inputs}", *(_race(ours, theirs, noise(n, inputs)) for n in counts)]


def _act_order(w: Tensor) -> Contender:
    q = packmul.quantize(w.half(), "affine4", 128, zero_point=True).to("cpu")
    tensors = {name: torch.as_tensor(t) for name, t in q.to_tensors("gptq_v2").items()}
    tensors["g_idx"] = tensors["g_idx"][torch.randperm(SIDE)]
    ordered = packmul.from_tensors("gptq_v2", tensors, "affine4", 128)
    return Contender(packmul.linear, packed_copies(ordered))


def formats() -> Rows:
    w, counts = noise(SIDE, SIDE), (1, 16, 64, 512)
    theirs = dense(w)

    def row(name: str, ours: Contender) -> list[str]:
        return [name, *(_race(ours, theirs, noise(rows, SIDE)) for rows in counts)]

    yield ["8192 x 8192 against dense, by rows", *map(str, counts)]
    for format in ("affine8", "nf4", "mxfp4", "nvfp4", "fp8_e4m3", "q4_0", "q4_k", "q6_k"):
        yield row(f"`{format}`", packed(w, format))
    yield row("`nf4`, double-quantized", packed(w, "nf4", double_quant=True))
    yield row("GPTQ", packed(w.half(), "affine4", group_size=128, zero_point=True))
    yield row("GPTQ in act-order", _act_order(w))


def _torchao_int4() -> Contender:
    """The kernel that torchao's int4 weights run on, which is part of PyTorch."""
    codes = torch.randint(256, (SIDE, SIDE // 2), dtype=torch.uint8, device="cuda")

    def make() -> tuple[Tensor, Tensor]:
        return torch._convert_weight_to_int4pack(codes, 8), noise(SIDE // 64, SIDE, 2)

    def product(x: Tensor, weight: tuple[Tensor, Tensor]) -> Tensor:
        return torch._weight_int4pack_mm(x, weight[0], 64, weight[1])

    return Contender(product, copies(make, codes.nbytes))


def _bitsandbytes_nf4(w: Tensor) -> Contender:
    import bitsandbytes as bnb

    def product(x: Tensor, weight: tuple[Tensor, Any]) -> Any:
        return bnb.matmul_4bit(x, weight[0].t(), weight[1])

    def make() -> Any:
        return bnb.functional.quantize_4bit(w, blocksize=64, quant_type="nf4")

    return Contender(product, copies(make, w.nbytes // 4))


def peers() -> Rows:
    w, counts = noise(SIDE, SIDE), (1, 16, 64, 512)
    races = {"`affine4` against torchao's int4": (packed(w, "affine4"), _torchao_int4())}
    if importlib.util.find_spec("bitsandbytes"):
        races["`nf4` against bitsandbytes"] = (packed(w, "nf4"), _bitsandbytes_nf4(w))
    yield ["8192 x 8192, by rows", *map(str, counts)]
    for name, pair in races.items():
        yield [name, *(_race(*pair, noise(rows, SIDE)) for rows in counts)]


def _grouped(experts: int, outputs: int, inputs: int, each: int) -> list[str]:
    w, rows = noise(experts, outputs, inputs), experts * each
    x, grad = noise(rows, inputs), noise(rows, outputs)
    sizes = torch.bincount(torch.randint(experts, (rows,), device="cuda"), minlength=experts).int()
    ends = sizes.cumsum(0, dtype=torch.int32)
    floats, stacks = copies(w.clone, w.nbytes), packed(w, "affine4").weights

    def ours(weights: Any, transpose: bool) -> Contender:
        return Contender(lambda x, w: packmul.gmm(x, w, sizes, transpose), weights)

    forward = Contender(lambda x, w: torch._grouped_mm(x, w.mT, ends), floats)
    backward = Contender(lambda x, w: torch._grouped_mm(x, w, ends), floats)
    tgmm = Contender(lambda x, grad: packmul.tgmm(grad.T, x, sizes), [grad] * 2)
    their_tgmm = Contender(lambda x, grad: torch._grouped_mm(grad.T, x, ends), [grad] * 2)
    return [
        f"{experts} of {outputs} x {inputs}, {each} rows each",
        _race(ours(stacks, True), forward, x, 0.8 if each == 256 else None),
        _race(ours(stacks, False), backward, grad),
        _race(ours(floats, True), forward, x),
        _race(tgmm, their_tgmm, x),
    ]


def experts() -> Rows:
    yield ["Against `torch._grouped_mm`", "`affine4`", "Its gradient", "bfloat16", "`tgmm`"]
    for shape in ((64, 768, 2048), (8, 14336, 4096)):
        for each in (1, 32, 256):
            yield _grouped(*shape, each)


def routes() -> Rows:
    """Where one kernel overtakes another, for the thresholds in src/gpu/route.cpp."""
    ours, counts = packed(noise(SIDE, SIDE), "affine4"), (1, 8, 16, 32, 64, 256, 512, 1024, 2048)
    yield ["8192 x 8192 `affine4`, µs by rows", *map(str, counts)]
    for route in ("rows", "fragments", "stages", "tiles", "dense"):
        force_kernel(route)
        yield [f"`{route}`", *(f"{ours.microseconds(noise(n, SIDE)):.1f}" for n in counts)]
    force_kernel("")
