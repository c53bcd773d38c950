"""Measures which labels a loss receives and how it weights their classes, whatever way it is written.

A training step is run with made-up logits in place of the model's. The gradient that the loss sends back pulls each
row towards its label, and harder for a class that weighs more.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_imbalance.core.logits import shaped_like, width_of
from lightning_imbalance.core.seeding import seeded_generator
from lightning_imbalance.core.targets import Targets
from lightning_imbalance.functional.label_sets import label_pairs
from lightning_imbalance.functional.logits import two_columns

Replace = Callable[[Tensor, int], Tensor]
"""Gives what takes the place of a tensor of logits of this width."""

_ABSENT = -20.0  # the logit of a class that a batch lacks
# PyTorch's losses, each with what it expects to have been done to the logits.
_LOSSES: dict[Any, Callable[[Tensor], Tensor]] = {
    F.cross_entropy: torch.clone,
    F.binary_cross_entropy_with_logits: torch.clone,
    F.nll_loss: lambda logits: logits.log_softmax(1),
    F.binary_cross_entropy: torch.sigmoid,
}


@contextmanager
def at_layer(layer: nn.Module, width: int, scale: float, replace: Replace) -> Iterator[None]:
    """Replace the output of the last layer, which the step multiplies by ``scale`` before the loss."""
    with layer.register_forward_hook(lambda _, __, output: replace(output, width) / scale):
        yield


class AtLossFunction(TorchFunctionMode):
    """Replaces the input of a step's ``number``-th call of one of PyTorch's classification losses."""

    def __init__(self, number: int, replace: Replace) -> None:
        super().__init__()
        self._to_skip, self._replace = number, replace

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _LOSSES and args and width_of(args[0]):
            if self._to_skip == 0:
                args = _LOSSES[function](self._replace(args[0], width_of(args[0]))), *args[1:]
            self._to_skip -= 1
        return function(*args, **(kwargs or {}))


class _NotesLossInputs(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.logits: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (*_LOSSES, F.log_softmax, Tensor.log_softmax) and args and width_of(args[0]):
            values = args[0].detach().float().reshape(len(args[0]), -1)
            self.logits.append(two_columns(values.logit() if function is F.binary_cross_entropy else values))
        return function(*args, **(kwargs or {}))


def scale_before_loss(step: Callable[[], Any], layer: nn.Module, width: int) -> float:
    """Measure the factor, such as a temperature, by which a step multiplies the last layer's output. 1 if unknown."""
    pattern, received = (torch.arange(width) % 2 - 0.5) / 2, []
    for logits in (0 * pattern, pattern):
        with at_layer(layer, width, 1.0, lambda output, _, own=logits: shaped_like(own[None], output)):  # type: ignore[misc]
            with _NotesLossInputs() as noted:
                step()
            received += [own for own in noted.logits if own.shape[1] == max(width, 2)][:1]
    if len(received) < 2 or received[0].shape != received[1].shape:
        return 1.0
    ratios = (received[1] - received[0]).cpu().diff() / two_columns(pattern[None]).diff()
    scale = float(ratios.median())
    return scale if ((ratios - scale).abs() < 0.2 * abs(scale)).all() and abs(scale - 1) > 0.2 else 1.0


class _Unreadable(BaseException):  # not an Exception, which would pass for a fault of the step
    pass


