"""One view of any classifier: its labels, logits, features, head and loss."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from lightning_imbalance.core.decision import DecisionRule
from lightning_imbalance.core.fields import Path, field_at, label_column
from lightning_imbalance.core.label_set_rule import LabelSetRule
from lightning_imbalance.core.logits import LogitsSource
from lightning_imbalance.core.protocols import BatchScores, ScoresBatches
from lightning_imbalance.core.statistics import padded_counts, prior_aware_layers
from lightning_imbalance.errors import ConfigurationError


@dataclass
class ModelAdapter:
    """What is known for certain about a module, by the names of its parts. Our modules give theirs.

    Attributes:
        width: The columns of the logits, or 0 if they were not found.
        item_field: Where a data set's item keeps the label that the loss receives, if not where convention says.
        batch_field: Where a batch keeps it, if it does.
        label_map: The class that the loss receives for each value there, if that is not the value itself.
        loss_weights: The factor by which the loss multiplies each class's share, if those were measured.
        training_logits: Where the training step gets its logits.
        evaluation_logits: Where evaluation does, which may be in a moving average of the model.
        why_no_logits: What kept the training step's from being found.
        last_layer: The submodule whose output moves the training step's logits.
        scale: The factor, such as a temperature, by which the step multiplies them before the loss.
        rule: The submodule that is the module's own :class:`DecisionRule`, if it has one.
        biases: Otherwise the parameters that move the evaluated logits one for one: a bias, and its copies.
        heads: The ``nn.Linear`` that gives the evaluated logits, and then its copies.
        multi_label: Whether each column is a label of its own. ``loss_weights`` are then those of the positives.
    """

    width: int = 0
    item_field: Path | None = None
    batch_field: Path | None = None
    label_map: Tensor | None = None
    loss_weights: Tensor | None = None
    training_logits: LogitsSource | None = None
    evaluation_logits: LogitsSource | None = None
    why_no_logits: str = "no submodule returned them"
    last_layer: str | None = None
    scale: float = 1.0
    rule: str | None = None
    biases: list[str] = field(default_factory=list)
    heads: list[str] = field(default_factory=list)
    multi_label: bool = False

    def __post_init__(self) -> None:
        self.training_logits, self.evaluation_logits = (
            source and LogitsSource(*source) for source in (self.training_logits, self.evaluation_logits)
        )

    def state_dict(self) -> dict[str, Any]:
        """Give the arguments that make it again, in plain values."""
        return {name: tuple(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}

    def labels_in(self, batch: Any, per_word: bool = False) -> Tensor | None:
        """Copy a batch's labels. A worker's tensor would hold a file open for as long as we kept it."""
        if self.batch_field is None:
            return None
        labels = field_at(batch, self.batch_field)
        if self.multi_label:
            return labels.flatten(1) > 0.5
        labels = (labels if per_word else label_column(labels)).to(torch.long, copy=True)
        if self.label_map is None:
            return labels
        known = (labels >= 0) & (labels < len(self.label_map))
        return self.label_map.to(labels.device, non_blocking=True)[labels * known].where(known, -1)

    def find_labels(self, batch: Any) -> None:
        """Take the labels from where convention has them in batches like this one."""
        self.batch_field = ("labels",) if isinstance(batch, Mapping) else (1,)

    @property
    def weight_ratio(self) -> float:
        """How many times as much the loss weights one class as another. 1 if it has no class weights."""
        return 1.0 if self.loss_weights is None else float(self.loss_weights.max() / self.loss_weights.min())

    def decision_rule(self, module: nn.Module) -> DecisionRule:
        """Give the module's own rule, or a new one whose offset is to be folded into :attr:`biases`."""
        if self.rule is not None:
            return module.get_submodule(self.rule)  # type: ignore[return-value]
        return (LabelSetRule if self.multi_label else DecisionRule)(max(self.width, 2))

    def learnt_prior(self, module: nn.Module, drawn: Tensor) -> Tensor:
        """Give the class shares, up to a factor, that these draws and the loss teach the module."""
        shares = padded_counts(drawn, max(self.width, 2))
        if self.loss_weights is not None:
            weighted = shares[1] if self.multi_label else shares
            weighted *= padded_counts(self.loss_weights, len(weighted))
        for layer in prior_aware_layers(module):
            shares = layer.learnt_prior(shares)
        return shares

    def score(self, module: nn.Module, step: Callable[[Any], Any], batch: Any) -> BatchScores:
        """Get a batch's logits and embedding. A step of the user's is abandoned at the logits."""
        if isinstance(module, ScoresBatches):
            return replace(module.score_batch(batch), multi_label=self.multi_label)
        source, scores = self.evaluation_logits, BatchScores(torch.empty(0), multi_label=self.multi_label)

        def keep_input(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            scores.embedding = args[0].flatten(1) if args and args[0].ndim > 1 else None

        def stop(_: nn.Module, __: Any, output: Any) -> None:
            if source is not None and (logits := source.pick(output)) is not None:
                scores.logits = logits
                raise _LogitsReached

        with ExitStack() as hooks:
            for layer in module.modules():
                if isinstance(layer, nn.Linear):
                    hooks.enter_context(layer.register_forward_pre_hook(keep_input))
            hooks.enter_context(module.get_submodule(source.name if source else "").register_forward_hook(stop))
            try:
                step(batch)
            except _LogitsReached:
                return scores
        raise ConfigurationError(
            "Scoring examples outside training needs the one submodule that returns the logits in validation_step, and "
            "none was found. Name it with `logits=`, or give the module a method `score_batch(batch) -> BatchScores`."
        )

    def find_head(self, module: nn.Module, logits: Callable[[], Tensor], layers: Iterable[nn.Module]) -> None:
        """Look among ``layers`` for a bias and a head, by changing their weights and watching the ``logits``."""
        names, before = {layer: name for name, layer in module.named_modules()}, logits()
        for layer in layers:
            for own, bias in layer.named_parameters(recurse=False):
                if bias.shape == (self.width,) and moves_one_for_one(before, self.width, _with_added(bias, logits)):
                    copies = [name for other, name in names.items() if other is not layer and _is_copy(other, layer)]
                    self.biases = [f"{name}.{own}".lstrip(".") for name in (names[layer], *copies)]
                    if type(layer) is nn.Linear:
                        blind = _with_added(layer.weight, logits)(-layer.weight)  # then no other branch may show
                        self.heads = [names[layer], *copies] if (blind == blind[0]).all() else []
                    return


@runtime_checkable
class GivesAdapter(Protocol):
    """A module that need not be inspected."""

    def model_adapter(self) -> ModelAdapter: ...


def moves_one_for_one(before: Tensor, width: int, shifted: Callable[[Tensor], Tensor]) -> bool:
    """Tell whether adding a vector somewhere, as ``shifted`` does, adds just that to every row of the logits."""
    for sign in (2, -2):
        shift = sign * (1.5 - torch.arange(width) % 4)
        moved = (shifted(shift).float() - before.float()).cpu()
        error = moved.diff() - shift if width == 1 else (moved - shift).diff()
        rounding = 0.1 + 0.02 * before.float().abs().amax(1, keepdim=True).cpu()  # half precision has three digits
        readable = error.isfinite().all(1) & (rounding[:, 0] < 0.5)
        if not readable.any() or (error.abs() > rounding)[readable].any():
            return False
    return True


class _LogitsReached(BaseException):  # not an Exception, which the user's step might catch
    pass


def _with_added(parameter: Tensor, logits: Callable[[], Tensor]) -> Callable[[Tensor], Tensor]:
    def shifted(change: Tensor) -> Tensor:
        original = parameter.detach().clone()
        try:
            parameter.data += change.to(parameter)
            return logits()
        finally:
            parameter.data.copy_(original)

    return shifted


def _is_copy(other: nn.Module, layer: nn.Module) -> bool:
    """Before the first step, a moving average still equals the layer that it follows."""
    theirs, ours = (dict(own.named_parameters(recurse=False)) for own in (other, layer))
    return (
        type(other) is type(layer)
        and theirs.keys() == ours.keys()
        and all(
            theirs[name] is not ours[name] and torch.equal(theirs[name].to(ours[name]), ours[name]) for name in ours
        )
    )
