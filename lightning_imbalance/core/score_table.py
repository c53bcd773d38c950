"""What a model gave for the rows of a data set."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class ScoreTable(NamedTuple):
    """Logits and labels by row, on the CPU.

    Attributes:
        rows: The number of each row in its data set or loader.
        logits: ``(rows, classes)``. A binary model's single logit is given as two.
        labels: The class id of each row, or for multi-label data a boolean for each label.
        extra: Whatever else was kept for each row, such as its features.
    """

    rows: Tensor
    logits: Tensor
    labels: Tensor
    extra: Tensor

    @classmethod
    def of_batch(cls, rows: Tensor, logits: Tensor, labels: Tensor, extra: Tensor | None = None) -> "ScoreTable":
        """Keep a batch's first ``len(rows)`` rows. Any further ones are the repeats with which DDP pads a shard."""
        values = (
            logits.float(),
            labels.long() if labels.ndim == 1 else labels,
            (logits[:, :0] if extra is None else extra).float(),
        )
        return cls(rows, *(column[: len(rows)].to("cpu", copy=True) for column in values))

    @classmethod
    def joined(cls, tables: Sequence["ScoreTable"]) -> "ScoreTable":
        """Join the tables of all ranks, in the order of the rows. Rows without a class are left out."""
        whole = tables[0] if len(tables) == 1 else cls(*map(torch.cat, zip(*tables, strict=True)))
        order = whole.rows.argsort(stable=True)
        if whole.labels.ndim == 1:
            order = order[((whole.labels >= 0) & (whole.labels < whole.logits.shape[1]))[order]]
        return whole if torch.equal(order, torch.arange(len(whole.rows))) else cls(*(own[order] for own in whole))

    @classmethod
    def collected(cls, batches: Iterable["ScoreTable"], count: float) -> "ScoreTable | None":
        """Put about ``count`` batches end to end, without ever holding them twice."""
        columns: list[Tensor] = []
        size = 0
        for batch in batches:
            end = size + len(batch.rows)
            if not columns or end > len(columns[0]):
                room = max(2 * size, end, 0 if columns or math.isinf(count) else end * int(count))
                grown = [own.new_empty(room, *own.shape[1:]) for own in batch]
                for new, old in zip(grown, columns, strict=False):
                    new[:size] = old[:size]
                columns = grown
            for column, own in zip(columns, batch, strict=True):
                column[size:end] = own
            size = end
        return cls(*(column[:size] for column in columns)) if size else None
