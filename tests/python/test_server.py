"""`packmul serve`, in a process of its own, through OpenAI's client."""

import concurrent.futures
import contextlib
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import openai
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import packmul
from decoder_models import add_byte_tokenizer, random_ids, save, save_scripted
from packmul._files.text.tokenizer import Tokenizer
from packmul._server.app import LARGEST_BODY
from packmul._server.tool_calls import CallFinder

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ mood }}</s>{% endfor %}>"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"model": "m", "prompt": "a", "max_tokens": 10**9, "extra_body": {"ignore_eos": True}}


class Server:
    def __init__(self, folder, *flags):
        command = [
            sys.executable,
            "-m",
            "packmul",
            "serve",
            folder,
            "--port",
            "0",
            "--threads",
            "1",
        ]
        self.process = subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True)
        while not (found := re.search(r"http://127.0.0.1:(\d+)/v1", said := self.said())):
            assert said, "it ended"
        self.port = int(found[1])
        self.client = openai.OpenAI(base_url=found[0], api_key="sesame", max_retries=0)

    def said(self):
        return self.process.stderr.readline()

    def close(self):
        self.process.terminate()
        assert (self.process.communicate(timeout=60)[1], self.process.returncode) == ("", 0)

    def chat(self, messages=HELLO, **fields):
        return self.client.chat.completions.create(model="m", messages=messages, **fields)

    def send(self, path, body=None, key="sesame", wait=True, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        body = json.dumps(body) if isinstance(body, dict) else body
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        connection.request("GET" if body is None else "POST", path, body, headers)
        if not wait:
            return connection
        with contextlib.closing(connection):
            reply = connection.getresponse()
            return reply.status, json.load(reply)

    def wait_for(self, requests):
        deadline = time.monotonic() + 60
        while self.send("/health")[1]["requests"] != requests:
            assert time.monotonic() < deadline


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save("llama", tmp_path_factory.mktemp("llama"), max_position_embeddings=1_000_000)
    add_byte_tokenizer(folder, TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def lm(folder):
    return packmul.LanguageModel(folder)


@pytest.fixture(scope="module")
def server(folder):
    flags = ("--api-key", "sesame", "--parallel", "8", "--cache-memory", "0.0005")  # 5 pages
    with contextlib.closing(Server(folder, *flags)) as server:
        yield server


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"seed": 3}, {"seed": -1, "top_p": 0.7, "stop": ["e", "ab"]}]
)
def test_answers_are_the_librarys_streamed_or_not(server, lm, options):
    expected = lm.generate(HELLO, max_new_tokens=60, **{"temperature": 1} | options)
    reply = server.chat(max_tokens=60, **options)
    assert reply.choices[0].message.content == expected.text
    assert reply.choices[0].finish_reason == expected.finish_reason
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (12, len(expected.ids))

    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.chat(max_completion_tokens=60, **streaming, **options)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(each.delta.content for each in choices) == expected.text
    assert choices[-1].finish_reason == expected.finish_reason
    assert not any(each.finish_reason for each in choices[:-1])
    assert choices[0].delta.role == "assistant"
    assert (last.choices, last.usage.total_tokens) == ([], reply.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == 11


def test_completions_take_text_ids_and_lists(server, lm):
    create = server.client.completions.create
    for prompt in ("Once", [9, 8], ["a", "b"], [[4], [5, 6]]):
        prompts = [prompt] if prompt in ("Once", [9, 8]) else prompt
        expected = [
            lm.generate(p, max_new_tokens=16, temperature=1, seed=s).text
            for p in prompts
            for s in (7, 8)
        ]
        reply = create(model="m", prompt=prompt, seed=7, n=2)
        assert [(each.index, each.text) for each in reply.choices] == list(enumerate(expected))
        streamed = [""] * len(expected)
        for chunk in create(model="m", prompt=prompt, seed=7, n=2, stream=True):
            streamed[chunk.choices[0].index] += chunk.choices[0].text
        assert streamed == expected


def test_parts_roles_and_template_variables(server, lm):
    parts = [{"type": "text", "text": text} for text in ("Hel", "lo")]
    messages = [{"role": "developer", "content": "Hi"}, {"role": "user", "content": parts}]
    extra = {"chat_template_kwargs": {"mood": "!"}, "user": "me", "frequency_penalty": 0}
    reply = server.chat(messages, temperature=0, max_tokens=20, extra_body=extra)
    same = [{"role": "system", "content": "Hi!"}, {"role": "user", "content": "Hello!"}]
    assert reply.choices[0].message.content == lm.generate(same, max_new_tokens=20).text


def test_logprobs(server, lm, folder):
    prompt = random_ids(4)
    made = lm.generate(prompt, max_new_tokens=16, temperature=1, seed=1).ids
    logits = lm.logits(prompt + made)[3:-1].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    reply = server.client.completions.create(model="m", prompt=prompt, seed=1, logprobs=1)
    scores = reply.choices[0].logprobs
    np.testing.assert_allclose(scores.token_logprobs, expected[range(len(made)), made], atol=1e-5)
    tops = [max(each.values()) for each in scores.top_logprobs]
    np.testing.assert_allclose(tops, expected.max(1), atol=1e-5)

    fields = {"logprobs": True, "top_logprobs": 3, "max_tokens": 30, "temperature": 0}
    choice = server.chat(**fields).choices[0]
    entries = choice.logprobs.content
    _, *chunks = server.chat(stream=True, **fields)
    assert [e for chunk in chunks for e in chunk.choices[0].logprobs.content] == entries
    assert {(len(e.top_logprobs), e.top_logprobs[0].logprob - e.logprob) for e in entries} == {
        (3, 0)
    }
    raw = b"".join(bytes(e.bytes) for e in entries if e.token not in ("<s>", "</s>", "<pad>"))
    assert raw.decode(errors="replace") == choice.message.content


def test_an_answer_is_the_same_among_others_good_and_bad(server, lm):
    """They need more pages than there are, so some are made to wait, and are read again."""
    start = random_ids(250)

    def ask(i):
        if i % 4 == 3:
            return server.send("/v1/completions", {"prompt": [10**6]})[0]
        reply = server.client.completions.create(
            model="m", prompt=start[: 10 * i] + random_ids(i + 1, i), seed=i, max_tokens=70
        )
        return reply.choices[0].text

    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        for i, answer in enumerate(pool.map(ask, range(28))):
            prompt = start[: 10 * i] + random_ids(i + 1, i)
            alone = lm.generate(prompt, max_new_tokens=70, temperature=1, seed=i).text
            assert answer == (400 if i % 4 == 3 else alone)


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"something_new": 1}, "something_new"),
        ({"\ud800": 1}, "\ud800"),
        ({"tools": [TOOL]}, "tools"),
        ({"tools": [TOOL], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "strict"),
        ({"messages": IMAGE}, "image_url"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 2000}]}, "context is 1280"),
        ({"messages": [{"role": "user", "content": "x" * 10**6}]}, "context of 1280"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": 1e300}, "temperature"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": ["a", ""]}, "stop[1]"),
        ({"messages": [{"role": "assistant", "content": "a", "prefix": True}]}, "prefix"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 10**9}, "n asks for"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(server, fields, named):
    status, reply = server.send("/v1/chat/completions", {"messages": HELLO} | fields)
    assert status == 400
    assert named in reply["error"]["message"]


