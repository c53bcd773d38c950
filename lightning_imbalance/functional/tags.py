"""Tag schemes: which tags may follow which, and the spans that a run of tags spells."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_imbalance.errors import ConfigurationError, some_of


def span_types(tag_names: Sequence[str]) -> list[str]:
    """List the span types in a tag set, in order.

    Example:
        >>> span_types(["O", "B-PER", "I-PER", "B-LOC"])
        ['LOC', 'PER']
    """
    if odd := [name for name in tag_names if name != "O" and name[:2] not in ("B-", "I-", "E-", "S-")]:
        raise ConfigurationError(f"Tags must be O, or B-, I-, E- or S- and a type, not {some_of(odd)}.")
    return sorted({name[2:] for name in tag_names if name != "O"})


def type_ids(tag_names: Sequence[str]) -> Tensor:
    """Give each tag's place in :func:`span_types`, counted from 1. That of ``O`` is 0."""
    types = span_types(tag_names)
    return torch.tensor([0 if name == "O" else 1 + types.index(name[2:]) for name in tag_names])


def has_prefix(tag_names: Sequence[str], prefixes: str) -> Tensor:
    """Mark the tags that begin with one of the letters."""
    return torch.tensor([name[0] in prefixes for name in tag_names])


def allowed_transitions(tag_names: Sequence[str]) -> tuple[Tensor, Tensor, Tensor]:
    """Say which moves ``[from, to]``, first tags and last tags are legal. A set with E- or S- tags is BIOES."""
    types = type_ids(tag_names)
    continues, is_open = has_prefix(tag_names, "IE"), has_prefix(tag_names, "BI")
    may_end = ~is_open if has_prefix(tag_names, "ES").any() else torch.ones_like(is_open)
    goes_on = is_open[:, None] & (types[:, None] == types)
    return torch.where(continues, goes_on, may_end[:, None]), ~continues, may_end


def span_bounds(tags: Tensor, tag_names: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Find the spans in ``(batch, words)`` tags as conlleval does: an I- tag that continues nothing opens a span.

    A negative tag is outside every span.

    Returns:
        At the first word of each span, its type as in :func:`type_ids`, and 0 elsewhere; and at every word, the
        position just after the span that it is in.
    """
    tables = [type_ids(tag_names), has_prefix(tag_names, "BS"), has_prefix(tag_names, "ES")]
    types, opens, closes = torch.stack(tables).to(tags.device, non_blocking=True)[:, tags.clamp(min=0)]
    types = types * (tags >= 0)
    breaks = (types[:, 1:] != types[:, :-1]) | opens[:, 1:].bool() | closes[:, :-1].bool()
    edge = torch.ones_like(tags[:, :1], dtype=torch.bool)
    first, last = torch.cat([edge, breaks], 1), torch.cat([breaks, edge], 1)
    after = torch.arange(1, tags.shape[1] + 1, device=tags.device).expand_as(tags)
    ends = after.masked_fill(~last, tags.shape[1]).flip(1).cummin(1).values.flip(1)
    return types * first, ends
