"""The active-learning method of the DDSUD paper."""

from typing import Any

from lightning_imbalance.active.subsequence import DiverseSubsequences, Subsequence
from lightning_imbalance.callbacks.active.loop import ActiveLearningLoop


class DDSUD(ActiveLearningLoop):
    """:class:`ActiveLearningLoop` with DDSUD's strategy: diversity first, then more and more uncertainty.

    Args:
        beta: The weight of diversity in the first query.
        decay: What it is multiplied by after each query.
        subsequence: ``pointer`` trims the sentence from both sides; ``ends`` takes its first or last words;
            ``sentence`` takes all of it.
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
        **kwargs: Any,
    ) -> None:
        super().__init__(DiverseSubsequences(beta, decay, subsequence, min_length, marginals), **kwargs)
