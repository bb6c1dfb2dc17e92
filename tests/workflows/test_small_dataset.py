"""INT8 and pruning on 219 training and 72 validation images with one object each."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from repvit_deploy import export_model
from repvit_deploy.demo.shapes import CLASS_NAMES, generate_scenes
from repvit_deploy.frontend.pruning import search_setup
from repvit_deploy.workflows.export import precision


def save_small_dataset():
    scenes = generate_scenes(219 + 72, 64, seed=5, shape_count=1)
    for split, split_scenes in (("train", scenes[:219]), ("val", scenes[219:])):
        for directory in ("images", "labels"):
            Path(directory, split).mkdir(parents=True)
        for index, (pixels, rows) in enumerate(split_scenes):
            Image.fromarray(pixels).save(f"images/{split}/{index}.png")
            np.savetxt(f"labels/{split}/{index}.txt", rows, "%g")
    Path("data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {CLASS_NAMES}")


@pytest.mark.slow
def test_small_dataset_is_pruned_and_quantized_without_its_withheld_images(detector, cli, monkeypatch):
    selections, distillation_paths = [], set()
    select_images, iterate_training_images = precision.select_images, search_setup.iterate_training_images

    def record_selection(*arguments):
        selections.append(select_images(*arguments))
        return selections[-1]

    def record_training_images(*arguments):
        for image in iterate_training_images(*arguments):
            distillation_paths.add(image.path)
            yield image

    monkeypatch.setattr(precision, "select_images", record_selection)
    monkeypatch.setattr(search_setup, "iterate_training_images", record_training_images)
    save_small_dataset()
    options = ["--data", "data.yaml", "--out", "run", "--prune", "--prune-seconds", 30, "--precision", "int8"]
    output = cli("export", detector.checkpoint_path, *options)
    assert "73 withheld from the training split" in output and "95% interval of the loss" in output

    (selection,) = selections
    assert (len(selection.held_out.paths), len(distillation_paths)) == (145, 146)
    assert set(selection.held_out.paths).isdisjoint({*selection.calibration.paths, *distillation_paths})
    run = export_model("run", data="data.yaml", prune=True, precision="int8")
    accuracy = run.manifest.artifacts[run.path.name].onnx.int8.accuracy
    assert accuracy.drop_interval[0] <= accuracy.drop <= min(accuracy.drop_interval[1], 1)
    assert (accuracy.withheld_image_count, accuracy.view_count) == (73, 3)
