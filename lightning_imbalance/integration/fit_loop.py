"""Everything that reads or steers the internals of Lightning's fit loop."""

import math
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice, repeat, takewhile
from typing import Any

import torch
from lightning.pytorch import Trainer


def training_loader_replaced(trainer: Trainer, replace: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Pass every training loader that Lightning asks for through ``replace``."""

    def replaced(original: Callable[[], Any]) -> Any:
        try:
            return replace(original())
        except Exception as error:
            return _FailsWhenUsed(error)

    trainer.fit_loop._combined_loader = None
    return wrapped(trainer.fit_loop._data_source, "dataloader", replaced)


def before_validation_batches(trainer: Trainer, act: Callable[[], None]) -> AbstractContextManager[None]:
    """Act in each validation of a fit, after all the hooks of its start. No callback's hook comes that late."""

    def hooks_and_then_act(hooks: Callable[[], None]) -> None:
        hooks()
        act()

    return wrapped(trainer.fit_loop.epoch_loop.val_loop, "on_run_start", hooks_and_then_act)


def checkpoints_made_by(trainer: Trainer, make: Callable[[Callable[[], Any]], Any]) -> AbstractContextManager[None]:
    """Have a say in every checkpoint. For a weights-only one, Lightning calls no callback."""
    return wrapped(trainer._checkpoint_connector, "dump_checkpoint", make)


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """Pass one object's calls of a method to ``wrapper``, as functions without arguments."""
    method, earlier = getattr(owner, name), vars(owner).get(name)
    vars(owner)[name] = lambda *args, **kwargs: wrapper(partial(method, *args, **kwargs))
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update({} if earlier is None else {name: earlier})


def validation_batches(trainer: Trainer) -> Generator[Any]:
    """Go through this rank's batches of the first validation loader, at a validation's start or outside one."""
    loop: Any = trainer.fit_loop.epoch_loop.val_loop
    if trainer.validating:
        try:  # Lightning has begun a pass, whose workers are loading already
            yield from (
                batch for batch, _, _ in takewhile(lambda item: not item[2], map(next, repeat(loop._data_fetcher)))
            )
        finally:
            iter(loop._data_fetcher)
    elif trainer.enable_validation:
        stage, trainer.validating = trainer.state.stage, True
        try:
            loop.setup_data()
            limit = loop._max_batches[0]
            yield from islice(loop._combined_loader.flattened[0], None if math.isinf(limit) else limit)
        finally:
            trainer.state.stage = stage


def validation_length(trainer: Trainer) -> float:
    """Count this rank's batches of the first validation loader. It is infinite if that is not known yet."""
    return next(iter(trainer.fit_loop.epoch_loop.val_loop._max_batches), math.inf)


class _FailsWhenUsed:
    """Lightning patches DataLoader while it asks for a loader, and an error raised then would leave it patched."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self._error, TypeError):  # Lightning would take it for a loader that cannot be iterated
            raise RuntimeError(f"Making the training loader failed: {self._error!r}") from self._error
        raise self._error


def forget_training_loader(trainer: Trainer, planned: Any, original: Any) -> None:
    """Make ``trainer.train_dataloader`` the user's own again."""
    combined = trainer.fit_loop._combined_loader
    if combined is not None:
        combined.flattened = [original if own is planned else own for own in combined.flattened]


def load_training_loader(trainer: Trainer) -> None:
    """Have Lightning ask for the training loader now, if it has not yet."""
    trainer.fit_loop.setup_data()


def reload_training_loader(trainer: Trainer) -> None:
    """Have Lightning count the batches of an epoch again."""
    trainer.fit_loop._combined_loader = None
    trainer.fit_loop.setup_data()


def batches_begun(trainer: Trainer) -> int:
    """Count the batches that Lightning has begun in this epoch, those before a resume included."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def epoch_is_complete(trainer: Trainer) -> bool:
    """Tell the true end of an epoch from one that ``max_steps``, ``max_time`` or a stop has forced."""
    return trainer.is_last_batch or batches_begun(trainer) >= trainer.num_training_batches


def epoch_limit(trainer: Trainer, loader_batches: int) -> int | None:
    """Count the epochs that ``max_epochs`` allows, or failing that ``max_steps``."""
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        return trainer.max_epochs
    return epochs_within_max_steps(trainer, loader_batches)


def epochs_within_max_steps(trainer: Trainer, loader_batches: int) -> int | None:
    """Count the epochs that begin before ``max_steps``, if it is set."""
    return None if trainer.max_steps < 0 else math.ceil(trainer.max_steps / steps_per_epoch(trainer, loader_batches))


def steps_per_epoch(trainer: Trainer, loader_batches: int) -> int:
    """Count an epoch's optimiser steps. Unlike ``num_training_batches``, this is known before the loader is set up."""
    limit = trainer.limit_train_batches
    batches = min(loader_batches, limit) if isinstance(limit, int) else int(loader_batches * limit)
    return max(math.ceil(batches / trainer.accumulate_grad_batches), 1)


def complete_saved_batch(checkpoint: dict[str, Any]) -> bool:
    """Mark as complete the batch at whose end a checkpoint was saved, and tell whether there was one.

    Left alone, Lightning resumes such a checkpoint at the next batch, and skips the validation and the epoch-end
    hooks that an unbroken run would have had in between.
    """
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    progress = loop.get("epoch_loop.batch_progress")
    if progress is None or progress["total"]["completed"] != progress["total"]["processed"] - 1:
        return False
    progress["total"]["completed"] += 1
    progress["current"]["completed"] += 1
    return True


def reopen_saved_epoch(checkpoint: dict[str, Any]) -> None:
    """Mark as unfinished an epoch that a limit or a stop cut short, so that a resumed run completes it."""
    epochs = checkpoint["loops"]["fit_loop"]["epoch_progress"]
    if epochs["total"]["processed"] > epochs["total"]["completed"]:
        epochs["total"]["processed"] -= 1
        epochs["current"]["processed"] -= 1


def run_validation_if_due(trainer: Trainer) -> None:
    """Follow :func:`complete_saved_batch`: Lightning repeats a validation that it believes was cut short."""
    epoch_loop = trainer.fit_loop.epoch_loop
    assert trainer.fit_loop._data_fetcher is not None
    if epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher):
        epoch_loop.val_loop.batch_progress.reset_on_run()
        epoch_loop.val_loop._restart_stage = "restarted_mid_evaluation"
    else:
        epoch_loop._batches_that_stepped += 1


