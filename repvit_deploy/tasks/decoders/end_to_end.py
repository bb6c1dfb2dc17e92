"""An end-to-end head: batch x k x (box, score, class, extra values), selected by the model's own top-k."""

from dataclasses import replace

from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.tasks.decoders.base import OutputSample
from repvit_deploy.tasks.decoders.rows import (
    RowDecoder,
    has_corner_coordinates,
    has_normalized_coordinates,
    has_top_k_rows,
)
from repvit_deploy.tasks.registry import create_detection_task


class EndToEndDecoder(RowDecoder):
    name = "end-to-end"
    match_order = 2
    has_top_k = True

    @classmethod
    def match_outputs(cls, spec: ModelSpec, sample: OutputSample) -> ModelSpec | None:
        if not has_top_k_rows(spec, sample):
            return None
        output = sample.outputs[0]
        # Rotated boxes always have a center and a size, and are not converted to corners.
        is_rotated = create_detection_task(spec).has_rotated_boxes
        return replace(
            spec,
            class_count=spec.class_count or int(output[..., 5].max()) + 1,
            has_centered_boxes=not (is_rotated or has_corner_coordinates(output)),
            has_normalized_boxes=has_normalized_coordinates(output),
        )
