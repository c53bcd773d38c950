"""Our strategy for tagging: the most doubt for each word that has to be labelled."""

import torch
from torch import Tensor

from lightning_imbalance.active.on_features import RareBorders
from lightning_imbalance.active.strategy import Strategy, word_probabilities
from lightning_imbalance.core.protocols import UNLABELLED, BatchScores
from lightning_imbalance.core.targets import Targets
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.active import densest_spans, entropy
from lightning_imbalance.functional.tags import type_ids

_LONGEST_SPAN = 48
_PSEUDO_COUNT = 5
_PAID_FOR = -1000.0  # the doubt of a labelled word, which keeps every span clear of it


class Frugal(Strategy):
    """Asks for the span of each sentence whose words have the highest ``sum(doubt) / (words + overhead)``.

    A word's doubt is the entropy of its CRF marginals, raised where the word may be of a type with few labels. A later
    round may ask for another span of the same sentence. For a classifier, :class:`RareBorders` takes its place.

    Args:
        overhead: What a question costs beyond its words, in words. More gives fewer and longer spans.
        rarity: A type's doubt counts ``(n_max / n) ** rarity`` times, where n is the number of its labelled words.
        spans: ``False`` asks for whole sentences, which is what happens when people label a pool.
    """

    seed_share = 0.025

    def __init__(self, overhead: float = 8.0, rarity: float = 0.3, spans: bool = True) -> None:
        if overhead < 0 or rarity < 0:
            raise ConfigurationError("`overhead` and `rarity` must be 0 or more.")
        self.overhead = overhead
        self.rarity = rarity
        self.asks_for_spans = self.asks_again = spans
        self._tag_weights = torch.ones(1)

    def for_whole_items(self) -> "Frugal":
        """Give the same strategy without span queries."""
        return Frugal(self.overhead, self.rarity, spans=False)

    def for_classifier(self) -> RareBorders:
        """Give the strategy that runs on features."""
        return RareBorders()

    def begin_query(self, labelled: Targets) -> None:
        """Weight each tag by the rarity of its type."""
        if labelled.lengths is not None:
            types = type_ids(labelled.names)
            words = types[labelled.labels[labelled.labels != UNLABELLED]]
            counts = torch.bincount(words, minlength=len(labelled.class_names)) + _PSEUDO_COUNT
            self._tag_weights = ((counts.max() / counts) ** self.rarity)[types]

    def uncertainty(self, scores: BatchScores) -> Tensor:
        """Give the doubt for each word of cost, in the best span or the whole sentence."""
        doubt, lengths = self._doubt(scores)
        if self.asks_for_spans:
            return densest_spans(doubt, lengths, self.overhead, _LONGEST_SPAN)[0]
        return doubt.sum(1) / (lengths + self.overhead)

    def spans(self, scores: BatchScores) -> tuple[Tensor, Tensor]:
        """Give each sentence's best span."""
        return densest_spans(*self._doubt(scores), self.overhead, _LONGEST_SPAN)[1:]

    def _doubt(self, scores: BatchScores) -> tuple[Tensor, Tensor]:
        probabilities, mask = word_probabilities(scores, marginals=True)
        weights = (probabilities * self._tag_weights.to(probabilities.device)).sum(2)
        doubt = (entropy(probabilities) * weights).where(mask, 0).nan_to_num()
        return doubt if scores.labelled is None else doubt.masked_fill(scores.labelled, _PAID_FOR), mask.sum(1)
