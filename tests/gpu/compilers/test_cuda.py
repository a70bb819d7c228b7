"""NVIDIA's own compiler and headers, which need no GPU."""

import importlib.util
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from packmul import _core
from packmul._fronts.torch.cuda import load_compiler

ROOT = Path(__file__).parents[3]


def lacking(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what}, and CI must have it")
    pytest.skip(what)


@pytest.fixture
def nvrtc(tmp_path, monkeypatch):
    monkeypatch.setenv("PACKMUL_CACHE", str(tmp_path))
    load_compiler()
    try:
        _core.compile_cuda("empty", "", 80)
    except RuntimeError as error:
        lacking(str(error))


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_that_was_emulated_compiles(nvrtc, capability):
    files = sorted(Path(os.environ["EMULATOR_SOURCES"]).glob("*.cu"))
    if capability == 80:  # formats need no instruction that it lacks, so one of each kind will do
        older = (file for file in files if "wgmma.mma" not in file.read_text())
        kinds = {re.sub(r"(_\w+?)_\w+_(b?float\d+)", r"\1\2", file.stem): file for file in older}
        files = list(kinds.values())
    assert files

    def build(file):
        image = _core.compile_cuda(file.stem, file.read_text(), capability)
        assert image.startswith(b"\x7fELF")
        assert file.stem.encode() in image

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, files))


def test_a_gpu_newer_than_the_compiler_gets_ptx(nvrtc):
    assert b".entry later" in _core.compile_cuda(
        "later", 'extern "C" __global__ void later() {}', 990
    )


def test_what_only_the_real_compiler_would_refuse_is_refused(nvrtc):
    source = 'extern "C" __global__ void bad() { asm volatile("no.such.instruction;"); }'
    with pytest.raises(RuntimeError, match="the kernel bad did not compile"):
        _core.compile_cuda("bad", source, 80)


def test_our_declarations_match_nvidia_s_headers():
    nvidia = importlib.util.find_spec("nvidia")
    roots = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
    roots += [
        part
        for folder in (nvidia and nvidia.submodule_search_locations) or ()
        for part in Path(folder).iterdir()
    ]
    folders = [root / "include" for root in roots]
    for header in ("cuda.h", "nvrtc.h", "cublas_api.h", "crt/host_defines.h"):
        if not any((folder / header).exists() for folder in folders):
            lacking(f"{header} is not installed")
    includes = [f"-isystem{folder}" for folder in folders]
    command = [
        os.environ.get("CXX", "c++"),
        "-std=c++20",
        "-fsyntax-only",
        f"-I{ROOT / 'src'}",
        *includes,
    ]
    subprocess.run([*command, Path(__file__).with_name("abi.cpp")], check=True)
