"""What a callback may ask of a module or a data set. All of it is optional: the rest is found by inspection."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

UNLABELLED = -100
"""The tag of a word that has no label, and of padding. It is PyTorch's default ``ignore_index``."""


@dataclass
class BatchScores:
    """A model's view of one batch, computed without its labels.

    Attributes:
        logits: ``(batch, classes)``, or ``(batch, words, tags)`` for a tagger. They never include a loss's margin.
        embedding: ``(batch, features)``.
        mask: ``(batch, words)``, true for real words. ``None`` for a classifier.
        decoder: What turns a tagger's logits into paths.
        multi_label: Whether each column is a label of its own. The callbacks set it.
        labelled: ``(batch, words)``, true for the words that active learning has asked about. The loop sets it.
    """

    logits: Tensor
    embedding: Tensor | None = None
    mask: Tensor | None = None
    decoder: "PathModel | None" = None
    multi_label: bool = False
    labelled: Tensor | None = None

    def decisions(self) -> Tensor:
        """Give each example's class or labels, or each word's tag."""
        if self.multi_label:
            return self.logits > 0
        return self.logits.argmax(-1) if self.decoder is None else self.decoder.decode(self.logits, self.mask)


class PathModel(Protocol):
    """A distribution over tag sequences, such as :class:`~lightning_imbalance.nn.CRF`."""

    def nll(self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None) -> Tensor: ...

    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor: ...

    def marginals(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor: ...


@runtime_checkable
class ScoresBatches(Protocol):
    """A module that can be asked for its logits and embedding outside a training step."""

    def score_batch(self, batch: Any) -> BatchScores: ...


@runtime_checkable
class TakesClassCounts(Protocol):
    """A module that wants to know the class distribution. It is told before each epoch, from labelled rows only."""

    def set_class_counts(self, counts: Tensor, drawn: Tensor) -> None:
        """Take the examples in each class, and the number of draws that each class can expect in this epoch.

        For multi-label data both have two rows: without each label, and with it.
        """


@runtime_checkable
class TaggedSentences(Protocol):
    """A data set with one tag a word. Its batches are dicts with ``labels`` shaped ``(batch, words)``.

    Attributes:
        tags: The tags of all sentences, end to end.
        lengths: The number of words in each sentence.
        tag_names: The name of each tag, such as ``B-PER``.
    """

    tags: Tensor
    lengths: Tensor
    tag_names: list[str]
