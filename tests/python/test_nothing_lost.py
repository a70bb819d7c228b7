"""An output appears whole or not at all, whatever stops the command."""

import resource
import signal
import subprocess
import sys

import numpy as np
import pytest

import packmul
from packmul._files import destination
from support import CHECKPOINTS, assert_same_tensors
from tiny_models import edited, tensors_of

FLOAT = CHECKPOINTS / "llama-float"

# The command, which sends itself a signal just after its Nth renaming of a file or folder.
STOPPED = """
import os, pathlib, sys
from packmul._cli.main import main

signal, left, *arguments = sys.argv[1:]
left, rename = int(left), pathlib.Path.rename

def rename_and_stop(path, target):
    global left
    result, left = rename(path, target), left - 1
    if left == 0:
        os.kill(os.getpid(), int(signal))
    return result

pathlib.Path.rename = rename_and_stop
sys.exit(main(arguments))
"""


@pytest.mark.parametrize(
    "how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name
)
@pytest.mark.parametrize("renamings", [1, 2, 3], ids=["written", "old moved", "in place"])
def test_a_signal_leaves_the_old_output_or_the_new(how, renamings, tmp_path, cli):
    out = tmp_path / "out"
    cli("quantize", FLOAT, out)
    arguments = [int(how), renamings, "quantize", FLOAT, out, "--format", "nf4", "--overwrite"]
    done = subprocess.run(
        [sys.executable, "-c", STOPPED, *map(str, arguments)], capture_output=True, text=True
    )
    if how == signal.SIGKILL:
        assert done.returncode == -how
        assert "--overwrite" in cli("quantize", FLOAT, out, fails=True)  # which also clears up
    else:
        assert (done.returncode, done.stderr) == (130, "packmul: interrupted\n")
    assert ("nf4" in cli("inspect", out)) == (renamings == 3)
    assert list(tmp_path.iterdir()) == [out]


def test_a_full_disk_leaves_the_old_output(tmp_path, cli):
    out = tmp_path / "out"
    cli("quantize", FLOAT, out)
    before, limits = tensors_of(out), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        message = cli("quantize", FLOAT, out, "--format", "nf4", "--overwrite", fails=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "can't write the weights" in message
    assert_same_tensors(tensors_of(out), before)
    assert list(tmp_path.iterdir()) == [out]


def test_a_running_command_s_work_is_left_alone(tmp_path, cli):
    out = tmp_path / "out"

    def be_overtaken():
        with destination.all_or_nothing(out) as new:
            (new / "slow").touch()
            cli("quantize", FLOAT, out)

    with pytest.raises(FileExistsError, match="made by something else meanwhile") as caught:
        be_overtaken()
    (aside,) = tmp_path.glob("out-*")
    assert str(aside) in str(caught.value)
    assert (aside / "slow").exists()
    assert "affine4" in cli("inspect", out)


def test_what_the_input_links_to_is_not_replaced(tmp_path, cli):
    real, links = edited(FLOAT, tmp_path / "real"), tmp_path / "links"
    links.mkdir()
    for file in real.iterdir():
        (links / file.name).symlink_to(file)
    assert "holds the input" in cli("quantize", links, real, "--overwrite", fails=True)


@pytest.mark.parametrize(
    "name", [".git/HEAD", "adapter_model.safetensors", "notes.md", "old/config.json"]
)
def test_overwrite_deletes_only_a_model_s_own_files(name, tmp_path, cli):
    source, out = edited(FLOAT, tmp_path / "source"), tmp_path / "out"
    (source / "README.md").write_text("A model card.")
    cli("quantize", source, out)
    cli("quantize", source, out, "--overwrite")
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("mine")
    message = cli("quantize", source, out, "--overwrite", fails=True)
    assert f"also holds {name.partition('/')[0]}" in message
    assert (out / name).read_text() == "mine"


def test_a_config_alone_is_not_a_model(tmp_path, cli):
    (tmp_path / "config.json").write_text('{"port": 8080}')
    assert "other than a model" in cli("quantize", FLOAT, tmp_path, "--overwrite", fails=True)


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
