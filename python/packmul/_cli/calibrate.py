"""`packmul quantize --calibrate`."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packmul._cli.running import prepare
from packmul._files.folder import CONFIG, read_json
from packmul._files.planning import Layer
from packmul._files.quantizing import Rounded
from packmul._files.text.corpus import Corpus
from packmul._files.tools import quantization_of
from packmul._hf.loading import from_pretrained
from packmul._quality.calibration import calibrate
from packmul._quality.models import building, check_causal, load_model
from packmul._quality.text import CALIBRATION_SEED, Windows

# Sampling slows down as its cache grows, so the text is written in short passages.
_PASSAGE = 128


def run(
    source: Path, layers: Sequence[Layer], *, text: Corpus | None, tokens: int, threads: int | None
) -> Rounded:
    prepare(threads)
    maker = Windows(source)
    if text is None:
        windows = maker.sampled(_writer(source), tokens, CALIBRATION_SEED, _PASSAGE)
    else:
        windows = maker.spread(text, tokens)
    rounded = calibrate(load_model(source, "auto"), windows, layers)
    print(
        f"Calibrated on {windows.numel():,} tokens of {'sampled' if text is None else 'the'} text"
    )
    return rounded


def _writer(source: Path) -> Any:
    """At 8 bits the model writes as well, in a quarter of the memory."""
    with warnings.catch_warnings(), building(source) as plain:
        warnings.filterwarnings("ignore", "packmul keeps")  # of this copy, and not of the output
        format = None if quantization_of(read_json(source / CONFIG)) else "affine8"
        return check_causal(from_pretrained(plain, format, dtype="float32"), source)
