"""The examples in the README and the manual run, with tiny models in place of the Hub's."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import gguf_files
import packmul
from packmul._cli.main import _parser
from tiny_models import add_tokenizer, save_model

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def examples(page, *languages):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in blocks if language in languages]


def pages_with(*languages, but=()):
    names = [name for name, page in PAGES.items() if examples(page, *languages) and name not in but]
    return pytest.mark.parametrize("page", [PAGES[name] for name in names], ids=names)


def given(model):
    """What the examples leave to the reader."""
    experts = torch.randn(3, 64, 32)
    return {
        "packmul": packmul,
        "peft": peft,
        "torch": torch,
        "transformers": transformers,
        **dict.fromkeys(("name", "name_or_folder"), model),
        **dict.fromkeys(("w", "weight"), torch.randn(32, 64)),
        **dict.fromkeys(("x", "lhs"), torch.randn(6, 64)),
        "q": packmul.quantize(torch.randn(32, 64), "affine4"),
        "rhs": experts,
        "experts": packmul.quantize(experts.mT, "affine4"),
        "group_sizes": [1, 0, 5],
        "net": torch.nn.ModuleDict({name: torch.nn.Linear(64, 64) for name in ("body", "head")}),
    }


@pytest.fixture
def one_process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pages_with("python", "sh", but=["gpus.md"])  # which tests/gpu runs
def test_examples_run(page, tmp_path, monkeypatch, cli, one_process_group):
    monkeypatch.chdir(tmp_path)
    model = add_tokenizer(
        save_model("mixtral" if page.stem == "training" else "tied", Path("MODEL")), None
    )
    if page.stem in ("README", "gguf"):  # GGUF needs a vocabulary of a real kind
        shutil.rmtree(model)
        gguf_files.add_tokenizer(
            gguf_files.save("smollm", model, intermediate_size=128), pieces=False
        )
    Path("book.txt").write_text(" ".join(f"w{i * i % 90}" for i in range(300)))
    if page.stem == "migrating":
        for layout in ("mlx", "bitsandbytes"):
            cli("quantize", model, f"their-{layout}-folder", "--layout", layout)
    if page.stem == "quality":
        pytest.importorskip("matplotlib")
        monkeypatch.setattr("packmul._calibration.texts.CALIBRATION_TOKENS", 256)

    names = given(str(model))
    if page.stem == "jax":
        names = {
            name: np.asarray(each) if torch.is_tensor(each) else each
            for name, each in names.items()
        }
    for language, code in examples(page, "python", "sh"):
        code = code.replace(HUB_MODEL, str(model))
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            continue
        for program, *arguments in filter(
            None, (shlex.split(line, comments=True) for line in code.splitlines())
        ):
            if arguments[0] in ("chat", "serve"):  # which run until they are stopped
                _parser().parse_args(arguments)
            elif program == "packmul":
                cli(*arguments)
            elif program == "make":
                assert re.search(
                    rf"^{arguments[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE
                )
            else:
                assert program in ("pip", "cmake", "curl")


@pages_with("cpp")
def test_cpp_examples_compile(page):
    body = "".join(f"{{ {code} }}\n" for _, code in examples(page, "cpp"))
    source = f"""#include <packmul/packmul.h>
void use(float* w, float* x, float* y, int64_t m, int64_t n, int64_t k, void* my_stream,
         const packmul::QuantizedTensor& q, const packmul::lm::Model& model) {{\n{body}}}"""
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'include'}"]
    subprocess.run([*command, "-xc++", "-"], input=source, text=True, check=True)


def test_the_reference_has_every_flag_and_public_name():
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    page = PAGES["commands.md"].read_text() + PAGES["serving.md"].read_text()
    for name, command in commands.choices.items():
        assert f"packmul {name}" in page
        for flag in set(command._option_string_actions) - {"-h", "--help"}:
            assert re.search(rf"`{flag}[` ]", page), flag
    manual = "".join(page.read_text() for page in PAGES.values())
    for name in (*packmul.__all__, *packmul.nn.__all__, *packmul.jax.__all__):
        assert re.search(rf"[`.]{name}\b", manual), name


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
