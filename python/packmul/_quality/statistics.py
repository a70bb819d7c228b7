"""What calibrated rounding needs to know of a layer's inputs."""

import torch
from torch import Tensor

from packmul._recipe import Statistics

# GPTQ's: this share of the mean energy is added to every input's.
_DAMPING = 0.01
_STRIP = 256


def statistics_of(inputs: Tensor, name: str, damping: float = 0) -> Statistics | None:
    """Factors of the second moments of `inputs`, [..., in], unless there are none or all are zero.

    See `InputStatistics` in the C++ library for what they are.
    """
    rows = inputs.reshape(-1, inputs.shape[-1])
    moments = _second_moments(rows).double()
    energies = moments.diagonal()
    if not energies.isfinite().all():
        raise ValueError(f"{name}: its inputs hold NaN or Inf, so it can't be calibrated")
    if not energies.any():
        return None
    moments /= energies.mean()
    # The fewer rows there are for each input, the more of what they show is chance.
    doubt = rows.shape[1] / len(rows)
    energies *= 1 + doubt
    energies += _DAMPING + doubt / 10 + damping

    # The loudest inputs go first, while there are most columns left to make up for their errors.
    backward = energies.argsort(stable=True)
    factor = torch.linalg.cholesky(moments[backward[:, None], backward])
    pivots = factor.diagonal().clone()
    feedback = factor.div_(pivots).float().flip(0, 1).mT.contiguous()
    importance = torch.empty_like(pivots).index_copy(0, backward, pivots.square()).float()
    return backward.flip(0).numpy(), feedback.numpy(), importance.numpy()


def _second_moments(rows: Tensor) -> Tensor:
    """`rows.T @ rows` in about half the time, by working out one triangle."""
    lower = rows.new_zeros(rows.shape[1], rows.shape[1])
    for start in range(0, len(lower), _STRIP):
        end = start + _STRIP
        lower[start:end, :end] = rows[:, start:end].mT @ rows[:, :end]
    return lower.tril() + lower.tril(-1).mT