def test_bodies_keys_and_routes(server, folder):
    for body in (b"{", b"[]", b"\xff", b"[" * 100_000, b"{}", b'{"prompt": [{"role": "user"}]}'):
        assert server.send("/v1/completions", body)[0] == 400
    for encoding in ("utf-8-sig", "utf-16"):
        assert server.send("/v1/completions", '{"prompt": "é"}'.encode(encoding))[0] == 200
    large = {"Content-Length": str(LARGEST_BODY + 1)}
    assert server.send("/v1/completions", b"", **large)[0] == 413
    assert server.send("/v1/completions", iter([b" " * LARGEST_BODY, b" "]))[0] == 413
    for key in (None, "sesam", "sésame"):
        assert server.send("/v1/models", key=key)[0] == 401
        assert server.send("/v1/completions", {"prompt": "a"}, key=key)[0] == 401
    assert server.send("/health", key=None) == (200, {"status": "ok", "requests": 0})
    assert server.send("/v1/embeddings", {})[0] == 404
    assert [model.id for model in server.client.models.list()] == [str(folder)]
    assert server.client.models.retrieve(str(folder)).id == str(folder)


def test_a_full_queue_disconnecting_and_sigterm(folder):
    with contextlib.closing(Server(folder, "--parallel", "1", "--queue", "1")) as server:
        create = server.client.completions.create
        running = create(**ENDLESS, stream=True)
        next(running)
        endless = {"prompt": "a", "max_tokens": 10**9, "ignore_eos": True}
        for streaming in (False, True):
            waiting = server.send("/v1/completions", endless | {"stream": streaming}, wait=False)
            server.wait_for(2)
            with pytest.raises(openai.RateLimitError, match="the queue is full"):
                server.chat()
            waiting.close()
            server.wait_for(1)
        running.close()
        assert server.chat(max_tokens=1).usage.completion_tokens == 1

        running = create(**ENDLESS, stream=True)
        next(running)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(running)
        server.process.wait(60)


