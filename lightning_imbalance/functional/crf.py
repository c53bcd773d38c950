"""The algorithms of a linear-chain CRF, on batches whose real positions come first.

``emissions`` is ``(batch, length, tags)`` and already includes the scores for starting and ending. A score of minus
infinity forbids a tag or a move.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_imbalance.errors import DataError
from lightning_imbalance.functional.ragged import length_mask

# Under BIO or BIOES any tag leads to any other in three moves, so with scores that differ by no more than this,
# nothing that matters can fall below float64's range, exp(-708).
_SAFE_SPREAD = 150.0
_UNKNOWN = -100


def posterior(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give the log partition, each position's tag probabilities, and each sequence's expected moves ``[from, to]``.

    The last two are the gradients of the first, which is 0 for an empty sequence. Nothing here waits for a device.
    """
    emissions, transitions = emissions.detach(), transitions.detach()
    if emissions.is_mps or (emissions.is_cpu and not _can_scale(emissions, transitions)):  # MPS has no float64
        return _log_space_posterior(emissions, transitions, lengths)
    tops: Tensor | None = None
    if not emissions.is_cpu:
        emissions, tops = within_range(emissions)
    partition, probabilities, before, after = forward_backward(emissions, transitions, lengths)
    if tops is not None:
        partition = partition + tops.where(length_mask(lengths, tops.shape[1]), 0).sum(1)
    return partition, probabilities, before.permute(1, 2, 0) @ after.transpose(0, 1) * transitions.double().exp()


def within_range(emissions: Tensor) -> tuple[Tensor, Tensor]:
    """Take each position's best score off, and raise those over 150 below it, whose probability is under 1e-65.

    Returns:
        Scores that :func:`forward_backward` can take without a look at them, and what was taken off.
    """
    gaps = emissions - (tops := emissions.amax(2, keepdim=True))
    return gaps.clamp(min=-_SAFE_SPREAD).where(gaps.isfinite(), gaps), tops[..., 0].double()


