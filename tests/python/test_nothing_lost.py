"""An output folder has the old model or the new whatever stops the command, and keeps the rest."""

import errno
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import packmul
from packmul._cli.main import main
from packmul._files.destination import WORK, Destination, all_or_nothing
from support import CHECKPOINTS
from tiny_models import edited

FLOAT = CHECKPOINTS / "llama-float"


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def seen(folder):
    """What a reader finds there."""
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if WORK not in name}


def is_tidy(folder):
    return not (folder / WORK).exists() and not any(map(Path.is_symlink, folder.rglob("*")))


MINE = {
    **dict.fromkeys((".git/HEAD", "adapter_model.safetensors", "adapter_config.json"), "mine"),
    **dict.fromkeys(("notes.md", "old/config.json", "model_backup.safetensors"), "mine"),
    **dict.fromkeys(("tokenizer.py", "2_Dense/notes.txt"), "mine"),
}
OLD = {
    "config.json": {"model_type": "old"},
    "model.safetensors.index.json": {
        "weight_map": {"a": "first.safetensors", "b": "parts/b.safetensors", "c": "notes.md"}
    },
    "modules.json": [{"path": "2_Dense"}, {"path": "3_Dense"}],
    **dict.fromkeys(("first.safetensors", "parts/b.safetensors", "tokenizer.json"), "old"),
    **dict.fromkeys(("2_Dense/model.safetensors", "3_Dense/config.json"), "old"),
    **dict.fromkeys(("generation_config.json", "additional_chat_templates/tools.jinja"), "old"),
}
NEW = {
    "config.json": {"model_type": "new"},
    **dict.fromkeys(("model.safetensors", "tokenizer.json", "vocab.txt"), "new"),
    **dict.fromkeys(("1_Pooling/config.json", "2_Dense/model.safetensors"), "new"),
}
STEPS = ("mkdir", "rmdir", "rename", "replace", "link", "symlink", "unlink")


def replace_stepwise(out, after_step, links):
    """Writes NEW, calling `after_step` after each change to a folder."""

    def watched(name, function):
        def call(*arguments, **options):
            if name in ("link", "symlink") and name not in links:
                raise OSError(errno.EPERM, "Operation not permitted")
            function(*arguments, **options)
            after_step()

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        with all_or_nothing(out) as new:
            fill(new, NEW)
            for name in STEPS:
                patch.setattr(os, name, watched(name, getattr(os, name)))


# Python 3.10's pathlib keeps its own references to the functions that are watched.
watches_steps = pytest.mark.skipif(sys.version_info < (3, 11), reason="needs Python 3.11")
file_systems = pytest.mark.parametrize("links", [("link", "symlink"), ("symlink",), ()], ids=str)


@watches_steps
@file_systems
@pytest.mark.parametrize("before", [OLD, {}], ids=["replacing", "first"])
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(before, links, tmp_path, monkeypatch):
    out = fill(tmp_path / "out", MINE | before)
    old, new = seen(out), seen(fill(tmp_path / "new", MINE | NEW))
    states = []

    def keep_state():
        states.append(tmp_path / str(len(states)))
        subprocess.run(["cp", "-a", out, states[-1]], check=True)

    replace_stepwise(out, keep_state, links)
    assert seen(out) == new
    monkeypatch.setattr(os, "fsync", lambda _: None)
    outcomes = []
    for state in states:
        left = seen(state)
        assert left in (old, new) or ("config.json" not in left and "link" not in links)
        Destination(state, overwrite=True).check(None)
        assert seen(state) in ([left] if "config.json" in left else [old, new])
        assert is_tidy(state)
        outcomes.append(seen(state) == new)
    assert outcomes == sorted(outcomes)
    assert outcomes[-1]
    assert not (before and outcomes[0])


@watches_steps
@file_systems
def test_an_interrupt_at_any_step_is_cleared_up_at_once(links, tmp_path):
    old, new = seen(fill(tmp_path / "old", MINE | OLD)), seen(fill(tmp_path / "new", MINE | NEW))
    for last in itertools.count():
        out, steps = fill(tmp_path / str(last), MINE | OLD), itertools.count()

        def interrupt(last=last, steps=steps):
            if next(steps) == last:
                raise KeyboardInterrupt

        try:
            replace_stepwise(out, interrupt, links)
            break
        except KeyboardInterrupt:
            assert seen(out) in (old, new)
            assert is_tidy(out)
    assert last > len(OLD) + len(NEW)


