"""The exports of annotation tools. Each labels image `<index>.png` with one box of class `index % 3`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from repvit_deploy import UserError
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.classes import ClassMapper
from repvit_deploy.data.dataset import open_dataset
from repvit_deploy.data.labels import load_labels

SPEC = ModelSpec("detect", (64, 64), class_count=3, class_names=("cat", "ant", "bee"))
SORTED_NAMES = sorted(SPEC.class_names)
BOX = [0.25, 0.25, 0.5, 0.75]
TRAIN, VAL = range(3), range(3, 7)


def write_file(path, text, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding)


def write_images(directory, indices):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for index in indices:
        Image.new("L", (40, 20), index).save(f"{directory}/{index}.png")


def write_yolo_split(image_directory, label_directory, indices):
    write_images(image_directory, indices)
    for index in indices:
        class_id = SORTED_NAMES.index(SPEC.class_names[index % 3])
        write_file(f"{label_directory}/{index}.txt", f"{class_id} 0.375 0.5 0.25 0.5\n")


def write_coco_split(image_directory, json_path, indices, prefix="", **annotation_fields):
    """The categories are Roboflow's: a parent, then the classes, here with non-contiguous ids."""
    write_images(image_directory, indices)
    category_ids = dict(zip(SORTED_NAMES, (1, 7, 90), strict=True))
    categories = [{"id": value, "name": name, "supercategory": "bee"} for name, value in category_ids.items()]
    content = {
        "categories": [{"id": 0, "name": "bee", "supercategory": "none"}, *categories],
        "images": [{"id": index, "file_name": f"{prefix}{index}.png", "width": 40, "height": 20} for index in indices],
        "annotations": [
            {"id": 0, "image_id": index, "category_id": category_ids[SPEC.class_names[index % 3]]}
            | {"bbox": [10, 5, 10, 10], "segmentation": [], **annotation_fields}
            for index in indices
        ],
    }
    write_file(json_path, json.dumps(content))
    return content


def write_cvat_ultralytics():
    for subset, indices in (("default", TRAIN), ("Validation", VAL)):
        write_yolo_split(f"set/images/{subset}", f"set/labels/{subset}", indices)
        write_file(f"set/{subset}.txt", "".join(f"data/images/{subset}/{index}.png\n" for index in indices))
    write_file("set/data.yaml", f"default: default.txt\nValidation: Validation.txt\nnames: {SORTED_NAMES}\npath: .")


def write_cvat_darknet():
    for subset, indices in (("train", TRAIN), ("valid", VAL)):
        write_yolo_split(f"set/obj_{subset}_data", f"set/obj_{subset}_data", indices)
        write_file(f"set/{subset}.txt", "".join(f"data/obj_{subset}_data/{index}.png\n" for index in indices))
    write_file("set/obj.names", "\n".join(SORTED_NAMES))
    write_file("set/obj.data", "classes = 3\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names\n")


def write_roboflow_yolo(prefix=".."):
    write_yolo_split("set/train/images", "set/train/labels", TRAIN)
    write_yolo_split("set/valid/images", "set/valid/labels", VAL)
    entries = f"train: {prefix}/train/images\nval: {prefix}/valid/images\ntest: {prefix}/test/images"
    write_file("set/data.yaml", f"{entries}\nnames: {SORTED_NAMES}\nroboflow:\n  version: 1\n")


def write_notebook_yolo():
    write_roboflow_yolo("/content/insects-1")


def write_label_studio_yolo():
    write_yolo_split("set/images", "set/labels", VAL)
    write_file("set/classes.txt", "\r\n".join(SORTED_NAMES) + "\r\n\r\n", "utf-16")


def write_labelimg_yolo():
    write_yolo_split("set/images/batch", "set/images/batch", VAL)
    Path("set/images/batch/3.txt").rename("set/images/batch/3.TXT")
    write_file("set/images/batch/classes.txt", "\n".join(SORTED_NAMES))


def write_roboflow_coco():
    for split, indices in (("train", TRAIN), ("valid", VAL), ("test", range(7, 9))):
        write_coco_split(f"set/{split}", f"set/{split}/_annotations.coco.json", indices)


def write_label_studio_coco():
    write_coco_split("set/images", "set/result.json", VAL, prefix="..\\..\\media\\upload\\4\\")


def write_official_coco():
    for split, indices in (("train2017", TRAIN), ("val2017", VAL)):
        write_coco_split(f"set/{split}", f"set/annotations/instances_{split}.json", indices)
        keypoints_path = f"set/annotations/person_keypoints_{split}.json"
        write_coco_split(f"set/{split}", keypoints_path, indices, bbox=[0, 0, 9, 9], keypoints=[20, 5, 2, 0, 0, 0])
        write_file(f"set/annotations/captions_{split}.json", '{"images": [], "annotations": [{"image_id": 1}]}')


