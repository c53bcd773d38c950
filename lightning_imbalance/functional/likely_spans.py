"""The probability of whole spans under a CRF, which is what span F1 is about."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_imbalance.functional.crf import forward_backward, within_range
from lightning_imbalance.functional.ragged import concatenated_ranges
from lightning_imbalance.functional.tags import has_prefix

_LEAST_PROBABILITY = 0.05


def likely_spans(
    emissions: Tensor, transitions: Tensor, lengths: Tensor, tag_names: Sequence[str]
) -> tuple[Tensor, Tensor]:
    """Find the spans that are likelier than those they overlap. The scores must forbid ill-formed paths.

    The candidates are, for each word, the likeliest span that ends there. The arguments are those of
    :mod:`~lightning_imbalance.functional.crf`. The recursions run on their device, and the rest on the CPU.

    Returns:
        The spans as ``(batch, length)`` tags, and at each of their words the span's probability, with 0 elsewhere.
    """
    rows, starts, ends, last_tags, probabilities = _candidates(emissions, transitions, lengths, tag_names)
    shape = emissions.shape[:2]
    sizes = ends - starts + 1
    words, owners = concatenated_ranges(rows * emissions.shape[1] + starts, sizes), torch.repeat_interleave(sizes)
    winners = owners.new_zeros(shape.numel()).scatter_reduce_(0, words, owners, "amax")
    is_kept = torch.bincount(owners[winners[words] == owners], minlength=len(sizes)) == sizes
    words, owners = words[is_kept[owners]], owners[is_kept[owners]]

    places, last = words % emissions.shape[1], last_tags[owners]
    spelt = _with_prefix(tag_names, "B")[last].where(places == starts[owners], _with_prefix(tag_names, "I")[last])
    tags = torch.full(shape, list(tag_names).index("O"))
    confidence = torch.zeros(shape)
    tags.view(-1)[words] = last.where(places == ends[owners], spelt)
    confidence.view(-1)[words] = probabilities[owners].float()
    return tags, confidence


def _candidates(emissions: Tensor, transitions: Tensor, lengths: Tensor, tag_names: Sequence[str]) -> list[Tensor]:
    """Give the row, first word, last word, last tag and probability of each candidate, the least likely first.

    Few spans are likely enough to matter, so they are grown word by word from the likely openings.
    """
    if emissions.is_mps:  # it has no float64
        emissions, transitions, lengths = emissions.cpu(), transitions.cpu(), lengths.cpu()
    found_by_word = forward_backward(within_range(emissions)[0], transitions, lengths)
    marginals, after = found_by_word[1].cpu().numpy(), F.pad(found_by_word[3], (0, 0, 0, 0, 0, 1)).cpu().numpy()
    moves, continues = transitions.double().exp().cpu().numpy(), has_prefix(tag_names, "IE").numpy()
    rows, starts, tags = np.nonzero((marginals > _LEAST_PROBABILITY) & has_prefix(tag_names, "BS").numpy())
    ends, reached = starts, marginals[rows, starts, tags]
    found: list[tuple[np.ndarray, ...]] = []
    while len(rows) or not found:
        # The posterior is a Markov chain, whose move from a to b is proportional to moves[a, b] * after[t, b].
        onward = moves[tags] * after[ends, rows]
        grown = onward * continues * (reached / onward.sum(1).clip(min=1e-300))[:, None]
        found.append((rows, starts, ends, tags, reached - grown.sum(1)))
        kept, tags = np.nonzero(grown > _LEAST_PROBABILITY)
        rows, starts, ends, reached = rows[kept], starts[kept], ends[kept] + 1, grown[kept, tags]
    rows, _, ends, _, probabilities = columns = list(map(np.concatenate, zip(*found, strict=True)))
    likeliest_first = np.flatnonzero(probabilities > _LEAST_PROBABILITY)
    likeliest_first = likeliest_first[np.argsort(-probabilities[likeliest_first], kind="stable")]
    firsts = np.unique((rows * emissions.shape[1] + ends)[likeliest_first], return_index=True)[1]
    return [torch.from_numpy(own[likeliest_first[np.sort(firsts)[::-1]]]) for own in columns]


def _with_prefix(tag_names: Sequence[str], prefix: str) -> Tensor:
    """Give for each tag the one of its type that has this prefix, if there is one."""
    places = {name: place for place, name in enumerate(tag_names)}
    return torch.tensor([places.get(prefix + name[1:], place) for place, name in enumerate(tag_names)])
