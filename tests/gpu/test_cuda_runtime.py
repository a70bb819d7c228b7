"""Streams, graphs, devices and the cache of compiled kernels."""

import os

import pytest
import torch

import packmul
from comparing import BF16, F16, assert_product, assert_same, decoded, misaligned, uneven
from emulator import tensors
from packmul import _core
from packmul._fronts.torch import recordings
from packmul._fronts.torch.recordings import force_kernel

pytestmark = pytest.mark.cuda


def test_a_graph_follows_group_sizes_that_change(device):
    q = packmul.quantize(uneven(4, 32, 64, dtype=F16), "affine4").to(device)
    lhs, sizes = torch.randn(6, 64).to(device, BF16), torch.tensor([1, 2, 3, 0]).to(device)
    packmul.gmm(lhs, q, sizes, True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = packmul.gmm(lhs, q, sizes, True)
    sizes.copy_(torch.tensor([0, 4, 0, 1]))
    graph.replay()
    assert_same(out, packmul.gmm(lhs, q, [0, 4, 0, 1], True).cpu())


def test_a_decoding_step_of_experts_can_be_captured(device, tmp_path):
    from tiny_models import save_model

    model = packmul.from_pretrained(
        save_model("mixtral", tmp_path), device_map=device, use_kernels=False
    )
    experts = model.model.layers[0].mlp.experts
    inputs = [
        each.to(device) for each in (torch.randn(1, 64), torch.tensor([[3, 1]]), torch.rand(1, 2))
    ]
    experts(*inputs)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert experts(*inputs).shape == (1, 64)


@pytest.mark.emulated
def test_a_kernel_s_first_use_can_not_be_captured(device):
    q = packmul.quantize(uneven(4, 64), "int3", 16).to(device)
    with (
        pytest.raises(RuntimeError, match="make the same call once before capturing"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        packmul.linear(torch.zeros(1, 64, dtype=F16, device=device), q)


def test_the_last_device_works_too(request, device):
    count = 2 if request.config.getoption("emulated") else torch.cuda.device_count()
    last = torch.device("cuda", count - 1)
    q, x = packmul.quantize(uneven(32, 64, dtype=F16), "affine4"), torch.randn(200, 64).to(BF16)
    for rows in (x[:3], x):
        there = packmul.linear(rows.to(last), q.to(last))
        assert there.device == last
        torch.testing.assert_close(there.cpu(), packmul.linear(rows.to(device), q.to(device)).cpu())


@pytest.mark.emulated
def test_work_goes_on_torch_s_stream_and_the_context_is_restored(device):
    q = packmul.quantize(uneven(32, 64, dtype=F16), "affine4")
    for index in (1, 0):
        packmul.dequantize(q.to(index))
        assert tensors.driver().emulator_last_stream() == tensors.stream_of(index)
    with pytest.raises(ValueError, match="no device 2 among the 2"):
        packmul.dequantize(q.to("cuda:2"))
    with pytest.raises(ValueError, match="the last axis"):
        packmul.linear(torch.zeros(1, 3, device=device), q.to(device))
    assert tensors.driver().emulator_context_depth() == 0


@pytest.mark.parametrize(
    ("kernel", "wishes"), [("fragments", {}), ("stages", {"slices": 2}), ("dense", {"panel": 16})]
)
def test_a_recorded_call_takes_other_tensors(device, kernel, wishes):
    force_kernel(kernel, **wishes)
    for turn in range(3):
        q = packmul.quantize(uneven(48, 256, dtype=BF16), "affine4")
        x, bias = torch.randn(3, 256).to(BF16), torch.randn(48)
        there = misaligned(x.to(device)) if turn == 2 else x.to(device)
        weights, sizes = decoded(q)
        actual = packmul.linear(there, q.to(device), bias.to(device))
        assert_product(actual, x, weights.T, sizes.T, bias.double(), BF16)
        assert len(recordings.known) == 1
    with pytest.raises(ValueError, match="bias"):
        packmul.linear(x.to(device), q.to(device), bias[:40].to(device))
    with pytest.raises(ValueError, match="the weight is on cpu"):
        packmul.linear(x.to(device), q, bias.to(device))


SOURCE = 'extern "C" __global__ void nothing(int unused) {}\n'


@pytest.mark.emulated
def test_the_cache_is_used_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("PACKMUL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("EMULATOR_SOURCES", str(tmp_path))

    def compiles():
        (tmp_path / "nothing.cu").unlink(missing_ok=True)
        assert _core.compile_cuda("nothing", SOURCE, 80) == image
        return (tmp_path / "nothing.cu").exists()

    image = _core.compile_cuda("nothing", SOURCE, 80)
    assert not compiles()
    (entry,) = (tmp_path / "cache").iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-5], whole[:-5] + b"12345", b"x" + whole[1:]):
        entry.write_bytes(damaged)
        assert compiles()
        assert entry.read_bytes() == whole
    monkeypatch.setenv("PACKMUL_CACHE", os.devnull)
    assert compiles()


@pytest.mark.emulated
def test_a_compile_error_names_the_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("EMULATOR_SOURCES", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"(?s)the kernel nothing did not compile.*oops"):
        _core.compile_cuda("nothing", SOURCE.replace("{}", "{ oops; }"), 80)
