"""DataModules for a pool that has no labels yet. What labels there are come from a ledger."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, override

import pandas as pd
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only
from torch.utils.data import DataLoader

from lightning_imbalance.data.base import SplitDataModule
from lightning_imbalance.data.classes import ordered_names
from lightning_imbalance.data.image import ImageDataModule
from lightning_imbalance.data.label_sets import with_label_sets
from lightning_imbalance.data.tagging import TaggingDataModule, bio_tags, describe_sentences
from lightning_imbalance.data.text import TextDataModule, read_texts
from lightning_imbalance.data.words import WordRule, tagged_words
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.labelling.inbox import take_in_files
from lightning_imbalance.labelling.items import Item, Task, items_of, text_id
from lightning_imbalance.labelling.project import Project
from lightning_imbalance.labelling.status import held_out_caveats


class PoolDataModule(SplitDataModule):
    """Serves the pool at ``path`` to an :class:`ActiveLearningLoop`, which has its items labelled.

    ``val_fraction`` and ``test_fraction`` are shares of the loop's budget, unless ``val_path`` or ``test_path`` gives
    labelled data for that split. If neither is given, they are 5% and 10%.

    Args:
        path: The unlabelled items.
        classes: The classes or span types that people may choose from. They may bring in more.
        labels_folder: Holds the ledger, and the files that go to and come from people.
        multi_label: Let people choose any number of classes for an item. The ledger remembers it.

    Attributes:
        has_loop: Whether a loop is keeping training to the rows that have labels.
        was_used: Whether one ever has.
    """

    task: ClassVar[Task]
    labelled_kind: ClassVar[type[SplitDataModule]]

    def __init__(
        self,
        path: str | Path | None = None,
        classes: list[str | int] | None = None,
        labels_folder: str | Path = "labels",
        multi_label: bool = False,
        val_fraction: float | None = None,
        test_fraction: float | None = None,
        **kwargs: Any,
    ) -> None:
        given = {"val_fraction": val_fraction, "test_fraction": test_fraction}
        fractions = {name: share for name, share in given.items() if share is not None}
        kwargs |= fractions or {"val_fraction": 0.05, "test_fraction": 0.1}
        super().__init__(path, **kwargs)
        self.hparams["labels_folder"] = self.labels_folder = str(Path(labels_folder).expanduser().absolute())
        self.declared = [str(name) for name in classes or ()]
        self._asks_for_sets = multi_label
        self.has_loop = self.was_used = False

    @cached_property
    def project(self) -> Project:
        """The labelling folder. Opening it takes in any new answers."""
        self.source()  # a wrong path is refused before anything is written
        project = Project(self.labels_folder, self.task, writes=rank_zero_only.rank == 0)  # type: ignore[attr-defined]
        if len({*self.declared, *project.classes()}) < (1 if self.task == "tagging" else 2):
            raise ConfigurationError("List what people may choose from, as in --data.classes [billing,login].")
        with project.ledger.locked():
            project.declare(self.declared, self._asks_for_sets)
            for message in take_in_files(project, self.encoding):
                rank_zero_info(message)
        return project

    @cached_property
    def given_rows(self) -> pd.DataFrame:
        """The labelled rows of ``val_path`` and ``test_path``."""
        own = ("classes", "labels_folder", "multi_label", "path", "val_path", "test_path", "remote_files")
        settings = {name: value for name, value in self.hparams.items() if name not in own and "fraction" not in name}
        paths = {split: path for split, path in self.given_paths.items() if path is not None}
        if not paths:
            return pd.DataFrame(columns=["split", "content", "label", "types"])
        settings |= {f"{split}_path": path for split, path in paths.items()}
        return self.labelled_kind(**settings).rows

    @cached_property
    def items(self) -> dict[str, Item]:
        """The pool's items, and any that were asked about and have since left it."""
        posts = self.read_posts()
        items = items_of(self.task, zip(posts["id"], posts["input"], strict=True))
        for key in () if self.task == "image" else map(text_id, self.given_rows["content"]):
            items.pop(key, None)
        for key, question in self.project.asked().items():
            # Offsets refer to the text as it was shown. An image may have moved since, and is then where it is now.
            if key not in items or self.task != "image":
                items[key] = self.project.item(question)
        return items

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The training pool, and the validation and test items that have a label."""
        asked, labels = self.project.asked(), self.project.labels()
        splits = {key: asked.get(key, {}).get("split", "train") for key in self.items}
        used = [
            (key, self.items[key].input, split) for key, split in splits.items() if split == "train" or key in labels
        ]
        rows = pd.DataFrame(used, columns=["id", "input", "split"]).assign(group="", content=lambda rows: rows["id"])
        rows = self.with_labels(rows.assign(where=rows["id"]), [labels.get(key) for key in rows["id"]])
        return pd.concat([rows, self.given_rows], ignore_index=True) if len(self.given_rows) else rows

    @property
    def classes(self) -> list[str]:
        """The classes or span types that are known so far."""
        return ordered_names({*self.project.classes(), *self.labels_in(self.given_rows)})

    @property
    def class_names(self) -> list[str]:
        """The names of the labels, in the order of their ids."""
        return self.as_class_names(self.classes)

    @property
    @override
    def multi_label(self) -> bool:
        return self.project.multi_label

    def read_posts(self) -> pd.DataFrame:
        """Read the ``id`` and ``input`` of each row of the pool."""
        return self.read_inputs()

    def with_labels(self, rows: pd.DataFrame, labels: list[Any]) -> pd.DataFrame:
        """Add the label columns. A row without a label holds a stand-in, which the loop never trains on."""
        if self.multi_label:
            return with_label_sets(rows, (label or () for label in labels))
        stand_in = self.classes[0]
        return rows.assign(label=[stand_in if label is None else label for label in labels])

    def reopen(self) -> None:
        """Forget all that was read, so that it is read again."""
        for name in ("project", "items", "rows"):
            vars(self).pop(name, None)
        self._datasets = {}

    def take_new_labels(self) -> None:
        """Bring the data sets up to date with the ledger. The training one is changed in place."""
        vars(self).pop("rows", None)
        self._datasets = {split: dataset for split, dataset in self._datasets.items() if split == "train"}
        for dataset in self._datasets.values():
            held = getattr(dataset, "tags" if self.task == "tagging" else "labels")
            held.copy_(self.label_ids(self.rows[self.rows["split"] == "train"]))

    @property
    @override
    def caveats(self) -> list[str]:
        return held_out_caveats(self.project, self.given_rows)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {}  # the ledger has the split

    @override
    def train_counts(self) -> dict[str, int]:
        return dict(self.project.class_counts("train"))

    @override
    def train_dataloader(self) -> DataLoader:
        if not self.has_loop:
            raise ConfigurationError(
                "A pool needs an ActiveLearningLoop: add one, as with --config ddsud. To train on the labels alone, "
                "use `lightning-imbalance labels export`."
            )
        return super().train_dataloader()


class TextPoolDataModule(PoolDataModule, TextDataModule):
    """Unlabelled texts: a table, or a file with one on each line. See :class:`PoolDataModule`."""

    task = "text"
    labelled_kind = TextDataModule


class ImagePoolDataModule(PoolDataModule, ImageDataModule):
    """Unlabelled image files: a folder, or a table of paths. See :class:`PoolDataModule`."""

    task = "image"
    labelled_kind = ImageDataModule

    @override
    def read_posts(self) -> pd.DataFrame:
        if "image" in (posts := self.read_inputs()):
            raise ConfigurationError("People need image files to look at, and an npz file has none.")
        return posts.assign(id=posts["input"])


class TaggingPoolDataModule(PoolDataModule, TaggingDataModule):
    """Raw posts, which are split into sentences to be tagged. See :class:`PoolDataModule`."""

    task = "tagging"
    labelled_kind = TaggingDataModule
    word_rule: WordRule = "words"

    @property
    def class_names(self) -> list[str]:  # type: ignore[override]
        """The BIO tags, in the order of their ids."""
        return bio_tags(self.classes)

    @override
    def read_posts(self) -> pd.DataFrame:
        return read_texts(self.source(), self.columns, self.encoding, header=None)

    @override
    def with_labels(self, rows: pd.DataFrame, labels: list[Any]) -> pd.DataFrame:
        words, tags = zip(*(tagged_words(*pair) for pair in zip(rows["input"], labels, strict=True)), strict=True)
        return describe_sentences(rows.assign(words=list(words), tags=list(tags)))
