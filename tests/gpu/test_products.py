import pytest
import torch

import packmul
from comparing import BF16, F16, F32, assert_product, assert_same, decoded, misaligned, uneven
from packmul._cli import selftest
from packmul._fronts.torch.recordings import force_kernel

ROUTES = [
    "rows",
    "tiles",
    pytest.param("fragments", marks=pytest.mark.cuda),
    pytest.param("dense", marks=pytest.mark.cuda),
]


def check(device, q, rows, dtype, op="linear", bias=None, moved=lambda x: x):
    """Gives the kernel that ran."""
    weights, sizes = decoded(q)
    if op == "linear":
        weights, sizes = weights.T, sizes.T
    x, there = torch.randn(rows, len(weights)).to(dtype), q.to(device)
    kernel = packmul.plan(there, rows, op=op, dtype=dtype).kernel
    extra = () if bias is None else (bias.to(device),)
    actual = getattr(packmul, op)(moved(x.to(device)), there, *extra)
    assert (actual.device, actual.dtype) == (device, dtype)
    # The kernels for few rows keep integers and minifloats exact.
    exact = kernel == "rows" or (
        kernel == "fragments" and q.format not in ("nf4", "fp4", "dynamic8")
    )
    rounded = F32 if exact or device.type == "mps" else dtype
    assert_product(actual, x, weights, sizes, 0 if bias is None else bias.double(), rounded)
    return kernel


@pytest.mark.parametrize("route", ROUTES)
def test_every_format_on_every_route(device, format, route):
    force_kernel(route)
    group = {"nvfp4": 16, "mxfp4": 32}.get(format, 64)
    dtype = F16 if format in ("int7", "affine8", "dynamic8") else BF16
    for outputs, inputs in ((1, 64), (33, 192), (64, 2240)):
        q = packmul.quantize(uneven(outputs, inputs, dtype=F16), format, group)
        assert check(device, q, 3, dtype) == route


def test_full_tiles_in_both_directions(device, format):
    force_kernel("tiles")
    q = packmul.quantize(uneven(72, 256, dtype=F16), format)
    for op in ("linear", "matmul"):
        check(device, q, 5, BF16 if device.type == "mps" else F32, op)


def test_matmul(device, format):
    q = packmul.quantize(uneven(75, 100, dtype=F16), format, 32)
    check(device, q, 5, F16 if format in ("int7", "affine8", "dynamic8") else BF16, "matmul")


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_any_number_of_rows(device, dtype):
    q = packmul.quantize(uneven(48, 128, dtype=F16), "affine4")
    kernels = {
        check(device, q, rows, dtype, bias=torch.randn(48).to(dtype) if rows % 2 else None)
        for rows in (1, 2, 5, 8, 9, 17, 33, 65, 130, 200)
    }
    on_cuda = {"rows", "tiles", "dense"} if dtype == F32 else {"fragments", "stages"}
    assert kernels == (on_cuda if device.type == "cuda" else {"rows", "tiles"})
    check(device, q, 200, dtype, "matmul")


@pytest.mark.parametrize("route", ROUTES)
def test_awkward_shapes_and_groups(device, route):
    force_kernel(route)
    general = route in ("tiles", "dense")  # the others need groups on multiples of 16 inputs
    for shape, options, fits in [
        ((7, 7), {}, route != "fragments"),
        ((4, 200), {}, True),
        ((33, 576), {"group_size": 128}, True),
        ((36, 4304), {"group_size": 96}, True),
        ((32, 96), {"group_size": -1}, True),
        ((35, 96), {"group_size": 7}, general),
        ((40, 96), {"group_size": 64, "axis": None}, True),
        ((40, 101), {"group_size": 64, "axis": None}, general),
        ((128, 40), {"group_size": 64, "axis": 0}, general),
    ]:
        q = packmul.quantize(uneven(*shape, dtype=F16), "affine4", **options)
        assert (check(device, q, 3, BF16, bias=torch.randn(shape[0])) == route) == fits, shape
        turned = general or options.get("axis") == 0
        assert (check(device, q, 3, BF16, "matmul") == route) == turned, shape


@pytest.mark.parametrize("route", ROUTES)
def test_double_quantization(device, route):
    force_kernel(route)
    for inputs in (320, 352):  # in the second, groups straddle rows
        q = packmul.quantize(uneven(70, inputs), "nf4", axis=None, double_quant=True)
        assert check(device, q, 3, BF16) == route


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["affine8", "affine3", "mxint8"])
def test_integers_reach_tensor_cores_exactly_in_bfloat16(device, name):
    assert (
        check(device, packmul.quantize(uneven(32, 128, dtype=BF16), name), 3, BF16) == "fragments"
    )


