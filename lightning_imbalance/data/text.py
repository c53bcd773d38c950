"""Texts with their classes."""

from functools import cached_property, partial
from pathlib import Path
from typing import Any, override

import numpy as np
import pandas as pd
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.utils.data import Dataset

from lightning_imbalance.data.base import SplitDataModule
from lightning_imbalance.data.classes import (
    SimilarLabels,
    named,
    ordered_names,
    thresholded,
    tidy_labels,
)
from lightning_imbalance.data.columns import Columns, names_in
from lightning_imbalance.data.datasets import TokenisedTexts
from lightning_imbalance.data.files import format_of
from lightning_imbalance.data.label_sets import renamed
from lightning_imbalance.data.limits import MAX_LINE
from lightning_imbalance.data.readers.hub import hub_splits, hub_table
from lightning_imbalance.data.readers.pan import is_pan_problem, read_pan_problem
from lightning_imbalance.data.tokens import check_vocabulary, encode, tokenizer_for


class TextDataModule(SplitDataModule):
    """Texts and labels from CSV, TSV, JSON Lines, Parquet or xlsx files, or from a Hugging Face data set.

    Batches are dicts of ``input_ids``, ``attention_mask`` and ``labels``. Identical texts stay in one split.

    Args:
        path: See :class:`SplitDataModule`, which also has the arguments for splits and batches.
        text_column: By default, found by its name or content. Without a header, columns are "0", "1" and so on.
            Several are joined.
        label_column: Likewise.
        group_column: Rows that share a value here, such as a customer's id, stay in one split.
        header: Whether the table has a header, if that cannot be told.
        similar_labels: What to do with labels such as "Spam" and "spam", or "01" and "1".
        label_threshold: Makes two classes from ratings: below this, and this or more.
        dataset: The name or folder of a Hugging Face data set. It is used when there is no ``path``.
        dataset_splits: Maps ``train``, ``val`` and ``test`` to that data set's own splits.
        tokenizer: The name of a tokenizer. By default, the module's ``tokenizer`` is used.
        max_unknown: The share of training tokens that may be unknown to the tokenizer.
        id_column: That of each row's id, if it is not called ``id``.
        sheet: The sheet of an xlsx file, if several could be meant.
        dataset_config: The Hugging Face data set's configuration.
        label_separator: What joins several labels in a cell, such as "|". Lists in JSON or Parquet need none. "none"
            says that each cell is one class, however it looks.
        label_columns: For multi-label data with a column of zeros and ones for each label, their names.
        label_names: The name of each label that the file gives as a number, counted from 0.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        text_column: list[str] | str | None = None,
        label_column: str | None = None,
        group_column: str | None = None,
        header: bool | None = None,
        similar_labels: SimilarLabels = "refuse",
        label_threshold: float | None = None,
        dataset: str | None = None,
        dataset_splits: dict[str, str] | None = None,
        tokenizer: str | None = None,
        max_unknown: float = 0.2,
        label_separator: str | None = None,
        label_columns: list[str] | str | None = None,
        label_names: list[str] | None = None,
        id_column: str | None = None,
        sheet: str | None = None,
        dataset_config: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(path, **kwargs)
        self.columns = Columns(
            "text", text_column, label_column, group_column, label_separator, names_in(label_columns), id_column, sheet
        )
        self.label_names = label_names
        self.header = header
        self.similar_labels = similar_labels
        self.label_threshold = label_threshold
        self.hub_name = dataset
        self.hub_splits, self.hub_config = dataset_splits, dataset_config
        self.tokenizer_name = tokenizer
        self.max_unknown = max_unknown

    @cached_property
    def class_names(self) -> list[str]:  # type: ignore[override]
        """The names of the classes, in the order of their ids. Asking reads the data."""
        return self.as_class_names(ordered_names(self.labels_in(self.rows)))

    @override
    def read_rows(self) -> pd.DataFrame:
        rows = self._read_source()
        if self.label_threshold is None:
            rows = renamed(rows, partial(tidy_labels, similar=self.similar_labels))
        else:
            rows["label"] = thresholded(rows["label"], self.label_threshold)
        if not self.only_evaluates:
            self.columns.check_labels(rows)
        if self.label_names is not None:
            rows = renamed(rows, partial(named, names=self.label_names))
        rows["content"] = comparable_text(rows["input"])
        self.say_conflicts(rows)
        return rows

    @override
    def read_inputs(self) -> pd.DataFrame:
        return read_texts(self.source(), self.columns, self.encoding, self.header)

    @override
    def make_dataset(self, rows: pd.DataFrame, split: str) -> Dataset:
        tokenizer = tokenizer_for(self.tokenizer_name, self.module)
        texts = rows["input"].tolist()
        ids, lengths = encode(tokenizer, texts, min(tokenizer.model_max_length, MAX_LINE))
        check_vocabulary(tokenizer, ids, "".join(texts[:200]), self.max_unknown, split)
        _report_cut_texts(tokenizer, texts, lengths, split)
        labels = None if split == "predict" else self.label_ids(rows)
        # Evaluation goes by length, so that a batch needs little padding.
        order = torch.arange(len(texts)) if split == "train" else lengths.argsort(descending=True, stable=True)
        classes = [] if labels is None else self.served_class_names
        return TokenisedTexts(ids, lengths, labels, order, classes, tokenizer.pad_token_id or 0)

    def _read_source(self) -> pd.DataFrame:
        read = partial(self.read_labelled_table, header=self.header)
        if self.only_evaluates:
            return self.read_parts({}, read)
        if self.path is None and (name := self.hub_name) is not None:
            parts = hub_splits(name, self.hub_config, self.hub_splits, "text")
            tables = {split: hub_table(part, f"{name}[{split}]") for split, part in parts}
            return self.read_parts(
                {s: partial(self.columns.labelled_rows, own, True) for s, own in tables.items()}, read
            )
        if is_pan_problem(source := self.source()):
            return self.read_parts({"train": partial(read_pan_problem, source, self.encoding)}, read)
        return self.read_splits(read)


def read_texts(path: Path, columns: Columns, encoding: str, header: bool | None) -> pd.DataFrame:
    """Read the ``id`` and ``input`` of unlabelled texts from a table, or from a file with one on each line."""
    delimiters = "\t;,|" if format_of(path) == ".csv" else "\t"  # elsewhere a comma is part of the text
    return columns.unlabelled_rows(columns.read(path, encoding, header, delimiters))


def comparable_text(texts: pd.Series) -> pd.Series:
    """Reduce texts to what counts when looking for duplicates: neither case nor spacing does."""
    texts = texts.astype("str")
    plain = texts.str.lower()
    unusual = texts.str.contains(r"[^ -~]|  |^ | $")
    plain[unusual] = [" ".join(text.casefold().split()) for text in texts[unusual].tolist()]
    return plain


def _report_cut_texts(tokenizer: Any, texts: list[str], lengths: Tensor, split: str) -> None:
    limit = tokenizer.model_max_length
    if full := [texts[index] for index in np.flatnonzero(lengths.numpy() >= limit)]:
        _, longer = encode(tokenizer, full, limit + 1)
        if cut := int((longer > limit).sum()):
            rank_zero_info(f"Cut {cut:,} of {len(texts):,} {split} texts at {limit} tokens (--model.max_length).")