def write_cvat_coco():
    for subset, indices in (("Train", TRAIN), ("Validation", VAL)):
        write_coco_split(f"set/images/{subset}", f"set/annotations/instances_{subset}.json", indices)


def write_split_coco():
    for name, indices in (("all", range(7)), ("train", TRAIN), ("test", VAL)):
        write_coco_split("set/photos", f"set/{name}.json", indices)


def get_indices(paths):
    return sorted(int(path.stem) for path in paths)


def load_validation_labels(source, spec=SPEC):
    dataset = open_dataset(Path(source))
    return dataset, load_labels(sorted(dataset.validation), spec, dataset)


@pytest.mark.parametrize(
    "write_export,source,has_train",
    [
        (write_cvat_ultralytics, "set/data.yaml", True),
        (write_cvat_ultralytics, "set", True),
        (write_cvat_ultralytics, ".", True),
        (write_cvat_ultralytics, "set/Validation.txt", False),
        (write_cvat_darknet, "set/obj.data", True),
        (write_cvat_darknet, "set", True),
        (write_cvat_darknet, "set/obj_valid_data", False),
        (write_roboflow_yolo, "set", True),
        (write_roboflow_yolo, "set/valid/images", False),
        (write_notebook_yolo, "set/data.yaml", True),
        (write_label_studio_yolo, "set", False),
        (write_label_studio_yolo, "set/images", False),
        (write_labelimg_yolo, "set", False),
        (write_roboflow_coco, "set", True),
        (write_roboflow_coco, "set/valid", False),
        (write_roboflow_coco, "set/valid/_annotations.coco.json", False),
        (write_label_studio_coco, "set", False),
        (write_label_studio_coco, "set/images", False),
        (write_label_studio_coco, "set/result.json", False),
        (write_official_coco, "set", True),
        (write_official_coco, "set/val2017", False),
        (write_official_coco, "set/annotations/instances_val2017.json", False),
        (write_cvat_coco, "set", True),
        (write_cvat_coco, "set/annotations/instances_Validation.json", False),
        (write_split_coco, "set", True),
    ],
)
def test_export_layout_gives_its_splits_and_labels(write_export, source, has_train):
    write_export()
    dataset, all_labels = load_validation_labels(source)
    assert get_indices(dataset.validation) == list(VAL)
    if has_train:
        assert get_indices(dataset.calibration) == list(TRAIN)
    actual = [[(label.class_id, label.box.tolist()) for label in labels] for labels in all_labels]
    assert actual == [[(index % 3, BOX)] for index in VAL]
    assert dataset.get_notes() == []


def test_roboflow_export_without_a_validation_split_evaluates_train():
    write_roboflow_yolo()
    shutil.rmtree("set/valid")
    dataset = open_dataset(Path("set"))
    assert get_indices(dataset.validation) == list(TRAIN) and "`val` of" in dataset.get_notes()[0]


def test_coco_classes_are_ordered_by_id_for_a_model_without_names():
    write_roboflow_coco()
    _, all_labels = load_validation_labels("set", replace(SPEC, class_names=()))
    assert [SORTED_NAMES[labels[0].class_id] for labels in all_labels] == ["cat", "ant", "bee", "cat"]


def test_pose_model_reads_the_coco_keypoint_file():
    write_official_coco()
    _, all_labels = load_validation_labels("set", replace(SPEC, task="pose", keypoint_shape=(2, 3)))
    assert all_labels[0][0].map_to_pixels((0, 8, 80, 40)).keypoints.tolist() == [[40, 18, 2], [0, 8, 0]]
    with pytest.raises(UserError, match="has 2 keypoints, and the model 17"):
        load_validation_labels("set", replace(SPEC, task="pose", keypoint_shape=(17, 3)))


def load_coco_label(**annotation_fields):
    """Return a label with `annotation_fields`, from a file whose other annotations are plain boxes."""
    content = write_coco_split("set", "set/result.json", VAL)
    content["annotations"][0] |= annotation_fields
    write_file("set/result.json", json.dumps(content))
    dataset, all_labels = load_validation_labels("set")
    return all_labels[0][0] if all_labels[0] else dataset.get_notes()[0]


RLE_COUNTS = [205, *[10, 10] * 9, 10, 405]  # columns 10 to 19 of rows 5 to 14


