"""Learns a user's module from trial steps before training: its labels, logits, loss and head."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import combinations, islice
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_imbalance.core.adapter import ModelAdapter, moves_one_for_one
from lightning_imbalance.core.fields import Path, field_at, find_label_field
from lightning_imbalance.core.hooks import ShiftsLogits
from lightning_imbalance.core.labels import label_candidates, read_targets
from lightning_imbalance.core.logits import Call, LogitsExtractor, find_logits, looks_like_probabilities, traced
from lightning_imbalance.core.loss_probe import AtLossFunction, LossProbe, at_layer, balanced_batches, scale_before_loss
from lightning_imbalance.core.plan import SamplingPlan
from lightning_imbalance.core.protocols import ScoresBatches
from lightning_imbalance.core.seeding import seed_globals
from lightning_imbalance.core.statistics import prior_aware_layers
from lightning_imbalance.core.targets import Targets
from lightning_imbalance.errors import ConfigurationError, DataError, some_of
from lightning_imbalance.functional.logits import two_columns
from lightning_imbalance.integration import fit_loop
from lightning_imbalance.integration.loader import PlannedLoader
from lightning_imbalance.integration.scoring import call_step, evaluation_step, score_batch, trial

_MOST_ROWS_A_FIELD = 256


class _BackwardReached(BaseException):
    """Ends a manually optimised step before it changes the weights."""


class _StopsAtBackward(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.backward:
            raise _BackwardReached(args[0])
        return function(*args, **(kwargs or {}))


class Inspection:
    """Fills in a :class:`ModelAdapter`. Every rank runs the same trials.

    Args:
        trainer: Whose fit is about to take its first step.
        loader: Its training loader.
        plan: That loader's plan, with the labels as convention finds them.
        logits: The user's way to the logits, if given.
        whole_batch: Puts any other loaders' batches around one of this loader's.

    Attributes:
        failure: What a trial step raised, if one did.
    """

    def __init__(
        self,
        trainer: Trainer,
        loader: PlannedLoader,
        plan: SamplingPlan,
        logits: str | LogitsExtractor | None,
        whole_batch: Callable[[Any], Any],
    ) -> None:
        self._whole_batch = whole_batch
        self.adapter = ModelAdapter(multi_label=plan.available.are_sets)
        self.failure: Exception | None = None
        self._trainer, self._module = trainer, trainer.lightning_module
        self._loader, self._targets, self._logits = loader, plan.available, logits
        self._batch_size = plan.sharding.batch_size
        self._first = next(balanced_batches(self._targets.classes, self._batch_size))[: self._batch_size]
        if isinstance(logits, str) and logits not in dict(self._module.named_modules()):
            children = some_of(name for name, _ in self._module.named_modules() if name)
            raise ConfigurationError(f"`logits={logits!r}` is not a submodule. The module has {children}.")

    def find_training_logits(self) -> None:
        """Find the submodule that gives the training step its logits, and where a batch keeps its labels."""
        adapter, name = self.adapter, self._logits if isinstance(self._logits, str) else None
        if self._targets.are_tags:
            adapter.batch_field = ("labels",)
            return
        batch = self._load(self._first)
        adapter.batch_field = find_label_field(batch, self._targets.select(self._first).as_served)
        size = len(self._first if adapter.batch_field is None else field_at(batch, adapter.batch_field))
        with traced(self._module) as trace:
            _, given = self._training_step(self._first)
        found = self._logits_in(trace, size, self._targets.width, name)
        if given is not None:
            picked = [source.pick(call.output) for source, call in found]
            found = [pair for pair, own in zip(found, picked, strict=True) if _equal(own, given)][:1]
        if len(found) > 1 and self._trainer.enable_validation:  # an auxiliary head is left out of validation
            validated = {call.name for call in self._traced_evaluation(self._evaluation_batch())[0].backwards()}
            found = [pair for pair in found if pair[0].name in validated] or found
        if len(found) == 1:
            [(adapter.training_logits, call)] = found
            adapter.width = found[0][0].width
            adapter.last_layer = call.last_layer(adapter.width)
            if adapter.last_layer is not None and given is None:
                layer = self._module.get_submodule(adapter.last_layer)
                adapter.scale = scale_before_loss(partial(self._training_step, self._first), layer, adapter.width)
        elif found:
            adapter.why_no_logits = (
                f"several outputs could be them, from {some_of(s.name or 'forward' for s, _ in found)}"
            )
        elif self.failure is not None:
            adapter.why_no_logits = f"a trial step failed with {self.failure!r}"

    def measure_loss(self, may_relabel: bool, at_last_layer: bool) -> bool:
        """Find the labels that the loss receives and its weight for each class. Tell whether that worked.

        ``at_last_layer`` also asks for proof that the loss takes that layer's output for logits.
        """
        fields = label_candidates(self._loader.dataset, self._targets.rows) if may_relabel else []
        for probe in islice(self._probes(), 1 if at_last_layer and self.adapter.last_layer is not None else None):
            if self._targets.are_sets:
                weights, fields = probe.positive_weights(self._targets), []
            else:
                weights = probe.class_weights(self._targets.labels) if len(self._targets.labels.unique()) > 1 else None
            has_rival = len(fields) > 1 and self._has_a_rival(fields)
            if fields and (weights is None or has_rival or (probe.mixes_rows and len(fields) > 1)):
                relabelled = self._relabel(probe, fields)
                weights = weights if relabelled is None and not has_rival else relabelled
            if weights is not None:
                self.adapter.loss_weights = weights
                return True
        return False

    def find_head(self) -> None:
        """Find where evaluation gets its logits, and the parameters that move them."""
        adapter, module, batch = self.adapter, self._module, self._evaluation_batch()

        def logits() -> Tensor:
            with trial(self._trainer):
                seed_globals(0, module.device)
                return score_batch(self._trainer, adapter, self._on_device(batch)).logits

        trace, output = self._traced_evaluation(batch)
        calls, trained = list(trace.backwards())[1:], adapter.training_logits
        if isinstance(module, ScoresBatches):
            adapter.width = adapter.width or output.logits.shape[-1]
        elif trained is None:
            return
        elif same := [call for call in calls if call.name == trained.name and trained.pick(call.output) is not None]:
            adapter.evaluation_logits, calls = trained, list(same[-1].backwards())
        elif (
            len(found := self._logits_in(trace, None, max(trained.width, 2))) == 1
            and found[0][0].width == trained.width
        ):
            adapter.evaluation_logits, calls = found[0][0], list(found[0][1].backwards())
        else:
            return
        layers = dict.fromkeys(call.module for call in calls)
        adapter.find_head(module, logits, layers)
        source = adapter.evaluation_logits
        if source and not adapter.biases and isinstance(last := calls[0].output, Tensor):
            # A module may end in a sigmoid or softmax only when it is evaluated.
            adapter.evaluation_logits = source._replace(activated=looks_like_probabilities(last, adapter.multi_label))
            adapter.find_head(module, logits, layers)

    def last_layer_moves_logits(self) -> bool:
        """Tell whether a shift of the last layer's output is the same shift of the logits that training gives."""
        source, name = self.adapter.training_logits, self.adapter.last_layer
        if source is None or name is None:
            return False

        def shifted(shift: Tensor | None) -> Any:
            hook, outputs = ShiftsLogits(), []
            hook.shift = shift
            with (
                self._module.get_submodule(name).register_forward_hook(hook),
                self._module.get_submodule(source.name).register_forward_hook(lambda *call: outputs.append(call[2])),
            ):
                self._training_step(self._first)
            return source.pick(outputs[0])

        return moves_one_for_one(shifted(None), source.width, shifted)

    def _logits_in(self, trace: Call, size: int | None, width: int, name: str | None = None) -> list[tuple[Any, Call]]:
        found = find_logits(trace, size, width, name)
        return [(source._replace(multi_label=self.adapter.multi_label), call) for source, call in found]

    def _traced_evaluation(self, batch: Any) -> tuple[Call, Any]:
        module = self._module
        step = module.score_batch if isinstance(module, ScoresBatches) else evaluation_step(self._trainer)
        with trial(self._trainer), traced(module) as trace, self._trainer.precision_plugin.val_step_context():
            return trace, step(self._on_device(batch))

    def _probes(self) -> Iterator[LossProbe]:
        places: list[Callable[..., Any]] = [partial(AtLossFunction, number) for number in range(3)]
        if self.adapter.last_layer is not None:
            places.insert(
                0,
                partial(
                    at_layer,
                    self._module.get_submodule(self.adapter.last_layer),
                    self.adapter.width,
                    self.adapter.scale,
                ),
            )
        return (LossProbe(lambda examples: self._training_step(examples)[0], at, self._batch_size) for at in places)

    def _has_a_rival(self, fields: list[Path]) -> bool:
        """Tell whether a second field has much the same values in the rows that were tried."""
        tried, labels = self._columns(fields, self._first).values(), self._targets.labels[self._first]
        return sum(float((values == labels).float().mean()) > 0.8 for values in tried) > 1

    def _relabel(self, probe: LossProbe, fields: list[Path]) -> Tensor | None:
        """Find the one field that is the loss's label, or failing that the one that determines it."""
        columns = self._columns(fields, torch.arange(len(self._targets)))
        chosen = [torch.cat([*balanced_batches(values, 8)])[:_MOST_ROWS_A_FIELD] for values in columns.values()]
        chosen += [(one != other).nonzero()[:8, 0] for one, other in combinations(columns.values(), 2)]
        if (found := probe.labels(examples := torch.cat(chosen))) is None:
            return None
        received, are_classes = found
        maps: dict[Path, Tensor | None] = {
            at: None for at, own in columns.items() if torch.equal(own[examples], received)
        }
        if not maps and are_classes:
            maps = {at: map_ for at, own in columns.items() if (map_ := _map_of(own, examples, received)) is not None}
        if not maps or not all(torch.equal(columns[one], columns[other]) for one, other in combinations(maps, 2)):
            return None
        field, label_map = next(iter(maps.items()))
        labels = columns[field] if label_map is None else label_map[columns[field]]
        if len(labels.unique()) < 2 or (weights := probe.class_weights(labels)) is None:
            return None
        sample = examples[: self._batch_size]
        self.adapter.item_field, self.adapter.label_map = field, label_map
        self.adapter.batch_field = find_label_field(self._load(sample), columns[field][sample], likeliest=field)
        return weights

    def _columns(self, fields: list[Path], examples: Tensor) -> dict[Path, Tensor]:
        columns = {}
        for field in fields:
            with suppress(DataError, LookupError):
                if not (own := read_targets(self._loader.dataset, self._targets.rows[examples], field=field)).are_sets:
                    columns[field] = own.labels
        return columns

    def _training_step(self, examples: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Give a trial step's loss, and the logits that it returns or the user's function takes from it."""
        for index in (1, 0):  # a step may skip some batches
            try:
                with trial(self._trainer, training=True):
                    loss, logits = self._run_step(self._on_device(self._whole_batch(self._load(examples))), index)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the user's code, or a made-up tensor that does not suit it
                self.failure = self.failure or error
                break
            if loss is not None:
                return loss, logits
        return None, None

    def _run_step(self, batch: Any, index: int) -> tuple[Tensor | None, Tensor | None]:
        def stop(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            raise _BackwardReached(loss)

        module = self._module
        vars(module)["manual_backward"] = stop
        for layer in prior_aware_layers(module):  # these allow for the draws by themselves
            layer.set_class_counts(self._targets.prior_counts(torch.ones(self.adapter.width or self._targets.width), 2))
        seed_globals(0, module.device)
        module.on_train_batch_start(batch, index)
        try:
            with (
                self._trainer.precision_plugin.train_step_context(),
                nullcontext() if module.automatic_optimization else _StopsAtBackward(),
            ):
                outputs = call_step(module.training_step, batch, index)
        except _BackwardReached as reached:
            return reached.args[0], None
        outputs = outputs if isinstance(outputs, Mapping) else {} if outputs is None else {"loss": outputs}
        return outputs.get("loss"), given_logits(self._logits, module, batch, outputs) if outputs else None

    def _load(self, examples: Tensor) -> Any:
        return self._loader.load_here(self._targets.rows[examples])

    def _on_device(self, batch: Any) -> Any:
        return fit_loop.to_device(self._trainer, copy.deepcopy(batch))  # a step may change its batch

    def _evaluation_batch(self) -> Any:
        with closing(fit_loop.validation_batches(self._trainer)) as batches:
            return next(batches, None) or self._load(self._first)


def given_logits(source: str | LogitsExtractor | None, module: Any, batch: Any, outputs: Any) -> Tensor | None:
    """Give the logits that the user's function takes from a step, or else any that the step returns."""
    logits: Tensor | None
    if callable(source):
        logits = source(module, batch, outputs)
    else:
        logits = outputs.get("logits") if source is None and isinstance(outputs, Mapping) else None
    return None if logits is None else two_columns(logits.detach())


def labels_of_the_loss(dataset: Any, targets: Targets, adapter: ModelAdapter) -> Targets:
    """Read the labels again, from where an inspection found them."""
    targets = read_targets(dataset, targets.rows, field=adapter.item_field)
    return (
        targets if adapter.label_map is None else replace(targets, labels=adapter.label_map[targets.labels], names=[])
    )


def _map_of(values: Tensor, examples: Tensor, received: Tensor) -> Tensor | None:
    """Give the class for each value of a field, if every value was tried and always gave the same."""
    label_map = torch.full((int(values.max()) + 1,), -1).index_put_((values[examples],), received)
    is_proved = 2 * len(values[examples].unique()) <= len(examples.unique())  # or any id would pass
    return (
        label_map
        if is_proved and label_map[values].min() >= 0 and label_map[values[examples]].equal(received)
        else None
    )


def _equal(first: Tensor | None, second: Tensor) -> bool:
    return first is not None and first.shape == second.shape and torch.equal(first.float(), second.float())
