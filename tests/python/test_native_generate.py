"""Transformers' `generate` on the decoder, against the same call on the model's own modules."""

import copy
import functools
import gc
import pickle
import weakref

import peft
import pytest
import torch
import transformers

import packmul
from decoder_models import KINDS, random_ids, save
from packmul._hf.generation import _their_generate
from tiny_models import load_exact, save_model

IDS = torch.tensor([random_ids(20), [0] * 6 + random_ids(14, seed=1)])
INPUTS = {"input_ids": IDS, "attention_mask": (IDS != 0).long(), "max_new_tokens": 8}
SCORED = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def model(folder):
    return load_exact(folder)


@pytest.fixture
def products(monkeypatch):
    """The products that PyTorch's modules have run."""
    calls, linear = [], packmul._fronts.torch.ops.linear
    monkeypatch.setattr(
        "packmul._fronts.torch.ops.linear", lambda *a: calls.append(1) or linear(*a)
    )
    return calls


def both(model, products, native=True, **call):
    explanation = packmul.explain(model, **call)
    assert (explanation.native, bool(explanation.reason)) == (native, not native), explanation
    products.clear()
    torch.manual_seed(0)
    actual = model.generate(**call)
    assert bool(products) != native
    torch.manual_seed(0)
    return actual, _their_generate(model, **call)


def assert_same_logits(model, products, native=True, **call):
    actual, expected = both(model, products, native, **INPUTS | SCORED | call)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=0, atol=2e-4)
    return actual, expected


@pytest.mark.parametrize("kind", KINDS)
def test_every_architecture_and_its_returned_cache(kind, tmp_path, products):
    # The prompt is past the original context: Transformers 5.17 loses its cache on crossing it.
    changes = {"original_max_position_embeddings": 16} if "longrope" in kind else {}
    model = load_exact(
        save(kind, tmp_path, **changes), attn_implementation="eager", skip=["*.1.mlp*"]
    )
    # Transformers would give a short sequence the LongRoPE factors of the longest in its batch.
    rows = slice(1 if "longrope" in kind else 2)
    inputs = {name: INPUTS[name][rows] for name in ("input_ids", "attention_mask")}
    results = assert_same_logits(model, products, **inputs)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 8), value=1)
    continued = [
        model.generate(
            result.sequences,
            attention_mask=mask[:, : result.sequences.shape[1]],
            past_key_values=result.past_key_values,
            max_new_tokens=3,
            **SCORED,
        ).logits
        for result in results
    ]
    torch.testing.assert_close(*continued, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    "call",
    [
        {"do_sample": True, "top_k": 20, "num_return_sequences": 3},
        {"num_beams": 4, "num_return_sequences": 2, "max_new_tokens": 12},
        {"no_repeat_ngram_size": 1, "repetition_penalty": 1.5, "use_cache": False},
        {"prefix_allowed_tokens_fn": lambda row, ids: [10 + row, 20]},
        {"logits_processor": [lambda ids, scores: -scores]},
        {"min_new_tokens": 5, "eos_token_id": list(range(3, 280)), "do_sample": True},
        {"min_length": 23, "eos_token_id": [*range(3, 280), 999]},
        {"attention_mask": None},
        {"attention_mask": (IDS != 0).bfloat16()},
        {"input_ids": None, "attention_mask": None},
        {"input_ids": torch.tensor([random_ids(1020)]), "attention_mask": None},
    ],
    ids=lambda call: "-".join(call),
)
def test_calls_that_it_serves(model, products, call):
    call = {name: value for name, value in (INPUTS | call).items() if value is not None}
    assert torch.equal(*both(model, products, **call))


