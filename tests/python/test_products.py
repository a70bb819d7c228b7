"""linear, matmul and embedding through the array interface. The C++ suite covers each kernel."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import packmul
from support import (
    BF16,
    CHECKPOINTS,
    FLOATS,
    assert_exact_product,
    assert_same_bits,
    each_format_and_axis,
    gaussian,
    relative_error,
    weight_sizes,
)


@each_format_and_axis(0, 1, None)
def test_products_agree_with_numpy(format, axis):
    q = packmul.quantize(gaussian(33, 577, dtype=BF16), format, axis=axis)
    w, sizes = packmul.dequantize(q, np.float32), weight_sizes(q)
    x, y = gaussian(2, 3, 577), gaussian(5, 33)
    assert_exact_product(packmul.linear(x, q), x, w.T, sizes.T)
    assert_exact_product(packmul.matmul(y, q), y, w, sizes)
    assert relative_error(packmul.linear(x, q, precision="fast"), x @ w.T) < 0.012
    ids = np.array([[32, 0], [17, 32]], np.uint8)
    assert_same_bits(packmul.embedding(ids, q), packmul.dequantize(q)[ids])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_sums_and_bias_are_float32_and_narrowed_once(dtype, precision):
    q = packmul.quantize(gaussian(37, 4096) / 500, "affine4")
    x, bias = (3000 * gaussian(3, 4096)).astype(dtype), gaussian(37, dtype=BF16)
    wide = packmul.linear(x.astype(np.float32), q, precision=precision) + bias.astype(np.float32)
    assert np.isfinite(wide.astype(dtype)).all()
    assert_same_bits(packmul.linear(x, q, bias, precision), wide.astype(dtype))
    assert_same_bits(packmul.linear(x[1], q, bias, precision), wide[1].astype(dtype))


def test_nothing_to_do():
    q = packmul.quantize(gaussian(4, 64), "nf4")
    assert packmul.linear(gaussian(0, 64), q).shape == (0, 4)
    assert packmul.embedding([], q).shape == (0, 64)
    no_inputs = packmul.quantize(gaussian(4, 0), "nf4")
    assert_same_bits(packmul.linear(gaussian(1, 0), no_inputs, gaussian(4)), gaussian(1, 4))


def test_more_rows_than_16_bits_count():
    q = packmul.quantize(gaussian(5, 32), "affine4")
    x = gaussian(65_537, 32)
    assert_same_bits(
        packmul.linear(x, q, precision="fast")[-1], packmul.linear(x[-1], q, precision="fast")
    )


def test_the_plan_says_what_runs_and_why():
    def plan(format, inputs=128, axis=-1, op="linear", **options):
        q = packmul.quantize(gaussian(4, inputs), format, axis=axis, **options)
        return packmul.plan(q, 512, "fast", op)

    assert plan("nf4") == packmul.Plan(packmul.available_isas()[0], "int8_tile", "fast", "")
    assert plan("nf4", 101, None).precision == "fast"
    assert plan("fp8_e4m3") == plan("mxfp6_e3m2") == plan("nf4")
    assert plan("dynamic8", op="matmul").kernel == "int8_transposed_tile"
    for slow in (
        plan("dynamic8"),
        plan("affine4", group_size=7),
        plan("fp8_e4m3", 101, None, group_size=64),
    ):
        assert slow.precision == "exact"
        assert slow.note
    packmul.set_isa("portable")
    assert plan("nf4").isa == "portable"
    with pytest.raises(ValueError, match="unknown instruction set 'mmx'"):
        packmul.set_isa("mmx")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: packmul.linear(gaussian(2, 63), q), ValueError, r"must be 64.*\[2, 63\]"),
        (lambda q: packmul.matmul(gaussian(2, 64), q), ValueError, r"matmul.*must be 4"),
        (lambda q: packmul.linear(np.zeros(64), q), TypeError, "linear: x .*not float64"),
        (lambda q: packmul.linear([0.0] * 64, q), TypeError, "not list"),
        (
            lambda q: packmul.linear(gaussian(64), q, gaussian(5)),
            ValueError,
            "bias must have shape",
        ),
        (lambda q: packmul.linear(gaussian(64), q, precision="quick"), ValueError, "'quick'"),
        (lambda q: packmul.linear(gaussian(64), gaussian(4, 64)), TypeError, "QuantizedTensor"),
        (lambda q: packmul.embedding([1, 4], q), ValueError, r"id 4 at index \[1\]"),
        (lambda q: packmul.embedding([-1], q), ValueError, "id -1"),
        (lambda q: packmul.embedding([1.0], q), TypeError, "integers"),
        (lambda q: packmul.dequantize(q, np.int32), TypeError, "not int32"),
        (lambda q: packmul.linear(gaussian(64), q, precision=None), TypeError, "must be a string"),
        (lambda q: packmul.quantize(gaussian(64), 4), TypeError, "format must be a string, not 4"),
        (lambda q: q.to_tensors(None), TypeError, "layout must be a string"),
        (lambda q: packmul.plan(q, 1.5), TypeError, "rows must be an integer"),
        (lambda q: packmul.from_tensors("mlx", {}, group_size=2**70), ValueError, "out of range"),
        (lambda q: q.to("tpu"), ValueError, "no back end"),
        (lambda q: packmul.set_num_threads(-1), ValueError, "not -1"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(packmul.quantize(gaussian(4, 64), "affine4"))


def test_calls_from_several_threads():
    q, x = packmul.quantize(gaussian(512, 512), "affine4"), gaussian(32, 512)
    expected = packmul.linear(x, q)
    packmul.set_num_threads(3)
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(lambda _: packmul.linear(x, q), range(40)):
            assert_same_bits(actual, expected)


def run(script):
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("array", ["numpy.asarray", "__import__('torch').tensor"])
def test_a_forked_child_works(array):
    run(f"""
