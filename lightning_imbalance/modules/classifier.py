"""What the text and image classifiers share: the head, the loss, and the correction for the prior."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from typing_extensions import override

from lightning_imbalance.bridge.loader import PlannedLoader, class_counts_of
from lightning_imbalance.errors import ConfigurationError, DataError, check_choice
from lightning_imbalance.functional.priors import log_prior
from lightning_imbalance.metrics import ClassificationScores, Scores
from lightning_imbalance.modules.base import TaskModule
from lightning_imbalance.nn.heads import HEADS
from lightning_imbalance.nn.losses import LOSSES
from lightning_imbalance.protocols import BatchScores


class Classifier(TaskModule):
    """The base of :class:`TextClassifier` and :class:`ImageClassifier`.

    Args:
        class_names: The name of each class, in the order of their ids.
        loss: ``cross-entropy``, ``focal``, ``balanced-softmax``, ``class-balanced`` or ``ldam``.
        loss_options: Further arguments of that loss, such as ``{"gamma": 1.0}``.
        label_smoothing: The focal loss ignores it.
        head: ``linear`` or ``cosine``.
        logit_adjustment: Outside training, subtract this many times the log of the prior that the model was trained
            under (tau). That prior is the classes' shares as drawn, after any correction by the loss.

    Attributes:
        class_counts: The training examples in each class.
        logit_offset: What is added to the logits outside training.
    """

    class_counts: Tensor
    drawn_counts: Tensor
    logit_offset: Tensor

    def __init__(
        self,
        class_names: list[str],
        loss: str = "cross-entropy",
        loss_options: dict[str, float] | None = None,
        label_smoothing: float = 0.0,
        head: str = "linear",
        logit_adjustment: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(class_names, **kwargs)
        check_choice("loss", loss, LOSSES)
        check_choice("head", head, HEADS)
        if loss == "ldam" and head != "cosine":
            raise ConfigurationError("LDAM's margins are in cosine units, so it needs `head='cosine'`.")
        try:
            self.loss = LOSSES[loss](len(class_names), label_smoothing, **(loss_options or {}))
        except TypeError as error:
            raise ConfigurationError(f"`loss_options` do not fit the loss {loss!r}: {error}") from None
        self.needs_class_counts = loss not in ("cross-entropy", "focal") or logit_adjustment != 0
        self.metric = ClassificationScores(self.class_names)
        for name in ("class_counts", "drawn_counts", "logit_offset"):
            self.register_buffer(name, torch.zeros(len(class_names)))

    def add_head(self, width: int) -> None:
        """Put the chosen head on features of this width."""
        self.head = HEADS[self.hparams["head"]](width, len(self.class_names))

    def embed(self, batch: Any) -> Tensor:
        """Give each example's features, without reading its label."""
        raise NotImplementedError

    def loss_and_logits(self, batch: Any, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Give a training batch's loss, and logits that depend on neither its labels nor the loss."""
        logits = self.head(self.embed(batch))
        return self.loss(logits, labels), logits

    def set_class_counts(self, counts: Tensor, drawn: Tensor) -> None:
        """Take the examples in each class, and the draws that each can expect in this epoch."""
        missing = len(self.class_names) - len(counts)
        if counts[len(self.class_names) :].any():
            raise DataError(f"The data has {len(counts)} classes, but the model has {len(self.class_names)}.")
        self.class_counts.copy_(F.pad(counts, (0, missing)))
        self.drawn_counts.copy_(F.pad(drawn, (0, missing)))
        self.loss.set_class_counts(self.class_counts, self.drawn_counts)

    @override
    def forward(self, batch: Any) -> Tensor:
        """Give the logits, which outside training include the offset."""
        return self.score_batch(batch).logits

    @override
    def score_batch(self, batch: Any) -> BatchScores:
        embedding = self.embed(batch)
        logits = self.head(embedding).float()
        return BatchScores(logits if self.training else logits + self.logit_offset, embedding)

    @override
    def on_train_start(self) -> None:
        if isinstance(self.trainer.train_dataloader, PlannedLoader):  # the plan tells us
            return
        if (counts := class_counts_of(self.trainer.train_dataloader)) is not None:
            self.set_class_counts(*counts)
        elif self.needs_class_counts and not self.class_counts.any():
            raise ConfigurationError(
                "This method needs the size of each class, which cannot be read from a custom sampler or an iterable "
                "data set. Call `module.set_class_counts(counts, drawn)` before `fit`."
            )

    @override
    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        self.loss.progress = self.progress
        if tau := self.hparams["logit_adjustment"]:
            self.logit_offset = -tau * log_prior(self.loss.learnt_prior(self.drawn_counts))
        labels = self.labels_of(batch).flatten().long()
        loss, logits = self.loss_and_logits(batch, labels)
        self.log("train/loss", loss, prog_bar=True, batch_size=len(labels))
        return {"loss": loss, "logits": logits.detach()}

    @override
    def evaluate_batch(self, batch: Any, real: int) -> Tensor:
        return self.evaluate_logits(self(batch)[:real], self.labels_of(batch).flatten().long()[:real])

    def evaluate_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Add to the metrics, and give the plain cross-entropy, which means the same whatever the method."""
        self.metric.update(logits, labels)
        return F.cross_entropy(logits - self.logit_offset, labels, reduction="none")

    @override
    def collect_scores(self) -> Scores:
        scores = self.metric.scores(self.class_counts)
        scores.per_class["train_examples"] = self.class_counts.long().tolist()
        scores.per_class["draws_per_epoch"] = self.drawn_counts.tolist()
        self.metric.reset()
        return scores

    @override
    def predict_step(self, batch: Any, batch_idx: int = 0) -> dict[str, Tensor]:
        """Give the class ``probabilities``, and each example's ``index`` in the input if the batch has it."""
        index = {"index": batch["index"]} if isinstance(batch, dict) and "index" in batch else {}
        return {"probabilities": self(batch).softmax(1), **index}
