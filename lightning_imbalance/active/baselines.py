"""The usual query strategies. Each serves taggers and classifiers alike."""

import torch
from torch import Tensor

from lightning_imbalance.active.strategy import Strategy, word_probabilities
from lightning_imbalance.core.protocols import BatchScores
from lightning_imbalance.functional.active import entropy, token_uncertainty


class Random(Strategy):
    """Asks in a random order."""

    uses_model = False


class Entropy(Strategy):
    """The entropy of the predicted class, summed over a sentence's words. ``marginals`` uses the CRF's."""

    def __init__(self, marginals: bool = False) -> None:
        self.marginals = marginals

    def uncertainty(self, scores: BatchScores) -> Tensor:
        """Give each example's entropy."""
        probabilities, mask = word_probabilities(scores, self.marginals)
        return entropy(probabilities).where(mask, 0).sum(1)


class Margin(Strategy):
    """One less the gap between the two likeliest classes, at a sentence's least certain word."""

    def uncertainty(self, scores: BatchScores) -> Tensor:
        """Give one less each example's margin."""
        probabilities, mask = word_probabilities(scores)
        first, second = probabilities.topk(2).values.unbind(2)
        return (1 - first + second).where(mask, 0).amax(1)


class LeastConfidence(Strategy):
    """``1 - P(best path)``. It ranks by ``-log P``, which has the same order and does not round to 1."""

    def uncertainty(self, scores: BatchScores) -> Tensor:
        """Give the negative log-probability of each example's best path or class."""
        if scores.decoder is None:
            probabilities, mask = word_probabilities(scores)
            return token_uncertainty(probabilities).where(mask, 0).sum(1)
        return scores.decoder.nll(scores.logits, scores.decoder.decode(scores.logits, scores.mask), scores.mask)


class NormalisedLogProbability(LeastConfidence):
    """MNLP: the lowest ``log P(best path) / length`` first, which does not favour long sentences."""

    def uncertainty(self, scores: BatchScores) -> Tensor:
        """Give the negative log-probability of the best path, for each word."""
        words = torch.ones(()) if scores.mask is None else scores.mask.sum(1).clamp(min=1)
        return super().uncertainty(scores) / words
