"""Runs a module over examples in the middle of a fit, where ``trainer.predict`` cannot be used."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from lightning_imbalance.bridge.fields import field_at
from lightning_imbalance.bridge.fit_loop import to_device
from lightning_imbalance.bridge.loader import with_batches
from lightning_imbalance.bridge.logits import Origin
from lightning_imbalance.bridge.sightings import copy_labels, find_label_field
from lightning_imbalance.bridge.training_set import TrainingSet
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.protocols import BatchScores, ScoresBatches


def score_examples(
    trainer: Trainer, loader: DataLoader, batches: list[TrainingSet], seeds: list[int], origin: Origin | None
) -> Iterator[tuple[BatchScores, Tensor | None]]:
    """Load batches from the training loader's data set, and score each with its labels blanked.

    Call this within :func:`evaluating`. The labels that the batch held come second, for checking only.
    """
    scoring = with_batches(loader, lambda: zip((batch.rows.tolist() for batch in batches), seeds, strict=True))
    vars(scoring)["persistent_workers"] = False
    if isinstance(trainer.val_dataloaders, DataLoader):
        scoring.collate_fn = trainer.val_dataloaders.collate_fn  # the training one may mix examples
    path = None
    for index, batch in enumerate(batches_on_device(trainer, scoring, len(batches))):
        if index == 0:
            path = find_label_field(batch, batches[0], optional=True)
        labels = copy_labels(batch, path, per_word=batches[0].lengths is not None)
        with trainer.precision_plugin.val_step_context():
            scores = score_batch(trainer, batch if path is None else _blanked(batch, field_at(batch, path)), origin)
        yield scores, labels


def batches_on_device(trainer: Trainer, loader: Iterable[Any], total: int) -> Iterator[Any]:
    """Go through a loader, with a progress bar if the Trainer shows one."""
    quiet = trainer.progress_bar_callback is None or not trainer.is_global_zero
    for batch in tqdm(iter(loader), "Scoring", total, leave=False, disable=quiet):
        yield to_device(trainer, batch)


def _blanked(batch: Any, labels: Tensor) -> Any:
    return apply_to_collection(batch, Tensor, lambda tensor: torch.zeros_like(tensor) if tensor is labels else tensor)


def score_batch(trainer: Trainer, batch: Any, origin: Origin | None) -> BatchScores:
    """Get the module's logits and embedding for a batch that is on its device."""
    module = trainer.lightning_module
    if isinstance(module, ScoresBatches):
        return module.score_batch(batch)
    if origin is None:
        raise ConfigurationError(
            "Scoring examples outside training needs the submodule that returns the logits, and none was found. "
            "Give the module a method `score_batch(batch) -> BatchScores`."
        )
    return _run_until_logits(module, batch, origin, has_validation_step=trainer.enable_validation)


class _LogitsReached(BaseException):  # not an Exception, which the user's step might catch
    pass


def _run_until_logits(module: LightningModule, batch: Any, origin: Origin, has_validation_step: bool) -> BatchScores:
    """Start the module's own step, and abandon it at the logits: before it logs or updates a metric."""
    depth = 0
    embedding: Tensor | None = None
    logits: Tensor | None = None

    def enter(*_: Any) -> None:
        nonlocal depth
        depth += 1

    def leave(_: nn.Module, __: Any, output: Any) -> None:
        nonlocal depth, logits
        depth -= 1
        if depth == 0:
            logits = origin.pick(output)
            raise _LogitsReached

    def keep_input(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        nonlocal embedding
        embedding = args[0].flatten(1) if args else None

    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for submodule in module.modules():
            if isinstance(submodule, nn.Linear):
                hooks.enter_context(submodule.register_forward_pre_hook(keep_input))
        for submodule in map(module.get_submodule, origin.names):
            hooks.enter_context(submodule.register_forward_pre_hook(enter))
            hooks.enter_context(submodule.register_forward_hook(leave))
        # validation_step has no mixup and no margin.
        step: Any = module.validation_step if has_validation_step else module.training_step
        try:
            step(*(batch, 0)[: len(inspect.signature(step).parameters)])
        except _LogitsReached:
            assert logits is not None
            return BatchScores(logits, embedding)
    raise ConfigurationError(
        f"{step.__name__} does not call {origin.names[0] or 'forward'!r}, which gave the logits in training. "
        "Give the module a method `score_batch(batch) -> BatchScores`."
    )
