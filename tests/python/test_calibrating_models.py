"""`calibrate=`, and how calibration goes through a model: what it holds, finds and resumes."""

import copy
import itertools
import types
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import packmul
from packmul._calibration.batches import Batch
from packmul._calibration.curvature import curvatures
from packmul._calibration.residuals import find_residuals
from packmul._calibration.streaming import Weights
from packmul._files.journal import Journal
from tiny_models import add_tokenizer, edited, logits, save_model

pytestmark = pytest.mark.filterwarnings("error:packmul")


def ids_of(count, length, seed):
    return torch.randint(3, 12, (count, length), generator=torch.Generator().manual_seed(seed))


def words(ids):
    return [" ".join(f"w{i}" for i in row) for row in ids.tolist()]


def correlated(count, seed):
    mixing = torch.randn(64, 64, generator=torch.Generator().manual_seed(9))
    mixing /= torch.arange(1, 65)[:, None]
    return torch.randn(count, 64, generator=torch.Generator().manual_seed(seed)) @ mixing


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.Dropout(), nn.ReLU(), nn.Linear(128, 32))


def distance(model, original, *args, **kwargs):
    with torch.no_grad():
        ours, theirs = (each.eval()(*args, **kwargs) for each in (model, original))
    return (ours - theirs if torch.is_tensor(ours) else ours[0] - theirs[0]).norm()


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_any_module_is_calibrated_on_batches_in_any_form():
    original, batches = perceptron(), correlated(600, 0).split(250)
    forms = [
        batches,
        iter(batches),
        [(x.numpy(),) for x in batches],
        [{"input": x} for x in batches],
    ]
    first, *others = (packmul.quantize_model(perceptron(), "int3", calibrate=f) for f in forms)
    assert all(each.training for each in first.modules())
    for other in others:
        assert_same_weights(first, other)
    searched = packmul.quantize_model(perceptron(), "int3", method="search")
    new = correlated(200, 1)
    assert distance(first, original, new) < 0.5 * distance(searched, original, new)


def test_after_an_error_the_module_is_as_it_was():
    model, x = perceptron().bfloat16(), correlated(8, 0)
    before = dict(model.named_parameters())
    for given, error, message in [
        ([x, x[:, :9]], ValueError, "Sequential can't run the calibration's inputs"),
        ([x, x.repeat(1, 2)], ValueError, "takes 64 inputs, but a batch gives it 128"),
        ([x, x * torch.nan], ValueError, "0.weight: its inputs hold NaN"),
        ([], ValueError, "is empty"),
        (["some text"], ValueError, "has no tokenizer"),
        (True, ValueError, "give batches"),
        ("book.txt", ValueError, "a file as a Path"),
        (Path("absent.txt"), OSError, "absent.txt"),
        ([x, "text"], TypeError, "item 1 is a str"),
        (7, TypeError, "not int"),
    ]:
        with pytest.raises(error, match=message):
            packmul.quantize_model(model, calibrate=given)
        assert all(parameter is before[name] for name, parameter in model.named_parameters())
        assert all(m.training and not m._forward_pre_hooks for m in model.modules())
    with pytest.raises(ValueError, match="leave out method"):
        packmul.quantize_model(model, method="mlx", calibrate=x)


def test_a_layer_that_is_never_called_is_searched_with_a_warning():
    model = perceptron()
    model[0].spare = nn.Linear(64, 64)
    expected = packmul.quantize(model[0].spare.weight.detach(), "affine4", method="search")
    with pytest.warns(UserWarning, match="0.spare.weight without calibration"):
        packmul.quantize_model(model, calibrate=correlated(100, 0))
    assert torch.equal(model[0].spare.weight.dequantize(), packmul.dequantize(expected))


