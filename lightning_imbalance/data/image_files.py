"""Image files: finding them in class folders, and decoding them."""

__lazy_modules__ = ["lightning.pytorch.utilities", "lightning_imbalance.data.files", "pandas"]  # not for loader workers

import io
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from lightning.pytorch.utilities import rank_zero_info
from PIL import Image, ImageOps

from lightning_imbalance.data.files import exact_split, files_under, visible_entries
from lightning_imbalance.errors import DataError, some_of

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
Source = str | Path | bytes | Image.Image
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")  # none of which runs another program
_UNREADABLE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


def images_under(folder: Path) -> list[Path]:
    """List the images in a folder and its subfolders, and say which other files there are."""
    files = files_under(folder)
    images = [file for file in files if file.suffix.lower() in SUFFIXES]
    if others := [file for file in files if file.suffix.lower() not in SUFFIXES]:
        rank_zero_info(
            f"{folder}: skipped {len(others)} file(s) that are not images: {some_of(f.name for f in others)}."
        )
    if not images:
        raise DataError(f"The folder {folder} holds no images. Add some, or remove it.")
    return images


def split_folders(root: Path) -> dict[str, Path]:
    """Find the folder of each split. A folder of class folders counts as the training one."""
    folders = [entry for entry in visible_entries(root) if entry.is_dir()]
    named = {split: folder for folder in folders if (split := exact_split(folder.name))}
    # A class may be called "train" too, but then it holds no class folders.
    if "train" not in named or not any(entry.is_dir() for entry in visible_entries(named["train"])):
        return {"train": root}
    if others := [folder.name for folder in folders if folder not in named.values()]:
        rank_zero_info(f"{root}: skipped {some_of(others)}, beside the split folders.")
    return named


def read_class_folders(root: Path) -> pd.DataFrame:
    """List every image with the name of its class folder."""
    entries = visible_entries(root)
    if loose := [entry.name for entry in entries if entry.suffix.lower() in SUFFIXES and entry.is_file()]:
        raise DataError(f"{root} has images that are in no class folder: {some_of(loose)}. Move each into its class.")
    rows = [(str(image), folder.name) for folder in entries if folder.is_dir() for image in images_under(folder)]
    if not rows:
        raise DataError(f"{root} has no class folders. Put each class's images in a folder named after it.")
    return pd.DataFrame(rows, columns=["input", "label"]).assign(group="", split="")


def check_image(source: Source) -> None:
    """Refuse a file whose header is not an image's, without decoding it."""
    try:
        with _open(source):
            pass
    except _UNREADABLE as error:
        raise _unreadable(source, error) from None


def decode_image(source: Source, size: int) -> np.ndarray:
    """Give an image upright, as ``(size, size, 3)`` uint8."""
    return np.array(upright_rgb(source, size).resize((size, size), Image.Resampling.BILINEAR))


def upright_rgb(source: Source, size: int) -> Image.Image:
    """Decode an image that will be shown or used at about ``size`` pixels."""
    try:
        with _open(source) as image:
            image.draft("RGB", (2 * size, 2 * size))  # a JPEG can skip most of the work
            ImageOps.exif_transpose(image, in_place=True)
            return _as_rgb(image)
    except _UNREADABLE as error:
        raise _unreadable(source, error) from None


def _open(source: Source) -> Image.Image:
    if isinstance(source, Image.Image):
        return source.copy()  # closing it must not close the caller's
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # the error at twice the size stays
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose range is unknown")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _unreadable(source: Source, error: Exception) -> DataError:
    name = source if isinstance(source, str | Path) else "One of the inputs"
    return DataError(f"{name} cannot be read as an image: {error}")
