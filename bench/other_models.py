"""What `calibrate=` gains for models that don't continue text."""

import io
import shutil
import subprocess
import textwrap
import wave
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import corpora
import packmul
from report import share, table, versions

EMBEDDER, TRANSCRIBER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"
FORMATS = ("affine4", "affine3")
_RATE = 16_000

Case = tuple[Any, Callable[[Any], float]]  # what to calibrate on, and a model's loss


def _embedding() -> Case:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    texts = [line for text in corpora.unlike().values() for line in textwrap.wrap(text, 300)[:40]]
    inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")

    def embed(model: Any) -> Any:
        return (model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)

    expected = embed(transformers.AutoModel.from_pretrained(EMBEDDER))
    return textwrap.wrap(corpora.manual(60_000), 300), lambda model: float(
        1 - torch.cosine_similarity(embed(model), expected).mean()
    )


def _spoken(text: str, voice: str) -> NDArray[Any]:
    if not shutil.which("espeak-ng"):
        raise SystemExit("this suite makes its speech with espeak-ng")
    command = ["espeak-ng", "-v", voice, "--stdout"]
    sound = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    with wave.open(io.BytesIO(sound)) as file:
        step = file.getframerate() / _RATE
        samples = np.frombuffer(file.readframes(len(sound)), np.int16) / 32768
    return np.interp(np.arange(0, len(samples), step), np.arange(len(samples)), samples)


def _transcription() -> Case:
    import transformers

    extract = transformers.AutoFeatureExtractor.from_pretrained(TRANSCRIBER)

    def heard(text: str, voice: str, clips: int) -> Any:
        speech = [_spoken(line, voice) for line in textwrap.wrap(text, 380)[:clips]]
        return extract(speech, sampling_rate=_RATE, return_tensors="pt").input_features

    original = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(TRANSCRIBER)
    new = heard(corpora.unlike()["prose"], "en-gb+f3", 8)
    ids = original.generate(new, max_new_tokens=100, return_dict_in_generate=True)["sequences"]
    said = ids[:, 1:] != original.generation_config.pad_token_id

    def predict(model: Any) -> Any:
        return model(new, decoder_input_ids=ids[:, :-1]).logits[said].log_softmax(-1)

    expected = predict(original)
    batches = heard(corpora.manual(8000), "en-us", 16).split(4)
    return batches, lambda model: float(
        (expected.exp() * (expected - predict(model))).sum(-1).mean()
    )


def calibrated() -> str:
    import torch

    lines = []
    cases = ((EMBEDDER, "1 - cosine", _embedding), (TRANSCRIBER, "KL divergence", _transcription))
    for name, measure, make in cases:
        with torch.no_grad():
            inputs, loss = make()
            for format in FORMATS:
                usual, searched, ours = (
                    loss(packmul.from_pretrained(name, format, precision="exact", **options))
                    for options in list[Any]([{}, {"method": "search"}, {"calibrate": inputs}])
                )
                cells = (f"{usual:.3g}", f"{searched:.3g}", f"{ours:.3g}", share(ours / searched))
                lines.append([name, measure, f"`{format}`", *cells])
    header = ["Model", "Loss", "Format", "Default", "`search`", "Calibrated", "Of `search`'s"]
    return f"{table(header, lines)}\n\n{versions('transformers', 'torch')}"