def test_activations_in_any_arrangement(device):
    q = packmul.quantize(uneven(40, 128, dtype=F16), "affine4")
    for moved in (
        misaligned,
        lambda x: x.T.contiguous().T,
        lambda x: x.repeat_interleave(2, 0)[::2],
    ):
        check(device, q, 3, BF16, moved=moved)
    x = torch.randn(2, 3, 128).to(device)
    whole = packmul.linear(x.flatten(0, 1), q.to(device)).cpu()
    assert_same(packmul.linear(x, q.to(device)), whole.view(2, 3, 40))


def check_nan_and_inf(device, q):
    x = torch.randn(4, 104).to(BF16)
    clean = packmul.linear(x.to(device), q).cpu()
    x[1, 0], x[2, 103] = torch.nan, torch.inf
    actual = packmul.linear(x.to(device), q).cpu()
    assert not actual[1:3].isfinite().any()
    assert_same(actual[::3], clean[::3])


@pytest.mark.parametrize("route", ROUTES)
def test_nan_and_inf_reach_their_own_row_only(device, route):
    force_kernel(route)
    check_nan_and_inf(device, packmul.quantize(uneven(40, 104, dtype=F16), "affine4").to(device))


@pytest.mark.parametrize("route", ROUTES)
def test_sums_are_float32(device, route):
    force_kernel(route)
    w = torch.cat([torch.ones(16, 128), -torch.ones(16, 128)], 1)
    w[:, -1] = 0
    x = torch.full((2, 256), 3000, dtype=F16)
    actual = packmul.linear(x.to(device), packmul.quantize(w, "int7").to(device))
    torch.testing.assert_close(actual.cpu(), x[:, :16])


def test_nothing_to_multiply(device):
    q = packmul.quantize(uneven(4, 64, dtype=F16), "affine4").to(device)
    assert packmul.linear(torch.zeros(0, 64, device=device), q).shape == (0, 4)
    empty, bias = packmul.quantize(torch.zeros(4, 0, dtype=F16), "affine4"), torch.randn(4)
    actual = packmul.linear(torch.zeros(1, 0, device=device), empty.to(device), bias.to(device))
    assert_same(actual, bias[None])


def test_gradients(device):
    q, grad = packmul.quantize(uneven(40, 128, dtype=F16), "affine4"), torch.randn(3, 40)
    x = torch.randn(3, 128).to(device).requires_grad_()
    bias = torch.zeros(40).to(device).requires_grad_()
    packmul.linear(x, q.to(device), bias).backward(grad.to(device))
    assert_product(x.grad, grad, *decoded(q))
    torch.testing.assert_close(bias.grad.cpu(), grad.sum(0))


def test_devices_do_not_mix(device):
    q, x = packmul.quantize(uneven(4, 64), "nf4"), torch.randn(1, 64)
    with pytest.raises(
        ValueError, match=f"the weight is on cpu, but the operation runs on {device}"
    ):
        packmul.linear(x.to(device), q)
    with pytest.raises(
        ValueError, match=f"the weight is on {device}, but the operation runs on cpu"
    ):
        packmul.linear(x, q.to(device))
    with pytest.raises(ValueError, match="must be on the CPU"):
        packmul.linear(x.numpy(), q.to(device))
    with pytest.raises(ValueError, match="the last axis of x must be 64"):
        packmul.linear(x[:, :32].to(device), q.to(device))


def test_the_plan_says_what_runs_and_why(device):
    def plan(rows, dtype=BF16, precision="exact", **options):
        q = packmul.quantize(uneven(16, 128), "nf4", **options).to(device)
        return packmul.plan(q, rows, precision, dtype=dtype)

    kernels = [plan(1, F32).kernel, plan(1).kernel, plan(32).kernel, plan(4096).kernel]
    if device.type == "cuda":
        assert kernels == ["rows", "fragments", "stages", "dense"]
    else:
        assert kernels == ["rows", "rows", "tiles", "tiles"]
    assert not plan(1).note
    assert "multiples of 16" in plan(1, group_size=7).note
    assert plan(1, precision="fast").precision == "exact"


def test_the_self_test_passes(device):
    backend = selftest.Backend("", device=str(device), dtypes=("bfloat16", "float32"))
    assert not list(selftest.failures(backend, "affine4"))
