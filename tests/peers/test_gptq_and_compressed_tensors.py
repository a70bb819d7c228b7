"""What we write for vLLM's users, through those tools' own readers."""

import pytest
import torch
import transformers

from packmul._cli.main import main
from support import CHECKPOINTS
from tiny_models import add_tokenizer, load_exact, logits, save_model


def assert_read_alike(folder, share, **options):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)
    expected = logits(load_exact(folder))
    assert (logits(theirs).float() - expected).norm() <= share * expected.norm()


def write(command, source, folder, options):
    assert main([command, str(source), str(folder), *options.split()]) == 0
    return folder


SYMMETRIC = ["int4", "int8", "fp8_e4m3", "int4 --group-size -1", "int4 --skip *.0.*.q_proj"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, options) for kind in ("llama", "mixtral") for options in SYMMETRIC),
        *(("llama", each) for each in ("affine4", "affine8", "int4 --override *.down_proj=int8")),
        ("mixtral", "int4 --override *.o_proj=int8"),
    ],
)
def test_compressed_tensors(kind, options, tmp_path):
    source = save_model(kind, tmp_path / "float")
    options = f"--layout compressed-tensors --format {options}"
    folder = write("quantize", source, tmp_path / "out", options)
    assert_read_alike(folder, 1e-5, dtype=torch.float32)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_compressed_tensors_of_four_bit_floats(format, tmp_path):
    source = save_model("llama", tmp_path / "float", torch.bfloat16)
    options = f"--layout compressed-tensors --format {format}"
    assert_read_alike(write("quantize", source, tmp_path / "out", options), 0.03)  # in bfloat16


@pytest.mark.parametrize(
    "options",
    [
        *(f"--format {name}" for name in ("int4", "int8", "int2", "affine3", "affine4")),
        "--format int4 --override *.down_proj=int8 --skip *.0.*.q_proj",
    ],
)
def test_gptq(options, tmp_path):
    source = save_model("llama", tmp_path / "float", torch.float16)
    assert_read_by_gptqmodel(
        write("quantize", source, tmp_path / "out", f"--layout gptq {options}")
    )


def test_gptq_in_act_order(tmp_path):
    source = CHECKPOINTS / "llama-gptq-4bit-actorder"
    assert_read_by_gptqmodel(write("convert", source, tmp_path / "out", "--layout gptq"))


def assert_read_by_gptqmodel(folder):
    import gptqmodel

    theirs = gptqmodel.GPTQModel.load(
        str(add_tokenizer(folder)), device="cpu", backend="torch"
    ).model
    expected = logits(load_exact(folder))
    assert (logits(theirs).float() - expected).norm() <= 0.03 * expected.norm()  # in 16 bits
