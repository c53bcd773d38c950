"""Reads and shifts the output of a stranger's last layer, outside training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_imbalance.bridge.fields import Path, as_class_ids, fields_of
from lightning_imbalance.bridge.fit_loop import example_positions, gather_objects
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.logits import two_columns


@contextmanager
def _hooked(head: nn.Module, hook: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    # Code that was compiled without the hook would never call it.
    with torch.compiler.set_stance("force_eager"), head.register_forward_hook(lambda _, __, output: hook(output)):
        yield


@contextmanager
def offsets_added(head: nn.Module, offsets: Tensor) -> Iterator[None]:
    """Add an offset to each column of the head's output."""

    def add(output: Tensor) -> Tensor:
        nonlocal offsets
        offsets = offsets.to(output.device)
        return output + offsets.to(output.dtype).view(-1, *[1] * (output.ndim - 2))

    with _hooked(head, add):
        yield


class ValidationLogits:
    """Collects the logits and labels of the first validation loader.

    Args:
        trainer: The Trainer that is validating.
        label_field: Where a training batch keeps its labels.
    """

    def __init__(self, trainer: Trainer, label_field: Path) -> None:
        self._trainer = trainer
        self._label_field = tuple(label_field)
        self._outputs: list[Tensor] = []
        self._batches: list[tuple[Tensor, Tensor, Tensor]] = []
        self._seen = 0

    def listening_to(self, head: nn.Module) -> Any:
        """Give the context within which the head's outputs are noted."""
        return _hooked(head, lambda output: self._outputs.append(output.to(torch.float32, copy=True)))

    def add(self, batch: Any, loader_index: int) -> None:
        """Pair the head's first output since the last call with the batch's labels."""
        outputs, self._outputs = self._outputs, []
        if loader_index or not outputs:
            return
        logits, labels = (
            two_columns(outputs[0].reshape(len(outputs[0]), -1)),
            dict(fields_of(batch)).get(self._label_field),
        )
        if not isinstance(labels, Tensor) or len(labels) != len(logits):
            raise self._refusal(f"a validation batch has no label for each of its {len(logits)} rows of logits")
        positions = example_positions(self._trainer, self._trainer.val_dataloaders, self._seen, len(logits))
        self._seen += len(logits)
        self._batches.append((positions, logits[: len(positions)], labels[: len(positions)].clone()))

    def gathered(self) -> tuple[Tensor, Tensor]:
        """Give the logits and labels of all ranks, in the loader's order."""
        if not self._batches:
            raise self._refusal("validation_step never called the submodule that gave the logits in training")
        own = [torch.cat(parts).cpu() for parts in zip(*self._batches, strict=True)]
        positions, logits, labels = map(torch.cat, zip(*gather_objects(self._trainer, own), strict=True))
        labels, order = as_class_ids(labels.float()), positions.argsort()
        known = order[((labels >= 0) & (labels < logits.shape[1]))[order]]
        return logits[known], labels[known]

    def _refusal(self, cause: str) -> ConfigurationError:
        return ConfigurationError(
            f"Rebalance cannot tune its offsets: {cause}. Make validation batches like those of training, "
            "or pass `objective=None` to do without offsets."
        )