def test_a_streamer_gets_each_token(model):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    streamer, threads = Streamer(), torch.get_num_threads()
    tokens = model.generate(IDS[:1], max_new_tokens=4, streamer=streamer)
    assert [t.item() for t in streamer[1:-1]] == tokens[0, 20:].tolist()
    assert streamer[-1] is None
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"position_ids": torch.arange(20).expand(2, 20) * 2}, "position_ids"),
        ({"attention_mask": (IDS != 0).flip(1).long()}, "padding other than on the left"),
        ({"input_ids": IDS.roll(1), "attention_mask": None}, "padding other than on the left"),
        (
            {
                "input_ids": IDS.flip(1).clamp(min=2),
                "attention_mask": None,
                "pad_token_id": 2,
                "eos_token_id": None,
            },
            "padding",
        ),
        ({"num_beams": 2}, "beam search"),
        ({"prefill_chunk_size": 7}, "prefill_chunk_size"),
        ({"cache_implementation": "static"}, "cache_implementation='static'"),
        ({"guidance_scale": 1.5}, "guidance_scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_calls_that_it_leaves_to_the_modules(model, products, call, reason):
    assert reason in packmul.explain(model, **INPUTS | SCORED | call).reason
    assert_same_logits(model, products, native=False, **call)
    assert packmul.explain(model).native


def layer(model):
    return model.model.layers[1]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            lambda m: layer(m).mlp.register_forward_hook(lambda *a: a[2] * 2),
            "mlp has a forward hook",
        ),
        (lambda m: m.register_forward_pre_hook(lambda *a: None), "the model has a forward hook"),
        (lambda m: m.train(), "training mode"),
        (lambda m: setattr(layer(m).mlp, "forward", lambda x: x), "forward of its own"),
        (lambda m: setattr(layer(m).mlp, "act_fn", torch.nn.ReLU().eval()), "act_fn is a ReLU"),
        (lambda m: setattr(layer(m).self_attn, "scaling", 1.0), "self_attn.scaling"),
        (lambda m: setattr(m.config, "rms_norm_eps", 0.5), "variance_epsilon"),
        (lambda m: m.model.rotary_emb.inv_freq.mul_(2), "inv_freq"),
        (lambda m: m.model.layers.pop(2), "has no model.layers.2"),
        (
            lambda m: setattr(m.lm_head, "bias", torch.nn.Parameter(torch.randn(300))),
            "lm_head.bias",
        ),
        (lambda m: setattr(m.lm_head, "precision", "fast"), "differ in precision"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_changed_model_is_left_to_its_modules(model, products, change, reason):
    assert packmul.explain(model).native
    change(model)
    assert reason in packmul.explain(model).reason
    assert torch.equal(*both(model, products, native=False, **INPUTS))


def test_functions_that_a_user_supplies(folder, model, monkeypatch):
    sdpa = transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register("mine", lambda *a, **k: sdpa(*a, **k))
    assert "'mine'" in packmul.explain(load_exact(folder, attn_implementation="mine")).reason
    with monkeypatch.context() as patch:
        mlp = type(layer(model).mlp)
        patch.setattr(mlp, "forward", functools.wraps(mlp.forward)(lambda self, x: x))
        assert "forward of its own" in packmul.explain(model).reason
    monkeypatch.setattr(f"{type(model).__module__}.rotate_half", lambda x: x)
    assert packmul.explain(model).reason == "rotate_half has been replaced"


def test_it_reads_the_model_as_it_is_at_each_call(model, products):
    before, _ = assert_same_logits(model, products)
    with torch.no_grad():
        model.model.norm.weight.neg_()
    layer(model).mlp.up_proj.weight.assign(packmul.quantize(torch.randn(96, 64), "nf4"))
    after, _ = assert_same_logits(model, products)
    assert not torch.equal(before.sequences, after.sequences)
    assert_same_logits(copy.deepcopy(model), products)
    assert_same_logits(pickle.loads(pickle.dumps(model)), products)

    half = model.to(torch.bfloat16)
    assert packmul.explain(half).native
    assert half.generate(**INPUTS, **SCORED).past_key_values.layers[0].keys.dtype == torch.bfloat16


def test_adapters_until_they_are_merged(model, products):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(model, config).eval()
    assert packmul.explain(tuned).reason == "the model has adapters"
    tokens = tuned.generate(**INPUTS)
    assert products
    merged = tuned.merge_and_unload()
    assert packmul.explain(merged).native
    assert torch.equal(merged.generate(**INPUTS), tokens)


def test_it_agrees_with_language_model_to_the_bit(folder, tmp_path):
    model = packmul.from_pretrained(folder)
    model.save_pretrained(tmp_path)
    result = model.generate(**INPUTS, **SCORED)
    expected = packmul.LanguageModel(tmp_path).logits(result.sequences[1, 6:-1])[13:]
    assert torch.equal(torch.stack(result.logits)[:, 1], torch.from_numpy(expected))


def test_nothing_keeps_the_model_alive(folder):
    model = load_exact(folder)
    model.generate(**INPUTS)
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None


def test_other_models(folder, tmp_path):
    assert "no packed" in packmul.explain(transformers.AutoModel.from_pretrained(folder)).reason
    assert "'olmo'" in packmul.explain(load_exact(save_model("olmo", tmp_path))).reason
    with pytest.raises(IndexError, match="index 1 has 300"):
        load_exact(folder).generate(torch.tensor([[5, 300]]), max_new_tokens=1)


def test_a_step_with_a_static_cache_compiles_to_one_graph(tmp_path):
    """On a GPU, Transformers then replays it as a CUDA graph."""
    graphs = []
    config = transformers.CompileConfig(
        fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None
    )
    config._compile_all_devices = True
    model = load_exact(save_model("tied", tmp_path), use_kernels=False)
    prompt, options = IDS[:1, :4] % 96, {"min_new_tokens": 5, "max_new_tokens": 5}
    actual = model.generate(prompt, cache_implementation="static", compile_config=config, **options)
    assert torch.equal(actual, model.generate(prompt, **options))
    (graph,) = graphs
    assert graph.code.count("torch.ops.packmul.linear") == 15
