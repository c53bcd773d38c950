"""A linear-chain conditional random field."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lightning_imbalance.core.protocols import UNLABELLED
from lightning_imbalance.errors import ConfigurationError, DataError
from lightning_imbalance.functional import crf
from lightning_imbalance.functional.tags import allowed_transitions


class CRF(nn.Module):
    """A linear-chain CRF over ``(batch, length, tags)`` emissions of any floating type.

    A ``mask`` may have gaps: the chain runs through its true positions only, and what stands at the others is never
    read. Where the mask is true, the tag -100 means "unknown", and the likelihood sums over every tag there.

    Args:
        num_tags: The number of tags.
        tag_names: BIO or BIOES names, in order. With them, only well-formed paths have any probability.

    Attributes:
        transitions: The score of each move, ``[from, to]``.
        start_transitions: The score of starting with each tag.
        end_transitions: The score of ending with each tag.

    Example:
        >>> layer = CRF(3, tag_names=["O", "B-PER", "I-PER"])
        >>> emissions = torch.tensor([[[0.0, 4, 5], [0, 0, 5], [5, 0, 0]]])
        >>> layer.decode(emissions).tolist()
        [[1, 2, 0]]
        >>> layer.nll(emissions, torch.tensor([[1, -100, 0]])).shape
        torch.Size([1])
    """

    allowed: Tensor
    allowed_start: Tensor
    allowed_end: Tensor

    def __init__(self, num_tags: int, tag_names: Sequence[str] | None = None) -> None:
        super().__init__()
        if num_tags < 1 or (tag_names is not None and len(tag_names) != num_tags):
            raise ConfigurationError(f"`num_tags` is {num_tags}, but must be positive and equal the number of names.")
        self.num_tags = num_tags
        self.transitions = nn.Parameter(torch.empty(num_tags, num_tags).uniform_(-0.1, 0.1))
        self.start_transitions = nn.Parameter(torch.empty(num_tags).uniform_(-0.1, 0.1))
        self.end_transitions = nn.Parameter(torch.empty(num_tags).uniform_(-0.1, 0.1))
        rules = allowed_transitions(["O"] * num_tags if tag_names is None else tag_names)
        for name, rule in zip(("allowed", "allowed_start", "allowed_end"), rules, strict=True):
            self.register_buffer(name, rule, persistent=False)

    def nll(self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None) -> Tensor:
        """Give each sequence's negative log-likelihood, in float32 or wider. On a CPU, ill-formed tags are refused."""
        if tags.shape != emissions.shape[:2]:
            raise DataError(f"The tags are shaped {tuple(tags.shape)}, but the emissions {tuple(emissions.shape)}.")
        scores, moves, lengths, order = self._prepare(emissions, mask)
        tags = (tags if order is None else tags.gather(1, order)).long()
        tags = tags.where(torch.arange(tags.shape[1], device=tags.device) < lengths[:, None], 0)
        with torch.autocast(tags.device.type, enabled=False):
            return crf.nll(scores, moves, tags, lengths)[0]

    def forward(self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None) -> Tensor:
        """The same as :meth:`nll`."""
        return self.nll(emissions, tags, mask)

    @torch.no_grad()
    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor:
        """Give the best path as ``(batch, length)`` tags, with -100 where the mask is false."""
        scores, moves, lengths, order = self._prepare(emissions, mask)
        path = self._in_place(crf.viterbi(scores, moves, lengths), order)
        return path if mask is None else path.where(mask.bool(), UNLABELLED)

    def marginals(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor:
        """Give ``(batch, length, tags)`` probabilities, zero where the mask is false. They carry no gradient."""
        scores, moves, lengths, order = self._prepare(emissions, mask)
        return self._in_place(crf.posterior(scores, moves, lengths)[1].to(scores.dtype), order)

    @staticmethod
    def _in_place(values: Tensor, order: Tensor | None) -> Tensor:
        """Put the values for each word back where it stood before the mask's gaps were closed."""
        return (
            values
            if order is None
            else values[torch.arange(len(order), device=order.device)[:, None], order.argsort(1)]
        )

    def _prepare(self, emissions: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Close the mask's gaps, and fold the start, the end and the scheme into the scores."""
        if emissions.ndim != 3 or emissions.shape[2] != self.num_tags or not emissions.shape[:2].numel():
            raise DataError(f"Emissions must be shaped (batch, length, {self.num_tags}), not {tuple(emissions.shape)}.")
        if mask is not None and mask.shape != emissions.shape[:2]:
            raise DataError(f"The mask is shaped {tuple(mask.shape)}, but the emissions {tuple(emissions.shape)}.")
        dtype = torch.promote_types(emissions.dtype, torch.float32)
        size, length, _ = emissions.shape
        scores, order = emissions.to(dtype), None
        lengths = torch.full((size,), length, device=emissions.device)
        if mask is not None:
            mask = mask.bool()
            lengths, scores = mask.sum(1), scores.where(mask[..., None], 0)
            if torch.compiler.is_compiling() or not mask.is_cpu or _has_gaps(mask):  # elsewhere, asking costs more
                order = (~mask).argsort(dim=1, stable=True)
                scores = scores.gather(1, order[..., None].expand_as(scores))
        start = self.start_transitions.to(dtype).where(self.allowed_start, -torch.inf)
        end = self.end_transitions.to(dtype).where(self.allowed_end, -torch.inf)
        rows = torch.arange(size, device=emissions.device) * length
        edges = torch.cat([rows, rows + (lengths - 1).clamp(min=0)])
        scores = scores.flatten(0, 1).index_add(0, edges, torch.cat([start.expand(size, -1), end.expand(size, -1)]))
        return scores.view(size, length, -1), self.transitions.to(dtype).where(self.allowed, -torch.inf), lengths, order


def _has_gaps(mask: Tensor) -> bool:
    return bool(np.any(mask[:, 1:].numpy() > mask[:, :-1].numpy()))
