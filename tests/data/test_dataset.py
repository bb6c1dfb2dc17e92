import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import save_images
from PIL import Image

from repvit_deploy import UserError
from repvit_deploy.core.spec import ModelSpec, Preprocessing
from repvit_deploy.data.dataset import open_dataset
from repvit_deploy.data.labels import load_labels

SPEC = ModelSpec("detect", (64, 64), class_count=2, preprocessing=Preprocessing("letterbox"))


def load_image(path):
    return next(open_dataset(path).load_preprocessed_images([path], SPEC))


@pytest.mark.parametrize(
    "text",
    [
        "train: images/train\nval: images/val\nnames: [a, b]",
        "\ufefftrain: images\\train\r\nval: images\\val\r\nnames:\r\n  0: a\r\n",
        "train: ../images/train\nval: ../images/val",
        "path: ../set\ntrain: [images/train]\nval: val.txt\ntest:",
        "path: /gone/with/the/machine\ntrain: images/train\nval: images/val\ndownload: rm -r .",
    ],
)
def test_data_yaml_variants_resolve_to_the_same_splits(text):
    train_directory = save_images(Path("set/images/train"), 3)
    val_directory = save_images(Path("set/images/val"), 2)
    Path("set/val.txt").write_text("\ufeff./images/val/0.png\r\n\r\nimages/val/1.png\r\n")
    Path("set/data.YAML").write_bytes(text.encode())
    dataset = open_dataset(Path("set/data.YAML"))
    for paths, directory in ((dataset.calibration, train_directory), (dataset.held_out, val_directory)):
        assert {path.resolve() for path in paths} == set(directory.resolve().iterdir())


def test_calibration_and_held_out_images_are_disjoint():
    save_images(Path("all"), 6)
    Path("data.yaml").write_text("train: all\nval: all")
    dataset = open_dataset(Path("data.yaml"))
    assert len(dataset.calibration) == 3 and len({*dataset.calibration, *dataset.held_out}) == 6


def test_image_formats_decode_to_the_same_pixels():
    gray = np.random.default_rng(0).integers(0, 256, (32, 64), dtype=np.uint8)
    image = Image.fromarray(gray)
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation tag
    image.save("gray.png")
    image.convert("RGBA").save("alpha.PNG")
    image.convert("P").save("palette.png")
    Image.fromarray(gray.astype(np.uint16) * 257).save("16-bit.png")
    image.transpose(Image.Transpose.ROTATE_90).save("rotated.png", exif=exif)
    for path in Path().iterdir():
        np.testing.assert_array_equal(load_image(path).pixels[16:48], gray[..., None].repeat(3, 2))


def test_non_image_files_are_ignored_and_corrupt_images_are_reported(checkpoint, cli):
    save_images(Path("data/nested/deep"), 2)
    for name in ("notes.txt", "._0.png", "corrupt.jpg"):
        Path("data", name).write_text("not an image")
    output = cli("fuse", checkpoint, "--data", "data")
    assert "2 real images" in output and "Skipped 1 unreadable image, such as data/corrupt.jpg" in output


def test_load_labels_accepts_missing_and_empty_files_and_rejects_pixel_coordinates():
    image = load_image(save_images(Path("images"), 1, (32, 64)) / "0.png")

    def load_rows():
        (labels,) = load_labels([image.path], SPEC, open_dataset(Path("images")))
        return [[*label.map_to_pixels(image.content_region).box, label.class_id] for label in labels]

    assert load_rows() == []
    label_path = Path("labels/0.txt")
    label_path.parent.mkdir()
    label_path.write_text("\n")
    assert load_rows() == []
    label_path.write_text("\ufeff1 0.5 0.5 0.5 0.5\r\n0 0 0 1 0 1 1\r\n")
    assert load_rows() == [[16, 24, 48, 40, 1], [0, 16, 64, 48, 0]]
    label_path.write_text("0 10 10 20 20")
    with pytest.raises(UserError, match="line 1"):
        load_rows()


def save_labeled_dataset(directory, count=4, line="0 0.5 0.5 0.5 0.5"):
    Path(directory, "labels/val").mkdir(parents=True)
    for image in save_images(Path(directory, "images/val"), count).iterdir():
        Path(directory, "labels/val", f"{image.stem}.txt").write_text(line)


