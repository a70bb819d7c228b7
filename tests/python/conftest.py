import os

import pytest
from hypothesis import settings

import packmul
from packmul._cli.main import main

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
# Tests run side by side, and PyTorch's idle threads would spin on the cores that others need.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def default_runtime():
    yield
    packmul.set_num_threads(0)
    packmul.set_isa(None)


@pytest.fixture
def cli(capsys):
    """Runs a command that must succeed and returns its output, or with `fails` its one line."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        assert (status != 0) == fails, err
        if fails:
            assert err.count("\n") == 1, err
        return err if fails else out

    return run
