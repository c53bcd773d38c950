"""Sampling distributions of SABI and its baselines, and the draw of an epoch from them.

Equation numbers are those of the SABI paper. Every distribution is float64 and sums to 1.
"""

import math

import torch
from torch import Tensor


def gini(counts: Tensor) -> float:
    """Gini coefficient of the class sizes (eq. 11). Empty classes are left out.

    Example:
        >>> gini(torch.tensor([90, 10])), gini(torch.tensor([5, 0, 5]))
        (0.4, 0.0)
    """
    sizes = counts[counts > 0].double().sort().values
    ranks = torch.arange(1, len(sizes) + 1, device=sizes.device)
    return float(((2 * ranks - len(sizes) - 1) * sizes).sum() / (len(sizes) * sizes.sum()))


def class_prior_probabilities(classes: Tensor, power: float = 1.0) -> Tensor:
    """Give each example a probability proportional to ``n_c ** -power`` (eq. 12 when ``power`` is 1).

    Example:
        >>> class_prior_probabilities(torch.tensor([0, 0, 1])).tolist()
        [0.25, 0.25, 0.5]
    """
    sizes = torch.bincount(classes).double()
    weights = sizes.clamp(min=1).pow(-power)
    return (weights / weights.dot(sizes)).index_select(0, classes)


def uncertainty_probabilities(uncertainty: Tensor, pressure: float) -> Tensor:
    """Give each example a probability proportional to ``s ** (-ceil((1 - U) N) / N)`` (eq. 8 and 9).

    Example:
        >>> uncertainty_probabilities(torch.tensor([0.0, 1.0]), pressure=3.0).numpy().round(2).tolist()
        [0.25, 0.75]
    """
    size = len(uncertainty)
    ranks = (1 - uncertainty.double()).mul_(size).sub_(1e-6).ceil_()  # rounding error must not lift a whole number
    weights = ranks.mul_(-math.log(pressure) / size).exp_()
    return weights.div_(weights.sum())


def sabi_probabilities(uncertainty: Tensor, prior: Tensor, pressure: float, prior_share: float) -> Tensor:
    """Blend ``(1 - G) P_SAB + G P_imb`` (eq. 13), where P_imb is ``prior`` and G is ``prior_share``."""
    return uncertainty_probabilities(uncertainty, pressure).lerp_(prior, prior_share)


def confidence_spread(variance: Tensor, draws: Tensor) -> Tensor:
    """Active Bias's ``sqrt(v + v^2 / (n - 1))``, which is 0 for an example seen fewer than twice."""
    spread = (variance + variance.square() / (draws - 1).clamp(min=1)).sqrt()
    return spread.double() * (draws >= 2)


def active_bias_probabilities(spread: Tensor, smoothing: float | None = None) -> Tensor:
    """Give each example a probability proportional to ``spread + smoothing``, by default the mean spread."""
    weights = spread + (spread.mean() if smoothing is None else smoothing)
    if not weights.any():
        weights = torch.ones_like(weights)
    return weights / weights.sum()


def entropy_pressure(initial: float, uncertainty: float, reference: float) -> float:
    """Selection pressure ``s0 ** (H / H0)`` (eq. 15, simplified), kept within ``[1, s0]``. It is s0 while H0 is 0.

    Example:
        >>> entropy_pressure(100.0, uncertainty=0.1, reference=0.2)
        10.0
    """
    return initial ** min(uncertainty / reference, 1.0) if reference > 0 else initial


def decayed_pressure(initial: float, epoch: int, first: int, last: int) -> float:
    """Recency Bias's pressure: s0 in epoch ``first``, falling exponentially to 1 in epoch ``last``."""
    progress = (epoch - first) / max(last - first, 1)
    return initial ** (1 - min(max(progress, 0.0), 1.0))


def loss_has_settled(losses: list[float]) -> bool:
    """Tell whether the last change in validation loss is smaller in size than the one before it (eq. 10).

    Example:
        >>> loss_has_settled([3.0, 2.0, 1.5]), loss_has_settled([3.0, 2.9, 1.5])
        (True, False)
    """
    if len(losses) < 3 or not all(map(math.isfinite, losses[-3:])):
        return False
    return abs(losses[-1] - losses[-2]) < abs(losses[-2] - losses[-3])


def systematic_draw(probabilities: Tensor, size: int, generator: torch.Generator | None = None) -> Tensor:
    """Draw ``size`` indices, in random order, so that index i appears ``size * p_i`` times, rounded up or down.

    Independent draws have the same expectation, but miss 37% of the examples even when all are equally likely.

    Example:
        >>> systematic_draw(torch.tensor([0.5, 0.25, 0.25]), 8).bincount().tolist()
        [4, 2, 2]
    """
    edges = probabilities.cumsum(0, dtype=torch.float64)
    offset = torch.rand((), dtype=torch.float64, generator=generator)
    draws_so_far = edges.mul_(size / float(edges[-1])).add_(offset).int().clamp_(max=size)
    # Draw j goes to the first example whose running total exceeds j, which is the count of totals up to j.
    drawn = torch.bincount(draws_so_far[:-1], minlength=size + 1)[:size].cumsum_(0)
    return drawn.index_select(0, torch.randperm(size, generator=generator, dtype=torch.int32))
