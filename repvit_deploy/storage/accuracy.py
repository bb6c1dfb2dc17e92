"""The records of an accuracy comparison, which manifests and reports share. Values are in points."""

from repvit_deploy.core.records import Record


class MetricResult(Record):
    """One metric of a baseline and of a candidate, on the same images."""

    baseline: float
    candidate: float
    drop: float  # at equal score thresholds, so it can differ from `baseline - candidate`
    drop_interval: tuple[float, float] | None = None  # the 95% confidence interval of `drop`


class ClassResult(Record):
    name: str
    samples: int  # labeled objects or images; without labels, the predictions that were compared
    metrics: dict[str, MetricResult]
