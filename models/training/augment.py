"""Random affine warps, on the device."""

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