def silence_mid_epoch_warning() -> None:
    """Lightning warns that the loader cannot resume in mid-epoch, which a planned loader can."""
    warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")


def scalar_metrics(trainer: Trainer) -> dict[str, float]:
    """Give the logged metrics that are single numbers."""
    values = {name: torch.as_tensor(value) for name, value in trainer.callback_metrics.items()}
    return {name: float(value) for name, value in values.items() if value.numel() == 1}


def to_device(trainer: Trainer, batch: Any) -> Any:
    """Take a batch through the same hooks as Lightning does before a step."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch)
    return trainer.strategy.batch_to_device(batch)


def gather_objects(trainer: Trainer, value: Any) -> list[Any]:
    """Collect one value from every rank, in rank order."""
    if trainer.world_size == 1:
        return [value]
    gathered = [None] * trainer.world_size
    torch.distributed.all_gather_object(gathered, value)
    return gathered


def example_positions(trainer: Trainer, loaders: Any, seen: int, size: int) -> torch.Tensor:
    """Number an evaluation batch's examples over all ranks, leaving out the repeats with which DDP pads a shard.

    ``seen`` is the number of examples in this rank's earlier batches.
    """
    loader = loaders[0] if isinstance(loaders, list | tuple) else loaders
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    positions = torch.arange(seen, seen + size) * trainer.world_size + trainer.global_rank
    if isinstance(sampler, torch.utils.data.DistributedSampler):
        return positions[positions < len(sampler.dataset)]  # type: ignore[arg-type]
    return positions
