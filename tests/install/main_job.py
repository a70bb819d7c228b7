"""What must work, and what must name its extra, in an environment without PyTorch."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers

import packmul


def command(*arguments):
    program = Path(sys.executable).with_name("packmul")
    return subprocess.run([program, *arguments], capture_output=True, text=True)


def succeed(*arguments):
    done = command(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


assert importlib.util.find_spec("torch") is None
assert Path(packmul.__file__).is_relative_to(sys.prefix)
assert Path(packmul.__file__).with_name("py.typed").exists()

w, x = np.random.default_rng(0).standard_normal((2, 32, 128), np.float32)
q = packmul.quantize(w, "nf4")
np.testing.assert_allclose(packmul.linear(x, q), x @ packmul.dequantize(q).T, atol=1e-4)
assert "right for" in succeed("selftest")

with tempfile.TemporaryDirectory() as work:
    ours, theirs = f"{work}/ours", f"{work}/theirs"
    succeed("quantize", sys.argv[1], ours)
    succeed("convert", ours, theirs, "--layout", "mlx")
    assert json.loads(succeed("inspect", theirs, "--json"))["formats"]["affine4"] == 14
    words = {f"w{i}": i for i in range(64)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save(f"{ours}/tokenizer.json")
    text = packmul.LanguageModel(ours).generate("w5").text
    assert succeed("generate", ours, "--prompt", "w5", "--quiet") == f"{text}\n"
    for arguments in (
        ("generate", ours, "--prompt", "Hello", "--device", "cuda"),
        ("eval", ours, "--reference", sys.argv[1]),
        ("quantize", sys.argv[1], f"{work}/calibrated", "--calibrate"),
    ):
        assert "pip install 'packmul[transformers]'" in command(*arguments).stderr

for use, extra in [
    (lambda: packmul.from_pretrained, "transformers"),
    (lambda: packmul.explain, "transformers"),
    (lambda: packmul.nn, "torch"),
    (lambda: q.to("cuda"), "torch"),
]:
    try:
        message = f"it gave {use()}"
    except ImportError as error:
        message = str(error)
    assert f"pip install 'packmul[{extra}]'" in message, message
print("The main job ran.")
