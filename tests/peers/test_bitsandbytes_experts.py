"""Experts that bitsandbytes itself has packed one by one, as it did under Transformers 4."""

import bitsandbytes.functional as bnb
import pytest
import torch
import transformers

from shrunk_models import save_shrunk
from tiny_models import edited, load_exact, logits, tensors_of


@pytest.mark.parametrize("nested", [False, True], ids=["single", "double"])
@pytest.mark.parametrize(
    ("name", "format"), [("mixtral", "nf4"), ("qwen3_moe", "fp4"), ("deepseek_v3", "nf4")]
)
def test_they_open_with_its_values(name, format, nested, tmp_path):
    source = tmp_path / "float"
    save_shrunk(name, source)
    stored, values = {}, {}
    for key, array in tensors_of(source).items():
        if ".experts." in key or key.endswith("_proj.weight"):
            codes, state = bnb.quantize_4bit(
                torch.tensor(array), blocksize=64, quant_type=format, compress_statistics=nested
            )
            stored[key] = codes.numpy()
            stored |= {f"{key}.{part}": t.numpy() for part, t in state.as_dict(packed=True).items()}
            values[key] = bnb.dequantize_4bit(codes, state).numpy()
    settings = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    theirs = edited(
        source, tmp_path / "bnb", lambda t: t.update(stored), lambda c: c.update(settings)
    )
    decoded = edited(source, tmp_path / "decoded", lambda t: t.update(values))
    expected = transformers.AutoModelForCausalLM.from_pretrained(decoded)
    torch.testing.assert_close(logits(load_exact(theirs)), logits(expected), rtol=0, atol=1e-4)
