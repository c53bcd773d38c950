"""What the text and image classifiers share: the head, the loss, and the correction for the prior."""

import copy
from typing import Any, override

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_imbalance.core.adapter import ModelAdapter
from lightning_imbalance.core.decision import DecisionRule
from lightning_imbalance.core.label_set_rule import LabelSetRule
from lightning_imbalance.core.protocols import BatchScores
from lightning_imbalance.core.score_table import ScoreTable
from lightning_imbalance.core.statistics import padded_counts, prior_aware_layers
from lightning_imbalance.data.base import SplitDataModule
from lightning_imbalance.data.label_sets import LabelNames
from lightning_imbalance.errors import ConfigurationError, DataError, check_choice
from lightning_imbalance.functional.label_sets import log_odds
from lightning_imbalance.integration.loader import PlannedLoader, class_counts_of
from lightning_imbalance.metrics import ClassificationScores, Scores
from lightning_imbalance.metrics.decisions import probability_scores
from lightning_imbalance.metrics.label_sets import LabelSetScores, set_probability_scores
from lightning_imbalance.modules.backbone import BackboneModule
from lightning_imbalance.modules.operating_point import OperatingPoint
from lightning_imbalance.nn.heads import HEADS
from lightning_imbalance.nn.label_set_losses import LABEL_SET_LOSSES
from lightning_imbalance.nn.losses import LOSSES


