"""Damaged and hostile checkpoints get a quick, clear error, and ordinary variety just works."""

import json
import os
import re
import resource
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import packmul
from packmul._cli.main import main
from support import CHECKPOINTS, assert_same_tensors
from tiny_models import add_tokenizer, config_of, edited, load_exact, logits, save_model, tensors_of

FLOAT, MLX, NF4 = (
    CHECKPOINTS / f"llama-{name}" for name in ("float", "mlx-4bit", "bnb-nf4-nested")
)
OURS = CHECKPOINTS.parent / "releases/v1"
DOWN = "model.layers.1.mlp.down_proj"
WEIGHTS = "model.safetensors"


@pytest.fixture(autouse=True)
def memory_cap():
    """A gigabyte more than the process has now, besides stacks, which the limit also counts."""
    status = Path("/proc/self/status")
    if not status.exists():
        yield
        return
    used = int(re.search(r"VmData:\s*(\d+)", status.read_text())[1]) << 10
    before = resource.getrlimit(resource.RLIMIT_DATA)
    stack = max(resource.getrlimit(resource.RLIMIT_STACK)[0], 8 << 20)
    stacks = 4 * os.cpu_count() * stack  # for our pool, and those of the libraries
    resource.setrlimit(resource.RLIMIT_DATA, (used + stacks + (1 << 30), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


def rewrite_header(folder, change, padding=0):
    data = (folder / WEIGHTS).read_bytes()
    (length,) = struct.unpack("<Q", data[:8])
    header = json.loads(data[8 : 8 + length])
    change(header)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + padding)
    (folder / WEIGHTS).write_bytes(struct.pack("<Q", len(text)) + text + data[8 + length :])


def truncate(folder):
    os.truncate(folder / WEIGHTS, (folder / WEIGHTS).stat().st_size - 1)


def overstate_header(folder):
    with (folder / WEIGHTS).open("r+b") as file:
        file.write(struct.pack("<Q", 2**60))


def overstate_shape(folder):
    rewrite_header(folder, lambda header: header[f"{DOWN}.weight"].update(shape=[2**30, 2**20]))


def add_vast_empty_tensor(folder):
    vast = {"dtype": "F32", "shape": [0, 2**62], "data_offsets": [0, 0]}
    rewrite_header(folder, lambda header: header.update(vast=vast))


def indexed(shard):
    def change(folder):
        (folder / WEIGHTS).rename(folder.parent / "elsewhere.safetensors")
        index = {"metadata": {}, "weight_map": {f"{DOWN}.weight": shard(folder)}}
        (folder / f"{WEIGHTS}.index.json").write_text(json.dumps(index))

    return change


def in_config(**fields):
    return lambda folder: (folder / "config.json").write_text(
        json.dumps(config_of(folder) | fields)
    )


def in_record(key, **fields):
    def change(folder):
        tensors = tensors_of(folder)
        record = json.dumps(json.loads(tensors[key].tobytes()) | fields).encode()
        copy = edited(
            folder, folder.with_name("copy"), lambda t: t.update({key: np.frombuffer(record, "u1")})
        )
        (copy / WEIGHTS).replace(folder / WEIGHTS)

    return change


def pickled(folder):
    torch.save({}, folder / "pytorch_model.bin")
    (folder / WEIGHTS).unlink()


STATE = f"{DOWN}.weight.quant_state.bitsandbytes__nf4"
NAMED = rf"{WEIGHTS}: {DOWN}.weight"
DAMAGE = {
    "truncated": (FLOAT, truncate, rf"{WEIGHTS} is damaged.* it ends before model\..*weight does"),
    "empty": (MLX, lambda folder: os.truncate(folder / WEIGHTS, 0), f"{WEIGHTS} is damaged"),
    "vast header": (FLOAT, overstate_header, f"{WEIGHTS} is damaged"),
    "vast tensor": (FLOAT, overstate_shape, f"{WEIGHTS} is damaged.* {DOWN}.weight has"),
    "vast empty tensor": (MLX, add_vast_empty_tensor, f"{WEIGHTS}: vast has the absurd shape"),
    "missing shard": (
        FLOAT,
        indexed(lambda _: "a.safetensors"),
        f"a.safetensors, which holds {DOWN}",
    ),
    "shard above": (
        FLOAT,
        indexed(lambda _: "../elsewhere.safetensors"),
        f"index.json puts {DOWN}",
    ),
    "absolute shard": (
        MLX,
        indexed(lambda f: str(f.parent / "elsewhere.safetensors")),
        "outside the folder",
    ),
    "narrower config": (
        FLOAT,
        in_config(intermediate_size=64),
        rf"{WEIGHTS}: model.layers.\d.mlp.* has shape",
    ),
    "vast config": (
        MLX,
        in_config(vocab_size=2**40),
        f"{WEIGHTS}: .*weight has shape",
    ),
    "vast float config": (FLOAT, in_config(vocab_size=2**40), f"{WEIGHTS}: .*weight has shape"),
    "endless layers": (
        FLOAT,
        in_config(num_hidden_layers=10**9),
        "config.json: num_hidden_layers is",
    ),
    "vast state": (NF4, in_record(STATE, shape=[2**25, 2**25]), NAMED),
    "vast blocks": (NF4, in_record(STATE, nested_blocksize=2**62), NAMED),
    "vast spec": (OURS, in_record(f"{DOWN}.weight.spec", shape=[2**25, 2**25]), NAMED),
    "newer tensor": (OURS, in_record(f"{DOWN}.weight.spec", version=3), f"{NAMED}.* has version 3"),
    "newer config": (
        OURS,
        in_config(quantization_config={"quant_method": "packmul", "format_version": 3}),
        "config.json has format_version 3",
    ),
    "pickle": (FLOAT, pickled, "pickled weights are not read"),
}


@pytest.mark.parametrize(("source", "damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named_by_every_reader(source, damage, message, tmp_path, cli):
    folder = edited(source, tmp_path / "model")
    damage(folder)
    writing = ("quantize",) if source == FLOAT else ("convert", "--layout", "float")
    assert re.search(message, cli("inspect", folder, fails=True))
    assert re.search(message, cli(*writing, folder, tmp_path / "out", fails=True))
    assert not (tmp_path / "out").exists()
    with pytest.raises((ValueError, OSError), match=message):
        packmul.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", "{"),
        ("config.json", {"hidden_act": "absent"}),
        ("config.json", {"num_attention_heads": 0}),
        ("config.json", {"hidden_size": "wide"}),
        ("generation_config.json", "[1]"),
        ("tokenizer.json", "{}"),
        ("tokenizer.json", None),
        ("tokenizer_config.json", "{"),
        ("tokenizer_config.json", {"added_tokens_decoder": 3}),
        ("chat_template.jinja", "{% for"),
        (f"{WEIGHTS}.index.json", "{}"),
    ],
    ids=str,
)
def test_commands_that_run_a_model_name_the_file_at_fault(name, content, tmp_path, cli):
    (text := tmp_path / "chat.jsonl").write_text('{"messages": [{"role": "a", "content": "a b"}]}')
    for kind in ("llama", "olmo"):  # for the decoder, and for Transformers
        folder = save_model(kind, tmp_path / kind, max_shard_size="200kB")
        file = add_tokenizer(folder, "{{ messages[0].content }}") / name
        if content is None:
            file.unlink()
        elif isinstance(content, dict):
            file.write_text(json.dumps(json.loads(file.read_text()) | content))
        else:
            file.write_text(content)
        assert name in cli("generate", folder, "--prompt", "w3", fails=True)
    assert name in cli("eval", folder, "--reference", folder, "--text", text, fails=True)
    assert name in cli("quantize", folder, tmp_path / "out", "--calibrate", text, fails=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_fault_in_a_tensor_or_a_setting_gives_the_user_s_own_path(encoding, tmp_path, cli):
    name = "model.layers.0.mlp.up_proj.weight"
    folder = edited(
        FLOAT, tmp_path / "a", lambda t: t.update({name: np.full_like(t[name], np.nan)})
    )
    config = json.loads((add_tokenizer(folder) / "config.json").read_text())
    generate = ("generate", "--prompt", "w3")
    evaluate, quantize = ("eval", "--format", "nf4"), ("quantize", tmp_path / "out")
    for fields, commands, expected in [
        ({}, (generate, evaluate, quantize), f"{folder / WEIGHTS}: {name}"),
        ({"rms_norm_eps": "x"}, (generate, evaluate), f"{folder}/config.json"),
        ({"rope_parameters": {"rope_type": "new"}}, (generate, evaluate), f"can't load {folder} "),
        ({"quantization_config": {"quant_method": "aqlm"}}, (("inspect",), quantize), str(folder)),
    ]:
        (folder / "config.json").write_text(json.dumps(config | fields), encoding)
        for command, *rest in commands:
            assert cli(command, folder, *rest, fails=True).startswith(f"packmul: {expected}")


@pytest.mark.parametrize("kind", ["llama", "olmo"])  # for the decoder, and for Transformers
def test_generate_refuses_a_float_model_that_lacks_a_weight(kind, tmp_path, cli):
    name = "model.layers.1.mlp.down_proj.weight"
    folder = edited(save_model(kind, tmp_path / "a"), tmp_path / "b", lambda t: t.pop(name))
    assert name in cli("generate", add_tokenizer(folder), "--prompt", "w3", fails=True)


def test_an_unforeseen_error_is_one_line_too(cli, monkeypatch):
    monkeypatch.setattr("packmul._cli.inspect._as_text", lambda summary: summary["absent"])
    assert f"unexpected KeyError with {FLOAT}" in cli("inspect", FLOAT, fails=True)


def test_any_architecture_s_shapes_are_checked_on_loading(tmp_path):
    folder = save_model("gpt2", tmp_path / "float")
    packmul.from_pretrained(folder).save_pretrained(tmp_path / "packed")
    for source in (folder, tmp_path / "packed"):
        for i, name in enumerate(("transformer.h.1.ln_1.weight", "transformer.h.1.mlp.c_fc.bias")):
            copy = edited(
                source, tmp_path / f"{source.name}{i}", lambda t, n=name: t.update({n: t[n][:1]})
            )
            with pytest.raises(ValueError, match=rf"{WEIGHTS}: {name} has shape \(1,\)"):
                packmul.from_pretrained(copy)


def test_no_code_or_pickle_is_loaded_unless_asked_for(tmp_path):
    marker = tmp_path / "ran"
    custom = edited(FLOAT, tmp_path / "custom")
    in_config(model_type="custom", auto_map={"AutoConfig": "own.Config"})(custom)
    (custom / "own.py").write_text(f"open({str(marker)!r}, 'w').close()")
    with pytest.raises(ValueError, match="trust_remote_code"):
        packmul.from_pretrained(custom)
    assert not marker.exists()

    for field in (
        {"attn_implementation": "someone/kernel"},
        {"transformers_weights": "adapter_model.bin"},
    ):
        folder = edited(FLOAT, tmp_path / next(iter(field)), config=lambda c, f=field: c.update(f))
        with pytest.raises(ValueError, match=f"config.json: {next(iter(field))}"):
            packmul.from_pretrained(folder)

    source = save_model("llama", tmp_path / "pickled")
    expected = logits(load_exact(source))
    torch.save(
        {k: torch.from_numpy(v) for k, v in tensors_of(source).items()},
        source / "pytorch_model.bin",
    )
    (source / WEIGHTS).unlink()
    assert torch.equal(logits(load_exact(source, use_safetensors=False)), expected)


VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from([0, -1, 3, 2**70, 0.5, "", "mlx", "affine"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["bits", "mode"]), inner)
    ),
    max_leaves=3,
)
KEYS = ["model_type", "dtype", "text_config", "hidden_size", "quantization", "quantization_config"]
SETTINGS = ["bits", "group_size", "mode", "quant_method", "format_version", DOWN]


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2),
    st.dictionaries(st.sampled_from(SETTINGS), VALUES, max_size=2),
)
def test_no_config_gives_a_traceback(tmp_path, capsys, fields, quantization):
    config = config_of(MLX)
    config["quantization"] |= quantization
    shutil.copy(MLX / WEIGHTS, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | fields))
    status = main(["inspect", str(tmp_path)])
    message = capsys.readouterr().err
    assert message.count("\n") == status
    assert not message.startswith("packmul: unexpected")


