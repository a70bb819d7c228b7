import copy

import peft
import pytest
import torch
import transformers
from transformers.integrations import hub_kernels

import packmul
from packmul._fronts.torch import metal
from support import CHECKPOINTS
from tiny_models import IDS, load_exact, logits, save_model

# In the older releases of Transformers that package is optional, and it runs no kernels without it.
HAS_KERNELS = transformers.utils.is_kernels_available()
needs_kernels = pytest.mark.skipif(not HAS_KERNELS, reason="the package `kernels` is not usable")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model("tied", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save_model("mixtral", tmp_path_factory.mktemp("mixtral"))


class NormRepository:
    """Stands in for a kernel on the Hub. It notes the device of each input that it is given."""

    def __init__(self):
        self.inputs = []

    def __deepcopy__(self, memo):
        return self

    def load(self):
        inputs = self.inputs

        class Norm(torch.nn.Module):
            def forward(self, hidden_states):
                inputs.append(hidden_states.device)
                return type(self).forward(self, hidden_states)

        return Norm


@pytest.fixture(autouse=True)
def hub_norm(request, device, monkeypatch):
    """The only kernel that Transformers finds, for the device and not for the CPU."""
    if not HAS_KERNELS:
        yield None
        return
    from kernels import use_kernel_mapping

    monkeypatch.setattr(hub_kernels, "register_kernel_mapping_transformers", lambda: None)
    if request.config.getoption("emulated"):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    norm = NormRepository()
    with use_kernel_mapping({"RMSNorm": {device.type: norm}}, inherit_mapping=False):
        yield norm


def assert_same_logits(model, expected, device):
    actual = logits(model, IDS.to(device)).cpu()
    torch.testing.assert_close(actual, logits(expected), rtol=0, atol=1e-4)


@pytest.mark.parametrize("source", ["llama", "mixtral"])
def test_a_model_loads_onto_the_device(request, device, source):
    folder = request.getfixturevalue(source)
    model = load_exact(folder, device_map=device.type)
    assert {each.device for each in (*model.parameters(), *model.buffers())} == {device}
    assert_same_logits(model, load_exact(folder), device)


@needs_kernels
@pytest.mark.parametrize("wanted", [True, False])
def test_transformers_chooses_its_own_kernels_for_the_device(device, llama, hub_norm, wanted):
    """It once chose them for the CPU, where the model is loaded."""
    model = load_exact(llama, device_map=device.type, use_kernels=wanted)
    assert model.use_kernels == wanted
    assert_same_logits(model, load_exact(llama), device)
    assert hub_norm.inputs == [device] * (5 if wanted else 0)


@needs_kernels
def test_a_kernel_config_is_read_for_the_device(device, llama, hub_norm, monkeypatch):
    """Transformers drops the entries for devices that the model is not on."""
    chosen = NormRepository()
    monkeypatch.setattr("kernels.LayerRepository.load", lambda _: chosen.load())
    config = transformers.KernelConfig({"RMSNorm": {device.type: "somebody/norms:Norm"}})
    model = load_exact(llama, device_map=device.type, use_kernels=True, kernel_config=config)
    logits(model, IDS.to(device))
    assert (chosen.inputs, hub_norm.inputs) == ([device] * 5, [])


@needs_kernels
def test_a_model_that_is_partly_on_the_cpu_takes_none_of_those_kernels(device, llama, hub_norm):
    model = load_exact(llama, device_map={"": device, "model.layers.1": "cpu"}, use_kernels=True)
    assert not model.use_kernels
    logits(model.train(), IDS.to(device))
    assert not hub_norm.inputs


def test_another_tool_s_checkpoint_generates(device):
    folder = CHECKPOINTS / "llama-bnb-nf4-nested"
    options = {"max_new_tokens": 3, "do_sample": False}
    actual = load_exact(folder, device_map=device).generate(IDS[:1, :4].to(device), **options)
    assert actual.tolist() == load_exact(folder).generate(IDS[:1, :4], **options).tolist()


@pytest.mark.cuda
@pytest.mark.hardware
def test_a_static_cache_generates_from_cuda_graphs(device, llama, monkeypatch):
    model, prompt = load_exact(llama, device_map=device, use_kernels=False), IDS[:1, :4].to(device)
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False}
    expected = model.generate(prompt, **options)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    options["compile_config"] = transformers.CompileConfig(fullgraph=True)
    assert torch.equal(model.generate(prompt, cache_implementation="static", **options), expected)
    assert len(replays) >= 4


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


@pytest.mark.metal
def test_experts_do_not_wait_to_read_back_sizes_that_they_counted(device, mixtral, monkeypatch):
    settings = peft.LoraConfig(r=4, target_modules=[], target_parameters=["mlp.experts.down_proj"])
    model = peft.get_peft_model(load_exact(mixtral), settings).to(device)
    experts = model.base_model.model.model.layers[0].mlp.experts
    x = torch.randn(3, 64, device=device, requires_grad=True)
    routing = torch.tensor([[0, 3], [3, 1], [0, 1]], device=device), torch.ones(3, 2, device=device)
    experts(x, *routing).sum().backward()  # each kernel's first use does wait

    reads, read = [], metal.Buffers.read
    monkeypatch.setattr(metal.Buffers, "read", lambda *given: reads.append(read(*given)))
    experts(x, *routing).sum().backward()
    assert not reads
    with pytest.raises(ValueError, match="negative size"):
        packmul.gmm(x, torch.ones(2, 64, 4, device=device), [-1, 2])
    assert len(reads) == 1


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