def test_it_does_not_start_wrongly(folder, cli):
    assert "the API key is empty" in cli("serve", folder, "--api-key", "", fails=True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already" in cli("serve", folder, "--port", port, fails=True)
    small = ("--port", 0, "--cache-memory", 1e-6)
    assert "more than its limit of 1000" in cli("serve", folder, *small, fails=True)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_it_needs_no_pytorch(server):
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


TOOL_TEMPLATE = """{% if tools %}Use <tool_call>: {{ tools | tojson }}{% endif %}
{%- for m in messages %}{{ m.content }}
{%- for call in m.tool_calls or [] %}{{ call.function.arguments.city.upper() }}{% endfor %}
{%- endfor %}{{ '?' if messages[-1].role == 'user' else '!' }}"""
CALL = ["Let me see.\n", "<tool_call>", '{"name": "weather", ', '"arguments": {"city": "Tromsø"}}']


def test_tools_are_called_and_answered(tmp_path):
    scripts = {"?": [*CALL, "</tool_call>"], "!": ["It is cold."]}
    save_scripted(tmp_path, TOOL_TEMPLATE, scripts, special=["<tool_call>", "</tool_call>"])
    with contextlib.closing(Server(tmp_path)) as server:
        first = server.chat(tools=[TOOL], temperature=0)
        with server.client.chat.completions.stream(
            model="m", messages=HELLO, temperature=0, extra_body={"tools": [TOOL]}
        ) as stream:
            streamed = stream.get_final_completion()
        for choice in (first.choices[0], streamed.choices[0]):
            (call,) = choice.message.tool_calls
            assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
            assert call.function.name == "weather"
            assert json.loads(call.function.arguments) == {"city": "Tromsø"}
        result = {"role": "tool", "tool_call_id": call.id, "content": "-3"}
        second = server.chat(
            [*HELLO, first.choices[0].message, result], tools=[TOOL], temperature=0
        )
        assert second.choices[0].message.content == "It is cold."
        assert second.choices[0].finish_reason == "stop"
        assert not server.chat(tools=[TOOL], tool_choice="none").choices[0].message.tool_calls


def test_a_completion_keeps_the_space_that_sentencepiece_would_drop(tmp_path):
    words = ["<unk>", "<s>", "▁big", "▁world", "s", "▁"]
    library = tokenizers.Tokenizer(tokenizers.models.Unigram([(word, 0) for word in words], 0))
    library.add_special_tokens(["<s>"])
    library.decoder = tokenizers.decoders.Metaspace()
    library.save(str(tmp_path / "tokenizer.json"))
    decode = Tokenizer(tmp_path, "llama").decode_after_text
    assert list(map(decode, [[1, 2, 3], [4, 3], [5, 4], [1]])) == [
        " big world",
        "s world",
        " s",
        "",
    ]


def tagged(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (" a <tool b \n", " a <tool b \n", []),
        (f"{tagged('f', {})}\n{tagged('g', {'x': 1})}\n", "", [("f", "{}"), ("g", '{"x": 1}')]),
        (f"a\n{tagged('f', {'x': '</tool_call>'})}", "a", [("f", '{"x": "</tool_call>"}')]),
        (
            f"a <tool_call>[</tool_call> b{tagged('f', None)}",
            "a <tool_call>[</tool_call> b",
            [("f", "{}")],
        ),
        (
            '<tool_call>{"name": "f", "arguments": {"x',
            '<tool_call>{"name": "f", "arguments": {"x',
            [],
        ),
        ('<tool_call>{"name": "f"}', "", [("f", "{}")]),
        (
            tagged("f", "not json") + tagged("g", '{"x":1}'),
            tagged("f", "not json"),
            [("g", '{"x": 1}')],
        ),
        (
            f"<think>or {tagged('f', {})} no</think> {tagged('g', {})}",
            f"<think>or {tagged('f', {})} no</think>",
            [("g", "{}")],
        ),
    ],
)
@given(data=st.data())
def test_calls_are_found_however_the_text_is_cut(text, content, calls, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=20)))
    finder = CallFinder()
    pieces = [finder.push(text[a:b], False) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    pieces.append(finder.push("", True))
    assert "".join(piece for piece, _ in pieces) == content
    assert [tuple(call["function"].values()) for _, found in pieces for call in found] == calls
