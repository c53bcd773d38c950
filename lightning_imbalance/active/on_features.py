"""Strategies for classifiers that choose a whole batch from the pool's features, with no training in between."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_imbalance.active.light_head import LightHead
from lightning_imbalance.active.strategy import Strategy
from lightning_imbalance.functional.selection import covering_batch, diverse_gradients, farthest_first


@dataclass
class PoolView:
    """What a strategy may know.

    Attributes:
        features: Those of the unlabelled examples, centred.
        directions: The same as unit vectors.
        asked: The unit vectors of the examples that have been asked about.
        head: Fitted to the labels so far, if there are any.
        counts: The labelled examples of each class.
        generator: For all that is random.
    """

    features: Tensor
    directions: Tensor
    asked: Tensor
    head: LightHead | None
    counts: Tensor
    generator: torch.Generator


class FeatureStrategy(Strategy):
    """The base of such strategies. Their rounds fit only a light head, and the model trains once, at the end."""

    def select(self, pool: PoolView, count: int) -> Tensor:
        """Give the places of ``count`` of the unlabelled examples, best first."""
        raise NotImplementedError


class RareBorders(FeatureStrategy):
    """``frugal`` for classifiers: covers the pool, weighted towards the borders of the classes with few labels.

    An example's worth is ``(1 - margin) ** 3 / n``, where n is the labelled count of the rarer of its two likeliest
    classes. For as long as some class has no label, a share of each round explores instead.
    """

    _EXPLORED_SHARE = 0.3

    def select(self, pool: PoolView, count: int) -> Tensor:
        """Pick the batch."""
        found, everywhere = int((pool.counts > 0).sum()), torch.ones(len(pool.features))
        if pool.head is None or found < 2:
            return covering_batch(pool.directions, pool.asked, everywhere, count, pool.generator)
        explored = round(count * self._EXPLORED_SHARE) * (found < len(pool.counts))
        first = covering_batch(pool.directions, pool.asked, self._worth(pool), count - explored, pool.generator)
        if not explored:
            return first
        rest = everywhere.index_fill(0, first, 0).nonzero()[:, 0]
        asked = torch.cat([pool.asked, pool.directions[first]])
        return torch.cat(
            [first, rest[covering_batch(pool.directions[rest], asked, everywhere[rest], explored, pool.generator)]]
        )

    def _worth(self, pool: PoolView) -> Tensor:
        assert pool.head is not None
        probabilities, counts = pool.head.probabilities(pool.features), pool.counts.clamp(min=1)
        if pool.head.multi_label:
            return ((1 - (2 * probabilities - 1).abs()) ** 3 / counts).amax(1)
        top, classes = probabilities.topk(2)
        return (1 + top.diff()[:, 0]) ** 3 / counts[classes].amin(1)


class KCentre(FeatureStrategy):
    """Asks about whatever is farthest from all that has been asked about."""

    def select(self, pool: PoolView, count: int) -> Tensor:
        """Pick the batch."""
        return farthest_first(pool.directions, pool.asked, count)


class Badge(FeatureStrategy):
    """BADGE: asks about examples whose gradients would be large and unlike each other. It starts at random."""

    def select(self, pool: PoolView, count: int) -> Tensor:
        """Pick the batch."""
        if pool.head is None:
            return torch.arange(count)
        probabilities, decided = pool.head.probabilities(pool.features), pool.head.decide(pool.features)
        guessed = decided.float() if pool.head.multi_label else torch.eye(len(pool.counts))[decided]
        return diverse_gradients(pool.features, probabilities - guessed, count, pool.generator)


class RandomOnFeatures(FeatureStrategy):
    """Asks in a random order, for a comparison in which the model is the same."""

    def select(self, pool: PoolView, count: int) -> Tensor:
        """Take the first, since the pool comes shuffled."""
        return torch.arange(count)
