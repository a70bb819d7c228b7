"""Every popular architecture packs, runs, saves and opens again, from Python and from a shell."""

import warnings

import pytest
import torch

import packmul
from packmul._torch.module import packed_parameters
from popular_models import TASKS, inputs_for, outputs, save

# Their own code reads a whole table of positions, or a slice of one.
DECODING = ("deberta-v2", "whisper")


def check(model, reference, inputs):
    assert type(model) is type(reference)
    actual, expected = outputs(model, inputs), outputs(reference, inputs)
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    # Eight bits give about 0.01, and a misplaced weight 1. A few tokens may change experts.
    assert actual.isfinite().all()
    assert errors.quantile(0.75) < 0.05
    weights = reference.named_parameters()
    matrices = sum(p.numel() for name, p in weights if p.ndim in (2, 3) and "conv" not in name)
    assert sum(p.numel() for p in packed_parameters(model)) > 0.9 * matrices
    assert model.num_parameters() == reference.num_parameters()


@pytest.mark.parametrize("model_type", TASKS)
@torch.no_grad()
def test_an_architecture(model_type, tmp_path, cli):
    reference, inputs = save(model_type, tmp_path / "float"), inputs_for(model_type)
    warnings.filterwarnings("ignore" if model_type in DECODING else "error", "packmul decodes")
    warnings.filterwarnings("ignore", "packmul keeps")

    model = packmul.from_pretrained(tmp_path / "float", "affine8")
    check(model, reference, inputs)
    if model.can_generate():
        prompt = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
        assert len(model.generate(**prompt, max_new_tokens=2, do_sample=False)) == 2
    model.save_pretrained(tmp_path / "saved")
    again = packmul.from_pretrained(tmp_path / "saved")
    assert torch.equal(outputs(again, inputs), outputs(model, inputs))

    cli("quantize", tmp_path / "float", tmp_path / "written", "--format", "affine8")
    check(packmul.from_pretrained(tmp_path / "written"), reference, inputs)
