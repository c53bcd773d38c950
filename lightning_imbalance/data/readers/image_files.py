"""Image files: finding them in class folders, and decoding them."""

__lazy_modules__ = ["lightning.pytorch.utilities", "lightning_imbalance.data.files", "pandas"]  # not for loader workers

import io
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from lightning.pytorch.utilities import rank_zero_info
from PIL import Image, ImageOps

from lightning_imbalance.data.files import exact_split, files_under, visible_entries
from lightning_imbalance.errors import DataError, some_of

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
FULL_WHITE = 65535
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
    rank_zero_info(f"{root}: reads each folder as a class.")
    return pd.DataFrame(rows, columns=["input", "label"]).assign(group="", split="")


def check_image(source: Source) -> None:
    """Refuse a file whose header is not an image's, without decoding it."""
    try:
        with _open(source):
            pass
    except _UNREADABLE as error:
        raise _unreadable(source, error) from None


def decode_image(source: Source, size: int, white: int = FULL_WHITE) -> np.ndarray:
    """Give an image upright, as ``(size, size, 3)`` uint8."""
    return np.array(upright_rgb(source, size, white).resize((size, size), Image.Resampling.BILINEAR))


def brightest(source: Source | np.ndarray) -> int:
    """Give the highest value in an image of more than 8 bits, and 0 for any other."""
    if isinstance(source, np.ndarray):
        return 0 if source.dtype == np.uint8 else int(source.max())
    try:
        with _open(source) as image:
            return int(np.asarray(image).max()) if image.mode.startswith("I") else 0
    except _UNREADABLE as error:
        raise _unreadable(source, error) from None


def in_eight_bits(pixels: np.ndarray, white: int) -> np.ndarray:
    """Scale deeper pixels so that ``white`` becomes 255."""
    if pixels.dtype == np.uint8:
        return pixels
    return (pixels.clip(0, white).astype(np.int64) * 256 // (white + 1)).astype(np.uint8)


def upright_rgb(source: Source, size: int, white: int | None = None) -> Image.Image:
    """Decode an image for use at about ``size`` pixels. Without ``white``, a deep one fills the scale by itself."""
    try:
        with _open(source) as image:
            image.draft("RGB", (2 * size, 2 * size))  # a JPEG can skip most of the work
            ImageOps.exif_transpose(image, in_place=True)
            return _as_rgb(image, white)
    except _UNREADABLE as error:
        raise _unreadable(source, error) from None


def _open(source: Source) -> Image.Image:
    if isinstance(source, Image.Image):
        return source.copy()  # closing it must not close the caller's
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # the error at twice the size stays
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS)


def _as_rgb(image: Image.Image, white: int | None) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose range is unknown")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values at 255
        image = Image.fromarray(in_eight_bits(pixels := np.asarray(image), white or int(pixels.max())))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _unreadable(source: Source, error: Exception) -> DataError:
    name = source if isinstance(source, str | Path) else "One of the inputs"
    return DataError(f"{name} cannot be read as an image: {error}")


def files_named_in(names: pd.Series, table: Path) -> pd.Series:
    """Find the files that a table names: by a path from its folder, or by a name or id that one image under it has."""
    paths = names.map(lambda name: str(table.parent / name.strip().replace("\\", "/"))).astype(object)
    if not (missing := ~paths.map(lambda path: Path(path).is_file()).astype(bool)).any():
        return paths
    known: dict[str, set[Path]] = defaultdict(set)
    for file in files_under(table.parent):
        for key in (file.name, file.stem, str(file.with_suffix(""))) if file.suffix.lower() in SUFFIXES else ():
            known[key].add(file)
    for line, name in names[missing].items():
        if len(found := known[paths[line]] or known[name.strip()]) != 1:
            problem = (
                f"{name!r} could be any of {some_of(sorted(map(str, found)))}"
                if found
                else f"there is no file {paths[line]}"
            )
            raise DataError(f"{table}, line {line}: {problem}. Paths are relative to the table.")
        paths[line] = str(next(iter(found)))
    return paths
