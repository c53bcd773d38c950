"""One optimiser set-up and one metrics path, for all tasks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, Self, override

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_imbalance.core.adapter import ModelAdapter
from lightning_imbalance.core.protocols import UNLABELLED, BatchScores
from lightning_imbalance.core.statistics import HoldsStatistics
from lightning_imbalance.errors import ConfigurationError, check_choice
from lightning_imbalance.integration.averaging import save_averaged_weights
from lightning_imbalance.integration.fit_loop import example_positions, gather_objects
from lightning_imbalance.metrics import Scores
from lightning_imbalance.nn.quick_linear import LinearAsConvolution

CHECKPOINT_KEY = "lightning_imbalance"
CHECKPOINT_FORMAT = 2
Schedule = Literal["linear", "cosine", "constant"]


class TaskModule(LightningModule, HoldsStatistics):
    """The base of the task modules.

    Args:
        class_names: The name of each class or tag, in the order of their ids. A DataModule's ``class_names`` fit.
        learning_rate: That of the pretrained part, or of its adapters.
        head_learning_rate: That of everything else. ``None`` means the same.
        weight_decay: AdamW's, on matrices only. 0 makes it Adam.
        schedule: How the learning rate falls after its warm-up.
        lr_warmup: The share of the steps in which the learning rate rises from 0.

    Attributes:
        scores: The latest :class:`Scores` of "val" and "test", with the values for each class.
    """

    encoder: nn.Module

    def __init__(
        self,
        class_names: list[str],
        learning_rate: float = 1e-4,
        head_learning_rate: float | None = 1e-3,
        weight_decay: float = 0.01,
        schedule: Schedule = "linear",
        lr_warmup: float = 0.1,
    ) -> None:
        super().__init__()
        check_choice("schedule", schedule, ("linear", "cosine", "constant"))
        self.class_names = [str(name) for name in class_names]
        if len(set(self.class_names)) < max(len(self.class_names), 2):
            raise ConfigurationError("`class_names` must hold two or more names, all different.")
        self.save_hyperparameters(ignore=["encoder_files", "backbone", "backbone_source"])
        self.hparams["class_names"] = self.class_names
        self.scores: dict[str, Scores] = {}
        self._evaluated: list[dict[str, Tensor]] = []
        self._examples_seen = 0
        self._total_steps, self._head_only_steps = 1, 0

    # What a task supplies

    def score_batch(self, batch: Any) -> BatchScores:
        """Give the logits and embedding of a batch, without reading its labels."""
        raise NotImplementedError

    def model_adapter(self) -> ModelAdapter:
        """Tell the callbacks where the head and the decision rule are."""
        return ModelAdapter(len(self.class_names))

    def evaluate_batch(self, batch: Any) -> dict[str, Tensor]:
        """Give tensors with a row for each example of the batch: its ``loss``, and all that the scores need."""
        raise NotImplementedError

    def score_outputs(self, outputs: dict[str, Tensor], stage: str) -> Scores:
        """Score those tensors, joined for a whole split, on the CPU."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """Say in plain values how inputs are prepared and outputs read, for whoever serves an export otherwise."""
        return {"class_names": self.class_names}

    def notes(self, validated: dict[str, float]) -> list[str]:
        """Say what the reader of a checkpoint with these validation scores must know."""
        return []

    # Training

    @property
    def steps_done(self) -> int:
        """The steps of the learning-rate schedule that are done."""
        configs = self.trainer.lr_scheduler_configs
        return configs[0].scheduler.last_epoch if configs else 0

    @property
    def progress(self) -> float:
        """Their share of the schedule."""
        return self.steps_done / self._total_steps

    def head_only_steps(self, steps: int) -> int:
        """Say how many of these steps come before the pretrained part starts to train."""
        return 0

    @override
    def configure_optimizers(self) -> Any:
        settings = self.hparams
        pretrained = {id(parameter) for parameter in self.encoder.parameters()}
        groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
        idle = set(map(id, getattr(self.encoder, "idle", ())))  # saved optimisers have a place for these
        for parameter in self.parameters():
            if parameter.requires_grad or id(parameter) in idle:
                groups.setdefault((id(parameter) in pretrained, parameter.ndim > 1), []).append(parameter)
        rates = {True: settings["learning_rate"], False: settings["head_learning_rate"] or settings["learning_rate"]}
        # Lightning cannot clip the gradients of a fused optimiser under mixed precision.
        clips_mixed = self.trainer.gradient_clip_val and "mixed" in self.trainer.precision
        optimizer = torch.optim.AdamW(
            [
                {"params": members, "lr": rates[is_pretrained], "weight_decay": settings["weight_decay"] * is_matrix}
                for (is_pretrained, is_matrix), members in groups.items()
            ],
            fused=self.device.type in ("cpu", "cuda") and not clips_mixed,
        )
        steps = self.trainer.estimated_stepping_batches
        if not 0 <= steps < math.inf:
            if settings["schedule"] != "constant":
                raise ConfigurationError("A falling learning rate needs `max_epochs` or `max_steps` in the Trainer.")
            steps = 0
        self._total_steps, self._head_only_steps = max(int(steps), 1), self.head_only_steps(int(steps))
        factor = partial(_rate_factor, settings["schedule"], settings["lr_warmup"], self._head_only_steps, int(steps))
        factors: list[Any] = [partial(factor, is_pretrained) for is_pretrained, _ in groups]
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, factors), "interval": "step"}]

    # Evaluation

    @override
    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate(batch, batch_idx, self.trainer.val_dataloaders)

    @override
    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate(batch, batch_idx, self.trainer.test_dataloaders)

    @override
    def on_validation_epoch_end(self) -> None:
        self._report("val")

    @override
    def on_test_epoch_end(self) -> None:
        self._report("test")

    @property
    def may_tune(self) -> bool:
        """Whether the evaluation under way is a fit's validation, the only one that may set a decision."""
        return self.trainer.state.fn == "fit" and not self.trainer.sanity_checking

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        """Switch mixed precision off. Scores and thresholds then hold wherever the model is served."""
        quick = LinearAsConvolution() if self.device.type == "cpu" else nullcontext()
        with torch.autocast(self.device.type, enabled=False), quick:
            yield

    def _evaluate(self, batch: Any, batch_idx: int, loaders: Any) -> None:
        if batch_idx == 0:
            self._evaluated, self._examples_seen = [], 0
        size = len(self.labels_of(batch))
        positions = example_positions(self.trainer, loaders, self._examples_seen, size)
        self._examples_seen += size
        with self.full_precision():
            outputs = {name: values[: len(positions)].clone() for name, values in self.evaluate_batch(batch).items()}
        self._evaluated.append({**outputs, "position": positions})

    def _report(self, stage: str) -> None:
        own, self._evaluated = in_input_order(self._evaluated, "position"), []
        outputs = in_input_order(gather_objects(self.trainer, own), "position")
        scores = self.scores[stage] = self.score_outputs(outputs, stage)
        scores.overall["loss"] = float(outputs["loss"].double().mean())
        scores.per_example["position"] = outputs["position"]
        for name, value in scores.overall.items():
            shown = name in ("balanced_accuracy", "macro_f1", "span_f1")
            self.log(f"{stage}/{name}", value, prog_bar=shown, sync_dist=True, reduce_fx="max")  # equal on all ranks

    @staticmethod
    def labels_of(batch: Any) -> Tensor:
        """Take the labels from a dict or a tuple."""
        return batch[1] if isinstance(batch, tuple | list) else batch["labels"]

    # Checkpoints

    @property
    def task(self) -> str:
        """The name of this package's class that the module is, or derives from."""
        return next(kind.__name__ for kind in type(self).__mro__ if kind.__module__.startswith(__package__))

    @staticmethod
    def format_of(checkpoint: dict[str, Any]) -> int:
        """Give a checkpoint's format, and refuse one that this version cannot know how to read."""
        if (number := checkpoint.get(CHECKPOINT_KEY, {}).get("format", CHECKPOINT_FORMAT)) > CHECKPOINT_FORMAT:
            raise ConfigurationError("The checkpoint is from a later version of lightning-imbalance. Upgrade it.")
        return number

    def open_format_1(self) -> None:
        """Use the encoder as version 0.1 did, for weights that it trained."""

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        save_averaged_weights(self.trainer, checkpoint)
        validated = dict(self.scores["val"].overall) if "val" in self.scores else {}
        checkpoint[CHECKPOINT_KEY] = {
            "format": CHECKPOINT_FORMAT,
            "task": self.task,
            "val": validated,
            "absent_from_val": self.scores["val"].absent_classes if validated else [],
        }
        checkpoint["hyper_parameters"] = {**self.hparams, **self.rebuild_arguments()}

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.format_of(checkpoint) == 1:
            self.open_format_1()
        saved = checkpoint.get("hyper_parameters", {}).get("class_names", self.class_names)
        if saved != self.class_names:
            raise ConfigurationError("The checkpoint was trained on different data: its classes are not these.")

    def rebuild_arguments(self) -> dict[str, Any]:
        """Give the arguments with which a checkpoint rebuilds this module without a download."""
        return {}

    def for_export(self) -> Self:
        """Give the module as an export holds it: with all of its weights, and no adapters."""
        return self


