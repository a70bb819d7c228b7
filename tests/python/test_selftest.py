import pytest

import packmul
from packmul._cli import selftest


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(selftest, "_TIMED_SIDE", 256)


def test_every_instruction_set_is_checked_and_timed(cli):
    report = cli("selftest", "--format", "int3")
    assert f"packmul {packmul.__version__}" in report
    for isa in packmul.available_isas():
        part = report.partition(f"\ncpu, {isa},")[2].partition("\n\n")[0]
        assert "right for int3" in part
        assert part.count(" ms (") == 3


def test_a_wrong_result_fails_it(cli, monkeypatch):
    matmul = packmul.matmul
    monkeypatch.setattr(packmul, "matmul", lambda x, q: matmul(x, q) * 1.001)
    assert "the self-test failed on cpu" in cli("selftest", fails=True)