def test_files_are_synced_before_they_take_effect(tmp_path, monkeypatch):
    out, synced = fill(tmp_path, OLD), set()
    old = seen(out)

    def sync(descriptor):
        if seen(out) == old:
            synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", sync)
    with all_or_nothing(out) as new:
        fill(new, NEW)
    assert {(out / name).stat().st_ino for name in (*NEW, ".")} <= synced


# The command, which sends itself a signal just after it has moved something to a given name.
STOPPED = """
import os, pathlib, signal, sys
from packmul._cli.main import main

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
how, name, *arguments = sys.argv[1:]
replace = pathlib.Path.replace

def replace_and_stop(path, target):
    replace(path, target)
    if target.name == name:
        pathlib.Path.replace = replace
        os.kill(os.getpid(), int(how))

pathlib.Path.replace = replace_and_stop
sys.exit(main(arguments))
"""


@pytest.mark.parametrize(
    "how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name
)
@pytest.mark.parametrize(("name", "format"), [("config.json", "affine4"), ("current", "nf4")])
def test_a_signal_leaves_a_model_that_loads(how, name, format, tmp_path, cli):
    out = tmp_path / "out"
    cli("quantize", FLOAT, out)
    arguments = [int(how), name, "quantize", FLOAT, out, "--format", "nf4", "--overwrite"]
    done = subprocess.run(
        [sys.executable, "-c", STOPPED, *map(str, arguments)], capture_output=True, text=True
    )
    assert packmul.from_pretrained(out).model.layers[0].mlp.up_proj.quantized.format == format
    if how == signal.SIGKILL:
        assert done.returncode == -how
        assert "--overwrite" in cli("quantize", FLOAT, out, fails=True)  # which also clears up
    else:
        assert (done.returncode, done.stderr) == (130, "packmul: interrupted\n")
    assert format in cli("inspect", out)
    assert is_tidy(out)


