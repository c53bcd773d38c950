"""Strategies that look for the most uncertain stretch of a sentence: DDSUD, its ablations, and EASAL."""

from typing import Literal

import torch
from torch import Tensor

from lightning_imbalance.active.strategy import Strategy, word_probabilities
from lightning_imbalance.core.protocols import BatchScores
from lightning_imbalance.errors import ConfigurationError, check_choice
from lightning_imbalance.functional.active import ends_uncertainty, pointer_spans, span_means, token_uncertainty

Subsequence = Literal["pointer", "ends", "sentence"]


class DiverseSubsequences(Strategy):
    """DDSUD: a subsequence's uncertainty, blended with a diversity whose weight ``beta * decay ** t`` fades.

    For a classifier the subsequence is the whole example.

    Args:
        beta: The weight of diversity in the first query.
        decay: What it is multiplied by after each query.
        subsequence: ``pointer`` trims the sentence from both sides; ``ends`` takes its first or last words;
            ``sentence`` takes all of it (DDUD).
        min_length: The fewest words that the pointers leave, or the words at each end.
        marginals: Take the words' probabilities from the CRF, not from a softmax of the emissions.
    """

    def __init__(
        self,
        beta: float = 0.9,
        decay: float = 0.7,
        subsequence: Subsequence = "pointer",
        min_length: int = 4,
        marginals: bool = False,
    ) -> None:
        check_choice("subsequence", subsequence, ("pointer", "ends", "sentence"))
        if not (0 <= beta <= 1 and 0 <= decay <= 1 and min_length >= 1):
            raise ConfigurationError("`beta` and `decay` must be between 0 and 1, and `min_length` 1 or more.")
        self.beta = beta
        self.decay = decay
        self.subsequence = subsequence
        self.min_length = min_length
        self.marginals = marginals

    def diversity_weight(self, query: int) -> float:
        """Give ``beta * decay ** query``."""
        return self.beta * self.decay**query

    def uncertainty(self, scores: BatchScores) -> Tensor:
        """Give the mean uncertainty of each sentence's subsequence."""
        words, lengths = self._word_uncertainty(scores)
        if self.subsequence == "ends" and not scores.multi_label:
            return ends_uncertainty(words, lengths, self.min_length)
        if self.subsequence == "sentence" or scores.multi_label:
            return span_means(words, torch.zeros_like(lengths), lengths)
        return span_means(words, *pointer_spans(words, lengths, self.min_length))

    def _word_uncertainty(self, scores: BatchScores) -> tuple[Tensor, Tensor]:
        probabilities, mask = word_probabilities(scores, self.marginals)
        return token_uncertainty(probabilities), mask.sum(1)


class UncertainSpans(DiverseSubsequences):
    """EASAL: asks for the tags of the pointer span alone. The rest of the sentence stays unlabelled."""

    asks_for_spans = True

    def __init__(self, min_length: int = 4, marginals: bool = False) -> None:
        super().__init__(beta=0.0, min_length=min_length, marginals=marginals)

    def spans(self, scores: BatchScores) -> tuple[Tensor, Tensor]:
        """Give each sentence's pointer span."""
        return pointer_spans(*self._word_uncertainty(scores), self.min_length)
