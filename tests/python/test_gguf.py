"""GGUF's types and files, both ways. tests/peers runs the same through llama.cpp."""

import json
import shutil

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects
from safetensors.numpy import load_file

import decoder_models
import gguf_files
import packmul
from gguf_files import rewritten, tensors_of
from packmul._files import slabs
from support import DATA, gaussian
from tiny_models import assert_expected_logits, float_matrices, formats_of, load_exact, logits

SAMPLES = sorted((DATA / "gguf").iterdir())
LLAMA = DATA / "gguf" / "llama-q4_k_m" / "model.gguf"
FORMATS = [name for name in packmul.formats() if name.startswith(("q", "iq"))]
IDS = torch.tensor([decoder_models.random_ids(40)])


def assert_same_files(a, b):
    ours, theirs = tensors_of(a), tensors_of(b)
    assert ours.keys() == theirs.keys()
    for name, (kind, data) in ours.items():
        assert (kind, data.tobytes()) == (theirs[name][0], theirs[name][1].tobytes()), name


@pytest.mark.parametrize("format", [*FORMATS, "mxfp4"])
def test_any_blocks_decode_as_in_the_gguf_package_and_go_back_unchanged(format):
    kind = gguf.GGMLQuantizationType[format.upper()]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (2, 19, 1024 // values * size), np.uint8)
    q = packmul.from_tensors("gguf", {"weight": blocks}, format=format)
    assert np.array_equal(q.to_tensors("gguf")["weight"], blocks)
    assert q.nbytes <= 1.05 * blocks.nbytes
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, kind)
    finite = np.abs(expected) < 1e37  # ggml has a number for the exponent that MX keeps for NaN
    finite &= format != "mxfp4" or ~np.isnan(packmul.dequantize(q))
    assert finite.mean() > 0.8  # random blocks have some absurd scales
    assert np.array_equal(packmul.dequantize(q)[finite], expected[finite])


