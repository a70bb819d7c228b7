import itertools

import pytest
import torch

import packmul
from comparing import BF16, F16, F32, assert_product, assert_same, decoded, uneven, weight_rounding
from packmul._fronts.torch.recordings import force_kernel

SIZES = [[0, 3, 0, 5, 0], [0, 0, 0, 0, 0], [1, 70, 2, 0, 33]]


def rows_of(sizes):
    edges = [0, *itertools.accumulate(sizes)]
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def check_gmm(actual, lhs, weights, sizes, group_sizes, rounded=F32):
    """`weights` are [matrices, k, n]."""
    actual = actual.cpu()
    for j, rows in enumerate(rows_of(group_sizes)):
        assert_product(actual[rows], lhs[rows], weights[j], sizes[j], 0, rounded)
    assert not actual[sum(group_sizes) :].any()


def check_packed(device, q, group_sizes, dtype, transpose=True):
    weights, sizes = (each.mT if transpose else each for each in decoded(q))
    lhs = torch.randn(sum(group_sizes) + 2, weights.shape[1]).to(dtype)
    on_device = torch.tensor(group_sizes, dtype=torch.int32).to(device)
    actual = packmul.gmm(lhs.to(device), q.to(device), on_device, transpose)
    check_gmm(actual, lhs, weights, sizes, group_sizes, weight_rounding(device, dtype))


def test_every_format(device, format):
    group = {"nvfp4": 16, "mxfp4": 32}.get(format, 64)
    q = packmul.quantize(uneven(5, 36, 128, dtype=F16), format, group)
    check_packed(device, q, SIZES[0], F16 if format in ("int7", "affine8", "dynamic8") else BF16)


@pytest.mark.parametrize(
    "route", ["", "rows", "tiles", pytest.param("fragments", marks=pytest.mark.cuda)]
)
def test_packed_experts_of_awkward_shapes(device, route):
    force_kernel(route)
    for sizes, (outputs, inputs) in zip(SIZES, [(33, 96), (16, 32), (50, 160)], strict=True):
        q = packmul.quantize(uneven(5, outputs, inputs, dtype=F16), "affine4")
        check_packed(device, q, sizes, BF16)
        check_packed(device, q, sizes, BF16, transpose=False)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_groups_along_other_axes(device, axis):
    q = packmul.quantize(uneven(5, 64, 40, dtype=F16), "affine4", axis=axis)
    for transpose in (False, True):
        check_packed(device, q, SIZES[0], F32, transpose)


def test_more_groups_than_threads(device):
    q = packmul.quantize(uneven(300, 4, 64, dtype=F16), "affine4")
    check_packed(device, q, (torch.rand(300) < 0.05).int().tolist(), BF16)


@pytest.mark.parametrize(
    ("left", "right"), [(F32, F32), (BF16, BF16), (F16, F16), (BF16, F32)], ids=str
)
def test_float_matrices(device, left, right):
    for sizes, (k, n) in zip(SIZES, [(7, 200), (1, 1), (160, 72)], strict=True):
        lhs, rhs = torch.randn(sum(sizes) + 2, k).to(left), torch.randn(5, k, n).to(right)
        for given, transpose in ((rhs, False), (rhs.mT.contiguous(), True), (rhs.mT, True)):
            actual = packmul.gmm(lhs.to(device), given.to(device), sizes, transpose)
            check_gmm(actual, lhs, rhs.double(), rhs.double().abs(), sizes)


