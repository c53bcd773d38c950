"""Ranks the pool with the current model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_imbalance.active.pool import EXAMPLE, Pool
from lightning_imbalance.active.strategy import Strategy
from lightning_imbalance.bridge.fit_loop import gather_objects
from lightning_imbalance.bridge.logits import Origin
from lightning_imbalance.bridge.plan import Plan
from lightning_imbalance.bridge.scoring import score_examples
from lightning_imbalance.bridge.seeding import derive_seed, seeded_generator
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.active import blend, diversity, unit_vectors
from lightning_imbalance.nn.modes import evaluating
from lightning_imbalance.protocols import BatchScores


def shuffled_pool(pool: Pool, seed: int, number: int) -> Tensor:
    """Give the unlabelled examples in this round's random order, which also breaks ties."""
    candidates = pool.unlabelled()
    return candidates[torch.randperm(len(candidates), generator=seeded_generator(seed, "query", number))]


@dataclass
class Query:
    """One round's pass over the pool. It keeps a few numbers for each example, and no embedding.

    The batches are the same whatever the number of ranks, which only share them out, so the ranking is too.
    """

    trainer: Trainer
    loader: DataLoader
    plan: Plan
    origin: Origin | None
    number: int

    def rank(self, pool: Pool, strategy: Strategy) -> tuple[Tensor, Tensor | None]:
        """Give the unlabelled examples, best first, and their spans if the strategy asks for spans."""
        candidates = shuffled_pool(pool, self.plan.seed, self.number)
        if not strategy.uses_model:
            return candidates, None
        strategy.begin_query(pool.labelled())
        beta = strategy.diversity_weight(self.number - 1)
        by_length = pool.tokens[candidates].argsort(descending=True, stable=True)
        with evaluating(self.trainer.lightning_module):
            labelled_mean = self._labelled_mean(pool) if beta else None
            own = [_describe(scores, strategy, labelled_mean) for scores in self._scores(candidates[by_length])]
        uncertainty, diversities, *bounds = self._from_all_ranks(own)[by_length.argsort()].unbind(1)
        priority = blend(uncertainty, diversities, beta) if beta else uncertainty
        best = priority.argsort(descending=True, stable=True)
        return candidates[best], torch.stack(bounds, dim=1).long()[best] if bounds else None

    def predictions(self, examples: Tensor) -> list[Any]:
        """Give each example's predicted class, or its words' tags."""
        with evaluating(self.trainer.lightning_module):
            own = [scores.decisions().tolist() for scores in self._scores(examples)]
        return [row for batch in self._in_order(own) for row in batch]

    def _labelled_mean(self, pool: Pool) -> Tensor:
        labelled = pool.answered[:, EXAMPLE]
        sums = []
        for scores in self._scores(labelled[pool.tokens[labelled].argsort(descending=True, stable=True)]):
            if scores.embedding is None:
                raise ConfigurationError(
                    "Diversity needs an embedding, but the module has no nn.Linear whose input could serve. "
                    "Give it a method `score_batch(batch) -> BatchScores`."
                )
            sums.append(unit_vectors(scores.embedding).sum(0, keepdim=True))
        return (self._from_all_ranks(sums).sum(0) / len(labelled)).to(self.trainer.strategy.root_device)

    def _scores(self, examples: Tensor) -> Iterator[BatchScores]:
        batches = examples.split(2 * self.plan.sharding.batch_size)
        own = range(self.trainer.global_rank, len(batches), self.trainer.world_size)
        seeds = [derive_seed(self.plan.seed, "pool", self.number, index) for index in own]
        chosen = [self.plan.available.select(batches[index]) for index in own]
        return (scores for scores, _ in score_examples(self.trainer, self.loader, chosen, seeds, self.origin))

    def _from_all_ranks(self, own: list[Tensor]) -> Tensor:
        return torch.cat(self._in_order([values.cpu() for values in own]))

    def _in_order(self, own: list[Any]) -> list[Any]:
        """Put every rank's results for its batches back into the order of the batches."""
        ranks = gather_objects(self.trainer, own)
        return [ranks[index % len(ranks)][index // len(ranks)] for index in range(sum(map(len, ranks)))]


def _describe(scores: BatchScores, strategy: Strategy, labelled_mean: Tensor | None) -> Tensor:
    """Give a row for each example: its uncertainty, its diversity, and the bounds of its span if there is one."""
    uncertainty = strategy.uncertainty(scores).float().nan_to_num()
    unlike = torch.zeros_like(uncertainty)
    if labelled_mean is not None and scores.embedding is not None:
        unlike = diversity(scores.embedding, labelled_mean).nan_to_num()
    bounds = strategy.spans(scores) if strategy.asks_for_spans else ()
    return torch.column_stack([uncertainty, unlike, *bounds])
