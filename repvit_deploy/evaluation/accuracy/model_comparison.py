"""The accuracy of exported files on the same images, relative to the first file. Input sizes and heads can differ."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from repvit_deploy.core.class_list import format_class_names
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import ModelSpec, ProgressCallback, format_count
from repvit_deploy.data.dataset import Dataset
from repvit_deploy.data.images import PreprocessedImage
from repvit_deploy.evaluation.accuracy.assessment import AGREEMENT_METRIC, assess_candidate
from repvit_deploy.evaluation.accuracy.budget import describe_budget_violations, is_excess_within_noise
from repvit_deploy.evaluation.accuracy.class_subsets import (
    find_subset_ids,
    has_class_names,
    load_restricted_predictor,
    restrict_spec,
)
from repvit_deploy.evaluation.accuracy.evaluator import AccuracyEvaluator, Evaluation
from repvit_deploy.evaluation.accuracy.evidence import find_image_shortage
from repvit_deploy.inference.model_file import ModelFile
from repvit_deploy.inference.predictor import Predictor
from repvit_deploy.storage.accuracy import ClassResult, MetricResult
from repvit_deploy.storage.manifest import Accuracy
from repvit_deploy.tasks.decoders import create_decoder


@dataclass(frozen=True)
class AccuracyResult:
    value: float  # in points of the comparison's metric
    drop: float  # relative to the first file
    drop_interval: tuple[float, float] | None
    metrics: dict[str, MetricResult]
    classes: list[ClassResult]
    violations: list[str]  # empty if the file is within the limits
    is_inconclusive: bool  # whether sampling noise can explain every violation


@dataclass(frozen=True)
class AccuracyComparison:
    metric: str
    image_count: int
    results: list[AccuracyResult]  # one for each file
    notes: list[str]
    image_shortage: str | None  # a violation of every file: the images are too few to accept any


def find_incompatibility(baseline: ModelFile, candidate: ModelFile) -> str | None:
    """Return why the accuracy of `candidate` cannot be compared with that of `baseline`, or None if it can."""
    return find_spec_incompatibility(baseline.require_spec(), candidate.require_spec())


def find_spec_incompatibility(baseline: ModelSpec, candidate: ModelSpec) -> str | None:
    if baseline.task != candidate.task:
        return f"their tasks differ: {baseline.task} and {candidate.task}"
    baseline = restrict_spec(baseline, candidate)
    candidate = restrict_spec(candidate, baseline)
    if baseline.class_count and candidate.class_count and baseline.class_count != candidate.class_count:
        return f"their class counts differ: {baseline.class_count} and {candidate.class_count}"
    if has_class_names(baseline) and has_class_names(candidate):
        baseline_names, candidate_names = Counter(baseline.class_names), Counter(candidate.class_names)
        if baseline_names != candidate_names:
            baseline_text = format_class_names(list(baseline_names - candidate_names))
            candidate_text = format_class_names(list(candidate_names - baseline_names))
            return f"their classes differ: only the first has {baseline_text}, and only the second has {candidate_text}"
    elif baseline.original_class_ids != candidate.original_class_ids:
        return f"their --classes differ: {baseline.original_class_ids} and {candidate.original_class_ids}"
    if not create_decoder(baseline).task.is_comparable(create_decoder(candidate).task):
        return "they have different kinds of outputs"
    return None


def compare_accuracy(
    model_files: list[ModelFile], dataset: Dataset, thread_count: int, progress: ProgressCallback, max_drop: float
) -> AccuracyComparison:
    """Evaluate `model_files` by mAP or top-1 if `dataset` has informative labels, and otherwise by agreement.

    Where --classes has restricted a file or the first file, the two are compared on the classes that both have.
    """
    baseline_spec = model_files[0].require_spec()
    indices_by_classes: dict[tuple[int, ...], list[int]] = {}
    for index, model_file in enumerate(model_files[1:], start=1):
        class_ids = find_subset_ids(baseline_spec, model_file.require_spec()) or range(baseline_spec.class_count)
        indices_by_classes.setdefault(tuple(sorted(class_ids)), []).append(index)

    comparisons = []
    results: dict[int, AccuracyResult] = {}
    notes: list[str] = []
    # The first file's own result is that on the most classes.
    for class_ids in sorted(indices_by_classes, key=len, reverse=True) or [()]:
        indices = [0, *indices_by_classes.get(class_ids, [])]
        comparison = _compare_group(
            [model_files[index] for index in indices], dataset, thread_count, progress, max_drop
        )
        comparisons.append(comparison)
        results = dict(zip(indices, comparison.results, strict=True)) | results
        notes += comparison.notes
    ordered_results = [results[index] for index in range(len(model_files))]
    return replace(comparisons[0], results=ordered_results, notes=list(dict.fromkeys(notes)))


def _compare_group(
    model_files: list[ModelFile], dataset: Dataset, thread_count: int, progress: ProgressCallback, max_drop: float
) -> AccuracyComparison:
    """Compare files that have the same classes in common with the first."""
    specs = [model_file.require_spec() for model_file in model_files]
    common_spec = restrict_spec(specs[0], specs[-1])

    def load_predictors() -> Iterator[Predictor]:
        for model_file in model_files:
            progress(f"Measuring {model_file.name} on {format_count(len(dataset.validation), 'image')}")
            yield load_restricted_predictor(model_file, common_spec, thread_count)

    comparison = compare_predictors(load_predictors(), model_files[0].name, dataset, max_drop)
    if all(spec.class_count in (0, common_spec.class_count) for spec in specs) or not common_spec.original_class_ids:
        return comparison
    class_names = common_spec.class_names or [str(class_id) for class_id in common_spec.original_class_ids]
    note = (
        f"{', '.join(model_file.name for model_file in model_files)}: compared only on the "
        f"{common_spec.class_count} of {max(spec.class_count for spec in specs)} classes that --classes retains: "
        f"{format_class_names(class_names)}."
    )
    return replace(comparison, notes=[*comparison.notes, note])


def compare_predictors(
    predictors: Iterator[Predictor], baseline_name: str, dataset: Dataset, max_drop: float
) -> AccuracyComparison:
    """Compare each of `predictors` with the first, on every image of the validation split."""
    baseline_predictor = next(predictors)
    evaluator = AccuracyEvaluator(baseline_predictor.spec, dataset.validation, dataset)
    distinct_digests = set()

    def load_baseline_images() -> Iterator[PreprocessedImage]:
        for image in dataset.load_preprocessed_images(dataset.validation, baseline_predictor.spec):
            if not image.is_blank:
                distinct_digests.add(image.digest)
            yield image

    baseline = evaluator.evaluate(baseline_predictor, load_baseline_images())
    if not baseline.images:
        raise UserError(f"None of the images in {dataset.source} can be read.")
    readable_paths = [image.path for image in baseline.images if image.path]
    accuracies = [assess_candidate(baseline, baseline)]
    has_different_thresholds = False
    for predictor in predictors:
        candidate = evaluator.evaluate(predictor, dataset.load_preprocessed_images(readable_paths, predictor.spec))
        accuracies.append(assess_candidate(baseline, candidate))
        has_different_thresholds |= candidate.min_conf != baseline.min_conf

    metric = next((accuracy.metric for accuracy in accuracies if accuracy.metric != AGREEMENT_METRIC), AGREEMENT_METRIC)
    unreadable_count = len(dataset.validation) - len(readable_paths)
    shortage = find_image_shortage(len(distinct_digests), len(readable_paths), unreadable_count)
    results = [_create_result(accuracy, metric, max_drop, shortage) for accuracy in accuracies]
    notes = dataset.get_notes() + _describe_metrics(baseline, baseline_name, dataset, metric)
    if has_different_thresholds and metric != AGREEMENT_METRIC:
        notes.append(
            "A file with NMS drops low scores, which lowers its mAP. "
            f"Its loss does not count scores below {baseline.conf:g}, the threshold of {baseline_name}."
        )
    return AccuracyComparison(metric, baseline.image_count, results, notes, shortage)


def _create_result(accuracy: Accuracy, metric_name: str, max_drop: float, shortage: str | None) -> AccuracyResult:
    metric = accuracy.metrics[metric_name]
    violations = describe_budget_violations(accuracy, max_drop)
    if shortage:
        violations.append(shortage)
    is_inconclusive = shortage is None and is_excess_within_noise(accuracy, max_drop)
    return AccuracyResult(
        metric.candidate,
        metric.drop,
        metric.drop_interval,
        accuracy.metrics,
        accuracy.classes,
        violations,
        is_inconclusive,
    )


def _describe_metrics(baseline: Evaluation, baseline_name: str, dataset: Dataset, metric: str) -> list[str]:
    """Return a note about each output that agreement measures in place of labels."""
    if metric == AGREEMENT_METRIC:
        reason = "no file reaches a useful accuracy on its labels" if baseline.metrics else "its images have no labels"
        return [f"On {dataset.source}, accuracy is agreement with {baseline_name}: {reason}."]
    extras_metric = baseline.task.extras_metric
    if extras_metric and extras_metric not in baseline.metrics:
        return [f"{dataset.source} has no labels for {extras_metric}, so agreement with {baseline_name} replaces it."]
    return []
