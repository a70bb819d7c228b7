"""Our GGUF files in llama.cpp itself, and our encoders against ggml's."""

import ctypes
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest

import decoder_models
import gguf_files
import packmul
from packmul._cli.main import main
from packmul._files.tools.gguf.mixes import MIXES

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = [name for name in packmul.formats() if name.startswith(("q", "iq"))]


def write(source, file, *options):
    assert main(["quantize", str(source), str(file), "--layout", "gguf", *options]) == 0
    return file


def opened(file, **options):
    return llama_cpp.Llama(str(file), n_threads=2, verbose=False, **options)


def ggml_s_values(w, format):
    library = ctypes.CDLL(
        str(next((Path(llama_cpp.__file__).parent / "lib").glob("libggml-base.*")))
    )
    kind = gguf.GGMLQuantizationType[format.upper()]
    blocks = np.empty(gguf.quant_shape_to_byte_shape(w.shape, kind), np.uint8)
    arguments = (kind, w.ctypes.data, blocks.ctypes.data, 0, *w.shape, 0)
    library.ggml_quantize_chunk(*map(ctypes.c_int64, arguments))
    return gguf.dequantize(blocks, kind)


@pytest.mark.parametrize("format", FORMATS)
def test_our_squared_error_is_no_larger_than_ggml_s(format):
    random, shape = np.random.default_rng(0), (64, 1024)
    normal = random.normal(size=shape)
    for name, values in {
        "normal": normal,
        "heavy tails": random.standard_t(3, shape),
        "uniform": random.uniform(-1, 1, shape),
        "positive": normal + 3,
        "negative": normal - 3,
        "uneven": normal * random.lognormal(size=(64, 64)).repeat(16, 1),
        "tiny": normal * 1e-4,
        "sparse": normal * (random.random(shape) < 0.1),
    }.items():
        w = values.astype(np.float32)
        theirs = np.square(ggml_s_values(w, format) - w, dtype=np.float64).sum()
        for method in (None, "search"):
            ours = packmul.dequantize(packmul.quantize(w, format, method=method))
            assert np.square(ours - w, dtype=np.float64).sum() <= theirs, (name, method)


@pytest.mark.parametrize("kind", gguf_files.KINDS)
def test_llama_cpp_computes_the_same_model(kind, tmp_path):
    # It ignores the window in these.
    no_window = {"sliding_window": None} if kind in ("mixtral", "phi3") else {}
    source = gguf_files.save(kind, tmp_path / "float", **no_window)
    gguf_files.add_tokenizer(source, pieces=False)
    file = write(source, tmp_path / "model.gguf", "--format", "q8_0")
    ids = decoder_models.random_ids(30)
    peer = opened(file, logits_all=True, n_ctx=256)
    peer.eval(ids)
    ours = packmul.LanguageModel(file, precision="exact").logits(ids)
    # It rounds activations, which may send the odd token to another expert.
    errors = np.linalg.norm(peer.scores[:30] - ours, axis=1) / np.linalg.norm(ours, axis=1)
    assert np.quantile(errors, 0.75) < 0.05


@pytest.mark.parametrize("pieces", [False, True], ids=["bytes", "pieces"])
def test_llama_cpp_gives_the_same_tokens(pieces, tmp_path):
    source = gguf_files.save("llama", tmp_path / "float")
    original = gguf_files.add_tokenizer(source, pieces)
    peer = opened(write(source, tmp_path / "model.gguf"), vocab_only=True)
    for text in gguf_files.TEXTS:
        assert peer.tokenize(text.encode(), special=True) == original.encode(text).ids, text


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("llama", {"num_hidden_layers": 17, "num_key_value_heads": 1, "intermediate_size": 288}),
        ("mixtral", {"num_local_experts": 8}),
        ("phi3", {"num_hidden_layers": 9, "tie_word_embeddings": True}),
    ],
)
def test_mixes_choose_the_types_that_llama_quantize_does(kind, sizes, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256} | sizes
    source = gguf_files.save(kind, tmp_path / "float", **sizes)
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    near_float = write(source, tmp_path / "q8_0.gguf", "--format", "q8_0")
    floats = {
        name: ("F32", gguf.dequantize(data, gguf.GGMLQuantizationType[own]))
        for name, (own, data) in gguf_files.tensors_of(near_float).items()
    }
    fields = gguf.GGUFReader(near_float).fields
    writer = gguf.GGUFWriter(tmp_path / "f32.gguf", fields["general.architecture"].contents())
    for key, field in list(fields.items())[4:]:
        writer.add_key_value(key, field.contents(), field.types[0])
    for name, (_, data) in floats.items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for mix in sorted(MIXES.keys() - {"q2_k_s"}):  # which it makes only with an importance matrix
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = gguf.LlamaFileType[f"MOSTLY_{mix.upper()}"]
        source_file = bytes(tmp_path / "f32.gguf")
        assert (
            llama_cpp.llama_model_quantize(source_file, bytes(theirs), ctypes.byref(settings)) == 0
        )
        write(source, ours, "--format", mix, "--overwrite")
        a, b = ({n: t[0] for n, t in gguf_files.tensors_of(f).items()} for f in (ours, theirs))
        assert a == b, mix


def test_llama_cpp_chats_with_a_real_model(tmp_path):
    file = write(SMOLLM, tmp_path / "smollm.gguf")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    peer, lm = opened(file), packmul.LanguageModel(file)
    answer = peer.create_chat_completion(chat, temperature=0, max_tokens=200)["choices"][0]
    assert ("Paris" in answer["message"]["content"], answer["finish_reason"]) == (True, "stop")
    assert "Paris" in lm.generate(chat).text
    for text in (
        *gguf_files.TEXTS[1:],
        "<|im_start|>user\nHi<|im_end|>",
        Path(__file__).read_text(),
    ):
        ids = lm._model.encode(text, 8000).tolist()
        assert ids == peer.tokenize(text.encode(), special=True), text