@pytest.mark.parametrize(
    "segmentation",
    [
        [[10, 5, 20, 5, 20, 15, 10, 15]],
        [[10, 5, 15, 5, 15, 15, 10, 15], [15, 5, 20, 5, 20, 15, 15, 15], [1, 1]],
        {"size": [20, 40], "counts": RLE_COUNTS},
        {"size": [20, 40], "counts": "]6::00000000000000000[<"},
    ],
)
def test_coco_mask_forms_render_the_same_pixels(segmentation):
    label = load_coco_label(segmentation=segmentation, bbox=[])
    expected = np.zeros((40, 40), bool)
    expected[15:25, 10:20] = True
    assert label.box.tolist() == BOX
    np.testing.assert_array_equal(label.map_to_pixels((0, 10, 40, 20)).render_mask((40, 40)), expected)


def test_coco_crowd_is_flagged_unless_cvat_marks_an_rle_with_it():
    mask = {"segmentation": {"size": [20, 40], "counts": RLE_COUNTS}, "iscrowd": 1}
    assert load_coco_label(**mask).is_crowd
    assert not load_coco_label(**mask, attributes={"occluded": False}).is_crowd


def test_cvat_rotation_is_clockwise_in_pixels():
    label = load_coco_label(bbox=[15, 8, 10, 4], attributes={"rotation": 90}).map_to_pixels((0, 0, 40, 20))
    np.testing.assert_allclose(label.corners, [[22, 5], [22, 15], [18, 15], [18, 5]])
    np.testing.assert_allclose(label.box, [18, 5, 22, 15])


@pytest.mark.parametrize(
    "fields,message",
    [
        ({"bbox": [1, 2, 3]}, "`bbox` must be"),
        ({"bbox": [100, 2, 3, 4]}, "outside the image"),
        ({"bbox": [None, 2, 3, 4]}, "outside the image"),
        ({"category_id": 5}, "`category_id` 5"),
        ({"segmentation": {"size": [20, 40], "counts": [5, 9999]}}, "do not sum"),
        ({"segmentation": {"size": [2, 4], "counts": "]6::00000000000000000[<"}}, "3.png"),
    ],
)
def test_corrupt_coco_annotation_excludes_its_image(fields, message):
    assert message in load_coco_label(**fields)


def test_coco_image_size_is_read_if_absent_and_must_match_the_exif_rotation():
    content = write_coco_split("set", "set/result.json", VAL)
    content["images"][0] |= {"width": None, "height": None}
    write_file("set/result.json", json.dumps(content))
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation tag
    Image.new("L", (40, 20)).save("set/4.png", exif=exif)
    dataset, all_labels = load_validation_labels("set")
    assert all_labels[0][0].box.tolist() == BOX
    assert all_labels[1] is None and "EXIF" in dataset.get_notes()[0]


def test_images_that_coco_and_the_directory_do_not_share_are_reported():
    write_label_studio_coco()
    Path("set/images/3.png").rename("set/images/9.png")
    dataset = open_dataset(Path("set"))
    assert get_indices(dataset.validation) == [4, 5, 6]
    missing_note, unlisted_note = dataset.get_notes()
    assert "3.png" in missing_note and "9.png" in unlisted_note
    for index in (4, 5, 6):
        Path(f"set/images/{index}.png").unlink()
    for source in ("set", "set/result.json"):
        with pytest.raises(UserError, match="None of the images of"):
            open_dataset(Path(source))


def test_ambiguous_annotation_files_are_rejected():
    write_label_studio_coco()
    shutil.copy("set/result.json", "set/result-old.json")
    with pytest.raises(UserError, match="both label"):
        load_validation_labels("set")
    for name, class_names in (("first", "ant\nbee\ncat"), ("second", "bee\nant\ncat")):
        write_yolo_split(f"both/{name}/images", f"both/{name}/labels", VAL)
        write_file(f"both/{name}/classes.txt", class_names)
    with pytest.raises(UserError, match="list different classes"):
        open_dataset(Path("both"))


@pytest.mark.parametrize("label_path", ["Annotations/3.xml", "annotations.xml", "images/3.json", "labels/a1-3.txt"])
def test_unrecognized_labels_are_reported(label_path):
    write_images("set/images", VAL)
    assert load_validation_labels("set")[0].get_notes() == []
    write_file(f"set/{label_path}", "")
    assert Path(label_path).name in load_validation_labels("set")[0].get_notes()[0]


def test_validation_split_without_label_files_is_reported():
    write_roboflow_yolo()
    Path("set/valid/labels").rename("set/valid/txt")
    assert "none was found for the `val` images" in open_dataset(Path("set")).get_notes()[0]


