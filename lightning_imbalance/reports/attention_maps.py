"""Attention maps drawn over their images."""

from pathlib import Path

from matplotlib.figure import Figure
from torch import Tensor

from lightning_imbalance.atomic import drafted

_COLUMNS = 8


def draw_attention_maps(images: Tensor, maps: Tensor, titles: list[str], path: str | Path) -> None:
    """Save a figure in which each uint8 image stands above a copy with its ``(height, width)`` map laid over it."""
    columns = min(len(images), _COLUMNS)
    rows = -(-len(images) // columns)
    figure = Figure((1.9 * columns + 1, 4 * rows), layout="constrained")
    axes = figure.subplots(2 * rows, columns, squeeze=False)
    for axis in axes.flat:
        axis.set_axis_off()
    limits = {"vmin": float(maps.min()), "vmax": float(maps.max())}
    for index, (image, attention, title) in enumerate(zip(images.cpu(), maps.cpu(), titles, strict=True)):
        row, column = divmod(index, columns)
        plain, overlaid = axes[2 * row : 2 * row + 2, column]
        for axis in (plain, overlaid):
            axis.imshow(image.expand(3, -1, -1).permute(1, 2, 0).numpy(), extent=(0, 1, 0, 1))
        plain.set_title(title if len(title) <= 24 else title[:23] + "…", fontsize=9, parse_math=False)
        heat = overlaid.imshow(
            attention.numpy(), "inferno", alpha=0.55, extent=(0, 1, 0, 1), interpolation="bilinear", **limits
        )
    figure.colorbar(heat, ax=axes, label="attention", shrink=0.8)
    with drafted(path) as draft:
        figure.savefig(draft, dpi=120, format=draft.suffix[1:] if Path(path).suffix else "png")
