"""Building for Apple silicon, as far as that can be checked without a Mac.

The package `ziglang` holds clang, libc++ and Darwin's C headers. Nothing is linked or run.
"""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import nanobind
import pytest
import ziglang

ROOT = Path(__file__).parents[2]
ZIG = Path(ziglang.__file__).parent
OLDEST_MACOS = "13.3"
SOURCES = sorted(
    str(file.relative_to(ROOT))
    for folder in ("src", "bindings", "examples", "tests/cpp")
    for file in (ROOT / folder).rglob("*.cpp")
)

# What an installed libc++ has in its __config_site. As in Apple's, the availability annotations
# refuse whatever the target's own copy of the library lacks.
CONFIG_SITE = """
#define _LIBCPP_ABI_NAMESPACE __1
#define _LIBCPP_ABI_VERSION 1
#define _LIBCPP_ASSERTION_SEMANTIC_DEFAULT _LIBCPP_ASSERTION_SEMANTIC_IGNORE
#define _LIBCPP_HARDENING_MODE _LIBCPP_HARDENING_MODE_NONE
#define _LIBCPP_HAS_FILESYSTEM 1
#define _LIBCPP_HAS_LOCALIZATION 1
#define _LIBCPP_HAS_MONOTONIC_CLOCK 1
#define _LIBCPP_HAS_RANDOM_DEVICE 1
#define _LIBCPP_HAS_THREADS 1
#define _LIBCPP_HAS_UNICODE 1
#define _LIBCPP_HAS_VENDOR_AVAILABILITY_ANNOTATIONS 1
#define _LIBCPP_HAS_WIDE_CHARACTERS 1
#define _LIBCPP_PSTL_BACKEND_SERIAL
"""


def copy_googletest(folder):
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-xc++", "-M", "-"]
    used = subprocess.check_output(command, input="#include <gtest/gtest.h>", text=True)
    shutil.copytree(re.search(r"(\S+)/gtest\.h", used)[1], folder / "gtest")


def copy_python(folder):
    headers = Path(sysconfig.get_path("include"))
    shutil.copytree(headers, folder, dirs_exist_ok=True)
    # Debian's pyconfig.h only picks the real one, and has none to pick for Darwin.
    real = headers.parent / (sysconfig.get_config_var("MULTIARCH") or "") / headers.name
    if (real / "pyconfig.h").exists():
        shutil.copy(real / "pyconfig.h", folder)


@pytest.fixture(scope="module")
def complaints(tmp_path_factory):
    # These are copied so that the host's own headers, which lie beside them, stay out of reach.
    borrowed = tmp_path_factory.mktemp("headers")
    copy_googletest(borrowed)
    copy_python(borrowed)
    (borrowed / "config_site.h").write_text(CONFIG_SITE)
    darwin = ("libcxx/include", "libcxxabi/include", "include", "libc/include/any-darwin-any")
    system = [*(ZIG / "lib" / folder for folder in darwin), borrowed, nanobind.include_dir()]
    command = [
        *(ZIG / "zig", "clang", "-mcpu=apple-m1", "-std=c++20", "-fsyntax-only", "-nostdinc"),
        *("-Wall", "-Wextra", "-Wshadow", "-Werror", "-Iinclude", "-Isrc"),
        *("-include", "config_site.h", *(f"-isystem{folder}" for folder in system)),
        # Darwin's <math.h> asks for a part of this, after which libc++ would never give the rest.
        *("-include", "__float_float.h"),
    ]

    def of(source):
        target = f"--target=arm64-apple-macos{OLDEST_MACOS}"
        done = subprocess.run([*command, target, source], cwd=ROOT, capture_output=True, text=True)
        assert bool(done.stderr) == bool(done.returncode), done
        return done.stderr

    return of


@pytest.mark.parametrize("source", SOURCES)
def test_a_source_compiles(complaints, source):
    if found := complaints(source):
        pytest.fail(found, pytrace=False)


@pytest.mark.parametrize(
    ("header", "body", "expected"),
    [
        ("algorithm", "return std::min(int64_t{1}, ptrdiff_t{2});", "conflicting types"),
        ("charconv", "float x; std::from_chars(nullptr, nullptr, x);", "introduced in macOS"),
        ("sys/auxv.h", "", "file not found"),
    ],
)
def test_what_only_a_mac_would_refuse_is_refused(complaints, tmp_path, header, body, expected):
    source = tmp_path / "main.cpp"
    source.write_text(f"#include <{header}>\nint main() {{ {body} }}\n")
    assert expected in complaints(source)


@pytest.mark.parametrize("target", ["11.0", "13.2", OLDEST_MACOS, "14.0", ""])
def test_cmake_refuses_a_target_that_is_too_old(tmp_path, target):
    settings = {
        "SYSTEM_NAME": "Darwin",
        "OSX_DEPLOYMENT_TARGET": target,
        "CXX_COMPILER": f"{ZIG / 'zig'};clang;--target=arm64-apple-macos",
        # These stand in for Apple's linker and tools.
        "TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
        "HAVE_LIBC_PTHREAD": "ON",
        **dict.fromkeys(("AR", "RANLIB", "INSTALL_NAME_TOOL"), shutil.which("true")),
    }
    options = [f"-DCMAKE_{name}={value}" for name, value in settings.items()]
    done = subprocess.run(
        ["cmake", "-S", ROOT, "-B", tmp_path, *options], capture_output=True, text=True
    )
    too_old = target in ("11.0", "13.2")
    assert bool(done.returncode) == too_old, done.stderr
    assert (f"packmul needs macOS {OLDEST_MACOS} or later" in done.stderr) == too_old
