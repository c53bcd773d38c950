"""Chooses a batch of a pool from its features."""

import torch
from torch import Tensor

_BANDWIDTH = 0.3  # of the kernel, in units of the cosine
_CANDIDATES = 3000


def nearest_cosine(directions: Tensor, others: Tensor) -> Tensor:
    """Give each unit vector's cosine to the nearest of ``others``, or -1 if there are none."""
    if not len(others):
        return torch.full((len(directions),), -1.0)
    return torch.cat([(part @ others.T).amax(1) for part in directions.split(2048)])


def covering_batch(
    directions: Tensor, labelled: Tensor, worth: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """Pick, one by one, the example that adds most to ``sum(worth * cover)`` over the pool.

    An example's cover is ``exp((cos - 1) / 0.3)`` to the nearest one that is labelled or picked. This is uncertainty
    herding (https://arxiv.org/abs/2412.20644), on a weighted sample, so that its cost does not grow with the pool.

    Args:
        directions: The unit vectors of the unlabelled examples.
        labelled: Those of the examples that have been asked about.
        worth: How much each unlabelled example matters.
        count: The examples to pick.
        generator: Draws the sample.
    """
    size = max(_CANDIDATES, 2 * count)
    rows, chances = _sample(worth, 4 * size, generator)
    cover = _kernel(nearest_cosine(directions[rows], labelled))
    kept, second_chances = _sample(worth[rows] / chances * (1 - cover), size, generator)
    rows, cover, chances = rows[kept], cover[kept], chances[kept] * second_chances
    kernel, weights = _kernel(directions[rows] @ directions[rows].T), worth[rows] / chances
    kernel.diagonal().copy_(cover + (1 - cover) * chances)  # it stands for others like it, but is only one itself
    gains, picks = weights @ (kernel - cover[:, None]).clamp_(min=0), []
    for _ in range(min(count, len(rows))):
        picks.append(best := int(gains.argmax()))
        reach = kernel[best].index_fill(0, torch.tensor(best), 1.0)
        moved = (reach > cover).nonzero()[:, 0]
        gains -= weights[moved] @ (kernel[moved].clamp(cover[moved, None], reach[moved, None]) - cover[moved, None])
        cover[moved], gains[best] = reach[moved], -torch.inf
    return rows[picks]


def farthest_first(directions: Tensor, labelled: Tensor, count: int) -> Tensor:
    """Greedy k-centre (https://arxiv.org/abs/1708.00489): pick the example farthest from all so far, again and again.

    Example:
        >>> pool = torch.tensor([[1.0, 0], [0.8, 0.6], [0, 1], [-1, 0]])
        >>> farthest_first(pool, pool[:1], 2).tolist()
        [3, 2]
    """
    nearest, picks = nearest_cosine(directions, labelled), []
    for _ in range(min(count, len(directions))):
        picks.append(best := int(nearest.argmin()))
        nearest = nearest.maximum(directions @ directions[best])
        nearest[best] = torch.inf
    return torch.tensor(picks, dtype=torch.long)


def diverse_gradients(features: Tensor, errors: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """BADGE (https://arxiv.org/abs/1906.03671): k-means++ seeding on each example's gradient ``errors x features``.

    The products of two gradients are those of their factors, so no gradient is ever built.
    """
    norms = features.square().sum(1) * errors.square().sum(1)
    distances, picks = torch.full_like(norms, torch.inf), [int(norms.argmax())]
    while len(picks) < min(count, len(norms)):
        products = (features @ features[picks[-1]]) * (errors @ errors[picks[-1]])
        distances = distances.minimum((norms + norms[picks[-1]] - 2 * products).clamp(min=1e-20))
        distances[picks[-1]] = 0
        picks.append(int(torch.multinomial(distances, 1, generator=generator)))
    return torch.tensor(picks)


def unseen_classes(counts: Tensor) -> float:
    """Estimate how many classes a sample has missed, from those that it has once and twice (bias-corrected Chao1).

    Example:
        >>> unseen_classes(torch.tensor([9, 2, 1, 1, 1]))
        1.5
    """
    once, twice = int((counts == 1).sum()), int((counts == 2).sum())
    return once * (once - 1) / (2 * (twice + 1))


def _kernel(cosines: Tensor) -> Tensor:
    return cosines.sub_(1).div_(_BANDWIDTH).exp_()


def _sample(weights: Tensor, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Priority sampling: give ``size`` places, each with the chance that it had."""
    if len(weights) <= size:
        return torch.arange(len(weights)), torch.ones(len(weights))
    weights = weights.double().clamp(min=1e-12)
    priorities, places = (weights / torch.rand(len(weights), generator=generator, dtype=torch.float64)).topk(size + 1)
    return places[:size], (weights[places[:size]] / priorities[size]).clamp(max=1).float()
