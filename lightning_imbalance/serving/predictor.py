"""Labels new inputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import nn
from tqdm.auto import tqdm

import lightning_imbalance
from lightning_imbalance.core.modes import evaluating
from lightning_imbalance.data.base import SplitDataModule
from lightning_imbalance.data.label_sets import sets_of_table
from lightning_imbalance.data.words import spans_in_text
from lightning_imbalance.errors import ConfigurationError, some_of
from lightning_imbalance.modules.base import TaskModule, in_input_order
from lightning_imbalance.reports.predictions import class_table
from lightning_imbalance.serving.storage import DATA_CLASSES, read_checkpoint, restore_module


def load(path: str | Path, device: str | torch.device = "cpu", backbone: nn.Module | None = None) -> "Predictor":
    """Load an exported folder or a checkpoint, offline. Give ``backbone`` again if it was a module of your own."""
    arguments = {} if backbone is None else {"backbone": backbone}
    return Predictor(restore_module(read_checkpoint(path), **arguments).to(device))


class Predictor:
    """Runs one of this package's modules on raw inputs, prepared as they were in training.

    Args:
        model: The module, on its device.
        batch_size: The inputs run at once.
    """

    def __init__(self, model: TaskModule, batch_size: int = 64) -> None:
        self.model = model
        self.batch_size = batch_size

    def predict(self, inputs: Sequence[Any], prior: Mapping[str, float] | None = None) -> list[dict[str, Any]]:
        """Label texts, or images given as paths, PIL images or uint8 arrays.

        Args:
            inputs: A list of them. For a tagger, a text may also be a list of words.
            prior: The share of each class where the model is used, if it is not that of the training data.
                It changes the probabilities, and not the predictions.

        Returns:
            For a classifier, each input's ``prediction``, the ``confidence`` in it, and all ``probabilities``.
            A multi-label one has the list ``predictions`` in place of the first two. An empty text gets ``None``.
            For a tagger, each ``text`` and its ``spans``, with ``start``, ``end``, ``label`` and ``text``.
        """
        if isinstance(inputs, str | Path):
            raise ConfigurationError("`predict` takes a list of inputs. Put a single one in a list.")
        if not len(inputs):
            return []
        data = getattr(lightning_imbalance, DATA_CLASSES[self.model.task])(batch_size=-(-self.batch_size // 2))
        data.serve(self.model)
        data.inputs = data.input_rows(list(inputs))
        return self.records(data, prior)

    def records(self, data: SplitDataModule, prior: Mapping[str, float] | None = None) -> list[dict[str, Any]]:
        """Label a DataModule's ``inputs``, giving what :meth:`predict` does."""
        if self.model.task != "SequenceTagger" and (empty := _is_empty(data)).any():
            keys = ("predictions",) if self.model.multi_label else ("prediction", "confidence")
            with _without(data, empty):
                filled = iter(self.records(data, prior) if len(data.inputs) else ())
            return [dict.fromkeys((*keys, "probabilities")) if is_empty else next(filled) for is_empty in empty]
        outputs, names = self._run(data, prior), self.model.class_names
        if getattr(self.model, "multi_label", False):
            sets = zip(sets_of_table(outputs["classes"].numpy(), names), outputs["probabilities"].tolist(), strict=True)
            return [{"predictions": own, "probabilities": dict(zip(names, row, strict=True))} for own, row in sets]
        if "tags" not in outputs:
            pairs = zip(outputs["classes"].tolist(), outputs["probabilities"].tolist(), strict=True)
            return [
                {
                    "prediction": names[label],
                    "confidence": row[label],
                    "probabilities": dict(zip(names, row, strict=True)),
                }
                for label, row in pairs
            ]
        records = []
        for text, offsets, tags in zip(
            data.inputs["input"], data.inputs["offsets"], outputs["tags"].tolist(), strict=True
        ):
            spans = spans_in_text([names[tag] for tag in tags[: len(offsets)]], offsets)
            found = [
                {"start": start, "end": end, "label": label, "text": text[start:end]} for start, end, label in spans
            ]
            records.append({"text": text, "spans": found})
        return records

    def table(self, data: SplitDataModule, prior: Mapping[str, float] | None = None) -> pd.DataFrame:
        """Classify a DataModule's ``inputs``, giving a row for each."""
        empty, names = _is_empty(data), self.model.class_names
        classes = torch.zeros((0, len(names)) if self.model.multi_label else 0, dtype=torch.long)
        outputs = {"classes": classes, "probabilities": torch.zeros(0, len(names))}
        with _without(data, empty):
            outputs = self._run(data, prior) if len(data.inputs) else outputs
        table = class_table(outputs["classes"], outputs["probabilities"], names)
        return table.set_axis(np.flatnonzero(~empty)).reindex(range(len(empty)))

    def _run(self, data: SplitDataModule, prior: Mapping[str, float] | None) -> dict[str, torch.Tensor]:
        model, options = self.model, {} if prior is None else {"prior": self._shares(prior)}
        data.serve(model)
        batches = []
        with evaluating(model):
            for batch in tqdm(data.predict_dataloader(), "Predicting", leave=False, delay=5, disable=None):
                on_device = move_data_to_device(model.on_before_batch_transfer(batch, 0), model.device)
                batches.append(model.predict_step(on_device, **options))
        return in_input_order(batches, "index")

    def _shares(self, prior: Mapping[str, float]) -> list[float]:
        if self.model.task == "SequenceTagger":
            raise ConfigurationError("A tagger gives spans, not probabilities, so it takes no prior.")
        shares = {str(name): share for name, share in prior.items()}
        if shares.keys() != set(names := self.model.class_names):
            raise ConfigurationError(f"The prior must give a share for each class, {some_of(names, 20)}, and no other.")
        return [shares[name] for name in names]


def _is_empty(data: SplitDataModule) -> np.ndarray:
    return np.array([isinstance(own, str) and not own.strip() for own in data.inputs["input"]], dtype=bool)


@contextmanager
def _without(data: SplitDataModule, left_out: np.ndarray) -> Iterator[None]:
    everything, data.inputs = data.inputs, data.inputs[~left_out]
    try:
        yield
    finally:
        data.inputs = everything
