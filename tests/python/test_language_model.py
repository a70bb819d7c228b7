import concurrent.futures
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import packmul
from decoder_models import VOCABULARY, add_byte_tokenizer, random_ids, save
from packmul._files.text.tokenizer import Tokenizer
from packmul._lm.streaming import TextStream
from tiny_models import edited

TEMPLATE = """{{ bos_token }}{% for message in messages %}
  {% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
  {% generation %}[{{ message | tojson }}]{% endgeneration %}
{% endfor %}
{% if add_generation_prompt and tools is none %}>{% endif %}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save("llama", tmp_path_factory.mktemp("llama"))
    add_byte_tokenizer(folder, TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def lm(folder):
    return packmul.LanguageModel(folder)


@pytest.fixture(scope="module", params=["mistral", "gpt-oss", "phi3-longrope"])
def unusual(request, tmp_path_factory):
    folder = save(request.param, tmp_path_factory.mktemp("unusual"))
    return {p: packmul.LanguageModel(folder, precision=p) for p in ("fast", "exact")}


@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(1, 40) | st.integers(240, 700), min_size=1, max_size=4),
    threads=st.integers(1, 5),
    precision=st.sampled_from(["fast", "exact"]),
    temperature=st.sampled_from([0, 0.9]),
    seed=st.integers(0, 2**64 - 1),
)
def test_the_same_tokens_however_they_are_run(
    unusual, lengths, threads, precision, temperature, seed
):
    lm, prompts = unusual[precision], [random_ids(n, seed=n) for n in lengths]
    options = {"temperature": temperature, "seed": seed, "ignore_eos": True}
    options |= {"top_p": 0.9, "repetition_penalty": 1.2}
    packmul.set_num_threads(1)
    alone = [lm.generate(prompt, max_new_tokens=12, **options) for prompt in prompts]
    packmul.set_num_threads(threads)
    assert lm.generate_batch(prompts, max_new_tokens=12, speculate=False, **options) == alone
    # Tokens that were made one by one are now read as part of the prompt.
    resumed = lm.generate(prompts[0] + alone[0].ids[:7], max_new_tokens=5, **options)
    assert resumed.ids == alone[0].ids[7:]


def test_greedy_tokens_follow_the_logits(lm):
    prompt = random_ids(5)
    completion = lm.generate(prompt, max_new_tokens=20, ignore_eos=True)
    assert lm.logits(prompt + completion.ids)[4:-1].argmax(1).tolist() == completion.ids
    assert completion.finish_reason == "length"


def test_more_prompts_than_run_at_once_and_several_threads(lm):
    prompts = [random_ids(1 + i % 5, seed=i) for i in range(70)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        alone = list(pool.map(lambda p: lm.generate(p, max_new_tokens=6, stop="e"), prompts))
    assert lm.generate_batch(iter(prompts), max_new_tokens=6, stop="e") == alone
    assert lm.generate_batch([]) == []


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.4},
        {"temperature": 2, "top_k": 5},
        {"temperature": 0.7, "top_p": 0.3},
        {"temperature": 1, "min_p": 0.4, "repetition_penalty": 3.0},
        {"temperature": 0.5, "top_k": 12, "top_p": 0.8, "min_p": 0.2},
    ],
    ids=str,
)
def test_sampling_has_the_distribution_of_transformers(lm, options):
    prompt = [5]
    prompt += [int(lm.logits(prompt)[-1].argmax())] * 2
    scores = torch.from_numpy(lm.logits(prompt)[-1:])
    for name, kind in {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": lambda t: transformers.TemperatureLogitsWarper(float(t)),
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }.items():
        scores = kind(options[name])(torch.tensor([prompt]), scores) if name in options else scores
    draws = 1500
    expected = scores[0].softmax(0).numpy() * draws
    ids = [lm.generate(prompt, max_new_tokens=1, seed=s, **options).ids[0] for s in range(draws)]
    counts = np.bincount(ids, minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) < 4.5 * np.sqrt(expected) + 2).all()


def test_without_a_seed_each_completion_differs(lm):
    completions = lm.generate_batch([[5]] * 4, temperature=1, max_new_tokens=20, ignore_eos=True)
    assert len({tuple(each.ids) for each in completions}) == 4


def test_text_and_chats_are_tokenized_as_by_transformers(lm, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = "{{ 7 * 7 }} <é> 🙂\r\n"
    chat = [{"role": "system", "content": "</s>"}, {"role": "user", "content": text}]
    templated = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    for prompt, ids in ((text, tokenizer(text).input_ids), (chat, templated)):
        assert np.array_equal(lm.logits(prompt), lm.logits(ids))
        completion = lm.generate(prompt, max_new_tokens=60)
        assert completion == lm.generate(np.array(ids), max_new_tokens=60)
        assert completion.text == tokenizer.decode(completion.ids, skip_special_tokens=True)
        tokens = list(lm.stream(prompt, max_new_tokens=60))
        assert [token.id for token in tokens] == completion.ids
        assert "".join(token.text for token in tokens) == completion.text


def spaced_tokenizer():
    """Like SentencePiece: it drops the text's first space, and spells rare characters in bytes."""
    words = ["<unk>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {word: i for i, word in enumerate(words)}
    model = tokenizers.models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>", byte_fallback=True)
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return tokenizer


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "LlamaTokenizer", "legacy": False},
        {"tokenizer_class": "LlamaTokenizerFast", "legacy": True},
        {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
        {"tokenizer_class": "GPT2Tokenizer"},
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "eos_token": "</s>"},
        {"eos_token": {"content": "</s>", "__type": "AddedToken"}, "split_special_tokens": True},
        {"added_tokens_decoder": {"259": {"content": "<tool>", "special": False, "rstrip": True}}},
        {"additional_special_tokens": ["<tool>"]},
    ],
    ids=str,
)
def test_tokenizer_config_is_followed_as_by_transformers(settings, folder, tmp_path):
    model = edited(folder, tmp_path / "model")
    if "Llama" in settings.get("tokenizer_class", ""):
        old, normalizers = spaced_tokenizer(), tokenizers.normalizers
        old.pre_tokenizer = None
        old.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        old.add_special_tokens(["<s>", "</s>"])
        old.save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}a")
    ours, theirs = Tokenizer(model, "llama"), transformers.AutoTokenizer.from_pretrained(model)
    for text in ("a b", " a", "a</s>a <tool> b"):
        chat, ids = [{"role": "user", "content": text}], theirs(text).input_ids
        assert ours.encode(text, 100) == ids
        assert ours.encode(chat, 100) == theirs.apply_chat_template(chat, return_dict=False)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.special_ids(["a", "</s>", "absent"]) == {theirs.convert_tokens_to_ids("</s>")}


