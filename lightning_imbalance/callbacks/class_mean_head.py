"""Sets a classifier's last layer from the class means of its features: wholly at first, and partly after an epoch."""

from contextlib import suppress
from typing import Any, override

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.nn import functional as F

from lightning_imbalance.bridge import fit_loop
from lightning_imbalance.callbacks.coordinator import Coordinator
from lightning_imbalance.callbacks.linear_head import LinearHead, UnusableHeadError
from lightning_imbalance.callbacks.part import Part
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.class_means import class_mean_head
from lightning_imbalance.functional.offsets import objective_scores
from lightning_imbalance.protocols import TunesItsDecision


class _HeadPart(Part):
    @override
    def connect(self, run: Coordinator) -> None:
        run.looks_for_logits = not isinstance(run.trainer.lightning_module, TunesItsDecision)


class ClassMeanHead(_HeadPart):
    """Replaces an untrained ``nn.Linear`` head with :func:`class_mean_head`, from one pass over a sample.

    This happens before the first step, or for a stranger's module after it, which is when its head is known.
    """

    role = "head"
    saved = ("is_done",)

    def __init__(self) -> None:
        self.reset()

    @override
    def reset(self) -> None:
        self.is_done = False

    @override
    def on_batch_start(self, run: Coordinator, batch: Any) -> None:
        if self.is_done or (run.looks_for_logits and not run.has_looked_for_logits):
            return
        self.is_done = True
        try:
            head = LinearHead(run)
            # Training will normalise by the batch, not by the statistics of the pretraining data.
            features, logits, labels = head.read_sample(batch_statistics=True)
            weight, bias = class_mean_head(features, labels, logits.shape[1])
            new, present = (_above_chance(scores, labels, run) for scores in (F.linear(features, weight, bias), logits))
            if new <= max(2 * present, 0):  # it has been trained, then
                raise UnusableHeadError("class means would do little better")
        except UnusableHeadError as cause:
            rank_zero_info(f"Rebalance: the head starts as it is, because {cause}.")
        else:
            head.move_to(weight, bias)
            rank_zero_info(
                f"Rebalance: the head {head.name!r} starts from the class means of {len(labels):,} examples."
            )


class HeadBlend(_HeadPart):
    """After an epoch's last step, moves the head towards the class means of the features as they now are.

    A trained head has learnt the few examples of a rare class by heart, and their mean has not. Validation and
    checkpoints get the blend, and training goes on from the head as it was.

    Args:
        share: That of the class means in the blend.
    """

    role = "blend"
    saved = ("trained", "blended")

    def __init__(self, share: float) -> None:
        if not 0 < share <= 1:
            raise ConfigurationError(f"`blend` is a share from 0 to 1, not {share}.")
        self.share = share
        self._last_said = ""
        self.reset()

    @override
    def reset(self) -> None:
        self.trained: dict[str, Tensor] = {}
        self.blended: dict[str, Tensor] = {}

    @override
    def on_batch_start(self, run: Coordinator, batch: Any) -> None:
        if self.trained:
            with suppress(UnusableHeadError):  # the user may have frozen or replaced the head since
                head = LinearHead(run)
                if all(torch.equal(value, self.blended[name]) for name, value in head.weights().items()):
                    head.layer.load_state_dict(self.trained)
            self.reset()

    @override
    def on_batch_end(self, run: Coordinator) -> None:
        if not (fit_loop.epoch_is_complete(run.trainer) or run.trainer.global_step == run.trainer.max_steps):
            return
        try:
            head = LinearHead(run)
            features, logits, labels = head.read_sample(batch_statistics=False)
            if _above_chance(logits, labels, run) <= 0:  # the step may be changing them
                raise UnusableHeadError("it has not learnt the data set's labels")
        except UnusableHeadError as cause:
            self._say(f"Rebalance: the head ends the epoch as it was trained, because {cause}.")
        else:
            self.trained = head.weights()
            head.move_to(*class_mean_head(features, labels, logits.shape[1]), self.share)
            self.blended = head.weights()
            self._say(
                f"Rebalance: the head {head.name!r} ends each epoch {self.share:.0%} of the way to the class means."
            )

    def _say(self, message: str) -> None:
        if message != self._last_said:
            rank_zero_info(message)
        self._last_said = message


def _above_chance(logits: Tensor, labels: Tensor, run: Coordinator) -> float:
    """Give rank 0's lead over chance in balanced accuracy, so that all ranks decide alike."""
    score = objective_scores(logits.argmax(1)[None], labels, logits.shape[1], "balanced_accuracy")
    return run.trainer.strategy.broadcast(float(score) - 1 / len(labels.unique()))
