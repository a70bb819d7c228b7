"""`packmul quantize --bits`."""

import itertools
import re

import numpy as np
import pytest
import torch
import transformers

from packmul._cli.main import main
from packmul._files.budget import _cheapest
from tiny_models import formats_of, load_exact, logits, save_model

BRIEFLY = ("--calibration-tokens", 512)
IDS = torch.randint(512, (4, 64), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its second block adds little to the result, so errors there matter little."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=256, intermediate_size=256, num_hidden_layers=2,
        num_attention_heads=4, initializer_range=0.05,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    block = model.model.layers[1]
    for layer in (block.self_attn.o_proj, block.mlp.down_proj):
        layer.weight.data /= 30
    folder = tmp_path_factory.mktemp("float")
    model.save_pretrained(folder)
    return folder


def bits_of(out, source):
    files = [out] if out.is_file() else out.glob("*.safetensors")
    count = transformers.AutoModelForCausalLM.from_pretrained(source).num_parameters()
    return 8 * sum(file.stat().st_size for file in files) / count


def divergence(out, source):
    original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected, actual = (logits(m, IDS).log_softmax(-1) for m in (original, load_exact(out)))
    return (expected.exp() * (expected - actual)).sum(-1).mean()


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_is_the_best_there_is(seed):
    random = np.random.default_rng(seed)
    sizes, costs = random.integers(1, 500, (5, 4)), random.random((5, 4))
    most = int(sizes.min(1).sum() + random.integers(1, 1200))
    least = most - 20
    totals = {
        picks: (sizes[range(5), picks].sum(), costs[range(5), picks].sum())
        for picks in itertools.product(range(4), repeat=5)
    }
    below = [picks for picks, (size, _) in totals.items() if size <= most]
    allowed = [picks for picks in below if totals[picks][0] >= least] or below
    best = min(allowed, key=lambda picks: totals[picks][1])
    assert tuple(_cheapest(list(sizes), list(costs), least, most)) == best


@pytest.mark.parametrize(
    ("layout", "bits"),
    [("packmul", 3.3), ("gguf", 4.1), ("mlx", 5), ("gptq", 6.5), ("compressed-tensors", 8)],
)
def test_the_whole_file_is_just_below_the_budget(layout, bits, source, tmp_path, cli):
    out = tmp_path / ("out.gguf" if layout == "gguf" else "out")
    report = cli("quantize", source, out, "--layout", layout, "--bits", bits, *BRIEFLY)
    assert 0.99 * bits <= bits_of(out, source) <= bits
    said = re.search(r"come to ([\d.]+) bits", report)[1]
    assert float(said) == pytest.approx(bits_of(out, source), abs=1e-3)
    model = load_exact(out)
    formats = formats_of(model)
    assert len(set(formats.values())) > 1
    assert re.search(rf"mlp.down_proj.weight +{formats['model.layers.1.mlp.down_proj']}", report)
    if layout in ("gptq", "compressed-tensors"):  # whose readers join these three
        for block in model.model.layers:
            joined = (getattr(block.self_attn, f"{each}_proj").quantized for each in "qkv")
            assert len({(q.format, q.group_size) for q in joined}) == 1


@pytest.mark.parametrize("options", [BRIEFLY, (*BRIEFLY, "--calibrate")], ids=str)
def test_it_beats_one_format_of_the_same_size(options, source, tmp_path, cli):
    uniform = ("--format", "q4_k", "--embedding-format", "q4_k")
    cli("quantize", source, tmp_path / "one", *uniform, *(options if options[2:] else ()))
    bits = bits_of(tmp_path / "one", source)
    cli("quantize", source, tmp_path / "mixed", "--bits", bits, *options)
    assert divergence(tmp_path / "mixed", source) < 0.5 * divergence(tmp_path / "one", source)


def test_a_named_format_that_changes_the_layout_s_version_is_weighed(source, tmp_path, cli):
    named = ("--layout", "gptq", "--override", "*.up_proj=affine4")
    cli("quantize", source, tmp_path, "--bits", 7.5, *named, *BRIEFLY)
    assert 0.99 * 7.5 <= bits_of(tmp_path, source) <= 7.5


def test_named_layers_keep_their_formats_within_the_budget(source, tmp_path, cli):
    named = ("--override", "*.up_proj=nf4", "--embedding-format", "int8", "--skip", "*.0.*.k_proj")
    cli("quantize", source, tmp_path, "--bits", 5.5, *named, *BRIEFLY)
    formats = formats_of(load_exact(tmp_path))
    assert (formats["model.layers.1.mlp.up_proj"], formats["lm_head"]) == ("nf4", "int8")
    assert "model.layers.0.self_attn.k_proj" not in formats
    assert 0.99 * 5.5 <= bits_of(tmp_path, source) <= 5.5


@pytest.mark.parametrize("kind", ["mixtral", "gptoss", "gpt2", "tied", "ragged", "mamba"])
def test_other_architectures(kind, tmp_path, cli):
    source, out = save_model(kind, tmp_path / "float"), tmp_path / "out"
    cli("quantize", source, out, "--bits", 7, "--calibration-tokens", 64)
    assert 6.93 <= bits_of(out, source) <= 7
    assert logits(load_exact(out)).isfinite().all()


def test_more_bits_than_can_be_spent_are_noted(source, tmp_path, capsys):
    assert main(list(map(str, ["quantize", source, tmp_path, "--bits", 12, *BRIEFLY]))) == 0
    assert "no mix of the layout's formats comes within 1% below 12" in capsys.readouterr().err
    assert 8 < bits_of(tmp_path, source) < 9


def test_refusals(source, tmp_path, cli):
    for options, message in [
        (("--bits", 1.5), "too few.*at least 2.2"),
        (("--bits", 3, "--layout", "gptq"), "too few.*stays in float"),
        (("--bits", "nan"), "must be a number of bits"),
        (("--bits", 4, "--format", "nf4"), "leave out --format"),
        (("--bits", 4, "--method", "mlx"), "leave out --method"),
        (("--bits", 5, "--layout", "bitsandbytes"), "the bitsandbytes layout can't"),
        (("--bits", 5, "--effort", "high"), "needs --calibrate"),
        (("--bits", 5, "--device", "tpu"), "--device.*tpu"),
        (("--device", "cpu"), "needs --calibrate or --bits"),
    ]:
        assert re.search(message, cli("quantize", source, tmp_path / "out", *options, fails=True))
        assert not list(tmp_path.iterdir())
