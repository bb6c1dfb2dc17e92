"""How many images and objects an accuracy verdict requires."""

import math

from repvit_deploy.evaluation.accuracy.validator import MAX_VALIDATION_IMAGES
from repvit_deploy.tasks.base import Predictions, Task

MIN_VALIDATION_IMAGES = 10


def find_sample_shortage(task: Task, reference: Predictions, max_drop: float, view_count: int = 1) -> str | None:
    """Return a message if one wrong result would cost more than `max_drop` points, and otherwise None.

    `reference` has the predictions of the reference model. Each image is evaluated in `view_count` views.
    """
    sample_count, sample_kind = len(reference), "images"
    required_count = MIN_VALIDATION_IMAGES
    if sample_count >= required_count:
        samples = task.count_samples(reference)
        if samples is None:
            return None
        sample_count, sample_kind = samples
        required_count = math.ceil(min(100 / max(max_drop, 1e-9), MAX_VALIDATION_IMAGES) / view_count)
    if sample_count >= required_count:
        return None
    return (
        f"--max-drop {max_drop:g} requires at least {required_count} held-out {sample_kind}, "
        f"but --data has {sample_count}."
    )


def find_image_shortage(distinct_count: int, readable_count: int, unreadable_count: int) -> str | None:
    """Return a phrase if a comparison of files has too few images to accept any of them, and otherwise None."""
    if distinct_count < MIN_VALIDATION_IMAGES:
        return (
            f"has too few images: at least {MIN_VALIDATION_IMAGES} must be readable, distinct and not blank, "
            f"and --data has {distinct_count}"
        )
    if unreadable_count > readable_count:
        return f"has too few images: {unreadable_count} of {readable_count + unreadable_count} in --data are unreadable"
    return None