@torch.library.custom_op("lightning_imbalance::crf_nll", mutates_args=())
def nll(emissions: Tensor, transitions: Tensor, tags: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give each sequence's negative log-likelihood, and its gradients by the emissions and by the transitions.

    A tag of -100 is unknown. As one operator, it compiles for any length without a break in the graph.
    """
    loss, *gradients = nll_with_gradients(emissions, transitions, tags, lengths)
    return tuple(own.to(emissions.dtype).contiguous() for own in (loss, *gradients))  # type: ignore[return-value]


@nll.register_fake
def _(emissions: Tensor, transitions: Tensor, tags: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    size = emissions.shape[0]
    return (
        emissions.new_empty(size),
        emissions.new_empty(emissions.shape),
        emissions.new_empty(size, *transitions.shape),
    )


def _backward(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor, Tensor, None, None]:
    by_emissions, by_transitions = (own * gradient[:, None, None] for own in ctx.saved_tensors)
    return by_emissions, by_transitions.sum(0), None, None


nll.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*output[1:]))


def nll_with_gradients(
    emissions: Tensor, transitions: Tensor, tags: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The body of :func:`nll`. A CPU refuses bad tags. Elsewhere a check would wait, and their loss is not finite."""
    size, num_tags, unknown = len(tags), len(transitions), tags == _UNKNOWN
    if tags.is_cpu and (((tags < 0) & ~unknown) | (tags >= num_tags)).any():
        raise DataError(f"Tags must be between 0 and {num_tags - 1}, or {_UNKNOWN} for unknown.")
    if tags.is_cpu and not unknown.any():
        everything, by_emissions, by_transitions = posterior(emissions, transitions, lengths)
        labelled, taken = (
            path_score(emissions, transitions, tags, lengths),
            -length_mask(lengths, tags.shape[1]).to(by_emissions),
        )
        by_emissions.scatter_add_(2, tags[..., None], taken[..., None])
        by_transitions.view(size, -1).scatter_add_(1, tags[:, :-1] * num_tags + tags[:, 1:], taken[:, 1:])
    else:
        possible = unknown[..., None] | (tags[..., None] == torch.arange(num_tags, device=tags.device))
        both = torch.cat([emissions, emissions.where(possible, -torch.inf)])
        partitions, *gradients = posterior(both, transitions, lengths.repeat(2))
        everything, labelled = partitions.chunk(2)
        by_emissions, by_transitions = (own[:size] - own[size:] for own in gradients)
    if tags.is_cpu and (illegal := ~(labelled > -1e29) & everything.isfinite()).any():
        raise DataError(f"The tags of sequence {int(illegal.nonzero()[0])} of the batch break the tag scheme.")
    return everything - labelled, by_emissions, by_transitions


def path_score(emissions: Tensor, transitions: Tensor, tags: Tensor, lengths: Tensor) -> Tensor:
    """Add up the scores along ``tags``."""
    real = length_mask(lengths, tags.shape[1])
    emitted = emissions.gather(2, tags[..., None])[..., 0]
    moved = transitions.flatten().gather(0, (tags[:, :-1] * len(transitions) + tags[:, 1:]).flatten())
    return emitted.where(real, 0).sum(1) + moved.view_as(real[:, 1:]).where(real[:, 1:], 0).sum(1)


@torch.no_grad()
def viterbi(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    """Give the best path. Tags past the end mean nothing."""
    size, length, num_tags = emissions.shape
    # With the batch innermost, each step is a few long vectorised passes, even for few tags.
    best = emissions.permute(1, 2, 0).clone(memory_format=torch.contiguous_format)
    moves, candidates = transitions[..., None], emissions.new_empty(num_tags, num_tags, size)
    steps = best.unbind()
    for before, after in zip(best[:, :, None].unbind(), steps[1:], strict=False):
        after.add_(torch.add(before, moves, out=candidates).amax(0))
    # The way back needs only the chosen tag's predecessor, which is cheaper to find again than to have kept.
    # The extra row stands for "the sequence ends here", which no move leads to.
    into = torch.cat([transitions.T, transitions.new_zeros(1, num_tags)])
    ends_here = ~length_mask(lengths - 1, length).T
    path = [lengths.new_full((size,), num_tags)]
    for scores, ends in zip(best.transpose(1, 2).flip(0).unbind(), ends_here.flip(0).unbind(), strict=True):
        path.append(into.index_select(0, path[-1].masked_fill(ends, num_tags)).add_(scores).argmax(1))
    return torch.stack(path[:0:-1], dim=1)


def _can_scale(emissions: Tensor, transitions: Tensor) -> bool:
    emitted, moved = (scores.detach().nan_to_num(nan=0.0, neginf=0.0).aminmax() for scores in (emissions, transitions))
    return bool(emitted.max - emitted.min + moved.max - moved.min <= _SAFE_SPREAD)


def forward_backward(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Run both recursions in probability space, as one matrix product a step.

    Returns:
        The log partition, the marginals, and two factors whose product ``before[t, i] * exp(transitions[i, j]) *
        after[t, j]`` is the probability of moving from i at t to j at t + 1.
    """
    size, length, num_tags = emissions.shape
    steps = torch.arange(length, device=emissions.device)[:, None]
    real = (steps < lengths)[..., None]
    # Mirroring each sequence within its own length lets the backward recursion run forwards, with no masking.
    mirror = ((lengths - 1 - steps) % length * size + torch.arange(size, device=emissions.device)).flatten()

    def mirrored(values: Tensor) -> Tensor:
        return values.reshape(-1, num_tags).index_select(0, mirror).view(length, size, num_tags)

    weights = emissions.transpose(0, 1).to(torch.float64, memory_format=torch.contiguous_format).exp()
    weights = torch.stack([weights, mirrored(weights)], dim=1)
    moves = transitions.double().exp()
    moves = torch.stack([moves, moves.T])
    arriving, totals = torch.ones_like(weights), weights.new_empty(length, 2, size, 1)
    previous = None
    for into, state, total in zip(arriving.unbind(), weights.unbind(), totals.unbind(), strict=True):
        if previous is not None:
            state.mul_(torch.bmm(previous, moves, out=into))
        previous = state.div_(torch.sum(state, 2, keepdim=True, out=total))
    forward, scales = weights[:, 0], totals[:, 0]
    joint = forward * mirrored(arriving[:, 1])
    overlap = joint.sum(2, keepdim=True)
    backward = mirrored(weights[:, 1])[1:]
    after = (backward / (arriving[1:, 0] * backward).sum(2, keepdim=True)).where(real[1:], 0)
    partition = scales.log().where(real, 0).sum((0, 2))
    return partition, (joint / overlap).where(real, 0).transpose(0, 1), forward[:-1].where(real[1:], 0), after


def _log_space_posterior(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The textbook recursions: several times slower, but right for scores of any size."""
    dtype = torch.float32 if emissions.is_mps else torch.float64
    emissions, transitions = emissions.to(dtype), transitions.to(dtype)
    real = length_mask(lengths, emissions.shape[1])[..., None]
    forward, backward = [emissions[:, 0]], [torch.zeros_like(emissions[:, 0])]
    for position in range(1, emissions.shape[1]):
        moved = torch.logsumexp(forward[-1][:, :, None] + transitions, dim=1) + emissions[:, position]
        forward.append(moved.where(real[:, position], forward[-1]))
    expected = transitions.new_zeros(len(emissions), *transitions.shape)
    for position in range(emissions.shape[1] - 1, 0, -1):
        onward = transitions + (emissions[:, position] + backward[-1])[:, None]
        pairs = (forward[position - 1][:, :, None] + onward).flatten(1).softmax(1).view_as(expected)
        expected += pairs.where(real[:, position, None], 0)
        backward.append(onward.logsumexp(2).where(real[:, position], 0))
    probabilities = (torch.stack(forward, 1) + torch.stack(backward[::-1], 1)).softmax(2).where(real, 0)
    return forward[-1].logsumexp(1).where(real[:, 0, 0], 0), probabilities, expected
