"""The algorithms of a linear-chain CRF, on batches whose real positions come first.

``emissions`` is ``(batch, length, tags)`` and already includes the scores for starting and ending. A score of minus
infinity forbids a tag or a move.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_imbalance.functional.ragged import length_mask

# Under BIO or BIOES any tag leads to any other in three moves, so with scores that differ by no more than this,
# nothing that matters can fall below float64's range, exp(-708).
_SAFE_SPREAD = 150.0


def log_partition(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    """Give the log of the summed exponentiated scores of all paths. It is 0 for an empty sequence."""
    if _can_scale(emissions, transitions):
        return _ScaledPartition.apply(emissions, transitions, lengths)
    return _log_space_partition(emissions, transitions, lengths)


def marginals(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    """Give each position's tag probabilities, and zeros past the end. No gradient flows through them."""
    emissions, transitions = emissions.detach(), transitions.detach()
    if _can_scale(emissions, transitions):
        return forward_backward(emissions, transitions, lengths)[1].to(emissions.dtype)
    with torch.inference_mode(False), torch.enable_grad():  # they are the gradient of the log partition
        scores = emissions.clone().requires_grad_()
        return torch.autograd.grad(_log_space_partition(scores, transitions.clone(), lengths.clone()).sum(), scores)[0]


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
    if emissions.device.type == "mps":  # it has no float64
        return False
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


class _ScaledPartition(torch.autograd.Function):
    """The log partition, whose gradients are the marginals and the expected moves."""

    @staticmethod
    def forward(ctx: Any, emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
        partition, *factors = forward_backward(emissions, transitions, lengths)
        ctx.save_for_backward(transitions, *factors)
        return partition

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        transitions, probabilities, before, after = ctx.saved_tensors
        moves = (before * gradient[:, None]).flatten(0, 1).T @ after.flatten(0, 1) * transitions.double().exp()
        return (probabilities * gradient[:, None, None]).to(transitions.dtype), moves.to(transitions.dtype), None


def _log_space_partition(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    """The textbook recursion: several times slower, but right for scores of any size."""
    dtype = torch.float32 if emissions.device.type == "mps" else torch.float64
    # A finite floor keeps the gradient of an unreachable tag at 0 instead of NaN.
    emissions, transitions = (scores.to(dtype).clamp(min=-1e30) for scores in (emissions, transitions))
    real = length_mask(lengths, emissions.shape[1])
    first, *others = emissions.unbind(1)
    scores = first
    for position, emitted in enumerate(others, 1):
        moved = torch.logsumexp(scores[:, :, None] + transitions, dim=1) + emitted
        scores = moved.where(real[:, position, None], scores)
    return scores.logsumexp(1).where(real[:, 0], 0)
