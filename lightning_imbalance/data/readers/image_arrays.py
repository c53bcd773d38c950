"""Images held in arrays: npz files in MedMNIST's layout, MedMNIST itself, and scikit-learn's digits."""

import tempfile
import zlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
from lightning.pytorch.utilities import rank_zero_info

from lightning_imbalance.data.files import SPLITS, cache_folder, split_named_by
from lightning_imbalance.data.limits import check_unpacked_size
from lightning_imbalance.data.readers.any_table import read_table
from lightning_imbalance.errors import DataError, check_choice, some_of
from lightning_imbalance.extras import require

Arrays = dict[str, tuple[np.ndarray, np.ndarray]]
"""Each split's ``(images, height, width, channels)`` uint8 array, and its labels."""

DERMAMNIST_LEAK = (
    "DermaMNIST's official split leaks: 693 of its 2,005 test images and 348 of its 1,003 validation images show a "
    "lesion that is also in training, so scores on it are too high."
)


def read_npz(path: Path) -> Arrays:
    """Read ``train_images`` and ``train_labels``, and those of ``val`` and ``test`` if they are there."""
    try:
        check_unpacked_size(path, "Use image files, which stream.")
        with np.load(path, allow_pickle=False) as file:
            present = [split for split in SPLITS if split == "train" or f"{split}_images" in file]
            if missing := [key for split in present for key in _keys(split) if key not in file]:
                raise DataError(f"{path} lacks the array(s) {some_of(missing)}. It has {some_of(file.files)}.")
            loaded = {split: [file[key] for key in _keys(split)] for split in present}
    except DataError:
        raise
    except (ValueError, OSError, EOFError, BadZipFile, zlib.error, MemoryError) as error:
        if isinstance(error, MemoryError):
            raise DataError(f"{path} does not fit in memory ({error}). Use image files, which stream.") from None
        if "pickle" in str(error):
            raise DataError(f"{path} holds Python objects, which need pickle to load. Save plain arrays.") from None
        raise DataError(f"{path} is not a readable npz file: {error}") from None
    return {
        split: checked(images, labels, f"{path}: {split}") for split, (images, labels) in loaded.items() if len(labels)
    }


def _keys(split: str) -> tuple[str, str]:
    return f"{split}_images", f"{split}_labels"


def checked(images: np.ndarray, labels: np.ndarray, where: str) -> tuple[np.ndarray, np.ndarray]:
    """Bring images to ``(images, height, width, channels)`` and labels to a column or 0/1 table, or refuse them."""
    shape = images.shape
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and shape[3] not in (1, 3) and shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3):
        kind = "3D volumes" if len(shape) > 3 and shape[3] > 4 else "not grey or RGB images"
        raise DataError(f"{where}_images is shaped {shape}: these are {kind}. Only 2D grey and RGB are supported.")
    if images.dtype not in (np.uint8, np.uint16):
        raise DataError(f"{where}_images is {images.dtype}. Save the pixels as uint8 or uint16.")
    if len(labels) != len(images):
        raise DataError(f"{where}_labels has {len(labels)} rows for {len(images)} images.")
    if labels.size != len(labels):
        if labels.ndim != 2 or not np.isin(labels, (0, 1)).all():
            raise DataError(f"{where}_labels is shaped {labels.shape}, but is no table of zeros and ones.")
        return images, labels
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise DataError(f"{where}_labels must be whole numbers or names.")
    return images, labels.reshape(-1).astype(str if labels.dtype.kind in "US" else np.int64)


def digits() -> Arrays:
    """Give scikit-learn's 1,797 handwritten digits of 8 x 8 pixels."""
    from sklearn.datasets import load_digits  # slow to import, and needed nowhere else

    bunch = load_digits()
    return {"train": ((bunch.images * (255 / 16)).round().astype(np.uint8)[..., None], bunch.target)}


def is_medmnist(name: str | None) -> bool:
    """Tell a MedMNIST set's name from a Hugging Face data set's, which has a slash."""
    return name is not None and "mnist" in name.lower() and "/" not in name and not Path(name).exists()


def medmnist_info(name: str) -> dict[str, Any]:
    """Give the medmnist package's description of a 2D set."""
    sets = require("medmnist", "vision").INFO
    if (info := sets.get(name.lower())) is None:
        raise DataError(f"MedMNIST has no set {name!r}. It has {some_of(sets, 20)}.")
    if name.lower().endswith("3d"):
        raise DataError(f"{name} is a 3D set. Only MedMNIST's 2D sets are supported.")
    return info


def medmnist_file(name: str, size: int) -> Path:
    """Find a set's file, or download it into our own cache: medmnist would overwrite a file of the user's."""
    check_choice("medmnist_size", size, (28, 64, 128, 224))
    medmnist, info = require("medmnist", "vision"), medmnist_info(name)
    file_name = f"{name.lower()}{'' if size == 28 else f'_{size}'}.npz"
    for folder in (cache_folder(), Path.home() / ".medmnist"):
        if (folder / file_name).is_file():
            rank_zero_info(f"Reading {folder / file_name}")
            return folder / file_name
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        try:
            getattr(medmnist, info["python_class"])("val", download=True, root=scratch, size=size)
        except RuntimeError:
            url = info["url" if size == 28 else f"url_{size}"]
            raise DataError(f"Could not download {url}. Fetch it yourself and give it as --data.path.") from None
        return Path(scratch, file_name).replace(cache_folder() / file_name)


def groups_of_arrays(rows: pd.DataFrame, path: Path, column: str, encoding: str) -> pd.Series:
    """Look up each image's group in a table with the columns ``split``, ``index`` and ``column``."""
    table = read_table(path, ["split", "index", column], encoding)
    splits, indices, groups = (table.text(table.require(name)).str.strip() for name in ("split", "index", column))
    by_image = dict(zip(splits.map(split_named_by) + "[" + indices + "]", groups, strict=True))
    found = rows["input"].map(by_image)
    if found.isna().any():
        raise DataError(f"{path} has no row for the image(s) {some_of(rows['input'][found.isna()])}.")
    return found