def load_dataset_labels(config):
    Path("data.yaml").write_text(config)
    dataset = open_dataset(Path("data.yaml"))
    return dataset, load_labels(dataset.validation, SPEC, dataset)


def test_path_resolves_in_ultralytics_datasets_directory_and_missing_train_is_reported(monkeypatch, tmp_path):
    save_labeled_dataset("store/cells")
    Path("config/Ultralytics").mkdir(parents=True)
    Path("config/Ultralytics/settings.json").write_text(json.dumps({"datasets_dir": str(tmp_path / "store")}))
    monkeypatch.setenv("YOLO_CONFIG_DIR", "config")
    dataset, labels = load_dataset_labels("path: cells\ntrain: images/train\nval: images/val")
    assert [len(rows) for rows in labels] == [1] * 4 and len(dataset.calibration) == 2
    assert "`train` of data.yaml does not exist" in dataset.get_notes()[0]


@pytest.mark.parametrize("link", ["val", "images/val"])
def test_labels_are_found_through_a_symlinked_split(link):
    save_labeled_dataset("target")
    Path(link).parent.mkdir(exist_ok=True)
    Path(link).symlink_to(Path("target/images/val").resolve())
    assert [len(rows) for rows in load_dataset_labels(f"val: {link}")[1]] == [1] * 4


@pytest.mark.parametrize(
    "keypoints,config_line", [("0.1 0.1 1 0.9 0.9 1", ""), ("0.1 0.1 0.9 0.9", "kpt_shape: [2, 2]")]
)
def test_pose_labels_are_read_as_boxes_for_a_detector(keypoints, config_line):
    save_labeled_dataset(".", line=f"0 0.5 0.5 0.5 0.5 {keypoints}")
    assert load_dataset_labels(f"val: images/val\n{config_line}")[1][0][0].box.tolist() == [0.25, 0.25, 0.75, 0.75]


def test_corrupt_labels_are_reported_and_a_majority_is_rejected():
    save_labeled_dataset(".")
    Path("labels/val/2.txt").write_text("0 0.5 oops")
    Path("images/val/phone.HEIC").write_bytes(b"ftypheic")
    dataset, labels = load_dataset_labels("val: images/val")
    assert sum(rows is None for rows in labels) == 1
    image_note, label_note = dataset.get_notes()
    assert "1 unreadable image" in image_note and "phone.HEIC" in image_note and "2.txt, line 1" in label_note
    for index in range(2):
        Path(f"labels/val/{index}.txt").write_text("0 10 10 20 20")
    with pytest.raises(UserError, match="Most label files"):
        load_dataset_labels("val: images/val")


def compute_fingerprint(path):
    return open_dataset(Path(path)).compute_fingerprint()


def test_fingerprint_is_independent_of_location_and_file_times():
    shutil.copytree(save_images(Path("original"), 3), "copy")
    os.utime("copy/0.png", (0, 0))
    assert compute_fingerprint("copy") == compute_fingerprint("original")


@pytest.mark.parametrize("changed_file", ["images/val/1.png", "labels/val/1.txt"])
def test_fingerprint_detects_changed_content_with_equal_size_and_mtime(changed_file):
    save_labeled_dataset(".")
    original_fingerprint = compute_fingerprint("images")
    path = Path(changed_file)
    status = path.stat()
    path.write_bytes(path.read_bytes()[:-1] + b"6")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert compute_fingerprint("images") != original_fingerprint


def test_fingerprint_detects_a_renamed_class_directory():
    for name in ("cat", "dog"):
        save_images(Path("pets", name), 2)
    original_fingerprint = compute_fingerprint("pets")
    Path("pets/dog").rename("pets/fox")
    assert compute_fingerprint("pets") != original_fingerprint


def test_fingerprint_is_computed_once_per_dataset():
    dataset = open_dataset(save_images(Path("images"), 2))
    fingerprint = dataset.compute_fingerprint()
    shutil.rmtree("images")
    assert dataset.compute_fingerprint() == fingerprint
