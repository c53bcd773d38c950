"""What the DataModules of the three tasks share."""

import hashlib
import multiprocessing
from collections.abc import Callable
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, override

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_imbalance.data.classes import class_ids
from lightning_imbalance.data.columns import Columns
from lightning_imbalance.data.datasets import start_worker
from lightning_imbalance.data.files import SPLITS, local_path, split_files
from lightning_imbalance.data.label_sets import LabelNames, set_table, single_labels
from lightning_imbalance.data.saved_split import Changes, SavedSplit, digests
from lightning_imbalance.data.splits import Overlap, Splitter, conflicting
from lightning_imbalance.errors import ConfigurationError, DataError, UnlabelledError, some_of

_MOST_CLASSES_SHOWN = 12


class SplitDataModule(LightningDataModule):
    """Reads rows, splits them, and serves each split.

    Args:
        path: One file, or a folder whose files have ``train``, ``val`` (or ``dev``) and ``test`` in their names.
            It may be a URL. For ``predict``, the unlabelled input.
        val_path: The validation file, if it is separate.
        test_path: The test file, if it is separate.
        remote_files: The files to fetch, if ``path`` is the URL of a folder.
        test_fraction: The share of the rows to test on, if no test split is given.
        val_fraction: The share of the remaining rows to validate on, if no validation split is given.
        split_seed: Seeds the split. It is apart from the training seed, so that runs can share a split.
        resplit: Pool the given splits and split them anew.
        fold: ``(k, n)`` pools the given splits, cuts them into n folds and tests on fold k, counted from 0.
        overlap: What to do with a row whose text or group is also in a later given split.
        encoding: That of text files.
        batch_size: Examples in a training batch, on each device. Evaluation takes twice as many.
        num_workers: Processes that load batches.

    Attributes:
        notes: What anyone who reads scores on this data should know.
    """

    columns: Columns

    def __init__(
        self,
        path: str | Path | None = None,
        val_path: str | Path | None = None,
        test_path: str | Path | None = None,
        remote_files: list[str] | None = None,
        test_fraction: float = 0.2,
        val_fraction: float = 0.1,
        split_seed: int = 0,
        resplit: bool = False,
        fold: tuple[int, int] | None = None,
        overlap: Overlap = "drop",
        encoding: str = "utf-8",
        batch_size: int = 32,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        if batch_size < 1:
            raise ConfigurationError(f"`batch_size` must be 1 or more, not {batch_size}.")
        self.save_hyperparameters(logger=False)
        for name, value in self.hparams.items():
            # A checkpoint must hold no Path, and should find its data from any working folder.
            if name.endswith("path") and value is not None and "://" not in str(value):
                self.hparams[name] = str(Path(value).expanduser().absolute())
        self.path = path
        self.given_paths = {"val": val_path, "test": test_path}
        self.remote_files = remote_files or []
        self.splitter = Splitter(val_fraction, test_fraction, split_seed, resplit, overlap, fold)
        self.encoding = encoding
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.notes: list[str] = []
        self._datasets: dict[str, Dataset] = {}
        self._served_module: Any = None
        self._saved: tuple[SavedSplit, list[str]] | None = None
        self._changes = Changes(0, {}, {})
        self._trained_columns: list[list[str]] = []

    # What a task supplies

    def read_rows(self) -> pd.DataFrame:
        """Read all rows, each with an ``id`` and the columns that :meth:`Splitter.split` needs."""
        raise NotImplementedError

    def read_inputs(self) -> pd.DataFrame:
        """Read the unlabelled rows at ``path``."""
        raise NotImplementedError

    def input_rows(self, inputs: list[Any]) -> pd.DataFrame:
        """Turn inputs in memory into rows like those of :meth:`read_inputs`."""
        if not all(isinstance(text, str) for text in inputs):
            raise DataError("Every input must be a text.")
        return pd.DataFrame({"input": inputs})

    def make_dataset(self, rows: pd.DataFrame, split: str) -> Dataset:
        """Prepare one split's rows, or those of :meth:`read_inputs` for the split "predict"."""
        raise NotImplementedError

    @property
    def class_names(self) -> list[str]:
        """The names of the labels, in the order of their ids. Asking reads the data."""
        raise NotImplementedError

    def content_digests(self, rows: pd.DataFrame) -> np.ndarray:
        """Give a digest of each row's input."""
        return digests(rows["content"].tolist())

    # What they share

    @cached_property
    def rows(self) -> pd.DataFrame:
        """Every row that is used, with its ``split``."""
        rows = self.read_rows() if self.only_evaluates else self.splitter.split(self.read_rows())
        if self._saved is not None:
            rows = self._as_saved(rows, *self._saved)
        if self.only_evaluates:
            return rows
        sizes, counts = rows["split"].value_counts(), self.class_table(rows)
        rank_zero_info("Examples: " + ", ".join(f"{sizes.get(split, 0):,} {split}" for split in SPLITS) + ".")
        rank_zero_info(counts.rename_axis(None).to_string(max_rows=_MOST_CLASSES_SHOWN))
        if unseen := sorted(counts.index[counts["train"] == 0]):
            rank_zero_info(f"Only in validation or test, so they cannot be learnt: the class(es) {some_of(unseen)}.")
        return rows

    @cached_property
    def split(self) -> SavedSplit:
        """The split of :attr:`rows`, by their content."""
        return self._split_of(self.rows)

    @property
    def only_evaluates(self) -> bool:
        """Whether a validation or test file is all that was given."""
        return self.path is None and not self.hparams.get("dataset") and any(self.given_paths.values())

    @cached_property
    def inputs(self) -> pd.DataFrame:
        """The rows to predict, in the order of the input."""
        return self.read_inputs()

    @property
    def served_class_names(self) -> list[str]:
        """The model's classes if it has names for them, so that an id always means what it did in training."""
        return getattr(self.module, "class_names", None) or self.class_names

    @property
    def module(self) -> Any:
        """The module that this data is being served to, if any."""
        return self._served_module if self.trainer is None else self.trainer.lightning_module

    def serve(self, module: Any) -> None:
        """Prepare data for a module, whose tokenizer or image size may be its own. A Trainer does this by itself."""
        if module is not self._served_module:
            self._datasets, self._served_module = {}, module

    @property
    def multi_label(self) -> bool:
        """Whether a row has any number of labels. Asking reads the data."""
        return "labels" in self.rows

    @property
    def caveats(self) -> list[str]:
        """What the scores rest on, where that is little."""
        return []

    def as_class_names(self, names: list[str]) -> list[str]:
        """Mark the names if the data is multi-label, for the classifier that is given them."""
        return LabelNames(names) if self.multi_label else names

    def label_ids(self, rows: pd.DataFrame) -> Tensor:
        """Number the labels of ``rows`` as the model does. Several labels become a row of zeros and ones."""
        if "labels" in rows or getattr(self.module, "multi_label", False):
            return torch.from_numpy(set_table(rows, self.served_class_names))
        return torch.from_numpy(class_ids(rows["label"], self.served_class_names))

    def fingerprint(self) -> str:
        """Digest the rows and their splits, to tell whether the data has changed."""
        names = self.rows.filter(["id", "group"]).to_json().encode()
        return hashlib.sha256(self.split.table.to_numpy().tobytes() + names).hexdigest()

    def has_split(self, split: str) -> bool:
        """Tell whether a split has any rows."""
        return bool((self.rows["split"] == split).any())

    def train_counts(self) -> dict[str, int]:
        """Count the training examples of each class."""
        return self.count_labels(self.rows[self.rows["split"] == "train"])

    def count_labels(self, rows: pd.DataFrame) -> dict[str, int]:
        """Count the examples of each class among ``rows``."""
        return single_labels(rows).value_counts().to_dict()

    def class_table(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Count each class in each split, the largest first."""
        labelled = rows.filter(["label", "labels", "tags"])
        counts = pd.DataFrame({split: self.count_labels(labelled[rows["split"] == split]) for split in SPLITS})
        return counts.fillna(0).astype(int).sort_values("train", ascending=False, kind="stable").rename_axis("class")

    @cached_property
    def conflicts(self) -> pd.DataFrame:
        """The rows whose input also stands under another label, with that input, ``label`` and ``where``."""
        if "tags" in self.rows:
            return pd.DataFrame()
        table = conflicting(self.rows).filter(["input", "label", "where"])
        return table.rename(columns={"input": self.columns.kind})

    def say_conflicts(self, rows: pd.DataFrame) -> None:
        """Show a few of the inputs that have several labels."""
        if len(conflicts := conflicting(rows)):
            examples = conflicts.groupby("content", sort=False)
            listed = "".join(
                f"\n  {same['input'].iloc[0][:60]!r}: {', '.join(same['label'].unique())}"
                for _, same in islice(examples, 3)
            )
            rank_zero_info(
                f"{examples.ngroups} {'text' if self.columns.kind == 'text' else 'image'}(s) have conflicting labels, "
                f"in {len(conflicts)} rows. The DataModule's `conflicts`, and conflicts.csv in a run's folder, list "
                f"them all. For example:{listed}"
            )

    def read_labelled_table(self, path: Path, header: bool | None) -> pd.DataFrame:
        """Read a table's labelled rows. The first one's columns are kept with the model, for ``predict``."""
        rows = self.columns.labelled_rows(table := self.columns.read(path, self.encoding, header), header)
        self._trained_columns = self._trained_columns or [list(table.cells.columns), self.columns.choose(table)[0]]
        return rows

    def note(self, text: str) -> None:
        """Print a note, and keep it for the results."""
        rank_zero_info(text)
        self.notes.append(text)

    def labels_in(self, rows: pd.DataFrame) -> set[str]:
        """List the classes that occur in ``rows``."""
        return set(single_labels(rows).unique())

    def source(self) -> Path:
        """Give ``path``, downloaded if need be."""
        if self.path is None:
            raise ConfigurationError("No data was given. Pass --data.path with a file or folder.")
        return local_path(self.path, self.remote_files)

    def read_splits(self, read: Callable[[Path], pd.DataFrame], found: dict[str, Path] | None = None) -> pd.DataFrame:
        """Read each split's file, and mark its rows unless the file has done so itself."""
        files = found or split_files(self.source())
        return self.read_parts({split: partial(read, path) for split, path in files.items()}, read)

    def read_parts(
        self, parts: dict[str, Callable[[], pd.DataFrame]], read: Callable[[Path], pd.DataFrame]
    ) -> pd.DataFrame:
        """Read the parts, and ``val_path`` and ``test_path`` in place of theirs. One without labels is left out."""
        given = {split: partial(read, local_path(own)) for split, own in self.given_paths.items() if own is not None}
        found = []
        for split, read_part in (parts | given).items():
            try:
                rows = read_part()
            except UnlabelledError as error:
                if split == "train" or self.only_evaluates:
                    raise
                self.note(f"The given {split} split is unlabelled, so it is not used: {error}")
                continue
            if split != "train" or (rows["split"] == "").any():
                rows = rows.assign(split=split)
            found.append(rows[~rows["split"].isin(list(given))] if split == "train" and given else rows)
        return self._without_withheld(pd.concat(found, ignore_index=True))

    def _without_withheld(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Leave out a split whose labels are all one placeholder, such as -1."""
        for split in SPLITS[1:] if "label" in rows and not self.only_evaluates else ():
            labels = rows["label"][own := rows["split"] == split].unique()
            is_placeholder = len(labels) == 1 and str(labels[0]).strip() in ("-1", "-1.0", "-100", "?", "[]")
            if is_placeholder and (
                labels[0] == "[]" or not (rows["label"][rows["split"] == "train"] == labels[0]).any()
            ):
                self.note(f"The given {split} split is unlabelled, so it is not used: every label is {labels[0]}.")
                rows = rows[~own].reset_index(drop=True)
        return rows

    def dataset(self, split: str) -> Dataset:
        """Give a split's data set, made on first use."""
        self.serve(self.module)
        if split == "predict" and len(self.inputs):
            return self.make_dataset(self.inputs, split)
        if split not in self._datasets:
            rows = self.inputs if split == "predict" else self.rows[self.rows["split"] == split]
            if rows.empty:
                raise DataError(f"There are no {split} examples. Give more data, or a {split} file or fraction.")
            self._datasets[split] = self.make_dataset(rows, split)
        return self._datasets[split]

    def served_rows(self, split: str) -> pd.DataFrame:
        """Give a split's rows in the order of its data set."""
        rows = self.rows[self.rows["split"] == split]
        order = getattr(self.dataset(split), "order", None)
        return rows if order is None else rows.iloc[order]

    def loader(self, split: str) -> DataLoader:
        """Make a split's loader."""
        dataset = self.dataset(split)
        if self.num_workers:  # or each worker would import torch anew
            multiprocessing.set_forkserver_preload(["__main__", type(dataset).__module__, start_worker.__module__])
        return DataLoader(
            dataset,
            batch_size=self.batch_size if split == "train" else 2 * self.batch_size,
            shuffle=split == "train",
            collate_fn=getattr(dataset, "collate", None),
            num_workers=self.num_workers,
            worker_init_fn=start_worker,
            persistent_workers=self.num_workers > 0 and split in ("train", "val"),
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
        )

    @override
    def state_dict(self) -> dict[str, Any]:
        if self._saved is None and ("rows" not in vars(self) or self.only_evaluates):
            return {}
        split, files = self._saved or (self.split, self._split_files())
        return {**split.state(), "files": files, "columns": self._trained_columns}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        split = SavedSplit.of_state(state_dict)
        known = self._saved[0] if self._saved else self.split if "rows" in vars(self) else None
        self._saved = split, state_dict["files"]
        if split != known:
            self._datasets = {}
            for name in ("rows", "split", "class_names"):
                vars(self).pop(name, None)
        resumes = self.trainer is not None and self.trainer.state.fn == "fit" and len(self.rows)
        if resumes and {"train", "val"} & {*self._changes.removed, *self._changes.relabelled}:
            raise DataError(f"The data has changed since the checkpoint: {self._changes}. Restore it, or start anew.")

    @override
    def train_dataloader(self) -> DataLoader:
        return self.loader("train")

    @override
    def val_dataloader(self) -> DataLoader:
        return self.loader("val")

    @override
    def test_dataloader(self) -> DataLoader:
        return self.loader("test")

    @override
    def predict_dataloader(self) -> DataLoader:
        return self.loader("predict")

    def _split_files(self) -> list[str]:
        return [f"{split} {self.hparams[f'{split}_path']}" for split, path in self.given_paths.items() if path]

    def _split_of(self, rows: pd.DataFrame) -> SavedSplit:
        labels = digests(map(repr, rows["tags"]) if "tags" in rows else rows["label"].tolist())
        return SavedSplit.of_rows(self.content_digests(rows), labels, rows["split"])

    def _as_saved(self, rows: pd.DataFrame, saved: SavedSplit, saved_files: list[str]) -> pd.DataFrame:
        """Put each row into the split that it had in a checkpoint's run. A file given since is taken as it is."""
        if (present := self._split_of(rows)) == saved:
            return rows
        new_files = [file.split()[0] for file in self._split_files() if self.only_evaluates or file not in saved_files]
        given = rows["split"].isin(new_files).to_numpy()
        trained = given & saved.trained_on(present.table["content"].to_numpy()) & (self.splitter.overlap == "drop")
        if trained.any():
            self.note(f"Left out {trained.sum():,} of the rows to score, because the model was trained on them.")
        splits, self._changes = saved.find_in(present, SPLITS if self.only_evaluates else new_files)
        if changes := str(self._changes):
            self.note(f"The data has changed, and the run's own split is used: {changes}.")
        if not (len(splits) or given.any()):
            raise DataError(
                "None of the run's rows is in this data. To score other rows, give them as --data.test_path."
            )
        found = rows.iloc[splits.index].assign(split=splits.to_numpy())
        return pd.concat([found, rows[given & ~trained]], ignore_index=True)
