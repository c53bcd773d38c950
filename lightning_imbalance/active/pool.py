"""The pool of examples, what has been labelled of it, and what may still be."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from lightning_imbalance.core.protocols import UNLABELLED
from lightning_imbalance.core.targets import Targets
from lightning_imbalance.errors import ConfigurationError, check_choice
from lightning_imbalance.functional.ragged import concatenated_ranges, starts_of

Unit = Literal["examples", "tokens"]
ROUND, EXAMPLE, START, END = range(4)
"""The columns of a table of picks. START and END bound the labelled tokens of the example."""


@dataclass(frozen=True)
class Budget:
    """How much to label. Each amount is a count of ``unit``, or as a float up to 1 a share of the pool."""

    initial: float
    step: float
    total: float
    unit: Unit

    def __post_init__(self) -> None:
        check_choice("unit", self.unit, ("examples", "tokens"))
        if not all(0 < amount < math.inf for amount in (self.initial, self.step, self.total)):
            raise ConfigurationError("`initial`, `step` and `budget` must all be above 0.")

    def count(self, pool_size: int) -> int:
        """Give the total as a count."""
        return _whole(_count(self.total, pool_size))

    def limit(self, pool_size: int) -> int:
        """Give the most that may ever be labelled of this pool."""
        return min(self.count(pool_size), pool_size)

    def by_round(self, number: int, pool_size: int) -> int:
        """Give the most that may be labelled in all by this round."""
        planned = _count(self.initial, pool_size) + number * _count(self.step, pool_size)
        return min(_whole(planned), self.limit(pool_size))


def _count(amount: float, pool_size: int) -> float:
    return amount * pool_size if isinstance(amount, float) and amount <= 1 else amount


def _whole(count: float) -> int:
    return math.floor(count + 1e-6)  # five times 5% of 100 must be 25


class Pool:
    """Reveals the labels of the examples that have been picked, and of no others.

    Args:
        available: All examples, with the labels that the simulation holds back.
        budget: What may be spent.
        picks: One row for each example picked so far.
        has_label: Marks the picks that were answered, if not all were. The others are paid for, and not trained on.
    """

    def __init__(self, available: Targets, budget: Budget, picks: Tensor, has_label: Tensor | None = None) -> None:
        if budget.unit == "tokens" and available.tokens is None:
            raise ConfigurationError("A budget in tokens needs text from one of our DataModules. Count examples.")
        self.picks = picks
        self.answered = picks if has_label is None else picks[has_label]
        self._available = available
        self._budget = budget
        self.tokens = available.sizes
        self._size = int(self._cost(self.tokens).sum())

    def unlabelled(self, or_in_part: bool = False) -> Tensor:
        """List the examples that have not been picked, and with ``or_in_part`` those that have words left."""
        if or_in_part:
            left = self.tokens.index_add(0, self.picks[:, EXAMPLE], self.picks[:, START] - self.picks[:, END])
            return left.nonzero()[:, 0]
        free = torch.ones(len(self.tokens), dtype=torch.bool)
        return free.index_fill_(0, self.picks[:, EXAMPLE], False).nonzero()[:, 0]

    def labelled(self) -> Targets:
        """Give what training may use, in the order of the data set."""
        known = self.revealed() if self._available.are_tags else self._available
        return known.select(self.answered[:, EXAMPLE].unique())

    def revealed(self) -> Targets:
        """Give all examples, with :data:`UNLABELLED` in place of every label that has not been given."""
        available, (_, asked, starts, ends) = self._available, self.answered.T
        if available.lengths is not None:
            asked = concatenated_ranges(starts_of(available.lengths)[asked] + starts, ends - starts)
        hidden = torch.full_like(available.labels, UNLABELLED)
        return replace(available, labels=hidden.index_copy_(0, asked, available.labels[asked]))

    def tokens_spent(self) -> int:
        """Count the tokens that have been asked about."""
        return int((self.picks[:, END] - self.picks[:, START]).sum())

    def is_spent(self, after_round: int, asks_again: bool = False) -> bool:
        """Tell whether the pool or the budget leaves nothing for another round."""
        limit, costs = self._budget.limit(self._size), self._cost(self.tokens[self.unlabelled()])
        if asks_again:  # a single word will do
            costs = torch.ones_like(self.unlabelled(or_in_part=True))
        if not len(costs) or int(costs.min()) > limit - self._spent():
            return True
        return self._budget.by_round(after_round, self._size) >= limit and limit < self._size

    def allowance(self, number: int) -> int:
        """Give what this round may spend: 1 at the least."""
        return max(self._budget.by_round(number, self._size) - self._spent(), 1)

    def take(self, number: int, candidates: Tensor, spans: Tensor | None = None) -> None:
        """Pick from ``candidates``, best first, until this round's share is spent: one at the least."""
        if spans is None:
            spans = torch.stack([torch.zeros_like(candidates), self.tokens[candidates]], dim=1)
        elif self._budget.unit == "tokens":  # the end of the budget may pay for only part of a span
            left = self._budget.limit(self._size) - self._spent()
            spans = torch.stack([spans[:, 0], spans[:, 1].minimum(spans[:, 0] + left)], dim=1)
        picks = torch.column_stack([torch.full_like(candidates, number), candidates, spans])
        costs = self._cost(picks[:, END] - picks[:, START])
        affordable = costs <= self._budget.limit(self._size) - self._spent()
        if not affordable.any():
            raise ConfigurationError(f"The budget of {self._budget.total} does not pay for a single example.")
        allowance = self.allowance(number)
        count = max(int((costs[affordable].cumsum(0) <= allowance).sum()), 1)
        self.picks = torch.cat([self.picks, picks[affordable][:count]])

    def _spent(self) -> int:
        return self.tokens_spent() if self._budget.unit == "tokens" else len(self.picks)

    def _cost(self, tokens: Tensor) -> Tensor:
        return tokens if self._budget.unit == "tokens" else torch.ones_like(tokens)
