"""Sentences with one tag a word."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, override

import numpy as np
import pandas as pd
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import Dataset

from lightning_imbalance.core.protocols import UNLABELLED
from lightning_imbalance.data.base import SplitDataModule
from lightning_imbalance.data.classes import SimilarLabels, class_ids, tidy_labels
from lightning_imbalance.data.columns import Columns
from lightning_imbalance.data.files import format_of, json_records, read_text
from lightning_imbalance.data.limits import MAX_SENTENCE
from lightning_imbalance.data.readers.any_table import read_table
from lightning_imbalance.data.readers.conll import Sentence, read_conll
from lightning_imbalance.data.readers.json_table import JSON_SUFFIXES
from lightning_imbalance.data.readers.tagged_json import read_tagged_records
from lightning_imbalance.data.readers.word_rows import TAG_NAMES, WORD_NAMES, read_word_rows
from lightning_imbalance.data.sentences import Sentences
from lightning_imbalance.data.tables import name_key
from lightning_imbalance.data.text import comparable_text, read_texts
from lightning_imbalance.data.tokens import check_vocabulary, tokenizer_for
from lightning_imbalance.data.words import WordRule, as_bio, text_and_offsets
from lightning_imbalance.errors import ConfigurationError, DataError


class TaggingDataModule(SplitDataModule):
    """Tagged sentences from CoNLL columns, JSON Lines or a table. IOB1, BIOES, BMES and BILOU are read as BIO.

    Splits are stratified by each sentence's rarest span type, and identical sentences stay in one split.

    Args:
        path: See :class:`SplitDataModule`, which also has the arguments for splits and batches. For ``predict`` it is
            raw text: a text a line, or a table.
        tag_column: The column of tags, counted from 0; or their name or key. By default, the only one that fits.
        tag_names: The names of tags that JSON Lines gives as numbers.
        similar_labels: What to do with span types such as "PER" and "per".
        text_column: The column of raw text, for ``predict``.
        tokenizer: The name of a tokenizer. By default, the module's ``tokenizer`` is used.
        max_unknown: The share of training tokens that may be unknown to the tokenizer.
        id_column: That of each raw text's id, if it is not called ``id``.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        tag_column: int | str | None = None,
        tag_names: list[str] | None = None,
        similar_labels: SimilarLabels = "refuse",
        text_column: str | None = None,
        tokenizer: str | None = None,
        max_unknown: float = 0.2,
        id_column: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(path, **kwargs)
        self.tag_column = tag_column
        self.tag_names = tag_names
        self.similar_labels = similar_labels
        self.columns = Columns("text", text_column, id=id_column)
        self.tokenizer_name = tokenizer
        self.max_unknown = max_unknown

    @cached_property
    def class_names(self) -> list[str]:  # type: ignore[override]
        """The BIO tags, in the order of their ids. Asking reads the data."""
        return bio_tags(self.labels_in(self.rows))

    @cached_property
    def word_rule(self) -> WordRule:
        """How raw text must be split to look like this data."""
        words = list(chain.from_iterable(self.rows["words"]))
        return "characters" if sum(len(word) == 1 for word in words) >= 0.99 * len(words) else "words"

    @override
    def labels_in(self, rows: pd.DataFrame) -> set[str]:
        return set().union(*rows["types"])

    @override
    def count_labels(self, rows: pd.DataFrame) -> dict[str, int]:
        """Count the spans of each type."""
        return dict(Counter(_types_of_spans(rows)))

    @override
    def read_rows(self) -> pd.DataFrame:
        read = self._read_file
        rows = self.read_parts({}, read) if self.only_evaluates else self.read_splits(read)
        spans = pd.Series(_types_of_spans(rows), dtype="string")
        if spans.empty:
            raise DataError(f"{self.path} has no spans: every tag is O.")
        tidy = tidy_labels(spans, self.similar_labels)
        renamed = {
            f"{p}-{old}": f"{p}-{new}" for old, new in {*zip(spans, tidy, strict=True)} if old != new for p in "BI"
        }
        if renamed:
            rows["tags"] = [[renamed.get(tag, tag) for tag in tags] for tags in rows["tags"]]
        return describe_sentences(rows)

    @override
    def read_inputs(self) -> pd.DataFrame:
        texts = read_texts(self.source(), self.columns, self.encoding, header=None)
        return self.input_rows(texts["input"].tolist()).join(texts.drop(columns="input").reset_index(drop=True))

    @override
    def input_rows(self, inputs: list[Any]) -> pd.DataFrame:
        rule: WordRule = getattr(self.module, "word_rule", "words")
        texts, offsets = zip(*(text_and_offsets(item, rule) for item in inputs), strict=True)
        words = [[text[start:end] for start, end in places] for text, places in zip(texts, offsets, strict=True)]
        return pd.DataFrame({"input": texts, "offsets": offsets, "words": words})

    @override
    def label_ids(self, rows: pd.DataFrame) -> torch.Tensor:
        tags = pd.Series(list(chain.from_iterable(rows["tags"])), dtype="string")
        return torch.tensor(np.where(tags.isna(), UNLABELLED, class_ids(tags.fillna("O"), self.served_class_names)))

    @override
    def make_dataset(self, rows: pd.DataFrame, split: str) -> Dataset:
        # Evaluation goes by length, so that a batch needs little padding.
        order = (
            np.arange(len(rows)) if split == "train" else np.argsort(-rows["words"].map(len).to_numpy(), kind="stable")
        )
        rows = rows.iloc[order]
        tags, names = None if split == "predict" else self.label_ids(rows), self.served_class_names
        tokenizer = tokenizer_for(self.tokenizer_name, self.module)
        dataset = Sentences(rows["words"].tolist(), tags, names, tokenizer, order)
        sample = "".join(chain.from_iterable(rows["words"][:200]))
        check_vocabulary(tokenizer, dataset.pieces, sample, self.max_unknown, split)
        return dataset

    def _read_file(self, path: Path) -> pd.DataFrame:
        rows = [(words, as_bio(tags), f"{path.name}:{line}") for line, words, tags in self._sentences(path)]
        if not rows:
            raise DataError(f"{path} holds no sentences.")
        words, _, where = max(rows, key=lambda row: len(row[0]))
        if len(words) > MAX_SENTENCE:
            raise DataError(
                f"{where}: a sentence of {len(words):,} words, where the limit is {MAX_SENTENCE:,}. "
                "Are the breaks between sentences missing?"
            )
        return pd.DataFrame(rows, columns=["words", "tags", "id"]).assign(split="", group="")

    def _sentences(self, path: Path) -> Iterator[Sentence]:
        column, suffix = self.tag_column, format_of(path)
        name = column if isinstance(column, str) and not column.removeprefix("-").isdigit() else None
        if suffix in JSON_SUFFIXES:
            rank_zero_info(f"{path}: reads a sentence from each record.")
            return read_tagged_records(json_records(path, self.encoding), path, name, self.tag_names)
        text = "" if suffix in (".parquet", ".xlsx") else read_text(path, self.encoding)
        titles = {name_key(cell) for cell in re.split(r'[\t,;"]', text[:1000].partition("\n")[0])}
        if not text or (titles & {*WORD_NAMES} and titles & {*TAG_NAMES, name_key(name or "tag")}):
            table = read_table(path, [*WORD_NAMES, *TAG_NAMES], self.encoding)
            if not table.cells.iloc[0].map(pd.api.types.is_list_like).any():
                return read_word_rows(table, name, self.tag_names)
            records = enumerate(json.loads(table.cells.to_json(orient="records")), 1)
            return read_tagged_records(records, path, name, self.tag_names)
        if name is not None:
            raise ConfigurationError(f"For {path.name}, `tag_column` is a number counted from 0, not {column!r}.")
        return read_conll(text, path, None if column is None else int(column))


def bio_tags(types: Iterable[str]) -> list[str]:
    """List the tags for these span types."""
    return ["O", *(f"{prefix}-{kind}" for kind in sorted(types) for prefix in "BI")]


def describe_sentences(rows: pd.DataFrame) -> pd.DataFrame:
    """From ``words`` and ``tags``, add each sentence's span ``types``, the rarest as its ``label``, and ``content``."""
    counts = Counter(_types_of_spans(rows))
    types = [{tag[2:] for tag in set(tags) if tag and tag != "O"} for tags in rows["tags"]]
    rarest = [min(own, key=lambda kind: (counts[kind], kind), default="O") for own in types]
    return rows.assign(types=types, label=rarest, content=comparable_text(rows["words"].map(" ".join)))


def _types_of_spans(rows: pd.DataFrame) -> list[str]:
    return [tag[2:] for tags in rows["tags"] for tag in tags if tag and tag[0] == "B"]