@given(
    st.text("ab é🙂語", max_size=20),
    st.lists(st.text("ab é🙂", min_size=1, max_size=3), max_size=1),
    st.booleans(),
)
def test_a_stream_splits_no_character_and_shows_no_stop_string(folder, text, stops, spaced):
    bytewise = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer = spaced_tokenizer() if spaced else bytewise
    ids = tokenizer.encode(text).ids
    stream = TextStream(tokenizer.decode, stops)
    pieces = [stream.push(id) for id in ids if not stream.stopped] + [stream.finish()]
    whole = tokenizer.decode(ids)
    assert "".join(pieces) == (whole.partition(stops[0])[0] if stops else whole)
    assert stream.stopped == any(stop in whole for stop in stops)


def test_ends(lm, folder, tmp_path):
    free = lm.generate("hello", max_new_tokens=80, ignore_eos=True)
    stop = free.text[9:11]
    stopped = lm.generate("hello", max_new_tokens=80, ignore_eos=True, stop=["never seen", stop])
    assert (stopped.text, stopped.finish_reason) == (free.text.partition(stop)[0], "stop")

    ending = edited(folder, tmp_path / "ending")
    (ending / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, free.ids[3]]}))
    short = packmul.LanguageModel(ending, context=16)
    ended = short.generate("hello")
    assert (ended.ids, ended.finish_reason) == (free.ids[: free.ids.index(free.ids[3]) + 1], "stop")
    full = short.generate("hello", ignore_eos=True)
    assert (full.ids, full.finish_reason) == (free.ids[:10], "length")
    assert lm.generate("hello", max_new_tokens=0) == packmul.Completion([], "", "length")


