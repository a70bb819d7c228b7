import functools
import io
import json
import re

import numpy as np
import pytest

import packmul
from packmul._cli.main import _parser, main
from packmul._files.stores.safetensors import ShardWriter
from support import CHECKPOINTS, assert_same_bits, assert_same_tensors
from tiny_models import add_tokenizer, config_of, edited, save_model, tensors_of

FLOAT = CHECKPOINTS / "llama-float"


def test_quantize_reports_and_carries_side_files(tmp_path, cli):
    source = add_tokenizer(save_model("tied", tmp_path / "modèle à plat"), "{{ 1 }}")
    (source / "pytorch_model.bin").write_bytes(b"weights")
    report = cli(
        "quantize", source, tmp_path / "out", "--format", "NF4", "--skip", "*.0.mlp.up_proj"
    )
    assert {p.name for p in source.iterdir()} - {p.name for p in (tmp_path / "out").iterdir()} == {
        "pytorch_model.bin"
    }
    assert report.splitlines()[:-1] == [
        "Left in float (skipped by '*.0.mlp.up_proj'):",
        "  model.layers.0.mlp.up_proj.weight  32.8 kB",
        "Left in float (a vector, such as a norm or a bias):",
        "  model.layers.*.input_layernorm.weight           512 B  2 tensors",
        "  model.layers.*.post_attention_layernorm.weight  512 B  2 tensors",
        "  model.norm.weight                               256 B",
    ]
    before, after = (
        sum(t.nbytes for t in tensors_of(f).values()) for f in (source, tmp_path / "out")
    )
    assert f"{before / 1000:.1f} kB -> {after / 1000:.1f} kB" in report.splitlines()[-1]


