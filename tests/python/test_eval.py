"""`packmul eval`, against the same measures worked out here."""

import json
import re
import weakref

import pytest
import torch
import transformers

from packmul._cli import evaluate
from packmul._quality.text import Windows
from support import CHECKPOINTS
from tiny_models import add_tokenizer, load_exact, logits, save_model, tensors_of

IDS = torch.randint(96, (75,), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def source(tmp_path):
    return add_tokenizer(save_model("gpt2", tmp_path / "float"))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(f"w{i}" for i in IDS.tolist()))
    return tmp_path / "text.txt"


def test_every_measure(source, text, tmp_path, cli):
    cli("quantize", source, tmp_path / "out", "--format", "affine3")
    arguments = ("eval", tmp_path / "out", "--reference", source, "--text", text)
    summary = json.loads(cli(*arguments, "--json"))

    original = transformers.AutoModelForCausalLM.from_pretrained(source)
    windows = IDS.split(32)  # the model's context
    expected, actual = (
        torch.cat([logits(model, window[None])[0, :-1] for window in windows])
        for model in (original, load_exact(tmp_path / "out"))
    )
    targets = torch.cat([window[1:] for window in windows])
    p, q = (torch.distributions.Categorical(logits=each) for each in (expected, actual))
    nbytes = sum(tensor.nbytes for tensor in tensors_of(tmp_path / "out").values())
    measures = {
        "perplexity": (-q.log_prob(targets)).mean().exp().item(),
        "kl_divergence": torch.distributions.kl_divergence(p, q).mean().item(),
        "top1_agreement": (p.mode == q.mode).float().mean().item(),
        "bits_per_weight": 8 * nbytes / original.num_parameters(),
        "bytes": nbytes,
    }
    (result,) = summary["models"]
    assert {key: result[key] for key in measures} == pytest.approx(measures, rel=1e-4)
    own = (-p.log_prob(targets)).mean().exp().item()
    assert summary["reference"]["perplexity"] == pytest.approx(own, rel=1e-4)
    assert summary["tokens"] == 72
    assert re.search(rf"out +affine3 .* {result['perplexity']:.3f} ", cli(*arguments))
    assert "On 9 tokens" in cli(*arguments, "--max-tokens", 10)


def test_a_float_model_is_left_as_it_is(source, text, cli):
    summary = json.loads(cli("eval", source, "--reference", source, "--text", text, "--json"))
    assert summary["models"] == [summary["reference"]]
    assert (summary["reference"]["kl_divergence"], summary["reference"]["top1_agreement"]) == (0, 1)


def test_formats_are_compared_as_quantize_writes_them(source, tmp_path, cli):
    cli("quantize", source, tmp_path / "out", "--format", "nf4")
    formats = ("--format", "affine2:mlx", "nf4", "int8")
    options = ("--max-tokens", 100, "--json", "--plot", tmp_path / "plot.svg")
    output = cli("eval", tmp_path / "out", "--reference", source, *formats, *options)
    stored, two, four, eight = json.loads(output)["models"]
    assert four == stored | {"name": "nf4"}
    assert two["method"] == "mlx"
    assert two["kl_divergence"] > four["kl_divergence"] > eight["kl_divergence"] > 0
    assert json.loads(cli("eval", source, *formats, *options))["models"] == [two, four, eight]
    assert all(f">{name}<" in (tmp_path / "plot.svg").read_text() for name in ("affine2", "int8"))


def test_another_tool_s_checkpoint(cli):
    model, reference = CHECKPOINTS / "llama-bnb-fp4", CHECKPOINTS / "llama-float"
    table = cli("eval", model, "--reference", reference, "--max-tokens", 20)
    assert re.search(r"llama-bnb-fp4 +fp4 .*\n\nOn 19 tokens of text sampled", table)


