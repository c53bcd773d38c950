"""Resizing, augmentation and normalisation of a whole batch, on its device."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_imbalance.errors import ConfigurationError, check_choice

Flip = Literal["none", "horizontal", "both"]
Interpolation = Literal["bilinear", "bicubic"]


class ImageTransform(nn.Module):
    """Turns ``(batch, channels, height, width)`` uint8 images into a backbone's input. Float images pass unchanged.

    Args:
        size: The side of the output.
        mean: Of each output channel. A grey image fills them all.
        std: Likewise.
        flip: The axes along which each image is mirrored at random, in training.
        crop: In training, each image is a random square of at least this share of its area. 1 keeps it whole.
        interpolation: How images are resized.
    """

    scale: Tensor
    shift: Tensor

    def __init__(
        self,
        size: int,
        mean: Sequence[float],
        std: Sequence[float],
        flip: Flip,
        crop: float,
        interpolation: Interpolation = "bilinear",
    ) -> None:
        super().__init__()
        check_choice("flip", flip, ("none", "horizontal", "both"))
        check_choice("interpolation", interpolation, ("bilinear", "bicubic"))
        if not 0 < crop <= 1:
            raise ConfigurationError(f"`crop` is a share of the area, above 0 and at most 1, not {crop}.")
        self.size, self.flip, self.crop, self.interpolation = size, flip, crop, interpolation
        deviation = torch.tensor(std)[:, None, None]
        self.register_buffer("scale", 1 / (255 * deviation), persistent=False)
        self.register_buffer("shift", -torch.tensor(mean)[:, None, None] / deviation, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Give normalised images, with their channels last in memory."""
        if images.dtype == torch.uint8:
            with torch.autocast(images.device.type, enabled=False):
                images = self._resampled(images.float())
                if len(self.scale) == 1:
                    images = images.mean(1, keepdim=True)
                images = torch.addcmul(self.shift, images, self.scale).to(self.scale.dtype)
        return images.contiguous(memory_format=torch.channels_last)

    def _resampled(self, images: Tensor) -> Tensor:
        augmenting = self.training and (self.flip != "none" or self.crop < 1)
        shrinking = max(images.shape[2:]) > self.size
        is_enlarged_later = augmenting and not shrinking and self.interpolation == "bilinear"
        if not is_enlarged_later and images.shape[2:] != (self.size, self.size):
            images = F.interpolate(images, (self.size, self.size), mode=self.interpolation, antialias=shrinking)
            images = images.clamp_(0, 255)  # a cubic overshoots at edges
        return self._augmented(images) if augmenting else images

    def _augmented(self, images: Tensor) -> Tensor:
        """Crop, mirror and enlarge in a single resampling."""
        area, place, mirror = torch.rand(3, len(images), 2, device=images.device)
        side = (self.crop + (1 - self.crop) * area[:, :1]).sqrt()
        mirror[:, {"none": 0, "horizontal": 1, "both": 2}[self.flip] :] = 1
        scaling = torch.diag_embed(side * (1 - 2 * (mirror < 0.5)))
        warp = torch.cat([scaling, ((2 * place - 1) * (1 - side))[..., None]], dim=2)
        grid = F.affine_grid(warp, [len(images), 1, self.size, self.size], align_corners=False)
        for axis, pixels in enumerate(reversed(images.shape[2:])):  # border padding, which MPS lacks
            grid[..., axis].clamp_(1 / pixels - 1, 1 - 1 / pixels)
        return F.grid_sample(images, grid, align_corners=False)
