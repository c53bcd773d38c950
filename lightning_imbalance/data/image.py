"""Images with their classes."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any, override

import numpy as np
import pandas as pd
import torch
from lightning.pytorch.utilities import rank_zero_info
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from lightning_imbalance.data.base import SplitDataModule
from lightning_imbalance.data.classes import SimilarLabels, ordered_names, tidy_labels
from lightning_imbalance.data.columns import Columns, names_in
from lightning_imbalance.data.datasets import Images
from lightning_imbalance.data.files import local_path
from lightning_imbalance.data.label_sets import renamed, sets_of_table, single_labels, with_label_sets
from lightning_imbalance.data.readers import image_arrays
from lightning_imbalance.data.readers.hub import hub_images, hub_splits
from lightning_imbalance.data.readers.image_files import (
    FULL_WHITE,
    SUFFIXES,
    brightest,
    check_image,
    decode_image,
    files_named_in,
    images_under,
    read_class_folders,
    split_folders,
)
from lightning_imbalance.data.saved_split import digests
from lightning_imbalance.data.splits import long_tailed
from lightning_imbalance.errors import ConfigurationError, DataError, some_of


class ImageDataModule(SplitDataModule):
    """Images from class folders, a table of paths, an npz file, or a data set by name.

    Batches are dicts of uint8 ``images``, shaped ``(batch, channels, height, width)``, and ``labels``.

    Args:
        path: A folder of class folders, which may lie in ``train``, ``val`` and ``test`` folders; a table of paths
            and labels; or an npz file in MedMNIST's layout. See :class:`SplitDataModule` for splits and batches.
        dataset: "digits", a MedMNIST set such as "dermamnist", or a Hugging Face data set such as "uoft-cs/cifar10".
            With ``path`` too, the images come from there, and a MedMNIST set gives only its class names.
        medmnist_size: 28, 64, 128 or 224.
        dataset_splits: Maps ``train``, ``val`` and ``test`` to a Hugging Face data set's own splits.
        path_column: By default, found by its name or content. Paths are relative to the table.
        label_column: Likewise.
        group_column: Images that share a value here, such as a patient's id, stay in one split.
        groups_path: For an npz file: a table with ``split``, ``index`` and the group column.
        header: Whether the table has a header, if that cannot be told.
        similar_labels: What to do with labels such as "Cat" and "cat", or "01" and "1".
        imbalance_factor: Cut the training classes to a long tail, the first this many times as large as the last.
        image_size: The side to which files are decoded. By default, the module's ``image_size``.
        cache_gigabytes: A split whose decoded files need more than this is read from disk batch by batch.
        id_column: That of each row's id, if it is not called ``id``.
        sheet: The sheet of an xlsx file, if several could be meant.
        dataset_config: The Hugging Face data set's configuration.
        label_separator: What joins several labels in a cell, such as "|". Lists in JSON or Parquet need none. "none"
            says that each cell is one class, however it looks.
        label_columns: For multi-label data with a column of zeros and ones for each label, their names.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        dataset: str | None = None,
        medmnist_size: int = 28,
        dataset_splits: dict[str, str] | None = None,
        path_column: str | None = None,
        label_column: str | None = None,
        group_column: str | None = None,
        groups_path: str | Path | None = None,
        header: bool | None = None,
        similar_labels: SimilarLabels = "refuse",
        imbalance_factor: float | None = None,
        image_size: int | None = None,
        cache_gigabytes: float = 2.0,
        label_separator: str | None = None,
        label_columns: list[str] | str | None = None,
        id_column: str | None = None,
        sheet: str | None = None,
        dataset_config: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(path, **kwargs)
        self.dataset_name = dataset
        self.medmnist_size = medmnist_size
        self.hub_splits, self.hub_config = dataset_splits, dataset_config
        self.columns = Columns(
            "path", path_column, label_column, group_column, label_separator, names_in(label_columns), id_column, sheet
        )
        self.groups_path = groups_path
        self.header = header
        self.similar_labels = similar_labels
        self.imbalance_factor = imbalance_factor
        self.image_size = image_size
        self.cache_gigabytes = cache_gigabytes
        self._known_names: list[str] = []

    @cached_property
    def class_names(self) -> list[str]:  # type: ignore[override]
        """The names of the classes, in the order of their ids. Asking reads the data."""
        return self.as_class_names(self._in_order(single_labels(self.rows)))

    @cached_property
    def white_level(self) -> int:
        """The brightest value in the training images of more than 8 bits, which becomes 255."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            level = max(pool.map(brightest, _sources(self.rows[self.rows["split"] == "train"])), default=0)
        if level:
            rank_zero_info(f"Images of over 8 bits are scaled so that {level:,}, the brightest in training, is white.")
        return level or FULL_WHITE

    @override
    def read_rows(self) -> pd.DataFrame:
        rows = self._read_source()
        if self.splitter.as_version_0_1:
            rows["content"] = rows["input"] if "image" not in rows else ""
        else:
            rows["digest"] = self.content_digests(rows)
            rows["content"] = rows["digest"].astype(str)
        rows["id"] = rows["id"].fillna(rows["input"]) if "id" in rows else rows["input"]
        if self.columns.group and (rows["group"] == "").all():
            raise DataError(
                f"There is no column {self.columns.group!r} to take groups from. Give a table of paths, labels and "
                "groups, or for an npz file --data.groups_path."
            )
        rows = renamed(rows, partial(tidy_labels, similar=self.similar_labels))
        if not self.only_evaluates:
            self.columns.check_labels(rows, are_cells=bool(self._trained_columns))
        self.say_conflicts(rows)
        if self.imbalance_factor is None:
            return rows
        return long_tailed(rows, self._in_order(rows["label"]), self.imbalance_factor, self.splitter)

    @override
    def read_inputs(self) -> pd.DataFrame:
        source = self.source()
        if source.suffix.lower() == ".npz":
            return _array_rows(image_arrays.read_npz(source))
        if source.is_dir() or source.suffix.lower() in SUFFIXES:
            return pd.DataFrame({"input": list(map(str, images_under(source) if source.is_dir() else [source]))})
        rows = self.columns.unlabelled_rows(table := self.columns.read(source, self.encoding, self.header))
        rows = rows if table.id_column(self.columns.id and table.find(self.columns.id)) else rows.drop(columns="id")
        named = rows["input"][rows["input"].str.strip() != ""]
        return rows.assign(input=files_named_in(named, source).reindex(rows.index, fill_value=""))

    @override
    def input_rows(self, inputs: list[Any]) -> pd.DataFrame:
        if all(isinstance(item, np.ndarray) for item in inputs) and len({item.shape for item in inputs}) == 1:
            return _array_rows({"input": image_arrays.checked(np.stack(inputs), np.zeros(len(inputs)), "input")})
        sources = [Image.fromarray(item) if isinstance(item, np.ndarray) else item for item in inputs]
        return pd.DataFrame({"input": pd.Series(dict(enumerate(sources)), dtype=object)})

    @override
    def make_dataset(self, rows: pd.DataFrame, split: str) -> Dataset:
        labels = None if split == "predict" else self.label_ids(rows)
        classes = [] if labels is None else self.served_class_names
        sources = _sources(rows)
        has_training = "rows" in vars(self) and not self.only_evaluates
        white = getattr(self.module, "white_level", None) or (self.white_level if has_training else FULL_WHITE)
        if isinstance(sources[0], np.ndarray):
            return Images(sources, labels, classes, white=white)
        if (size := self.image_size or getattr(self.module, "image_size", None)) is None:
            raise ConfigurationError("The module has no `image_size` attribute. Give the DataModule `image_size=`.")
        cached = 3 * size**2 * len(sources) <= self.cache_gigabytes * 2**30
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # Pillow releases the GIL
            results = pool.map((lambda source: decode_image(source, size, white)) if cached else check_image, sources)
            decoded = list(tqdm(results, f"Reading the {split} images", len(sources), leave=False, delay=2))
        return Images(decoded if cached else sources, labels, classes, size, white)

    @override
    def content_digests(self, rows: pd.DataFrame) -> np.ndarray:
        if "digest" in rows and rows["digest"].dtype == np.int64:
            return rows["digest"].to_numpy()
        return digests(Path(own).read_bytes() if isinstance(own, str) else bytes(own) for own in _sources(rows))

    def examples_of_each_class(self, split: str, limit: int = 16) -> tuple[Tensor, list[int]]:
        """Give the first image of each of a split's classes, with its label."""
        dataset: Any = self.dataset(split)
        ids = dataset.labels.argmax(1) if dataset.multi_label else dataset.labels
        labels, firsts = np.unique(ids.numpy(), return_index=True)
        return torch.stack([dataset[int(index)]["images"] for index in firsts[:limit]]), labels[:limit].tolist()

    def _read_source(self) -> pd.DataFrame:
        if self.only_evaluates:
            return self.read_parts({}, self._read)
        name = self.dataset_name
        if self.path is None and name is not None and not image_arrays.is_medmnist(name):
            if name == "digits":
                return self.read_parts({"train": lambda: _array_rows(image_arrays.digits())}, self._read)
            parts = hub_splits(name, self.hub_config, self.hub_splits, "vision")
            return self.read_parts({s: partial(self._read_hub, part, f"{name}[{s}]") for s, part in parts}, self._read)
        source = image_arrays.medmnist_file(name, self.medmnist_size) if self.path is None and name else self.source()
        if "dermamnist" in f"{name} {source.name}".lower() and not (self.splitter.resplit or self.columns.group):
            self.note(image_arrays.DERMAMNIST_LEAK)
        return self.read_splits(self._read, split_folders(source) if source.is_dir() else {"train": source})

    def _read_hub(self, part: Any, source: str) -> pd.DataFrame:
        rows, self._known_names = hub_images(part, self.columns, source)
        return rows

    def _read(self, path: Path) -> pd.DataFrame:
        if path.is_dir():
            return read_class_folders(path)
        if path.suffix.lower() == ".npz":
            return self._read_npz(path)
        rows = self.read_labelled_table(path, self.header)
        return rows.assign(input=files_named_in(rows["input"], path))

    def _read_npz(self, path: Path) -> pd.DataFrame:
        rows = _array_rows(image_arrays.read_npz(path))
        if self.dataset_name and image_arrays.is_medmnist(self.dataset_name):
            names = image_arrays.medmnist_info(self.dataset_name)["label"]
            if unknown := sorted(self.labels_in(rows) - set(names)):
                raise DataError(f"{path} has labels that {self.dataset_name} does not: {some_of(unknown)}.")
            self._known_names = list(names.values())
            rows = renamed(rows, lambda labels: labels.map(names))
        if self.groups_path is not None:
            if self.columns.group is None:
                raise ConfigurationError("`groups_path` needs `group_column`, the name of its column of groups.")
            groups = local_path(self.groups_path)
            rows["group"] = image_arrays.groups_of_arrays(rows, groups, self.columns.group, self.encoding)
        return rows

    def _in_order(self, labels: pd.Series) -> list[str]:
        present = set(labels.unique())
        return [name for name in self._known_names if name in present] + ordered_names(present - {*self._known_names})


def _sources(rows: pd.DataFrame) -> list[Any]:
    return (rows["image"].fillna(rows["input"]) if "image" in rows else rows["input"]).tolist()


def _array_rows(arrays: image_arrays.Arrays) -> pd.DataFrame:
    listed = [(f"{split}[{i}]", image, split, "") for split, own in arrays.items() for i, image in enumerate(own[0])]
    rows, labels = (
        pd.DataFrame(listed, columns=["input", "image", "split", "group"]),
        [own[1] for own in arrays.values()],
    )
    if len({own.shape[1:] for own in labels}) > 1:
        raise DataError("The splits' arrays of labels have different numbers of columns.")
    if labels[0].ndim == 1:
        return rows.assign(label=[label for own in labels for label in own.astype(str).tolist()])
    if ((table := np.concatenate(labels)).sum(1) == 1).all():
        return rows.assign(label=table.argmax(1).astype(str))
    return with_label_sets(rows, sets_of_table(table, range(table.shape[1])))
