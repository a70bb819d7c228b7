"""CUDA's kernel for many rows, in each of the ways that a product can be cut into its blocks."""

import functools

import pytest
import torch

import packmul
from comparing import BF16, F16, F32, assert_product, assert_same, uneven
from packmul import _rows
from packmul._fronts.torch.recordings import force_kernel
from test_grouped import check_gmm, check_packed, rows_of
from test_products import check, check_nan_and_inf

pytestmark = pytest.mark.cuda


@pytest.fixture
def device(device, request):
    """The emulator's second device has warpgroups."""
    return torch.device("cuda", 1) if request.config.getoption("emulated") else device


@pytest.fixture(params=["warps", "warpgroups"])
def force(request):
    return functools.partial(force_kernel, "stages", warpgroups=request.param == "warpgroups")


@pytest.mark.parametrize("op", ["linear", "matmul"])
def test_every_format(device, format, op):
    dtype = F16 if format in ("int7", "affine8", "dynamic8") else BF16
    q = packmul.quantize(uneven(144, 768, dtype=dtype), format)
    assert check(device, q, 20, dtype, op) == "stages"


@pytest.mark.parametrize(("rows", "threads"), [(16, 128), (96, 128), (128, 256)])
def test_blocks_that_are_part_full(device, force, rows, threads):
    force(rows=rows, threads=threads)
    q = packmul.quantize(uneven(threads + 16, 200, dtype=BF16), "affine4")
    assert check(device, q, rows + 3, BF16, bias=torch.randn(threads + 16)) == "stages"
    assert check(device, q, rows - 1, BF16, "matmul") == "stages"


def test_more_bands_than_run_together_and_more_steps_than_stages(device, force):
    force(rows=16, slices=1)
    for shape, rows in (((144, 64), 170), ((16, 1600), 3)):
        q = packmul.quantize(uneven(*shape, dtype=BF16), "affine4")
        assert check(device, q, rows, BF16) == "stages"


@pytest.mark.parametrize("slices", [2, 3, 16])
@pytest.mark.parametrize("kernel", ["stages", "fragments"])
def test_slices_of_the_inputs_are_added_in_order(device, kernel, slices):
    force_kernel(kernel, slices=slices)
    q = packmul.quantize(uneven(48, 456, dtype=BF16), "affine4")
    check(device, q, 20, BF16, bias=torch.randn(48).to(BF16))
    check(device, q, 20, BF16, "matmul")
    x, q = torch.randn(20, 456).to(device, BF16), q.to(device)
    assert_same(packmul.linear(x, q), packmul.linear(x, q).cpu())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("affine4", {"group_size": 128, "zero_point": True}),
        ("affine3", {"group_size": 32, "zero_point": True}),
        ("affine4", {"group_size": 16}),
        ("affine4", {"group_size": -1}),
        ("nf4", {"double_quant": True}),
        ("q6_k", {}),
    ],
    ids=str,
)
def test_kinds_of_scales(device, name, options):
    q = packmul.quantize(uneven(48, 512, dtype=F16), name, **options)
    assert check(device, q, 3, F16) in ("fragments", "stages")
    assert check(device, q, 20, F16) == check(device, q, 20, F16, "matmul") == "stages"


def test_an_order_of_columns(device):
    q = packmul.quantize(uneven(64, 256, dtype=F16), "affine4", 64, zero_point=True)
    tensors = {name: torch.as_tensor(each) for name, each in q.to_tensors("gptq_v2").items()}
    tensors["g_idx"] = tensors["g_idx"][torch.randperm(256)]
    q = packmul.from_tensors("gptq_v2", tensors, "affine4", 64)
    assert check(device, q, 3, F16) in ("fragments", "stages")
    assert check(device, q, 20, F16) == "stages"
    check(device, q, 20, F16, "matmul")
    fused = _rows.concatenate([q, q], 128).to(device).to("cpu")
    assert "multiple of 256 rows" in packmul.plan(fused.to(device), 20, dtype=F16).note
    check(device, fused, 20, F16)


@pytest.mark.parametrize(
    ("shape", "group", "reason"),
    [((24, 64), 64, "whole panels"), ((32, 68), 64, "16 bytes"), ((32, 96), 48, "power of two")],
)
def test_the_plan_says_why_another_kernel_runs(device, shape, group, reason):
    q = packmul.quantize(uneven(*shape, dtype=BF16), "affine4", group).to(device)
    for rows in (17, 65, 1536):
        assert reason in packmul.plan(q, rows, dtype=BF16).note


def test_nan_and_inf_reach_their_own_row_only(device, force):
    force()
    q = packmul.quantize(uneven(48, 104, dtype=BF16), "affine4").to(device)
    check_nan_and_inf(device, q)


SIZES = [1, 70, 0, 33]


def test_packed_experts(device, force):
    force()
    q = packmul.quantize(uneven(4, 144, 192, dtype=BF16), "affine4")
    assert packmul.plan(q.to(device), 50, dtype=BF16).kernel == "stages"
    check_packed(device, q, SIZES, BF16)
    check_packed(device, q, SIZES, BF16, transpose=False)


def test_float_experts(device, force):
    force()
    lhs, rhs = torch.randn(sum(SIZES) + 2, 200).to(BF16), torch.randn(4, 200, 136).to(BF16)
    for given, transpose in ((rhs, False), (rhs.mT.contiguous(), True)):
        actual = packmul.gmm(lhs.to(device), given.to(device), SIZES, transpose)
        check_gmm(actual, lhs, rhs.double(), rhs.double().abs(), SIZES)


@pytest.mark.parametrize("lines", [40, 136])
def test_tgmm(device, force, lines):
    force()
    lhs, rhs = (torch.randn(sum(SIZES) + 2, width).to(BF16) for width in (lines, 136))
    actual = packmul.tgmm(lhs.to(device).T, rhs.to(device), SIZES, out_dtype=F32)
    for j, rows in enumerate(rows_of(SIZES)):
        assert_product(actual[j], lhs[rows].T, rhs[rows].double(), rhs[rows].double().abs())