@pytest.mark.parametrize("format", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_the_ggml_method_gives_its_bytes(format):
    w = gaussian(33, 256)
    expected = gguf.quantize(w, gguf.GGMLQuantizationType[format.upper()])
    assert np.array_equal(packmul.quantize(w, format).to_tensors("gguf")["weight"], expected)


@pytest.mark.parametrize("folder", SAMPLES, ids=lambda folder: folder.name)
def test_llama_cpp_s_own_files(folder, tmp_path, cli):
    file = folder / "model.gguf"
    model = load_exact(file)
    assert_expected_logits(model, folder)
    assert all(".gate." in name for name in float_matrices(model))
    expected = load_file(folder / "expected.safetensors")
    own = packmul.LanguageModel(file, precision="exact").logits(expected["input_ids"][0])
    np.testing.assert_allclose(own, expected["logits"][0], rtol=0, atol=1e-4)
    assert json.loads(cli("inspect", file, "--json"))["layout"] == "gguf"

    cli("convert", file, tmp_path / "converted", "--layout", "packmul")
    model.save_pretrained(tmp_path / "saved")
    for ours in (tmp_path / "converted", tmp_path / "saved"):
        assert_expected_logits(load_exact(ours), folder)
        cli("convert", ours, tmp_path / "back.gguf", "--layout", "gguf", "--overwrite")
        assert_same_files(tmp_path / "back.gguf", file)


@pytest.mark.parametrize("folder", SAMPLES, ids=lambda folder: folder.name)
def test_a_mix_chooses_the_types_that_llama_cpp_did(folder, tmp_path, cli):
    cli("convert", folder / "model.gguf", tmp_path / "float", "--layout", "float")
    mix = folder.name.partition("-")[2].upper()
    cli("quantize", tmp_path / "float", tmp_path / "out.gguf", "--layout", "gguf", "--format", mix)
    files = (tmp_path / "out.gguf", folder / "model.gguf")
    ours, theirs = ({name: t[0] for name, t in tensors_of(file).items()} for file in files)
    assert ours == theirs
    assert len({gguf.GGUFReader(f).fields["general.file_type"].contents() for f in files}) == 1


@pytest.mark.parametrize("kind", gguf_files.KINDS)
def test_every_architecture_goes_there_and_back(kind, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_ELEMENTS", 5000)
    source, file = gguf_files.save(kind, tmp_path / "float"), tmp_path / "model.gguf"
    skipped = ("--skip", "*.wpe") if kind == "gpt2" else ()
    cli(
        "quantize",
        source,
        tmp_path / "ours",
        "--format",
        "q8_0",
        "--embedding-format",
        "q8_0",
        *skipped,
    )
    cli("convert", tmp_path / "ours", file, "--layout", "gguf")
    expected = logits(load_exact(tmp_path / "ours"), IDS)
    torch.testing.assert_close(logits(load_exact(file), IDS), expected, rtol=0, atol=1e-4)
    own = packmul.LanguageModel(file, precision="exact").logits(IDS[0])
    np.testing.assert_allclose(own, expected[0], rtol=0, atol=2e-4)
    cli("convert", file, tmp_path / "again", "--layout", "packmul")
    cli("convert", tmp_path / "again", tmp_path / "again.gguf", "--layout", "gguf")
    assert_same_files(tmp_path / "again.gguf", file)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("llama-biases", "activation would be silu, not gelu"),
        ("qwen2", "window in layer 1"),
        ("qwen2-yarn", "yarn RoPE"),
        ("qwen3", "yarn RoPE"),
        ("qwen3-moe", "no place for model.layers.1.mlp"),
        ("gemma2", "attention_scale"),
        ("gpt2-scaled", "attention_scale in layer 1"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(kind, words, tmp_path, cli):
    source = decoder_models.save(kind, tmp_path / "float")
    assert words in cli("quantize", source, tmp_path / "x.gguf", "--layout", "gguf", fails=True)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("pieces", [False, True], ids=["bytes", "pieces"])
def test_a_file_alone_has_the_tokenizer_and_the_template(pieces, tmp_path, cli):
    source, file = gguf_files.save("llama", tmp_path / "float"), tmp_path / "model.gguf"
    original = gguf_files.add_tokenizer(source, pieces)
    cli("quantize", source, file, "--layout", "gguf")
    lm, floats = packmul.LanguageModel(file), packmul.LanguageModel(source)
    for text in gguf_files.TEXTS:
        assert lm._model.encode(text, 999).tolist() == original.encode(text).ids, text
        if "<s>" not in text:
            assert lm._model.tokenizer.decode(original.encode(text).ids) == text
    chat = [{"role": "user", "content": "the cat"}]
    assert np.array_equal(lm._model.encode(chat, 999), floats._model.encode(chat, 999))
    assert set(lm._model._end_tokens) == {2}
    printed = cli("generate", file, "--prompt", "the cat", "--quiet", "--max-new-tokens", 5)
    assert printed == lm.generate(chat, max_new_tokens=5).text + "\n"
    summary = json.loads(cli("eval", file, "--reference", source, "--max-tokens", 64, "--json"))
    assert 0 < summary["models"][0]["kl_divergence"] < 0.1


def test_a_tokenizer_that_is_not_known_leaves_a_model_for_ids(tmp_path):
    own = {"model": "gpt2", "pre": "new-rule", "tokens": ["a", "b"], "merges": ["a b"]}
    file = rewritten(LLAMA, tmp_path / "m.gguf", {f"tokenizer.ggml.{k}": v for k, v in own.items()})
    with pytest.warns(UserWarning, match="no tokenizer: .* new-rule"):
        assert len(packmul.LanguageModel(file).generate([5], max_new_tokens=2).ids) == 2


def test_a_float_file_is_quantized_like_any_float_model(tmp_path, cli):
    decoded = {
        name: ("F32", gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))
        for name, (kind, data) in tensors_of(LLAMA).items()
    }
    file = rewritten(LLAMA, tmp_path / "float.gguf", tensors=decoded)
    cli("convert", LLAMA, tmp_path / "folder", "--layout", "float")
    assert torch.equal(
        logits(load_exact(file, "nf4")), logits(load_exact(tmp_path / "folder", "nf4"))
    )
    for source, out in ((file, "a.gguf"), (tmp_path / "folder", "b.gguf")):
        cli("quantize", source, tmp_path / out, "--layout", "gguf", "--format", "q3_k")
    assert_same_files(tmp_path / "a.gguf", tmp_path / "b.gguf")


def test_other_types_are_decoded_only_when_asked(tmp_path, cli):
    kind = gguf.GGMLQuantizationType.TQ2_0
    blocks = gguf.quantize(gaussian(256, 256) / 20, kind)
    file = rewritten(LLAMA, tmp_path / "m.gguf", tensors={"blk.1.ffn_up.weight": ("TQ2_0", blocks)})
    for load in (load_exact, packmul.LanguageModel):
        with pytest.raises(ValueError, match=r"blk\.1\.ffn_up\.weight has the type TQ2_0"):
            load(file)
    assert "TQ2_0" in cli("convert", file, tmp_path / "out", "--layout", "packmul", fails=True)
    assert "1 tq2_0" in cli("inspect", file)
    weight = load_exact(file, dequantize=True).model.layers[1].mlp.up_proj.weight
    assert np.array_equal(weight.detach(), gguf.dequantize(blocks, kind))
    cli(
        "convert", file, tmp_path / "out", "--layout", "packmul", "--requantize", "--format", "int8"
    )
    formats = formats_of(load_exact(tmp_path / "out"))
    assert (formats["model.layers.1.mlp.up_proj"], formats["model.layers.0.mlp.up_proj"]) == (
        "int8",
        "q4_k",
    )


def test_split_files_and_the_ways_to_name_one(tmp_path, monkeypatch, cli):
    served = tmp_path / "served"
    (served / "Q4_K_M").mkdir(parents=True)
    rewritten(LLAMA, served / "Q4_K_M" / "tiny-q4_k_m.gguf", split_max_tensors=8)
    first, second, third = sorted(served.glob("*/*.gguf"))
    others = ("tiny-Q4_K_S.gguf", "tiny-UD-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf", "tiny-IQ4_K_M.gguf")
    for name in others:
        (served / name).write_text("not wanted")

    def download(name, revision, allow_patterns, ignore_patterns):
        files = [str(file.relative_to(served)) for file in served.rglob("*.gguf")]
        (tmp_path / "cache" / "Q4_K_M").mkdir(parents=True, exist_ok=True)
        for file in filter_repo_objects(
            files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            shutil.copy(served / file, tmp_path / "cache" / file)
        return tmp_path / "cache"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    for model in (
        load_exact(second),
        load_exact(first.parent),
        load_exact(first.parent, gguf_file=first.name),
        load_exact("some/repo:Q4_K_M"),
        load_exact("some/repo", gguf_file=f"Q4_K_M/{first.name}"),
    ):
        assert_expected_logits(model, LLAMA.parent)
    assert len(list((tmp_path / "cache").rglob("*.gguf"))) == 3
    assert "no GGUF file for Q8_0" in cli("inspect", "some/repo:Q8_0", fails=True)
    third.unlink()
    assert f"{third}, a part of the model, is missing" in cli("inspect", first, fails=True)


def test_a_fine_tune_is_shipped_with_its_other_layers_unchanged(tmp_path, cli):
    torch.manual_seed(0)
    adapted = peft.get_peft_model(load_exact(LLAMA), peft.LoraConfig(target_modules=["v_proj"]))
    optimizer = torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], 0.01)
    ids, losses = IDS % 96, []
    for _ in range(8):
        losses.append(adapted(ids, labels=ids).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    cli("quantize", tmp_path / "merged", tmp_path / "tuned.gguf", "--layout", "gguf")
    assert load_exact(tmp_path / "tuned.gguf")(ids, labels=ids).loss < losses[-2] < losses[0]
    before, after = tensors_of(LLAMA), tensors_of(tmp_path / "tuned.gguf")
    changed = {name for name in before if before[name][1].tobytes() != after[name][1].tobytes()}
    assert changed == {"blk.0.attn_v.weight", "blk.1.attn_v.weight"}


def test_only_a_gguf_file_is_replaced_and_only_when_asked(tmp_path, cli):
    own, notes = shutil.copy(LLAMA, tmp_path), tmp_path / "notes.txt"
    notes.write_text("mine")
    (tmp_path / "link.gguf").symlink_to(own)
    for source, out, flags, words in (
        (LLAMA, own, (), "give --overwrite"),
        (LLAMA, notes, ("--overwrite",), "not a GGUF file"),
        (LLAMA, tmp_path, ("--overwrite",), "is a folder"),
        (tmp_path / "link.gguf", own, ("--overwrite",), "is the input"),
    ):
        assert words in cli("convert", source, out, "--layout", "gguf", *flags, fails=True)
    assert notes.read_text() == "mine"
    assert (tmp_path / "model.gguf").read_bytes() == LLAMA.read_bytes()
    cli("convert", LLAMA, own, "--layout", "gguf", "--overwrite")
    assert len(list(tmp_path.iterdir())) == 3


def test_the_folder_s_name_does_not_change_the_file(tmp_path, cli):
    """llama.cpp changes its rules for a model with "phi3" in its name."""
    for name in ("plain", "from-phi3"):
        gguf_files.add_tokenizer(gguf_files.save("llama", tmp_path / name), pieces=True)
        cli("quantize", tmp_path / name, tmp_path / f"{name}.gguf", "--layout", "gguf")
    first, second = (gguf.GGUFReader(file).fields for file in tmp_path.glob("*.gguf"))
    assert "general.name" not in first.keys() | second.keys()


def test_a_gguf_file_beside_the_weights_that_are_asked_for_is_passed_over(tmp_path, cli):
    source = gguf_files.save("llama", tmp_path / "float")
    cli("quantize", source, tmp_path / "model.gguf", "--layout", "gguf")
    model = packmul.from_pretrained(tmp_path, subfolder="float")
    assert model.model.layers[0].mlp.up_proj.quantized.format == "affine4"


def test_a_file_is_labelled_by_what_it_holds(tmp_path, cli):
    first, second = tmp_path / "a.gguf", tmp_path / "b.gguf"
    source = gguf_files.save("llama", tmp_path / "float")
    cli("quantize", source, first, "--layout", "gguf", "--format", "q8_0")
    cli("convert", first, second, "--layout", "gguf", "--requantize", "--format", "q4_k_m")
    label = gguf.GGUFReader(second).fields["general.file_type"].contents()
    assert label == gguf.LlamaFileType.MOSTLY_Q8_0


def test_a_file_of_floats_converts_to_a_folder(tmp_path, cli):
    packed, floats = tmp_path / "a.gguf", tmp_path / "b.gguf"
    cli("quantize", gguf_files.save("llama", tmp_path / "source"), packed, "--layout", "gguf")
    decoded = {
        name: ("F32", gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))
        for name, (kind, data) in gguf_files.tensors_of(packed).items()
    }
    cli(
        "convert",
        gguf_files.rewritten(packed, floats, tensors=decoded),
        tmp_path / "out",
        "--layout",
        "float",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    torch.testing.assert_close(logits(model), logits(load_exact(packed)), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["Lowercase", "NFKC", "NFD"])
def test_a_normalizer_that_would_be_lost_is_refused(kind, tmp_path, cli):
    source = gguf_files.save("llama", tmp_path / "float")
    gguf_files.add_tokenizer(source, pieces=False)
    own = json.loads((source / "tokenizer.json").read_text())
    (source / "tokenizer.json").write_text(json.dumps(own | {"normalizer": {"type": kind}}))
    assert kind in cli("quantize", source, tmp_path / "m.gguf", "--layout", "gguf", fails=True)
