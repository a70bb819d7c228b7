import io
import json
import os
import pty
import re
import select
import signal
import sys

import pytest

import packmul
from decoder_models import add_byte_tokenizer, save, save_scripted
from packmul._cli.main import main

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}a:"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save("llama", tmp_path_factory.mktemp("llama"), max_position_embeddings=100_000)
    add_byte_tokenizer(folder, TEMPLATE)
    (folder / "generation_config.json").write_text('{"eos_token_id": []}')
    return folder


@pytest.fixture(scope="module")
def polite(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("polite"), TEMPLATE, {":": ["Very", " well"]})


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(typed, *arguments, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
        capsys.readouterr()
        assert main(["chat", *map(str, arguments)]) == status
        return capsys.readouterr()

    return run


def answers(folder, lines, **options):
    lm, messages = packmul.LanguageModel(folder), [{"role": "system", "content": "Be brief"}]
    for line in lines:
        messages.append({"role": "user", "content": line})
        text = lm.generate(messages, max_new_tokens=9, **options).text
        messages.append({"role": "assistant", "content": text})
    return "".join(message["content"] + "\n" for message in messages[2::2])


@pytest.mark.parametrize(
    "typed", [b"one\ntwo\\\nlines\n", b"\xef\xbb\xbfone\r\n\r\ntwo\\\r\nlines\r\n/exit\r\nthree"]
)
def test_each_answer_follows_the_whole_conversation(folder, chat, typed):
    out, err = chat(typed, folder, "--system", "Be brief", "--max-new-tokens", 9)
    assert out == answers(folder, ["one", "two\nlines"])
    assert err.count("the answer was cut at --max-new-tokens") == 2


def test_defaults_are_the_models(tmp_path, chat):
    add_byte_tokenizer(save("llama", tmp_path), TEMPLATE)
    config = {"do_sample": True, "temperature": 1.5, "top_p": 0.8, "max_new_tokens": 9}
    (tmp_path / "generation_config.json").write_text(json.dumps(config | {"num_beams": 2}))
    flags = (tmp_path, "--system", "Be brief", "--seed", 4)
    out, err = chat(b"one\n", *flags)
    assert out == answers(tmp_path, ["one"], temperature=1.5, top_p=0.8, top_k=50, seed=4)
    assert "num_beams = 2 in generation_config.json is not applied" in err
    assert chat(b"one\n", *flags, "--temperature", 0).out == answers(tmp_path, ["one"]) != out


def test_each_turn_reads_only_its_new_tokens(polite, chat):
    out, err = chat(b"hello\nhello\nhello\n/clear\nbye\n", polite)
    assert out == "Very well\n" * 4
    # "u:hello</s>a:", then after the end token too, and at last all but the "u:".
    assert re.findall(r"\[(\d+) prompt tokens", err) == ["10", "11", "11", "6"]


def test_a_full_context_drops_the_oldest_turns(polite, chat):
    out, err = chat(b"hello\n" * 6, polite, "--context", 60, "--system", "x")
    assert out == "Very well\n" * 6
    assert "the context of 60 tokens is full; dropped the oldest 2 turns" in err
    err = chat(b"hello\n" + b"x" * 70, polite, "--context", 60, status=1).err
    assert "the prompt has 75 tokens, but must have from 1 to 59" in err


def test_bytes_that_are_not_text_are_named(polite, chat):
    assert r"'caf\udce9' is not valid utf-8" in chat(b"caf\xe9\n", polite, status=1).err


def test_a_model_with_no_template_is_refused(tmp_path, chat):
    add_byte_tokenizer(save("llama", tmp_path))
    assert "has no chat template" in chat(b"", tmp_path, status=1).err


def test_at_a_terminal_lines_are_edited_and_ctrl_c_stops_only_the_answer(folder):
    pytest.importorskip("readline")
    child, terminal = pty.fork()
    if child == 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execv(sys.executable, [sys.executable, "-m", "packmul", "chat", str(folder)])

    def after(typed, wanted):
        os.write(terminal, typed)
        seen = b""
        while not re.search(wanted, seen, re.DOTALL):
            assert select.select([terminal], [], [], 120)[0], seen[-300:]
            seen += os.read(terminal, 4096)

    try:
        after(b"", rb"> $")
        after(b"hello\n", rb".{100}")
        after(b"\x03", rb"the answer was stopped.*> $")
        os.write(terminal, b"exit\x01/\n")  # Ctrl-A goes to the start of the line
        while select.select([terminal], [], [], 120)[0]:
            try:
                assert len(os.read(terminal, 4096)) < 100
            except OSError:
                break
    finally:
        os.close(terminal)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
