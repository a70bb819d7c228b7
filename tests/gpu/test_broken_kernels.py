"""The emulator, the sanitizer and the check on first use can each fail.

A process keeps the kernels that it has compiled, so these run in one of their own.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.emulated

PROGRAM = """
import os, sys, torch, packmul
from emulator.tensors import pretending

device, *cases = sys.argv[1:]
with pretending(device):
    for case in cases:
        format, rows, os.environ["EMULATOR_MUTATION"] = case.split("|")
        q = packmul.quantize(torch.randn(40, 128), format).to(device)
        try:
            packmul.linear(torch.randn(int(rows), 128).to(device), q)
            print("it went unnoticed")
        except RuntimeError as error:
            print(repr(str(error)), flush=True)
"""

# A format, so that each has a kernel of its own; rows; the change; and the kernel that it breaks.
FAULTS = {
    "a read before the writes": (
        "int2",
        1,
        "wait_for_block(); const int row=>const int row",
        "rows",
    ),
    "a write before the reads": (
        "int3",
        20,
        "kSheetStride); wait_for_block(); }=>kSheetStride); }",
        "tiles",
    ),
    "a wrong index": ("int4", 1, "scalings.rows[i % 4],=>scalings.rows[(i + 1) % 4],", "rows"),
}
OVERRUN = "int6|1|least(row, band.count - 1)=>row + 2"


def test_each_fault_is_caught(request, tmp_path):
    backend = request.config.getoption("backend")
    cases = [f"{format}|{rows}|{change}" for format, rows, change, _ in FAULTS.values()]
    done = subprocess.run(
        [
            sys.executable,
            "-c",
            PROGRAM,
            {"cuda": "cuda", "metal": "mps"}[backend],
            *cases,
            "fp4|1|Sums sums=>Oops sums",
            OVERRUN,
        ],
        cwd=Path(__file__).parent,
        env=os.environ | {"EMULATOR_SOURCES": str(tmp_path), "PACKMUL_CACHE": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    *messages, uncompiled = done.stdout.splitlines()
    for message, (format, _, _, kernel) in zip(messages, FAULTS.values(), strict=True):
        assert f"kernel packmul_{kernel}_{format}_" in message
        assert "failed its first check" in message
        assert "Run on the CPU instead" in message
    assert "packmul_rows_fp4_float32_r1_s32 did not compile" in uncompiled
    # What the sanitizer calls it depends on whether the memory beyond was once in use.
    assert re.search(r"SUMMARY: AddressSanitizer: heap-.*packmul_rows_int6_", done.stderr)