def test_the_summary_hides_only_small_kinds_and_verbose_none(tmp_path, cli):
    source = save_model("gpt2", tmp_path / "float")
    skip = ("--skip", "*.c_*", "*.wpe")
    report = cli("quantize", source, tmp_path / "short", *skip)
    assert report.startswith("Left in float (skipped by '*.c_*'):\n  transformer.h.*.mlp.c_fc.w")
    assert re.search(r"\n  6 more kinds +[\d.]+ kB +10 tensors\nWrote", report)
    report = cli("quantize", source, tmp_path / "long", *skip, "--verbose")
    floats = tensors_of(source).keys() - {"transformer.wte.weight"}
    assert sorted(re.findall(r"^  (\S+)", report, re.MULTILINE)) == sorted(floats)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m out --skip a b", {"skip": ["a", "b"]}),
        ("m out --skip a --skip=b --sk c", {"skip": ["a", "b", "c"]}),
        ("--skip a m out", {"skip": ["a"]}),
        ("--skip a *.b m out --format nf4", {"skip": ["a", "*.b"]}),
        ("--skip a gpt2 out", {"skip": ["a"], "model": "gpt2"}),
        ("--skip a m out --skip b c", {"skip": ["a", "b", "c"]}),
        ("--skip a -- m out", {"skip": ["a"]}),
        ("m --skip a b out", {"skip": ["a", "b"]}),
        ("--skip a m --overwrite out", {"skip": ["a"]}),
        ("--skip m m out", {"skip": ["m"]}),
        ("m out", {"skip": [], "calibrate": None}),
        ("--calibrate m out", {"calibrate": []}),
        ("--calibrate org/name out --skip a b", {"skip": ["a", "b"], "model": "org/name"}),
        ("m --calibrate out", {"calibrate": []}),
        ("--calibrate book m out", {"calibrate": ["book"]}),
        ("--skip a m out --calibrate book", {"calibrate": ["book"], "skip": ["a"]}),
        ("m out --calibrate absent", {"calibrate": ["absent"]}),
        ("m out --d", {"double_quant": True}),
        ("m out --e float", {"embedding_format": "float"}),
        ("eval --format nf4 m", {"models": ["m"], "format": ["nf4"]}),
        ("eval --format nf4 int8:search gpt2", {"models": ["gpt2"]}),
        ("eval --format nf4 m org/name --re r", {"models": ["m", "org/name"], "reference": "r"}),
        ("eval m --format nf4 int8 afine4", {"format": ["nf4", "int8", "afine4"]}),
        ("eval a --json b --text book c", {"models": ["a", "b", "c"]}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_flags_may_come_anywhere(line, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("m", "int8"):
        (tmp_path / folder).mkdir()
    (tmp_path / "book").touch()
    if not line.startswith("eval"):
        line, expected = f"quantize {line}", {"model": "m", "out": "out"} | expected
    found = vars(_parser().parse_args(line.split()))
    assert {key: found[key] for key in expected} == expected


def test_a_flag_s_value_is_not_taken_for_a_forgotten_out(cli):
    for flags in (("--skip", "a"), ("--skip", "a", "*.b"), ("--calibrate", __file__)):
        assert "required: OUT" in cli("quantize", FLOAT, *flags, fails=True)
    assert "OUT is empty" in cli("quantize", FLOAT, "", fails=True)
    assert "required: MODEL" in cli("eval", "--format", "nf4", "int8", fails=True)
    assert "unrecognized arguments: --jsno" in cli("eval", FLOAT, "--jsno", fails=True)
    assert "unrecognized arguments: b" in cli("inspect", FLOAT, "b", fails=True)


@pytest.mark.parametrize("command", ["quantize", "convert", "generate", "eval", "selftest"])
def test_help_lists_the_formats(command, cli):
    assert set(packmul.formats()) <= set(re.findall(r"\w+", cli(command, "--help")))


@pytest.mark.parametrize(
    ("options", "methods"),
    [
        ([], ["search", "search", "search"]),
        (["--method", "metal"], ["metal", None, None]),
    ],
    ids=str,
)
def test_search_is_the_default_unless_a_method_is_named(options, methods, tmp_path, cli):
    cli("quantize", FLOAT, tmp_path, "--override", "*.v_proj=nf4", *options)
    formats = {
        "model.layers.0.self_attn.q_proj.weight": "affine4",
        "model.layers.0.self_attn.v_proj.weight": "nf4",
        "model.embed_tokens.weight": "affine8",
    }
    floats, written = tensors_of(FLOAT), tensors_of(tmp_path)
    for (name, format), method in zip(formats.items(), methods, strict=True):
        expected = packmul.quantize(floats[name], format, method=method).to_tensors()
        assert_same_bits(written[name], expected["weight"], name)
    assert config_of(tmp_path)["quantization_config"]["method"] == methods[0]


def test_shards(tmp_path, cli, monkeypatch):
    cli("quantize", FLOAT, tmp_path / "whole")
    small = functools.partial(ShardWriter, shard_bytes=50_000)
    monkeypatch.setattr("packmul._files.target.ShardWriter", small)
    cli("quantize", FLOAT, tmp_path / "sharded")
    assert len(list((tmp_path / "sharded").glob("model-*-of-00004.safetensors"))) == 4
    assert_same_tensors(tensors_of(tmp_path / "sharded"), tensors_of(tmp_path / "whole"))
    assert cli("inspect", tmp_path / "sharded") == cli("inspect", tmp_path / "whole")
    (tmp_path / "sharded/model-00002-of-00004.safetensors").unlink()
    assert re.search("00002.* is missing", cli("inspect", tmp_path / "sharded", fails=True))


def test_inspect(cli):
    summary = json.loads(cli("inspect", CHECKPOINTS / "llama-mlx-4bit", "--json"))
    assert (summary["layout"], summary["formats"]) == ("mlx", {"affine4": 16, "bfloat16": 5})
    assert summary["parameters"] == sum(tensor.size for tensor in tensors_of(FLOAT).values())
    table = cli("inspect", CHECKPOINTS / "llama-bnb-fp4")
    assert re.search(r"layers.1.mlp.down_proj.weight +128 x 192 +fp4 +64 +14.0 kB", table)


def test_names_from_files_cannot_control_the_terminal(tmp_path, cli):
    folder = edited(FLOAT, tmp_path / "m", lambda t: t.update({"\x1b[2Jx": np.zeros(1, "f")}))
    for output in (cli("inspect", folder), cli("quantize", folder, tmp_path / "out")):
        assert "\\x1b[2Jx" in output


@pytest.mark.parametrize(
    ("template", "prompt_tokens"), [(None, 2), ("w7 {{ messages[0].content }} w8", 4)]
)
def test_generate(template, prompt_tokens, tmp_path, cli):
    source = add_tokenizer(save_model("llama", tmp_path / "float"), template)
    cli("quantize", source, tmp_path / "packed", "--format", "nf4", "--method", "bitsandbytes")
    options = ("--prompt", "w3 w4", "--max-new-tokens", 5)
    text, speed = cli("generate", tmp_path / "packed", *options).splitlines()
    assert re.fullmatch(r"( ?w\d+){5}", text)
    assert re.fullmatch(
        rf"\[{prompt_tokens} prompt tokens .* 5 new tokens at [\d.]+ tokens/s\]", speed
    )
    assert cli("generate", source, "--format", "nf4", *options).startswith(text)


@pytest.mark.parametrize("kind", ["llama", "olmo"], ids=["decoder", "Transformers"])
def test_generate_s_flags(kind, tmp_path, cli, monkeypatch):
    template = "{% for m in messages %}{{ m.content }} w9 {% endfor %}"
    model = add_tokenizer(save_model(kind, tmp_path), template)

    def text(*flags, prompt="w3 w4"):
        return cli("generate", model, "--prompt", prompt, "--max-new-tokens", 8, "--quiet", *flags)

    greedy = text()
    assert re.fullmatch(r"( ?w\d+){8}\n", greedy)
    assert text("--system", "w5") == text("--raw", prompt="w5 w9 w3 w4 w9") != greedy
    stop = greedy[9:14]
    assert text("--stop", "absent", "--stop", stop) == greedy.partition(stop)[0] + "\n"
    hot = ("--temperature", 5, "--seed", 1)
    assert text(*hot) == text(*hot, "--top-k", 50) != text(*hot, "--top-k", 0) != greedy
    assert text(*hot, "--top-k", 1) == text(*hot, "--top-p", 0.001) == greedy
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("w3 w4\r\n".encode(encoding))))
        assert text(prompt="-") == greedy
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("w3 w4".encode("cp500"))))
    assert text("--encoding", "cp500", prompt="-") == greedy
    (model / "generation_config.json").write_text('{"top_k": 1, "do_sample": true}')
    assert text(*hot) == greedy

    for flags, message in [
        (("--encoding", "utf-8"), "needs --prompt -"),
        (("--top-p", 2), "top_p must be from 0 to 1"),
        (("--system", "x", "--raw"), "--raw turns off"),
        (("--prompt", "w3 " * 3000), "has 3001 tokens, but must have from 1 to 2047"),
    ]:
        assert message in cli("generate", model, "--prompt", "w3", *flags, fails=True)