def in_input_order(batches: list[dict[str, Tensor]], key: str) -> dict[str, Tensor]:
    """Join batches of outputs on the CPU, padding rows of tags to one width, and sort them by ``key``."""
    joined = {}
    for name in batches[0]:
        parts = [batch[name] for batch in batches]
        if parts[0].ndim >= 2:
            width, inner = max(part.shape[1] for part in parts), (0, 0) * (parts[0].ndim - 2)
            parts = [nn.functional.pad(part, (*inner, 0, width - part.shape[1]), value=UNLABELLED) for part in parts]
        joined[name] = torch.cat(parts).cpu()
    order = joined[key].argsort()
    return {name: values[order] for name, values in joined.items()}


def _rate_factor(schedule: Schedule, warmup_share: float, head_only: int, total: int, waits: bool, step: int) -> float:
    if step < head_only and waits:
        return 0.0
    if step >= head_only > 0:  # a head that has been fitted only has to follow the adapters
        peak = 1.0 if waits else 1 / 3
        return peak * _rate_factor(schedule, warmup_share, 0, total - head_only, waits, step - head_only)
    total = head_only or total
    warmup = round(warmup_share * total)
    if step < warmup:
        return (step + 1) / warmup
    done = min((step - warmup) / max(total - warmup, 1), 1.0)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[schedule]