def test_some_of_the_matrices_and_an_existing_result(device):
    sizes, lhs, existing = [2, 3, 0, 70, 1], torch.randn(80, 64), torch.randn(80, 20)
    q = packmul.quantize(uneven(2, 20, 64, dtype=F16), "affine4")
    for rhs in (q, packmul.dequantize(q, F32)):
        expected = packmul.gmm(lhs, rhs, sizes, True, 1, existing)
        actual = packmul.gmm(lhs.to(device), rhs.to(device), sizes, True, 1, existing.to(device))
        torch.testing.assert_close(actual.cpu(), expected)
        assert_same(actual[5:], existing[5:])


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [("int8", "int8", F32), ("int4", "fp8_e4m3", BF16), ("int8", None, BF16), (None, "int8", F32)],
)
def test_rounded_operands(device, left, right, dtype):
    """Both sides round to the same codes, so only float32 sums differ."""
    lhs, rhs = uneven(108, 200, dtype=dtype), uneven(5, 200, 40, dtype=dtype)
    lhs[7, 3] = torch.nan
    for given, transpose in ((rhs, False), (rhs.mT.contiguous(), True)):
        options = {"lhs_format": left, "rhs_format": right, "out_dtype": F32}
        expected = packmul.gmm(lhs, given, SIZES[2], transpose, **options)
        actual = packmul.gmm(lhs.to(device), given.to(device), SIZES[2], transpose, **options)
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-4, equal_nan=True)


def test_a_rounded_lhs_with_packed_matrices(device):
    lhs, q = uneven(10, 128), packmul.quantize(uneven(5, 20, 128), "int7", -1)
    expected = packmul.gmm(lhs, q, SIZES[0], True, lhs_format="int8")
    actual = packmul.gmm(lhs.to(device), q.to(device), SIZES[0], True, lhs_format="int8")
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_tgmm(device, dtype):
    for sizes, (k, n) in zip(SIZES, [(7, 72), (1, 1), (136, 40)], strict=True):
        m = sum(sizes) + 2
        lhs, rhs, existing = (
            torch.randn(k, m).to(dtype),
            torch.randn(m, n).to(dtype),
            torch.randn(3, k, n),
        )
        for given in (lhs, lhs.T.contiguous().T):
            actual = packmul.tgmm(
                given.to(device), rhs.to(device), sizes, 1, 3, existing.to(device), out_dtype=F32
            )
            for j, rows in enumerate(rows_of(sizes)[1:4]):
                right = rhs[rows].double()
                assert_product(actual[j], lhs[:, rows], right, right.abs(), existing[j].double())


@pytest.mark.parametrize(
    "formats", [{}, {"lhs_format": "int8", "rhs_format": "int8"}], ids=["float", "int8"]
)
def test_gradients_match_those_on_the_cpu(device, formats):
    inputs, grad = (torch.randn(10, 64), torch.randn(5, 64, 24)), torch.randn(10, 24)
    found = []
    for place in ("cpu", device):
        lhs, rhs = (each.to(place).detach().requires_grad_() for each in inputs)
        packmul.gmm(lhs, rhs, SIZES[0], **formats).backward(grad.to(place))
        found.append([lhs.grad.cpu(), rhs.grad.cpu()])
    torch.testing.assert_close(*found, rtol=0, atol=1e-4)
    assert not found[1][1][::2].any()


BAD_SIZES = [[2, -1, 3], [4, 4, 1], [2**62, 2**62, 2**62]]


@pytest.mark.metal
@pytest.mark.parametrize("sizes", BAD_SIZES)
def test_bad_sizes_are_an_error(device, sizes):
    with pytest.raises(ValueError, match=r"negative size|must sum to at most the 8 rows"):
        packmul.gmm(torch.ones(8, 4, device=device), torch.ones(3, 4, 4, device=device), sizes)


@pytest.mark.cuda
@pytest.mark.parametrize("sizes", BAD_SIZES)
def test_bad_sizes_give_nan_and_then_an_error(device, sizes):
    lhs, rhs = torch.ones(8, 64, dtype=BF16, device=device), torch.ones(3, 4, 64, dtype=BF16)
    q = packmul.quantize(rhs.half(), "affine4").to(device)
    for call in (
        lambda: packmul.gmm(lhs, q, sizes, True),
        lambda: packmul.gmm(lhs, rhs.to(device), sizes, True),
        lambda: packmul.tgmm(lhs.T, lhs, sizes),
    ):
        assert call().isnan().all()
        with pytest.raises(ValueError, match="an earlier gmm or tgmm had group_sizes that were"):
            packmul.dequantize(q)
