"""From a text file to windows of tokens."""

import json
import random
import re

import pytest
import tokenizers
import torch
import transformers

from packmul._files.text.corpus import read_corpus
from packmul._files.text.decoding import read_text
from packmul._quality.text import Windows
from tiny_models import add_tokenizer, save_model

PROSE = "The owner of the café said “hello” to us.\nHer crème brûlée costs €6.\n"
CHAT = [
    {"role": "user", "content": "w5 w6"},
    {"role": "assistant", "content": None, "tool_calls": []},
    {"role": "assistant", "content": [{"type": "text", "text": "w7"}, {"type": "image"}]},
]
RECORDS = [{"id": "w90", "text": "w3\N{LINE SEPARATOR}w4"}, {"text": ""}, {"messages": CHAT}]
JSONL = "\n\n".join(json.dumps(each, ensure_ascii=False) for each in RECORDS)


@pytest.fixture
def source(tmp_path):
    return add_tokenizer(save_model("gpt2", tmp_path / "float"))


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that is tokenized."""
    lengths, ids = [], Windows._ids
    monkeypatch.setattr(Windows, "_ids", lambda w, text: lengths.append(len(text)) or ids(w, text))
    return lengths


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]
)
def test_text_reads_the_same_however_it_was_saved(encoding, ending, tmp_path, capsys):
    file = tmp_path / "text"
    file.write_text(PROSE, encoding, newline=ending)
    assert read_text(file, encoding.removesuffix("-sig")) == PROSE
    assert not capsys.readouterr().err
    assert read_text(file) == PROSE
    said = re.fullmatch(r"packmul: reading .*text as (\S+);.*\n|", capsys.readouterr().err)[1]
    assert (said is None) == encoding.startswith("utf-8")
    assert file.read_text(said or "utf-8-sig") == PROSE


@pytest.mark.parametrize("flag", ["--text", "--calibrate"])
def test_an_encoding_may_be_named(flag, source, tmp_path, cli):
    file = tmp_path / "book"
    start = ("eval", source, "--reference", source)
    start = start if flag == "--text" else ("quantize", source, tmp_path / "out")
    for saved, named, message in [
        ("utf-8", "utf-9", "must be a text encoding.*utf-9"),
        ("utf-8", "hex", "must be a text encoding.*hex"),
        ("cp1252", "utf-8", "book is not utf-8 text.* position 20"),
        ("utf-16-le", "latin-1", "book is not latin-1 text"),
    ]:
        file.write_text(PROSE, saved)
        assert re.search(message, cli(*start, flag, file, "--encoding", named, fails=True))
    file.write_text("w1 w2 w3 w4 w5", "cp500")
    output = cli(*start, flag, file, "--encoding", "cp500")
    assert ("On 4 tokens" if flag == "--text" else "on 5 tokens") in output


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.txt", JSONL),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a", "\n\ufeff".join(json.dumps(each, indent=2) for each in RECORDS)),
    ],
    ids=["JSONL", "by another name", "list", "indented and joined"],
)
def test_records_give_their_text_or_messages(name, content, source, tmp_path):
    (tmp_path / name).write_text(content, "utf-8")
    corpus = read_corpus(tmp_path / name)
    assert Windows(source).consecutive(corpus)[0].tolist() == [3, 4, 5, 6, 7]
    add_tokenizer(source, "{% for m in messages %}w8 {{ m.content }} {% endfor %}")
    assert Windows(source).consecutive(corpus)[0].tolist() == [3, 4, 8, 5, 6, 8, 8, 7]
    assert Windows(source).spread(corpus, 99).tolist() == [[3, 4, 8, 5, 6, 8, 8, 7]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "w1', "does not start valid JSON"),
        ("[1]", "must be a JSON object"),
        ('{"prompt": "w1"}', "neither text nor messages.*prompt"),
        ('{"text": 5}', "text must be a string"),
        ('{"text": "\\ud800"}', "surrogate"),
        ('{"messages": "w1"}', "must be a list"),
        ('{"messages": [{"content": "w1"}]}', "with a role"),
        ('{"messages": [{"role": "user"}]}', "content must be a string"),
        ('{"messages": [{"role": "user", "content": "w1"}]}', "chat template .* failed: no"),
    ],
)
def test_a_bad_line_is_named(line, message, source, tmp_path, cli):
    add_tokenizer(source, "{{ raise_exception('no') }}")
    (tmp_path / "a.jsonl").write_text(f'{{"text": "w1 w2"}}\n\n{line}\n')
    error = cli("eval", source, "--reference", source, "--text", tmp_path / "a.jsonl", fails=True)
    assert re.search(f"a.jsonl, line 3.*{message}", error)


def test_other_json_is_text_only_under_another_name(tmp_path):
    for name in ("a.json", "a.txt"):
        (tmp_path / name).write_text('{"prompt": "w1"}')
    assert read_corpus(tmp_path / "a.txt").passage(0, 99, str) == '{"prompt": "w1"}'
    with pytest.raises(ValueError, match="line 1 has neither text nor messages"):
        read_corpus(tmp_path / "a.json")


def test_the_first_tokens_are_those_of_the_whole_text(source, tmp_path, tokenized):
    """With words so long that a cut often falls inside the last token that is wanted."""
    words = [letter * length for letter in "ab" for length in (1, 2, 50, 300)]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(["?", *words])}, "?")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(source)
    chosen = random.Random(0).choices(words, k=5000)
    (tmp_path / "a.txt").write_text(" ".join(chosen))
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": word}) for word in chosen))
    maker = Windows(source)
    for corpus in map(read_corpus, (tmp_path / "a.txt", tmp_path / "a.jsonl")):
        for most in range(2, 33):
            expected = [words.index(word) + 1 for word in chosen[:most]]
            assert torch.cat(maker.consecutive(corpus, most)).tolist() == expected
    assert max(tokenized) < len(corpus) / 20


def test_calibration_draws_from_all_over_a_long_text(source, tokenized):
    text = "".join(f"w{i} " * 10_000 for i in range(10, 50))
    windows = Windows(source).spread(text, 8 * 32)
    assert windows[:, 1:].tolist() == [[i] * 31 for i in range(10, 50, 5)]
    assert windows.all()  # no word was cut in two
    assert sum(tokenized) < len(text) / 20
    # Where the text ends too soon, a window starts earlier.
    assert Windows(source).spread("w5 " * 100 + " " * 10_000, 64).tolist() == [[5] * 32] * 2
    assert Windows(source).spread("w5 w6" + " " * 10_000, 64).tolist() == [[5, 6]]
