import pytest

from repvit_deploy.core.class_list import resolve_class_list
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.options.base import LoadOptions

NAMES = ("person", "traffic light", "tench, Tinca tinca", "crane", "crane", "1", "100", "7", "Dog", "dog")


def resolve_classes(value, names=NAMES):
    return resolve_class_list(LoadOptions.parse({"classes": value}).classes, names, len(NAMES))


@pytest.mark.parametrize(
    "value,expected_ids",
    [
        ("dog,person", (9, 0)),
        ("Dog, Traffic_Light , 3", (8, 1, 3)),
        ('"tench, Tinca tinca",0', (2, 0)),
        (["tench, Tinca tinca", 1], (2, 1)),
        ("100,7", (6, 7)),
        ("name:1,index:1", (5, 1)),
        (0, (0,)),
    ],
)
def test_names_and_indices_resolve_in_order(value, expected_ids):
    assert resolve_classes(value) == expected_ids


@pytest.mark.parametrize(
    "value,expected_message",
    [
        ("persn", "no class named 'persn'. Similar names: person"),
        ("person,0", r"class 0 \(person\) twice"),
        ("crane", "name of classes 3, 4"),
        ("DOG", "name of classes 8, 9"),
        ("1", "Pass index:1 or name:1"),
        ("tench, Tinca tinca", "Class 2 .* double quotes"),
        ("10", "indices are 0 to 9"),
        ("-1", "no class -1"),
        ("dog,,person", "has ''"),
        ("dog\nperson", "one line"),
        ([True], "has True"),
        ([1.5], "has 1.5"),
    ],
)
def test_invalid_class_list_is_rejected(value, expected_message):
    with pytest.raises(UserError, match=expected_message):
        resolve_classes(value)


def test_name_is_rejected_if_checkpoint_has_no_names():
    with pytest.raises(UserError, match="pass indices"):
        resolve_classes("dog", names=())
