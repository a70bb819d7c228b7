"""One suite for every GPU back end, on the hardware or, through `run`, on the emulator."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch

import packmul
from packmul._fronts.torch.recordings import force_kernel

sys.path.insert(0, str(Path(__file__).parent))

# Between them, these have every width of plane, kind of element and type of scale.
SOME_FORMATS = [
    *("affine4", "int7", "affine8", "nf4", "mxfp4", "nvfp4", "fp8_e4m3", "dynamic8", "q4_k")
]


KINDS_OF_RUN = {"cuda", "metal", "emulated", "hardware"}


def pytest_addoption(parser):
    parser.addoption("--backend", choices=["cuda", "metal"], default="cuda")
    parser.addoption("--emulated", action="store_true")
    parser.addoption("--every-format", action="store_true")


def pytest_generate_tests(metafunc):
    if "format" in metafunc.fixturenames:
        every = metafunc.config.getoption("every_format")
        metafunc.parametrize("format", packmul.formats() if every else SOME_FORMATS)


def pytest_configure(config):
    for marker in KINDS_OF_RUN:
        config.addinivalue_line("markers", f"{marker}: only for that kind of run")


def pytest_collection_modifyitems(config, items):
    here = {config.getoption("backend"), "emulated" if config.getoption("emulated") else "hardware"}
    elsewhere = KINDS_OF_RUN - here
    items[:] = [item for item in items if not any(map(item.get_closest_marker, elsewhere))]


@pytest.fixture
def device(request):
    kind = {"cuda": "cuda", "metal": "mps"}[request.config.getoption("backend")]
    with contextlib.ExitStack() as stack:
        if request.config.getoption("emulated"):
            from emulator.tensors import pretending

            stack.enter_context(pretending(kind))
        elif not getattr(torch, kind).is_available():
            pytest.exit(f"PyTorch finds no {kind} device; tests/gpu/run uses the emulator", 1)
        torch.manual_seed(0)
        yield torch.device(kind, 0)
    force_kernel("")
