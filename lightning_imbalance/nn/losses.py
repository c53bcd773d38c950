"""Classification losses. Those that correct for the prior use the classes' shares as drawn, so they correct it once."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_imbalance.core.statistics import PriorAware, padded_counts
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.priors import class_balanced_weights, ldam_margins, log_prior


class PriorAwareLoss(PriorAware):
    """Cross-entropy, and the base of the other losses.

    Those that need the class counts get them from our callbacks. Without one, call :meth:`set_class_counts`.

    Args:
        num_classes: The number of classes.
        label_smoothing: The share of each target that is spread over all classes.

    Attributes:
        progress: The share of the training that is done. Whoever trains keeps it up to date.
    """

    shift: Tensor
    emphasis: Tensor
    lacks_counts = False

    def __init__(self, num_classes: int, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.label_smoothing = label_smoothing
        self.progress = 0.0
        self.register_statistic("shift", torch.zeros(num_classes), persistent=False)
        self.register_statistic("emphasis", torch.ones(num_classes), persistent=False)

    def set_class_counts(self, counts: Tensor, drawn: Tensor | None = None) -> None:
        """Take the examples in each class, and the draws that each can expect in an epoch if those differ."""
        self.lacks_counts = False
        self._follow(*(padded_counts(own, len(self.shift)) for own in (counts, counts if drawn is None else drawn)))

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Give the batch's mean loss."""
        if self.lacks_counts and self.training:
            raise ConfigurationError(
                f"{type(self).__name__} needs the size of each class. Call its `set_class_counts(counts)` before "
                "training, or keep it as an attribute of your module and add one of this package's callbacks."
            )
        return self._mean(self._per_example(logits.float(), labels), labels)

    def _follow(self, counts: Tensor, drawn: Tensor) -> None:
        pass

    def _mean(self, losses: Tensor, labels: Tensor) -> Tensor:
        return losses.mean()

    def _per_example(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="none", label_smoothing=self.label_smoothing)


class FocalLoss(PriorAwareLoss):
    """``-(1 - p) ** gamma * log p``, where p is the true class's probability. It takes no label smoothing."""

    def __init__(self, num_classes: int, label_smoothing: float = 0.0, gamma: float = 2.0) -> None:
        super().__init__(num_classes)
        self.gamma = gamma

    def _per_example(self, logits: Tensor, labels: Tensor) -> Tensor:
        surprise = super()._per_example(logits, labels)
        # The floor keeps the gradient finite at p = 1 when gamma is below 1.
        return (-torch.expm1(-surprise)).clamp(min=1e-12) ** self.gamma * surprise


class BalancedSoftmaxLoss(PriorAwareLoss):
    """Cross-entropy of ``logits + log prior``, which leaves the logits themselves free of the prior."""

    lacks_counts = True

    def _follow(self, counts: Tensor, drawn: Tensor) -> None:
        self.shift.copy_(log_prior(drawn))

    def learnt_prior(self, drawn: Tensor) -> Tensor:
        """Give equal shares."""
        return torch.ones_like(drawn)

    def _per_example(self, logits: Tensor, labels: Tensor) -> Tensor:
        return super()._per_example(logits + self.shift, labels)


class ClassBalancedLoss(PriorAwareLoss):
    """Cross-entropy weighted by ``(1 - beta) / (1 - beta ** n_c)``, from the share ``start`` of the training on."""

    lacks_counts = True

    def __init__(
        self, num_classes: int, label_smoothing: float = 0.0, beta: float = 0.9999, start: float = 0.0
    ) -> None:
        super().__init__(num_classes, label_smoothing)
        self.beta = beta
        self.start = start

    def _follow(self, counts: Tensor, drawn: Tensor) -> None:
        self.emphasis.copy_(class_balanced_weights(drawn, self.beta))

    def learnt_prior(self, drawn: Tensor) -> Tensor:
        """Give the drawn shares, times the weights once they apply."""
        return drawn * self.emphasis.to(drawn) if self.progress >= self.start else drawn

    def _mean(self, losses: Tensor, labels: Tensor) -> Tensor:
        if self.progress < self.start:
            return losses.mean()
        weights = self.emphasis[labels]
        return (losses * weights).sum() / weights.sum()


class LDAMLoss(ClassBalancedLoss):
    """LDAM-DRW: a margin proportional to ``n_c ** -0.25`` on the true class, and class weights late in training.

    Args:
        max_margin: The rarest class's margin, in cosine units.
        scale: That of the :class:`CosineHead` that gives the logits.
        start: The share of the training after which class-balanced weights apply.
    """

    def __init__(
        self,
        num_classes: int,
        label_smoothing: float = 0.0,
        max_margin: float = 0.5,
        scale: float = 30.0,
        beta: float = 0.9999,
        start: float = 0.8,
    ) -> None:
        super().__init__(num_classes, label_smoothing, beta, start)
        self.max_margin = max_margin
        self.scale = scale

    def _follow(self, counts: Tensor, drawn: Tensor) -> None:
        """Set the margins from the examples, since repeats add no evidence, and the weights from the draws."""
        super()._follow(counts, drawn)
        self.shift.copy_(-self.scale * ldam_margins(counts, self.max_margin))

    def _per_example(self, logits: Tensor, labels: Tensor) -> Tensor:
        return super()._per_example(logits.scatter_add(1, labels[:, None], self.shift[labels, None]), labels)


LOSSES: dict[str, type[PriorAwareLoss]] = {
    "cross-entropy": PriorAwareLoss,
    "focal": FocalLoss,
    "balanced-softmax": BalancedSoftmaxLoss,
    "class-balanced": ClassBalancedLoss,
    "ldam": LDAMLoss,
}
