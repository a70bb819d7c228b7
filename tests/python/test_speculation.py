import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packmul
from decoder_models import add_byte_tokenizer, random_ids, save
from packmul._lm.generation import Batch
from packmul._lm.loaded import Loaded
from packmul._lm.options import Options
from tiny_models import add_tokenizer


@pytest.fixture(scope="module", params=["mistral", "gpt-oss", "phi3-longrope"])
def models(request, tmp_path_factory):
    """The draft is the same model more coarsely rounded, so it is often right, but not always."""
    folder = save(request.param, tmp_path_factory.mktemp("model"))
    add_byte_tokenizer(folder)
    return [Loaded(folder, "affine5", draft=draft) for draft in (None, folder)]


def run(model, prompts, options, **limits):
    """The completions, and how many steps they took."""
    batch = model.batch(**limits)
    generations = [model.begin(model.encode(p, batch.context), Options(**options)) for p in prompts]
    steps = 0
    for generation in generations:
        batch.add(generation)
    while batch.unfinished:
        batch.step()
        steps += 1
    return [each.completion() for each in generations], steps


@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(1, 30) | st.integers(235, 260), min_size=1, max_size=3),
    draft=st.booleans(),
    eager=st.booleans(),
    temperature=st.sampled_from([0, 0.3, 1]),
    stop=st.sampled_from([(), ("e", "T!")]),
    seed=st.integers(0, 2**64 - 1),
)
def test_speculation_never_changes_a_token(models, lengths, draft, eager, temperature, stop, seed):
    prompts = [random_ids(n, seed=n) for n in lengths]
    options = {"temperature": temperature, "seed": seed, "stop": stop, "max_new_tokens": 40}
    options |= {"repetition_penalty": 1.1, "top_k": 20}
    plain, _ = run(models[0], prompts, options | {"speculate": False})
    assert run(models[draft], prompts, options, eager=eager)[0] == plain


def test_a_draft_that_is_right_saves_steps(models):
    options = {"temperature": 1, "top_k": 5, "seed": 1, "max_new_tokens": 100, "ignore_eos": True}
    steps = [run(models[draft], [[7]], options, eager=True)[1] for draft in (0, 1)]
    assert steps[1] < 0.8 * steps[0]
    assert run(models[1], [[7]], options | {"speculate": False}, eager=True)[1] == 100


def test_one_generations_failure_harms_no_other(models):
    model, batch = models[0], models[0].batch()
    prompt, options = model.encode([7], batch.context), Options(max_new_tokens=1)
    good, bad = model.begin(prompt, options), model.begin(prompt, options, lambda _: 1 / 0)
    for generation in (bad, good):
        batch.add(generation)
    assert [type(each.error) for each in batch.step()] == [ZeroDivisionError, type(None)]
    assert good.completion() == run(model, [[7]], {"max_new_tokens": 1})[0][0]
    assert not batch.unfinished


def test_a_batch_reads_a_shared_start_once(tmp_path, monkeypatch):
    lm, steps, step = packmul.LanguageModel(save("llama", tmp_path)), [], Batch.step
    monkeypatch.setattr(Batch, "step", lambda self: steps.append(self) or step(self))
    lm.generate_batch([[*random_ids(150), i] for i in range(20)], max_new_tokens=1)
    assert len(steps) == 2


@pytest.mark.parametrize("changes", [{"vocab_size": 270}, {"vocab_size": 320}, {"n_positions": 30}])
def test_a_draft_may_have_other_padding_or_less_context(changes, tmp_path):
    folders = save("llama", tmp_path / "model"), save("gpt2", tmp_path / "draft", **changes)
    for folder in folders:
        add_byte_tokenizer(folder)
    prompt, options = [5, 299, 280], {"max_new_tokens": 60, "ignore_eos": True}
    expected = packmul.LanguageModel(folders[0]).generate(prompt, speculate=False, **options)
    assert run(Loaded(folders[0], draft=folders[1]), [prompt], options, eager=True)[0] == [expected]
    assert (
        packmul.LanguageModel(folders[0], draft=folders[1]).generate(prompt, **options) == expected
    )


def test_a_draft_with_other_tokens_is_refused(tmp_path):
    model, draft = save("llama", tmp_path / "a"), save("llama", tmp_path / "b", vocab_size=200)
    with pytest.raises(ValueError, match="vocabulary of 200, and the model of 300"):
        packmul.LanguageModel(model, draft=draft)
    add_byte_tokenizer(model)
    add_tokenizer(draft, None)
    with pytest.raises(ValueError, match=r"another vocabulary: token \d+ is"):
        packmul.LanguageModel(model, draft=draft)
    with pytest.raises(TypeError, match="draft must be a path or a name, not bool"):
        packmul.LanguageModel(model, draft=True)
