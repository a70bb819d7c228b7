import copy
import functools

import peft
import pytest
import torch

import packmul
import tiny_models
from support import CHECKPOINTS
from tiny_models import IDS, logits, save_model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model("tied", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save_model("mixtral", tmp_path_factory.mktemp("mixtral"))


# On a GPU, Transformers would fetch kernels of its own from the Hub.
load_exact = functools.partial(tiny_models.load_exact, use_kernels=False)


def assert_same_logits(model, expected, device):
    actual = logits(model, IDS.to(device)).cpu()
    torch.testing.assert_close(actual, logits(expected), rtol=0, atol=1e-4)


@pytest.mark.parametrize("source", ["llama", "mixtral"])
def test_a_model_loads_onto_the_device(request, device, source):
    folder = request.getfixturevalue(source)
    model = load_exact(folder, device_map=device.type)
    assert {each.device for each in (*model.parameters(), *model.buffers())} == {device}
    assert_same_logits(model, load_exact(folder), device)


def test_another_tool_s_checkpoint_generates(device):
    folder = CHECKPOINTS / "llama-bnb-nf4-nested"
    options = {"max_new_tokens": 3, "do_sample": False}
    actual = load_exact(folder, device_map=device).generate(IDS[:1, :4].to(device), **options)
    assert actual.tolist() == load_exact(folder).generate(IDS[:1, :4], **options).tolist()


def test_moving_saving_and_copying(device, llama, tmp_path):
    expected, model = load_exact(llama), load_exact(llama).to(device)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.load_state_dict(expected.state_dict())
    assert model.lm_head.quantized.device == device
    assert_same_logits(copy.deepcopy(model), expected, device)
    assert model.state_dict()["lm_head.weight"].device.type == "cpu"
    model.lm_head.cpu()
    assert model.lm_head.quantized.device.type == "cpu"
    assert_same_logits(model.to(device).dequantize(), expected, device)


@pytest.mark.parametrize("source", ["llama", "mixtral"])
def test_a_lora_step_matches_the_cpu_s(request, device, source):
    targets = {"target_modules": ["q_proj", "v_proj"]}
    if source == "mixtral":
        targets["target_parameters"] = ["mlp.experts.down_proj"]
    settings = peft.LoraConfig(r=4, init_lora_weights=False, **targets)
    expected = peft.get_peft_model(load_exact(request.getfixturevalue(source)), settings)
    model = copy.deepcopy(expected).to(device)
    for each, ids in ((expected, IDS), (model, IDS.to(device))):
        each.train()(ids, labels=ids).loss.backward()
        torch.optim.SGD(
            [p for p in each.parameters() if p.requires_grad], lr=0.1, foreach=False
        ).step()
    gradients = [
        [p.grad.cpu() for p in m.parameters() if p.requires_grad] for m in (model, expected)
    ]
    assert all(gradient.any() for gradient in gradients[0])
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4)
    assert_same_logits(model.eval().merge_and_unload(), expected.eval(), device)


@pytest.mark.filterwarnings("ignore:packmul decodes")
def test_a_weight_is_read_directly_on_the_device(device):
    layer = packmul.quantize_model(torch.nn.Linear(64, 32).to(device))
    weight, x = layer.weight, torch.randn(3, 64)
    values = weight.cpu().dequantize()
    assert weight.device == weight.T.device == device
    torch.testing.assert_close((x.to(device) @ weight.T).cpu(), x @ values.T)
    assert torch.equal(weight[3:5].clone().cpu(), values[3:5])


def test_a_model_split_between_the_device_and_the_cpu(device, llama):
    places = {"": device, "model.layers.1": "cpu"}
    model = load_exact(llama, device_map=places)
    assert [layer.mlp.up_proj.weight.device.type for layer in model.model.layers] == [
        device.type,
        "cpu",
    ]
    assert_same_logits(model, load_exact(llama), device)
    with pytest.raises(ValueError, match="but they are tied"):
        load_exact(llama, device_map=places | {"lm_head": "cpu"})
    with pytest.raises(ValueError, match="no back end for the device 'disk'"):
        load_exact(llama, device_map=places | {"model.layers.1": "disk"})


def test_an_automatic_map_goes_by_packed_sizes(device, llama):
    packed = sum(parameter.nbytes for parameter in load_exact(llama).parameters())
    room = {0: 2 * packed, "cpu": 2**30}  # the float model is six times the size
    model = load_exact(llama, device_map="sequential", max_memory=room)
    assert {parameter.device for parameter in model.parameters()} == {device}


@pytest.mark.cuda
def test_the_manual_s_example(device, llama):
    from test_manual import PAGES, examples, given

    names = given(llama)
    for _, code in examples(PAGES["gpus.md"], "python"):
        exec(code, names)
    assert names["y"].device == names["model"].device == device