def test_a_full_disk_leaves_things_as_they_were(tmp_path, cli):
    source, out = edited(FLOAT, tmp_path / "source"), tmp_path / "out"
    (source / "README.md").write_bytes(bytes(1_000_000))
    cli("quantize", source, out)
    before, limits = seen(out), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room, place in itertools.product((50_000, 900_000), (out, tmp_path / "new/deep")):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            message = cli("quantize", source, place, "--format", "nf4", "--overwrite", fails=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert "can't write" in message
        assert str(place) in message
    assert seen(out) == before
    assert is_tidy(out)
    assert sorted(tmp_path.iterdir()) == [out, source]


@pytest.mark.parametrize("has_locks", [True, False])
def test_one_run_writes_at_a_time(has_locks, tmp_path, cli, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr("fcntl.flock", unsupported)
    with all_or_nothing(tmp_path) as new:
        fill(new, NEW)
        assert "another run" in cli("quantize", FLOAT, tmp_path, "--overwrite", fails=True)
    assert seen(tmp_path).keys() == NEW.keys()


def test_a_model_that_appears_meanwhile_is_kept_and_so_is_the_result(tmp_path):
    def be_overtaken():
        with all_or_nothing(Destination(tmp_path, overwrite=False)) as new:
            fill(new, NEW)
            fill(tmp_path, OLD)

    with pytest.raises(FileExistsError, match="holds a model") as caught:
        be_overtaken()
    assert seen(Path(str(caught.value).rpartition(" is in ")[2])).keys() == NEW.keys()
    assert (tmp_path / "tokenizer.json").read_text() == "old"


@pytest.mark.parametrize("name", [".", "../link"])
def test_out_stays_the_same_folder_and_its_parent_is_not_written(name, tmp_path, cli, monkeypatch):
    out = fill(tmp_path / "out", {"lost+found/1": "", ".git/HEAD": ""})
    out.chmod(0o750)
    (tmp_path / "link").symlink_to(out)
    monkeypatch.chdir(out)
    before, parent = out.stat(), tmp_path.stat()
    cli("quantize", FLOAT, name)
    cli("quantize", FLOAT, name, "--format", "nf4", "--overwrite")
    assert "nf4" in cli("inspect", out)
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert tmp_path.stat().st_mtime_ns == parent.st_mtime_ns


def test_overwrite_replaces_a_model_s_own_files_and_no_others(tmp_path, cli):
    cli("quantize", FLOAT, tmp_path / "fresh")
    out = fill(tmp_path / "out", MINE | OLD | {"pytorch_model.bin": "", "spiece.model": ""})
    cli("quantize", FLOAT, out, "--overwrite")
    assert seen(out) == seen(fill(tmp_path / "fresh", MINE))
    assert not (out / "3_Dense").exists()


def test_other_files_in_the_way_are_kept(tmp_path, capsys, cli):
    theirs = dict.fromkeys(("README.md", "helper.py", "LICENSE"), "theirs")
    source = fill(edited(FLOAT, tmp_path / "source"), theirs)
    mine = dict.fromkeys(("README.md", "helper.py", "helper.py.old", "vocab.txt"), "mine")
    out = fill(tmp_path / "out", mine | {"LICENSE": "theirs"})
    assert "helper.py is in the model's way" in cli("quantize", source, out, fails=True)
    assert main(["quantize", str(source), str(out), "--overwrite"]) == 0
    notes = capsys.readouterr().err.splitlines()
    assert [note.split()[-1] for note in notes] == ["README.md", "helper.py.old1", "vocab.txt.old"]
    kept = {name for name, content in seen(out).items() if content == b"mine"}
    assert kept == {"README.md", "helper.py.old", "helper.py.old1", "vocab.txt.old"}
    assert (out / "helper.py").read_text() == "theirs"


def test_nothing_is_written_through_a_linked_folder(tmp_path, cli):
    modules = {"modules.json": [{"path": "2_Dense"}], "2_Dense/config.json": "new"}
    source, out = fill(edited(FLOAT, tmp_path / "source"), modules), tmp_path / "out"
    cli("quantize", source, out)
    shutil.rmtree(out / "2_Dense")
    (out / "2_Dense").symlink_to(fill(tmp_path / "shared", {"config.json": "mine"}))
    assert "2_Dense is in the way" in cli("quantize", source, out, "--overwrite", fails=True)
    cli("quantize", FLOAT, out, "--overwrite")
    assert (out / "2_Dense/config.json").read_text() == "mine"


@pytest.mark.parametrize(
    "config", [{"port": 8080}, {"model_type": "forest"}, {"architectures": ["arm64"]}, "{", []]
)
def test_another_program_s_config_is_not_a_model(config, tmp_path, cli):
    before = seen(fill(tmp_path, {"config.json": config}))
    assert "other than a model" in cli("quantize", FLOAT, tmp_path, "--overwrite", fails=True)
    assert seen(tmp_path) == before


def linked(source, folder, link=os.symlink):
    return shutil.copytree(source, folder, copy_function=link)


def test_what_the_input_links_to_is_not_replaced(tmp_path, cli):
    real = edited(FLOAT, tmp_path / "real")
    middle = linked(real, tmp_path / "middle")
    source = linked(middle, tmp_path / "source")
    for out in (real, middle, source):
        assert "holds the input" in cli("quantize", source, out, "--overwrite", fails=True)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_to_the_input_are_replaced_and_not_written_through(link, tmp_path, cli):
    source = edited(FLOAT, tmp_path / "source")
    cli("quantize", source, linked(source, tmp_path / "out", link), "--overwrite")
    assert "affine4" in cli("inspect", tmp_path / "out")
    assert seen(source) == seen(FLOAT)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_signal_ends_a_long_call(threads):
    """Were the call to run to its end, it would raise for the NaN instead."""
    w = np.resize(np.arange(1001, dtype=np.float16), (16384, 4096))
    w[-1, -1] = np.nan
    packmul.set_num_threads(threads)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            packmul.quantize(w, "affine4", method="search")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert caught.value.__context__ is None
