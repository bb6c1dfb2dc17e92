"""A short training loop on generated scenes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from repvit_deploy.demo.detector import STRIDE
from repvit_deploy.demo.shapes import Scene

_BATCH_SIZE = 16


def create_image_batch(scenes: list[Scene]) -> Tensor:
    """Return the images of `scenes` as an NCHW float tensor in [0, 1]."""
    return torch.from_numpy(np.stack([pixels for pixels, _ in scenes])).permute(0, 3, 1, 2).contiguous() / 255


def train_model(
    model: nn.Module, scenes: list[Scene], compute_loss: Callable[[list[Scene]], Tensor], step_count: int
) -> nn.Module:
    """Train `model` on `step_count` random batches of `scenes`, and return it in eval mode."""
    model.train().requires_grad_()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=step_count)
    for _ in range(step_count):
        batch = [scenes[index] for index in torch.randint(len(scenes), (_BATCH_SIZE,))]
        compute_loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model.eval()


def compute_detection_loss(model: nn.Module, scenes: list[Scene]) -> Tensor:
    """Return the score loss plus the box loss. A shape is assigned to each cell within 0.75 strides of its center."""
    images = create_image_batch(scenes)
    image_size = images.shape[-1]
    predictions = model(images).transpose(1, 2)
    labels = torch.from_numpy(np.stack([scene_labels for _, scene_labels in scenes]))
    coordinates = torch.arange(STRIDE / 2, image_size, STRIDE)
    cell_centers = torch.cartesian_prod(coordinates, coordinates).flip(1)
    boxes = labels[..., 1:] * image_size
    distances = (cell_centers[None, :, None] - boxes[:, None, :, :2]).abs().amax(-1)
    image_indices, cell_indices, shape_indices = (distances < 0.75 * STRIDE).nonzero(as_tuple=True)
    target_scores = torch.zeros_like(predictions[..., 4:])
    target_scores[image_indices, cell_indices, labels[image_indices, shape_indices, 0].long()] = 1
    score_loss = nn.functional.binary_cross_entropy(predictions[..., 4:], target_scores)
    box_loss = nn.functional.l1_loss(predictions[image_indices, cell_indices, :4], boxes[image_indices, shape_indices])
    return 5 * score_loss + box_loss / STRIDE
