"""What is taken from a model's folder, and fetched for a name on the Hub."""

import json
import shutil

import pytest
from huggingface_hub.utils import filter_repo_objects
from safetensors.numpy import load_file, save_file

from packmul._files.folder import files_under
from support import CHECKPOINTS, assert_same_tensors
from tiny_models import add_tokenizer, edited, load_exact, logits, save_model, tensors_of

FLOAT = CHECKPOINTS / "llama-float"
CARRIED = (
    *("1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"),
    *("more/3_Dense/pytorch_model.bin", "more/3_Dense/query/config.json"),
    "additional_chat_templates/tools.jinja",
)
UNNEEDED = (
    *("pytorch_model.bin", "2_Dense/pytorch_model.bin", "2_Dense/model.onnx", "onnx/config.json"),
    *("onnx/README.md", "consolidated.safetensors", "model-00001-of-00001.safetensors"),
    "expected.safetensors",
)
SHARDS = ("weights[0].safetensors", "parts/rest.safetensors")


def with_modules(folder, *paths):
    (folder / "modules.json").write_text(json.dumps([{"path": path} for path in paths]))
    return folder


def sharded(folder, shards):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: shards[i % len(shards)] for i, name in enumerate(tensors)}
    for shard in shards:
        (folder / shard).parent.mkdir(exist_ok=True)
        part = {name: tensor for name, tensor in tensors.items() if places[name] == shard}
        save_file(part, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


@pytest.fixture
def source(tmp_path):
    folder = edited(FLOAT, tmp_path / "source")
    with_modules(folder, "", "1_Pooling", "2_Dense", "more/3_Dense/", "4_Normalize")
    for name in (*CARRIED, *UNNEEDED):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return sharded(folder, SHARDS)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folders to serve, by revision. Each is fetched to cache/<commit>, which is its name."""
    revisions = {}

    def download(name, revision, allow_patterns, ignore_patterns):
        folder = (revisions | {each.name: each for each in revisions.values()})[revision or "main"]
        snapshot = tmp_path / "cache" / folder.name
        for file in filter_repo_objects(
            map(str, files_under(folder)),
            allow_patterns=allow_patterns,
            ignore_patterns=ignore_patterns,
        ):
            (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / file, snapshot / file)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return revisions


def names_in(folder):
    return set(map(str, files_under(folder)))


@pytest.mark.parametrize("from_hub", [False, True])
def test_modules_are_carried_and_shards_may_have_any_names(from_hub, source, hub, tmp_path, cli):
    hub["main"] = source
    cli("quantize", FLOAT, tmp_path / "plain")
    cli("quantize", "a/b" if from_hub else source, tmp_path / "packed")
    assert_same_tensors(tensors_of(tmp_path / "packed"), tensors_of(tmp_path / "plain"))
    hub["main"] = tmp_path / "packed"
    cli("convert", "a/b" if from_hub else hub["main"], tmp_path / "back", "--layout", "float")
    for out in (tmp_path / "packed", tmp_path / "back"):
        assert names_in(out) == names_in(tmp_path / "plain") | {"modules.json", *CARRIED}
        assert all((out / name).read_text() == name for name in CARRIED)


@pytest.mark.parametrize("from_hub", [False, True])
def test_a_shard_is_not_taken_for_the_whole_or_for_a_side_file(from_hub, hub, tmp_path, cli):
    source = with_modules(edited(FLOAT, tmp_path / "source"), "1_Pooling")
    hub["main"] = sharded(source, ("model.safetensors", "rest.model", "1_Pooling/more", "last"))
    cli("quantize", FLOAT, tmp_path / "plain")
    cli("quantize", "a/b" if from_hub else source, tmp_path / "packed")
    assert_same_tensors(tensors_of(tmp_path / "packed"), tensors_of(tmp_path / "plain"))
    assert names_in(tmp_path / "packed") == names_in(tmp_path / "plain") | {"modules.json"}


@pytest.mark.parametrize("shards", [SHARDS, ("a.dat", "b"), ("model.safetensors", "b.safetensors")])
def test_transformers_reads_any_shards_too(shards, tmp_path, cli):
    source = add_tokenizer(save_model("olmo", tmp_path / "float"))
    generate = ("generate", source, "--prompt", "w3", "--max-new-tokens", 3, "--quiet")
    expected, text = logits(load_exact(source)), cli(*generate)
    sharded(source, shards)
    assert logits(load_exact(source)).equal(expected)
    assert cli(*generate) == text
    cli("eval", source, "--reference", source, "--max-tokens", 2)
    (source / shards[1]).write_text("damaged")
    assert f"{source / shards[1]} is damaged" in cli(*generate, fails=True)


def test_only_what_is_needed_is_downloaded(source, hub, tmp_path, cli):
    hub["main"] = source
    cli("inspect", "a/b")
    assert not (tmp_path / "cache/source/2_Dense").exists()
    cli("quantize", "a/b", tmp_path / "out")
    assert names_in(source) - names_in(tmp_path / "cache/source") == set(UNNEEDED)


@pytest.mark.parametrize("path", ["../secret", "a/../../secret", "absolute", "link", ".git", 3])
def test_a_module_outside_the_folder_is_refused(path, tmp_path, cli):
    source, secret = edited(FLOAT, tmp_path / "source"), tmp_path / "secret"
    secret.mkdir()
    (source / ".git").mkdir()
    (source / "link").symlink_to(secret)
    with_modules(source, str(secret) if path == "absolute" else path)
    message = cli("quantize", source, tmp_path / "out", fails=True)
    assert "modules.json puts a module outside the folder" in message
    assert not (tmp_path / "out").exists()


def test_modules_are_found_through_a_byte_order_mark(source, tmp_path, cli):
    (source / "modules.json").write_text((source / "modules.json").read_text(), "utf-8-sig")
    cli("quantize", source, tmp_path / "out")
    assert names_in(tmp_path / "out") >= set(CARRIED)


def test_every_command_takes_a_revision(hub, tmp_path, cli):
    hub["v2"] = add_tokenizer(save_model("llama", tmp_path / "float"))
    hub["other"] = add_tokenizer(save_model("olmo", tmp_path / "olmo"))
    hub["packed"] = out = tmp_path / "out"
    cli("quantize", "a/b", out, "--revision", "v2")
    cli("convert", "a/b", tmp_path / "back", "--layout", "float", "--revision", "packed")
    assert "affine4" in cli("inspect", "a/b", "--revision", "packed")
    cli("eval", out, "--reference", "a/b", "--max-tokens", 4, "--revision", "v2")
    for revision in ("v2", "other"):
        cli("generate", "a/b", "--prompt", "w3", "--max-new-tokens", 1, "--revision", revision)
    assert "at revision v3" in cli("inspect", "a/b", "--revision", "v3", fails=True)
    for arguments in (("inspect", out), ("eval", out, "--reference", hub["v2"])):
        assert "is a folder" in cli(*arguments, "--revision", "v2", fails=True)