def test_generate_leaves_to_transformers_what_the_decoder_lacks(tmp_path, cli, capsys):
    model = add_tokenizer(save_model("llama", tmp_path / "model"))
    allowed = json.dumps({"suppress_tokens": [i for i in range(96) if i != 7]})
    (edited(model, tmp_path / "w7") / "generation_config.json").write_text(allowed)
    assert main(["generate", str(tmp_path / "w7"), "--prompt", "w3", "--max-new-tokens", "2"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("w7 w7\n")
    assert "through Transformers: the decoder does not implement suppress_tokens" in err

    newer = edited(model, tmp_path / "newer", config=lambda c: c.update(rope_scaling={"type": "x"}))
    assert "rope_type = 'x'" in cli("generate", newer, "--prompt", "w3", fails=True)
    for kind in ("llama", "olmo"):
        whole = add_tokenizer(save_model(kind, tmp_path / kind))
        name = "model.layers.0.mlp.down_proj.weight"
        lacking = edited(whole, tmp_path / f"{kind}-lacking", lambda t, name=name: t.pop(name))
        assert name in cli("generate", lacking, "--prompt", "w3", fails=True)


def test_failures_are_one_line_and_leave_nothing(tmp_path, cli, monkeypatch):
    def spoil(tensors):
        tensors["model.layers.1.self_attn.v_proj.weight"][2, 7] = np.nan

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    nan, cut = edited(FLOAT, tmp_path / "nan", spoil), edited(FLOAT, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((FLOAT / "model.safetensors").read_bytes()[:-9])
    out = tmp_path / "results" / "out"
    out.parent.mkdir()
    for arguments, message in [
        ((tmp_path / "absent", out), "absent: no such folder"),
        (("nobody/nothing", out), "nobody/nothing is not a folder"),
        ((FLOAT, out, "--format", "afine4"), "did you mean 'affine4'"),
        ((FLOAT, out, "--skip", "*.typo"), "matches no module"),
        ((FLOAT, out, "--group-size", "x"), "--group-size"),
        ((nan, out), r"v_proj.weight: .* NaN at index \[2, 7\]"),
        ((nan, out, "--skip", "*.v_proj"), r"v_proj.weight: .* NaN at index \[2, 7\]"),
        ((cut, out), "model.safetensors is damaged"),
        ((CHECKPOINTS / "llama-mlx-4bit", out), "already quantized"),
    ]:
        assert re.search(message, cli("quantize", *arguments, fails=True))
        assert not list(out.parent.iterdir())
    assert "no tokenizer" in cli("generate", FLOAT, "--prompt", "x", fails=True)


def test_an_output_is_replaced_only_when_asked_and_never_the_input(tmp_path, cli):
    source, out = edited(FLOAT, tmp_path / "source"), tmp_path / "out"
    cli("quantize", source, out)
    assert "--overwrite" in cli("quantize", source, out, fails=True)
    cli("quantize", source, out, "--skip", "*.typo", "--overwrite", fails=True)
    assert "affine4" in cli("inspect", out)
    cli("quantize", source, out, "--format", "nf4", "--overwrite")
    assert "nf4" in cli("inspect", out)
    for unsafe in (source, tmp_path):
        assert "holds the input" in cli("quantize", source, unsafe, "--overwrite", fails=True)
