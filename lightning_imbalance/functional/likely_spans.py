"""The probability of whole spans under a CRF, which is what span F1 is about."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_imbalance.functional.crf import forward_backward
from lightning_imbalance.functional.ragged import concatenated_ranges
from lightning_imbalance.functional.tags import has_prefix

_LEAST_PROBABILITY = 0.05
_WIDEST_GAP = 100.0  # between a word's scores: more would change no probability that matters, and could underflow


def likely_spans(
    emissions: Tensor, transitions: Tensor, lengths: Tensor, tag_names: Sequence[str]
) -> tuple[Tensor, Tensor]:
    """Find the spans that are likelier than those they overlap. The scores must forbid ill-formed paths.

    The candidates are, for each word, the likeliest span that ends there. The arguments are those of
    :mod:`~lightning_imbalance.functional.crf`, on the CPU.

    Returns:
        The spans as ``(batch, length)`` tags, and at each of their words the span's probability, with 0 elsewhere.
    """
    probabilities, starts, last_tags = _best_ending_at(emissions, transitions, lengths, tag_names)
    rows, ends = (probabilities > _LEAST_PROBABILITY).nonzero().unbind(1)
    by_rank = probabilities[rows, ends].argsort(stable=True)
    rows, ends = rows[by_rank], ends[by_rank]
    starts, last_tags = starts[rows, ends], last_tags[rows, ends]
    sizes = ends - starts + 1
    words, owners = concatenated_ranges(rows * emissions.shape[1] + starts, sizes), torch.repeat_interleave(sizes)
    winners = owners.new_zeros(probabilities.numel()).scatter_reduce_(0, words, owners, "amax")
    is_kept = torch.bincount(owners[winners[words] == owners], minlength=len(sizes)) == sizes
    words, owners = words[is_kept[owners]], owners[is_kept[owners]]

    places, last = words % emissions.shape[1], last_tags[owners]
    spelt = _with_prefix(tag_names, "B")[last].where(places == starts[owners], _with_prefix(tag_names, "I")[last])
    tags = torch.full(probabilities.shape, list(tag_names).index("O"))
    confidence = torch.zeros(probabilities.shape)
    tags.view(-1)[words] = last.where(places == ends[owners], spelt)
    confidence.view(-1)[words] = probabilities[rows, ends][owners].float()
    return tags, confidence


def _best_ending_at(
    emissions: Tensor, transitions: Tensor, lengths: Tensor, tag_names: Sequence[str]
) -> tuple[Tensor, Tensor, Tensor]:
    """Give the probability, first word and last tag of the likeliest span that ends at each word."""
    gaps = emissions - emissions.amax(2, keepdim=True)
    _, marginals, _, after = forward_backward(
        gaps.clamp(min=-_WIDEST_GAP).where(gaps.isfinite(), gaps), transitions, lengths
    )
    opens, moves = has_prefix(tag_names, "BS"), transitions.double().exp()
    within = moves * has_prefix(tag_names, "IE")
    # The posterior is a Markov chain: P(b at t + 1 | a at t) = moves[a, b] * after[t, b] / onward[t, a].
    onward = (after @ moves.T).clamp(min=1e-300)
    begun = marginals.transpose(0, 1) * opens
    starts = torch.arange(len(begun))[:, None, None].expand_as(begun).clone()
    for word in range(1, len(begun)):
        best, previous = ((begun[word - 1] / onward[word - 1])[..., None] * within).max(1)
        begun[word] += best * after[word - 1]
        starts[word] = starts[word].where(opens, starts[word - 1].gather(1, previous))
    goes_on = F.pad(after @ within.T / onward, (0, 0, 0, 0, 0, 1))
    probabilities, last_tags = (begun * (1 - goes_on)).max(2)
    return probabilities.T, starts.gather(2, last_tags[..., None])[..., 0].T, last_tags.T


def _with_prefix(tag_names: Sequence[str], prefix: str) -> Tensor:
    """Give for each tag the one of its type that has this prefix, if there is one."""
    places = {name: place for place, name in enumerate(tag_names)}
    return torch.tensor([places.get(prefix + name[1:], place) for place, name in enumerate(tag_names)])
