"""Calibrated rounding: of one matrix, and of whole models through `packmul quantize`."""

import re

import numpy as np
import pytest
import torch
import transformers

import packmul
from packmul._calibration.rounding import group_size_of
from packmul._calibration.statistics import Moments, Rows, output_statistics
from packmul._recipe import Choice, Statistics
from support import CHECKPOINTS, assert_same_bits, assert_same_tensors, gaussian
from tiny_models import (
    add_tokenizer,
    config_of,
    edited,
    load_exact,
    logits,
    save_model,
    tensors_of,
)

FLOAT = CHECKPOINTS / "llama-float"
BRIEFLY = ("--calibration-tokens", 256)


def correlated(count, width, seed=0):
    mixing = gaussian(width, width, seed=9) / np.arange(1, width + 1, dtype=np.float32)[:, None]
    return gaussian(count, width, seed=seed) @ mixing


def statistics_of(x, group_size=1):
    return Moments([Rows(torch.from_numpy(x), torch.ones(len(x)))]).statistics(group_size)


def calibrated(w, x, format, **options):
    choice = Choice(format, method="search", **options)
    statistics = statistics_of(x, group_size_of(choice, w.shape[-1]))
    return choice.apply("w", w, lambda _: statistics)


def test_with_groups_apart_the_codes_are_those_of_gptq():
    """As its paper has it, with an inverse, in float64, given the same scales and order."""
    w, x = gaussian(40, 300), correlated(900, 300)
    statistics = statistics_of(x)
    order, feedback, importance = statistics.inputs
    q = Choice("affine3", method="search").apply("w", w, lambda _: statistics)
    scales, offsets = (np.repeat(a, 64, 1)[:, order] for a in (q.scales(), q.offsets()))
    moments = feedback.T.astype(np.float64) * importance[order] @ feedback
    true = (x.T @ x / len(x) / np.quantile((x * x).sum(1), 0.5, method="lower"))[
        np.ix_(order, order)
    ]
    np.testing.assert_allclose(np.triu(moments, 1), np.triu(true, 1), atol=1e-4 / 300)

    upper = np.linalg.cholesky(np.linalg.inv(moments)).T
    rest, codes = w[:, order].astype(np.float64), q.codes()[:, order]
    for j in range(300):
        wanted = np.clip((rest[:, j] - offsets[:, j]) / scales[:, j], 0, 7)
        assert np.all(np.abs(codes[:, j] - wanted) <= 0.5 + 1e-3)
        error = rest[:, j] - (codes[:, j] * scales[:, j] + offsets[:, j])
        rest[:, j:] -= np.outer(error / upper[j, j], upper[j, j:])


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {}) for format in packmul.formats()),
        ("nf4", {"axis": None, "double_quant": True}),
    ],
    ids=str,
)
def test_outputs_on_new_inputs_are_closer_at_the_same_layout(format, options):
    w, new = gaussian(37, 150), correlated(200, 150, seed=1)
    q = calibrated(w, correlated(1000, 150), format, **options)
    searched = packmul.quantize(w, format, method="search", **options)
    ours, theirs = (np.linalg.norm(new @ (packmul.dequantize(e) - w).T) for e in (q, searched))
    assert ours < 0.7 * theirs
    assert_same_bits(q.to_tensors()["weight.spec"], searched.to_tensors()["weight.spec"])


def output_error(q, w, x):
    return np.linalg.norm(x @ (packmul.dequantize(q) - w).T)


@pytest.mark.parametrize("format", ["q2_k", "q3_k", "q4_k", "iq4_xs", "affine3", "int4", "nvfp4"])
def test_scales_chosen_with_feedback_beat_scales_chosen_first(format):
    w, x, new = gaussian(96, 256), correlated(4000, 256), correlated(1000, 256, seed=1)
    first = Choice(format, method="search").apply("w", w, lambda _: statistics_of(x))
    assert output_error(calibrated(w, x, format), w, new) < 0.98 * output_error(first, w, new)


def curvature(rows):
    gradients = correlated(2000, rows, seed=2)
    return gradients.T @ gradients