@dataclass
class LossProbe:
    """Runs the trials.

    Attributes:
        step: Gives the loss of a batch of examples, and leaves no trace.
        intercept: Gives the context within which the logits are replaced.
        batch_size: That of training.
        mixes_rows: Whether the latest labels held only for whole batches of one class, as under mixup.
    """

    step: Callable[[Tensor], Tensor | None]
    intercept: Callable[[Replace], AbstractContextManager[Any]]
    batch_size: int
    mixes_rows: bool = False

    def class_weights(self, labels: Tensor) -> Tensor | None:
        """Give the factor by which the loss multiplies each class's share, or ``None`` if these are not its labels."""
        log_weights, self.mixes_rows = torch.zeros(int(labels.max()) + 1), False
        try:
            for examples in balanced_batches(labels, self.batch_size):
                own, classes = labels[examples], labels[examples].unique()
                gradients = self._gradients(examples, classes)
                if not (self.mixes_rows or _separates(gradients, own)):
                    self.mixes_rows = all(self._pulls_towards(label, labels) for label in classes[:8])
                    if not self.mixes_rows:
                        return None
                logits = self._balancing_logits(examples, classes, gradients, _noise(gradients, own))
                log_weights[classes] = logits - logits[0]
        except _Unreadable:
            return None
        return log_weights.exp() if log_weights.isfinite().all() else None

    def positive_weights(self, targets: Targets) -> Tensor | None:
        """Give the factor by which the loss multiplies each label's positives.

        Gives ``None`` unless these are its labels, and it judges each by itself as a binary cross-entropy does.
        """
        examples = _covering(targets, self.batch_size)
        has_label, columns = targets.select(examples).as_served, torch.arange(targets.num_labels)
        try:
            gradients = self._gradients(examples)
            raised = self._gradients(examples[: self.batch_size], columns, 1.0)
        except _Unreadable:
            return None
        if gradients.shape != has_label.shape or not torch.equal(gradients.sign(), 1.0 - 2 * has_label):
            return None
        if torch.allclose(raised, gradients[: self.batch_size], rtol=0.02, atol=0):  # a softmax ignores a shared shift
            return None
        pulls = gradients.abs() / gradients.where(~has_label, torch.nan).nanmedian(1, keepdim=True).values
        weights = pulls.where(has_label, torch.nan).nanmean(0) / pulls.where(~has_label, torch.nan).nanmean(0)
        usual = float(weights.nanmedian().nan_to_num(1.0))
        return weights.where((weights / usual).log().abs() > 0.05, usual)  # less is rounding

    def labels(self, examples: Tensor) -> tuple[Tensor, bool] | None:
        """Give the class towards which each example is pulled, and whether those act as classes do.

        Under a regression loss, the rows on one side of zero are pulled unequally, or no longer from far away.
        """
        labels, are_classes = [], True
        try:
            for batch in examples.tensor_split(math.ceil(len(examples) / self.batch_size)):
                gradients = self._gradients(batch)
                if len(gradients) != len(batch) or not (gradients < 0).sum(1).eq(1).all():
                    return None
                labels.append(own := gradients.argmin(1))
                classes = torch.arange(gradients.shape[1])
                far = self._gradients(batch, classes, 6.0 * (classes == 1))
                are_classes &= _noise(gradients, own) < 0.01 and (len(own.unique()) < 2 or _separates(far, own))
        except _Unreadable:
            return None
        return torch.cat(labels), are_classes

    def _pulls_towards(self, label: Tensor, labels: Tensor) -> bool:
        """A batch of one class keeps its label, even if the step mixes, sorts or drops rows."""
        members = (labels == label).nonzero()[:, 0]
        pull = self._gradients(members[torch.arange(self.batch_size) % len(members)]).sum(0)
        return bool(len(pull) > labels.max() and pull.argmin() == label and pull[label] < 0)

    def _balancing_logits(self, examples: Tensor, classes: Tensor, gradients: Tensor, noise: float) -> Tensor:
        """Find the logits at which a balanced batch is at rest. They are the prior that the loss teaches."""
        logits, last, rate = torch.zeros(len(classes)), torch.zeros(len(classes)), 1 - 1 / len(classes)
        for turn in range(20):
            own = gradients[:, classes]
            imbalance = (own.clamp(max=0).sum(0) / -own.clamp(min=0).sum(0)).log().where(own.any(0), 0)
            imbalance -= imbalance.mean()
            if not imbalance.isfinite().all():
                raise _Unreadable
            if rate * (imbalance.max() - imbalance.min()) < (0.01 if turn else 0.1 + 4 * noise):
                break
            rate /= 2 if imbalance @ last < 0 else 1
            logits, last = logits + rate * imbalance, imbalance
            gradients = self._gradients(examples, classes, logits)
        return logits

    def _gradients(self, examples: Tensor, classes: Tensor | None = None, logits: Tensor | float = 0.0) -> Tensor:
        """Give the loss's gradient for each row and class, where ``classes`` have ``logits`` and no other a chance."""
        made_up: list[Tensor] = []

        def replace(output: Tensor, width: int) -> Tensor:
            rows = torch.full((len(output), max(width, 2)), 0.0 if classes is None else _ABSENT, dtype=torch.float32)
            if classes is not None:
                if classes.max() >= rows.shape[1]:
                    raise _Unreadable
                rows[:, classes] = logits
            made_up.append(rows.requires_grad_())
            return shaped_like(rows.diff() if width == 1 else rows, output)

        gradients = []
        for batch in examples.split(self.batch_size):
            made_up.clear()
            with self.intercept(replace):
                loss = self.step(batch)
            if not made_up or loss is None or not loss.requires_grad:
                raise _Unreadable
            found = [own for own in torch.autograd.grad(loss.sum(), made_up, allow_unused=True) if own is not None]
            if not found:
                raise _Unreadable
            gradients.append(found[0])
        return torch.cat(gradients)


def balanced_batches(labels: Tensor, batch_size: int) -> Iterator[Tensor]:
    """Cover all classes with batches that hold equally many of each of theirs. All have the first class."""
    classes, counts = labels.unique(return_counts=True)
    by_class, starts = labels.argsort(stable=True), counts.cumsum(0) - counts
    most = min(len(classes), max(batch_size // 4, 2))
    size = next((size for size in range(most, 1, -1) if batch_size % size == 0), most)  # some models need whole batches
    turns = torch.arange(max(batch_size // size, 1))[:, None]
    shuffle = torch.randperm(len(turns) * size, generator=seeded_generator("trial"))
    for first in range(0, max(len(classes) - 1, 1), max(size - 1, 1)):
        others = 1 + (first + torch.arange(size - 1)) % max(len(classes) - 1, 1)
        chosen = F.pad(others, (1, 0))
        yield by_class[starts[chosen] + turns * counts[chosen] // len(turns)].flatten()[shuffle]


def _covering(targets: Targets, batch_size: int) -> Tensor:
    """Give whole batches of examples among which every label occurs."""
    firsts = torch.zeros(targets.num_labels, dtype=torch.long)
    for rows, labels in label_pairs(targets.labels):
        firsts.scatter_reduce_(0, labels, rows, "amax")
    others = batch_size + -len(firsts := firsts.unique()) % batch_size
    return torch.cat([firsts, torch.randint(len(targets), (others,), generator=seeded_generator("trial"))])


def _separates(gradients: Tensor, labels: Tensor) -> bool:
    """Tell whether each class pulls its own rows harder than any others."""
    return len(gradients) == len(labels) and all(
        gradients[labels == label, label].max() < gradients[labels != label, label].min() for label in labels.unique()
    )


def _noise(gradients: Tensor, labels: Tensor) -> float:
    """Give the relative error that unequal rows within the classes, as under sample weights, bring to a ratio."""
    if len(gradients) != len(labels):
        return 0.05  # a row may have been dropped
    pulls = [gradients[labels == label].abs().sum(1) for label in labels.unique()]
    return math.sqrt(
        2
        * sum(float(own.var(correction=0) / own.mean().clamp(min=1e-12) ** 2) / len(own) for own in pulls)
        / len(pulls)
    )