class Routed(nn.Module):
    """Each batch visits only some of its layers."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.ways = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))
        self.last = nn.Linear(64, 32)

    def forward(self, x, way):
        return self.last(x if way is None else self.ways[way](x))


def test_batches_may_take_different_ways():
    batches = [(correlated(300, i), way) for i, way in enumerate([1, None, 0, 1])]
    model = packmul.quantize_model(Routed(), "int3", calibrate=batches)
    searched = packmul.quantize_model(Routed(), "int3", method="search")
    for way in (0, 1, None):
        ours, theirs = (distance(m, Routed(), correlated(99, 7), way) for m in (model, searched))
        assert ours < 0.6 * theirs


@pytest.mark.parametrize("kind", ["tied", "gpt2", "mixtral"])
def test_loading_and_packing_in_place_agree_and_gain(kind, tmp_path):
    source = add_tokenizer(save_model(kind, tmp_path / "float"))
    original = transformers.AutoModelForCausalLM.from_pretrained(source)
    batches, new = ids_of(32, 32, 0).split(16), ids_of(8, 32, 1)
    loaded = packmul.from_pretrained(source, "affine3", calibrate=batches)
    packed = packmul.quantize_model(copy.deepcopy(original), "affine3", calibrate=batches)
    searched = packmul.from_pretrained(source, "affine3", method="search")
    for model in (loaded, packed):
        assert distance(model, original, new) < 0.7 * distance(searched, original, new)
        assert model.config.quantization_config.calibrated
    loaded.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(packmul.from_pretrained(tmp_path / "saved")), logits(loaded))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_texts_give_what_the_command_gives(dtype, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("packmul._calibration.texts.CALIBRATION_TOKENS", 512)
    source = add_tokenizer(save_model("llama", tmp_path / "float", dtype))
    texts = words(ids_of(9, 40, 0))
    (file := tmp_path / "text.txt").write_text("\n\n".join(texts))
    cli("quantize", source, tmp_path / "out", "--calibrate", file, "--calibration-tokens", 512)
    for given in (texts, file):
        model = packmul.from_pretrained(source, calibrate=given)
        assert_same_weights(model, packmul.from_pretrained(tmp_path / "out"))


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.1}
    config = transformers.BertConfig(
        vocab_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=32,
        **sizes,
    )
    return transformers.BertModel(config)


def test_an_encoder_takes_texts_of_any_lengths(tmp_path):
    bert().save_pretrained(tmp_path)
    texts = [text[: 20 + 7 * i] for i, text in enumerate(words(ids_of(60, 99, 0)))]
    model = packmul.from_pretrained(add_tokenizer(tmp_path), "int3", calibrate=texts)
    searched, new = packmul.from_pretrained(tmp_path, "int3", method="search"), ids_of(8, 30, 1)
    assert distance(model, bert(), new) < 0.7 * distance(searched, bert(), new)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_padding_counts_for_nothing(kind, tmp_path):
    ids, mask = ids_of(16, 32, 0), (torch.arange(32) < 20).expand(16, -1).long()
    first, second = (
        packmul.from_pretrained(
            save_model(kind, tmp_path),
            calibrate=[batch],
        )
        for batch in ({"input_ids": ids, "attention_mask": mask}, (ids.where(mask == 1, 50), mask))
    )
    # Where an expert gets other padding, its sums can be in another order.
    searched = packmul.from_pretrained(tmp_path, method="search")
    assert distance(first, second, ids) < 0.01 * distance(first, searched, ids)


class Stateful(nn.Module):
    def __init__(self, keeps):
        super().__init__()
        self.keeps, self.inner, self.last = keeps, perceptron(), nn.Linear(32, 32)

    def forward(self, x):
        self.skip = x[:, :32]
        with torch.autocast("cpu", enabled=len(x) == 7):
            return self.last(self.inner(x) + (self.skip if self.keeps else x[:, :32]))


def test_batches_share_no_state_with_each_other_or_the_caller():
    batches = [correlated(count, i) for i, count in enumerate([100, 100, 7])]
    plain = packmul.quantize_model(Stateful(keeps=False), calibrate=batches)
    assert not torch.is_autocast_enabled("cpu")
    with torch.inference_mode(), torch.autocast("cpu"):
        keeping = packmul.quantize_model(Stateful(keeps=True), calibrate=batches)
    assert_same_weights(plain, keeping)


def test_an_endless_loader_is_cut_short_with_a_warning():
    with pytest.warns(UserWarning, match="first 128 batches"):
        model = packmul.quantize_model(perceptron(), calibrate=itertools.repeat(correlated(2, 0)))
    assert isinstance(model[0], packmul.nn.Linear)


def test_a_packed_model_is_refused(tmp_path):
    model = packmul.from_pretrained(save_model("llama", tmp_path / "float"))
    model.save_pretrained(tmp_path / "packed")
    with pytest.raises(ValueError, match=r"calibrate: .* no float weight"):
        packmul.quantize_model(model, calibrate=True)
    with pytest.raises(ValueError, match="calibrate needs float weights"):
        packmul.from_pretrained(tmp_path / "packed", calibrate=True)


def test_a_tie_that_is_stored_twice_is_calibrated_under_both_names(tmp_path, cli):
    source = edited(
        save_model("gpt2", tmp_path / "once"),
        tmp_path / "twice",
        lambda tensors: tensors.update(
            {"lm_head.weight": tensors["transformer.wte.weight"].copy()}
        ),
        lambda config: config.pop("tie_word_embeddings"),
    )
    report = cli("quantize", source, tmp_path / "out", "--calibration-tokens", 64, "--calibrate")
    assert "without calibration" not in report
    model = packmul.from_pretrained(tmp_path / "out")
    assert model.lm_head.weight is model.transformer.wte.weight


def test_an_encoder_and_decoder_writes_its_own_targets(tmp_path):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=96, d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4,
        decoder_start_token_id=0,
    )  # fmt: skip
    original = transformers.T5ForConditionalGeneration(config).eval()
    original.save_pretrained(tmp_path)
    model = packmul.from_pretrained(tmp_path, "int3", calibrate={"input_ids": ids_of(16, 32, 0)})
    searched, new = packmul.from_pretrained(tmp_path, "int3", method="search"), ids_of(8, 32, 1)
    inputs = {"input_ids": new, "decoder_input_ids": original.generate(new, max_new_tokens=8)}
    assert distance(model, original, **inputs) < 0.7 * distance(searched, original, **inputs)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (
            "llama",
            {"self_attn.o_proj": "input_layernorm", "mlp.down_proj": "post_attention_layernorm"},
        ),
        ("gpt2", {"attn.c_proj": "ln_1", "mlp.c_proj": "ln_2"}),
        ("gemma", {}),  # which normalizes them first
    ],
)
def test_what_outputs_are_added_to_is_found(kind, expected, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_model(kind, tmp_path))
    names = {module: name for name, module in model.named_modules()}
    layers = [m for m in names if type(m).__name__ in ("Linear", "Conv1D")]
    found = find_residuals(model, layers, lambda: logits(model))
    last = {names[a]: names[b] for a, b in found.items() if ".1." in names[a]}
    assert {a.split(".1.")[1]: b.split(".1.")[1] for a, b in last.items()} == expected


def test_only_a_few_float_weights_are_ever_held(tmp_path, cli, monkeypatch):
    source, matrix = save_model("llama", tmp_path / "float"), Weights.matrix
    alive, counts = weakref.WeakValueDictionary(), []

    def watched(self, slot, **options):
        assert all(weight.is_meta for weight in self.subject.held.values())
        values = matrix(self, slot, **options)
        alive[id(values)] = values
        counts.append(len(alive))
        return values

    monkeypatch.setattr(Weights, "matrix", watched)
    cli("quantize", source, tmp_path / "out", "--calibration-tokens", 2048, "--calibrate")
    assert 0 < max(counts) <= 3


@pytest.mark.parametrize(
    ("name", "options"),
    [("out", ["--bits", 5]), ("out.gguf", ["--layout", "gguf", "--effort", "high"])],
    ids=str,
)
def test_a_run_that_is_stopped_goes_on_to_the_same_bytes(name, options, tmp_path, cli, monkeypatch):
    source, add = save_model("llama", tmp_path / "float", torch.bfloat16), Journal.add_layer
    whole, resumed = tmp_path / "whole" / name, tmp_path / "resumed" / name

    def run(out, tokens=256, **expected):
        briefly = ("--calibration-tokens", tokens, "--calibrate", "--overwrite")
        return cli("quantize", source, out, *options, *briefly, **expected)

    def stopped_run():
        def stopping(self, layer, *rest):
            if "layers.1." in layer:
                raise KeyboardInterrupt
            add(self, layer, *rest)

        with monkeypatch.context() as patch:
            patch.setattr(Journal, "add_layer", stopping)
            assert "interrupted; the same command will go on" in run(resumed, fails=True)

    run(whole)
    stopped_run()
    with monkeypatch.context() as patch:
        patch.delattr("packmul._calibration.curvature._backpropagate")  # which is not done again
        assert "Took 8 of 16 layers from an earlier run" in run(resumed)
    files = [
        {f.name: f.is_file() and f.read_bytes() for f in e.parent.rglob("*")}
        for e in (whole, resumed)
    ]
    assert files[0] == files[1]
    stopped_run()
    assert "earlier run" not in run(resumed, tokens=128)
    assert not list(resumed.parent.rglob(".*"))


def test_more_effort_is_closer(tmp_path, cli):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
    config = transformers.LlamaConfig(
        vocab_size=12, num_hidden_layers=1, num_attention_heads=4, **sizes
    )
    original = transformers.LlamaForCausalLM(config)
    original.save_pretrained(tmp_path / "float")
    distances = []
    for effort in ("normal", "high"):
        options = ("--effort", effort, "--calibration-tokens", 2048, "--calibrate")
        cli("quantize", tmp_path / "float", tmp_path / effort, *options)
        model = packmul.from_pretrained(tmp_path / effort, precision="exact")
        distances.append(distance(model, original, ids_of(8, 64, 1)))
    assert distances[1] < 0.9 * distances[0]


def test_a_token_s_emphasis_is_the_curvature_of_the_divergence_there():
    class Bigrams(nn.Module):
        device = torch.device("cpu")

        def __init__(self):
            super().__init__()
            self.table, self.layer = nn.Embedding(3, 16), nn.Linear(16, 32, bias=False)

        def forward(self, ids, use_cache):
            return types.SimpleNamespace(logits=self.layer(self.table(ids)))

    torch.manual_seed(0)
    model, ids = Bigrams(), torch.randint(3, (4, 600))  # longer than one backward pass takes
    model.table.weight.data *= torch.tensor([[0.1], [4], [12]])
    found = curvatures(model, [Batch((each,)) for each in ids.split(2)])["layer.weight"]
    p = model(torch.arange(3), False).logits.softmax(-1)
    traces = 1 - p.square().sum(1)
    means = torch.stack([found.emphasis[ids.flatten() == token].mean() for token in range(3)])
    assert traces[2] < 0.7 * traces[0]
    torch.testing.assert_close(means / means[0], traces / traces[0], rtol=0.1, atol=0.02)


@pytest.mark.parametrize("kind", ["mixtral", "llama4", "gpt2"])
def test_more_effort_serves_other_architectures(kind, tmp_path, cli):
    source = save_model(kind, tmp_path / "float")
    original = transformers.AutoModelForCausalLM.from_pretrained(source)
    options = ("--effort", "high", "--calibration-tokens", 2048, "--calibrate")
    cli("quantize", source, tmp_path / "high", *options)
    cli("quantize", source, tmp_path / "searched")
    ours, theirs = (
        distance(packmul.from_pretrained(tmp_path / name), original, ids_of(32, 32, 1))
        for name in ("high", "searched")
    )
    assert ours < theirs