class Classifier(BackboneModule):
    """The base of :class:`TextClassifier` and :class:`ImageClassifier`.

    Args:
        class_names: The name of each class, in the order of their ids.
        loss: ``cross-entropy``, ``focal``, ``balanced-softmax``, ``class-balanced`` or ``ldam``. For multi-label
            data, the first three in their binary form, ``asymmetric`` or ``distribution-balanced``.
        loss_options: Further arguments of that loss, such as ``{"gamma": 1.0}``.
        label_smoothing: The focal loss and the multi-label ones ignore it.
        head: ``linear`` or ``cosine``.
        logit_adjustment: Outside training, subtract this many times the log of the prior that the model was trained
            under (tau). That prior is the classes' shares as drawn, after any correction by the loss.
        positive_class: Of two classes, the one to report sensitivity, specificity, PPV, NPV and AUPRC for.
        target: One of ``sensitivity``, ``specificity`` or ``precision`` with its value, as in
            ``{"sensitivity": 0.95}``. Each validation sets the decision's threshold to meet it.
        multi_label: Whether an example has any number of labels, as a row of zeros and ones. A multi-label
            DataModule's ``class_names`` switch it on.
        tune_thresholds: For multi-label data, set each label's threshold for macro F1 at each validation, unless
            :class:`Rebalance` does. Otherwise a label is given where its logit is above 0.

    Attributes:
        class_counts: The training examples in each class. For multi-label data, those without each label come first.
        rule: The calibration and the decision rule, fitted at each validation and saved with the weights.
    """

    class_counts: Tensor
    drawn_counts: Tensor

    def __init__(
        self,
        class_names: list[str],
        loss: str = "cross-entropy",
        loss_options: dict[str, float] | None = None,
        label_smoothing: float = 0.0,
        head: str = "linear",
        logit_adjustment: float = 0.0,
        positive_class: str | int | None = None,
        target: dict[str, float] | None = None,
        multi_label: bool = False,
        tune_thresholds: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(class_names, **kwargs)
        self.multi_label = self.hparams["multi_label"] = multi_label or isinstance(class_names, LabelNames)
        losses = LABEL_SET_LOSSES if self.multi_label else LOSSES
        if loss not in losses and loss in LOSSES | LABEL_SET_LOSSES:
            raise ConfigurationError(
                f"The loss {loss!r} is for {'single' if self.multi_label else 'multi'}-label data."
            )
        if self.multi_label and (positive_class is not None or target):
            raise ConfigurationError("An operating point needs two classes, not multi-label data.")
        check_choice("loss", loss, losses)
        check_choice("head", head, HEADS)
        if loss == "ldam" and head != "cosine":
            raise ConfigurationError("LDAM's margins are in cosine units, so it needs `head='cosine'`.")
        try:
            self.loss = losses[loss](len(class_names), label_smoothing, **(loss_options or {}))
        except TypeError as error:
            raise ConfigurationError(f"`loss_options` do not fit the loss {loss!r}: {error}") from None
        self.needs_class_counts = self.loss.lacks_counts or logit_adjustment != 0
        self.operating_point = OperatingPoint.of(self.class_names, positive_class, target)
        self.rule = (LabelSetRule if self.multi_label else DecisionRule)(len(class_names))
        for name in ("class_counts", "drawn_counts"):
            self.register_statistic(name, torch.zeros(*[2] * self.multi_label, len(class_names)))

    def add_head(self, width: int) -> None:
        """Put the chosen head on features of this width."""
        self.head = HEADS[self.hparams["head"]](width, len(self.class_names))

    def loss_and_logits(self, batch: Any, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Give a training batch's loss, and logits that depend on neither its labels nor the loss."""
        logits = self.head(self.embed(batch))
        return self.loss(logits, labels), logits

    def set_class_counts(self, counts: Tensor, drawn: Tensor) -> None:
        """Take the examples in each class, and the draws that each can expect in this epoch."""
        self._check_kind(is_multi_label=counts.ndim == 2)
        if counts[..., len(self.class_names) :].any():
            raise DataError(f"The data has {counts.shape[-1]} classes, but the model has {len(self.class_names)}.")
        if self.multi_label and self.head.bias is not None and not self.class_counts.any():
            # From 0, the first steps would do nothing but learn that most labels are absent.
            self.head.bias.data.copy_(log_odds(self.loss.learnt_prior(drawn)))
        self.class_counts.copy_(padded_counts(counts, len(self.class_names)))
        self.drawn_counts.copy_(padded_counts(drawn, len(self.class_names)))
        for layer in prior_aware_layers(self):
            layer.set_class_counts(self.class_counts, self.drawn_counts)
        self._follow_the_prior()

    @override
    def model_adapter(self) -> ModelAdapter:
        heads = ["head"] * (type(self.head) is nn.Linear)
        return ModelAdapter(
            len(self.class_names), last_layer="head", rule="rule", heads=heads, multi_label=self.multi_label
        )

    @override
    def forward(self, batch: Any) -> Tensor:
        """Give the logits, which outside training include the offset."""
        return self.score_batch(batch).logits

    @override
    def score_batch(self, batch: Any) -> BatchScores:
        embedding = self.embed(batch)
        logits = self.head(embedding).float()
        return BatchScores(logits if self.training else logits + self.rule.offset, embedding)

    @override
    def on_train_start(self) -> None:
        if isinstance(self.trainer.train_dataloader, PlannedLoader):  # by the plan
            return
        if (counts := class_counts_of(self.trainer.train_dataloader)) is not None:
            self.set_class_counts(*counts)
        elif self.class_counts.any():  # they were set by hand, or came with a checkpoint
            self.set_class_counts(self.class_counts, self.drawn_counts)
        elif self.needs_class_counts:
            raise ConfigurationError(
                "This method needs the size of each class, which cannot be read from a custom sampler or an iterable "
                "data set. Call `module.set_class_counts(counts, drawn)` before `fit`."
            )

    @override
    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        self.loss.progress = self.progress
        labels = self._targets_of(batch)
        loss, logits = self.loss_and_logits(batch, labels)
        self.log("train/loss", loss, batch_size=len(labels))  # in the bar, each step would wait for it
        return {"loss": loss + self.idle_adapters(), "logits": logits.detach()}

    @override
    def on_fit_start(self) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if self.operating_point is not None and isinstance(data, SplitDataModule):
            for split, rows in data.rows[data.rows["split"] != "train"].groupby("split"):
                self.operating_point.check_split(str(split), data.labels_in(rows))

    @override
    def evaluate_batch(self, batch: Any) -> dict[str, Tensor]:
        return self.evaluate_logits(self.head(self.embed(batch)), batch)

    def evaluate_logits(self, logits: Tensor, batch: Any) -> dict[str, Tensor]:
        """Pair raw logits with their labels. The loss is the plain cross-entropy, whatever the method."""
        logits, labels = logits.float(), self._targets_of(batch)
        if self.multi_label:
            loss = F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none").mean(1)
        else:
            loss = F.cross_entropy(logits, labels, reduction="none")
        return {"logits": logits, "labels": labels, "loss": loss}

    @override
    def score_outputs(self, outputs: dict[str, Tensor], stage: str) -> Scores:
        logits, labels, trainer = outputs["logits"], outputs["labels"], self.trainer
        point = None if trainer.sanity_checking or trainer.fast_dev_run else self.operating_point  # type: ignore[attr-defined]
        if point is not None:
            point.check_split(stage, {self.class_names[label] for label in labels.unique()})
        if self.may_tune:
            self._follow_the_prior()
            self.rule.calibrate(logits, labels)
            if point is not None:
                point.fit(self.rule, logits, labels)
        rule = copy.deepcopy(self.rule).cpu()
        if self.may_tune and self.multi_label and self.hparams["tune_thresholds"] and rule.objective is None:
            rule.objective = "macro_f1"
            rule.tune(ScoreTable.of_batch(outputs["position"], logits, labels), self.class_counts)
            self.rule.offset.copy_(rule.offset)
        classes = rule.held_out_decisions(logits, labels, self.class_counts) if self.may_tune else rule.decide(logits)
        scores = self._scores_of(rule, logits, labels, classes)
        if point is not None:
            point.add_to(scores, rule, classes, labels)
        return scores

    @override
    def predict_step(self, batch: Any, batch_idx: int = 0, *, prior: list[float] | None = None) -> dict[str, Tensor]:
        """Give calibrated ``probabilities``, the decided ``classes``, and the batch's ``index`` if it has one."""
        with self.full_precision():
            logits = self.head(self.embed(batch))
        index = {"index": batch["index"]} if isinstance(batch, dict) and "index" in batch else {}
        return {
            "probabilities": self.rule.log_probabilities(logits, prior).exp(),
            "classes": self.rule.decide(logits),
            **index,
        }

    @override
    def describe(self) -> dict[str, Any]:
        rule = {name: values.tolist() for name, values in self.rule.state_dict().items()}
        formulas = {
            "decision": "logits + offset > 0" if self.multi_label else "argmax(logits + offset)",
            "probabilities": f"{'sigmoid' if self.multi_label else 'softmax'}(scale * logits + correction + bias)",
        }
        return {**super().describe(), "rule": {**formulas, **rule}}

    @override
    def notes(self, validated: dict[str, float]) -> list[str]:
        return [] if self.operating_point is None else self.operating_point.notes(validated)

    @override
    def on_train_end(self) -> None:
        for note in self.notes(self.scores["val"].overall if "val" in self.scores else {}):
            rank_zero_info(note)

    def adjust_logits(self) -> None:
        """Set the decision's offset from ``logit_adjustment``. A tuned threshold takes its place."""
        if not (self.hparams["target"] or (self.multi_label and self.hparams["tune_thresholds"])):
            self.rule.adjust_logits(self.hparams["logit_adjustment"], self.class_counts)

    def _targets_of(self, batch: Any) -> Tensor:
        labels = self.labels_of(batch)
        self._check_kind(is_multi_label=labels.numel() > len(labels))
        return labels > 0.5 if self.multi_label else labels.flatten().long()

    def _check_kind(self, is_multi_label: bool) -> None:
        if is_multi_label != self.multi_label:
            kind = "a row of labels" if is_multi_label else "one class"
            raise DataError(f"Each example has {kind}, but the model was made with `multi_label={self.multi_label}`.")

    def _scores_of(self, rule: DecisionRule, logits: Tensor, labels: Tensor, decided: Tensor) -> Scores:
        counts, drawn = (own[1] if self.multi_label else own for own in (self.class_counts, self.drawn_counts))
        if isinstance(rule, LabelSetRule):
            calibrated, raw, score_probabilities = rule.calibrated(logits), logits, set_probability_scores
            per_example = {"probabilities": calibrated.sigmoid(), "labels": labels}
        else:
            calibrated, raw = rule.log_probabilities(logits), logits.log_softmax(1)
            score_probabilities = probability_scores  # type: ignore[assignment]
            per_example = {"probabilities": calibrated.exp(), "raw_confidence": raw.amax(1).exp()}
            per_example["raw_is_right"] = raw.argmax(1) == labels
        metric = (LabelSetScores if self.multi_label else ClassificationScores)(self.class_names, sync_on_compute=False)
        metric.update(calibrated, labels, decided)
        scores = metric.scores(counts)
        scores.overall |= score_probabilities(calibrated, labels)
        scores.overall["raw_calibration_error"] = score_probabilities(raw, labels)["calibration_error"]
        scores.per_class |= {"train_examples": counts.long().tolist(), "draws_per_epoch": drawn.tolist()}
        scores.per_example = {"classes": decided, **per_example}
        return scores

    def _follow_the_prior(self) -> None:
        self.rule.set_priors(self.class_counts, self.loss.learnt_prior(self.drawn_counts))
        if self.rule.objective is None:
            self.adjust_logits()