def with_marks(encoding):
    def change(folder):
        for file in folder.glob("*.json"):
            text = json.dumps(json.loads(file.read_text()), indent=2).replace("\n", "\r\n")
            file.write_bytes(text.encode(encoding))

    return change


def as_hub_cache(folder):
    blobs = folder.parent / "blobs"
    blobs.mkdir()
    for i, file in enumerate(folder.iterdir()):
        file.rename(blobs / str(i))
        file.symlink_to(f"../blobs/{i}")


@pytest.mark.parametrize(
    "change",
    [
        with_marks("utf-8"),
        with_marks("utf-8-sig"),
        with_marks("utf-16"),
        as_hub_cache,
        lambda f: rewrite_header(f, len, 1),
    ],
    ids=["CRLF", "byte-order mark", "UTF-16", "links", "misaligned"],
)
def test_ordinary_variety(change, tmp_path, cli):
    plain = add_tokenizer(save_model("llama", tmp_path / "plain"), None)
    odd = edited(plain, tmp_path / "mod\N{LATIN SMALL LETTER E WITH GRAVE}le [de] test")
    change(odd)
    for source in (plain, odd):
        cli("quantize", source, f"{source}.out", "--format", "NF4")
    assert_same_tensors(tensors_of(Path(f"{odd}.out")), tensors_of(Path(f"{plain}.out")))
    model = load_exact(odd)
    assert torch.equal(logits(model), logits(load_exact(plain)))
    assert model.name_or_path == str(odd)
    for ending in ("", ".out"):
        texts = [
            cli("generate", f"{f}{ending}", "--prompt", "w3", "--max-new-tokens", 3)
            for f in (plain, odd)
        ]
        assert texts[0].splitlines()[0] == texts[1].splitlines()[0]