@pytest.mark.parametrize(
    "task,keypoint_shape,values,field_name,expected",
    [
        ("segment", None, "0 0 .5 0 1 0 1 1 0 1", "polygons", [[[0, 0], [0.5, 0], [1, 0], [1, 1], [0, 1]]]),
        ("obb", None, ".5 0 1 .5 .5 1 0 .5 12", "corners", [[0.5, 0], [1, 0.5], [0.5, 1], [0, 0.5]]),
        ("pose", (2, 3), ".5 .5 1 1 .1 .2 2 0 0 0", "keypoints", [[0.1, 0.2, 2], [0, 0, 0]]),
        ("pose", (2, 2), ".5 .5 1 1 .1 .2 -1 -1", "keypoints", [[0.1, 0.2, 1], [-1, -1, 0]]),
    ],
)
def test_yolo_line_keeps_its_geometry(task, keypoint_shape, values, field_name, expected):
    write_images("set", [0])
    write_file("set/0.txt", f"0 {values}\n0 {values}\n")
    _, ((label,),) = load_validation_labels("set", replace(SPEC, task=task, keypoint_shape=keypoint_shape))
    assert np.array(getattr(label, field_name)).tolist() == expected
    assert label.box.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    "dataset_names,model_names,expected",
    [
        (["0", "1", "10", "2"], ["0", "1", "2", "10"], [0, 1, 3, 2]),
        (["a", "A"], ["A", "a"], [1, 0]),
        (["Ka\u0308fer", "hard_hat"], ["Hard hat", "K\u00e4fer"], [1, 0]),
        (["car", "person"], ["person"], [None, 0]),
        (["car", "person"], ["item"], [0, 0]),
        (["car", "dog", "person"], ["person", "car"], [1, None, 0]),
        (["crane", "dog", "crane"], ["crane", "dog", "crane"], [0, 1, 2]),
    ],
)
def test_classes_are_matched_by_name(dataset_names, model_names, expected):
    spec = replace(SPEC, class_count=len(model_names), class_names=tuple(model_names))
    mapper = ClassMapper(dict(enumerate(dataset_names)), spec)
    assert [mapper.map_class(class_id) for class_id in range(len(dataset_names))] == expected
    assert bool(mapper.notes) == (None in expected)


def test_unknown_class_is_rejected_only_if_it_has_objects():
    mapper = ClassMapper({0: "background", 1: "cat"}, SPEC)
    assert mapper.map_class(1) == 0
    with pytest.raises(UserError, match="background are not the model's"):
        mapper.map_class(0)


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(20))


@pytest.mark.parametrize(
    "filename,text,message",
    [
        ("data.yaml", "val: " + "[" * 1000 + "]" * 1000, "nested too deeply"),
        ("data.yaml", ALIAS_BOMB + "val: images\nnames: *a20", "`names`"),
        ("data.yaml", ALIAS_BOMB + "val: *a20", "must be paths"),
        ("data.yaml", "val: &loop [*loop]", "recursive node"),
        ("data.yaml", "val: ~no_such_user_4711/images", "does not exist"),
        ("data.yaml", "val: " + "x" * 5000, "does not exist"),
        ("data.yaml", "val: images\nkpt_shape: [2, 3]\nkpt_oks_sigmas: [0.1]", "`kpt_oks_sigmas`"),
        ("result.json", '{"file_name": ' + "[" * 10**6, "nested too deeply"),
        ("result.json", '{"images": [{"file_name": "3.png"', "not valid JSON"),
        ("result.json", '{"images": [{"file_name": "3.png"}], "annotations": []}', "'id' is missing"),
    ],
    ids=range(10),
)
def test_invalid_file_is_rejected_with_its_cause(filename, text, message):
    write_images("set/images", VAL)
    write_file(f"set/{filename}", text)
    for source in ("set", f"set/{filename}"):
        with pytest.raises(UserError, match=message):
            open_dataset(Path(source))


def test_path_of_an_unknown_user_falls_back_to_the_config_directory():
    write_images("images", VAL)
    write_file("data.yaml", "path: ~no_such_user_4711/insects\nval: images")
    assert get_indices(open_dataset(Path("data.yaml")).validation) == list(VAL)


@pytest.mark.parametrize(
    "write_export,path,old_text,new_text",
    [
        (write_label_studio_yolo, "set/labels/3.txt", "0.375", "0.376"),
        (write_cvat_darknet, "set/obj.names", "ant\nbee", "bee\nant"),
        (write_roboflow_yolo, "set/data.yaml", "names:", "kpt_oks_sigmas: [0.1]\nnames:"),
        (write_roboflow_coco, "set/train/_annotations.coco.json", "[10, 5,", "[11, 5,"),
    ],
)
def test_fingerprint_covers_annotation_files_but_not_their_location(write_export, path, old_text, new_text):
    write_export()
    shutil.copytree("set", "copy")
    fingerprint = open_dataset(Path("copy")).compute_fingerprint()
    assert open_dataset(Path("set")).compute_fingerprint() == fingerprint
    write_file(path, Path(path).read_text().replace(old_text, new_text))
    assert open_dataset(Path("set")).compute_fingerprint() != fingerprint
