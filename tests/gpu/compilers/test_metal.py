"""Apple's compiler runs only on Macs. The nearest thing is clang's C++ for OpenCL, which also keeps
the memories apart."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

HEADERS = Path(__file__).parents[1] / "emulator" / "address_spaces"
MAKES_A_STRUCT = re.compile(r"error: .*(constructor|assignment operator|no viable overloaded '=')")


def errors(source, *lacking):
    options = ["-xclcpp", "-cl-std=clc++2021", "-fsyntax-only", "--target=spir64", f"-I{HEADERS}"]
    features = ",".join(f"-__opencl_c_{name}" for name in ("pipes", "device_enqueue", *lacking))
    options += ["-ferror-limit=0", "-Xclang", f"-cl-ext=-cl_khr_fp64,-__opencl_c_fp64,{features}"]
    done = subprocess.run(["clang", *options, "-"], input=source, capture_output=True, text=True)
    found = re.split(r"^(?=.*\berror: )", done.stderr, flags=re.MULTILINE)[1:]
    assert bool(found) == bool(done.returncode), done.stderr
    return found


def complaints(source):
    if shutil.which("clang") is None:
        assert not os.environ.get("CI"), "CI must have clang"
        pytest.skip("clang is not installed")
    # OpenCL's kernels take no references, so the entry point becomes a plain function's caller.
    source = re.sub(r" \[\[.*?\]\]", "", source).replace("Arguments& arguments", "Arguments* given")
    source = source.replace("shared, arguments", "shared, *given")
    # Metal has no generic address space, but without one clang can't make or copy a struct. So
    # those are checked with it, and all else without it too.
    strict = errors(source, "generic_address_space")
    return "".join(errors(source) + [each for each in strict if not MAKES_A_STRUCT.search(each)])


@pytest.fixture
def sources():
    files = sorted(Path(os.environ["EMULATOR_SOURCES"]).glob("*.metal"))
    assert files
    return {file.stem: file.read_text() for file in files}


def test_every_kernel_that_was_emulated_keeps_its_memories_apart(sources):
    for name, source in sources.items():
        assert not (found := complaints(source)), f"{name}:\n{found}"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("const SHARED Table* table;", "const DEVICE Table* table;"),
        ("const DEVICE uint8_t* lines", "const uint8_t* lines"),
        ("const float scaled =", "const double scaled ="),
    ],
)
def test_a_mix_up_is_caught(sources, old, new):
    source = next(source for source in sources.values() if old in source)
    assert not complaints(source)
    assert complaints(source.replace(old, new))