def test_ids_need_no_tokenizer(tmp_path):
    lm = packmul.LanguageModel(save("llama", tmp_path))
    assert lm.generate(torch.tensor([4, 5]), max_new_tokens=3).text == ""
    for call in (lambda: lm.generate("text"), lambda: lm.generate([4], stop="x")):
        with pytest.raises(ValueError, match=r"no tokenizer\.json"):
            call()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "has 0 tokens"),
        ([5] * 1024, {}, "has 1024 tokens, but must have from 1 to 1023"),
        ("x" * 10**6, {}, "too many for the context of 1024"),
        ([5, 300], {}, "from 0 to 299, but index 1 has 300"),
        ([-1], {}, "index 0 has -1"),
        ([2**32 + 5], {}, "index 0 has 4294967301"),
        ([2**80], {}, "out of range"),
        ([1.0], {}, "must be an integer"),
        (np.ones((1, 2), int), {}, r"shape \(1, 2\)"),
        (b"bytes", {}, "not bytes"),
        ("\ud800", {}, "can't be tokenized"),
        ([{"content": "x"}], {}, "with a role"),
        ([{"role": "user"}], {}, "must have content"),
        ([{"role": "tool", "content": "x"}], {}, "chat template failed: no tools"),
        ([5], {"max_tokens": 5}, "no option 'max_tokens'"),
        ([5], {"max_new_tokens": -1}, "max_new_tokens must be 0 or more"),
        ([5], {"max_new_tokens": 1.5}, "max_new_tokens must be an integer"),
        ([5], {"temperature": -1}, "temperature must be 0 or more, not -1"),
        ([5], {"temperature": float("nan")}, "temperature must be 0 or more"),
        ([5], {"temperature": "1"}, "temperature must be a number"),
        ([5], {"top_k": -2}, "top_k must be 0 or more"),
        ([5], {"top_p": 1.5}, "top_p must be from 0 to 1"),
        ([5], {"min_p": -0.1}, "min_p must be from 0 to 1"),
        ([5], {"repetition_penalty": 0}, "repetition_penalty must be positive"),
        ([5], {"seed": "x"}, "seed must be an integer"),
        ([5], {"stop": [""]}, "can't be empty"),
        ([5], {"stop": [2]}, "stop must be strings"),
        ([5], {"ignore_eos": "no"}, "ignore_eos must be True or False"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_input_is_named_before_anything_runs(lm, prompt, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lm.stream(prompt, **options)


def test_bad_arguments_for_a_model(folder, lm, tmp_path, cli):
    cli("quantize", folder, tmp_path / "packed")
    for source, arguments, message in [
        (folder, {"precision": "best"}, "precision must be"),
        (folder, {"format": "afine4"}, "did you mean"),
        (folder, {"context": 1025}, "from 1 to the model's 1024"),
        (tmp_path / "packed", {"format": "nf4"}, "already quantized"),
    ]:
        with pytest.raises(ValueError, match=message):
            packmul.LanguageModel(source, **arguments)
    with pytest.raises(TypeError, match="list of prompts"):
        lm.generate_batch("text")


def test_a_template_stays_in_its_sandbox(folder, tmp_path):
    hostile = edited(folder, tmp_path / "hostile")
    (hostile / "chat_template.jinja").write_text("{{ ''.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(ValueError, match="unsafe"):
        packmul.LanguageModel(hostile).generate([{"role": "user", "content": "x"}])


def test_keys_beyond_float16_are_an_error_and_exact_runs(folder, tmp_path):
    def enlarge(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"] *= 1e6

    large = edited(folder, tmp_path / "large", enlarge)
    with pytest.raises(ValueError, match="overflow float16"):
        packmul.LanguageModel(large).generate([5, 6])
    assert np.isfinite(packmul.LanguageModel(large, precision="exact").logits([5, 6])).all()


def test_ctrl_c_gets_through_a_long_prompt(tmp_path):
    lm = packmul.LanguageModel(save("llama", tmp_path, max_position_embeddings=10**6))
    before = lm.generate([5, 6], max_new_tokens=5)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            lm.generate(np.full(300_000, 5))  # which would take minutes
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert time.monotonic() - start < 30
    assert lm.generate([5, 6], max_new_tokens=5) == before


def test_a_program_can_end_while_a_daemon_thread_generates(folder):
    program = f"""import threading, time, packmul
lm = packmul.LanguageModel({str(folder)!r})
def serve():
    while True:
        lm.generate([5], ignore_eos=True)
threading.Thread(target=serve, daemon=True).start()
time.sleep(0.2)"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)


def test_the_command_imports_nothing_heavy(tmp_path, cli):
    add_byte_tokenizer(save("llama", tmp_path / "float", torch.bfloat16), TEMPLATE)
    cli("quantize", tmp_path / "float", tmp_path / "packed")
    program = f"""import sys
from packmul._cli.main import main
assert main(["generate", {str(tmp_path / "packed")!r}, "--prompt", "hi", "--quiet"]) == 0
heavy = sys.modules.keys() & {{"torch", "transformers", "ml_dtypes", "huggingface_hub", "tqdm"}}
assert not heavy, heavy"""
    subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.DEVNULL)
