"""Quantization-aware training of whole models."""

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import packmul
from packmul.nn import add_fake_quantization, pack_fake_quantized
from support import assert_near_largest, cases
from test_vectors_microscaling import ELEMENTS


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@cases("brevitas_mx", lambda case: case["kind"] == "layer")
def test_layers_match_brevitas(case, t):
    outputs, inputs, *kernel = t["weight"].shape
    layer = nn.Conv2d(inputs, outputs, kernel) if kernel else nn.Linear(inputs, outputs)
    layer.load_state_dict({name: torch.tensor(t[name]) for name in ("weight", "bias")})
    formats = ELEMENTS[case["weight_element"]], ELEMENTS.get(case["act_element"])
    add_fake_quantization(layer, *formats, group_size=case["group_size"], method="brevitas")
    assert_near_largest(layer(torch.tensor(t["input"])).detach().numpy(), t["output"])


def test_the_gradient_passes_straight_through():
    x, grad = torch.randn(4, 50, requires_grad=True), torch.randn(4, 50)
    packmul.fake_quantize(x, "mxfp4").backward(grad)
    assert torch.equal(x.grad, grad)


@pytest.mark.parametrize("role", ["weight", "activation"])
def test_the_shifted_gradient_is_that_of_its_formula(role):
    def through(function, x):
        return x + (function(x) - x).detach()

    x, grad = torch.randn(6, 16, requires_grad=True), torch.randn(6, 16)
    low = x.amin(1, keepdim=True).clamp(max=0)
    step = 2 ** through(torch.floor, (x.amax(1, keepdim=True) - low).log2()) / 16
    zero = through(lambda z: z.round().clamp(0, 15), -low / step)
    rounded = through(torch.round, x / step + zero)
    inside = (rounded >= 0) & (rounded <= 15) | (role == "weight")
    codes = torch.where(
        inside, through(lambda q: q.clamp(0, 15), rounded), rounded.detach().clamp(0, 15)
    )
    expected = (codes - zero) * step
    actual = packmul.fake_quantize(x, "affine4", 16, method="brevitas", role=role)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad)[0] for y in (actual, expected)))


def test_groups_follow_the_input_channels():
    layer, x = nn.ConvTranspose2d(40, 3, 2), torch.randn(40, 4, 4)
    weight = packmul.fake_quantize(layer.weight, "mxfp4", axis=0)
    expected = nn.functional.conv_transpose2d(
        packmul.fake_quantize(x, "mxint8", axis=0), weight, layer.bias
    )
    assert torch.equal(add_fake_quantization(layer, "mxfp4", "mxint8")(x), expected)


@pytest.mark.parametrize(
    ("formats", "method"),
    [(("affine3",), None), (("mxfp4", "mxfp8_e4m3"), "brevitas"), (("nvfp4", "int8"), None)],
)
def test_train_then_pack(formats, method):
    model = nn.Sequential(
        nn.Conv1d(3, 4, 3),
        nn.Flatten(),
        nn.Linear(40, 33),
        nn.Tanh(),
        Conv1D(5, 33),
        nn.Linear(5, 1),
    )
    add_fake_quantization(model, *formats, method=method, skip=["5"])
    x = torch.randn(64, 3, 12)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    losses = []
    for _ in range(60):
        optimizer.zero_grad()
        losses.append(nn.functional.mse_loss(model(x), x[:, 0, 4:5]))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 5

    trained = model.eval()(x)
    pack_fake_quantized(model)
    assert [isinstance(layer, packmul.nn.Linear) for layer in model] == [0, 0, 1, 0, 1, 0]
    torch.testing.assert_close(model(x), trained, rtol=0, atol=1e-5)


def test_mistakes_leave_the_model_unchanged():
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(ValueError, match="unknown format"):
        add_fake_quantization(model, "mxfp4", "mxfp5")
    with pytest.raises(ValueError, match="matches no module"):
        add_fake_quantization(model, "mxfp4", skip=["7"])
    with pytest.raises(ValueError, match="no linear layer has fake-quantized weights"):
        pack_fake_quantized(model)
    with pytest.raises(ValueError, match="already has it"):
        add_fake_quantization(add_fake_quantization(model, inputs="int8"), "int8")


def test_pytorch_s_own_encoder_layer_runs_packed():
    layer = torch.nn.TransformerEncoderLayer(64, 4, 64, batch_first=True).eval()
    packmul.nn.add_fake_quantization(layer, "nf4")
    x = torch.randn(1, 3, 64)
    with torch.no_grad():
        expected = layer(x)
        torch.testing.assert_close(packmul.nn.pack_fake_quantized(layer)(x), expected)
