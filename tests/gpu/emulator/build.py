"""Compiles a kernel's source, as the library made it, into a shared library for the emulator.

Given a .cu or .metal file, this prints the library's path. C++ can say all that those languages
do but for three things, which are rewritten: inline PTX, the variable in a block's own memory, and
Metal's attributes. EMULATOR_MUTATION=OLD=>NEW breaks the kernel first, to see that tests notice;
the spaces in OLD match any.
"""

import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
PRODUCTS = ROOT / "build" / "emulator"
COMPILER = os.environ.get("CXX", "c++")

_COMMON = ["-shared", "-fPIC", "-ffp-contract=off", f"-I{HERE}"]
# Fibers change stacks behind the sanitizer's back, so only the bounds check watches those.
_KERNEL = [
    *("-O1", "-nostdinc", "-fno-strict-aliasing", "-fno-gnu-unique", "-fno-exceptions"),
    *("-fsanitize=address,alignment,bounds,shift,signed-integer-overflow,integer-divide-by-zero",),
    *("-fno-sanitize-recover=all", "--param=asan-stack=0", "-fno-sanitize-address-use-after-scope"),
]
_METAL = ["-std=c++14", "-pedantic-errors", "-Werror=double-promotion", f"-I{HERE / 'metal'}"]
_METAL_INPUTS = {
    "threadgroup_position_in_grid": "emulator::position().block",
    "thread_index_in_threadgroup": "at_thread()",
    "simdgroup_index_in_threadgroup": "at_thread() / 32",
}


def runtime():
    sources = [HERE / name for name in ("fibers.cpp", "ptx.cpp", "staging.cpp", "nvidia.cpp")]
    text = "".join(file.read_text() for file in (*sources, ROOT / "src/cuda/api.h"))
    return _compile("runtime", text, ["-std=c++20", "-O2", f"-I{ROOT / 'src'}", *sources], "")


def kernel(file):
    source = file.read_text(encoding="ascii")
    if mutation := os.environ.get("EMULATOR_MUTATION"):
        old, new = mutation.split("=>")
        source = re.sub(r"\s*".join(map(re.escape, old.split())), new, source)
    source = re.sub(
        r"^  (?:__shared__|threadgroup) (\S+) (\w+);",
        r"  static \1 \2; emulator::poison_shared(&\2, sizeof \2);",
        source,
        flags=re.MULTILINE,
    )
    text, options = _cuda(source) if file.suffix == ".cu" else _metal(source)
    return _compile(file.stem, text, [*_KERNEL, *options, "-xc++", "-", "-xnone", runtime()], text)


def _cuda(source):
    source = re.sub(r"extern __shared__ .* (\w+)\[\];", r"void* \1 = emulator::shared();", source)
    source = re.sub(r'asm(?: volatile)?\(\s*((?:"[^"]*"\s*)+)(:[^;]*)\);', _call_for_ptx, source)
    name, parameters = re.search(r"__global__ .* (\w+)\(([^)]*)\) {", source).groups()
    types = [re.sub(r"__restrict__|\w+$", "", each) for each in parameters.split(",")]
    values = [f"*static_cast<{type}*>(given[{i}])" for i, type in enumerate(types)]
    sizes = [f"sizeof({type})" for type in types]
    if "take_turn();" in source:  # only such a kernel may be launched early
        source += 'extern "C" void emulated_takes_turn() {}'
    return f'#include "cuda_builtins.h"\n{source}{_entry(name, values, sizes)}', ["-std=c++20"]


def _call_for_ptx(match):
    text = "".join(re.findall(r'"([^"]*)"', match[1])).rstrip(";")
    instruction, _, places = text.partition(" ")
    operands = re.findall(r'"[=+]?\w"\(([^)]*)\)', match[2])
    values = [operands[int(n)] if mark else n for mark, n in re.findall(r"(%?)(\d+)", places)]
    if shape := re.fullmatch(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.(.*)", instruction):
        count = int(shape[1]) // 2
        sums = ", ".join(f"&{each}" for each in values[:count])
        values[:count] = [f"ptx::Sums{{{count}, {{{sums}}}}}"]
        instruction = f"wgmma.mma_async.{shape[2]}"
    return f"ptx::{re.sub(r'[.:]+', '_', instruction)}({', '.join(values)});" if text else ";"


def _metal(source):
    """Buffer i is the address in `given[i]`. The size of a reference is checked by the caller."""
    name, parameters = re.search(r"kernel void (\w+)\((.*?)\) {", source, re.DOTALL).groups()
    values, sizes = [], {}
    for type, attribute in re.findall(r"([^,]+?)\w+ \[\[(.*?)\]\]", parameters):
        type = type.strip()
        if not (buffer := re.fullmatch(r"buffer\((\d+)\)", attribute)):
            values.append(_METAL_INPUTS[attribute])
        elif type.endswith("&"):
            values.append(f"*static_cast<{type[:-1]}*>(given[{buffer[1]}])")
            sizes[int(buffer[1])] = f"sizeof({type})"
        else:
            values.append(f"static_cast<{type}>(given[{buffer[1]}])")
            sizes[int(buffer[1])] = "1"
    source = re.sub(r" \[\[.*?\]\]", "", source)
    first = (
        '#include "fibers.h"\nstatic unsigned at_thread() { return emulator::position().thread; }'
    )
    return f"{first}\n{source}{_entry(name, values, [sizes[i] for i in range(len(sizes))])}", _METAL


def _entry(name, values, sizes):
    return f"""
extern "C" void emulated_entry(void* const* given) {{ {name}({", ".join(values)}); }}
extern "C" const unsigned long emulated_sizes[] = {{{", ".join(sizes)}, 0}};
"""


def _compile(name, text, arguments, piped):
    headers = sorted([*HERE.glob("*.h"), *HERE.glob("metal/*")])
    recipe = "".join([text, *map(str, arguments), *(file.read_text() for file in headers)])
    library = PRODUCTS / f"{name}.{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        PRODUCTS.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        done = subprocess.run(
            [COMPILER, *_COMMON, *arguments, "-o", partial],
            input=piped,
            capture_output=True,
            text=True,
            env={key: value for key, value in os.environ.items() if key != "LD_PRELOAD"},
        )
        if done.returncode:
            raise SyntaxError(done.stderr[:4000])
        partial.replace(library)
    return library


if __name__ == "__main__":
    print(kernel(Path(sys.argv[1])), end="")
