"""A CRF that decodes for span F1."""

from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor

from lightning_imbalance.core.protocols import UNLABELLED
from lightning_imbalance.core.statistics import HoldsStatistics
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.likely_spans import likely_spans
from lightning_imbalance.functional.tags import span_bounds
from lightning_imbalance.nn.crf import CRF

_TEMPERATURES = torch.tensor([1.0, 1.5, 2.0, 3.0])
_THRESHOLDS = torch.linspace(0.5, 0.1, 9)  # for calibrated probabilities, the best is half of the F1 that it gives
_FOLDS = 5


class TunedCRF(CRF, HoldsStatistics):
    """Trains as a :class:`CRF` does, but decodes to the spans whose probability passes a threshold.

    The best path leaves out a span that is likely to be there but whose bounds are in doubt, since ``O`` is then the
    likeliest single reading. That costs recall, most of all when labels are few.

    Args:
        tag_names: BIO or BIOES names, in order, with ``O`` among them.

    Attributes:
        temperature: All scores are divided by it for decoding, which undoes overconfidence.
        threshold: The probability that a span must pass.
    """

    temperature: Tensor
    threshold: Tensor

    def __init__(self, tag_names: Sequence[str]) -> None:
        super().__init__(len(tag_names), tag_names)
        self.tag_names = list(tag_names)
        if "O" not in self.tag_names:
            raise ConfigurationError("A tuned CRF needs the tag O, for the words of the spans that it leaves out.")
        self.register_statistic("temperature", torch.tensor(1.0))
        self.register_statistic("threshold", torch.tensor(0.3))

    @override
    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor:
        """Give the likely spans as well-formed ``(batch, length)`` tags, with -100 where the mask is false."""
        return self._passing(*self._spans(emissions, mask, float(self.temperature)), self.threshold)

    def candidates(self, emissions: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Give the tags and probabilities that :meth:`tune` chooses from, each ``(batch, length, temperatures)``."""
        tags, probabilities = zip(*(self._spans(emissions, mask, t) for t in _TEMPERATURES.tolist()), strict=True)
        return torch.stack(tags, dim=2), torch.stack(probabilities, dim=2)

    def tune(self, candidates: Tensor, probabilities: Tensor, tags: Tensor) -> Tensor:
        """Set the temperature and threshold that give validation data, on the CPU, its best span F1.

        Returns:
            Cross-fitted tags: each sentence's under a setting that was chosen without its fold.
        """
        true_types, true_ends = span_bounds(tags, self.tag_names)
        folds = torch.arange(len(tags)) % _FOLDS
        counts = torch.zeros(2, _FOLDS, len(_TEMPERATURES), len(_THRESHOLDS))  # F1's numerator and denominator
        counts[1] += torch.bincount(folds, (true_types > 0).sum(1), _FOLDS)[:, None, None]
        for place in range(len(_TEMPERATURES)):
            types, ends = span_bounds(candidates[..., place].masked_fill(tags < 0, -1), self.tag_names)
            rows, words = types.nonzero().unbind(1)
            passes = (probabilities[rows, words, place, None] > _THRESHOLDS).float()
            is_right = ((types == true_types) & (ends == true_ends))[rows, words, None]
            counts[:, :, place].index_add_(1, folds[rows], torch.stack([2 * passes * is_right, passes]))
        total = counts.sum(1, keepdim=True)
        right, spans = torch.cat([total - counts, total], dim=1)
        best = (right / spans.clamp(min=1)).flatten(1).argmax(1)
        places, thresholds = best // len(_THRESHOLDS), _THRESHOLDS[best % len(_THRESHOLDS)]
        self.temperature.copy_(_TEMPERATURES[places[-1]])
        self.threshold.copy_(thresholds[-1])
        own = torch.arange(len(tags)), slice(None), places[folds]
        return self._passing(candidates[own], probabilities[own], thresholds[folds, None])

    def _passing(self, tags: Tensor, probabilities: Tensor, threshold: Tensor) -> Tensor:
        return tags.where((probabilities > threshold) | (tags == UNLABELLED), self.tag_names.index("O"))

    @torch.no_grad()
    def _spans(self, emissions: Tensor, mask: Tensor | None, temperature: float) -> tuple[Tensor, Tensor]:
        scores, moves, lengths, order = self._prepare(emissions, mask)
        found = likely_spans(scores / temperature, moves / temperature, lengths, self.tag_names)
        tags, probabilities = (self._in_place(values.to(emissions.device), order) for values in found)
        return tags if mask is None else tags.where(mask.bool(), UNLABELLED), probabilities
