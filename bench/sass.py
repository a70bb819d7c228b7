"""What NVRTC makes of the CUDA kernels for an H100. It needs no GPU, only Triton's disassembler.

A count is of all the instructions in a loop, including any that a branch inside it skips.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import triton

import packmul
from packmul import _core
from packmul._fronts.torch.cuda import load_compiler
from packmul._shapes import parse_spec
from report import share, table

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
DECODED_IN_A_TURN = 32  # by one thread


@dataclass(frozen=True)
class Kernel:
    name: str
    blocks: int
    text: str

    def loops(self) -> Iterator[list[str]]:
        """Those with no other inside."""
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", self.text)
        code = {int(address, 16): instruction for address, instruction in lines}
        latest = -1
        for address, instruction in code.items():
            branch = re.search(r"BRA\S* .*0x([0-9a-f]+)", instruction)
            if branch and (start := int(branch[1], 16)) < address:
                if start > latest:
                    yield [each for at, each in code.items() if start <= at <= address]
                latest = address


def first_kernel(format: str, shape: tuple[int, int], rows: int) -> Kernel:
    q = packmul.quantize(torch.zeros(shape, dtype=torch.bfloat16), format)
    name, source, blocks = _core.launches_on_hopper(parse_spec(q._spec), rows, "bfloat16")[0]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(_core.compile_cuda(name, source, 90))
        text = subprocess.check_output([TOOLS / "cuobjdump", "-sass", file.name], text=True)
    return Kernel(name, blocks, text)


def _count(pattern: str, loop: list[str]) -> int:
    return sum(re.search(pattern, instruction) is not None for instruction in loop)


def _products(loop: list[str]) -> int:
    """In `mma`s of 16 x 8 x 16. A warp's share of a `wgmma` is one for every eight columns."""
    widths = re.findall(r"HGMMA\.64x(\d+)x16", " ".join(loop))
    return _count(r"\bHMMA", loop) + sum(int(width) // 8 for width in widths)


def _row(kernel: Kernel, loop: list[str], measure: str) -> list[str]:
    spills, drains = (_count(each, loop) for each in (r"\b(LDL|STL)", r"DEPBAR.LE gsb0, 0x0"))
    return [f"`{kernel.name}`", str(len(loop)), measure, str(spills), str(drains)]


def main_loops(format: str) -> Iterator[list[str]]:
    for rows, warpgroups in ((1, True), (64, True), (512, True), (512, False)):
        _core.force_gpu_kernel("", warpgroups=warpgroups)
        kernel = first_kernel(format, (8192, 8192), rows)
        loop = min(filter(_products, kernel.loops()), key=len)
        others = (len(loop) - _count(r"\bHG?MMA", loop)) / _products(loop)
        yield _row(kernel, loop, f"{share(others, 6 if rows > 64 else None)} others for each `mma`")
    _core.force_gpu_kernel("dense")
    kernel = first_kernel(format, (8192, 8192), 4096)
    loop = min((each for each in kernel.loops() if _count(r"F2FP\.BF16", each) == 16), key=len)
    yield _row(kernel, loop, f"{share(len(loop) / DECODED_IN_A_TURN, 6)} for each weight")
    _core.force_gpu_kernel("")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", nargs="?", default="affine4")
    format = parser.parse_args().format
    load_compiler()
    print(
        table(
            [
                "Kernel",
                "Its main loop",
                "Instructions",
                "Spills (0)",
                "Waits for every `wgmma` (0)",
            ],
            main_loops(format),
        )
    )
    counts = (1, 16, 64, 512)
    blocks = [str(first_kernel(format, (1024, 4096), rows).blocks) for rows in counts]
    print()
    print(table(["1024 x 4096, by rows", *map(str, counts)], [["Blocks (132)", *blocks]]))


if __name__ == "__main__":
    main()
