"""Active learning: the pool, its budget, and the strategies that choose from it."""

from collections.abc import Callable
from functools import partial

from lightning_imbalance.active.baselines import Entropy, LeastConfidence, Margin, NormalisedLogProbability, Random
from lightning_imbalance.active.frugal import Frugal
from lightning_imbalance.active.on_features import Badge, FeatureStrategy, KCentre, RandomOnFeatures, RareBorders
from lightning_imbalance.active.strategy import Strategy
from lightning_imbalance.active.subsequence import DiverseSubsequences, UncertainSpans

STRATEGIES: dict[str, Callable[[], Strategy]] = {
    "random": Random,
    "entropy": Entropy,
    "token-entropy": Entropy,
    "margin": Margin,
    "least-confidence": LeastConfidence,
    "mnlp": NormalisedLogProbability,
    "easal": UncertainSpans,
    "ddsud": DiverseSubsequences,
    "ddud": partial(DiverseSubsequences, subsequence="sentence"),
    "sud": partial(DiverseSubsequences, beta=0.5, decay=1.0),
    "frugal": Frugal,
    "badge": Badge,
    "k-centre": KCentre,
    "random-on-features": RandomOnFeatures,
}

__all__ = [
    "STRATEGIES",
    "Badge",
    "DiverseSubsequences",
    "Entropy",
    "FeatureStrategy",
    "Frugal",
    "KCentre",
    "LeastConfidence",
    "Margin",
    "NormalisedLogProbability",
    "Random",
    "RareBorders",
    "Strategy",
    "UncertainSpans",
]
