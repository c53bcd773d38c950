"""Runs a module's steps in the middle of a fit, where ``trainer.predict`` cannot be used."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from lightning_utilities import apply_to_collection
from torch import Tensor
from tqdm.auto import tqdm

from lightning_imbalance.core.adapter import ModelAdapter
from lightning_imbalance.core.fields import field_at
from lightning_imbalance.core.modes import without_side_effects
from lightning_imbalance.core.protocols import BatchScores
from lightning_imbalance.integration.fit_loop import to_device


@contextmanager
def trial(trainer: Trainer, training: bool = False) -> Iterator[None]:
    """Let steps run uncompiled, and without a trace in the module, its logs or the random generators."""
    module = trainer.lightning_module
    with (
        without_side_effects(module),
        isolate_rng(include_cuda=module.device.type == "cuda"),
        torch.compiler.set_stance("force_eager"),
        torch.set_grad_enabled(training),
    ):
        vars(module)["log"] = lambda *args, **kwargs: None
        if not training:
            module.eval()
        yield


def call_step(step: Callable[..., Any], batch: Any, index: int = 1) -> Any:
    """Call a step with the arguments that it takes. Batch 0 is the one that people log pictures for."""
    takes = partial(is_param_in_hook_signature, step)
    arguments = [batch, *[index] * takes("batch_idx", min_args=2)]
    return step(*arguments, *[0] * (len(arguments) == 2 and takes("dataloader_idx", explicit=True)))


def evaluation_step(trainer: Trainer) -> Callable[[Any], Any]:
    """Give validation_step if there is one, since it has no mixup and no margin."""
    module = trainer.lightning_module
    return partial(call_step, module.validation_step if trainer.enable_validation else module.training_step)


def score_batch(trainer: Trainer, adapter: ModelAdapter, batch: Any) -> BatchScores:
    """Get the module's logits and embedding for a batch that is on its device."""
    with trainer.precision_plugin.val_step_context():
        return adapter.score(trainer.lightning_module, evaluation_step(trainer), batch)


def score_batches(
    trainer: Trainer, adapter: ModelAdapter, batches: Iterable[Any], total: int | None, per_word: bool = False
) -> Iterator[tuple[BatchScores, Tensor | None]]:
    """Score each batch with its labels blanked, within a :func:`trial`. The labels that it held come second."""
    for batch in batches_on_device(trainer, batches, total):
        if (labels := adapter.labels_in(batch, per_word)) is not None and adapter.label_map is None:
            batch = _blanked(batch, field_at(batch, adapter.batch_field or ()))
        yield score_batch(trainer, adapter, batch), labels


def batches_on_device(trainer: Trainer, loader: Iterable[Any], total: int | None) -> Iterator[Any]:
    """Go through a loader, with a progress bar if the Trainer shows one and it takes a while."""
    quiet = trainer.progress_bar_callback is None or not trainer.is_global_zero
    for batch in tqdm(iter(loader), "Scoring", total, leave=False, disable=quiet, delay=2):
        yield to_device(trainer, batch)


def _blanked(batch: Any, labels: Tensor) -> Any:
    return apply_to_collection(batch, Tensor, lambda tensor: torch.zeros_like(tensor) if tensor is labels else tensor)
