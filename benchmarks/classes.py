"""Measure how `--classes` differs from filtering the predictions of the full model, as Ultralytics' `classes=` does.

python benchmarks/classes.py model.pt images/ person dog,person [--code head.py]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import repvit_deploy as rd
from repvit_deploy.data.image_paths import list_images

MAX_BOX_ERROR = 0.01  # in pixels


def count_unmatched_boxes(boxes: np.ndarray, other_boxes: np.ndarray) -> int:
    errors = np.abs(boxes[:, None] - other_boxes).max(axis=2)
    return int((errors > MAX_BOX_ERROR).all(axis=1).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("images", type=Path)
    parser.add_argument("class_lists", nargs="+")
    parser.add_argument("--code")
    arguments = parser.parse_args()
    image_paths = list_images(arguments.images)
    with tempfile.TemporaryDirectory() as directory:
        full_run = rd.export_model(arguments.checkpoint, code=arguments.code, out=directory)
        full_predictions = rd.Predictor(full_run.path, threads=1).predict_batch(image_paths)
        print("| Classes | Operations | Filtered detections | Added | Missing |\n|---|--:|--:|--:|--:|")
        for class_list in arguments.class_lists:
            run = rd.export_model(arguments.checkpoint, code=arguments.code, classes=class_list, out=directory)
            predictions = rd.Predictor(run.path, threads=1).predict_batch(image_paths)
            filtered_count = added_count = missing_count = 0
            for full_prediction, prediction in zip(full_predictions, predictions, strict=True):
                for class_id, original_id in enumerate(run.manifest.settings.classes):
                    filtered_boxes = full_prediction.boxes[full_prediction.class_ids == original_id]
                    boxes = prediction.boxes[prediction.class_ids == class_id]
                    filtered_count += len(filtered_boxes)
                    added_count += count_unmatched_boxes(boxes, filtered_boxes)
                    missing_count += count_unmatched_boxes(filtered_boxes, boxes)
            flop_ratio = run.manifest.fuse.fused.flops / full_run.manifest.fuse.fused.flops
            print(f"| `{class_list}` | {flop_ratio:.1%} | {filtered_count} | {added_count} | {missing_count} |")


if __name__ == "__main__":
    main()
