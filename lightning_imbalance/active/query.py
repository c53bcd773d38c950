"""Ranks the pool with the current model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lightning_imbalance.active.pool import EXAMPLE, Pool
from lightning_imbalance.active.strategy import Strategy, word_probabilities
from lightning_imbalance.core.plan import SamplingPlan
from lightning_imbalance.core.protocols import UNLABELLED, BatchScores
from lightning_imbalance.core.seeding import derive_seed, seeded_generator
from lightning_imbalance.core.targets import Targets
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.active import blend, diversity, unit_vectors
from lightning_imbalance.integration.fit_loop import gather_objects
from lightning_imbalance.integration.scoring import trial


def shuffled_pool(pool: Pool, seed: int, number: int, or_in_part: bool = False) -> Tensor:
    """Give the unlabelled examples in this round's random order, which also breaks ties."""
    candidates = pool.unlabelled(or_in_part)
    return candidates[torch.randperm(len(candidates), generator=seeded_generator(seed, "query", number))]


@dataclass
class Query:
    """One round's pass over the pool. It keeps a few numbers for each example, and no embedding.

    The batches are the same whatever the number of ranks, which only share them out, so the ranking is too.
    """

    trainer: Trainer
    plan: SamplingPlan
    score: Callable[[list[Targets], list[int]], Iterable[tuple[BatchScores, Any]]]
    number: int

    def rank(self, pool: Pool, strategy: Strategy) -> tuple[Tensor, Tensor | None]:
        """Give the unlabelled examples, best first, and their spans if the strategy asks for spans."""
        candidates = shuffled_pool(pool, self.plan.seed, self.number, strategy.asks_again)
        if not strategy.uses_model:
            return candidates, None
        strategy.begin_query(pool.labelled())
        beta = strategy.diversity_weight(self.number - 1)
        by_length = pool.tokens[candidates].argsort(descending=True, stable=True)
        labelled_mean = self._labelled_mean(pool) if beta else None
        revealed = pool.revealed() if strategy.asks_again else None

        def describe(batch: Tensor, scores: BatchScores) -> Tensor:
            if revealed is not None and scores.mask is not None:
                known = (revealed.select(batch).labels != UNLABELLED).to(scores.mask.device)
                scores = replace(scores, labelled=torch.zeros_like(scores.mask).masked_scatter(scores.mask, known))
            return _describe(scores, strategy, labelled_mean)

        described = self.each_batch(candidates[by_length], describe)
        uncertainty, diversities, *bounds = torch.cat(described)[by_length.argsort()].unbind(1)
        priority = blend(uncertainty, diversities, beta) if beta else uncertainty
        best = priority.argsort(descending=True, stable=True)
        return candidates[best], torch.stack(bounds, dim=1).long()[best] if bounds else None

    def suggestions(self, examples: Tensor) -> list[tuple[Any, float]]:
        """Give each example's predicted class or tags, and the confidence at its least certain word."""

        def suggest(_: Tensor, scores: BatchScores) -> list[tuple[Any, float]]:
            probabilities, mask = word_probabilities(scores, marginals=True)
            confidence = probabilities.amax(2).where(mask, 1).amin(1)
            return list(zip(scores.decisions().tolist(), confidence.tolist(), strict=True))

        return [row for batch in self.each_batch(examples, suggest) for row in batch]

    def each_batch[T](self, examples: Tensor, summarise: Callable[[Tensor, BatchScores], T]) -> list[T]:
        """Score ``examples``, and give every rank what ``summarise`` makes of each batch of them, in order."""
        batches = examples.split(2 * self.plan.sharding.batch_size)
        own = range(self.trainer.global_rank, len(batches), self.trainer.world_size)
        seeds = [derive_seed(self.plan.seed, "pool", self.number, index) for index in own]
        chosen = [self.plan.available.select(batches[index]) for index in own]
        with trial(self.trainer):
            scored = self.score(chosen, seeds)
            summaries = [summarise(batches[index], scores) for index, (scores, _) in zip(own, scored, strict=True)]
        ranks = gather_objects(self.trainer, move_data_to_device(summaries, torch.device("cpu")))
        return [ranks[index % len(ranks)][index // len(ranks)] for index in range(len(batches))]

    def _labelled_mean(self, pool: Pool) -> Tensor:
        labelled = pool.answered[:, EXAMPLE]
        by_length = labelled[pool.tokens[labelled].argsort(descending=True, stable=True)]
        sums = torch.stack(self.each_batch(by_length, _summed_directions))
        return (sums.sum(0) / len(labelled)).to(self.trainer.strategy.root_device)


def _summed_directions(_: Tensor, scores: BatchScores) -> Tensor:
    if scores.embedding is None:
        raise ConfigurationError(
            "Diversity needs an embedding, but the module has no nn.Linear whose input could serve. "
            "Give it a method `score_batch(batch) -> BatchScores`."
        )
    return unit_vectors(scores.embedding).sum(0)


def _describe(scores: BatchScores, strategy: Strategy, labelled_mean: Tensor | None) -> Tensor:
    """Give a row for each example: its uncertainty, its diversity, and the bounds of its span if there is one."""
    uncertainty = strategy.uncertainty(scores).float().nan_to_num()
    unlike = torch.zeros_like(uncertainty)
    if labelled_mean is not None and scores.embedding is not None:
        unlike = diversity(scores.embedding, labelled_mean).nan_to_num()
    bounds = strategy.spans(scores) if strategy.asks_for_spans else ()
    return torch.column_stack([uncertainty, unlike, *bounds])
