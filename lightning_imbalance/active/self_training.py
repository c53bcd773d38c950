"""Lets the model label the words that nobody was asked about."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_imbalance.active.pool import EXAMPLE, Pool
from lightning_imbalance.active.query import Query, shuffled_pool
from lightning_imbalance.active.strategy import word_probabilities
from lightning_imbalance.core.protocols import UNLABELLED, BatchScores
from lightning_imbalance.core.targets import Targets

_CONFIDENCE = 0.8  # above a half, so that no two sure tags contradict each other
_SENTENCES_PER_LABELLED = 8  # bounds the cost, however large the pool


def model_labels(query: Query, pool: Pool) -> dict[str, Tensor]:
    """Give ``examples``, the labelled sentences and a sample of the others, and the ``tags`` of all their words."""
    labelled = pool.answered[:, EXAMPLE].unique()
    others = shuffled_pool(pool, query.plan.seed, query.number)[: _SENTENCES_PER_LABELLED * len(labelled)]
    examples = torch.cat([labelled, others]).sort().values
    examples = examples[pool.tokens[examples].argsort(descending=True, stable=True)]
    revealed = pool.revealed()
    tags = query.each_batch(examples, lambda batch, scores: sure_tags(scores, revealed.select(batch).labels))
    return {"examples": examples, "tags": torch.cat(tags).int()}


def with_model_labels(available: Targets, examples: Tensor, tags: Tensor) -> Targets:
    """Make what :func:`model_labels` gave into a set to train on."""
    return replace(available.select(examples), labels=tags.long(), is_model_labelled=True)


def sure_tags(scores: BatchScores, known: Tensor) -> Tensor:
    """Fill in a batch's ``known`` tags, given end to end, where the model is sure once it has been told them."""
    assert scores.mask is not None
    logits = scores.logits.float()
    told = torch.full_like(scores.mask, UNLABELLED, dtype=torch.long).masked_scatter(
        scores.mask, known.to(logits.device)
    )
    possible = (told[..., None] == UNLABELLED) | (told[..., None] == torch.arange(logits.shape[2], device=told.device))
    probabilities, mask = word_probabilities(replace(scores, logits=logits.where(possible, -torch.inf)), marginals=True)
    confidence, tags = probabilities.max(2)
    return tags.where((confidence > _CONFIDENCE) & (told == UNLABELLED), told)[mask]
