"""The labels of a model that --classes has restricted, and its comparison with a model that has more classes."""

from pathlib import Path

import numpy as np
import pytest

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.classes import ClassMapper, infer_labels_from_directories
from repvit_deploy.evaluation.accuracy.class_subsets import find_subset_ids
from repvit_deploy.evaluation.accuracy.model_comparison import find_spec_incompatibility
from repvit_deploy.tasks.class_selection import select_output_classes

NAMES = ("person", "car", "cat", "dog")


def create_spec(names=NAMES, task="detect", head="raw"):
    return ModelSpec(task, (32, 32), head=head, class_count=4, class_names=names)


@pytest.mark.parametrize(
    "class_ids,dataset_names,expected_ids",
    [
        ((3, 0), NAMES, [1, None, None, 0]),
        ((3, 0), (), [1, None, None, 0]),
        ((3, 0), ("dog", "helmet"), [0, None]),
        ((3, 0), ("person", "automobile", "cat", "hound"), [1, None, None, 0]),
        ((2,), (), [None, None, 0, None]),
        ((2,), ("class0", "class1", "class2", "class3"), [None, None, 0, None]),
        ((2,), ("cat", "car", "person", "dog"), [0, None, None, None]),
    ],
)
def test_labels_of_removed_classes_are_dropped(class_ids, dataset_names, expected_ids):
    mapper = ClassMapper(dict(enumerate(dataset_names)), create_spec().select_classes(class_ids))
    assert [mapper.map_class(index) for index in range(len(expected_ids))] == expected_ids


def test_single_retained_class_does_not_absorb_labels_of_another_model():
    mapper = ClassMapper({0: "platelet", 1: "red cell"}, create_spec().select_classes((0,)))
    with pytest.raises(UserError, match="are not the model's"):
        mapper.map_class(0)


@pytest.mark.parametrize("names,expected_labels", [(NAMES, [None, None, 0, 1]), ((), [1, None, None, 0])])
def test_class_directories_of_removed_classes_have_no_label(names, expected_labels):
    paths = [Path(name, "image.jpg") for name in sorted(NAMES)]
    spec = create_spec(names, "classify", "classifier").select_classes((3, 0))
    assert infer_labels_from_directories(paths, spec) == expected_labels


@pytest.mark.parametrize("names", [NAMES, ()])
def test_subset_is_comparable_with_superset_only(names):
    spec = create_spec(names)
    subset = spec.select_classes((3, 0))
    assert find_subset_ids(spec, subset) == (3, 0)
    assert find_spec_incompatibility(spec, subset) is None
    assert find_spec_incompatibility(subset, spec) is None
    assert "differ" in find_spec_incompatibility(subset, spec.select_classes((3, 1)))


def test_subset_is_matched_by_name_in_another_checkpoint():
    assert find_subset_ids(create_spec(NAMES[::-1]), create_spec().select_classes((3, 0))) == (0, 3)


def test_rows_of_removed_classes_become_padding():
    rows = np.array([[[1, 1, 2, 2, 0.5, 3], [1, 1, 3, 3, 0.5, 1], [1, 1, 4, 4, 0.5, 0]]], np.float32)
    selected_rows = select_output_classes(rows, create_spec(head="nms"), (3, 0))
    assert selected_rows.tolist() == [[[1, 1, 2, 2, 0.5, 0], [0] * 6, [1, 1, 4, 4, 0.5, 1]]]
