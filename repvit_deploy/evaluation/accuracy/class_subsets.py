"""Compare a file that --classes has restricted with a model that has more classes, on the classes that both have."""

from collections import Counter

import numpy as np

from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.inference.model_file import ModelFile, translate_runtime_errors
from repvit_deploy.inference.predictor import Predictor
from repvit_deploy.tasks.class_selection import select_output_classes


def has_class_names(spec: ModelSpec) -> bool:
    """Return False if the classes have no names, or only their indices as names."""
    class_ids = spec.original_class_ids or range(len(spec.class_names))
    return any(
        name not in (str(index), f"class{index}") for index, name in zip(class_ids, spec.class_names, strict=False)
    )


def find_subset_ids(spec: ModelSpec, subset: ModelSpec) -> tuple[int, ...] | None:
    """Return the index in `spec` of each class of `subset`, or None unless --classes made `subset` a part of `spec`."""
    if subset.original_class_ids is None or subset.task != spec.task:
        return None
    original_ids = list(spec.original_class_ids or range(spec.class_count))
    if not (has_class_names(spec) and has_class_names(subset)):
        has_same_origin = (spec.original_class_count or spec.class_count) == subset.original_class_count
        if not has_same_origin or not set(subset.original_class_ids) <= set(original_ids):
            return None
        return tuple(map(original_ids.index, subset.original_class_ids))
    if Counter(subset.class_names) - Counter(spec.class_names):
        return None
    ids_by_class = {key: index for index, key in enumerate(zip(spec.class_names, original_ids, strict=True))}
    # The original index distinguishes two classes that have one name.
    classes = zip(subset.class_names, subset.original_class_ids, strict=True)
    return tuple(ids_by_class.get((name, index), spec.class_names.index(name)) for name, index in classes)


def restrict_spec(spec: ModelSpec, other: ModelSpec) -> ModelSpec:
    """Return `spec` with only the classes of `other`, if --classes made those a subset, and otherwise `spec` itself."""
    class_ids = find_subset_ids(spec, other)
    return spec if class_ids is None else spec.select_classes(class_ids)


def load_restricted_predictor(model_file: ModelFile, other: ModelSpec, thread_count: int) -> Predictor:
    """Load `model_file` with the classes of `restrict_spec`."""
    spec = model_file.require_spec()
    class_ids = find_subset_ids(spec, other)
    if class_ids is None or class_ids == tuple(range(spec.class_count)):
        return Predictor.from_model_file(model_file, thread_count)
    runner = model_file.create_runner(thread_count, strict_precision=True)

    def run_model(batch: np.ndarray) -> Outputs:
        with translate_runtime_errors(model_file.name):
            primary_output, *other_outputs = runner(batch)
        return [select_output_classes(primary_output, spec, class_ids), *other_outputs]

    return Predictor.from_function(spec.select_classes(class_ids), run_model)
