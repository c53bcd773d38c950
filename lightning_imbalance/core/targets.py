"""The training labels, and their counts."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from lightning_imbalance.core.protocols import UNLABELLED
from lightning_imbalance.functional.ragged import concatenated_ranges, starts_of
from lightning_imbalance.functional.tags import has_prefix, span_types, type_ids

MAX_CLASSES = 1_000_000


@dataclass(frozen=True, eq=False)
class Targets:
    """Rows of a data set with their labels, on the CPU.

    An *example* is a position in ``rows``. A *unit* is what carries a label: the example itself, or for tagging
    each of its words.

    Attributes:
        rows: The data set's index of each example.
        labels: The label of each unit.
        lengths: The words in each example, for tagging.
        names: The name of each label, where the data set has them.
        tokens: The words or tokens in each example, where the data set is text.
        is_model_labelled: Whether some labels are a model's, and so need not be the data set's.
    """

    rows: Tensor
    labels: Tensor
    lengths: Tensor | None = None
    names: list[str] = field(default_factory=list)
    tokens: Tensor | None = None
    is_model_labelled: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def are_tags(self) -> bool:
        """Whether each word has a label, and not each example."""
        return self.lengths is not None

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
        return Targets(self.rows[examples], self.labels[self.units_of(examples)], lengths, self.names, tokens)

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
        size = int(self.labels.max()) + 1
        return self.names if len(self.names) >= size else [str(label) for label in range(size)]

    @cached_property
    def classes(self) -> Tensor:
        """The class of each example. For a sentence it is its rarest span type, or ``O`` if it has no span."""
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
        return torch.bincount(self.classes, minlength=len(self.class_names))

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
