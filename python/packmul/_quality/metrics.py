"""Comparing models' predictions with a reference's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from packmul._files.progress import progress


@dataclass(frozen=True)
class Quality:
    """Means over every token that is predicted, which is all but the first of each window."""

    perplexity: float
    kl_divergence: float  # KL(reference || model), in nats
    top1_agreement: float


def compare(
    reference: Any, models: Mapping[str, Any], windows: Sequence[Tensor]
) -> tuple[Quality, dict[str, Quality]]:
    """The reference's own quality, and each model's.

    The models take each window in turn, since a long text's logits are far larger than they are.
    """
    for name, model in models.items():
        own, wanted = (each.config.get_text_config().vocab_size for each in (model, reference))
        if own != wanted:
            raise ValueError(f"{name} has a vocabulary of {own}, but the reference one of {wanted}")
    tokens = sum(len(window) - 1 for window in windows)
    sums = torch.zeros(1 + len(models), 3, dtype=torch.float64)
    with progress(tokens * len(sums), "token", "Evaluating") as bar, torch.no_grad():
        for window in windows:
            expected = _log_probabilities("the reference", reference, window)
            sums[0] += _sums(expected, expected, window[1:])
            bar.update(len(expected))
            for total, (name, model) in zip(sums[1:], models.items(), strict=True):
                actual = _log_probabilities(name, model, window)
                total += _sums(expected, actual, window[1:])
                bar.update(len(expected))
    means = sums / tokens
    means[:, 0].exp_()
    first, *others = (Quality(*row) for row in means.tolist())
    return first, dict(zip(models, others, strict=True))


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