@pytest.mark.parametrize("blocks", [[320], [200, 120], [130, 130, 60]], ids=str)
def test_rows_make_up_for_each_other(blocks):
    w, x, choice = gaussian(320, 64), correlated(500, 64), Choice("int4", method="search")
    parts = [torch.from_numpy(curvature(size)) for size in blocks]
    alone = statistics_of(x, 64)
    together = alone._replace(outputs=output_statistics(parts))
    costs = []
    for statistics in (alone, together):
        errors = (packmul.dequantize(choice.apply("w", w, lambda _, s=statistics: s)) - w) @ x.T
        costs.append(np.sum(errors * (torch.block_diag(*parts).numpy() @ errors)))
    assert costs[1] < 0.65 * costs[0]


@pytest.mark.parametrize("with_residual", [False, True])
def test_a_layer_makes_up_for_drift_that_its_inputs_foretell(with_residual):
    w, x = (torch.from_numpy(gaussian(n, 64, seed=n)) for n in (48, 4000))
    original = x + x @ torch.from_numpy(gaussian(64, 64, seed=3)) / 40
    added = x[:, :48] * with_residual
    residuals = (torch.zeros_like(added), added) if with_residual else None
    statistics = Moments([Rows(x, torch.ones(len(x)), original, residuals)], w).statistics(64, w)
    q = Choice("affine8", method="search").apply("w", w, lambda _: statistics)
    wanted = original @ w.T + added
    corrected = torch.as_tensor(packmul.dequantize(q))
    assert (x @ corrected.T - wanted).norm() < 0.45 * (x @ w.T - wanted).norm()


def test_threads_do_not_show_and_a_matrix_without_statistics_is_searched():
    w, choice = gaussian(3, 70, 128), Choice("affine4", method="search")
    outputs = output_statistics([torch.from_numpy(curvature(70))])
    statistics = statistics_of(correlated(300, 128), 64)._replace(outputs=outputs)
    results = []
    for threads in (1, 3):
        packmul.set_num_threads(threads)
        results.append(choice.apply("w", w, lambda i: None if i == 1 else statistics))
    assert_same_tensors(*(q.to_tensors() for q in results))
    decoded = packmul.dequantize(results[0])
    assert_same_bits(decoded[1], packmul.dequantize(choice.apply("w", w[1])))
    assert_same_bits(decoded[2], packmul.dequantize(choice.apply("w", w[2], lambda _: statistics)))


def test_one_token_dead_inputs_and_zero_groups_stay_finite():
    w, x = gaussian(8, 128), gaussian(1, 128)
    w[:, :64], x[:, 70:90] = 0, 0
    for format in ("affine4", "int4", "nf4"):
        decoded = packmul.dequantize(calibrated(w, x, format))
        assert np.abs(decoded[:, :64]).max() < 1e-5
        assert np.abs(decoded - w).max() < 1


def test_bad_statistics_are_refused():
    order, feedback, importance = np.arange(4), np.eye(4, dtype="f"), np.ones(4, "f")
    good, shares = (order, feedback, importance), np.zeros((2, 2), "f")
    for statistics, message in [
        (Statistics((order + 1, feedback, importance)), "stray 4"),
        (Statistics((order // 2, feedback, importance)), "stray 0"),
        (Statistics((order, feedback[:3], importance)), "feedback"),
        (Statistics((order, feedback, -importance)), "must be positive"),
        (Statistics(good, (order[1:3], shares)), "stray 2"),
        (Statistics(good, (order[:2], shares[:1])), "shares"),
        (Statistics(good, target=feedback), "target"),
    ]:
        with pytest.raises(ValueError, match=message):
            Choice("nf4", method="search").apply("w", gaussian(2, 4), lambda _, s=statistics: s)


def divergence(folder, source, ids):
    original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected, actual = (logits(m, ids).log_softmax(-1) for m in (original, load_exact(folder)))
    return (expected.exp() * (expected - actual)).sum(-1).mean()


def write_words(path, ids):
    path.write_text(" ".join(f"w{i}" for i in ids.flatten().tolist()))
    return path


def layout_of(folder):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors_of(folder).items()}


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        ("llama", torch.bfloat16, ["--layout", "bitsandbytes", "--double-quant"]),
        ("tied", torch.float16, ["--layout", "mlx"]),
        ("gpt2", torch.float32, ["--format", "affine3"]),
        ("gemma", torch.bfloat16, ["--override", "*.down_proj=mxfp4"]),
        ("mixtral", torch.float32, []),
        ("llama4", torch.float32, ["--skip", "*.self_attn.*", "--skip", "*.shared_expert.*"]),
        ("gptoss", torch.bfloat16, ["--format", "int3"]),
    ],
    ids=str,
)
def test_a_model_is_closer_on_new_text_of_the_same_kind(kind, dtype, options, tmp_path, cli):
    source = add_tokenizer(save_model(kind, tmp_path / "float", dtype))
    seen, new = torch.randint(3, 12, (2, 32, 32), generator=torch.Generator().manual_seed(0))
    text = write_words(tmp_path / "text.txt", seen)
    cli("quantize", source, tmp_path / "searched", "--method", "search", *options)
    report = cli(
        "quantize",
        source,
        tmp_path / "calibrated",
        *options,
        "--calibrate",
        text,
        "--calibration-tokens",
        1024,
    )
    assert "Calibrated on 1,024 tokens of the text" in report
    assert "without calibration" not in report
    assert layout_of(tmp_path / "calibrated") == layout_of(tmp_path / "searched")
    ours, theirs = (divergence(tmp_path / name, source, new) for name in ("calibrated", "searched"))
    assert ours < 0.7 * theirs