import os, signal, numpy, packmul
packmul.set_num_threads(2)
w = numpy.random.default_rng(0).standard_normal((512, 512), numpy.float32)
q = packmul.quantize({array}(w), "nf4")
expected = packmul.linear(w, q)
if os.fork() == 0:
    signal.alarm(60)
    os._exit(0 if numpy.array_equal(packmul.linear(w, q), expected) else 1)
assert os.wait()[1] == 0
""")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_torch_s_threads_are_used_instead_of_our_own():
    run("""
import os, torch, packmul
torch.set_num_threads(3)
w = torch.randn(1024, 1024).exp()
threads = set(os.listdir("/proc/self/task"))
packmul.linear(w, packmul.quantize(w, "nf4"))
assert packmul.get_num_threads() == 3
assert set(os.listdir("/proc/self/task")) == threads
""")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_product_expands_the_weight():
    run("""
import re, numpy, packmul
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
packmul.set_num_threads(2)
q = packmul.quantize(numpy.ones((4096, 4096), numpy.float16), "nf4")
open("/proc/self/clear_refs", "w").write("5")
before = peak()
for rows in (1, 40):
    x = numpy.ones((rows, 4096), numpy.float32)
    packmul.linear(x, q), packmul.linear(x, q, precision="fast"), packmul.matmul(x, q)
assert peak() - before < q.nbytes, peak() - before
""")


def test_arrays_and_files_need_no_torch(tmp_path):
    run(f"""
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import numpy, packmul
from packmul._cli.main import main
w = numpy.ones((4, 64), numpy.float32)
assert packmul.linear(w, packmul.quantize(w, "nf4"))[0, 0] == 64
assert main(["quantize", {str(CHECKPOINTS / "llama-float")!r}, {str(tmp_path / "q")!r}]) == 0
assert main(["inspect", {str(tmp_path / "q")!r}]) == 0
try:
    packmul.from_pretrained
except ImportError as error:
    assert "packmul[transformers]" in str(error)
else:
    sys.exit("no error")
""")