def test_sampled_text_follows_the_model_and_its_seed(source):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    model.generation_config.update(repetition_penalty=5.0, do_sample=True, top_k=1)
    first, again, other = (Windows(source).sampled(model, 2048, seed) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    # The surprise of true samples averages to the entropy.
    predicted = torch.distributions.Categorical(logits=logits(model, first)[:, :-1])
    excess = -predicted.log_prob(first[:, 1:]) - predicted.entropy()
    assert excess.mean().abs() < 4 * excess.std() / excess.numel() ** 0.5


def test_samples_start_with_the_openings_that_the_tokenizer_can_spell(source):
    model, maker = transformers.AutoModelForCausalLM.from_pretrained(source), Windows(source)
    openings = ["w5 w6 w7", "w1 unknown", " ".join(["w9"] * 40)]
    passages = maker.sampled(model, 256, 0, 16, openings).view(16, 16).tolist()
    free = maker.sampled(model, 256, 0, 16).view(16, 16).tolist()
    opened = [passage for i, passage in enumerate(passages) if i % 4 != 3]
    assert [passage[:3] for passage in opened[::2]] == [[5, 6, 7]] * 6
    assert [passage[:8] for passage in opened[1::2]] == [[9] * 8] * 6
    assert len({tuple(passage) for passage in opened}) == 12
    assert passages[3::4] == free[3::4]
    assert maker.sampled(model, 256, 0, 16, ["unknown"]).view(16, 16).tolist() == free


def test_every_window_starts_as_the_tokenizer_starts_a_text(source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, bos_token="w1")
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(source)
    words = " ".join(f"w{i}" for i in range(20, 90))
    assert [w[:2].tolist() for w in Windows(source).consecutive(words)] == [
        [1, 20],
        [1, 51],
        [1, 82],
    ]
    assert Windows(source).spread(words, 40)[:, :2].tolist() == [[1, 20], [1, 55]]


def test_failures_are_one_line(source, text, tmp_path, cli):
    (tmp_path / "word").write_text("w5")
    (tmp_path / "folder.svg").mkdir()
    packed = CHECKPOINTS / "llama-mlx-4bit"
    other = transformers.AutoConfig.from_pretrained(source, vocab_size=50)
    transformers.AutoModelForCausalLM.from_config(other).save_pretrained(tmp_path / "other")
    for arguments, message in [
        ((source,), "needs --reference"),
        ((source, "--reference", packed), "must be a float model"),
        ((tmp_path / "other", "--reference", source, "--text", text), "vocabulary of 50, .* 96"),
        ((source, "--format", "afine4"), "did you mean 'affine4'"),
        ((source, "--format", "nf4:serch"), "did you mean 'search'"),
        ((source, "--format", "nf4", "--text", tmp_path / "word"), "at least 2 tokens"),
        ((source, "--format", "nf4", "--plot", tmp_path / "plot.doc"), "must be an .svg"),
        ((source, "--format", "nf4", "--plot", tmp_path / "folder.svg"), "plot to .*folder.svg"),
        ((source, "--format", "nf4", "--encoding", "utf-8"), "needs --text"),
        ((source, "--reference", source, "--group-size", 32), "needs --format"),
    ]:
        assert re.search(message, cli("eval", *arguments, fails=True))


def test_one_model_is_open_at_a_time_and_a_text_in_parts_gives_the_same(tmp_path, cli, monkeypatch):
    source = add_tokenizer(save_model("gpt2", tmp_path / "float"))
    (text := tmp_path / "text.txt").write_text(" ".join(f"w{i * 7 % 96}" for i in range(150)))
    command = ("eval", source, "--format", "nf4", "int3", "--text", text, "--json")
    whole, alive, load = cli(*command), weakref.WeakSet(), evaluate.load_model

    def alone(*arguments):
        assert not alive
        alive.add(model := load(*arguments))
        return model

    monkeypatch.setattr(evaluate, "load_model", alone)
    monkeypatch.setattr("packmul._quality.metrics._SPOOLED_BYTES", 2 * 32 * 96 * 4)
    assert cli(*command) == whole
