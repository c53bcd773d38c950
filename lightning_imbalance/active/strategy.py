"""What a query strategy is."""

import torch
from torch import Tensor

from lightning_imbalance.core.protocols import BatchScores
from lightning_imbalance.core.targets import Targets


class Strategy:
    """Scores a batch of the pool from the model's outputs, and never sees its labels. The loop does the choosing.

    Attributes:
        uses_model: Whether the pool has to be scored at all.
        asks_for_spans: Whether only :meth:`spans` of each sentence are labelled.
        asks_again: Whether it may ask for a further span of a sentence.
        seed_share: The share of the pool that the seed set has by default.
    """

    seed_share = 0.05
    asks_again = False
    uses_model = True
    asks_for_spans = False

    def for_whole_items(self) -> "Strategy":
        """Give the strategy to use where people label, who are asked about whole items."""
        return self

    def for_classifier(self) -> "Strategy":
        """Give the strategy to use with this package's text and image classifiers."""
        return self

    def begin_query(self, labelled: Targets) -> None:
        """Take note of what has been labelled so far, before the pool is scored."""

    def uncertainty(self, scores: BatchScores) -> Tensor:
        """Give one value for each example. The highest are asked about first."""
        raise NotImplementedError

    def diversity_weight(self, query: int) -> float:
        """Give the weight (beta) of being unlike the labelled set, in this query, counted from 0."""
        return 0.0

    def spans(self, scores: BatchScores) -> tuple[Tensor, Tensor]:
        """Give the start and end of the words to label in each sentence."""
        raise NotImplementedError


def word_probabilities(scores: BatchScores, marginals: bool = False) -> tuple[Tensor, Tensor]:
    """Give ``(batch, words, classes)`` probabilities and their mask. A classifier's example is a single word.

    Each label of a multi-label example is a word with two classes.
    """
    logits = scores.logits.float()
    if scores.multi_label:
        return torch.stack([-logits, logits], dim=2).sigmoid(), torch.ones_like(logits, dtype=torch.bool)
    if scores.mask is None:
        return logits.softmax(1)[:, None], torch.ones_like(logits[:, :1], dtype=torch.bool)
    if marginals and scores.decoder is not None:
        return scores.decoder.marginals(logits, scores.mask), scores.mask
    return logits.softmax(2), scores.mask
