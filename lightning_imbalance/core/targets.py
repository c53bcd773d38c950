"""The training labels, and their counts."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from lightning_imbalance.core.protocols import UNLABELLED
from lightning_imbalance.functional.label_sets import label_pairs, unpack_sets
from lightning_imbalance.functional.ragged import concatenated_ranges, starts_of
from lightning_imbalance.functional.sampling import class_prior_probabilities
from lightning_imbalance.functional.tags import has_prefix, span_types, type_ids

MAX_CLASSES = 1_000_000


@dataclass(frozen=True, eq=False)
class Targets:
    """Rows of a data set with their labels, on the CPU.

    An *example* is a position in ``rows``. A *unit* is what carries a label: the example itself, or for tagging
    each of its words.

    Attributes:
        rows: The data set's index of each example.
        labels: The label of each unit, or for multi-label data each example's packed set.
        lengths: The words in each example, for tagging.
        names: The name of each label, where the data set has them.
        tokens: The words or tokens in each example, where the data set is text.
        is_model_labelled: Whether some labels are a model's, and so need not be the data set's.
        num_labels: For multi-label data, the labels that a set can hold. Otherwise 0.
    """

    rows: Tensor
    labels: Tensor
    lengths: Tensor | None = None
    names: list[str] = field(default_factory=list)
    tokens: Tensor | None = None
    is_model_labelled: bool = False
    num_labels: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def are_tags(self) -> bool:
        """Whether each word has a label, and not each example."""
        return self.lengths is not None

    @property
    def are_sets(self) -> bool:
        """Whether each example has any number of labels."""
        return self.num_labels > 0

    @property
    def width(self) -> int:
        """The fewest columns that a model's logits need."""
        return len(self.names) if self.are_tags else self.num_labels or int(self.labels.max()) + 1

    @property
    def as_served(self) -> Tensor:
        """The labels as a batch holds them: sets as a row of booleans each."""
        return unpack_sets(self.labels, self.num_labels) if self.are_sets else self.labels

    @property
    def sizes(self) -> Tensor:
        """The tokens in each example, or 1 where that has no meaning."""
        return torch.ones(len(self), dtype=torch.long) if self.tokens is None else self.tokens

    def rows_of(self, examples: Tensor) -> Tensor:
        """Give the data set's index of each of ``examples``."""
        return examples if self._is_whole else self.rows.index_select(0, examples)

    def units_of(self, examples: Tensor) -> Tensor:
        """List the units of ``examples``, in order."""
        if self.lengths is None:
            return examples
        return concatenated_ranges(self._starts[examples], self.lengths[examples])

    def select(self, examples: Tensor) -> "Targets":
        """Keep only ``examples``."""
        lengths, tokens = (None if sizes is None else sizes[examples] for sizes in (self.lengths, self.tokens))
        rows, labels = self.rows[examples], self.labels[self.units_of(examples)]
        return replace(self, rows=rows, labels=labels, lengths=lengths, tokens=tokens, is_model_labelled=False)

    def count_classes(self, weights: Tensor | None = None) -> Tensor:
        """Count the examples of each class or label, or add up a weight for each."""
        if not self.are_sets:
            return torch.bincount(self.classes, weights, len(self.class_names))
        counts = [
            torch.bincount(labels, None if weights is None else weights[rows], self.num_labels)
            for rows, labels in label_pairs(self.labels)
        ]
        return torch.stack(counts).sum(0)

    def prior_counts(self, counts: Tensor, total: float) -> Tensor:
        """Give what a prior is made from: ``counts``, and for sets above them how many of ``total`` lack each label."""
        return torch.stack([total - counts, counts]) if self.are_sets else counts

    def prior_probabilities(self, power: float = 1.0) -> Tensor:
        """Give each example a probability proportional to ``n_c ** -power``.

        For a set, c is its rarest label, as in repeat-factor sampling. An empty one counts among the commonest.
        """
        if not self.are_sets:
            return class_prior_probabilities(self.classes, power)
        commonest = max(int(self.class_counts.max()), int((self.classes == self.num_labels).sum()))
        weights = torch.cat([self.class_counts, torch.tensor([commonest])]).double()[self.classes].pow(-power)
        return weights / weights.sum()

    def mean_per_example(self, values: Tensor) -> Tensor:
        """Average the values of each example's labelled units."""
        if self.lengths is None:
            return values
        known = (self.labels != UNLABELLED).double()
        totals = torch.bincount(self._owners, values * known, len(self))
        return totals / torch.bincount(self._owners, known, len(self)).clamp(min=1)

    @cached_property
    def class_names(self) -> list[str]:
        """The classes that sampling balances. For tagging, they are ``O`` and the span types."""
        if self.lengths is not None:
            return ["O", *span_types(self.names)]
        fits = len(self.names) == self.width if self.are_sets else len(self.names) >= self.width
        return self.names if fits else [str(label) for label in range(self.width)]

    @cached_property
    def classes(self) -> Tensor:
        """The class of each example. A sentence's is its rarest span type, and a set's its rarest label.

        Without any it is ``O``, or ``num_labels``.
        """
        if self.are_sets:
            by_rarity = self.class_counts.argsort(stable=True)
            ranks, best = by_rarity.argsort(), torch.full((len(self),), self.num_labels)
            for rows, labels in label_pairs(self.labels):
                best.scatter_reduce_(0, rows, ranks[labels], "amin")
            return torch.cat([by_rarity, torch.tensor([self.num_labels])])[best]
        if self.lengths is None:
            return self.labels
        counts = self.span_counts.double()
        counts[0] = torch.inf
        by_rarity = counts.argsort(stable=True)
        word_ranks = by_rarity.argsort()[self._word_types]
        best = torch.zeros(len(self), dtype=torch.long)
        return by_rarity[best.scatter_reduce(0, self._owners, word_ranks, "amin", include_self=False)]

    @cached_property
    def class_counts(self) -> Tensor:
        """The examples in each class."""
        return self.count_classes()

    @cached_property
    def span_counts(self) -> Tensor:
        """The labelled spans of each class in ``class_names``, counted by their first tag. For tagging only."""
        first_words = has_prefix(self.names, "BS")[self.labels.clamp(min=0)] & (self.labels != UNLABELLED)
        return torch.bincount(self._word_types[first_words], minlength=len(self.class_names))

    @cached_property
    def _is_whole(self) -> bool:
        return torch.equal(self.rows, torch.arange(len(self)))

    @cached_property
    def _starts(self) -> Tensor:
        assert self.lengths is not None
        return starts_of(self.lengths)

    @cached_property
    def _owners(self) -> Tensor:
        assert self.lengths is not None
        return torch.repeat_interleave(self.lengths)

    @cached_property
    def _word_types(self) -> Tensor:
        return type_ids(self.names)[self.labels.clamp(min=0)] * (self.labels != UNLABELLED)
