"""A damaged or hostile GGUF file gets one line that names it, under a cap on memory."""

import random
import struct

import numpy as np
import pytest

import packmul
from gguf_files import rewritten, tensors_of
from support import DATA
from test_untrusted import memory_cap  # noqa: F401

LLAMA = DATA / "gguf" / "llama-q4_k_m" / "model.gguf"
WHOLE = LLAMA.read_bytes()
# Where the first tensor's axes are counted. Its two lengths, type and offset follow.
FIRST = WHOLE.index(b"output.weight") + len("output.weight")


def with_number(at, code, value):
    return WHOLE[:at] + struct.pack(code, value) + WHOLE[at + struct.calcsize(code) :]


def with_list(kind, count):
    return WHOLE[:24] + struct.pack("<Q1sIIQ", 1, b"k", 9, kind, count) + bytes(4096)


DAMAGED = {
    "empty": (b"", "not a GGUF file"),
    "a web page": (b"<html>", "not a GGUF file"),
    "cut in its counts": (WHOLE[:13], "ends within its header"),
    "cut in its keys": (WHOLE[:400], "ends within"),
    "cut in its tensors": (WHOLE[:-40], "ends before blk.1"),
    "version": (with_number(4, "<I", 4), "version 4"),
    "big-endian": (with_number(4, ">I", 3), "big-endian"),
    "tensors": (with_number(8, "<Q", 1 << 60), "the limit is 65,536"),
    "keys": (with_number(16, "<Q", 1 << 60), "the limit is 65,536"),
    "a key's length": (with_number(24, "<Q", 1 << 62), "ends within"),
    "numbers": (with_list(4, 1 << 61), "ends within k"),
    "strings": (with_list(8, 1 << 40), "the limit is 4,000,000"),
    "lists of lists": (with_list(9, 5), "type 9"),
    "axes": (with_number(FIRST, "<I", 1 << 30), "axes"),
    "a length": (with_number(FIRST + 12, "<Q", 1 << 63), "ends before output.weight"),
    "no rows": (with_number(FIRST + 12, "<Q", 0), "empty shape"),
    "part of a block": (with_number(FIRST + 4, "<Q", 100), "not whole Q6_K blocks"),
    "a type": (with_number(FIRST + 20, "<I", 999), "type number 999"),
    "an offset": (with_number(FIRST + 24, "<Q", (1 << 64) - 32), "ends before output.weight"),
    "overlap": (with_number(FIRST + 24, "<Q", 32), "overlaps"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_damaged_bytes(case, tmp_path, cli):
    content, words = DAMAGED[case]
    (file := tmp_path / "model.gguf").write_bytes(content)
    error = cli("inspect", file, fails=True)
    assert words in error
    assert str(file) in error


@pytest.mark.parametrize(
    ("metadata", "tensors", "words"),
    [
        ({"general.architecture": "bert"}, {}, "architecture is bert"),
        ({"llama.block_count": 1 << 30}, {}, "limit is 4096"),
        ({"llama.block_count": 3}, {}, "lacks"),
        ({"llama.block_count": "two"}, {}, "block_count must be a whole number"),
        ({"llama.embedding_length": None}, {}, "embedding_length is missing"),
        ({"llama.embedding_length": 1 << 30}, {}, "has shape"),
        ({"llama.attention.head_count": [4, 4]}, {}, "head_count"),
        ({"llama.rope.scaling.type": "new"}, {}, "scaled by new"),
        ({"split.count": 2}, {}, "one of 2 parts"),
        ({"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": [1, 2]}, {}, "list of texts"),
        ({}, {"blk.0.ffn_norm.weight": None}, "lacks"),
        ({}, {"blk.0.new.weight": ("F32", np.ones(4, np.float32))}, "blk.0.new.weight"),
        ({}, {"rope_freqs.weight": ("F32", np.zeros(32, np.float32))}, "32 positive numbers"),
        (
            {},
            {"blk.0.attn_q.weight": ("Q4_K", tensors_of(LLAMA)["blk.0.attn_q.weight"][1][:7])},
            "heads",
        ),
    ],
)
def test_senseless_contents(metadata, tensors, words, tmp_path):
    file = rewritten(LLAMA, tmp_path / "model.gguf", metadata, tensors)
    for load in (packmul.LanguageModel, packmul.from_pretrained):
        with pytest.raises(ValueError, match=words):
            load(file)


def test_any_change_to_the_header_is_refused_or_runs(tmp_path):
    numbers, file, refused = random.Random(0), tmp_path / "model.gguf", 0
    for _ in range(300):
        content = bytearray(WHOLE)
        content[numbers.randrange(4, 2000)] = numbers.choice(
            [0, 1, 127, 255, numbers.randrange(256)]
        )
        file.write_bytes(content)
        try:
            packmul.LanguageModel(file).logits([1, 2])
        except ValueError:
            refused += 1
    assert 100 < refused < 300


def test_a_gain_on_plain_rope_is_refused(tmp_path, cli):
    file = rewritten(LLAMA, tmp_path / "m.gguf", {"llama.rope.scaling.attn_factor": 2.0})
    assert "attn_factor" in cli("inspect", file, fails=True)


def test_a_vocabulary_that_merges_in_every_way_is_refused(tmp_path, cli):
    text = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz", k=256))
    tokens = sorted({text[start:end] for end in range(257) for start in range(end)})
    vocabulary = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens}
    file = rewritten(LLAMA, tmp_path / "m.gguf", vocabulary)
    assert "too many ways" in cli("inspect", file, fails=True)
