"""Comparing models' predictions with a reference's."""

import gc
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from packmul._files.progress import progress


@dataclass(frozen=True)
class Quality:
    """Means over every token that is predicted, which is all but the first of each window."""

    perplexity: float
    kl_divergence: float  # KL(reference || model), in nats
    top1_agreement: float


Opener = Callable[[], Any]

# The reference's predictions wait on disk, and a longer text is taken in parts of this size.
_SPOOLED_BYTES = 2 << 30


def compare(
    reference: Opener, models: Mapping[str, Opener], windows: Sequence[Tensor], vocabulary: int
) -> tuple[Quality, dict[str, Quality]]:
    """The reference's own quality, and each model's. One model is open at a time."""
    tokens = sum(len(window) - 1 for window in windows)
    sums = torch.zeros(1 + len(models), 3, dtype=torch.float64)
    count = max(_SPOOLED_BYTES // (4 * vocabulary * max(map(len, windows))), 1)
    with progress(tokens * len(sums), "token", "Evaluating") as bar, torch.no_grad():
        for start in range(0, len(windows), count):
            part = windows[start : start + count]
            with tempfile.TemporaryFile() as spool:
                for window, expected in _predictions("the reference", reference, part):
                    sums[0] += _sums(expected, expected, window[1:])
                    _keep(expected, spool)
                    bar.update(len(expected))
                for total, (name, opener) in zip(sums[1:], models.items(), strict=True):
                    spool.seek(0)
                    for window, actual in _predictions(name, opener, part):
                        total += _sums(torch.from_numpy(np.load(spool)), actual, window[1:])
                        bar.update(len(actual))
    means = sums / tokens
    means[:, 0].exp_()
    first, *others = (Quality(*row) for row in means.tolist())
    return first, dict(zip(models, others, strict=True))


def _keep(predictions: Tensor, spool: IO[bytes]) -> None:
    try:
        np.save(spool, predictions.numpy())
    except OSError as error:
        raise OSError(
            f"can't keep the reference's predictions in {tempfile.gettempdir()} ({error}); "
            "TMPDIR can name a place with more room"
        ) from None


def _predictions(
    name: str, opener: Opener, windows: Sequence[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    gc.collect()  # the last model may hold itself in a cycle
    model = opener()
    for window in windows:
        yield window, _log_probabilities(name, model, window)


def _log_probabilities(name: str, model: Any, window: Tensor) -> Tensor:
    logits: Tensor = model(window[None, :-1], use_cache=False).logits[0]
    result = logits.float().log_softmax(-1)
    if result[:, 0].isnan().any():  # one bad logit spoils its whole row
        raise ValueError(f"the outputs of {name} hold NaN or Inf")
    return result


def _sums(expected: Tensor, actual: Tensor, targets: Tensor) -> Tensor:
    loss = -actual.gather(1, targets[:, None])
    # A token that the reference rules out adds nothing, where the product would be NaN.
    divergence = (expected - actual).mul_(expected.exp()).nansum(1).clamp(min=0)
    agreed = expected.argmax(1) == actual.argmax(1)
    return torch.stack([each.sum(dtype=torch.float64) for each in (loss, divergence, agreed)])
