"""Random changes to training images, on the device."""

import torch
from torch import Tensor
from torch.nn import functional

from paceline.models import masks


def warp(images: Tensor, strength: Tensor, key: Tensor) -> Tensor:
    """Warps [K, B, C, H, W] images by each member's strength [K]. Strength 0 leaves a member's images as they are.

    At strength 1: rotation to 0.2 rad, zoom to 12%, stretch to 8%, shear to 0.15, shifts to 7% of the side.
    """
    draws = masks.uniform(masks.derive(key, masks.AUGMENTATION), (images.shape[1], 6))
    angle, zoom, stretch, shear, right, down = ((draws * 2 - 1) * strength[:, None, None]).flatten(0, 1).unbind(1)
    cos, sin = (0.2 * angle).cos() * (1 + 0.12 * zoom), (0.2 * angle).sin()
    theta = torch.stack([cos * (1 + 0.08 * stretch), 0.15 * shear - sin, 0.14 * right, sin, cos, 0.14 * down], 1)
    flat = images.flatten(0, 1)
    grid = functional.affine_grid(theta.view(-1, 2, 3), list(flat.shape), align_corners=False)
    warped = functional.grid_sample(flat, grid, padding_mode="border", align_corners=False)
    return torch.where(strength.view(-1, 1, 1, 1, 1) > 0, warped.view_as(images), images)


def flip_and_crop(images: Tensor, strength: Tensor, key: Tensor) -> Tensor:
    """As `warp`, for photos: mirrors half of them, and shifts each by whole pixels, reflecting it at its edges.

    At strength 1 the shifts reach an eighth of the side, as CIFAR's usual 4 pixels of 32 do.
    """
    flip, right, down = masks.uniform(masks.derive(key, masks.AUGMENTATION), (images.shape[1], 3)).unbind(2)

    def sources(side: int, draws: Tensor) -> Tensor:
        """For each place along one axis, the place that it is copied from: [K, B, side]."""
        reach = (strength[:, None] * side / 8).round()
        places = torch.arange(side, device=images.device) + ((draws * (2 * reach + 1)).floor() - reach)[..., None]
        return (side - 1 - (side - 1 - places.abs()).abs()).clamp_min(0).long()

    rows, columns = sources(images.shape[3], down), sources(images.shape[4], right)
    columns = torch.where(((flip < 0.5) & (strength[:, None] > 0))[..., None], columns.flip(2), columns)
    places = (rows[..., None] * images.shape[4] + columns[:, :, None]).flatten(2)
    return images.flatten(3).gather(3, places[:, :, None].expand(-1, -1, images.shape[2], -1)).view_as(images)


KINDS = {True: warp, "photo": flip_and_crop}  # by the value of `params.augment`