def test_an_expert_that_saw_no_tokens_is_searched(tmp_path, cli):
    source = add_tokenizer(save_model("mixtral", tmp_path / "float"))
    text = write_words(tmp_path / "text.txt", torch.full((40,), 7))  # which all go the same way
    cli("quantize", source, tmp_path / "searched", "--method", "search")
    briefly = ("--calibrate", text, "--calibration-tokens", 2)
    report = cli("quantize", source, tmp_path / "calibrated", *briefly)
    listed = re.search(r"saw no tokens\):\n(?:.*\n)*?.*layers.(\d).*gate_up_proj\[(.*)\]", report)
    for name in ("gate_up_proj", "down_proj"):
        ours, theirs = (
            getattr(
                load_exact(tmp_path / folder, dequantize=True)
                .model.layers[int(listed[1])]
                .mlp.experts,
                name,
            )
            for folder in ("calibrated", "searched")
        )
        same = [str(i) for i in range(4) if torch.equal(ours[i], theirs[i])]
        assert same == listed[2].split(", ")


def test_sampled_text_needs_no_tokenizer_and_gives_the_same_bytes_again(tmp_path, cli):
    for name in ("first", "second"):
        report = cli("quantize", FLOAT, tmp_path / name, *BRIEFLY, "--calibrate")
        assert "256 tokens of sampled text" in report
    assert_same_tensors(tensors_of(tmp_path / "first"), tensors_of(tmp_path / "second"))
    recorded = config_of(tmp_path / "first")["quantization_config"]
    assert (recorded["method"], recorded["calibrated"]) == ("search", True)


def test_layers_that_the_model_reads_by_itself_are_searched_and_listed(tmp_path, cli):
    source = save_model("mamba", tmp_path / "float")
    report = cli("quantize", source, tmp_path / "out", "--calibration-tokens", 16, "--calibrate")
    assert re.search(
        r"without calibration \(.* never calls it .*\):\n(  .*\n)*  .*mixer.dt_proj", report
    )


def test_failures_are_one_line_and_leave_nothing(tmp_path, cli):
    source = add_tokenizer(save_model("llama", tmp_path / "float"))
    nan = edited(source, tmp_path / "nan", lambda t: t["model.norm.weight"].fill(np.nan))
    text = write_words(tmp_path / "text.txt", torch.arange(50))
    (tmp_path / "empty").write_text(" \n")
    out = tmp_path / "results" / "out"
    out.parent.mkdir()
    for model, options, message in [
        (source, ("--calibrate", tmp_path / "absent"), "absent: No such file"),
        (source, ("--calibrate", tmp_path / "empty"), "holds no text"),
        (source, ("--calibrate", source / "model.safetensors"), "not a text file"),
        (source, ("--calibrate", "--method", "mlx"), "leave out --method"),
        (source, BRIEFLY, "needs --calibrate"),
        (FLOAT, ("--calibrate", text), "no tokenizer"),
        (CHECKPOINTS / "llama-mlx-4bit", ("--calibrate",), "already quantized"),
        (nan, ("--calibrate", text), "outputs hold NaN"),
        (nan, ("--calibrate",), "outputs hold NaN"),
    ]:
        assert re.search(message, cli("quantize", model, out, *options, fails=True))
        assert not list(out.parent.iterdir())
